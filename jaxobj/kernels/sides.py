"""Which way values go at a tree's nodes, in plain XLA."""

import jax.numpy as jnp
from jax import Array

from jaxobj.kernels.arrays import Codes, Forest, Level
from jaxobj.kernels.sparse import SparseCodes


def goes_left(tree: Forest, node: Array, value: Array) -> Array:
    missing_left = tree.missing_left[node]
    left = jnp.where(jnp.isnan(value), missing_left, ~(value >= tree.threshold[node]))
    if not (bits := 8 * tree.left_categories.shape[1]):
        return left
    is_known = (value >= 0) & (value < bits - 1) & (value == jnp.floor(value))
    bit = jnp.where(is_known, value + 1, 0).astype(jnp.int32)
    in_set = (tree.left_categories[node, bit // 8] >> (bit % 8)) & 1 == 1
    return jnp.where(tree.is_categorical[node], in_set, left)


def route(level: Level, codes: Codes | SparseCodes, node: Array) -> tuple[Array, Array]:
    """Each row's next node and, if that is the lighter of two new siblings, their rank; else −1."""
    row = jnp.arange(len(node), dtype=jnp.int32)
    own = jnp.clip(node - level.first, 0, len(level.left) - 1)
    moves = (node >= level.first) & (node < level.stop) & (level.left[own] > node)
    went_left = level.goes_left[own, codes.at(row, level.feature[own])]
    moved = jnp.where(moves, level.left[own] + ~went_left, node)
    is_lighter = moves & (went_left == level.left_is_lighter[own])
    return moved, jnp.where(is_lighter, (moved - level.stop) // 2, -1)
