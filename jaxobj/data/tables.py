"""pandas, Polars and PyArrow tables as a matrix of numbers."""

import datetime
import decimal
import numbers
import re
import unicodedata
from typing import Any, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from narwhals import Series

from jaxobj._core.types import Category
from jaxobj.data.schema import MAX_CATEGORIES, Schema, column_position

Table: TypeAlias = nw.DataFrame

# Digits with the marks that numbers, money, dates and times are written with.
_QUANTITY = re.compile(r"[\s(+\-−$€£¥]*[.,]?\d[\d\s.,'’_:/+\-eETZ]*[\s)%$€£¥]*")


def as_table(X: object, name: str = "X") -> Table | None:
    """`X` as a narwhals table, or None if it is something else."""
    table = nw.from_native(X, pass_through=True)
    if isinstance(table, nw.LazyFrame):
        raise TypeError(f"`{name}` is a lazy table. Collect it first.")
    return table if isinstance(table, nw.DataFrame) else None


def _is_text(column: Series) -> bool:
    return column.dtype in (nw.String, nw.Categorical, nw.Enum, nw.Object)


def _factorize(column: Series) -> tuple[np.ndarray, list[object]]:
    """A code for each row, −1 where it is missing, and the value of each code."""
    if column.implementation.is_pandas_like():
        codes, values = column.to_native().factorize()
        return codes, values.tolist()
    if column.dtype in (nw.Categorical, nw.Enum) and column.implementation.is_pyarrow():
        native = column.to_native()
        column = nw.from_native(native.cast(native.type.value_type), series_only=True)
    values = [value for value in column.drop_nulls().unique().to_list() if value == value]
    if not values:
        return np.full(len(column), -1), []
    codes = column.replace_strict(values, range(len(values)), default=-1, return_dtype=nw.Int32)
    return codes.fill_null(-1).to_numpy(), values


def _level(value: Any) -> Category:
    """A category as something that a saved model can hold. 1, 1.0 and True are one category."""
    is_number = isinstance(value, numbers.Real | np.bool_ | decimal.Decimal)
    if not is_number:
        return str(value)
    return int(value) if float(value).is_integer() else float(value)


def _key(level: Category) -> Category:
    """Spaces around a text, its Unicode form and a float's width do not make another category."""
    if isinstance(level, float):
        return float(np.float32(level))
    return unicodedata.normalize("NFC", level).strip() if isinstance(level, str) else level


def _is_quantity(value: object) -> bool:
    return isinstance(value, numbers.Number | np.bool_ | datetime.date)


def _number(value: Any) -> float:
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return value.timestamp() * 1e6
    return float(
        np.datetime64(value, "us").astype(np.int64) if isinstance(value, datetime.date) else value
    )


def _quantities(column: Series) -> np.ndarray:
    """Numbers as they are, and times in microseconds."""
    values: list[object] | np.ndarray
    if column.dtype in (nw.Datetime, nw.Date):
        column = column.dt.timestamp("us")
    elif column.dtype == nw.Duration:
        column = column.dt.total_microseconds()
    elif column.null_count() == len(column):
        return np.full(len(column), np.nan, np.float32)
    elif _is_text(column):
        codes, values = _factorize(column)
        if text := [value for value in values if not _is_quantity(value)]:
            raise TypeError(
                f"Column {column.name!r} held numbers in training, but now holds {text[0]!r}. "
                "Convert it to numbers."
            )
        return np.array([*map(_number, values), np.nan], np.float64)[codes]
    elif not (column.dtype.is_numeric() or column.dtype == nw.Boolean):
        raise TypeError(
            f"Column {column.name!r} has type {column.dtype}. Convert it to numbers, text or dates."
        )
    values = column.to_numpy()
    if values.dtype.kind in "biuf":
        return values
    return column.cast(nw.Float64).to_numpy().astype(np.float64)


