"""The gain of every candidate in one node, and the best of them.

Binned, exact and categorical searches all present their candidates in one form: sums that run
along a feature's ordered values, starting from the missing rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.pytree import pytree, static
from jaxobj.splits.newton import Bounds, Regularizers, cover, improvement, leaf_weight, split_gain
from jaxobj.splits.stats import Channels


class Candidates(NamedTuple):
    """Candidate `c` sends left the values below `threshold[c]`, which `running[c]` adds up."""

    running: Array  # [channels, features, candidates]; the first is the missing rows, the last all
    threshold: Array  # [features, candidates]; NaN where there is no candidate


class Choice(NamedTuple):
    gain: Array
    feature: Array
    threshold: Array
    missing_left: Array
    left_weight: Array
    right_weight: Array
    left_cover: Array
    right_cover: Array


@pytree
class Search:
    """What a node's search obeys, besides its candidates."""

    rules: Regularizers
    channels: Channels = static()
    has_missing: bool = static()
    noise: Array | None = None  # [channels]: a side with smaller sums is a rounding error
    bounds: Bounds | None = None
    monotone: Array | None = None  # [features]: −1, 0 or 1
    is_usable: Array | None = None  # [features]

    def narrow(self, sums: Array) -> Array:
        return sums.astype(self.rules.gamma.dtype)

    def weight(self, sums: Array) -> Array:
        return leaf_weight(self.channels.unpack(self.narrow(sums)), self.rules, self.bounds)

    def cover(self, sums: Array) -> Array:
        return cover(self.channels.unpack(sums).h, self.rules.unit)

    def _can_be_leaf(self, side: Array) -> Array:
        has_rows = jnp.any(abs(side) > (0 if self.noise is None else self.narrow(self.noise)))
        return has_rows & (self.cover(side) >= self.rules.min_child_weight)

    def _evaluate(
        self, running: Array, moved: Array, total: Array, parent: Array, sign: Array | None
    ) -> tuple[Array, Array, Array]:
        """One candidate; `moved` is the missing rows' sums if they go right, and else zero."""
        sides = self.narrow(running - moved), self.narrow(total - running + moved)
        left, right = map(self.channels.unpack, sides)
        gain, *weights = split_gain(left, right, parent, self.rules, self.bounds)
        is_allowed = self._can_be_leaf(sides[0]) & self._can_be_leaf(sides[1])
        if sign is not None:
            is_allowed &= jnp.all(sign * (weights[1] - weights[0]) >= 0)
        # Overflow must win the search, so that it is noticed.
        gain = jnp.where(jnp.isnan(gain), jnp.inf, gain)
        return jnp.where(is_allowed, gain, -jnp.inf), *weights  # type: ignore[return-value]

    def gains_by_direction(self, candidates: Candidates) -> list[Array]:
        """`[features, candidates]` gains with missing values going right and, if any, left."""
        running, threshold = candidates
        missing, total, parent = running[..., 0], running[..., -1], self.weight(running[:, 0, -1])
        each_threshold = jax.vmap(self._evaluate, (1, None, None, None, None))
        each_feature = jax.vmap(each_threshold, (1, 1, 1, None, 0))
        exists = ~jnp.isnan(threshold)
        if self.is_usable is not None:
            exists &= self.is_usable[:, None]
        nothing = jnp.zeros_like(missing)
        return [
            jnp.where(
                exists, each_feature(running, moved, total, parent, self.monotone)[0], -jnp.inf
            )
            for moved in ([missing, nothing] if self.has_missing else [nothing])
        ]

    def gains(self, candidates: Candidates) -> tuple[Array, Array]:
        """Each candidate's gain, and whether missing values go left for it. Ties go right."""
        gains = self.gains_by_direction(candidates)
        return functools.reduce(jnp.maximum, gains), gains[-1] > gains[0]

    def best(self, candidates: Candidates) -> Choice:
        """The first candidate with the highest gain."""
        gains = jax.lax.stop_gradient(self.gains(candidates)[0])
        feature = first_maximum(gains.max(axis=1))
        at = first_maximum(gains[feature])
        running, missing, total = (candidates.running[:, feature, c] for c in (at, 0, -1))
        moved = jnp.stack([missing, jnp.zeros_like(missing)])
        sign = None if self.monotone is None else self.monotone[feature]
        parent = self.weight(total)
        each_way = jax.vmap(self._evaluate, (None, 0, None, None, None))
        gain, left, right = each_way(running, moved, total, parent, sign)
        missing_left = gain[1] > gain[0]
        if self.noise is not None:
            missing_left &= jnp.any(abs(missing) > self.noise)

        def chosen(both: Array) -> Array:
            return jnp.where(missing_left, both[1], both[0])

        # Rounding the parent's weight is worth about this much, to any split at all.
        whole = self.channels.unpack(self.narrow(total))
        rounding = 16 * np.finfo(gain.dtype).eps * parent
        dust = abs(improvement(whole._replace(g=0 * whole.g), self.rules, rounding, 0 * parent))
        gain = jnp.where((chosen(gain) > 0) & (chosen(gain) <= dust), 0, chosen(gain))
        gain = jnp.where(gains[feature, at] > -jnp.inf, gain, -jnp.inf)
        sides = running - chosen(moved), total - running + chosen(moved)
        covers = [self.cover(self.narrow(side)) for side in sides]
        threshold = candidates.threshold[feature, at]
        return Choice(gain, feature, threshold, missing_left, chosen(left), chosen(right), *covers)


def first_maximum(values: Array) -> Array:
    """`argmax`, as two plain reductions, which XLA vectorises."""
    index = jnp.arange(len(values), dtype=jnp.int32)
    return jnp.min(jnp.where(values == values.max(), index, len(values) - 1))
