"""Where arrays are kept."""

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.types import EitherArray, PyTree


def is_on_host(array: Array | np.ndarray) -> bool:
    """Whether NumPy can read a known array without a copy."""
    if isinstance(array, np.ndarray):
        return True
    return [device.platform for device in array.devices()] == ["cpu"]


def placed_as(like: object, arrays: PyTree) -> PyTree:
    """On `like`'s device if it is bound to one, and else free to move."""
    place = like.sharding if isinstance(like, jax.Array) and like.committed else None
    with jax.core.eval_context():
        return jax.device_put(arrays, place, may_alias=True)


def on_host(array: EitherArray) -> np.ndarray:
    with jax.transfer_guard_device_to_host("allow"):  # as `device_get` does, but sooner
        return np.asarray(array)


def on_device(leaf: ArrayLike | None) -> Array:
    return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)
