"""Path-dependent TreeSHAP as an integral, and its plain XLA.

Let each feature be known with probability `t`. A split on a known feature follows the row, and any
other divides by cover. A feature's Shapley value is the integral over `t` of what knowing it adds
to the tree's mean. That is a polynomial, so Gauss-Legendre quadrature finds it exactly.

At each point `t`, a split sends left `left_share + pull × surprise` of the *flow* that reaches it.
The *pull* is the chance that its feature is known, given that the flow has come so far. The
*surprise* is `goes_left − left_share`, or 0 if the row left the path at a split on that feature.
The split adds `credit × surprise × flow × (left mean − right mean)` to its feature's value.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.control import in_groups, put, take
from jaxobj.kernels.arrays import Forest, Paths
from jaxobj.kernels.formulae import shapley_terms
from jaxobj.kernels.sides import goes_left

_MOST_POINTS = 64  # exact for 128 distinct features on one path


def points_for(depth: int, features: int) -> int:
    return max(1, min(_MOST_POINTS, (depth + 1) // 2, (features + 1) // 2))


@functools.cache
def rules_up_to(most: int) -> np.ndarray:
    """`[most, 2, most]`: the points in (0, 1), and their widths, of each size of rule."""
    rules = np.zeros((most, 2, most))
    for count in range(1, most + 1):
        points, widths = np.polynomial.legendre.leggauss(count)
        rules[count - 1, :, :count] = (points + 1) / 2, widths / 2
    return rules


def _of_splits(rule: np.ndarray, columns: Array, tree: Forest, paths: Paths) -> tuple[Array, Array]:
    """One tree's splits' features, and what each adds to its feature: `[splits, outputs, rows]`."""
    (nodes, outputs), rows, dtype = tree.value.shape, columns.shape[1], tree.value.dtype
    is_split = tree.left != jnp.arange(nodes)
    (splits,) = jnp.nonzero(is_split, size=nodes // 2, fill_value=nodes - 1)
    splits = splits.astype(jnp.int32)
    lefts = jnp.where(is_split, tree.left, nodes)[splits]  # spare ones have two spare children
    sides = goes_left(tree, splits[:, None], columns[tree.feature[splits]])
    shares = paths.left_share[splits]
    points, widths = rule.astype(dtype)[:, None, :, None]
    pulls, credits = shapley_terms(points, widths, paths.earlier_share[splits, None, None])

    def down(state: tuple[Array, Array], split: Any) -> tuple[tuple[Array, Array], Array]:
        (on_path, flows), (node, left, side, share, pull) = state, split
        is_on, flow = lax.optimization_barrier((on_path[paths.earlier[node]], flows[node]))
        surprise = jnp.where(is_on, side - share, 0)[None]
        sent = flow * (share + pull * surprise)
        children = jnp.stack([is_on & side, is_on & ~side]), jnp.stack([sent, flow - sent])
        return put(state, children, left), surprise

    start = jnp.ones((nodes + 2, rows), bool), jnp.ones((nodes + 2, rule.shape[1], rows), dtype)
    (_, flows), surprises = lax.scan(down, start, (splits, lefts, sides, shares, pulls))

    def up(means: Array, split: Any) -> tuple[Array, Array]:
        node, left, surprise, share, pull, credit = split
        below = lax.optimization_barrier(take(means, left, 2))
        gap = below[0] - below[1]
        mean = below[1] + (share + pull * surprise)[None] * gap
        added = ((credit * surprise * flows[node])[None] * gap).sum(1)
        return put(means, mean[None], jnp.where(left < nodes, node, nodes + 2)), added

    means = jnp.pad(tree.value, ((0, 3), (0, 0)))[:, :, None, None]
    means = jnp.broadcast_to(means, (nodes + 3, outputs, *flows.shape[1:]))
    steps = splits, lefts, surprises, shares, pulls, credits
    return tree.feature[splits], lax.scan(up, means, steps, reverse=True)[1]


def contributions(
    forest: Forest, paths: Paths, values: Array, rows: Array, trees: Array, depth: int, turns: int,
    most: int,
) -> Array:  # fmt: skip
    """As `Kernel.contributions`, holding about `most` numbers at a time beside the result."""
    (count, nodes, outputs), (size, features) = forest.value.shape, values.shape
    rule = rules_up_to(points_for(depth, features))[-1]
    walks = max(1, most // (nodes * (rule.shape[1] + 1) * (outputs + 1)))
    room = max(1, min(count, walks // max(1, size)))
    together = next(each for each in range(room, 0, -1) if count % each == 0)
    numbered = jnp.arange(count, dtype=jnp.int32), forest, paths
    groups = jax.tree.map(lambda x: x.reshape(count // together, together, *x.shape[1:]), numbered)

    def explain(part: tuple[Array, Array]) -> Array:
        row, values = part

        def add_trees(total: Array, group: tuple[Array, Forest, Paths]) -> tuple[Array, None]:
            index, own, own_paths = group

            def added() -> Array:
                feature, terms = jax.vmap(functools.partial(_of_splits, rule, values.T))(
                    own, own_paths
                )
                turn = jnp.where(index < trees, index % turns, turns)
                return total.at[turn[:, None], feature].add(terms, mode="drop")

            return lax.cond((index[0] < trees) & (row[0] < rows), added, lambda: total), None

        total = jnp.zeros((turns, features + 1, outputs, len(values)), forest.value.dtype)
        total = lax.scan(add_trees, total, groups)[0]
        return total.transpose(3, 0, 2, 1).reshape(len(values), turns * outputs, features + 1)

    return in_groups(explain, (jnp.arange(size), values), walks // together)
