"""Reading SciPy's sparse matrices, on the host."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxobj.kernels.sparse import SparseRows

MAX_ENTRIES = 2**31 - 2**21
_LEAST_ENTRIES, _STEP = 2**10, 2**20
_EXTREME = 1e-30, 2**24


def room_for_entries(count: int) -> int:
    """Sizes are rounded up, so that similar data shares a compiled program."""
    step = min(_STEP, 2 ** max(_LEAST_ENTRIES - 1, count - 1).bit_length())
    return max(1, -(-count // step)) * step


def with_spare_entries(entries: np.ndarray) -> np.ndarray:
    return np.pad(entries, (0, room_for_entries(len(entries)) - len(entries)))


def some_rows(matrix: SparseRows, start: int, stop: int, size: int) -> SparseRows:
    """Followed by empty ones, up to `size`, and with spare entries."""
    starts = matrix.starts[start : stop + 1]
    own = (with_spare_entries(x[starts[0] : starts[-1]]) for x in (matrix.columns, matrix.values))
    starts = np.pad(starts - starts[0], (0, size + 1 - len(starts)), "edge")
    return SparseRows(starts, *own, matrix.absent)  # type: ignore[call-arg]


def as_scipy(matrix: SparseRows) -> Any:
    """The stored entries."""
    from scipy.sparse import csr_array

    count = matrix.starts[-1]
    return csr_array((matrix.values[:count], matrix.columns[:count], matrix.starts), matrix.shape)


def from_scipy(matrix: Any, absent: np.ndarray | None = None) -> SparseRows:
    if matrix.ndim != 2 or matrix.shape[1] == 0:
        raise ValueError(f"`X` must have shape (rows, features), not {matrix.shape}.")
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"`X` must hold real numbers, not {matrix.dtype}.")
    if matrix.nnz > MAX_ENTRIES:
        raise ValueError(f"`X` stores {matrix.nnz} entries; pass at most {MAX_ENTRIES}.")
    if hasattr(matrix, "check_format"):  # the loops follow its indices
        arrays = matrix.data, matrix.indices, matrix.indptr
        type(matrix)(arrays, matrix.shape).check_format()
    rows = matrix.tocsr()
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    starts, columns = (x.astype(np.int32, copy=False) for x in (rows.indptr, rows.indices))
    absent = np.zeros(rows.shape[1], rows.dtype) if absent is None else absent
    return SparseRows(starts, columns[: rows.nnz], rows.data[: rows.nnz], absent)


def dense_columns(
    matrix: SparseRows, features: Iterable[int], every: int = 1
) -> Iterator[np.ndarray]:
    """Of one row in `every`."""
    if not (features := list(features)):
        return
    picked = as_scipy(matrix)[::every][:, features].tocsc()
    for feature, ends in zip(features, itertools.pairwise(picked.indptr), strict=True):
        column = np.full(picked.shape[0], matrix.absent[feature])
        column[picked.indices[slice(*ends)]] = picked.data[slice(*ends)]
        yield column


def finest_columns(matrix: SparseRows, every: int) -> Iterator[tuple[int, np.ndarray]]:
    """A sample of those that float32 may not serve: the mostly stored, and any of extreme size."""
    sample = as_scipy(matrix)[::every]
    size, counts = abs(sample.data), np.bincount(sample.indices, minlength=matrix.shape[1])
    is_extreme = (size > _EXTREME[1]) | ((size > 0) & (size < _EXTREME[0]))
    features = np.union1d(
        sample.indices[is_extreme], np.flatnonzero(2 * counts > sample.shape[0])
    ).tolist()
    return zip(features, dense_columns(matrix, features, every), strict=True)


def has_sparse_columns(X: object) -> bool:
    is_frame = hasattr(X, "iloc") and hasattr(X, "columns")
    return is_frame and any(hasattr(own, "fill_value") for own in set(X.dtypes.array))  # type: ignore[attr-defined]
