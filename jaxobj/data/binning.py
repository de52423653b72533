"""`bin_features`: choosing each feature's bins."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import float_type, row_weights, whole_number
from jaxobj._core.placement import is_on_host
from jaxobj._core.programs import program
from jaxobj._core.pytree import is_traced
from jaxobj._core.status import Fault, Status, first_fault, flag_rows, raise_if_known, weight_status
from jaxobj._core.types import Columns, EitherArray, Numbers, PyTree
from jaxobj.data import sparse, sparse_bins
from jaxobj.data.binned import BinnedData, in_bins
from jaxobj.data.codes import bins_in_use, require_known
from jaxobj.data.cuts import device_thresholds, host_thresholds
from jaxobj.data.features import Matrix, learn_features
from jaxobj.data.schema import MAX_BINS, MAX_CATEGORIES, Schema
from jaxobj.kernels.arrays import Block
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.kernels.sharding import RowShards, any_mesh, row_shards, with_rows_on
from jaxobj.kernels.sparse import SparseRows

DEFAULT_BINS = 256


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
        require_known(weight)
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


def read_max_bins(given: int | None) -> int:
    return DEFAULT_BINS if given is None else whole_number(given, "max_bins", 3, MAX_BINS)


@any_mesh
def bin_features(
    X: Numbers,
    *,
    max_bins: int = DEFAULT_BINS,
    categorical: Columns | None = None,
    sample_weight: Numbers | None = None,
) -> BinnedData:
    """Cut each column into at most `max_bins` bins of equal weight, one of them for NaN.

    Every row is looked at, so a column with fewer distinct values than that gets a bin for each.
    `categorical` lists columns, by position or name, whose values are labels: they get a bin for
    each label, whatever `max_bins` is. A table's text and category columns need not be listed.
    """
    values, schema = learn_features(X, categorical, max_bins := read_max_bins(max_bins))
    return bin_values(values, schema, max_bins, sample_weight)


def bin_values(
    values: Matrix, schema: Schema, max_bins: int, sample_weight: Numbers | None
) -> BinnedData:
    """Bin values that have been read already."""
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
    needed = np.full(len(schema), max_bins) if xp is jnp else bins_in_use(thresholds, None)
    if counts is not None:
        counts = np.full(len(listed), max_bins - 1) if is_traced(counts) else jax.device_get(counts)
        needed[listed] = counts + 1
    blocks = _blocks(needed, schema, max_bins)
    is_categorical = np.array(schema.categorical)
    width = 2 if blocks[0].is_categorical else blocks[0].width
    thresholds = thresholds[:, :width]
    if counts is not None:
        thresholds = xp.where(is_categorical[:, None], np.nan, thresholds)
    categories = None if counts is None else (is_categorical * (needed - 1)).astype(np.int32)
    bins = _if_possible_now(jax.device_put, (thresholds, categories))
    return in_bins(values, bins, blocks, schema, status)


def as_binned(
    X: Numbers | BinnedData,
    max_bins: int | None,
    categorical: Columns | None,
    sample_weight: Numbers | None = None,
) -> BinnedData:
    if not isinstance(X, BinnedData):
        return bin_features(
            X,
            max_bins=read_max_bins(max_bins),
            categorical=categorical,
            sample_weight=sample_weight,
        )
    if categorical is not None or max_bins is not None:
        raise ValueError(
            "`X` is binned already. Pass `max_bins` and `categorical` to `bin_features`."
        )
    return X
