"""Arranging rows by one of their columns."""

import collections
import functools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from jaxobj._core.types import EitherArray


def take[T](columns: T, index: EitherArray) -> T:
    """The rows `index` of each array."""

    def look_up(column: Array) -> Array:
        # XLA would otherwise fuse arithmetic into the look-up, where it is not vectorised.
        column, places = jax.lax.optimization_barrier((column, index))
        found = column.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jax.lax.optimization_barrier(found)

    return jax.tree.map(look_up, columns)


def require_flat(column: object, name: str) -> None:
    if getattr(column, "ndim", None) != 1:
        shape = jax.tree.map(np.shape, column)
        raise ValueError(f"`y[{name!r}]` must hold one value for each row, not shape {shape}.")


def remembered[T](arrange: Callable[[np.ndarray], T]) -> Callable[[np.ndarray], T]:
    """Keep the last two results on the device: a training loop passes the same rows every round.

    Columns are compared by value, since the caller may have changed one in place.
    """
    recent: collections.deque[tuple[np.ndarray, T]] = collections.deque(maxlen=2)

    @functools.wraps(arrange)
    def recall(column: np.ndarray) -> T:
        for known, result in list(recent):
            if _is_same(known, column):
                return result
        with jax.ensure_compile_time_eval():
            result = jax.device_put(arrange(column))
        recent.appendleft((column.copy(), result))
        return result

    return recall


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    # Bytes, since NaN differs from itself. Of objects they are addresses, which `a` keeps taken.
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.dtype.kind == "T":  # long strings lie outside the array
        return np.array_equal(a, b)
    if a.dtype == object:
        return a.tobytes() == b.tobytes()
    return np.array_equal(a.view(np.uint8), np.ascontiguousarray(b).view(np.uint8))