def _find_levels(
    column: Series, values: list[object], is_declared: bool
) -> tuple[Category, ...] | None:
    """A text column's categories in order, or None if it holds only numbers."""
    if not is_declared and column.dtype in (nw.String, nw.Object):
        if all(map(_is_quantity, values)):
            return None
        quantities = [value for value in values if _QUANTITY.fullmatch(str(value))]
        if len(quantities) > len(values) / 2:
            odd = [value for value in values if not _QUANTITY.fullmatch(str(value))]
            raise ValueError(
                f"Column {column.name!r} is text that looks like numbers or dates, such as "
                f"{quantities[0]!r}{f' (but also holds {odd[0]!r})' if odd else ''}. Convert it, "
                "or name it in `categorical=` if its values are only labels."
            )
    if len(values) > MAX_CATEGORIES:
        raise ValueError(
            f"Column {column.name!r} has {len(values)} categories; the limit is "
            f"{MAX_CATEGORIES}. Drop it if it is an identifier, or merge its rare values."
        )
    longest_first = sorted(map(_level, values), key=lambda level: (-len(str(level)), str(level)))
    spellings = {_key(level): level for level in longest_first}
    return tuple(spellings[key] for key in sorted(spellings, key=lambda k: (isinstance(k, str), k)))


def _encode(
    name: str, codes: np.ndarray, values: list[object], levels: tuple[Category, ...]
) -> np.ndarray:
    kinds = [{isinstance(value, str) for value in side} for side in (levels, map(_level, values))]
    if all(kinds) and not kinds[0] & kinds[1]:
        raise TypeError(
            f"Column {name!r} held categories such as {levels[0]!r} in training, but now holds "
            f"{values[0]!r}. Give it the type that it had."
        )
    code_of = {_key(level): code for code, level in enumerate(levels)}
    known = [code_of.get(_key(_level(value)), np.nan) for value in values]
    return np.array([*known, np.nan], np.float32)[codes]


def _matrix(columns: list[np.ndarray]) -> np.ndarray:
    return np.stack(columns, dtype=np.result_type(np.float32, *{c.dtype for c in columns})).T


def _names(table: Table) -> tuple[str, ...]:
    if not table.columns:
        raise ValueError("`X` has no columns.")
    names = tuple(map(str, table.columns))
    if len(set(names)) < len(names):
        raise ValueError(f"Two columns of `X` have the same name as text: {list(table.columns)}.")
    return names


def learn_table(table: Table, categorical: tuple[str | int, ...]) -> tuple[np.ndarray, Schema]:
    """A training table's values and schema."""
    names = _names(table)
    declared = {column_position(key, names, len(names), "categorical") for key in categorical}
    columns, all_levels = [], []
    for position, column in enumerate(table.iter_columns()):
        levels = None
        if position in declared or _is_text(column):
            codes, values = _factorize(column)
            levels = _find_levels(column, values, position in declared)
        all_levels.append(levels)
        if levels is None:
            columns.append(_quantities(column))
        else:
            columns.append(_encode(column.name, codes, values, levels))
    is_categorical = tuple(levels is not None for levels in all_levels)
    return _matrix(columns), Schema(names, is_categorical, tuple(all_levels), (0,) * len(names))


def _matching_columns(table: Table, schema: Schema) -> list[Series]:
    columns = list(table.iter_columns())
    if schema.names is not None:
        by_name = dict(zip(_names(table), columns, strict=True))
        if absent := [name for name in schema.names if name not in by_name]:
            raise ValueError(f"`X` lacks the training columns {absent}. It has {list(by_name)}.")
        columns = [by_name[name] for name in schema.names]
    elif len(columns) != len(schema):
        raise ValueError(f"`X` has {len(columns)} columns, but training had {len(schema)}.")
    return columns


def match_table(table: Table, schema: Schema) -> np.ndarray:
    """New rows: columns are matched by name, and categories by value."""
    pairs = zip(_matching_columns(table, schema), schema.levels, strict=True)
    return _matrix([
        _quantities(column) if levels is None else _encode(column.name, *_factorize(column), levels)
        for column, levels in pairs
    ])  # fmt: skip


def extend_levels(table: Table, schema: Schema) -> tuple[tuple[Category, ...] | None, ...]:
    """Each column's categories, followed by the table's new ones."""

    def extended(column: Series, levels: tuple[Category, ...]) -> tuple[Category, ...]:
        known, found = set(map(_key, levels)), _find_levels(column, _factorize(column)[1], True)
        return levels + tuple(level for level in found or () if _key(level) not in known)

    pairs = zip(_matching_columns(table, schema), schema.levels, strict=True)
    return tuple(None if levels is None else extended(column, levels) for column, levels in pairs)
