"""The level that held-out rows ask for.

Trees leave smaller errors on their own rows than on new ones. Under a lopsided loss that biases
the whole model: a 0.9 quantile covers 90% of the training rows, but perhaps 80% of others.
"""

import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import along_rows
from jaxobj.data.rows import Rows
from jaxobj.steps.loss import Loss
from jaxobj.steps.marks import BUCKETS
from jaxobj.steps.search import any_scale, line_search, ratio
from jaxobj.trees.sums import leaf_sums

_BY_CHANCE = 2  # standard errors of the mean slope
_SIZES_IN_AN_OCTAVE = 4  # so that the shift is constant nearby, as `grad` takes it to be


def _pull(g: Array, rows: Rows, is_held: Array, buckets: Array) -> tuple[Array, Array]:
    """The sign of the held-out rows' slope, and the share of it beyond chance; or two zeros."""
    own = jnp.where(along_rows(is_held, g), g, 0)
    sums = jnp.stack([leaf_sums(x, buckets, BUCKETS, rows.shards) for x in (own, g - own)])
    held, others = ratio(sums, abs(sums).max((0, 1), keepdims=True))  # a square could overflow
    # A fifth of the rows may have too few of a rare kind, which the other four then show.
    variance = jnp.maximum((held**2).sum(0), (others**2).sum(0) / 4)
    pull, is_opposed = held.sum(0), ((own > 0).any(0) & (own < 0).any(0)).ravel()
    share = is_opposed * ratio(jnp.maximum(pull**2 - _BY_CHANCE**2 * variance, 0), pull**2)
    return jnp.sign(pull * share), share


def level_shift(
    objective: Loss, margin: Array, rows: Rows, is_held: Array, buckets: Array
) -> Array:
    """`[outputs]`, each searched alone: the best constant to add, less what may be chance."""
    uphill, share = _pull(objective.slopes(margin, rows), rows, is_held, buckets)
    held = rows.only(is_held.astype(margin.dtype))

    def moved(distance: Array) -> Array:
        return margin - (uphill * distance).reshape(1, *margin.shape[1:])

    def slope(distance: Array) -> Array:
        return -uphill * held.total(objective.slopes(moved(distance), held)).ravel()

    size = share * line_search(slope, jnp.ones_like(share), octaves=any_scale(share), polish=4)
    size = jnp.exp2(jnp.round(_SIZES_IN_AN_OCTAVE * jnp.log2(size)) / _SIZES_IN_AN_OCTAVE)
    after, before = (objective.row_losses(x, held) for x in (moved(size), margin))
    # Other trees and other rows give other margins, so the loss's domain must not end near these.
    fitted = margin - rows.shifted(jnp.zeros_like(margin))
    counted = jnp.where(along_rows(rows.counts() > 0, margin), fitted, jnp.nan)
    spread = (jnp.nanmax(counted, 0) - jnp.nanmin(counted, 0)).ravel()
    has_room = jnp.isfinite(objective.row_losses(moved(size + spread), rows)).all()
    return jnp.where(has_room & (held.total(after - before) < 0), -uphill * size, 0)
