"""One column of a table, whichever library holds it, as numbers or as distinct values."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals import Series

from jaxobj.data.kinds import Kind, as_number, differ, in_words, kind_of, mismatch
from jaxobj.data.text import is_gap, parse_date

TEXT_TYPES = (nw.String, nw.Object)
CATEGORY_TYPES = (nw.Categorical, nw.Enum)
_WIDE_TYPES = (nw.Int128, nw.UInt128)  # Polars cannot hand these to NumPy, or look them up


def _common_arrow_type(given: Any) -> Any:
    """A type with the same values, which both narwhals and Arrow's own functions take."""
    import pyarrow as pa

    if pa.types.is_dictionary(given):
        return pa.dictionary(given.index_type, _common_arrow_type(given.value_type), given.ordered)
    if pa.types.is_decimal(given) and given.precision <= 38:
        return pa.decimal128(given.precision, given.scale)
    return {
        "string_view": pa.large_string(),
        "date64[ms]": pa.date32(),
        "halffloat": pa.float32(),
    }.get(str(given), given)


def in_common_type(column: Series) -> Series:
    """`column`, cast if it has one of Arrow's rarer types."""
    native = column.to_native()
    if column.implementation.is_pyarrow():
        given = native.type
    elif (given := getattr(native.dtype, "pyarrow_dtype", None)) is None:
        return column
    if (common := _common_arrow_type(given)) == given:
        return column
    native = native if column.implementation.is_pyarrow() else native.array.__arrow_array__()
    return nw.from_native(native.cast(common, safe=False), series_only=True).alias(column.name)


def factorize(column: Series) -> tuple[np.ndarray, list[Any]]:
    """A code for each row, −1 where it is missing, and the value of each code.

    A float32 stays one, since it may be a rounded copy of a category.
    """
    if column.implementation.is_pandas_like():
        codes, index = column.to_native().factorize()
        values = index.tolist()
        if values and isinstance(values[0], float) and index.to_numpy().dtype == np.float32:
            return codes, list(index.to_numpy())
        return codes, values
    if column.dtype in CATEGORY_TYPES and column.implementation.is_pyarrow():
        native = column.to_native()
        column = nw.from_native(native.cast(native.type.value_type), series_only=True)
    dtype = column.dtype
    if dtype in _WIDE_TYPES:
        codes, values = factorize(column.cast(nw.String))
        return codes, [int(value) for value in values]
    if dtype in (nw.Datetime, nw.Duration):  # Python's own would not match their nanoseconds
        times = read_quantities(column)[0]
        distinct, rows, codes = np.unique(times, return_index=True, return_inverse=True)
        rows = rows[~np.isnan(distinct)]
        return np.where(np.isnan(times), -1, codes), column[rows].to_list()
    values = [value for value in column.drop_nulls().unique().to_list() if value == value]
    if not values:
        return np.full(len(column), -1), []
    coded = column.replace_strict(values, range(len(values)), default=-1, return_dtype=nw.Int32)
    values = list(np.array(values, np.float32)) if dtype == nw.Float32 else values
    return coded.fill_null(-1).to_numpy(), values


def parse_values(values: list[object]) -> list[object] | None:
    """Numbers and times, with ISO 8601 text as dates and None for gaps; or None, given labels."""
    parsed: list[object] = []
    for value in values:
        if isinstance(value, str):
            text, value = value, parse_date(value, or_month=True)
            if value is None and not is_gap(text):
                return None
        elif kind_of(value) == "text":
            return None
        parsed.append(value)
    return parsed


def from_values(name: str, codes: np.ndarray, parsed: list[object]) -> tuple[np.ndarray, Kind]:
    """Each row's number, given what `parse_values` returned, and the kind that all must share."""
    examples = {kind_of(value): value for value in parsed if value is not None}
    if len(examples) > 1:
        mixed = " with ".join(f"{in_words(kind)} ({value})" for kind, value in examples.items())
        raise TypeError(f"Column {name!r} mixes {mixed}. Convert them all to one of these.")
    numbers = [np.nan if value is None else as_number(value) for value in parsed]
    return np.array([*numbers, np.nan], np.float64)[codes], next(iter(examples), "empty")


def _from_text(column: Series, trained: Kind) -> tuple[np.ndarray, Kind]:
    codes, values = factorize(column)
    # Only a column that is known to hold dates may write them as text.
    may_be_text = trained in ("datetime", "zoned", "empty")
    text = [value for value in values if kind_of(value) == "text"]
    if (text and not may_be_text) or (parsed := parse_values(values)) is None:
        example = next((value for value in text if parse_values([value]) is None), text[0])
        raise mismatch(column.name, trained, repr(example))
    return from_values(column.name, codes, parsed)


def read_quantities(column: Series, trained: Kind = "empty") -> tuple[np.ndarray, Kind]:
    """Numbers as they are and times in microseconds, and their kind, which must be `trained`."""
    dtype, name = column.dtype, column.name
    kind: Kind = "number"
    if dtype.is_numeric() or dtype == nw.Boolean:
        values = _to_numpy(column.cast(nw.Float64) if dtype in _WIDE_TYPES else column)
    elif dtype in (nw.Datetime, nw.Date):
        kind = "zoned" if getattr(dtype, "time_zone", None) else "datetime"
        values = _to_numpy(column.dt.timestamp("us"))
    elif dtype == nw.Duration:
        values, kind = _to_numpy(column.dt.total_microseconds()), "duration"
    elif column.null_count() == len(column):
        values, kind = np.full(len(column), np.nan, np.float32), "empty"
    elif dtype in TEXT_TYPES + CATEGORY_TYPES:
        values, kind = _from_text(column, trained)
    else:
        raise TypeError(f"Column {name!r} has type {dtype}. Convert it to numbers, text or dates.")
    # A column of gaps has whichever type its library guessed.
    if kind != trained and values.dtype.kind == "f" and np.isnan(values).all():
        return np.full(len(values), np.nan, np.float32), "empty"
    if differ(trained, kind) and len(values):
        raise mismatch(name, trained, in_words(kind))
    return values, kind


def _to_numpy(column: Series) -> np.ndarray:
    values = column.to_numpy()
    if values.dtype.kind in "biuf":
        return values
    return column.cast(nw.Float64).to_numpy().astype(np.float64)
