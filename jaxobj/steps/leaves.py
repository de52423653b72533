"""Setting a tree's leaves from the true loss."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.control import only_if, with_tangent_of
from jaxobj._core.pytree import pytree
from jaxobj.data.rows import Rows
from jaxobj.splits.newton import Regularizers
from jaxobj.steps.apart import WINDOW
from jaxobj.steps.homes import homes
from jaxobj.steps.look import Look
from jaxobj.steps.loss import Loss
from jaxobj.steps.search import backtrack, line_search, root_shift
from jaxobj.steps.smoothing import blended, node_means, trust
from jaxobj.trees.monotone import constrain
from jaxobj.trees.sums import leaf_sums
from jaxobj.trees.tree import Tree

_MOST_LENT = 8  # Newton steps, so that a leaf of outliers cannot drag the others along


class Position(NamedTuple):
    """Where the rows stand.

    The trees are added up apart from the intercept and the offset, as they are in `predict`. In
    a margin that held a large intercept, small steps would round away.
    """

    intercept: Array
    trees: Array
    losses: Array  # weighted

    @classmethod
    def at(cls, objective: Loss, rows: Rows, intercept: Array, trees: Array) -> "Position":
        return cls(intercept, trees, objective.row_losses(rows.margin(intercept, trees), rows))

    def margin(self, rows: Rows) -> Array:
        return rows.margin(self.intercept, self.trees)


@pytree
class Leaves:
    """A new tree, and the rows in its leaves. Weights are `[nodes, outputs]`."""

    objective: Loss
    rows: Rows
    drawn: Array | None  # 1 for the rows that this round learns from, and 0 for the others
    start: Position
    tree: Tree
    leaf: Array
    rules: Regularizers
    learning_rate: Array
    smoothing: Array | None  # see `Smoothing.share`

    @property
    def weight(self) -> Array:
        """Newton's."""
        return self.tree.value

    @property
    def is_leaf(self) -> Array:
        return self.tree.is_leaf[:, None]

    def tree_with(self, weight: Array) -> Tree:
        return dataclasses.replace(self.tree, value=weight.reshape(-1, *self.start.intercept.shape))

    def _by_tree(self, change: Callable[[Tree, Array], Array], weight: Array) -> Array:
        return change(self.tree, weight)

    def within_monotone(self, weight: Array, signs: Array | None) -> Array:
        if signs is None:
            return weight
        return self._by_tree(
            lambda tree, own: constrain(tree, node_means(tree, own), signs), weight
        )

    def smoothed(self, weight: Array, lent: Array | None = None) -> Array:
        """`lent` is what the leaves add to their ancestors' means, if that is not their weight."""
        if (share := self.smoothing) is None:
            return weight
        blend = functools.partial(blended, share=share)
        if lent is None:
            return self._by_tree(blend, weight)
        kept = self._by_tree(lambda tree, own: trust(tree, share) * own, weight - lent)
        return self._by_tree(blend, lent) + kept

    def sums(self, values: Array) -> Array:
        return leaf_sums(values, self.leaf, len(self.tree.left), self.rows.shards)

    def by_row(self, step: Array) -> Array:
        own = step.at[self.leaf].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return own.reshape(self.start.trees.shape)

    def _trees(self, step: Array) -> Array:
        return self.start.trees + self.by_row(step)

    def moved(self, step: Array) -> Array:
        """The margins after each row takes its leaf's step."""
        return self.rows.margin(self.start.intercept, self._trees(step))

    def after(self, weight: Array) -> Position:
        """Where the round would leave the rows."""
        trees = self._trees(self.learning_rate * weight)
        return Position.at(self.objective, self.rows, self.start.intercept, trees)

    def _rises(self, end: Position, g: Array | None) -> Array:
        """Of each row's loss, beyond its rounding and, given `g`, the margin's."""
        before = self.start.losses
        size = 64 * abs(before)
        if g is not None:
            size += abs(g * self.start.margin(self.rows)).reshape(len(g), -1).sum(1)
        rise = end.losses - before - np.finfo(before.dtype).eps * size
        return Rows(None, self.drawn).weighted(rise)

    def is_uphill(self, end: Position, g: Array | None = None) -> Array:
        """Which leaves would raise the loss. If a row answers to several, all or none would."""
        rises = self._rises(end, g)
        if self.smoothing is not None or self.tree.by_output:
            return jnp.broadcast_to(~(self.rows.total(rises) <= 0), len(self.weight))
        return ~(self.objective.leaf_losses(self.sums(rises))[:, 0] <= 0)


