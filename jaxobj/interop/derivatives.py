"""The compiled programs behind the callbacks, which run once a round or once a chunk."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.control import only_if
from jaxobj._core.programs import program
from jaxobj._core.types import PyTree
from jaxobj.data.rows import Rows
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.steps.learners import for_learners, holding_back, look_for_learners
from jaxobj.steps.look import Look

# XLA runs a program on the calling thread if it counts few operations in it, and it counts a
# loop's body once. Waking another thread would take five times as long as a chunk does.
_ROWS_IN_A_STEP = 8


class Start(NamedTuple):
    """What the step rule finds at the intercept."""

    look: Look
    unit: Array


@program
def start_at(objective: RowLoss, intercept: Array, rows: Rows) -> Start:
    rows, _ = objective.screen(rows, intercept.shape)
    margin = rows.at_constant(intercept)
    look = look_for_learners(objective, margin, rows)
    return Start(look, for_learners(objective, look, margin, rows)[2])


@program
def downhill(objective: RowLoss, intercept: Array, rows: Rows) -> Array:
    """How hard each row pulls the first output up."""
    return -objective.slopes(rows.at_constant(intercept), rows).reshape(len(rows), -1)[:, 0]


@program
def batch(objective: RowLoss, look: Look, margin: Array, rows: Rows) -> tuple[Array, ...]:
    """The safe derivatives, and whether they are finite."""
    rows, status = objective.screen(rows, margin.shape[1:])
    g, h, _ = for_learners(objective, look, margin, rows)
    if h.ndim == 2:
        g, h = only_if(look.has_scale, lambda: holding_back(g, h, margin, rows), (g, h))
    return g, h, status.ok & jnp.isfinite(g.sum() + h.sum())


@program
def chunk(
    objective: RowLoss, start: Start | None, margin: Array, y: PyTree, weight: Array
) -> Array:
    """Each row's −gradient, then its −Hessian as a matrix: a safe one, unless `start` is None."""
    rows = Rows(y, weight)
    if start is None:
        _, g, h = objective.evaluate(margin, rows)
    else:
        g, h, _ = for_learners(objective, start.look, margin, rows, start.unit)
    if h.ndim == 2:
        h = jax.vmap(jnp.diag)(h)
    return -jnp.concatenate([g.reshape(len(g), -1), h.reshape(len(g), -1)], axis=1)


@program
def convex_chunk(objective: RowLoss, unit: Array, margin: Array, y: PyTree, weight: Array) -> Array:
    """A quicker `chunk` for one output, with NaN where a slope has no positive curvature."""

    def row(entries: tuple[Array, PyTree, Array]) -> Array:
        margin, y, weight = jax.tree.map(lambda x: x[None], entries)
        _, g, h = objective.evaluate(margin, Rows(y, weight))
        h = jnp.where((h > 0) | ((h == 0) & (g == 0)), h, jnp.nan)
        return -jnp.append(g, h) / unit.ravel()

    return jax.lax.map(row, (margin, y, weight), batch_size=_ROWS_IN_A_STEP)
