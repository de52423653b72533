"""The level that held-out rows ask for.

Trees leave smaller errors on their own rows than on new ones. Under a lopsided loss that biases
the whole model: a 0.9 quantile covers 90% of the training rows, but perhaps 80% of others.
"""

import jax.numpy as jnp
from jax import Array

from jaxobj.data.rows import Rows
from jaxobj.steps.loss import Loss
from jaxobj.steps.marks import BUCKETS
from jaxobj.steps.search import ANY_SCALE, line_search, ratio
from jaxobj.trees.sums import leaf_sums

_BY_CHANCE = 2  # standard errors of the mean slope
_SIZES_IN_AN_OCTAVE = 4  # so that the shift is constant nearby, as `grad` takes it to be


def level_shift(objective: Loss, margin: Array, held: Rows, buckets: Array) -> Array:
    """`[outputs]`, which must not be tied: the best constant to add, less what may be chance."""
    pulls = leaf_sums(objective.slopes(margin, held), buckets, BUCKETS, held.shards)
    pulls = ratio(pulls, abs(pulls).max(0, keepdims=True))  # a square could overflow
    pull = pulls.sum(0)
    share = ratio(jnp.maximum(pull**2 - _BY_CHANCE**2 * (pulls**2).sum(0), 0), pull**2)
    downhill = -jnp.sign(pull)

    def moved(shift: Array) -> Array:
        return margin + shift.reshape(1, *margin.shape[1:])

    def slope(distance: Array) -> Array:
        return downhill * held.total(objective.slopes(moved(downhill * distance), held)).ravel()

    size = share * line_search(slope, jnp.ones_like(pull), octaves=ANY_SCALE, polish=4)
    shift = downhill * jnp.exp2(
        jnp.round(_SIZES_IN_AN_OCTAVE * jnp.log2(size)) / _SIZES_IN_AN_OCTAVE
    )
    after, before = (objective.row_losses(x, held) for x in (moved(shift), margin))
    return jnp.where(held.total(after - before) < 0, shift, 0)
