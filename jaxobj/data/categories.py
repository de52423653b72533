"""Which values are the same category, and the code of each."""

import collections
import datetime
import decimal
import functools
import numbers
import unicodedata
from typing import Any

import numpy as np

from jaxobj._core.types import Category
from jaxobj.data.kinds import TIMES, Kind, as_number, in_words, kind_of, mismatch
from jaxobj.data.schema import MAX_CATEGORIES
from jaxobj.data.text import has_digits, parse_date

type Levels = tuple[Category, ...]


def _rounded(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def _level(value: Any, kind: Kind) -> Category:
    """A category as something that a saved model can hold. 1, 1.0 and True are one category."""
    if isinstance(value, str):
        return str(value)
    if kind != "unknown" and kind_of(value) == "duration":  # each library spells them its own way
        return str(datetime.timedelta(microseconds=as_number(value)))
    is_number = isinstance(value, numbers.Real | np.bool_ | decimal.Decimal)
    if not is_number:
        return str(value)
    if kind == "float32" and isinstance(value, float):
        value = _rounded(value)
    return int(value) if float(value).is_integer() else float(value)


def _key(level: Category, kind: Kind) -> Category | datetime.datetime:
    """Spaces around a text, its Unicode form and a date's spelling do not make another category."""
    if not isinstance(level, str):
        return _rounded(level) if kind == "unknown" and isinstance(level, float) else level
    if kind in ("datetime", "zoned") and (date := parse_date(level)):
        return date
    return unicodedata.normalize("NFC", level).strip()


def _meaning(value: object) -> Kind:
    return kind_of(parse_date(value) or value if isinstance(value, str) else value)


def category_kind(values: list[object]) -> Kind:
    """The kind of a column of categories. Labels such as "never" may stand among dates."""
    kinds = set(map(_meaning, values))
    if kinds == {"number"}:
        return "float32" if all(isinstance(value, np.float32) for value in values) else "number"
    if len(times := kinds - {"text"}) == 1 and "number" not in times:
        return times.pop()
    return "text" if kinds else "empty"


@functools.lru_cache(maxsize=256)  # or predicting one row would go through every category
def _codes_by_key(levels: Levels, kind: Kind) -> dict[Category | datetime.datetime, int]:
    return {_key(level, kind): code for code, level in enumerate(levels)}


@functools.lru_cache(maxsize=256)
def _codes_by_float32(levels: Levels) -> dict[float, list[int]]:
    codes = collections.defaultdict(list)
    for code, level in enumerate(levels):
        if not isinstance(level, str):
            codes[_rounded(level)].append(code)
    return dict(codes)


def _number_code(name: str, value: object, levels: Levels, exact: int | None) -> int | None:
    """The code of a number, which may be a float32 copy of a finer category."""
    is_float32 = isinstance(value, np.float32)
    # A wider float may have passed through float32, but a whole number gives no sign of that.
    if not (is_float32 or (exact is None and isinstance(value, float) and value % 1)):
        return exact
    near = _codes_by_float32(levels).get(as_number(value), [])
    if is_float32 and len(near) > 1:
        raise ValueError(
            f"Column {name!r} is float32, which cannot tell its categories {levels[near[0]]!r} "
            f"and {levels[near[1]]!r} apart. Give it the type that it had in training."
        )
    return near[0] if len(near) == 1 else exact


def _find_codes(name: str, values: list[object], levels: Levels, kind: Kind) -> list[int | None]:
    code_of = _codes_by_key(levels, kind)
    codes = [
        code_of[value]
        if type(value) is str and value in code_of  # a key is its own key
        else code_of.get(_key(_level(value, kind), kind))
        for value in values
    ]
    if kind == "number":
        codes = [_number_code(name, v, levels, code) for v, code in zip(values, codes, strict=True)]
    if None in codes and levels:
        _require_same_kind(name, values, codes, levels, kind)
    return codes


def _require_same_kind(
    name: str, values: list[object], codes: list[int | None], levels: Levels, kind: Kind
) -> None:
    """Values of another kind would all pass for new categories, and so be missing."""
    if kind in TIMES:
        for value in (value for value, code in zip(values, codes, strict=True) if code is None):
            found = _meaning(value)
            is_label = found == "text" and kind != "duration" and not has_digits(str(value))
            if found != kind and not is_label:
                raise mismatch(name, kind, repr(value) if found == "text" else in_words(found))
        return
    are_text = {isinstance(_level(value, kind), str) for value in values}
    is_foreign = not any(isinstance(level, str) in are_text for level in levels)
    are_times = kind == "text" and all(kind_of(value) in TIMES for value in values)
    if is_foreign or (are_times and set(codes) == {None}):
        raise TypeError(
            f"Column {name!r} held categories such as {levels[0]!r} in training, but now holds "
            f"{values[0]!r}. Give it the type that it had."
        )


def with_new_levels(name: str, values: list[object], levels: Levels, kind: Kind) -> Levels:
    """`levels`, and then the categories that only `values` has, in order."""
    codes = _find_codes(name, values, levels, kind)
    new = [_level(value, kind) for value, code in zip(values, codes, strict=True) if code is None]
    longest_first = sorted(new, key=lambda level: (-len(str(level)), str(level)))
    spellings = {_key(level, kind): level for level in longest_first}.values()
    levels += tuple(sorted(spellings, key=lambda x: (isinstance(x, str), _key(x, "text"))))
    if len(levels) > MAX_CATEGORIES:
        raise ValueError(
            f"Column {name!r} has {len(levels)} categories; the limit is "
            f"{MAX_CATEGORIES}. Drop it if it is an identifier, or merge its rare values."
        )
    return levels


def encode(
    name: str, codes: np.ndarray, values: list[object], levels: Levels, kind: Kind
) -> np.ndarray:
    """Each row's position in `levels`, given its position in `values`; NaN if it has none."""
    known = [np.nan if code is None else code for code in _find_codes(name, values, levels, kind)]
    return np.array([*known, np.nan], np.float32)[codes]
