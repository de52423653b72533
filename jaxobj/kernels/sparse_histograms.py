"""The sums of sparse rows, in plain XLA."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxobj._core.pytree import pytree, static
from jaxobj.kernels.arrays import Index, Layout, Level
from jaxobj.kernels.base import Histograms, Partition
from jaxobj.kernels.sides import route
from jaxobj.kernels.sparse import SparseCodes


@pytree
class SparseHistograms(Histograms):
    """They are summed only when they are read, a few nodes at a time."""

    layout: Layout = static()
    wide: DTypeLike = static()
    codes: SparseCodes
    stats: Array  # [rows, channels]; zero for a row that is only routed
    node: Array

    def newest(self, first: Index, width: int) -> Histograms:
        return self.at(first, width)

    def at(self, first: Index, count: int) -> Histograms:
        return dataclasses.replace(self, node=self.node - first)

    def running(self, count: int, index: int) -> Array:
        codes, (features, width, _) = self.codes.by_row, self.layout.blocks[index]
        listed, place = np.asarray(features), np.full(codes.shape[1], len(features), np.int32)
        place[listed] = np.arange(len(listed))
        node, stats, row = self.node, self.stats.astype(self.wide), codes.rows()
        slot = node.at[row].get(mode="fill", fill_value=-1)
        cells = slot, jnp.asarray(place)[codes.columns], codes.values.astype(jnp.int32)
        sums = jnp.zeros((count, len(listed), width, stats.shape[1]), self.wide)
        sums = sums.at[cells].add(stats[row], mode="drop", wrap_negative_indices=False)
        rest = jax.ops.segment_sum(stats, node, count)[:, None] - sums.sum(2)
        is_absent = jnp.arange(width)[None] == codes.absent[listed][:, None]
        sums = jnp.where(is_absent[None, :, :, None], rest[:, :, None], sums)
        return jnp.moveaxis(sums, 3, 1).cumsum(3)

    def descend(self, level: Level, width: int, levels_left: Index) -> Partition:
        return dataclasses.replace(self, node=route(level, self.codes, self.node)[0])

    def leaves(self, left: Array, nodes: Index) -> Array:
        return self.node
