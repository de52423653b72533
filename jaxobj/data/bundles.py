"""Columns with few values, packed several to a byte, so that one add sums them all."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.placement import placed_as
from jaxobj.kernels.arrays import BUNDLE_BINS, Bundles, Codes, Layout

_LEAST_ROWS = 16 * BUNDLE_BINS  # with fewer, most nodes are too small to use them
_WORTH_A_COPY = 0.75  # columns for each feature, at most


def _grouped(bins: np.ndarray) -> list[list[int]]:
    groups: list[list[int]] = []
    size = BUNDLE_BINS
    for feature in np.argsort(bins, kind="stable").tolist():
        size *= int(bins[feature])
        if size > BUNDLE_BINS:
            groups.append([])
            size = int(bins[feature])
        groups[-1].append(feature)
    return groups


def bundled(codes: Codes, layout: Layout, bins: np.ndarray) -> Codes:
    """With bundles, if they pay. Each feature's codes are below its count of `bins`."""
    bins = np.maximum(bins, 2)
    groups, (rows, features) = _grouped(bins), codes.by_row.shape
    if rows < _LEAST_ROWS or len(groups) > _WORTH_A_COPY * features:
        return codes
    by_feature, widths = np.asarray(codes.by_feature), layout.spans()[1]
    packed = np.zeros((len(groups), rows), by_feature.dtype)
    column, stride = np.zeros((2, features), np.int32)
    for index, group in enumerate(groups):
        column[group] = index
        if len(group) == 1:
            packed[index] = by_feature[group[0]]
            continue
        widths[group] = bins[group]
        stride[group] = np.prod(bins[group]) // np.cumprod(bins[group])
        for feature in group:
            packed[index] += by_feature[feature] * packed.dtype.type(stride[feature])
    order = np.concatenate(groups, dtype=np.int32)
    bundles = Bundles(packed.T, order, column, stride, widths)
    return codes._replace(bundles=placed_as(codes.by_row, bundles))


def with_more(bundles: Bundles, codes: Array, bins: int) -> Bundles:
    """And `[rows, features]` more codes, which stay alone."""
    new = jnp.arange(codes.shape[1], dtype=jnp.int32)
    places = len(bundles.order) + new, bundles.codes.shape[1] + new, 0 * new, 0 * new + bins
    return jax.tree.map(lambda *parts: jnp.hstack(parts), bundles, Bundles(codes, *places))
