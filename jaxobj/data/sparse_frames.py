"""Reading pandas tables with sparse columns."""

from typing import Any

import numpy as np
from scipy.sparse import csc_array

from jaxobj._core.types import Columns
from jaxobj.data.frames import match_table
from jaxobj.data.schema import Schema, declared_categorical
from jaxobj.data.sparse import from_scipy
from jaxobj.data.tables import (
    as_table,
    column_names,
    extend_schema,
    learn_table,
    matching_positions,
)
from jaxobj.kernels.sparse import SparseRows


def with_dense_columns(frame: Any) -> Any:
    frame = frame.copy()
    for at, kind in enumerate(frame.dtypes):
        if hasattr(kind, "fill_value"):
            frame.isetitem(at, frame.iloc[:, at].sparse.to_dense())
    return frame


def _split(frame: Any, are_numbers: list[bool]) -> tuple[list[int], Any]:
    """The positions of the columns to be read as any table's are, and that table."""
    kinds = list(frame.dtypes)
    is_sparse = [hasattr(kind, "fill_value") for kind in kinds]
    others = [
        at for at, kind in enumerate(kinds)
        if not (is_sparse[at] and are_numbers[at] and kind.subtype.kind in "biuf")
    ]  # fmt: skip
    return others, as_table(with_dense_columns(frame.iloc[:, others])) if others else None


def _joined(frame: Any, dense: dict[int, np.ndarray]) -> SparseRows:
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
    names = column_names(frame.columns.tolist())
    declared, count = declared_categorical(categorical, names, len(names)), len(names)
    others, table = _split(frame, [at not in declared for at in range(count)])
    schema = Schema.of_numbers(count, names)
    if table is None:
        return _joined(frame, {}), schema
    dense, own = learn_table(table, [place for place, at in enumerate(others) if at in declared])
    return _joined(frame, dict(zip(others, dense.T, strict=True))), schema.with_columns(others, own)


def _in_order(frame: Any, schema: Schema) -> tuple[Any, list[int], Any]:
    frame = frame.iloc[:, list(matching_positions(frame.columns.tolist(), schema))]
    are_numbers = list(map(schema.holds_numbers, range(len(schema))))
    return frame, *_split(frame, are_numbers)


def match_frame(frame: Any, schema: Schema) -> SparseRows:
    frame, others, table = _in_order(frame, schema)
    dense = () if table is None else match_table(table, schema.select(others)).T
    return _joined(frame, dict(zip(others, dense, strict=True)))


def extend_frame_schema(frame: Any, schema: Schema) -> Schema:
    _, others, table = _in_order(frame, schema)
    if table is None:
        return schema
    return schema.with_columns(others, extend_schema(table, schema.select(others)))
