"""The gain of every candidate in one node, and the best of them.

Binned, exact and categorical searches all present their candidates in one form: sums that run
along a feature's ordered values, starting from the missing rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.pytree import pytree, static
from jaxobj.splits.newton import (
    Bounds,
    Regularizers,
    Sums,
    cover,
    leaf_weight,
    over_outputs,
    rounding_gain,
    split_gain,
)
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
    weight: Array  # [3, outputs]: the left child's, the right child's and the node's own
    cover: Array  # [3]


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

    def unpack(self, sums: Array) -> Sums:
        return self.channels.unpack(sums.astype(self.rules.gamma.dtype))

    def has_rows(self, sums: Array) -> Array:
        """Whether any of `[channels, ...]` sums is more than a rounding error."""
        sizes = abs(sums.astype(self.rules.gamma.dtype))
        if len(sums) > 4:
            return over_outputs(sizes) > (0 if self.noise is None else self.noise.sum())
        noise = [0] * len(sums) if self.noise is None else self.noise
        return functools.reduce(jnp.logical_or, map(jnp.greater, sizes, noise))

    def _evaluate(
        self, left: Array, right: Array, parent: Array, sign: Array | None
    ) -> tuple[Array, Array, Array]:
        """The gains and weights for `[channels, ...]` sums either side."""
        sides = self.unpack(left), self.unpack(right)
        gain, *weights = split_gain(*sides, parent, self.rules, self.bounds)
        is_allowed = self.has_rows(left) & self.has_rows(right)
        for side in sides:
            is_allowed &= cover(side, self.rules) >= self.rules.min_child_weight
        if sign is not None:
            is_allowed &= over_outputs((sign[None] * (weights[1] - weights[0]) < 0) * 1) == 0
        # Overflow must win the search, so that it is noticed.
        gain = jnp.where(gain < jnp.inf, gain, jnp.inf)
        return jnp.where(is_allowed, gain, -jnp.inf), weights[0], weights[1]

    def _parent_weight(self, candidates: Candidates) -> Array:
        return leaf_weight(self.unpack(candidates.running[:, 0, -1]), self.rules, self.bounds)

    def gains(self, candidates: Candidates) -> tuple[Array, Array]:
        """Each candidate's gain, and whether missing values go left for it. Ties go right."""
        running, threshold = candidates
        parent, rest = self._parent_weight(candidates), running[..., -1:] - running
        sign = None if self.monotone is None else self.monotone[:, None]
        gain = if_left = self._evaluate(running, rest, parent, sign)[0]
        if self.has_missing:
            missing = running[..., :1]
            gain = self._evaluate(running - missing, rest + missing, parent, sign)[0]
        exists = ~jnp.isnan(threshold)
        if self.is_usable is not None:
            exists &= self.is_usable[:, None]
        return jnp.where(exists, jnp.where(if_left > gain, if_left, gain), -jnp.inf), if_left > gain

    def best(self, candidates: Candidates) -> Choice:
        """The first candidate with the highest gain."""
        gains = jax.lax.stop_gradient(self.gains(candidates)[0])
        feature = first_maximum(gains.max(axis=1))
        at = first_maximum(gains[feature])
        picked = candidates.running[:, feature][:, jnp.stack([at, 0, gains.shape[1] - 1])]
        return self._describe(
            picked, feature, candidates.threshold[feature, at], gains[feature, at] > -jnp.inf
        )

    def _describe(self, picked: Array, feature: Array, threshold: Array, exists: Array) -> Choice:
        """A candidate in full, from the `[channels, 3]` sums up to it, missing, and in all."""
        running, missing, total = picked[:, :1], picked[:, 1:2], picked[:, 2:]
        lefts = running - missing * jnp.array([[1, 0]])
        whole = self.unpack(total[:, 0])
        parent = leaf_weight(whole, self.rules, self.bounds)
        sign = None if self.monotone is None else self.monotone[feature][None]
        gains = self._evaluate(lefts, total - lefts, parent, sign)[0]
        missing_left = (gains[1] > gains[0]) & self.has_rows(missing[:, 0])
        gain = jnp.where(exists, jnp.where(missing_left, gains[1], gains[0]), -jnp.inf)
        gain = jnp.where((gain > 0) & (gain <= rounding_gain(whole, self.rules, parent)), 0, gain)
        left = jnp.where(missing_left, running, running - missing)
        family = self.unpack(jnp.concatenate([left, total - left, total], axis=1))
        weights = leaf_weight(family, self.rules, self.bounds)
        return Choice(gain, feature, threshold, missing_left, weights.T, cover(family, self.rules))


def first_maximum(values: Array) -> Array:
    """`argmax`, as two plain reductions, which XLA vectorises."""
    index = jnp.arange(len(values), dtype=jnp.int32)
    return jnp.min(jnp.where(values == values.max(), index, len(values) - 1))
