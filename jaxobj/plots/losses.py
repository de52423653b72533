"""A loss and its derivatives."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array

from jaxobj._core.arrays import floats, whole_number
from jaxobj._core.programs import program
from jaxobj._core.types import Labels, Numbers
from jaxobj.data.rows import Rows
from jaxobj.losses import LossLike, as_objective
from jaxobj.objectives.objective import Objective, unwrapped
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.plots.axes import new_axes, plain_text
from jaxobj.steps.look import diagonal

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_POINTS = 401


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
