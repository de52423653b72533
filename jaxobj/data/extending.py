"""Binned data with more rows, or with more columns."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.padding import padded, room_for
from jaxobj._core.placement import placed_as
from jaxobj.data.binned import BinnedData
from jaxobj.data.bundles import with_more
from jaxobj.kernels.arrays import Block, Codes
from jaxobj.kernels.sparse import SparseCodes, SparseRows


def room_for_rows(values: BinnedData | Array | SparseRows) -> int | None:
    """Empty sparse rows cost nothing for each column."""
    is_sparse = isinstance(values, SparseRows) or (
        isinstance(values, BinnedData) and values.is_sparse
    )
    return room_for(len(values), 0 if is_sparse else values.shape[1])


def with_spare_values[T: Array | SparseRows | None](values: T, size: int) -> T:
    """Known rows, followed by copies of the last, or by empty ones."""
    if isinstance(values, SparseRows):
        return dataclasses.replace(values, starts=padded(values.starts, size + 1))
    return padded(values, size)


def with_spare_codes(data: BinnedData, size: int) -> BinnedData:
    if isinstance(data.stored, SparseCodes):
        if (index := data.stored.index) is not None:
            bounds = np.pad(jax.device_get(index.bounds), ((0, 0), (0, size - len(data))))
            index = index._replace(bounds=placed_as(index.bounds, bounds))
        own = SparseCodes(with_spare_values(data.stored.by_row, size), index)
        return dataclasses.replace(data, stored=own)
    by_row, by_feature, bundles = data.stored
    bundles = bundles and bundles._replace(codes=padded(bundles.codes, size))
    stored = Codes(padded(by_row, size), padded(by_feature, size, axis=1), bundles)
    return dataclasses.replace(data, stored=stored)


def with_columns(data: BinnedData, codes: Array, bins: int) -> BinnedData:
    """With more numeric columns, whose values are their `[rows, columns]` codes."""
    old, new = data.shape[1], codes.shape[1]
    codes, width = codes.astype(data.codes.dtype), max(bins, data.thresholds.shape[1])
    edges = np.tile(np.r_[-np.inf, 2:bins].astype(data.thresholds.dtype), (new, 1))
    thresholds = [
        jnp.pad(x, ((0, 0), (0, width - x.shape[1])), constant_values=jnp.nan)
        for x in (data.thresholds, edges)
    ]
    added, (first, *rest) = tuple(range(old, old + new)), data.blocks
    if first == Block(first.features, bins, False):  # one block is quicker to scan than two
        blocks = (first._replace(features=first.features + added), *rest)
    else:
        blocks = (*data.blocks, Block(added, bins, False))
    by_row, by_feature, bundles = data.dense
    bundles = bundles and with_more(bundles, codes, bins)
    return dataclasses.replace(
        data,
        stored=Codes(jnp.hstack([by_row, codes]), jnp.vstack([by_feature, codes.T]), bundles),
        thresholds=jnp.vstack(thresholds),
        categories=None if data.categories is None else jnp.pad(data.categories, (0, new)),
        blocks=blocks,
    )
