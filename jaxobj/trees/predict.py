"""Sending rows through trees, in batches of a few fixed sizes so that little is compiled."""

import math
import weakref
from collections.abc import Callable
from typing import NamedTuple, Protocol, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import constant
from jaxobj._core.placement import on_host
from jaxobj._core.programs import MOST_SMALL, program
from jaxobj._core.pytree import is_traced
from jaxobj._core.staging import first_rows, staged
from jaxobj._core.types import Numbers, PyTree
from jaxobj.data.binned import BinnedData
from jaxobj.data.features import Matrix, as_values, match_features
from jaxobj.data.schema import Schema
from jaxobj.data.sparse import some_rows
from jaxobj.kernels.arrays import Forest, Index
from jaxobj.kernels.base import Kernel
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.kernels.gpu import footprints
from jaxobj.kernels.sharding import RowShards, row_shards, with_rows_on
from jaxobj.kernels.sparse import SparseRows, Values
from jaxobj.trees.soundness import poisoned

_BATCH_CELLS = 2**22


class Trees(Protocol):
    """What prediction reads of a `Tree`, whose module imports this one."""

    @property
    def feature(self) -> Array: ...
    @property
    def threshold(self) -> Array: ...
    @property
    def left(self) -> Array: ...
    @property
    def value(self) -> Array: ...
    @property
    def depth(self) -> int: ...
    @property
    def schema(self) -> Schema: ...
    @property
    def by_output(self) -> bool: ...
    @property
    def margin_shape(self) -> tuple[int, ...]: ...
    def forest(self) -> Forest: ...


def _forest_sum(
    kernel: Kernel,
    values: Values,
    forest: Forest,
    rows: Array,
    trees: Array,
    depth: int,
    turns: int,
) -> Array:
    return kernel.forest_sum(forest, values, rows, trees, depth, turns)


def safe_forest(trees: Trees, features: int, is_sound: bool) -> tuple[Forest, int]:
    """What a kernel may follow the indices of, and how many of its trees make a round.

    Unless the indices are known to be sound, bad ones are looked for, and give NaN.
    """
    forest = trees.forest()
    forest = forest._replace(threshold=jax.lax.stop_gradient(forest.threshold))
    turns = trees.left.shape[-2] if trees.by_output else 1
    return forest if is_sound else poisoned(forest, features), turns


def walk(
    values: Values, rows: Index, shards: RowShards | None, trees: Trees, count: Index,
    is_sound: bool = True,
) -> Array:  # fmt: skip
    """The sum of each row's leaves in the first `count` rounds of `trees`."""
    shape = (len(values), *trees.margin_shape)
    if trees.left.size == 0:
        return jnp.zeros(shape, values.dtype)
    forest, turns = safe_forest(trees, values.shape[1], is_sound)
    return on_kernel(
        _forest_sum, jax.lax.stop_gradient(values), forest, rows, count * turns, depth=trees.depth,
        turns=turns, shards=shards, in_rows=(0, None, None, None), out_rows=0,
        footprint=footprints.of_walking(len(values), len(forest.left), math.prod(shape[1:])),
    ).reshape(shape)  # fmt: skip


class Batch(NamedTuple):
    """Rows inside a compiled program. Those from `rows` on are padding."""

    values: Values
    offset: Array | None
    rows: Array
    shards: RowShards | None
    is_sound: bool  # whether the trees' indices have been checked

    def walk(self, trees: Trees, count: Index) -> Array:
        return walk(self.values, self.rows, self.shards, trees, count, self.is_sound)


@program(static_argnums=(0, 1, 2), most=MOST_SMALL)
def _apply[T](
    function: Callable[..., T], shards: RowShards | None, is_sound: bool, owner: PyTree,
    values: Values | BinnedData, offset: Array | None, rows: Array, *more: Array,
) -> T:  # fmt: skip
    if isinstance(values, BinnedData):
        values = values.values()
    return function(owner, Batch(values, offset, rows, shards, is_sound), *more)