@pytree
class LeavesByOutput(Leaves):
    """A new tree for each output. A column of the weights belongs to that output's tree."""

    @property
    def weight(self) -> Array:
        return self.tree.value.T

    @property
    def is_leaf(self) -> Array:
        return self.tree.is_leaf.T

    def tree_with(self, weight: Array) -> Tree:
        return dataclasses.replace(self.tree, value=weight.T)

    def _by_tree(self, change: Callable[[Tree, Array], Array], weight: Array) -> Array:
        return self.tree_with(weight).each_output(
            lambda tree: change(tree, tree.value[:, None])[:, 0], 1
        )

    def sums(self, values: Array) -> Array:
        def own(values: Array, leaf: Array) -> Array:
            return leaf_sums(values, leaf, len(self.weight), self.rows.shards)[:, 0]

        return jax.vmap(own, (0 if values.ndim == 2 else None, 0), 1)(values.T, self.leaf)

    def by_row(self, step: Array) -> Array:
        return jnp.take_along_axis(step.T, self.leaf, 1, mode="promise_in_bounds").T


@pytree
class _Line:
    """The penalised loss at multiples of the tree's own weights.

    Each leaf and output has its own multiple, but those that affect one another share theirs
    or, in trees of their own, are each moved alone.
    """

    leaves: Leaves
    are_tied: Array
    reach: Array
    home: Array | None

    @property
    def direction(self) -> Array:
        return self.leaves.weight * self.leaves.is_leaf

    def _with_penalty(self, pull: Array, multiple: Array) -> Array:
        direction, rules = self.direction, self.leaves.rules
        slope = (
            pull + rules.ridge[None] * multiple * direction**2 + rules.reg_alpha * abs(direction)
        )
        if not self.leaves.tree.by_output:
            slope = jnp.where(self.are_tied, slope.sum(1, keepdims=True), slope)
        return self.leaves.objective.by_leaf(slope)

    def slope(self, multiple: Array) -> Array:
        leaves, step = self.leaves, multiple * self.direction
        rows, outputs = leaves.rows.only(leaves.drawn), jnp.arange(step.shape[1])

        def slopes(step: Array) -> Array:
            return leaves.objective.slopes(leaves.moved(step), rows, self.home)

        def alone(output: Array) -> Array:
            return slopes(step * (outputs == output)[None])[:, output]

        g = slopes(step)
        if leaves.tree.by_output:
            g = only_if(self.are_tied, lambda: lax.map(alone, outputs).T, g)
        return self._with_penalty(self.direction * leaves.sums(g), multiple)

    def averaged_slope(self, multiple: Array) -> Array:
        """From differences of the loss, a window either side."""
        leaves, direction = self.leaves, self.direction
        rows, by_leaf = leaves.rows.only(leaves.drawn), leaves.objective.by_leaf
        length = by_leaf(abs(direction)) / jnp.maximum(by_leaf(1.0 * (direction != 0)), 1)
        window = WINDOW * self.reach.reshape(1, -1) / jnp.where(length > 0, length, 1)
        window = lax.stop_gradient(window)

        def difference(output: Array) -> Array:
            is_own = jnp.arange(direction.shape[1])[None] == output
            middle = multiple * is_own if leaves.tree.by_output else multiple
            shift = jnp.where(is_own, window, 0)
            ends = [leaves.moved((middle + side * shift) * direction) for side in (1, -1)]
            ahead, behind = (leaves.objective.row_losses(end, rows) for end in ends)
            return leaves.sums(ahead - behind)[:, output if leaves.tree.by_output else 0]

        rises = lax.map(difference, jnp.arange(direction.shape[1])).T
        return self._with_penalty(rises / (2 * window), multiple)

    def shift(self, multiple: Array) -> Array:
        return (multiple > 0) * root_shift(self.slope, self.averaged_slope, multiple)


def searched_weights(leaves: Leaves, look: Look, reach: Array) -> Array:
    """The weights that minimise the penalised loss, shortened wherever they would go uphill."""
    line = _Line(leaves, look.are_tied, reach, homes(leaves.rows.y, leaves.start.trees, look.home))
    frozen = lax.stop_gradient(line)
    multiple = line_search(frozen.slope, jnp.ones_like(frozen.direction), octaves=16, polish=3)
    multiple = with_tangent_of(_Line.shift, multiple, line, multiple)
    own, lent = (
        leaves.rules.limit(x * line.direction)
        for x in (multiple, jnp.minimum(multiple, _MOST_LENT))
    )
    best = leaves.smoothed(own, lent)
    fixed = lax.stop_gradient(best)

    def is_uphill(share: Array) -> Array:
        return frozen.leaves.is_uphill(frozen.leaves.after(share * fixed))

    return backtrack(is_uphill, jnp.ones_like(fixed)) * best
