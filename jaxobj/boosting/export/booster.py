"""An exported booster that reads categories as its model does.

XGBoost itself refuses a column whose integer type is not the file's, or that lists a category the
file lacks, even one that no row has. A model records neither, so they are settled at each call.
"""

import contextlib
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import xgboost
from narwhals import Series

from jaxobj.boosting.export import categories
from jaxobj.data.columns import in_common_type
from jaxobj.data.schema import Schema
from jaxobj.data.sparse import has_sparse_columns
from jaxobj.data.sparse_frames import with_dense_columns
from jaxobj.data.tables import Table, as_table, match_column, matching_columns


class Booster(xgboost.Booster):
    schema: Schema | None = None  # without one, as when a tool reloads the class, nothing differs

    def inplace_predict(self, data: Any, *args: Any, **options: Any) -> Any:
        if (schema := self.schema) is not None:
            if has_sparse_columns(data):
                data = with_dense_columns(data)  # as XGBoost would
            if (table := as_table(data)) is None:
                _require_own_codes(schema, data)
            elif schema.names and set(schema.names) <= set(map(str, table.columns)):
                data = _coded_table(table, schema)
        return super().inplace_predict(data, *args, **options)

    def predict(self, data: xgboost.DMatrix, *args: Any, **options: Any) -> np.ndarray:
        if (schema := self.schema) is not None and isinstance(data, xgboost.DMatrix):
            if data.get_categories().empty():
                _require_own_codes(schema, data)
            elif data.num_col() == len(schema):
                if [kind == "c" for kind in data.feature_types or ()] == list(schema.categorical):
                    with contextlib.suppress(xgboost.core.XGBoostError):  # most needs no copy
                        return super().predict(data, *args, **options)
                data = _coded_matrix(data, schema)
        return super().predict(data, *args, **options)

    def __getitem__(self, rounds: Any) -> xgboost.Booster:
        part: Any = super().__getitem__(rounds)
        part.__class__, part.schema = Booster, self.schema
        return part

    def __reduce__(self) -> tuple[object, ...]:
        # A pickle must load where jaxobj is not installed.
        state = {name: value for name, value in self.__getstate__().items() if name != "schema"}
        return object.__new__, (xgboost.Booster,), state


def _require_own_codes(schema: Schema, data: object) -> None:
    for feature in range(len(schema)):
        _require_own_code(schema, feature, data)


def _require_own_code(schema: Schema, feature: int, data: object) -> None:
    """For a column that comes as plain numbers."""
    levels = schema.levels[feature]
    if levels and isinstance(data, xgboost.QuantileDMatrix):
        raise TypeError(
            f"Column {schema.label(feature)!r} holds categories, and a `QuantileDMatrix` has "
            "rounded it to bins as numbers. Use a `DMatrix`, or give it the `category` type."
        )
    if levels and not categories.are_own_codes(levels):
        raise TypeError(
            f"Column {schema.label(feature)!r} has categories such as {levels[-1]!r}, but XGBoost "
            "would take these numbers for their positions. Give it the `category` type, pass the "
            "table to `inplace_predict`, or export with `category_codes=True` and pass positions."
        )


def _coded(column: Series, schema: Schema, feature: int) -> np.ndarray:
    """One column as XGBoost's trees take it. An unseen category is missing."""
    levels = schema.levels[feature]
    if levels is None and column.dtype.is_numeric():
        return column.cast(nw.Float64).to_numpy()
    values = match_column(column, schema, feature)
    if levels is None:
        return values
    return np.append(categories.codes(levels), np.nan)[np.nan_to_num(values, nan=-1).astype(int)]


def _coded_table(table: Table, schema: Schema) -> np.ndarray:
    matched = enumerate(matching_columns(table, schema))
    columns = [_coded(column, schema, feature) for feature, column in matched]
    return np.stack(columns, axis=1, dtype=np.float32)


def _coded_matrix(data: xgboost.DMatrix, schema: Schema) -> xgboost.DMatrix:
    cells = data.get_data()
    for feature, (_, names) in enumerate(data.get_categories(export_to_arrow=True).to_arrow()):
        if names is None:
            _require_own_code(schema, feature, data)
            continue
        categories.require_readable(names.to_pylist(), schema.label(feature), xgboost.__version__)
        column = nw.new_series(schema.label(feature), names, backend="pyarrow")
        codes = _coded(in_common_type(column), schema, feature)
        own = cells.indices == feature
        cells.data[own] = codes[cells.data[own].astype(int)]
    offset = data.get_base_margin()
    return xgboost.DMatrix(
        cells,
        base_margin=offset.reshape(data.num_row(), -1) if offset.size else None,
        feature_names=data.feature_names,
    )