def _require_same_bins(data: BinnedData, trees: Trees) -> None:
    """Bins say which side of a threshold a value is on only if the threshold is one of theirs."""
    fits = data.schema.agrees_with(trees.schema)
    if fits and not is_traced(data.thresholds, trees):
        edges, trees = jax.device_get((data.thresholds, trees))
        is_numeric = ~np.isnan(trees.threshold)
        used = trees.threshold[is_numeric], trees.feature[is_numeric]
        fits = all(np.isin(used[0][used[1] == f], edges[f]).all() for f in np.unique(used[1]))
    if not fits:
        raise ValueError(
            "`X` is binned differently from the training data. Pass the raw rows, or "
            "`training_bins.transform(rows)`."
        )


@overload
def read_rows_to_predict(X: BinnedData, trees: Trees) -> BinnedData: ...
@overload
def read_rows_to_predict(X: Numbers, trees: Trees) -> Matrix: ...
def read_rows_to_predict(X: Numbers | BinnedData, trees: Trees) -> Matrix | BinnedData:
    if isinstance(X, BinnedData):
        _require_same_bins(X, trees)
        return X
    return match_features(X, trees.schema)


class RowProgram[T]:
    """`function(owner, batch, *more)` for any rows. Kept, it makes later calls cheaper.

    Known `trees` must have been checked. `shape` is that of one row's result, if it is large.
    """

    def __init__(
        self, function: Callable[..., T], owner: PyTree, trees: Trees, shape: tuple[int, ...]
    ) -> None:
        self.function, self.owner, self.trees = function, owner, trees
        self.schema = trees.schema
        self.is_sound, self.is_traced = not is_traced(trees), is_traced(owner)
        self.result_size = math.prod(shape)
        self.programs = weakref.WeakValueDictionary[tuple[int, bool, bool], Callable[..., T]]()

    def __call__(
        self, X: Numbers | BinnedData, read_offset: Callable[[int], Array | None] | None,
        *more: Array,
    ) -> T:  # fmt: skip
        """`read_offset` is given the number of rows."""
        values = read_rows_to_predict(X, self.trees)
        rows = len(values)
        offset = read_offset(rows) if read_offset else None
        if isinstance(values, BinnedData):
            offset, shards = with_rows_on(values.shards, offset), values.shards
            values = values.anonymous()
        else:
            shards = row_shards(values) if isinstance(values, jax.Array) else None
            is_far = isinstance(values, jax.Array) and (shards or jax.default_backend() != "cpu")
            if rows and not (is_far or self.is_traced or is_traced(values, offset, more)):
                own = values if isinstance(values, SparseRows) else on_host(values)
                return self.in_batches(own, None if offset is None else on_host(offset), *more)
            values, offset = with_rows_on(shards, (as_values(values, self.schema), offset))
        fixed = self.function, shards, self.is_sound, self.owner
        found: T = _apply(*fixed, values, offset, constant(rows, np.int32), *more)
        return found

    def _part(self, values: np.ndarray | SparseRows, start: int, size: int) -> Values | np.ndarray:
        if isinstance(values, SparseRows):
            return self.schema.to_working(some_rows(values, start, start + size, size))
        return staged(self.schema.from_origins(values[start : start + size]), size)

    def in_batches(
        self, values: np.ndarray | SparseRows, offset: np.ndarray | None, *more: Array
    ) -> T:
        """For one or more rows that have been read, where nothing is traced."""
        rows, results = len(values), list[T]()
        is_sparse = isinstance(values, SparseRows)
        width = len(values.columns) // rows if isinstance(values, SparseRows) else len(self.schema)
        most = _BATCH_CELLS // max(
            1 << width.bit_length() if is_sparse else width, self.result_size
        )
        size = min(max(1, most), 8 ** -(-(rows - 1).bit_length() // 3))
        for start in range(0, rows, size):
            arguments = (
                self.function, None, self.is_sound, self.owner,
                self._part(values, start, size),
                None if offset is None else staged(offset[start : start + size], size),
                constant(min(size, rows - start), np.int32), *more,
            )  # fmt: skip
            key = size, offset is None, is_sparse
            if (
                is_sparse or (chosen := self.programs.get(key)) is None
            ):  # its entries vary in number
                chosen = self.programs[key] = _apply.chosen_for(*arguments)
            with jax.transfer_guard_host_to_device("allow"):  # as `device_put` does, but sooner
                results.append(chosen(*arguments))
            if start:
                jax.block_until_ready(results[-2])  # at most two batches are held at a time
        return results[0] if rows == size else first_rows(results, rows)
