"""What Shapley values need to know of trees, apart from any rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.types import EitherArray
from jaxobj.kernels.arrays import Forest, Paths

_LEAST_COVER = 1e-6  # of the root's


class Survey(NamedTuple):
    forest: Forest  # in which a node that no row can reach is a leaf
    paths: Paths
    means: Array  # [trees, outputs]: of the leaves, by cover
    is_tree: Array  # [trees]: false if two splits share a child, or lie too deep


def positive_covers(cover: EitherArray) -> EitherArray:
    """A node that no weight reached, or whose Hessians are negative, counts for almost nothing."""
    return cover.clip((_LEAST_COVER * cover[..., :1]).clip(1e-30))


def _parents(left: Array, depth: int) -> tuple[Array, Array, Array]:
    """Each node's parent and level, which is −1 if it cannot be reached; and the last level."""
    node = jnp.arange(len(left), dtype=jnp.int32)

    def open_splits(state: tuple[Array, Array, Array]) -> Array:
        return (state[1] == state[2]) & (left != node) & (state[2] < depth)

    def descend(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (parent, level, last), child = state, jnp.where(open_splits(state), left, len(left))
        children = jnp.stack([child, child + 1], axis=1)
        parent = parent.at[children].set(node[:, None], mode="drop")
        return parent, level.at[children].set(last + 1, mode="drop"), last + 1

    start = 0 * left, (0 * left - 1).at[0].set(0), 0 * left[0]
    return lax.while_loop(lambda state: open_splits(state).any(), descend, start)


def _survey_tree(tree: Forest, cover: Array, depth: int) -> Survey:
    node, cover = jnp.arange(len(cover), dtype=jnp.int32), lax.stop_gradient(cover)
    parent, level, levels = _parents(tree.left, depth)
    is_split = (level >= 0) & (tree.left != node)
    has_own_children = (parent[tree.left] == node) & (parent[tree.left + 1] == node)
    is_tree = jnp.all(~is_split | (has_own_children & (level < depth)))
    is_split &= is_tree
    left = jnp.where(is_split, tree.left, node)

    def add_children(_: Array, sums: Array) -> Array:
        return jnp.where(is_split, sums[left] + sums[left + 1], sums)

    cover = lax.fori_loop(0, levels, add_children, jnp.asarray(positive_covers(cover)))
    share = cover / cover[parent]

    def climb(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        at, earlier, product = state
        is_alike = (at > 0) & (tree.feature[parent[at]] == tree.feature)
        earlier = jnp.where(is_alike & (earlier == 0), at, earlier)
        return parent[at], earlier, jnp.where(is_alike, product * share[at], product)

    _, earlier, product = lax.fori_loop(0, levels, climb, (node + 0 * left, 0 * left, share**0))
    is_new = (is_split & (earlier == 0)).astype(jnp.int32)
    distinct = lax.fori_loop(0, levels, lambda _, own: is_new + own[parent] * (node > 0), is_new)
    is_leaf = ((level >= 0) & ~is_split)[:, None]
    mean = jnp.where(is_leaf, (cover / cover[0])[:, None] * tree.value, 0).sum(0)
    left_share, product = (x.astype(tree.value.dtype) for x in (share[left], product))
    paths = Paths(left_share, earlier, product, distinct.max())
    return Survey(tree._replace(left=left), paths, jnp.where(is_tree, mean, jnp.nan), is_tree)


def survey_forest(forest: Forest, cover: Array, depth: int) -> Survey:
    """The indices of `forest` must be sound."""
    return jax.vmap(lambda tree, own: _survey_tree(tree, own, depth))(forest, cover)
