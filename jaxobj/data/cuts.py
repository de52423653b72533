"""Choosing the thresholds between bins. `xp` is NumPy on the host, and `jax.numpy` elsewhere."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import jax.numpy as jnp
import joblib
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import float_type
from jaxobj._core.types import EitherArray
from jaxobj.data.schema import Schema
from jaxobj.kernels.base import Kernel
from jaxobj.kernels.xla import listed

_SUMMARY_SIZE = 2**14  # values that a device offers the others, for each feature
_CELLS_AT_A_TIME = 2**24
_ROWS_TO_SHARE = 2**12  # for each thread; with fewer, they only wait for Python's lock


def between[A: (np.ndarray, Array)](xp: ModuleType, lower: A, upper: A) -> A:
    """A threshold with `lower < threshold <= upper`: the midpoint, unless that rounds down."""
    middle = lower / 2 + upper / 2
    return xp.where(middle > lower, middle, upper)


def _share(xp: ModuleType, mass: EitherArray, bins: int) -> EitherArray:
    """The mass of a bin, if each value that is heavier than that has a bin to itself."""

    def lower(state: tuple[EitherArray, EitherArray]) -> tuple[EitherArray, EitherArray]:
        is_heavy = mass > state[1]
        others = xp.maximum(1, bins - xp.count_nonzero(is_heavy))
        return state[1], xp.where(is_heavy, 0, mass).sum() / others

    def is_falling(state: tuple[EitherArray, EitherArray]) -> EitherArray:
        return (state[1] < state[0]) & (state[1] > 0)

    state = xp.asarray(np.inf, float), mass.sum() / bins
    if xp is not np:
        return lax.while_loop(is_falling, lower, state)[1]
    while is_falling(state) and mass.max() > state[1]:
        state = lower(state)
    return state[1]


def _bin_starts[A: (np.ndarray, Array)](xp: ModuleType, before: A, bins: int) -> A:
    """Where each of `bins` bins starts among distinct values, given the mass `before` each.

    Bins hold equal mass. A value heavier than that counts for just one bin, which leaves the
    other bins to the other values.
    """
    mass, index = xp.diff(before), xp.arange(bins)
    share = _share(xp, mass, bins)
    if xp is not np or mass.max(initial=0) > share:
        before = xp.concatenate([xp.zeros(1), xp.cumsum(xp.minimum(mass, share))])
    # The nudge keeps a sum that lands exactly on a boundary from falling either way.
    targets = share * (index - 1e-6)
    targets = xp.ceil(targets).astype(before.dtype) if before.dtype.kind == "i" else targets
    starts = xp.where(xp.count_nonzero(mass) <= bins, index, xp.searchsorted(before, targets))
    return xp.minimum(starts, len(mass))


def thresholds_of[A: (np.ndarray, Array)](
    xp: ModuleType, value_at: Callable[[A], A], before: A, max_bins: int
) -> A:
    """The lower edge of bins 1, 2, …, padded with NaN to `max_bins`. Bin 0 is for missing values.

    `value_at(i)` is the i-th distinct value, or NaN past the last.
    """
    starts = _bin_starts(xp, before, max_bins - 1)[1:]
    edges = between(xp, value_at(starts - 1), value_at(starts))
    ends = xp.asarray([-np.inf, np.nan], edges.dtype)
    return xp.concatenate([ends[:1], edges, ends[1:]])


def _host_column(column: np.ndarray, weight: np.ndarray | None, max_bins: int) -> np.ndarray:
    if weight is None:
        ordered = np.append(column, column.dtype.type(np.nan))
        ordered[:-1].sort()
    else:
        (rows,) = np.nonzero((weight > 0) & ~np.isnan(column))
        rows = rows[np.argsort(column[rows])]
        ordered, weight = np.append(column[rows], column.dtype.type(np.nan)), weight[rows]
    present = np.searchsorted(ordered, ordered[-1])
    is_first = np.ones(present + 1, bool)
    np.not_equal(ordered[1 : present + 1], ordered[:present], out=is_first[1:])
    firsts = np.flatnonzero(is_first)
    before = firsts if weight is None else np.append(0, np.cumsum(weight, dtype=float))[firsts]
    with np.errstate(invalid="ignore"):
        return thresholds_of(np, lambda index: ordered[firsts[index]], before, max_bins)


def host_thresholds(
    values: np.ndarray, schema: Schema, weight: np.ndarray | None, max_bins: int
) -> np.ndarray:
    """`[features, max_bins]` thresholds, from NumPy's sort, which is far faster than XLA's."""
    dtype = float_type()  # other threads do not see a `jax.enable_x64` block

    def column(feature: int) -> np.ndarray:
        own = schema.from_origins(values[:, feature], feature).astype(dtype, copy=False)
        return _host_column(own, weight, max_bins)

    with ThreadPoolExecutor(min(joblib.cpu_count(), 1 + len(values) // _ROWS_TO_SHARE)) as pool:
        return np.stack(list(pool.map(column, range(len(schema)))))


def _distinct(kernel: Kernel, column: Array, weight: Array | None) -> tuple[Array, Array]:
    """The distinct values, then NaN; and the weight before each."""
    keys = column if weight is None else jnp.where(weight > 0, column, jnp.nan)
    mass = jnp.where(jnp.isnan(keys), 0, jnp.ones_like(keys) if weight is None else weight)
    ordered, sums = kernel.sorted_sums(keys[None], mass[None, None])
    ordered = jnp.append(ordered[0], jnp.nan)
    is_first = (ordered != jnp.append(jnp.nan, ordered[:-1])) & ~jnp.isnan(ordered)
    starts, _ = listed(is_first)
    if weight is None:  # positions are counts, so XLA sorts the keys alone
        return ordered[starts], jnp.minimum(starts, (~jnp.isnan(keys)).sum()).astype(kernel.wide)
    return ordered[starts], sums[0, 0][starts]


def device_thresholds(
    kernel: Kernel, values: Array, weight: Array | None, *, max_bins: int
) -> Array:
    """The same thresholds for values that are traced, on a GPU, or sharded."""

    def column(kernel: Kernel, feature: Array) -> Array:
        distinct, before = _distinct(kernel, values[:, feature], weight)
        if kernel.axis is not None:
            kept = _bin_starts(jnp, before, min(len(values), max(_SUMMARY_SIZE, max_bins)))
            summary = distinct[kept], jnp.diff(before[kept], append=before[-1:])
            distinct, before = _distinct(kernel, *lax.all_gather(summary, kernel.axis, tiled=True))
        return thresholds_of(jnp, distinct.__getitem__, before, max_bins)

    return kernel.map(column, jnp.arange(values.shape[1]), _CELLS_AT_A_TIME // len(values))


def is_known_category(xp: ModuleType, values: EitherArray, counts: EitherArray) -> EitherArray:
    """If so, its code is its value plus one."""
    return (values == xp.floor(values)) & (values >= 0) & (values < counts)
