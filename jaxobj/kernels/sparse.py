"""Matrices that store only some entries."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.pytree import pytree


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
