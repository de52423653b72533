"""The curvature that `reg_lambda` and `min_child_weight` are multiples of."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.control import only_if
from jaxobj.data.rows import Rows
from jaxobj.steps.look import Look

_PLAIN = 6  # within this factor of 1 a size keeps the unit 1, which gives the textbook model
_RAMP = 8 / 3  # the power with which the unit then catches up with the size
_FEW = 20  # rows that tell a leaf's scale; and leaves that the rows must have room for
_MOST_ROWS = 100  # that a unit may stand for, so that a lone outlier cannot stop all splits
_DIPS = 10  # a sigmoid's height, in multiples of its lowest curvature


def _plain_near_one(size: Array) -> Array:
    """1 near 1, `size` far from it, and a power law in between."""
    size = jnp.where(size > 0, size, 1)
    level = jnp.log(size)
    ramp = _RAMP * (level - jnp.clip(level, -math.log(_PLAIN), math.log(_PLAIN)))
    is_between = abs(ramp) < abs(level)
    return jnp.where(is_between, jnp.exp(jnp.where(is_between, ramp, 0)), size)


def _weight_unit(rows: Rows) -> Array | float:
    """Weights count rows, but those far below 1, such as ones that sum to 1, are shares."""
    if rows.weight is None:
        return 1.0
    return jnp.minimum(
        1, _plain_near_one(rows.total_weight() / jnp.maximum((rows.weight > 0).sum(), 1))
    )


def count_of(rows: Rows) -> Array:
    """How many rows the weights stand for."""
    return rows.total_weight() / _weight_unit(rows)


def _lopsidedness(rows: Rows, g: Array) -> Array:
    """How many rows tell as much about a leaf as one would, if as many pulled up as down.

    With an extreme quantile, that is many. The variance of a share gives the first power; the rest
    allows for the search over splits, which finds the lucky leaves.
    """
    up, down = (rows.total(rows.weighted((side * g > 0).astype(g.dtype))) for side in (1, -1))
    up, down = (jnp.where((up > 0) & (down > 0), side, 1) for side in (up, down))
    return ((2 + up / down + down / up) / 4) ** (4 / 3)


def _unevenness(rows: Rows, g: Array) -> Array:
    """The same, if all pulled equally hard. With rare events or heavy tails, that is many."""
    pull = rows.total(abs(g)) / rows.total_weight()
    relative = g / jnp.where(pull > 0, pull, 1)[None]
    return (
        jnp.maximum(rows.total(rows.unweighted(relative) * relative) / rows.total_weight(), 1) ** 2
    )


def _curvature_of(count: Array, rows: Rows, h: Array) -> Array:
    """That of `count` typical rows, or as many as can be spared."""
    most = jnp.clip(count_of(rows) / _FEW, 1, _MOST_ROWS)
    return rows.total(h) / rows.total_weight() * jnp.minimum(count, most)


def _finished(size: Array, rows: Rows) -> Array:
    limits = np.finfo(size.dtype)
    unit = jnp.maximum(jnp.where(size > 0, size, 1) * _weight_unit(rows), limits.tiny / limits.eps)
    # Otherwise rounding would decide whether one typical row reaches `min_child_weight`.
    return jnp.where(unit == 1, 1, unit * (1 - 64 * limits.eps))


def newton_unit(look: Look, rows: Rows, g: Array, h: Array) -> Array:
    """For each output, given a round's weighted derivatives. With a peak, no row need be read."""
    is_unbounded, peak = jnp.isnan(look.peak), jnp.nan_to_num(look.peak)
    size = only_if(
        is_unbounded.any() & look.trusts_newton,
        lambda: jnp.where(is_unbounded, _curvature_of(_unevenness(rows, g), rows, h), peak),
        peak,
    )
    return _finished(size if look.is_any_size else _plain_near_one(size), rows)


def secant_unit(look: Look, rows: Rows, g: Array, h: Array) -> Array:
    size = _curvature_of(_lopsidedness(rows, g) * jnp.where(look.has_scale, _FEW, 1), rows, h)
    return _finished(jnp.maximum(size, _DIPS * look.dip), rows)
