"""What is remembered about the columns, so that new rows are read the same way."""

import dataclasses
import functools
from typing import Any, overload

import numpy as np
from jax import Array

from jaxobj._core.arrays import floats
from jaxobj._core.pytree import is_traced
from jaxobj._core.types import Category, Columns, EitherArray, Selection
from jaxobj.data.kinds import Kind
from jaxobj.kernels.sparse import SparseRows

MAX_BINS = 2**16
MAX_CATEGORIES = MAX_BINS - 1


@dataclasses.dataclass(frozen=True)
class Schema:
    """One entry for each column in every field; `names` is None for an array."""

    names: tuple[str, ...] | None
    categorical: tuple[bool, ...]
    levels: tuple[tuple[Category, ...] | None, ...]  # a table's categories; position is the code
    origins: tuple[float, ...]  # subtracted before rounding to the working precision
    kinds: tuple[Kind, ...]

    @classmethod
    def of_numbers(cls, count: int, names: tuple[str, ...] | None = None) -> "Schema":
        kind: Kind = "number"
        return cls(names, (False,) * count, (None,) * count, (0,) * count, (kind,) * count)

    def _fields(self) -> list[Any]:
        return [getattr(self, field.name) for field in dataclasses.fields(self)]

    def select(self, features: list[int]) -> "Schema":
        return Schema(*(own and tuple(own[at] for at in features) for own in self._fields()))

    def with_columns(self, features: list[int], other: "Schema") -> "Schema":
        """With those of `other` in these places."""

        def merged(mine: tuple[Any, ...] | None, theirs: Any) -> Any:
            found = dict(zip(features, theirs or (), strict=False))
            return mine and tuple(found.get(*pair) for pair in enumerate(mine))

        return Schema(*map(merged, self._fields(), other._fields()))

    def __len__(self) -> int:
        return len(self.categorical)

    def __repr__(self) -> str:
        return f"Schema({len(self)} columns)"

    def label(self, feature: int) -> str:
        return f"x{feature}" if self.names is None else self.names[feature]

    def holds_numbers(self, feature: int) -> bool:
        """Whether a new column of numbers can be taken as it is."""
        return self.levels[feature] is None and self.kinds[feature] in ("number", "unknown")

    @functools.cached_property
    def holds_only_numbers(self) -> bool:
        return all(map(self.holds_numbers, range(len(self))))

    def agrees_with(self, other: "Schema") -> bool:
        """Whether the two are equal, so far as their kinds are known."""
        if "unknown" in self.kinds + other.kinds:
            return dataclasses.replace(self, kinds=other.kinds) == other
        return self == other

    @functools.cached_property
    def _origins(self) -> tuple[np.ndarray, np.ndarray | None] | None:
        """As floats, and as integers if they are. None if all are 0."""
        if not any(self.origins):
            return None
        origins = np.asarray(self.origins, object)
        are_whole = np.all((origins % 1 == 0) & (abs(origins) < 2**63))
        return origins.astype(np.float64), origins.astype(np.int64) if are_whole else None

    @overload
    def from_origins(self, values: np.ndarray, features: int | slice = ...) -> np.ndarray: ...
    @overload
    def from_origins(self, values: Array, features: int | slice = ...) -> Array: ...
    def from_origins(self, values: EitherArray, features: int | slice = slice(None)) -> EitherArray:
        """`values`, which hold `features`, measured from their origins."""
        if self._origins is None:
            return values
        real, whole = self._origins
        if values.dtype.kind in "iu" and whole is not None:
            return values.astype(int) - whole[features]
        return values - real[features]

    @overload
    def to_working(self, values: SparseRows) -> SparseRows: ...
    @overload
    def to_working(self, values: EitherArray) -> Array: ...
    def to_working(self, values: EitherArray | SparseRows) -> Array | SparseRows:
        """Whole rows as the trees see them."""
        if isinstance(values, SparseRows):
            own = floats(self.from_origins(values.values, values.columns), "X")
            return dataclasses.replace(values, values=own, absent=self.to_working(values.absent))
        return floats(self.from_origins(values), "X")

    def to_user_units(self, threshold: EitherArray, feature: Selection) -> EitherArray:
        """Thresholds with their origins added back, which only float64 can hold."""
        if not any(self.origins):
            return threshold
        if is_traced(threshold):
            raise ValueError(
                "A column of `X` is too fine for float32 (timestamps, say), so its thresholds "
                "cannot be returned under a trace. Subtract the column's minimum first."
            )
        return np.asarray(threshold, np.float64) + np.asarray(self.origins, np.float64)[feature]


def column_position(key: object, names: tuple[str, ...] | None, columns: int, option: str) -> int:
    """The position of a column that an option gives by name or by position."""
    key = key.tolist() if isinstance(key, Array) else key
    key = str(key) if str(key) in (names or ()) else key  # a column may be named by an integer
    if isinstance(key, str):
        if key not in (names or ()):
            known = f"The columns are {list(names)}." if names else "An array has no names."
            raise ValueError(f"`{option}` names {key!r}, which is not a column of `X`. {known}")
        return (names or ()).index(key)
    if isinstance(key, bool) or not isinstance(key, int | np.integer) or not 0 <= key < columns:
        raise ValueError(f"`{option}` takes names, or positions below {columns}; got {key!r}.")
    return int(key)


def declared_categorical(
    categorical: Columns | None, names: tuple[str, ...] | None, columns: int
) -> set[int]:
    """The positions that `categorical` gives by name, by position, or as a boolean mask."""
    if categorical is None:
        return set()
    given: Any = categorical
    keys = np.atleast_1d(given).tolist() if hasattr(given, "__array__") else given
    keys = [keys] if isinstance(keys, str | int) else list(keys)
    if not keys or not all(isinstance(key, bool | np.bool_) for key in keys):
        return {column_position(key, names, columns, "categorical") for key in keys}
    if len(keys) != columns:
        raise ValueError(
            f"`categorical` is a mask of {len(keys)}, but `X` has {columns} columns. Give one "
            "boolean for each column, or list the categorical ones by name or position."
        )
    labels = [str(label) for label in given.keys()] if hasattr(given, "keys") else []  # noqa: SIM118
    if names and set(labels) == set(names):  # a pandas series, such as `X.dtypes == object`
        return {names.index(label) for label, flag in zip(labels, keys, strict=True) if flag}
    return set(np.flatnonzero(keys).tolist())
