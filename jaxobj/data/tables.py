"""pandas, Polars and PyArrow tables as a matrix of numbers."""

import dataclasses
from collections.abc import Sequence

import narwhals.stable.v2 as nw
import numpy as np
from narwhals import Series

from jaxobj._core.types import Columns
from jaxobj.data.categories import Levels, category_kind, encode, with_new_levels
from jaxobj.data.columns import (
    CATEGORY_TYPES,
    TEXT_TYPES,
    factorize,
    from_values,
    in_common_type,
    parse_values,
    read_quantities,
)
from jaxobj.data.kinds import Kind, kind_of
from jaxobj.data.schema import Schema, declared_categorical
from jaxobj.data.text import are_seasons, require_labels

type Table = nw.DataFrame


def as_table(X: object, name: str = "X") -> Table | None:
    """`X` as a narwhals table, or None if it is something else."""
    table = nw.from_native(X, pass_through=True)
    if isinstance(table, nw.LazyFrame):
        raise TypeError(f"`{name}` is a lazy table. Collect it first.")
    return table if isinstance(table, nw.DataFrame) else None


def as_matrix(columns: list[np.ndarray]) -> np.ndarray:
    return np.stack(columns, dtype=np.result_type(np.float32, *{c.dtype for c in columns})).T


def column_names(columns: Sequence[object]) -> tuple[str, ...]:
    if not columns:
        raise ValueError("`X` has no columns.")
    names = tuple(map(str, columns))
    if len(set(names)) < len(names):
        raise ValueError(f"Two columns of `X` have the same name as text: {list(columns)}.")
    return names


def _learn_column(column: Series, is_declared: bool) -> tuple[np.ndarray, Levels | None, Kind]:
    """A column's numbers or codes, its categories if it has any, and its kind."""
    name, is_labels = column.name, is_declared or column.dtype in CATEGORY_TYPES
    if not is_labels and column.dtype not in TEXT_TYPES:
        numbers, kind = read_quantities(column)
        return numbers, None, kind
    codes, values = factorize(column)
    if not is_labels:
        parsed = None if are_seasons(values) else parse_values(values)
        has_text = any(isinstance(value, str) for value in values)
        if parsed is not None and (not has_text or _are_dates(parsed)):
            numbers, kind = from_values(name, codes, parsed)
            return numbers, None, kind
        require_labels(name, values)
    kind = category_kind(values)
    levels = with_new_levels(name, values, (), kind)
    return encode(name, codes, values, levels, kind), levels, kind


def _are_dates(parsed: list[object]) -> bool:
    return any(kind_of(value) in ("datetime", "zoned") for value in parsed)


def learn_table(table: Table, categorical: Columns | None) -> tuple[np.ndarray, Schema]:
    """A training table's values and schema."""
    names = column_names(table.columns)
    declared = declared_categorical(categorical, names, len(names))
    learned = [
        _learn_column(in_common_type(column), position in declared)
        for position, column in enumerate(table.iter_columns())
    ]
    columns, levels, kinds = zip(*learned, strict=True)
    is_categorical = tuple(own is not None for own in levels)
    return as_matrix(list(columns)), Schema(names, is_categorical, levels, (0,) * len(names), kinds)


def matching_positions(columns: Sequence[object], schema: Schema) -> Sequence[int]:
    """Where each feature is, among columns with these names."""
    if schema.names is None and len(columns) != len(schema):
        raise ValueError(f"`X` has {len(columns)} columns, but training had {len(schema)}.")
    if schema.names is None or tuple(columns) == schema.names:
        return range(len(schema))
    by_name = {name: position for position, name in enumerate(column_names(columns))}
    if absent := [name for name in schema.names if name not in by_name]:
        raise ValueError(f"`X` lacks the training columns {absent}. It has {list(by_name)}.")
    return [by_name[name] for name in schema.names]


def matching_columns(table: Table, schema: Schema) -> list[Series]:
    columns = list(table.iter_columns())
    return [in_common_type(columns[at]) for at in matching_positions(table.columns, schema)]


def match_column(column: Series, schema: Schema, feature: int) -> np.ndarray:
    """One feature's numbers, or its categories' codes. `column` is `in_common_type`."""
    levels, kind = schema.levels[feature], schema.kinds[feature]
    if levels is None:
        return read_quantities(column, kind)[0]
    return encode(column.name, *factorize(column), levels, kind)


def extend_schema(table: Table, schema: Schema) -> Schema:
    """`schema`, with the table's new categories, and a kind for each column that was empty."""

    def extend(feature: int, column: Series) -> tuple[Levels | None, Kind]:
        levels, kind = schema.levels[feature], schema.kinds[feature]
        if levels is None:
            return None, read_quantities(column)[1] if kind == "empty" else kind
        values = factorize(column)[1]
        kind = category_kind(values) if kind == "empty" else kind
        return with_new_levels(column.name, values, levels, kind), kind

    extended = [extend(*pair) for pair in enumerate(matching_columns(table, schema))]
    levels, kinds = zip(*extended, strict=True)
    return dataclasses.replace(schema, levels=levels, kinds=kinds)
