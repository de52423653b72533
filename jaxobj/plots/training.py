"""Plots of a loss, and of what training made of it."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxobj._core.arrays import floats, whole_number
from jaxobj._core.programs import program
from jaxobj._core.types import EitherArray, Labels, Numbers
from jaxobj.boosting.model import Model
from jaxobj.data.rows import Rows
from jaxobj.losses import LossLike, as_objective
from jaxobj.objectives.objective import Objective, unwrapped
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.plots.axes import new_axes, plain_text
from jaxobj.splits.search import SplitGains
from jaxobj.steps.look import diagonal
from jaxobj.trees.tree import Tree

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

_POINTS = 401
_LINE_WIDTH, _LINES = 18, 4  # in characters
_OUTPUTS_SHOWN = 3


def loss(
    objective: LossLike,
    y: Labels,
    *,
    margins: Numbers | None = None,
    output: int = 0,
    axes: "Sequence[Axes] | np.ndarray | None" = None,
) -> "Sequence[Axes] | np.ndarray":
    """One row's loss, gradient and Hessian against its margin, on three axes.

    `y` is that row's label, and `margins` are by default 4 either side of its best margin. Of
    several outputs, `output` moves, and the others stay at their best.
    """
    objective = as_objective(objective)
    if not (own := unwrapped(objective)).is_rowwise:
        raise ValueError(f"`{objective.name}` couples rows, so one row has no loss of its own.")
    is_one_column = not isinstance(y, dict | tuple)
    row = np.asarray(y)[None] if is_one_column else jax.tree.map(lambda x: np.asarray(x)[None], y)
    rows, shape = own.read(row, None, None)
    known = own.identified(rows, shape)
    output = whole_number(output, "output", 0, int(np.prod(shape)) - 1)
    centre = _centre(objective, known, rows)
    if margins is None:
        margins = centre[output] + np.linspace(-4, 4, _POINTS)
    margins = np.ravel(floats(margins, "margins"))
    points = np.tile(centre.astype(margins.dtype), (len(margins), 1))
    points[:, output] = margins
    values, g, h = _along(known, points.reshape(-1, *shape), rows)
    curves = [values, *(np.reshape(x, points.shape)[:, output] for x in (g, diagonal(h)))]

    axes = new_axes(3, (10.0, 3.2)) if axes is None else axes
    for ax, title, curve in zip(axes, ("Loss", "Gradient", "Hessian"), curves, strict=True):
        if not ax.lines:
            ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
        ax.plot(margins, curve, label=plain_text(repr(objective)))
        ax.set(title=title, xlabel=f"margin[{output}]" if shape else "margin")
    axes[0].legend(fontsize="small")
    return axes


@program
def _along(objective: RowLoss, margins: Array, row: Rows) -> tuple[Array, Array, Array]:
    """One row's loss and derivatives at each of `margins`, finite or not."""
    rows = jax.tree.map(lambda x: x.repeat(len(margins), axis=0), row)
    return objective.evaluate(margins, rows)


def _centre(objective: Objective, known: RowLoss, rows: Rows) -> np.ndarray:
    """The row's best margin; or the start, where the loss only levels off or falls for ever."""
    best = np.asarray(objective.intercept(rows.y))
    start = np.asarray(known.start_value(best.shape))
    beyond = np.diag(np.copysign(4 + abs(best) / 100, best - start).ravel())
    probes = best.ravel() + np.vstack([0 * best.ravel(), beyond])
    losses = _along(known, probes.reshape(-1, *best.shape), rows)[0]
    rises = losses[1:] > losses[0] + 1e-6
    return np.where(rises, best.ravel(), start.ravel())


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


def learning_curves(model: Model, *, ax: "Axes | None" = None) -> "Axes":
    """The training loss and the validation score after each round, and the best round."""
    model.require_single("learning_curves")
    history = jax.device_get(model.history)
    rounds = 1 + np.arange(len(history.train))
    ax = new_axes() if ax is None else ax
    ax.plot(rounds, history.train, label="training")
    if history.validation is not None:
        best = int(model.best_round)
        for name, scores in (history.metrics or {"validation": history.validation}).items():
            ax.plot(rounds, scores, label=plain_text(name))
        ax.axvline(best, color="0.5", linestyle=":", label=f"best round: {best}")
    ax.set(xlabel="round", ylabel="loss")
    locator: Any = ax.xaxis.get_major_locator()  # only some kinds of locator take `integer`
    locator.set_params(integer=True)
    ax.legend(handles=list(ax.lines))
    return ax


def importances(model: Model, *, top: int = 20, ax: "Axes | None" = None) -> "Axes":
    """The `top` features by their share of the gain, the largest first."""
    shares, names = np.asarray(model.importances()), model.feature_names
    order = np.argsort(-shares, kind="stable")[: whole_number(top, "top", 1, 1000)]
    ax = new_axes(size=(6.4, 1 + 0.25 * len(order))) if ax is None else ax
    ax.barh(range(len(order)), shares[order])
    ax.set_yticks(range(len(order)), [plain_text(names[feature]) for feature in order])
    ax.set(xlabel="share of the gain", ylim=(len(order) - 0.4, -0.6))
    return ax
