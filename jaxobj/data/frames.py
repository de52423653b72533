"""New rows from a table, by shortcuts where they give what `match_column` would.

Reading one column through narwhals takes about as long as predicting a row.
"""

import contextlib
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals import Series

from jaxobj.data.categories import encode
from jaxobj.data.columns import in_common_type
from jaxobj.data.kinds import TIMES
from jaxobj.data.schema import Schema
from jaxobj.data.tables import Table, as_matrix, match_column, matching_columns, matching_positions

_FEW_ROWS = 16  # up to here, Python objects are quicker to get than columns
_WHOLE = {bool, int, *(np.dtype(code).type for code in "?" + np.typecodes["AllInteger"])}
_NUMBERS, _LABELS = _WHOLE | {float, np.float32, np.float64}, _WHOLE | {str}


def match_table(table: Table, schema: Schema) -> np.ndarray:
    """Columns are matched by name, and categories by value."""

    def read(feature: int, column: Series) -> np.ndarray:
        has_cells = 0 < len(column) <= _FEW_ROWS and schema.kinds[feature] not in TIMES
        own = _from_cells(column.to_list(), schema, feature) if has_cells else None
        return match_column(column, schema, feature) if own is None else np.array(own, float)

    return as_matrix([read(*pair) for pair in enumerate(matching_columns(table, schema))])


def match_pandas(X: Any, schema: Schema) -> np.ndarray:
    """The same, for a `DataFrame`, or a `Series` that is one row."""
    positions = matching_positions((X.index if X.ndim == 1 else X.columns).tolist(), schema)
    columns: list[Any] = [None] * len(schema)
    if cells := _cells(X):
        columns = [_from_cells(cells[at], schema, feature) for feature, at in enumerate(positions)]
        if not any(column is None for column in columns):
            return np.array(columns, np.float64).T
    elif X.shape[1:] == (len(schema),) and schema.holds_only_numbers:
        types = set(X.dtypes.tolist())
        if all(map(_is_plain, types)):
            values: np.ndarray = X.to_numpy(np.result_type(np.float32, *types))
            return values if isinstance(positions, range) else values[:, positions]
    if X.ndim == 1:
        X = (X.sparse.to_dense() if hasattr(X, "sparse") else X).to_frame().T.infer_objects()
    return as_matrix([
        _from_series(X[X.columns[at]], schema, feature) if own is None else np.array(own, float)
        for feature, (at, own) in enumerate(zip(positions, columns, strict=True))
    ])  # fmt: skip


def _cells(X: Any) -> list[list[Any]] | None:
    """Each column's values, if there are few rows."""
    with contextlib.suppress(NotImplementedError):  # for some of Arrow's types
        if X.ndim == 1 or len(X) == 1:
            return [[cell] for cell in (X if X.ndim == 1 else X.iloc[0]).tolist()]
        if 0 < len(X) <= _FEW_ROWS:
            return list(X.to_numpy(object).T.tolist())
    return None


def _is_plain(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _from_cells(cells: list[Any], schema: Schema, feature: int) -> Any:
    """None if the values alone do not settle it, as where a float may have been a float32."""
    if (levels := schema.levels[feature]) is None:
        is_plain = schema.holds_numbers(feature) and _NUMBERS.issuperset(map(type, cells))
        return cells if is_plain else None
    is_gap = [cell is None or (type(cell) is float and cell != cell) for cell in cells]
    labels = [cell for cell, gap in zip(cells, is_gap, strict=True) if not gap]
    if not _LABELS.issuperset(map(type, labels)):
        return None
    places = iter(range(len(labels)))
    codes = np.array([-1 if gap else next(places) for gap in is_gap])
    return encode(schema.label(feature), codes, labels, levels, schema.kinds[feature])


def _from_series(series: Any, schema: Schema, feature: int) -> np.ndarray:
    if schema.holds_numbers(feature) and _is_plain(series.dtype):
        return np.asarray(series.array)
    return match_column(in_common_type(nw.from_native(series, series_only=True)), schema, feature)
