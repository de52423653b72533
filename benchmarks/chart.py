"""Draw `docs/speed.png` from the table of rounds in `docs/performance.md`."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"

if __name__ == "__main__":
    section = (DOCS / "performance.md").read_text().split("## One round")[1].split("\n\n")[2]
    rows = [line.split("|")[1:] for line in section.splitlines() if line.startswith("|")][2:]
    figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    bars = ax.barh([row[0].strip() for row in rows], [float(row[3].strip(" ×")) for row in rows])
    ax.bar_label(bars, fmt="%.1f×", padding=3)
    ax.axvline(1, color="black", linewidth=1)
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_xlabel("Speed of a round, against the faster of XGBoost and LightGBM")
    figure.savefig(DOCS / "speed.png", dpi=110)
