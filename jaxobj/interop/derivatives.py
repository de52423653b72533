"""The compiled programs behind the callbacks, which run once a round or once a chunk.

`unit` is what the curvature was measured in at the intercept.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.objectives.curvature import newton_is_sound, safe_curvature
from jaxobj.objectives.objective import Objective
from jaxobj.objectives.rows import SAMPLE_SIZE, Rows

# XLA runs a program on the calling thread if it counts few operations in it, and it counts a
# loop's body once. Waking another thread would take five times as long as a chunk does.
_ROWS_IN_A_STEP = 8


@jax.jit
def first_look(objective: Objective, intercept: Array, rows: Rows) -> tuple[Array, Array]:
    """The unit, and whether the true curvature is sound."""
    sample, _ = objective.screen(rows, intercept.shape)[0].sample()
    margin = sample.at_constant(intercept)
    _, unit = safe_curvature(objective, margin, sample, objective.evaluate(margin, sample)[2])
    return unit, newton_is_sound(objective, margin, sample)


@jax.jit
def downhill(objective: Objective, intercept: Array, rows: Rows) -> Array:
    """How hard each row pulls the first output up."""
    return -objective.row_gradients(rows.at_constant(intercept), rows).reshape(len(rows), -1)[:, 0]


@jax.jit
def newton(objective: Objective, unit: Array, margin: Array, rows: Rows) -> tuple[Array, ...]:
    """The true derivatives in one pass over the rows, and whether they are still sound."""
    _, g, h = objective.evaluate(margin, rows)
    g, h = g / unit, jnp.maximum(h, 0) / unit
    sample = jax.tree.map(lambda x: x[:: len(margin) // SAMPLE_SIZE | 1], (margin, rows))
    return g, h, newton_is_sound(objective, *sample) & jnp.isfinite(g.sum() + h.sum())


@jax.jit
def chunk(objective: Objective, unit: Any, margin: Array, y: Any, weight: Array) -> Array:
    """Each row's −gradient, then its −Hessian as a matrix: a safe one, unless `unit` is None."""
    rows = Rows(y, weight)
    _, g, h = objective.evaluate(margin, rows)
    if unit is not None:
        g, h = g / unit, safe_curvature(objective, margin, rows, h)[0] / unit
    if h.ndim == 2:
        h = jax.vmap(jnp.diag)(h)
    return -jnp.concatenate([g.reshape(len(g), -1), h.reshape(len(g), -1)], axis=1)


@jax.jit
def convex_chunk(objective: Objective, unit: Array, margin: Array, y: Any, weight: Array) -> Array:
    """A quicker `chunk` for one output, with NaN where a slope has no positive curvature."""

    def row(entries: tuple[Any, ...]) -> Array:
        margin, y, weight = jax.tree.map(lambda x: x[None], entries)
        _, g, h = objective.evaluate(margin, Rows(y, weight))
        h = jnp.where((h > 0) | ((h == 0) & (g == 0)), h, jnp.nan)
        return -jnp.append(g, h) / unit.ravel()

    return jax.lax.map(row, (margin, y, weight), batch_size=_ROWS_IN_A_STEP)
