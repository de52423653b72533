"""Setting a tree's leaves from the true loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj.control import only_if, with_tangent_of
from jaxobj.objectives.objective import Objective
from jaxobj.objectives.rows import Rows
from jaxobj.objectives.search import backtrack, line_search, minimiser_shift
from jaxobj.pytree import pytree
from jaxobj.splits.newton import Regularizers
from jaxobj.trees.grow import leaf_sums
from jaxobj.trees.monotone import constrain
from jaxobj.trees.tree import Tree


def moved(margin: Array, step: Array, leaf: Array) -> Array:
    """`margin` after each row takes its leaf's `[nodes, outputs]` step."""
    return margin + step.at[leaf].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    ).reshape(margin.shape)


@pytree
class Leaves:
    """A new tree, and the rows in its leaves. Weights are `[nodes, outputs]`."""

    objective: Objective
    rows: Rows
    margin: Array
    losses: Array
    tree: Tree
    leaf: Array
    rules: Regularizers
    learning_rate: Array

    def sums(self, values: Array) -> Array:
        return leaf_sums(values, self.leaf, len(self.tree.left), self.rows.shards)

    def losses_at(self, weight: Array) -> Array:
        return self.objective.row_losses(moved(self.margin, weight, self.leaf), self.rows)

    def is_uphill(self, weight: Array) -> Array:
        """Which leaves' rows would be worse off, beyond rounding, after the round."""
        rounding = 64 * np.finfo(weight.dtype).eps * abs(self.losses)
        change = self.losses_at(self.learning_rate * weight) - self.losses - rounding
        return ~(self.sums(change)[:, 0] <= 0)

    def minimisers(self) -> Array:
        """The weights that minimise each leaf's penalised loss, all found at once."""
        downhill, rules = jnp.sign(self.tree.value), self.rules

        def slope(distance: Array) -> Array:
            margin = moved(self.margin, downhill * distance, self.leaf)
            g = self.sums(self.objective.row_gradients(margin, self.rows))
            return downhill * g + rules.ridge[None] * distance + rules.reg_alpha

        return rules.limit(
            downhill * line_search(slope, abs(self.tree.value), octaves=16, polish=3)
        )


def _shift(leaves: Leaves, weight: Array, window: Array) -> Array:
    def totals(weight: Array) -> Array:
        return leaves.sums(leaves.losses_at(weight))[:, 0] + jax.vmap(leaves.rules.penalty)(
            weight
        ).sum(1)

    shift = minimiser_shift(totals, weight, window)
    limit = leaves.rules.max_delta_step
    return jnp.where(
        (limit > 0) & (abs(weight) >= limit), jnp.sign(weight) * limit, shift * (weight != 0)
    )


def refit(leaves: Leaves, refits_all: Array, window: Array, monotone: Any) -> tuple[Array, Array]:
    """The leaves' weights, and whether any was refitted: all are, or those that would go uphill.

    `window` is what `grad` averages kinks over.
    """
    frozen = lax.stop_gradient(leaves)
    tree = frozen.tree
    is_refitted = refits_all | frozen.is_uphill(tree.value)

    def search() -> tuple[Array, Array]:
        best = frozen.minimisers()
        taken = backtrack(frozen.is_uphill, best)
        return best, jnp.where(best != 0, taken / best, 0)

    best, share = only_if(is_refitted.any(), search, (tree.value, tree.value))
    searched = share * with_tangent_of(_shift, best, leaves, best, window)
    weight = jnp.where((is_refitted & tree.is_leaf)[:, None], searched, leaves.tree.value)
    if monotone is not None:
        # An inner node stands for the mean of its leaves.
        means = (
            tree.subtree_sums(weight * tree.cover[:, None])
            / jnp.where(tree.cover > 0, tree.cover, 1)[:, None]
        )
        ordered = constrain(tree, jnp.where(tree.is_leaf[:, None], weight, means), monotone)
        weight = jnp.where(is_refitted.any(), ordered, weight)
    return weight, is_refitted.any()
