"""A table's categories, as an XGBoost model numbers and names them."""

import warnings
from typing import Any

import numpy as np

from jaxobj._core.types import Category
from jaxobj.data.categories import Levels
from jaxobj.data.schema import Schema

_INT64_CATEGORIES = 15  # XGBoost's tag for the type
# Enough for postal codes. Each split holds a bit for every code up to its largest.
OWN_CODES = 2**17


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def are_own_codes(levels: Levels) -> bool:
    """XGBoost takes a plain number for a code, so small integers are numbered by themselves."""
    return bool(levels) and all(type(x) is int and 0 <= x < OWN_CODES for x in levels)


def warn_of_plain_integers(schema: Schema) -> None:
    for feature, levels in enumerate(schema.levels):
        if levels and type(levels[0]) is int and not are_own_codes(levels):
            warnings.warn(
                f"Column {schema.label(feature)!r} has integer categories outside 0 to "
                f"{OWN_CODES - 1:,}. Once this booster is saved or pickled, XGBoost reads it "
                "rightly only if it has the `category` type.",
                stacklevel=4,
            )


def codes(levels: Levels) -> np.ndarray:
    """XGBoost's code for each of `levels`."""
    return np.array(levels, np.int32) if are_own_codes(levels) else np.arange(len(levels))


def names(schema: Schema, version: str) -> dict[str, object]:
    """The block of a model file with which XGBoost recodes a table's categories."""
    field, byte = ("utf8_bytes", np.uint8) if release(version) >= (3, 5) else ("values", np.int8)
    columns, orders = [], []
    for feature, levels in enumerate(levels or () for levels in schema.levels):
        _require_matchable(levels, schema.label(feature), version)
        keys: list[Any] = list(range(codes(levels).max() + 1) if are_own_codes(levels) else levels)
        if keys and isinstance(keys[0], int):
            columns.append({"type": _INT64_CATEGORIES, "values": np.array(keys, np.int64)})
        else:
            keys = [np.frombuffer(key.encode(), byte).tolist() for key in keys]  # as XGBoost sorts
            offsets = np.cumsum([0, *map(len, keys)] if keys else [], dtype=np.int32)
            text = np.array([unit for key in keys for unit in key], byte)
            columns.append({"offsets": offsets, field: text})
        orders.append(sorted(range(len(keys)), key=keys.__getitem__))
    return {
        "enc": columns,
        "feature_segments": np.cumsum([0, *map(len, orders)], dtype=np.int32),
        "sorted_idx": np.array([code for order in orders for code in order], np.int32),
    }


def require_readable(values: Levels | list[Category], name: str, version: str) -> None:
    if release(version) < (3, 4) and not "".join(map(str, values)).isascii():
        raise _unmatched(name, "XGBoost before 3.4 misreads categories that are not ASCII")


def _require_matchable(levels: Levels, name: str, version: str) -> None:
    if set(map(type, levels)) not in (set(), {int}, {str}):
        raise _unmatched(name, "XGBoost's categories are all text or all integers")
    require_readable(levels, name, version)


def _unmatched(name: str, problem: str) -> ValueError:
    return ValueError(
        f"Column {name!r} cannot be matched by value: {problem}. Rename its categories, or pass "
        "`category_codes=True` and give XGBoost their positions in `model.trees.schema.levels`."
    )
