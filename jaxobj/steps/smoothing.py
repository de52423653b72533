"""Smooth trees: half of the rows choose the splits, and each leaf leans on its ancestors.

Thresholds then vary from round to round, and a split counts for less the fewer rows it has. So
one depth serves both noisy tables and clean ones.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import along_rows
from jaxobj._core.hashing import GOLDEN, mixed
from jaxobj.data.binned import BinnedData
from jaxobj.data.rows import Rows
from jaxobj.kernels.sharding import RowShards, with_rows_on
from jaxobj.splits.newton import Regularizers, cover
from jaxobj.splits.stats import Channels, as_columns
from jaxobj.steps.marks import bucket_of, by_features, heavy_buckets
from jaxobj.steps.units import count_of
from jaxobj.trees.grow import Grow
from jaxobj.trees.limits import Limits
from jaxobj.trees.monotone import constrain
from jaxobj.trees.sums import node_weights
from jaxobj.trees.tree import Tree

_HALF_COUNT = 2.5  # times the root of the rows: a split of so many counts for half


class Smoothing(NamedTuple):
    marks: Array
    is_common: Array  # without rows this alike, a tree would miss a part of the table
    share: Array  # of a tree's cover: a split of that much counts for half
    easing: Array  # the most of its cover that `min_child_weight` may ask for
    # For each output, if it may have one. The first tree adds it, unseen by the rest.
    lift: Array | None = None

    @classmethod
    def of(cls, data: BinnedData, rows: Rows, easing: Array) -> "Smoothing":
        marks = by_features(data)
        is_common = heavy_buckets(marks, rows)[bucket_of(marks)]
        share = _HALF_COUNT * lax.rsqrt(count_of(rows))
        return cls(marks, with_rows_on(rows.shards, is_common), share, easing)

    def growing(self, grow: Grow, index: Array, shards: RowShards | None) -> Grow:
        """`grow` on this round's half of the rows, with the weights and covers of them all."""
        draw = mixed(self.marks + GOLDEN * (index.astype(jnp.uint32) + 1))
        is_drawn = self.is_common | (draw < 2**31 - 1)

        def on_half(
            g: Array, h: Array, rules: Regularizers, limits: Limits, counts: Array | None
        ) -> tuple[Tree, Array]:
            half_g, half_h = (jnp.where(along_rows(is_drawn, x), x, 0) for x in (g, h))
            channels, stats = Channels.of(g, h), jnp.hstack(as_columns(g, h))
            bend = Rows(None, shards=shards).total(as_columns(g, h)[1])
            whole = cover(channels.unpack(jnp.pad(bend, (channels.outputs, 0))), rules)
            least = jnp.fmin(rules.min_child_weight, lax.stop_gradient(self.easing * abs(whole)))
            eased = dataclasses.replace(rules, min_child_weight=least)
            tree, leaf = grow(half_g, half_h, eased, limits, is_drawn & (counts is None or counts))
            value, sums = node_weights(tree, leaf, stats, channels, rules, shards)
            if limits.monotone is not None:
                value = constrain(tree, value, limits.monotone)
            covers = cover(channels.unpack(sums.T), rules)
            return dataclasses.replace(tree, value=value, cover=covers), leaf

        return on_half


def node_means(tree: Tree, weight: Array) -> Array:
    """`[nodes, outputs]`: each node's mean of its leaves' weights, by cover."""
    covers = jnp.where(tree.cover > 0, tree.cover, 1)[:, None]
    means = tree.subtree_sums(weight * covers) / covers
    return jnp.where(tree.is_leaf[:, None], weight, means)


def trust(tree: Tree, share: Array) -> Array:
    """`[nodes, 1]`: how much the split above each node counts."""
    covers = jnp.where(tree.cover[0] > 0, tree.cover[tree.parents()] / tree.cover[0], 1)
    return (covers / (covers + share))[:, None]


def blended(tree: Tree, weight: Array, share: Array) -> Array:
    """Each split moves its children only part of the way, from its own mean to theirs.

    A leaf is so a mean of its ancestors, which keeps every bound and monotone constraint.
    """
    parent, means = tree.parents(), node_means(tree, weight)
    moves = trust(tree, share) * (means - means[parent])
    return lax.fori_loop(0, tree.depth, lambda _, own: own[parent] + moves, means)
