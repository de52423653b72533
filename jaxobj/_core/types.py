"""What users may pass."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from jax import Array
from jax.typing import ArrayLike


class SupportsArray(Protocol):
    """A table or a series from pandas, Polars or PyArrow."""

    def __array__(self) -> np.ndarray: ...


type Numbers = ArrayLike | SupportsArray | Sequence[Numbers]
type Labels = Numbers | Mapping[str, Labels] | Sequence[Labels | str]
type PyTree = Any  # arrays, in the nesting that the user chose
type Parameter = Any  # whatever a loss takes as a named argument
type Columns = str | int | Iterable[str | int]  # by name or by position
type Monotone = Numbers | Mapping[str, int] | Mapping[int, int]
type Interactions = Iterable[Iterable[str | int]]
type EitherArray = np.ndarray | Array  # on the host, or on a device
type Selection = int | np.integer | slice | EitherArray  # along an array's first axis
type Category = str | int | float  # as a saved model holds it
