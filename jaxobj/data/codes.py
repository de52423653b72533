"""Values to their codes, in bins that have been chosen."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.padding import padded, room_for
from jaxobj._core.placement import is_on_host, placed_as
from jaxobj._core.programs import MOST_SMALL, program
from jaxobj._core.pytree import is_traced, is_tracing
from jaxobj._core.staging import aligned
from jaxobj._core.types import EitherArray, PyTree
from jaxobj.data import sparse_bins
from jaxobj.data.bundles import bundled
from jaxobj.data.cuts import is_known_category
from jaxobj.data.features import Matrix
from jaxobj.data.schema import Schema
from jaxobj.kernels.arrays import Block, Codes, Layout
from jaxobj.kernels.base import Kernel
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.kernels.sharding import RowShards, row_shards, with_rows_on
from jaxobj.kernels.sparse import SparseCodes, SparseRows

Bins = tuple[Array, Array | None]  # the thresholds, and the counts of categories
ROW_AXES = Codes._make([0, 1, None])
_CELLS_AT_A_TIME = 2**21  # so that a large host array is never copied whole


def most_bins(blocks: tuple[Block, ...]) -> int:
    return max(block.width for block in blocks)


def categorical_flags(blocks: tuple[Block, ...]) -> np.ndarray:
    flags = np.zeros(sum(len(block.features) for block in blocks), bool)
    for block in blocks:
        flags[list(block.features)] = block.is_categorical
    return flags


def _count_thresholds(
    kernel: Kernel, values: Array, thresholds: Array, *, dtype: np.dtype
) -> Codes:
    return kernel.encode(values, thresholds, dtype)


def _code_type(blocks: tuple[Block, ...]) -> np.dtype:
    return np.dtype(np.uint8 if most_bins(blocks) <= 256 else np.uint16)


@program(static_argnames=("blocks", "shards"), most=MOST_SMALL)
def _encode(
    values: Array, bins: Bins, blocks: tuple[Block, ...], shards: RowShards | None = None
) -> Codes:
    values, (thresholds, categories), dtype = lax.stop_gradient(values), bins, _code_type(blocks)
    codes = on_kernel(
        _count_thresholds, values, thresholds, dtype=dtype,
        shards=shards, in_rows=(0, None), out_rows=ROW_AXES,
    )  # fmt: skip
    if categories is None:
        return codes
    own = jnp.where(is_known_category(jnp, values, categories[None]), values + 1, 0).astype(dtype)
    return Codes(codes.by_row + own, codes.by_feature + own.T)


@program(donate_argnums=0)
def _with_part(codes: Codes, part: Codes, start: Array) -> Codes:
    put = lax.dynamic_update_slice_in_dim
    return jax.tree.map(lambda old, new, axis: put(old, new, start, axis), codes, part, ROW_AXES)


def _codes(values: EitherArray, bins: Bins, blocks: tuple[Block, ...], schema: Schema) -> Codes:
    rows, chunk = len(values), max(1, _CELLS_AT_A_TIME // values.shape[1])
    shards, is_known = row_shards(values), not (is_tracing() or is_traced(values, bins))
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


def bins_in_use(thresholds: EitherArray, categories: np.ndarray | None) -> np.ndarray:
    return 1 + (~np.isnan(thresholds)).sum(1) + (0 if categories is None else categories)


def require_known(arrays: PyTree) -> None:
    if is_traced(arrays):
        raise ValueError(
            "Sparse rows are binned on the host, so not with traced weights or bins. Call "
            "`bin_features` or `transform` outside the trace, and pass its result as `X`."
        )


def encoded(
    values: Matrix, bins: Bins, blocks: tuple[Block, ...], schema: Schema
) -> tuple[Codes | SparseCodes, bool, RowShards | None]:
    """The codes, whether any is missing, and how their rows are sharded."""
    if isinstance(values, SparseRows):
        require_known(bins)
        thresholds, categories = known = jax.device_get(bins)
        found = sparse_bins.sparse_codes(
            schema.to_working(values), thresholds, categories, _code_type(blocks)
        )
        own, has_missing = sparse_bins.stored(
            *found, bins_in_use(*known), categorical_flags(blocks)
        )
        return placed_as(None, own), has_missing, None
    shards = row_shards(values)
    codes = _codes(with_rows_on(shards, values), bins, blocks, schema)
    has_missing = is_traced(codes) or _any_missing(codes.by_row)
    if not (shards or is_traced(codes)) and jax.default_backend() == "cpu":
        codes = bundled(codes, Layout(blocks), bins_in_use(*jax.device_get(bins)))
    return codes, has_missing, shards
