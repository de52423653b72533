"""Moving a batch of rows between NumPy and a compiled program, at little cost for each call."""

import collections
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxobj._core.arrays import float_type
from jaxobj._core.placement import on_host
from jaxobj._core.programs import MOST_SMALL, program
from jaxobj._core.types import PyTree

_ALIGNMENT = 64  # in bytes. XLA's CPU back end copies an array that is not aligned
_SMALL_BYTES = 2**15  # with fewer, that copy costs less than avoiding it
_CALLS_TO_COMPILE = 64  # a slice. It then takes a quarter of the time of a trip through NumPy
_calls = collections.Counter[int]()


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array that a CPU device can take over without a copy."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def staged(rows: np.ndarray, size: int) -> np.ndarray:
    """A copy in the working precision, with room for `size` rows. The spare ones hold anything."""
    shape, dtype = (size, *rows.shape[1:]), float_type()
    room = (np.zeros if math.prod(shape) * dtype.itemsize < _SMALL_BYTES else aligned)(shape, dtype)
    with np.errstate(over="ignore"):
        room[: len(rows)] = rows
    return room


@program(static_argnums=1, most=MOST_SMALL)
def _sliced(arrays: PyTree, rows: int) -> PyTree:
    return jax.tree.map(lambda x: x[:rows], arrays)


def _is_usual(rows: int) -> bool:
    if len(_calls) >= MOST_SMALL and rows not in _calls:
        _calls.clear()  # so many sizes would push each other's programs out
    _calls[rows] += 1
    return _calls[rows] > _CALLS_TO_COMPILE


def first_rows(batches: Sequence[PyTree], rows: int) -> PyTree:
    """Of equal batches, end to end. JAX would compile that for each number of rows."""
    if len(batches) == 1 and _is_usual(rows):
        return _sliced(batches[0], rows)

    def join(*parts: Array) -> Array:
        if isinstance(parts[0], jax.core.Tracer):
            return jnp.concatenate(parts)[:rows]
        *whole, last = map(on_host, parts)
        return jax.device_put(np.concatenate([*whole, last[: rows - len(whole) * len(last)]]))

    return jax.tree.map(join, *batches)
