"""What a node inherits from the splits above it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.hashing import mixed
from jaxobj.kernels.arrays import Choice
from jaxobj.splits.newton import Bounds
from jaxobj.splits.scan import Search
from jaxobj.trees.limits import Limits
from jaxobj.trees.monotone import child_bounds, unbounded


class Lineage(NamedTuple):
    """Arrays with an entry for each of some nodes. One is None if no limit needs it."""

    bounds: Bounds | None
    groups: Array | None  # those that hold every feature on the path
    is_allowed: Array | None  # [nodes, features]: by those
    mark: Array | None  # a hash of the path, so that a draw does not depend on nodes' numbers

    @classmethod
    def of_roots(cls, limits: Limits, search: Search, count: int) -> "Lineage":
        weights, groups = jnp.zeros((count, search.channels.outputs), search.dtype), limits.groups
        return cls(
            None if limits.monotone is None else unbounded(weights),
            None if groups is None else jnp.ones((count, len(groups)), bool),
            None if groups is None else jnp.ones((count, groups.shape[1]), bool),
            None if limits.seed is None else jnp.full(count, limits.seed),
        )

    def of_children(self, limits: Limits, choice: Choice, columns: int) -> "Lineage":
        """With an axis for the two sides, after that of the nodes."""
        feature = jnp.asarray(limits.sources(columns))[choice.feature]
        bounds = groups = is_allowed = mark = None
        if self.bounds is not None and limits.monotone is not None:
            weights = jnp.unstack(choice.weight[:, :2], axis=1)
            bounds = child_bounds(self.bounds, limits.monotone[feature], choice.threshold, *weights)
        if self.groups is not None and limits.groups is not None:
            groups = self.groups & limits.groups.T[feature]
            is_own = feature[:, None] == jnp.arange(limits.groups.shape[1])[None]
            is_allowed = is_own | (groups[:, :, None] & limits.groups[None]).any(1)
            groups, is_allowed = (jnp.stack([x, x], axis=1) for x in (groups, is_allowed))
        if self.mark is not None:
            mark = mixed(self.mark[:, None] + jnp.array([[1, 2]], jnp.uint32))
        return Lineage(bounds, groups, is_allowed, mark)

    def narrow(self, search: Search, limits: Limits, columns: int) -> Search:
        """The search for these nodes."""
        is_allowed, features = self.is_allowed, columns - len(limits.stand_ins)
        if self.mark is not None and limits.node_share is not None:
            is_open = (
                jnp.ones((len(self.mark), features), bool) if is_allowed is None else is_allowed
            )
            if limits.is_usable is not None:
                is_open &= limits.is_usable[None, :features]
            is_allowed = jax.vmap(_draw, (0, 0, None))(is_open, self.mark, limits.node_share)
        if is_allowed is not None:
            is_allowed = is_allowed[:, limits.sources(columns)]
        return dataclasses.replace(search, bounds=self.bounds, is_allowed=is_allowed)


def _draw(is_open: Array, mark: Array, share: Array) -> Array:
    """Each by itself, since an exact count would need a sort for each node. At least one."""
    bits = mixed(mark ^ mixed(jnp.arange(1, len(is_open) + 1, dtype=jnp.uint32)))
    chance = jnp.where(is_open, (bits >> 8).astype(jnp.float32) * 2**-24, 1)
    return is_open & (chance <= jnp.maximum(share, chance.min()))
