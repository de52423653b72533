"""What users may pass."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from jax import Array
from jax.typing import ArrayLike


class SupportsArray(Protocol):
    """A table or a series from pandas, Polars or PyArrow."""

    def __array__(self) -> np.ndarray: ...


Numbers: TypeAlias = ArrayLike | SupportsArray | Sequence["Numbers"]
Labels: TypeAlias = Numbers | Mapping[str, "Labels"] | Sequence["Labels | str"]
PyTree: TypeAlias = Any  # arrays, in the nesting that the user chose
Parameter: TypeAlias = Any  # whatever a loss takes as a named argument
Columns: TypeAlias = str | int | Iterable[str | int]  # by name or by position
Monotone: TypeAlias = Numbers | Mapping[str, int] | Mapping[int, int]
Interactions: TypeAlias = Iterable[Iterable[str | int]]
EitherArray: TypeAlias = np.ndarray | Array  # on the host, or on a device
Selection: TypeAlias = int | np.integer | slice | EitherArray  # along an array's first axis
Category: TypeAlias = str | int | float  # as a saved model holds it
