"""Which way values go at a tree's nodes, in plain XLA."""

import jax.numpy as jnp
from jax import Array

from jaxobj.kernels.base import Forest


def goes_left(tree: Forest, node: Array, value: Array) -> Array:
    missing_left = tree.missing_left[node]
    left = jnp.where(jnp.isnan(value), missing_left, ~(value >= tree.threshold[node]))
    if not (bits := 8 * tree.left_categories.shape[1]):
        return left
    is_known = (value >= 0) & (value < bits - 1) & (value == jnp.floor(value))
    bit = jnp.where(is_known, value + 1, 0).astype(jnp.int32)
    in_set = (tree.left_categories[node, bit // 8] >> (bit % 8)) & 1 == 1
    return jnp.where(tree.is_categorical[node], in_set, left)
