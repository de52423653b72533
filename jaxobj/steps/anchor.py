"""Where to separate a batch's loss, if not just at the margins.

One that has no shape at a constant, as a correlation has none, is usually blind to the size of the
margins. It then takes any model at full strength, which undoes the learning rate and overfits. So
it is separated at a multiple of the margins, which leaves it the same, and keeps the rows' own
minima as far out as they were in the first round.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.control import only_if
from jaxobj._core.hashing import signs
from jaxobj.data.rows import Rows
from jaxobj.steps.look import diagonal
from jaxobj.steps.loss import Loss

_STEEP = 100  # times the slope at random margins
_SAME = 0.01  # of what the rows' slopes could change the loss by
_NOISE = 0.3  # so that the first anchor is no perfect fit, where a loss may have no slope


def is_shapeless(objective: Loss, margin: Array, rows: Rows) -> Array:
    """Whether its slope is 0 or NaN, or is only kept finite by a small constant in a divisor."""
    here, nearby = (
        abs(objective.slopes(margin + shift, rows)).sum()
        for shift in (0, signs(margin.shape, margin.dtype))
    )
    return ~((here > 0) & (here < jnp.inf)) | (here > _STEEP * nearby)


def _nudge(objective: Loss, margin: Array, rows: Rows) -> Array:
    """About 1 in size: the way down from random margins."""
    noise = signs(margin.shape, margin.dtype)
    pull = rows.unweighted(-objective.slopes(margin + noise, rows))
    pull /= abs(pull).max(0)[None]
    return jnp.nan_to_num(pull / jnp.sqrt(rows.mean(pull**2))[None]) + _NOISE * noise


def _stretch(objective: Loss, margin: Array, rows: Rows) -> tuple[Array, Array]:
    """By how much, and about which point: the mean, if the loss is blind to that too."""
    own, own_rows = objective.separated(margin, rows)
    mean, before = rows.mean(margin)[None], objective.row_losses(margin, rows)
    size = abs(own.slopes(margin, own_rows) * (margin - mean)).sum()

    def leaves_alone(other: Array) -> Array:
        return abs((objective.row_losses(other, rows) - before).sum()) < _SAME * size

    centre = mean * leaves_alone(margin + rows.mean(abs(margin - mean))[None])
    _, g, h = own.evaluate(jnp.broadcast_to(centre, margin.shape), own_rows)
    multiple = diagonal(h).sum() / abs(g).sum()
    is_blind = (multiple > 0) & leaves_alone(centre + multiple * (margin - centre))
    return jnp.where(is_blind, multiple, 1), jnp.where(is_blind, centre, 0)


def anchor(
    objective: Loss, margin: Array, rows: Rows, was_shapeless: Array, is_constant: Array
) -> Array:
    """`margin`, unless the loss was shapeless at the intercept. `is_constant`: it still is."""
    objective, rows, fixed = lax.stop_gradient((objective, rows, margin))
    nudge = only_if(is_constant, lambda: _nudge(objective, fixed, rows), jnp.zeros_like(fixed))
    unchanged = jnp.ones((), margin.dtype), jnp.zeros_like(fixed[:1])
    stretch = functools.partial(_stretch, objective, fixed + nudge, rows)
    multiple, centre = only_if(was_shapeless, stretch, unchanged)
    return centre + multiple * (margin + nudge - centre)
