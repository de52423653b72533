"""Choosing the thresholds between bins. `xp` is NumPy on the host, and `jax.numpy` elsewhere."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj.arrays import float_type
from jaxobj.data.schema import Schema
from jaxobj.kernels.base import Kernel

_SUMMARY_SIZE = 2**14  # values that a device offers the others, for each feature
_CELLS_AT_A_TIME = 2**24


def between(xp: Any, lower: Any, upper: Any) -> Any:
    """A threshold with `lower < threshold <= upper`: the midpoint, unless that rounds down."""
    middle = lower / 2 + upper / 2
    return xp.where(middle > lower, middle, upper)


def _bin_starts(xp: Any, mass: Any, bins: int) -> Any:
    """Where each of `bins` bins starts, among distinct values whose masses end in zeros.

    Bins hold equal mass. A value heavier than that counts for just one bin, which leaves the
    other bins to the other values.
    """
    heaviest = xp.sort(mass)[::-1][: bins - 1]
    taken = xp.concatenate([xp.zeros(1), xp.cumsum(heaviest)])
    share = xp.min((xp.sum(mass) - taken) / (bins - xp.arange(len(taken))))
    capped = xp.cumsum(xp.minimum(mass, share))
    # The nudge keeps a sum that lands exactly on a boundary from falling either way.
    starts = xp.searchsorted(capped, share * (xp.arange(bins) - 1e-6)) + (xp.arange(bins) > 0)
    return xp.where(xp.count_nonzero(mass) <= bins, xp.arange(bins), starts)


def _thresholds(xp: Any, values: Any, mass: Any, max_bins: int) -> Any:
    """The lower edge of bins 1, 2, …, padded with NaN to `max_bins`. Bin 0 is for missing values.

    `values` are distinct and ascending, and end with at least one NaN of no mass.
    """
    starts = xp.minimum(_bin_starts(xp, mass, max_bins - 1)[1:], len(values) - 1)
    edges = between(xp, values[starts - 1], values[starts])
    return xp.concatenate(
        [xp.full(1, -np.inf, edges.dtype), edges, xp.full(1, np.nan, edges.dtype)]
    )


def _host_column(column: np.ndarray, weight: np.ndarray | None, max_bins: int) -> np.ndarray:
    if weight is None:
        ordered = np.sort(column)
    else:
        column, weight = column[weight > 0], weight[weight > 0]
        order = np.argsort(np.where(np.isnan(column), np.inf, column))  # NaN slows argsort
        order = order[~np.isnan(column[order])]
        ordered, weight = column[order], weight[order]
    ordered = ordered[: np.searchsorted(ordered, np.nan)]
    is_edge = np.ones(len(ordered) + 1, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_edge[1:-1])
    edges = np.flatnonzero(is_edge)
    before = edges if weight is None else np.append(0, np.cumsum(weight, dtype=float))[edges]
    values = np.append(ordered[edges[:-1]], column.dtype.type(np.nan))
    with np.errstate(invalid="ignore"):
        return _thresholds(np, values, np.diff(before, append=before[-1]), max_bins)


def host_thresholds(
    values: np.ndarray, schema: Schema, weight: np.ndarray | None, max_bins: int
) -> np.ndarray:
    """`[features, max_bins]` thresholds, from NumPy's sort, which is far faster than XLA's."""
    dtype = float_type()  # other threads do not see a `jax.enable_x64` block

    def column(feature: int) -> np.ndarray:
        own = schema.from_origins(values[:, feature], feature).astype(dtype)
        return _host_column(own, weight, max_bins)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return np.stack(list(pool.map(column, range(len(schema)))))


def _distinct(kernel: Kernel, column: Array, weight: Array) -> tuple[Array, Array]:
    keys = jnp.where(weight > 0, column, jnp.nan)
    ordered, sums = kernel.sorted_sums(
        keys[None], jnp.where(jnp.isnan(keys), 0, weight)[None, None]
    )
    ordered = jnp.append(ordered[0], jnp.nan)
    is_first = (ordered != jnp.append(jnp.nan, ordered[:-1])) & ~jnp.isnan(ordered)
    (starts,) = jnp.nonzero(is_first, size=len(ordered), fill_value=len(column))
    return ordered[starts], jnp.diff(sums[0, 0][starts], append=sums[0, 0, -1:])


def device_thresholds(kernel: Kernel, values: Array, weight: Array, *, max_bins: int) -> Array:
    """The same thresholds for values that are traced, on a GPU, or sharded."""

    def column(values: Array) -> Array:
        distinct, mass = _distinct(kernel, values, weight)
        if kernel.axis is not None:
            if len(distinct) > (size := max(_SUMMARY_SIZE, max_bins)):
                starts = jnp.minimum(_bin_starts(jnp, mass, size), len(mass) - 1)
                before = jnp.append(0, jnp.cumsum(mass))
                distinct, mass = distinct[starts], jnp.diff(before[starts], append=before[-1:])
            summaries = lax.all_gather((distinct, mass), kernel.axis, tiled=True)
            distinct, mass = _distinct(kernel, *summaries)
        return _thresholds(jnp, distinct, mass, max_bins)

    together = max(1, _CELLS_AT_A_TIME // len(values)) if kernel.fixed_trips else None
    return jax.lax.map(column, values.T, batch_size=together)
