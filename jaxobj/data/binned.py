"""`BinnedData`: features as small integer codes, which histograms are built from."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import count_rows, numbers
from jaxobj._core.placement import is_on_host, placed_as
from jaxobj._core.programs import program
from jaxobj._core.pytree import is_traced, pytree, static
from jaxobj._core.status import Status
from jaxobj._core.types import EitherArray, Numbers, PyTree
from jaxobj.data import sparse, sparse_bins
from jaxobj.data.codes import ROW_AXES, Bins, bins_in_use, categorical_flags, encoded, most_bins
from jaxobj.data.features import Matrix, match_features
from jaxobj.data.schema import Schema
from jaxobj.kernels.arrays import Block, Codes, Layout
from jaxobj.kernels.sharding import RowShards, any_mesh, with_rows_on
from jaxobj.kernels.sparse import SparseCodes, SparseRows


@pytree
class BinnedData:
    """Binned features. Make it once with `bin_features`, and pass it wherever `X` is expected.

    A value's code is the number of its feature's `thresholds` that are at or below it. The first
    threshold is −inf, so code 0 means missing; unused thresholds are NaN. A categorical feature
    has none: its code is its value plus one, if that value is below its count of `categories`.
    """

    stored: Codes | SparseCodes
    thresholds: Array
    categories: Array | None  # [features]; None if all are numbers
    status: Status
    blocks: tuple[Block, ...] = static()
    has_missing: bool = static()
    shards: RowShards | None = static()
    schema: Schema = static()

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.stored, SparseCodes)

    @property
    def dense(self) -> Codes:
        if isinstance(self.stored, SparseCodes):
            raise TypeError("Sparse rows have no matrix of codes. Bin `X.toarray()` for one.")
        return self.stored

    @property
    def codes(self) -> Array:
        return self.dense.by_row

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def ndim(self) -> int:
        return self.thresholds.ndim

    @property
    def layout(self) -> Layout:
        return Layout(self.blocks)

    @property
    def bins(self) -> int:
        """Of the feature that has most."""
        return most_bins(self.blocks)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"BinnedData(shape={self.shape}, bins={self.bins})"

    @any_mesh
    def __getitem__(self, rows: Numbers | slice) -> "BinnedData":
        """Some rows in the same bins: by a slice, by positions, or by a mask."""
        index = _row_index(rows, len(self))
        if isinstance(self.stored, SparseCodes):
            if is_traced(self, index):
                raise ValueError(
                    "Sparse rows cannot be picked under a trace. Give the others weight 0."
                )
            codes, *bins = jax.device_get((self.stored.by_row, self.thresholds, self.categories))
            picked = sparse.as_scipy(codes)[index].tocsc()
            own, _ = sparse_bins.stored(
                picked, codes.absent, bins_in_use(*bins), self.is_categorical
            )
            return dataclasses.replace(self, stored=placed_as(None, own))
        by_row, by_feature, bundles = self.stored
        if not is_traced(by_row, index) and is_on_host(by_row):  # so that no size is compiled
            like, (by_row, by_feature, bundles) = by_row, jax.device_get(self.stored)
        else:
            like = None
        bundles = bundles and bundles._replace(codes=bundles.codes[index])
        stored = Codes(by_row[index], by_feature[:, index], bundles)
        if like is not None:
            return dataclasses.replace(self, stored=placed_as(like, stored))
        shards = self.shards
        if shards is not None:
            if len(stored.by_row) % shards.size:
                raise ValueError(f"Sharded rows must be taken in multiples of {shards.size}.")
            by_row = with_rows_on(shards, stored.by_row)
            stored = Codes(by_row, by_row.T)
        return dataclasses.replace(self, stored=stored)

    @any_mesh
    def transform(self, X: Numbers) -> "BinnedData":
        """Other rows in the same bins. A category that was not seen here counts as missing."""
        values = match_features(X, self.schema)
        count_rows(values, "X")
        return in_bins(
            values, (self.thresholds, self.categories), self.blocks, self.schema, self.status
        )

    def has_bins_of(self, other: "BinnedData") -> bool:
        """Whether the thresholds are the same, so far as that is known."""
        mine, theirs = (jax.tree.leaves((x.thresholds, x.categories)) for x in (self, other))
        if mine[0] is theirs[0] or is_traced(mine, theirs):
            return self.blocks == other.blocks
        pairs = zip(*jax.device_get((mine, theirs)), strict=False)
        return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)

    def anonymous(self) -> "BinnedData":
        """Without names and categories, so that other tables can share a compiled program."""
        return dataclasses.replace(self, schema=None)  # type: ignore[arg-type]

    def varying(self) -> Array:
        """For each feature, whether its rows are in more than one bin."""
        if isinstance(self.stored, SparseCodes):
            return _varying(self.stored.by_row)
        codes: Any = self.stored.by_feature
        if not is_traced(codes) and is_on_host(codes):
            codes = np.asarray(codes)
        return jax.device_put(codes.max(1) > codes.min(1))

    def row_axes(self) -> "BinnedData":
        """Each array's row axis, for `on_kernel`."""
        whole: PyTree = dict(thresholds=None, categories=None, status=None)
        return dataclasses.replace(self, stored=ROW_AXES, **whole)

    @property
    def is_categorical(self) -> np.ndarray:
        return categorical_flags(self.blocks)

    def _with_categories(self, edges: Array, features: Array, codes: Array) -> Array:
        if self.categories is None:
            return edges
        is_known = (codes > 0) & (codes <= self.categories[features])
        return jnp.where(is_known, codes.astype(edges.dtype) - 1, edges)

    def lower_edges(self, features: Array) -> Array:
        """`[features, bins]`: the least value in each bin; NaN for the missing and unused ones."""
        padding = (0, 0), (1, self.bins - self.thresholds.shape[1])
        edges = jnp.pad(self.thresholds[features][:, :-1], padding, constant_values=jnp.nan)
        return self._with_categories(edges, features[:, None], jnp.arange(self.bins)[None])

    def _value_in(self, features: Array, codes: Array) -> Array:
        codes = codes.astype(jnp.int32)
        edges = jnp.pad(self.thresholds[:, :-1], ((0, 0), (1, 0)), constant_values=jnp.nan)
        return self._with_categories(edges.at[features, codes].get(mode="fill"), features, codes)

    def values(self) -> Array | SparseRows:
        """For each cell, a value that falls in its bin."""
        features = jnp.arange(self.shape[1])
        if not isinstance(self.stored, SparseCodes):
            return self._value_in(features[None], self.codes)
        codes = self.stored.by_row
        values, absent = (
            self._value_in(codes.columns, codes.values),
            self._value_in(features, codes.absent),
        )
        return dataclasses.replace(codes, values=values, absent=absent)

    def row_sums(self, function: Callable[[Array], Array], factors: Array) -> Array:
        """Of a function of each code times its feature's factor, in their dtype."""
        if not isinstance(self.stored, SparseCodes):
            terms = function(self.codes) * factors[None]
            return terms.sum(1, terms.dtype)
        codes, usual = self.stored.by_row, function(self.stored.by_row.absent) * factors
        changes = function(codes.values) * factors[codes.columns] - usual[codes.columns]
        return usual.sum(dtype=usual.dtype) + jax.ops.segment_sum(changes, codes.rows(), len(self))


