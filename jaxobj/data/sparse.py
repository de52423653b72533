"""Reading SciPy's sparse matrices, and pandas tables with sparse columns, on the host."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxobj._core.types import Columns
from jaxobj.data.schema import Schema, declared_categorical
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


def with_dense_columns(frame: Any) -> Any:
    frame = frame.copy()
    for at, kind in enumerate(frame.dtypes):
        if hasattr(kind, "fill_value"):
            frame.isetitem(at, frame.iloc[:, at].sparse.to_dense())
    return frame


def _split(frame: Any, are_numbers: list[bool]) -> tuple[list[int], Any]:
    """The positions of the columns to be read as any table's are, and that table."""
    from jaxobj.data.tables import as_table

    kinds = list(frame.dtypes)
    is_sparse = [hasattr(kind, "fill_value") for kind in kinds]
    others = [
        at for at, kind in enumerate(kinds)
        if not (is_sparse[at] and are_numbers[at] and kind.subtype.kind in "biuf")
    ]  # fmt: skip
    return others, as_table(with_dense_columns(frame.iloc[:, others])) if others else None


def _joined(frame: Any, dense: dict[int, np.ndarray]) -> SparseRows:
    from scipy.sparse import csc_array

    rows, values, absent = [], [], np.zeros(frame.shape[1])
    for at, (_, column) in enumerate(frame.items()):
        if at in dense:
            rows.append(np.flatnonzero(dense[at] != 0).astype(np.int32))
            values.append(dense[at][rows[-1]])
            continue
        own = column.array
        rows.append(own.sp_index.to_int_index().indices)
        values.append(own.sp_values)
        absent[at] = (
            own.fill_value if isinstance(own.fill_value, int | float | np.generic) else np.nan
        )
    starts = np.cumsum([0, *map(len, rows)])
    arrays = np.concatenate(values), np.concatenate(rows), starts
    return from_scipy(csc_array(arrays, frame.shape), absent)


def learn_frame(frame: Any, categorical: Columns | None) -> tuple[SparseRows, Schema]:
    from jaxobj.data.tables import column_names, learn_table

    names = column_names(frame.columns.tolist())
    declared, count = declared_categorical(categorical, names, len(names)), len(names)
    others, table = _split(frame, [at not in declared for at in range(count)])
    schema = Schema.of_numbers(count, names)
    if table is None:
        return _joined(frame, {}), schema
    dense, own = learn_table(table, [place for place, at in enumerate(others) if at in declared])
    return _joined(frame, dict(zip(others, dense.T, strict=True))), schema.with_columns(others, own)


def _in_order(frame: Any, schema: Schema) -> tuple[Any, list[int], Any]:
    from jaxobj.data.tables import matching_positions

    frame = frame.iloc[:, list(matching_positions(frame.columns.tolist(), schema))]
    are_numbers = list(map(schema.holds_numbers, range(len(schema))))
    return frame, *_split(frame, are_numbers)


def match_frame(frame: Any, schema: Schema) -> SparseRows:
    from jaxobj.data.frames import match_table

    frame, others, table = _in_order(frame, schema)
    dense = () if table is None else match_table(table, schema.select(others)).T
    return _joined(frame, dict(zip(others, dense, strict=True)))


def extend_frame_schema(frame: Any, schema: Schema) -> Schema:
    from jaxobj.data.tables import extend_schema

    _, others, table = _in_order(frame, schema)
    if table is None:
        return schema
    return schema.with_columns(others, extend_schema(table, schema.select(others)))
