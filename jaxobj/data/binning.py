"""Features as small integer codes, which histograms are built from."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import count_rows, float_type, row_index, row_weights, whole_number
from jaxobj._core.padding import is_on_host, padded, placed_as, room_for
from jaxobj._core.programs import SMALL, program
from jaxobj._core.pytree import is_traced, pytree, static
from jaxobj._core.staging import aligned
from jaxobj._core.status import Fault, Status, first_fault, flag_rows, raise_if_known, weight_status
from jaxobj._core.types import Columns, EitherArray, Numbers, PyTree
from jaxobj.data import sparse, sparse_bins
from jaxobj.data.bundles import bundled
from jaxobj.data.cuts import device_thresholds, host_thresholds
from jaxobj.data.features import Matrix, learn_features, match_features
from jaxobj.data.schema import MAX_BINS, MAX_CATEGORIES, Schema
from jaxobj.kernels.base import Block, Codes, Kernel, Layout
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.kernels.sharding import RowShards, any_mesh, row_shards, with_rows_on
from jaxobj.kernels.sparse import SparseCodes, SparseRows

_Bins = tuple[Array, Array | None]  # the thresholds, and the counts of categories
_ROW_AXES = Codes._make([0, 1, None])
_CELLS_AT_A_TIME = 2**21  # so that a large host array is never copied whole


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
        return _most_bins(self.blocks)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"BinnedData(shape={self.shape}, bins={self.bins})"

    @any_mesh
    def __getitem__(self, rows: Numbers | slice) -> "BinnedData":
        """Some rows in the same bins: by a slice, by positions, or by a mask."""
        index = row_index(rows, len(self))
        if isinstance(self.stored, SparseCodes):
            if is_traced(self, index):
                raise ValueError(
                    "Sparse rows cannot be picked under a trace. Give the others weight 0."
                )
            codes, *bins = jax.device_get((self.stored.by_row, self.thresholds, self.categories))
            picked = sparse.as_scipy(codes)[np.arange(len(self))[jax.device_get(index)]].tocsc()
            own, _ = sparse_bins.stored(
                picked, codes.absent, _bins_in_use(*bins), self.is_categorical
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
        return _binned(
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
        return dataclasses.replace(self, stored=_ROW_AXES, **whole)

    @property
    def is_categorical(self) -> np.ndarray:
        return _is_categorical(self.blocks)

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

    def row_sums(self, function: Callable[[Array], Array], is_read: np.ndarray) -> Array:
        """Of a function of each code in some of the features, in its own dtype."""
        if not isinstance(self.stored, SparseCodes):
            terms = function(self.codes) * is_read[None]
            return terms.sum(1, terms.dtype)
        codes, usual = self.stored.by_row, function(self.stored.by_row.absent) * is_read
        changes = (
            function(codes.values) * jnp.asarray(is_read)[codes.columns] - usual[codes.columns]
        )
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


def _most_bins(blocks: tuple[Block, ...]) -> int:
    return max(block.width for block in blocks)


def _is_categorical(blocks: tuple[Block, ...]) -> np.ndarray:
    flags = np.zeros(sum(len(block.features) for block in blocks), bool)
    for block in blocks:
        flags[list(block.features)] = block.is_categorical
    return flags


def _count_thresholds(
    kernel: Kernel, values: Array, thresholds: Array, *, dtype: np.dtype
) -> Codes:
    return kernel.encode(values, thresholds, dtype)


def _code_type(blocks: tuple[Block, ...]) -> np.dtype:
    return np.dtype(np.uint8 if _most_bins(blocks) <= 256 else np.uint16)


@program(static_argnames=("blocks", "shards"), most=SMALL)
def _encode(
    values: Array, bins: _Bins, blocks: tuple[Block, ...], shards: RowShards | None = None
) -> Codes:
    values, (thresholds, categories), dtype = lax.stop_gradient(values), bins, _code_type(blocks)
    codes = on_kernel(
        _count_thresholds, values, thresholds, dtype=dtype,
        shards=shards, in_rows=(0, None), out_rows=_ROW_AXES,
    )  # fmt: skip
    if categories is None:
        return codes
    is_known = (values == jnp.floor(values)) & (values >= 0) & (values < categories[None])
    own = jnp.where(is_known, values + 1, 0).astype(dtype)
    return Codes(codes.by_row + own, codes.by_feature + own.T)


@program(donate_argnums=0)
def _with_part(codes: Codes, part: Codes, start: Array) -> Codes:
    put = lax.dynamic_update_slice_in_dim
    return jax.tree.map(lambda old, new, axis: put(old, new, start, axis), codes, part, _ROW_AXES)


def _codes(values: EitherArray, bins: _Bins, blocks: tuple[Block, ...], schema: Schema) -> Codes:
    rows, chunk = len(values), max(1, _CELLS_AT_A_TIME // values.shape[1])
    shards, is_known = row_shards(values), not is_traced(values, jax.device_put(bins))
    is_near = is_known and not shards and jax.default_backend() == "cpu" and is_on_host(values)
    if is_near and rows <= chunk and (size := room_for(*values.shape)):
        spare = placed_as(values, padded(schema.to_working(np.asarray(values)), size))
        by_row, by_feature, _ = jax.device_get(_encode(spare, bins, blocks))
        return Codes(*placed_as(values, (by_row[:rows], by_feature[:, :rows])))
    if not is_known or rows <= chunk or (isinstance(values, jax.Array) and not is_near):
        return _encode(schema.to_working(values), bins, blocks, shards)
    like, values = values, np.asarray(values)
    # The last part overlaps the one before, to keep its shape.
    starts = [min(start, rows - chunk) for start in range(0, rows, chunk)]
    parts = (_encode(schema.to_working(values[s : s + chunk]), bins, blocks) for s in starts)
    shapes, dtype = (values.shape, values.shape[::-1]), _code_type(blocks)
    if jax.default_backend() != "cpu":
        codes = Codes(jnp.empty(shapes[0], dtype), jnp.empty(shapes[1], dtype))
        for start, part in zip(starts, parts, strict=True):
            codes = _with_part(codes, part, np.int32(start))
        return codes
    by_row, by_feature = (aligned(shape, dtype) for shape in shapes)
    for start, part in zip(starts, parts, strict=True):
        by_row[start : start + chunk], by_feature[:, start : start + chunk] = jax.device_get(
            part[:2]
        )
    return Codes(*placed_as(like, (by_row, by_feature)))


_least = program(jnp.min)


def _any_missing(codes: Array) -> bool:
    return not (np.asarray(codes).min() if is_on_host(codes) else jax.device_get(_least(codes)))


def _bins_in_use(thresholds: EitherArray, categories: np.ndarray | None) -> np.ndarray:
    return 1 + (~np.isnan(thresholds)).sum(1) + (0 if categories is None else categories)


def _require_known(arrays: PyTree) -> None:
    if is_traced(arrays):
        raise ValueError(
            "Sparse rows are binned on the host, so not with traced weights or bins. Call "
            "`bin_features` or `transform` outside the trace, and pass its result as `X`."
        )


def _binned(
    values: Matrix,
    bins: _Bins,
    blocks: tuple[Block, ...],
    schema: Schema,
    status: Status,
) -> BinnedData:
    if isinstance(values, SparseRows):
        _require_known(bins)
        thresholds, categories = known = jax.device_get(bins)
        found = sparse_bins.sparse_codes(
            schema.to_working(values), thresholds, categories, _code_type(blocks)
        )
        own, has_missing = sparse_bins.stored(*found, _bins_in_use(*known), _is_categorical(blocks))
        return BinnedData(placed_as(None, own), *bins, status, blocks, has_missing, None, schema)
    shards = row_shards(values)
    codes = _codes(with_rows_on(shards, values), bins, blocks, schema)
    has_missing = is_traced(codes) or _any_missing(codes.by_row)
    if not (shards or is_traced(codes)) and jax.default_backend() == "cpu":
        codes = bundled(codes, Layout(blocks), _bins_in_use(*jax.device_get(bins)))
    return BinnedData(codes, *bins, status, blocks, has_missing, shards, schema)


def _blocks(needed: np.ndarray, schema: Schema, max_bins: int) -> tuple[Block, ...]:
    """Group features by kind. Widths are rounded up, so that similar data compiles once."""
    is_categorical, blocks = np.array(schema.categorical), []
    kinds = [~is_categorical, is_categorical & (needed <= 256), is_categorical & (needed > 256)]
    for kind, members in enumerate(kinds):
        if members.any():
            bits = int(needed[members].max() - 1).bit_length()
            width = 2**bits if kind else min(max_bins, 4 ** -(-bits // 2))
            blocks.append(Block(tuple(np.flatnonzero(members).tolist()), width, kind > 0))
    return tuple(blocks)


def _category_counts(
    xp: ModuleType,
    listed: Iterable[int],
    limit: int,
    values: EitherArray,
    weight: EitherArray | None,
) -> tuple[EitherArray, EitherArray]:
    """How many codes each categorical column has, and the bad rows. A negative code is missing."""
    columns = values[:, list(listed)].astype(float_type())
    columns = columns if weight is None else xp.where(weight[:, None] > 0, columns, -1)
    is_present = columns >= 0
    is_bad = is_present & ((columns >= limit) | (columns != xp.floor(columns)))
    counts = xp.max(xp.where(is_present & ~is_bad, columns, 0), axis=0).astype(np.int32) + 1
    return counts, is_bad.any(axis=1)


_weight_status = program(weight_status)
_device_category_counts = program(functools.partial(_category_counts, jnp), static_argnums=(0, 1))


@program
def _with_bad_codes(status: Status, is_bad: Array) -> Status:
    return first_fault(status, flag_rows(Fault.CATEGORY, is_bad))


def _if_possible_now[T](function: Callable[..., T], *arguments: PyTree) -> T:
    """Known arguments give a known result, even inside a trace.

    `jax.ensure_compile_time_eval` would also put constants as long as the rows into the program.
    """
    with contextlib.nullcontext() if is_traced(arguments) else jax.core.eval_context():
        return function(*arguments)


def _check_weights(weight: Array | None) -> Status:
    if weight is not None and not is_traced(weight) and is_on_host(weight):
        known = jax.device_get(weight)
        if known.min() >= 0 and 0 < known.max() < np.inf:  # so sound weights compile nothing
            weight = None
    return _if_possible_now(_weight_status, weight)


@program(static_argnames=("max_bins", "shards"))
def _traced_thresholds(
    values: Array, weight: Array | None, max_bins: int, shards: RowShards | None
) -> Array:
    arguments = lax.stop_gradient((values, weight))
    return on_kernel(device_thresholds, *arguments, max_bins=max_bins, shards=shards, in_rows=0)


def _numeric_thresholds(
    values: Matrix, weight: Array | None, schema: Schema, max_bins: int
) -> EitherArray:
    if isinstance(values, SparseRows):
        _require_known(weight)
        return sparse_bins.sparse_thresholds(
            schema.to_working(values), jax.device_get(weight), max_bins
        )
    shards = row_shards(values)
    is_near = not isinstance(values, jax.Array) or jax.default_backend() == "cpu"
    if is_near and not shards and not is_traced(values, weight):
        return host_thresholds(np.asarray(values), schema, jax.device_get(weight), max_bins)
    values, weight = with_rows_on(shards, (schema.to_working(values), weight))
    thresholds = _traced_thresholds(values, weight, max_bins, shards)
    return thresholds if is_traced(thresholds) else jax.device_get(thresholds)


@any_mesh
def bin_features(
    X: Numbers,
    *,
    max_bins: int = 256,
    categorical: Columns | None = None,
    sample_weight: Numbers | None = None,
) -> BinnedData:
    """Cut each column into at most `max_bins` bins of equal weight, one of them for NaN.

    Every row is looked at, so a column with fewer distinct values than that gets a bin for each.
    `categorical` lists columns, by position or name, whose values are labels: they get a bin for
    each label, whatever `max_bins` is. A table's text and category columns need not be listed.
    """
    values, schema = learn_features(X, categorical, whole_number(max_bins, "max_bins", 3, MAX_BINS))
    return bin_values(values, schema, max_bins, sample_weight)


def bin_values(
    values: Matrix, schema: Schema, max_bins: int, sample_weight: Numbers | None
) -> BinnedData:
    """Bin values that have been read already."""
    max_bins = whole_number(max_bins, "max_bins", 3, MAX_BINS)
    weight = row_weights(sample_weight, len(values), "X")
    listed = np.flatnonzero(schema.categorical)
    status, counts = _check_weights(weight), None
    if len(listed):
        known = None if is_traced(weight) else weight
        limit = max_bins - 1 if is_traced(values) else MAX_CATEGORIES
        if isinstance(values, SparseRows):
            columns = np.stack(list(sparse.dense_columns(values, listed)), axis=1)
            counts, is_bad = _category_counts(
                np, range(len(listed)), limit, columns, jax.device_get(known)
            )
        elif is_traced(values) or not is_on_host(values):
            count = functools.partial(_device_category_counts, tuple(listed.tolist()), limit)
            counts, is_bad = _if_possible_now(count, values, known)
        else:
            counts, is_bad = _category_counts(
                np, listed, limit, np.asarray(values), jax.device_get(known)
            )
        if not isinstance(is_bad, np.ndarray) or is_bad.any():
            status = _if_possible_now(_with_bad_codes, status, is_bad)
    raise_if_known(status)

    thresholds = _numeric_thresholds(values, weight, schema, max_bins)
    xp: ModuleType = jnp if is_traced(thresholds) else np
    needed = np.full(len(schema), max_bins) if xp is jnp else _bins_in_use(thresholds, None)
    if counts is not None:
        counts = np.full(len(listed), max_bins - 1) if is_traced(counts) else jax.device_get(counts)
        needed[listed] = counts + 1
    blocks = _blocks(needed, schema, max_bins)
    is_categorical = _is_categorical(blocks)
    width = 2 if blocks[0].is_categorical else blocks[0].width
    thresholds = thresholds[:, :width]
    if counts is not None:
        thresholds = xp.where(is_categorical[:, None], np.nan, thresholds)
    categories = None if counts is None else (is_categorical * (needed - 1)).astype(np.int32)
    bins = _if_possible_now(jax.device_put, (thresholds, categories))
    return _binned(values, bins, blocks, schema, status)
