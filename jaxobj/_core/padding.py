"""Rounding shapes up, so that similar data shares a compiled program."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import float_type
from jaxobj._core.placement import is_on_host, placed_as
from jaxobj._core.programs import program

_LEAST_ROWS = 256
_MOST_ROWS, _MOST_CELLS = 2**17, 2**25  # with more, padding slows a fit by more than it may save
# The rows, columns and size of the last few tables, the newest first.
_recent: collections.deque[tuple[int, int, int]] = collections.deque(maxlen=64)


def room_for(rows: int, columns: int) -> int | None:
    """How many rows to pad a table to, if any. A size in use is preferred, as folds need."""
    if rows > _MOST_ROWS or rows * columns > _MOST_CELLS:
        return None
    step = max(_LEAST_ROWS, 2 ** rows.bit_length() // 16)
    own = -(-rows // step) * step
    if float_type() == np.float64:  # whose sums would show which size an earlier fit left
        return own
    alike = [(old, size) for old, width, size in list(_recent) if width == columns]
    same = [size for old, size in alike if old == rows]
    size = [*same, *(size for _, size in alike if rows <= size <= 2 * rows + _LEAST_ROWS), own][0]
    _recent.appendleft((rows, columns, size))
    return size


def _widths(array: Array | np.ndarray, size: int, axis: int) -> list[tuple[int, int]]:
    return [(0, size - old if own == axis else 0) for own, old in enumerate(array.shape)]


@program(static_argnums=(1, 2))
def _on_a_card(array: Array, size: int, axis: int) -> Array:
    return jnp.pad(array, _widths(array, size, axis), "edge")


def padded[T](arrays: T, size: int, axis: int = 0) -> T:
    """Known arrays, with their last entry repeated. On a CPU this compiles nothing."""

    def pad(array: Array | np.ndarray) -> Array | np.ndarray:
        if array.shape[axis] == size:
            return array
        if isinstance(array, np.ndarray):
            return np.pad(array, _widths(array, size, axis), "edge")
        if not is_on_host(array):
            return _on_a_card(array, size, axis)
        return placed_as(array, pad(jax.device_get(array)))

    return jax.tree.map(pad, arrays)
