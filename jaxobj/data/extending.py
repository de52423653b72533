"""Binned data with more rows, or with more columns."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.padding import padded
from jaxobj.data.binning import BinnedData
from jaxobj.data.bundles import with_more
from jaxobj.kernels.base import Block, Codes


def with_spare_codes(data: BinnedData, size: int) -> BinnedData:
    """Known rows, followed by copies of the last."""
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
    by_row, by_feature, bundles = data.stored
    bundles = bundles and with_more(bundles, codes, bins)
    return dataclasses.replace(
        data,
        stored=Codes(jnp.hstack([by_row, codes]), jnp.vstack([by_feature, codes.T]), bundles),
        thresholds=jnp.vstack(thresholds),
        categories=None if data.categories is None else jnp.pad(data.categories, (0, new)),
        blocks=blocks,
    )
