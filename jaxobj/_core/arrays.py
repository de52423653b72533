"""Turning what users pass into arrays, with errors that name the argument."""

import functools
from collections.abc import Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxobj._core.pytree import is_traced
from jaxobj._core.types import EitherArray, Numbers, Selection

MAX_ROWS = 2**31 - 2


def float_type() -> np.dtype:
    """float32, or float64 where the user has enabled it."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def numbers(value: object, name: str) -> EitherArray:
    """`value` as a NumPy or JAX array of numbers. JAX arrays stay where they are."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and len(value) and is_traced(value[0], value[-1]):
        return jnp.asarray(value)
    if hasattr(value, "todense"):
        raise TypeError(
            f"`{name}` is a {type(value).__name__}, but only features may be sparse, and only as "
            "SciPy's matrices or pandas columns. Convert it, or call its `todense()`."
        )
    try:
        if isinstance(value, np.ma.MaskedArray):
            value = np.ma.filled(value.astype(np.float64), np.nan)
        array = np.asarray(value)
        if array.dtype == object:  # nullable columns spell a gap in several ways
            gaps = ("NoneType", "NAType")
            cells = [np.nan if type(cell).__name__ in gaps else cell for cell in array.flat]
            array = np.asarray(cells, np.float64).reshape(array.shape)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"`{name}` must hold real numbers, not {array.dtype}. Encode it first.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def floats(value: object, name: str) -> Array:
    """`value` in the working precision, ready to pass to a compiled function."""
    array: Any = numbers(value, name)  # a NumPy array stays one, and `jit` takes it for an `Array`
    with np.errstate(over="ignore"):
        return array if array.dtype == float_type() else array.astype(float_type())


@functools.lru_cache(maxsize=256)
def constant(value: float, dtype: DTypeLike) -> Array:
    """A number on the device. Options repeat from call to call, so they are sent only once."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.asarray(value, dtype))


def scalar(value: object, name: str) -> Array:
    if isinstance(value, int | float):
        return constant(value, float_type())
    if isinstance(value, str):
        raise TypeError(f"`{name}` must be a number, not {value!r}.")
    array = floats(value, name)
    if array.ndim:
        raise ValueError(f"`{name}` must be one number, not shape {array.shape}. Batch with vmap.")
    return array


def whole_number(value: object, name: str, lowest: int, highest: int) -> int:
    """An option that fixes a shape."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"`{name}` fixes a shape, so it must be a Python integer, not {value!r}.")
    if not lowest <= value <= highest:
        raise ValueError(f"`{name}` must be from {lowest} to {highest}, not {value}.")
    return int(value)


def member_index(index: Any, size: int) -> Selection:
    """An index into a batch, checked if it is a known integer, since JAX would clamp it."""
    is_known = isinstance(index, int | np.integer | jax.Array) and not is_traced(index)
    return range(size)[index] if is_known and np.ndim(index) == 0 else index


def count_rows(array: Sized, name: str) -> int:
    if getattr(array, "shape", None) == ():
        raise ValueError(f"`{name}` must have one entry for each row, but is a single number.")
    if not 0 < len(array) <= MAX_ROWS:
        raise ValueError(f"`{name}` has {len(array) or 'no'} rows; pass from 1 to {MAX_ROWS}.")
    return len(array)


def require_rows(array: Sized, name: str, rows: int, reference: str) -> None:
    if count_rows(array, name) != rows:
        raise ValueError(f"`{name}` has {len(array)} rows, but `{reference}` has {rows}.")


def row_weights(sample_weight: Numbers | None, rows: int, reference: str) -> Array | None:
    if sample_weight is None:
        return None
    weight = floats(sample_weight, "sample_weight")
    require_rows(weight, "sample_weight", rows, reference)
    if weight.ndim != 1:
        raise ValueError(f"`sample_weight` must have shape ({rows},), not {weight.shape}.")
    return weight


def along_rows(column: Array, like: Array) -> Array:
    """A `[rows]` array, shaped to broadcast against `like`."""
    return column.reshape(-1, *[1] * (like.ndim - 1))
