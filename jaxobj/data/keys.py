"""Typed PRNG keys among the labels. They travel as their bits, which any array code can take."""

from typing import Any

import jax
from jax import Array

from jaxobj._core.pytree import pytree, static
from jaxobj._core.types import PyTree


@pytree
class KeyBits:
    bits: Array
    generator: Any = static()


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_bits(keys: Array) -> KeyBits:
    return KeyBits(jax.random.key_data(keys), jax.random.key_impl(keys))


def with_keys(y: PyTree) -> PyTree:
    """The labels as the user gave them."""

    def restore(x: PyTree) -> PyTree:
        return jax.random.wrap_key_data(x.bits, impl=x.generator) if isinstance(x, KeyBits) else x

    return jax.tree.map(restore, y, is_leaf=lambda x: isinstance(x, KeyBits))
