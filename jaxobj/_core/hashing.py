"""Numbers that look random, and need no key."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

GOLDEN = np.uint32(2654435769)  # its multiples spread evenly, whatever period the rows have


def mixed(bits: Array) -> Array:
    """A hash of each uint32."""
    for _ in range(3):
        bits = (bits ^ (bits >> 15)) * GOLDEN
    return bits


def signs(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """−1 and 1, as if drawn at random."""
    bits = mixed(jnp.arange(1, np.prod(shape) + 1, dtype=jnp.uint32)).reshape(shape)
    return jnp.where(bits >> 31 > 0, 1, -1).astype(dtype)
