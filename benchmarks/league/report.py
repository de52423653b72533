"""The results as Markdown tables, and as a chart."""

import numpy as np
from scipy.stats import gmean, rankdata

from benchmarks.harness import CORES, duration, row, table
from benchmarks.league.matches import PEERS
from benchmarks.league.players import PLAYERS
from benchmarks.league.tables import SET_ASIDE, TABLES, load

MODES = {"defaults": False, "early stopping": True}


def _matrix(matches, what):
    return np.array([[match[what][player] for player in PLAYERS] for match in matches])


def _gap(match):
    return match["loss"]["jaxobj"] / min(map(match["loss"].get, PEERS)) - 1


def standings(results):
    groups = {
        "Tuned on": [name for name in results if name not in SET_ASIDE],
        "Set aside": [name for name in results if name in SET_ASIDE],
    }
    table("Mean rank", "Tables", "Mode", *PLAYERS, "Our worst gap", "Over 3% behind")
    for group, names in groups.items():
        for mode in MODES if names else ():
            matches = [results[name][mode] for name in names]
            ranks, gaps = rankdata(_matrix(matches, "loss"), axis=1), list(map(_gap, matches))
            behind = f"{sum(gap > 0.03 for gap in gaps)} of {len(gaps)}"
            row(group, mode, *(f"{x:.2f}" for x in ranks.mean(0)), f"{max(gaps):+.1%}", behind)
    table("Time, as a geometric mean", "Mode", "Call", *PLAYERS)
    for mode in MODES:
        for call in ("first", "later"):
            times = gmean(_matrix([own[mode] for own in results.values()], call))
            row(mode, call, *map(duration, times))
    columns = "Mode", "Against", "Median", "At least 2×", "Below 1×", "Never"
    table("Reaching the fastest peer's loss", *columns)
    for mode in MODES:
        for key, words in (("whole", "its whole fit"), ("cut", "its fit cut short too")):
            ratios = np.array([own[mode]["chase"][key] for own in results.values()])
            counts = ratios >= 2, (ratios > 0) & (ratios < 1), ratios == 0
            row(mode, words, f"{np.median(ratios):.2f}×", *map(np.sum, counts))


def _cells(match):
    best, chase = min(PEERS, key=match["loss"].get), match["chase"]
    return (
        f"{match['loss']['jaxobj']:.4g}",
        f"{_gap(match):+.1%} ({best})",
        duration(match["later"]["jaxobj"]),
        f"{chase['whole']:.1f}×" if chase["whole"] else "never",
    )


def by_table(results):
    columns = ("Loss", "To the best peer", "Time", "Reach")
    stopping = (f"Stopping: {columns[0].lower()}", *columns[1:])
    table("Each table; * was set aside", "Table", "Task", "Rows", *columns, *stopping)
    for name, own in results.items():
        head = name + "*" * (name in SET_ASIDE), TABLES[name].task, f"{len(load(name).y):,}"
        row(*head, *(cell for mode in MODES for cell in _cells(own[mode])))


def chart(results, path):
    import matplotlib.pyplot as plt

    matches = [own["defaults"] for own in results.values()]
    losses, later, first = (_matrix(matches, what) for what in ("loss", "later", "first"))
    excess = 100 * (losses / losses.min(1, keepdims=True) - 1)
    places = np.arange(len(PLAYERS)) + np.linspace(-0.25, 0.25, len(matches))[:, None]
    is_aside = np.isin(list(results), SET_ASIDE)
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for ax, values in ((left, excess), (right, later)):
        for rows, color, label in (
            (~is_aside, "silver", "Tuned on"),
            (is_aside, "C0", "Set aside"),
        ):
            ax.scatter(values[rows], places[rows], s=12, c=color, clip_on=False, label=label)
        middle = np.median(values, axis=0)
        ax.scatter(middle, range(len(PLAYERS)), marker="|", s=500, c="black", label="Median")
        ax.spines[["top", "right"]].set_visible(False)
    right.scatter(first[:, 0], places[:, 0], s=12, c="C1", alpha=0.6, label="First call")
    left.set_xscale("symlog", linthresh=1)
    left.set(xlim=(-0.1, None), xlabel="Held-out loss above the best (%)")
    right.set(xscale="log", xlabel="Seconds from the table to predictions")
    for ax in (left, right):
        ax.xaxis.set_major_formatter("{x:g}")
    left.set_yticks(range(len(PLAYERS)), PLAYERS)
    left.invert_yaxis()
    figure.legend(
        *right.get_legend_handles_labels(), loc="outside right", markerscale=0.8, frameon=False
    )
    figure.suptitle(f"{len(matches)} real tables, default options, {CORES} CPU cores")
    figure.savefig(path, dpi=110)
