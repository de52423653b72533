"""What a column holds. Dates and durations become numbers, so only this tells them apart."""

import datetime
import numbers
from typing import Any, Literal

import numpy as np

type Kind = Literal[
    "number",
    "datetime",
    "zoned",
    "duration",
    "text",
    "float32",  # categories, which are known only to that precision
    "empty",  # no value has been seen, so any kind may follow
    "unknown",  # not recorded, so nothing is checked
]
TIMES: tuple[Kind, ...] = ("datetime", "zoned", "duration")

_WORDS: dict[Kind, str] = {
    "datetime": "dates without a time zone",
    "zoned": "dates with a time zone",
    "duration": "durations",
    "text": "text",
}
_EPOCH, _MICROSECOND = datetime.datetime(1970, 1, 1), datetime.timedelta(microseconds=1)


def in_words(kind: Kind) -> str:
    return _WORDS.get(kind, "numbers")


def kind_of(value: object) -> Kind:
    """One value's kind. Whatever is neither a number nor a time counts as text."""
    if isinstance(value, str):
        return "text"
    if isinstance(value, datetime.date | np.datetime64):
        return "zoned" if getattr(value, "tzinfo", None) else "datetime"
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return "duration"
    return "number" if isinstance(value, numbers.Number | np.bool_) else "text"


def as_number(value: Any) -> float:
    """A number as it is, a duration in microseconds, and a date in microseconds since 1970."""
    if isinstance(value, datetime.datetime):
        return value.timestamp() * 1e6 if value.tzinfo else (value - _EPOCH) // _MICROSECOND
    if isinstance(value, datetime.timedelta):
        return value // _MICROSECOND
    if isinstance(value, datetime.date | np.datetime64):
        return int(np.array(value, "M8[us]").astype(np.int64))
    if isinstance(value, np.timedelta64):
        return int(value.astype("m8[us]").astype(np.int64))
    return float(value)


def mismatch(name: str, trained: Kind, found: str) -> TypeError:
    return TypeError(
        f"Column {name!r} held {in_words(trained)} in training, but now holds {found}. "
        f"Convert it to {in_words(trained)}."
    )


def differ(trained: Kind, found: Kind) -> bool:
    return trained != found and trained not in ("empty", "unknown") and found != "empty"
