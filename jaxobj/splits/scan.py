"""The gain of every candidate in one node, and the best of them.

Binned, exact and categorical searches all present their candidates in one form.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.pytree import pytree, static
from jaxobj.kernels import formulae
from jaxobj.kernels.arrays import Choice, Sides
from jaxobj.kernels.base import Kernel
from jaxobj.splits.newton import (
    Bounds,
    Regularizers,
    cover,
    leaf_weight,
    over_outputs,
    rounding_gain,
    split_gain,
)
from jaxobj.splits.score import TracedScore
from jaxobj.splits.stats import Channels


class Candidates(NamedTuple):
    sides: Sides
    threshold: Array  # [features, candidates]; NaN where there is no candidate
    least_gain: Array | None = None  # [features, 1]: what luck alone would gain


class Gains(NamedTuple):
    """`[features, candidates]` arrays. The sums have their channels after that, with no count."""

    gain: Array
    threshold: Array
    missing_left: Array
    left: Array
    right: Array


class Pick(NamedTuple):
    """A node's best candidate."""

    gain: Array
    feature: Array
    threshold: Array
    sides: Array  # [channels, 3]: below, above and missing


@pytree
class Search:
    """What a node's search obeys, besides its candidates."""

    rules: Regularizers
    channels: Channels = static()
    has_missing: bool = static()
    noise: Array | None = None  # [channels]: a side with smaller sums is a rounding error
    min_rows: Array | None = None  # in a child; the last channel counts them
    bounds: Bounds | None = None  # [nodes]
    is_allowed: Array | None = None  # [nodes, features]
    monotone: Array | None = None  # [features]: −1, 0 or 1
    is_usable: Array | None = None  # [features]
    is_known: Array | None = None  # [categorical features, bins]: whether the root has rows there
    luck: Array | None = None  # [features]: the gain that each category adds by chance
    score: TracedScore | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.rules.gamma.dtype

    def node_axes(self) -> "Search":
        """For `vmap` over nodes, which differ only in what they inherit."""
        return dataclasses.replace(jax.tree.map(lambda _: None, self), bounds=0, is_allowed=0)  # type: ignore[arg-type]

    def has_rows(self, sums: Array) -> Array:
        """Whether any of `[channels, ...]` sums is more than a rounding error."""
        sizes = abs(sums)
        if len(sums) > 4:
            return over_outputs(sizes) > (0 if self.noise is None else self.noise.sum())
        noise = [0] * len(sums) if self.noise is None else self.noise
        return functools.reduce(jnp.logical_or, map(jnp.greater, sizes, noise))

    def _evaluate(
        self, left: Array, right: Array, parent: Array, sign: Array | None
    ) -> tuple[Array, Array, Array]:
        """The gains and weights for `[channels, ...]` sums either side."""
        sides = self.channels.unpack(left), self.channels.unpack(right)
        gain, *weights = split_gain(*sides, parent, self.rules, self.bounds)
        is_allowed = self.has_rows(left) & self.has_rows(right)
        covers = [cover(side, self.rules) for side in sides]
        least = self.rules.min_child_weight
        if self.score is not None:  # whose `h` may be negative
            gain = self.score.gain(*sides) - self.rules.gamma
            least = jnp.where(least > 0, least, -jnp.inf)
        is_allowed &= formulae.both_reach(covers[0], covers[1], least)
        if self.min_rows is not None:
            is_allowed &= formulae.both_reach(left[-1], right[-1], self.min_rows)
        if sign is not None:
            is_allowed &= over_outputs(formulae.is_reversed(sign[None], *weights) * 1) == 0
        return formulae.if_allowed(gain, is_allowed), weights[0], weights[1]

    def _required_order(
        self, feature: Array | tuple[slice, None], threshold: Array
    ) -> Array | None:
        """Missing values have no order, so they may be parted from the rest either way."""
        return None if self.monotone is None else self.monotone[feature] * (threshold > -jnp.inf)

    def gains(self, candidates: Candidates) -> tuple[Array, Array]:
        """Each candidate's gain, and whether missing values go left for it."""
        (below, above, missing), threshold, least_gain = candidates
        parent = leaf_weight(
            self.channels.unpack(above[:, 0, 0] + missing[:, 0, 0]), self.rules, self.bounds
        )
        sign = self._required_order(jnp.s_[:, None], threshold)
        if self.has_missing:
            gain = self._evaluate(below, above + missing, parent, sign)[0]
            if_left = self._evaluate(below + missing, above, parent, sign)[0]
        else:
            gain = if_left = self._evaluate(below, above, parent, sign)[0]
        exists = ~jnp.isnan(threshold)
        for flags in (self.is_usable, self.is_allowed):
            exists &= flags is None or flags[:, None]
        best = jnp.where(if_left > gain, if_left, gain)
        if least_gain is not None:
            best = formulae.beyond_luck(best, least_gain)
        return jnp.where(exists, best, -jnp.inf), self._missing_left(
            candidates.sides, if_left > gain
        )

    def all_of(self, candidates: Candidates) -> "Gains":
        gain, missing_left = self.gains(candidates)
        below, above, missing = candidates.sides
        sides = below + missing * missing_left[None], above + missing * ~missing_left[None]
        left, right = (jnp.moveaxis(x[:-1], 0, -1) for x in sides)
        return Gains(gain, candidates.threshold, missing_left, left, right)

    def _missing_left(self, sides: Sides, gains_more: Array) -> Array:
        below, above = (cover(self.channels.unpack(side), self.rules) for side in sides[:2])
        return formulae.missing_goes_left(self.has_rows(sides.missing), gains_more, below, above)

    def best(self, candidates: Candidates, kernel: Kernel) -> Pick:
        """The first candidate with the highest gain."""
        gain, feature, at = kernel.highest(jax.lax.stop_gradient(self.gains(candidates)[0]))
        below, above, missing = candidates.sides
        sides = jnp.stack(
            [below[:, feature, at], above[:, feature, at], missing[:, feature, 0]], axis=1
        )
        return Pick(gain, feature, candidates.threshold[feature, at], sides)

    def describe(self, pick: Pick) -> Choice:
        """A node's best candidate in full."""
        below, above, missing = jnp.unstack(pick.sides[:, :, None], axis=1)
        total, goes_left = below + above + missing, jnp.array([[False, True]])
        lefts, rights = below + missing * goes_left, above + missing * ~goes_left
        whole = self.channels.unpack(total[:, 0])
        parent = leaf_weight(whole, self.rules, self.bounds)
        sign = self._required_order(pick.feature, pick.threshold[None])
        gains = self._evaluate(lefts, rights, parent, sign)[0]
        missing_left = self._missing_left(Sides(below, above, missing), gains[1] > gains[0])[0]
        gain = jnp.where(
            pick.gain > -jnp.inf, jnp.where(missing_left, gains[1], gains[0]), -jnp.inf
        )
        if self.score is None:
            gain = formulae.without_rounding(gain, rounding_gain(whole, self.rules, parent))
        children = below + missing * missing_left, above + missing * ~missing_left
        family = self.channels.unpack(jnp.concatenate([*children, total], axis=1))
        weights, covers = leaf_weight(family, self.rules, self.bounds), cover(family, self.rules)
        return Choice(gain, pick.feature, pick.threshold, missing_left, weights.T, covers)
