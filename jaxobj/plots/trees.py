"""The gains of a split search, and one tree."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxobj._core.arrays import whole_number
from jaxobj._core.types import EitherArray
from jaxobj.plots.axes import new_axes, plain_text
from jaxobj.splits.search import SplitGains
from jaxobj.trees.tree import Tree

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D


_LINE_WIDTH, _LINES = 18, 4  # in characters
_OUTPUTS_SHOWN = 3


def gains(
    candidates: SplitGains,
    *,
    features: int | Sequence[int] | EitherArray | None = None,
    names: Sequence[object] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Gain against threshold, from `split_gains`, with each feature's best split marked.

    `features` lists positions, by default the one with the best gain. `names` has every column's.
    """
    candidates.status.check()
    gain, threshold = np.asarray(candidates.gain), np.asarray(candidates.threshold)
    if gain.ndim != 2:
        raise ValueError("These gains are for several nodes. Call `split_gains` without `node=`.")
    ax = new_axes() if ax is None else ax
    lines: list[Line2D]
    lines, labels = [], []
    for feature in np.ravel(gain.max(1).argmax() if features is None else features).tolist():
        feature = whole_number(feature, "features", 0, len(gain) - 1)
        is_shown = np.isfinite(gain[feature]) & np.isfinite(threshold[feature])
        x, y = threshold[feature, is_shown], gain[feature, is_shown]
        lines += ax.plot(x, y, marker="o", markevery=[int(y.argmax())] if len(y) else None)
        labels.append(plain_text(f"x{feature}" if names is None else names[feature]))
    ax.set(xlabel="threshold", ylabel="gain")
    # A legend drops labels that start with an underscore, unless they are set afterwards.
    for text, label in zip(ax.legend(lines, ["-"] * len(lines)).get_texts(), labels, strict=True):
        text.set_text(label)
    return ax


def tree(tree: Tree, *, max_depth: int = 3, ax: "Axes | None" = None) -> "Axes":
    """The top `max_depth` levels of splits. Of a model, pass one tree: `model.trees[0]`."""
    if not isinstance(tree, Tree) or tree.left.ndim != 1:
        raise TypeError(
            "`tree` must be one tree. For a model's first, pass `model.trees[0]`, or "
            "`model.trees[0][k]` if each output has its own."
        )
    tree, max_depth = jax.device_get(tree), whole_number(max_depth, "max_depth", 1, 6)
    places = _places(tree, max_depth)
    width, levels = np.max(list(places.values()), axis=0) + 1
    ax = new_axes(size=(max(3, 1.25 * width), 1.2 * levels)) if ax is None else ax
    for node, (x, depth) in places.items():
        left = int(tree.left[node])
        is_split = left != node and left in places
        if is_split:
            for child, answer in ((left, "yes"), (left + 1, "no")):
                ax.plot([x, places[child][0]], [depth, depth + 1], color="0.6", linewidth=1)
                box = {"facecolor": "white", "edgecolor": "none", "pad": 1}
                _write(ax, (x + places[child][0]) / 2, depth + 0.5, answer, box)
        colour = "#dbe9f6" if is_split else "#e3f1dc" if left == node else "0.95"
        box = {"boxstyle": "round,pad=0.4", "facecolor": colour, "edgecolor": "0.5"}
        _write(ax, x, depth, _node_text(tree, node, is_split), box)
    ax.set(xlim=(-0.55, width - 0.45), ylim=(levels - 0.6, -0.4))
    ax.set_axis_off()
    return ax


def _places(tree: Tree, max_depth: int) -> dict[int, tuple[float, int]]:
    """Each shown node's position and depth. The lowest nodes are one apart."""
    places: dict[int, tuple[float, int]] = {}

    def place(node: int, depth: int, start: int) -> int:
        left = int(tree.left[node])
        if left == node or depth == max_depth:
            places[node] = start, depth
            return start + 1
        stop = place(left + 1, depth + 1, place(left, depth + 1, start))
        places[node] = (places[left][0] + places[left + 1][0]) / 2, depth
        return stop

    place(0, 0, 0)
    return places


def _node_text(tree: Tree, node: int, is_split: bool) -> str:
    if is_split:
        lines = textwrap.wrap(tree.condition(node), _LINE_WIDTH, max_lines=_LINES, placeholder=" …")
        return "\n".join([*lines, f"gain {tree.gain[node]:.3g}"])
    if tree.left[node] != node:
        return "…"
    values = [f"{value:.4g}" for value in np.ravel(tree.value[node])]
    return "\n".join(values[:_OUTPUTS_SHOWN] + ["…"] * (len(values) > _OUTPUTS_SHOWN))


def _write(ax: "Axes", x: float, y: float, text: str, box: Mapping[str, object]) -> None:
    ax.text(x, y, text, ha="center", va="center", fontsize=8, bbox=box, parse_math=False)