@program
def _varying(codes: SparseRows) -> Array:
    """No stored code is the absent one."""
    (rows, features), values = codes.shape, codes.values.astype(jnp.int32)
    column = jnp.where(codes.rows() < rows, codes.columns, features)
    count = jax.ops.segment_sum(jnp.ones_like(column), column, features)
    low, high = (
        own(values, column, features) for own in (jax.ops.segment_min, jax.ops.segment_max)
    )
    return (count > 0) & ((count < rows) | (low < high))


def in_bins(
    values: Matrix, bins: Bins, blocks: tuple[Block, ...], schema: Schema, status: Status
) -> BinnedData:
    stored, has_missing, shards = encoded(values, bins, blocks, schema)
    return BinnedData(stored, *bins, status, blocks, has_missing, shards, schema)


def _row_index(rows: Numbers | slice, size: int) -> EitherArray:
    """Positions, checked if they are known, since JAX would clamp them."""
    if isinstance(rows, tuple):
        raise TypeError("Only rows can be chosen, with one index: `binned[rows]`.")
    index = np.arange(size)[rows] if isinstance(rows, slice) else numbers(rows, "rows")
    if index.ndim != 1 or not len(index) or index.dtype.kind not in "biu":
        raise TypeError(
            "Choose one or more rows by a slice, a list of integers or a mask, and not by "
            f"{index.dtype}{list(index.shape)}."
        )
    if not is_traced(index):
        index = np.arange(size)[jax.device_get(index)]
        count_rows(index, "The choice")
    elif index.dtype == bool:
        raise TypeError("A traced mask has no fixed count. Pass it as `sample_weight` instead.")
    return index
