"""Binning sparse rows on the host, into the bins that they would have if they were dense."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import joblib
import numpy as np

from jaxobj._core.staging import aligned
from jaxobj.data.cuts import between, is_known_category, thresholds_of
from jaxobj.data.sparse import as_scipy, room_for_entries, with_spare_entries
from jaxobj.kernels.sparse import SparseCodes, SparseIndex, SparseRows

_AT_A_TIME, _MOST_COLUMNS = 2**20, 2**16
_BAND_BINS = 2**20  # at most, which bounds a thread's memory
_BAND_WORK = 2**15  # entries and bins, at least
_BAND_ROW = 4  # entries of a typical row, at least, unless memory calls for fewer


def _stretches(starts: np.ndarray) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Some columns at a time: they, their entries, and each entry's place among them."""
    first, columns = 0, len(starts) - 1
    while first < columns:
        stop = int(np.searchsorted(starts, int(starts[first]) + _AT_A_TIME))
        stop = min(max(stop, first + 1), first + _MOST_COLUMNS, columns)
        own = np.repeat(np.arange(stop - first, dtype=np.uint16), np.diff(starts[first : stop + 1]))
        yield slice(first, stop), slice(starts[first], starts[stop]), own
        first = stop


def _distinct(
    column: np.ndarray, values: np.ndarray, mass: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's distinct values in order, with their mass."""
    (order,) = np.nonzero((mass > 0) & ~np.isnan(values))
    order = order[np.argsort(values[order])]
    order = order[np.argsort(column[order], kind="stable")]
    column, values = column[order], values[order]
    is_new = (column[1:] != column[:-1]) | (values[1:] != values[:-1])
    firsts = np.flatnonzero(np.append(True, is_new)[: len(order)])
    return column[firsts].astype(int), values[firsts], np.add.reduceat(mass[order], firsts)


def sparse_thresholds(matrix: SparseRows, weight: np.ndarray | None, max_bins: int) -> np.ndarray:
    """As `host_thresholds` finds them, but only as wide as they need to be."""
    by_column, parts = as_scipy(matrix).tocsc(), []
    weight = np.ones(len(matrix)) if weight is None else weight.astype(float)
    total, counted = weight.sum(), np.count_nonzero(weight)
    for features, entries, column in _stretches(by_column.indptr):
        absent, mass = matrix.absent[features], weight[by_column.indices[entries]]
        stored, rows = (np.bincount(column, x, len(absent)) for x in (mass, mass > 0))
        rest = np.where(rows < counted, np.maximum(total - stored, np.finfo(float).tiny), 0)
        own = np.arange(len(absent), dtype=column.dtype), absent, rest
        given = column, by_column.data[entries], mass
        column, values, mass = _distinct(*map(np.append, given, own))
        starts = np.searchsorted(column, np.arange(len(absent) + 1))
        counts, rank = np.diff(starts), np.arange(len(column)) - starts[column]
        edges = np.full((len(absent), min(max_bins, counts.max() + 2)), np.nan, values.dtype)
        (at,) = np.nonzero((rank > 0) & (counts[column] < max_bins))  # each value has a bin
        with np.errstate(invalid="ignore"):
            edges[:, 0], edges[column[at], rank[at]] = (
                -np.inf,
                between(np, values[at - 1], values[at]),
            )
            for feature in np.flatnonzero(counts >= max_bins):
                part = slice(starts[feature], starts[feature + 1])
                levels, before = (
                    np.append(values[part], edges.dtype.type(np.nan)),
                    np.append(0, np.cumsum(mass[part])),
                )
                edges[feature] = thresholds_of(np, levels.__getitem__, before, max_bins)
        parts.append((features, edges))
    width = min(max_bins, 4 * max(edges.shape[1] for _, edges in parts))
    thresholds = aligned((matrix.shape[1], width), matrix.dtype)
    thresholds.fill(np.nan)
    for features, edges in parts:
        thresholds[features, : edges.shape[1]] = edges
    return thresholds


def _flushed(values: np.ndarray) -> np.ndarray:
    """XLA takes a subnormal number for 0, and the trees will be walked there."""
    return np.where(abs(values) < np.finfo(values.dtype).tiny, 0, values)


def _encoded(
    values: np.ndarray, feature: np.ndarray, thresholds: np.ndarray, categories: np.ndarray | None
) -> np.ndarray:
    width, code = thresholds.shape[1], np.zeros(len(values), np.int32)
    base, edges = feature.astype(np.int64) * width - 1, thresholds.ravel()
    values = _flushed(values)
    for step in reversed(range((width - 1).bit_length())):
        code += (
            values >= _flushed(edges[base + np.minimum(code + (1 << step), width)])
        ) << np.int32(step)
    if categories is None:
        return code
    return np.where(is_known_category(np, values, categories[feature]), values + 1, code)


def sparse_codes(
    matrix: SparseRows, thresholds: np.ndarray, categories: np.ndarray | None, dtype: np.dtype
) -> tuple[Any, np.ndarray]:
    """The codes that differ from their column's absent one, as SciPy's columns; and those."""
    by_column, features = as_scipy(matrix).tocsc(), np.arange(matrix.shape[1])
    absent = _encoded(matrix.absent, features, thresholds, categories).astype(dtype)
    codes = np.empty(by_column.nnz, dtype)
    for own, entries, column in _stretches(by_column.indptr):
        feature = features[own][column]
        found = _encoded(by_column.data[entries], feature, thresholds, categories)
        codes[entries] = found.astype(dtype) ^ absent[feature]
    by_column.data = codes
    by_column.eliminate_zeros()
    by_column.data ^= np.repeat(absent, np.diff(by_column.indptr))
    return by_column, absent


def _bands(by_column: Any, id_starts: np.ndarray) -> np.ndarray:
    """Their first features, so that each has about the same work."""
    work, each_row = id_starts + by_column.indptr.astype(int), by_column.nnz // by_column.shape[0]
    count = min(joblib.cpu_count(), work[-1] // _BAND_WORK, each_row // _BAND_ROW)
    count = max(1, count, min(each_row, id_starts[-1] // _BAND_BINS))
    firsts = np.searchsorted(work, work[-1] * np.arange(count) // count)
    return np.unique(np.append(firsts, by_column.shape[1])).astype(np.int32)


def _index(
    by_column: Any, by_row: SparseRows, bins: np.ndarray, is_special: np.ndarray
) -> SparseIndex:
    absent, count = by_row.absent.astype(np.int32), by_column.nnz
    sizes = np.stack([absent, bins - 1 - absent], axis=1).ravel()
    group_starts = np.append(0, np.cumsum(sizes))
    if group_starts[-1] >= 2**31:
        raise ValueError("`X` has over 2³¹ bins in all. Lower `max_bins`.")
    ids = np.zeros(len(by_row.columns), np.int32)
    for start in range(0, count, _AT_A_TIME):
        own = slice(start, min(count, start + _AT_A_TIME))
        feature, code = by_row.columns[own], by_row.values[own]
        below, above = (
            group_starts[:-1:2][feature] + code,
            group_starts[2::2][feature] + absent[feature] - code,
        )
        ids[own] = np.where(code < absent[feature], below, above)
    groups = np.zeros(room_for_entries(int(group_starts[-1])), np.int32)
    groups[: group_starts[-1]] = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    bands, bounds = _bands(by_column, group_starts[::2]), [by_row.starts[:-1]]
    for first, stop in itertools.pairwise(by_column.indptr[bands]):
        added = np.bincount(by_column.indices[first:stop], minlength=len(by_row))
        bounds.append(bounds[-1] + added.astype(np.int32))
    return SparseIndex(
        by_column.indptr.astype(np.int32),
        with_spare_entries(by_column.indices.astype(np.int32, copy=False)),
        with_spare_entries(by_column.data),
        ids,
        groups,
        group_starts.astype(np.int32),
        bands,
        np.stack(bounds),
        is_special[: len(is_special) * is_special.any()],
    )


def stored(
    by_column: Any, absent: np.ndarray, bins: np.ndarray, is_categorical: np.ndarray
) -> tuple[SparseCodes, bool]:
    """From `sparse_codes`, and each feature's number of bins. And whether a value is missing."""
    rows = by_column.tocsr()
    starts, columns = (x.astype(np.int32, copy=False) for x in (rows.indptr, rows.indices))
    has_gaps = absent == 0
    has_gaps[columns[rows.data == 0]] = True
    by_row = SparseRows(starts, with_spare_entries(columns), with_spare_entries(rows.data), absent)
    del rows, columns
    index = None
    if jax.default_backend() == "cpu":
        index = _index(by_column, by_row, bins, has_gaps | is_categorical)
    return SparseCodes(by_row, index), bool(has_gaps.any())
