"""Matrices that store only some entries, and their histograms in plain XLA."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxobj._core.pytree import pytree, static
from jaxobj.kernels.base import Histograms, Index, Layout, Level, Partition
from jaxobj.kernels.sides import route


@pytree
class SparseRows:
    """Compressed rows, in NumPy or in JAX. Entries after the last row's are padding."""

    starts: Any  # [rows + 1]
    columns: Any  # [entries], rising along a row
    values: Any  # [entries]
    absent: Any  # [features]: what a cell holds if it is not stored

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts) - 1, len(self.absent)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, cells: tuple[Array, Array]) -> Array:
        row, feature = cells
        stop = self.starts[row + 1]

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = low + (high - low) // 2
            is_before = (middle < high) & (self.columns[middle] < feature)
            return jnp.where(is_before, middle + 1, low), jnp.where(is_before, high, middle)

        at, _ = lax.fori_loop(0, self.shape[1].bit_length(), halve, (self.starts[row], stop))
        is_stored = (at < stop) & (self.columns[at] == feature)
        return jnp.where(is_stored, self.values[at], self.absent[feature])

    def rows(self) -> Array:
        """Each entry's. That of padding is one past the last."""
        ends = jnp.zeros(len(self.columns), jnp.int32).at[self.starts[1:]].add(1, mode="drop")
        return jnp.cumsum(ends, dtype=jnp.int32)

    def dense(self) -> Array:
        cells = jnp.broadcast_to(self.absent, self.shape).at[self.rows(), self.columns]
        return cells.set(self.values, mode="drop")


type Values = Array | SparseRows  # as trees are walked with them


class SparseIndex(NamedTuple):
    """The same entries, as the Numba loops read them.

    A feature's bins below its absent one make a *group*, and those above it another, from the top
    down. So a running sum along a group is one side of a split. *Ids* number all groups' bins.
    """

    column_starts: Any  # [features + 1]
    column_rows: Any  # [entries]
    column_codes: Any  # [entries]
    ids: Any  # [entries], by row
    groups: Any  # [ids]: twice the feature, plus 1 if above
    group_starts: Any  # [2 × features + 1]
    # A *band* is a range of features, which one thread works on.
    bands: Any  # [bands + 1]: their first features
    bounds: Any  # [bands + 1, rows]: where each band's entries start in each row
    is_special: Any  # [features], or empty for none: those with categories or missing values


@pytree
class SparseCodes:
    by_row: SparseRows
    index: SparseIndex | None  # on a CPU

    @property
    def shape(self) -> tuple[int, int]:
        return self.by_row.shape

    def at(self, row: Array, feature: Array) -> Array:
        return self.by_row[row, feature]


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
