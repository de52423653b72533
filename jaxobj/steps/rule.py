"""From the margins to the next tree: by the step rule, or by the textbook."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import along_rows
from jaxobj._core.control import only_if
from jaxobj.data.binned import BinnedData
from jaxobj.data.rows import Rows
from jaxobj.splits.newton import Regularizers
from jaxobj.steps.curvature import Shape, shape_at, true_shape
from jaxobj.steps.held_back import confirmed
from jaxobj.steps.leaves import Leaves, LeavesByOutput, Position, searched_weights
from jaxobj.steps.look import Look
from jaxobj.steps.loss import Loss
from jaxobj.steps.marks import by_features, fifths
from jaxobj.trees.tree import Tree

STEPS = ("newton", "guarded", "search")  # what `History.step` counts through


class Plan(NamedTuple):
    """What the rule settles at the intercept."""

    look: Look
    sample: Array  # the positions of rows that stand for all
    is_held: Array | None  # None for one output, unless parameters are learnt
    holds_back: Array | None = None

    @classmethod
    def holding_back(
        cls, look: Look, index: Array, rows: Rows, data: BinnedData, earlier: "Plan | None",
        learns: bool,
    ) -> "Plan":  # fmt: skip
        """Rows that an `earlier` plan held back stay so, since no tree has seen them."""
        is_held, holds_back = jnp.zeros(len(rows), bool), look.has_scale | learns
        if earlier is not None and earlier.is_held is not None:
            is_held = earlier.is_held & holds_back

        def choose() -> Array:
            return fifths(lax.stop_gradient(rows), by_features(data)) == 0

        return cls(look, index, only_if(holds_back & ~is_held.any(), choose, is_held), holds_back)

    def rescaled(self, at: "Round") -> "Plan":
        margin = at.rows.at_constant(at.start.intercept)
        return self._replace(look=self.look.rescaled(at.objective, margin, at.rows, self.sample))


class Round(NamedTuple):
    """What a step is taken from."""

    objective: Loss
    rows: Rows
    drawn: Array | None  # 1 for the rows that this round learns from, and 0 for the others
    start: Position
    rules: Regularizers
    learning_rate: Array
    monotone: Array | None
    smoothing: Array | None
    grow: Callable[[Array, Array, Regularizers], tuple[Tree, Array]]

    def leaves(self, g: Array, h: Array, rules: Regularizers) -> Leaves:
        tree, leaf = self.grow(g, h, rules)
        return (LeavesByOutput if tree.by_output else Leaves)(
            self.objective,
            self.rows,
            self.drawn,
            self.start,
            tree,
            leaf,
            rules,
            self.learning_rate,
            self.smoothing,
        )


class Step(NamedTuple):
    weight: Array  # of the `leaves`, before the learning rate
    end: Position
    kind: Array  # an index into `STEPS`
    leaves: Leaves
    h: Array  # what the tree was grown on


def newton_step(at: Round) -> Step:
    _, g, h = at.objective.evaluate(at.start.margin(at.rows), at.rows.only(at.drawn))
    leaves = at.leaves(g, h, at.rules)
    weight = leaves.smoothed(leaves.weight)
    return Step(weight, leaves.after(weight), jnp.int8(0), leaves, h)


def _in_units(rules: Regularizers, look: Look, shape: Shape) -> Regularizers:
    return dataclasses.replace(rules, unit=shape.unit.ravel(), influence=look.influence)


def plain_step(at: Round, plan: Plan) -> Step:
    """`auto_step` without its searches, which take long to compile. Only a `kind` of 0 is valid."""
    shape = true_shape(
        at.objective, plan.look, at.start.margin(at.rows), at.rows.only(at.drawn), plan.sample
    )
    leaves = at.leaves(shape.g, shape.h, _in_units(at.rules, plan.look, shape))
    weight = leaves.smoothed(leaves.weight)
    end = leaves.after(weight)
    is_searched = ~shape.is_true | leaves.is_uphill(end, shape.g).any()
    return Step(weight, end, is_searched.astype(jnp.int8), leaves, shape.h)


def auto_step(at: Round, plan: Plan) -> Step:
    look, margin = plan.look, at.start.margin(at.rows)
    shape = shape_at(at.objective, look, margin, at.rows.only(at.drawn), plan.sample)
    rules = _in_units(at.rules, look, shape)
    g, h = shape.g, shape.h
    if plan.is_held is not None:
        g, h = (jnp.where(along_rows(plan.is_held, x), 0, x) for x in (g, h))
    leaves = at.leaves(g, h, rules)
    if plan.is_held is not None:
        drawn = jnp.where(plan.is_held, 0, 1.0 if at.drawn is None else at.drawn)
        leaves = dataclasses.replace(leaves, drawn=drawn.astype(margin.dtype))
    newton = leaves.smoothed(leaves.weight)
    end, frozen = leaves.after(newton), lax.stop_gradient(leaves)
    is_searched = ~shape.is_true | frozen.is_uphill(*lax.stop_gradient((end, shape.g)))

    def search() -> tuple[Array, Position]:
        found = searched_weights(leaves, look, shape.reach)
        weight = jnp.where(is_searched[:, None] & leaves.is_leaf, found, newton)
        weight = leaves.within_monotone(weight, at.monotone)
        return weight, leaves.after(weight)

    weight, end = only_if(is_searched.any(), search, (newton, end))
    if plan.is_held is not None and plan.holds_back is not None:
        confirm = functools.partial(confirmed, leaves, weight, shape, plan.is_held)
        weight, end = only_if(plan.holds_back, confirm, (weight, end))
    kind = jnp.where(shape.is_true, is_searched.any(), 2).astype(jnp.int8)
    return Step(weight, end, kind, leaves, h)
