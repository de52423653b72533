"""Sending rows through trees, in batches of a few fixed sizes so that little is compiled."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import constant
from jaxobj._core.programs import SMALL, program
from jaxobj._core.pytree import is_traced
from jaxobj._core.types import EitherArray, Numbers
from jaxobj.data.binning import BinnedData
from jaxobj.data.features import match_features
from jaxobj.data.schema import Schema
from jaxobj.kernels.base import Forest, Index, Kernel
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.kernels.gpu import footprints
from jaxobj.kernels.sharding import RowShards, row_shards, with_rows_on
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
    kernel: Kernel, values: Array, forest: Forest, rows: Array, trees: Array, depth: int, turns: int
) -> Array:
    if turns == 1:
        return kernel.forest_sum(forest, values, rows, trees, depth)
    return kernel.forest_sum_in_turns(forest, values, rows, trees, depth, turns)


def safe_forest(trees: Trees, features: int, is_sound: bool) -> tuple[Forest, int]:
    """What a kernel may follow the indices of, and how many of its trees make a round.

    Unless the indices are known to be sound, bad ones are looked for, and give NaN.
    """
    forest = trees.forest()
    forest = forest._replace(threshold=jax.lax.stop_gradient(forest.threshold))
    turns = trees.left.shape[-2] if trees.by_output else 1
    return forest if is_sound else poisoned(forest, features), turns


def walk(
    values: Array, rows: Index, shards: RowShards | None, trees: Trees, count: Index,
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

    values: Array
    offset: Array | None
    rows: Array
    shards: RowShards | None
    is_sound: bool  # whether the trees' indices have been checked

    def walk(self, trees: Trees, count: Index) -> Array:
        return walk(self.values, self.rows, self.shards, trees, count, self.is_sound)


@program(static_argnames=("function", "shards", "is_sound"), most=SMALL)
def _apply[S, T](
    function: Callable[[S, Batch], T],
    owner: S,
    values: Array | BinnedData,
    offset: Array | None,
    rows: Array,
    shards: RowShards | None,
    is_sound: bool,
) -> T:
    if isinstance(values, BinnedData):
        values = values.values()
    return function(owner, Batch(values, offset, rows, shards, is_sound))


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
def read_rows_to_predict(X: Numbers, trees: Trees) -> EitherArray: ...
def read_rows_to_predict(X: Numbers | BinnedData, trees: Trees) -> EitherArray | BinnedData:
    if isinstance(X, BinnedData):
        _require_same_bins(X, trees)
        return X
    return match_features(X, trees.schema)


def predict_rows[S, T](
    function: Callable[[S, Batch], T],
    owner: S,
    X: Numbers | BinnedData,
    offset: Any,
    trees: Trees,
    stack: tuple[int, ...] = (),
) -> T:
    """`function(owner, batch)` for all the rows of `X`.

    `offset` is None, or a function that reads the offsets given the number of rows. `stack` is
    the shape of one row's result, if that is large. The caller has checked known `trees`.
    """
    values = read_rows_to_predict(X, trees)
    rows, schema = len(values), trees.schema
    offset = offset and offset(rows)
    apply: Callable[..., T]
    apply = functools.partial(_apply, function, owner, is_sound=not is_traced(trees))
    if isinstance(values, BinnedData):
        offset, shards = with_rows_on(values.shards, offset), values.shards
        return apply(values.anonymous(), offset, constant(rows, np.int32), shards)
    shards = row_shards(values)
    is_far = isinstance(values, jax.Array) and (shards or jax.default_backend() != "cpu")
    if rows <= 1 or is_far or is_traced(values, offset, owner):
        values, offset = with_rows_on(shards, (schema.to_working(values), offset))
        return apply(values, offset, constant(rows, np.int32), shards)

    values, offset = jax.device_get((values, offset))
    cells = max(len(schema), math.prod(stack))
    size = min(max(1, _BATCH_CELLS // cells), 8 ** -(-(rows - 1).bit_length() // 3))
    results = []
    for start in range(0, rows, size):
        count = min(size, rows - start)
        batch = (
            schema.to_working(values[start : start + size]),
            jax.tree.map(lambda x, s=start: x[s : s + size], offset),
        )
        batch = jax.device_put(jax.tree.map(lambda x: _padded(x, size), batch))
        results.append(apply(*batch, constant(count, np.int32), None))
        jax.block_until_ready(results[-2:-1])  # at most two batches are held at a time
    if is_traced(results):
        return jax.tree.map(lambda *parts: jnp.concatenate(parts)[:rows], *results)
    return jax.device_put(
        jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *jax.device_get(results))
    )


def _padded(array: np.ndarray, size: int) -> np.ndarray:
    if len(array) == size:
        return array
    padded = np.zeros((size, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded
