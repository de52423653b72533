"""From the margins to the next tree: by the step rule, or by the textbook."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import along_rows
from jaxobj._core.control import only_if
from jaxobj.data.rows import Rows
from jaxobj.splits.newton import Regularizers
from jaxobj.steps.curvature import Shape, shape_at, true_shape
from jaxobj.steps.held_back import confirmed, held_back
from jaxobj.steps.leaves import Leaves, Position, searched_weights
from jaxobj.steps.look import Look
from jaxobj.steps.loss import Loss
from jaxobj.steps.survey import Survey
from jaxobj.trees.monotone import constrain
from jaxobj.trees.tree import Tree

STEPS = ("newton", "guarded", "search")  # what `History.step` counts through


class Plan(NamedTuple):
    """What the rule settles at the intercept."""

    look: Look
    sample: Array  # the positions of rows that stand for all
    is_held: Array | None  # None for one output, which cannot set another's scale

    @classmethod
    def of(cls, survey: Survey, codes: Array, earlier: "Plan | None") -> "Plan":
        """Rows that an `earlier` plan held back stay so, since no tree has seen them."""
        look, rows, index = survey.look(), survey.rows, survey.places
        if survey.g[0].size == 1:
            return cls(look, index, None)
        is_held = jnp.zeros(len(rows), bool)
        if earlier is not None and earlier.is_held is not None:
            is_held = earlier.is_held & look.has_scale
        choose = functools.partial(held_back, lax.stop_gradient(rows), codes)
        return cls(look, index, only_if(look.has_scale & ~is_held.any(), choose, is_held))


class Round(NamedTuple):
    """What a step is taken from."""

    objective: Loss
    rows: Rows
    drawn: Array | None  # 1 for the rows that this round learns from, and 0 for the others
    start: Position
    rules: Regularizers
    learning_rate: Array
    monotone: Array | None
    grow: Callable[[Array, Array, Regularizers], tuple[Tree, Array]]

    def leaves(self, g: Array, h: Array, rules: Regularizers) -> Leaves:
        tree, leaf = self.grow(g, h, rules)
        return Leaves(
            self.objective, self.rows, self.drawn, self.start, tree, leaf, rules, self.learning_rate
        )


class Step(NamedTuple):
    tree: Tree  # before the learning rate
    end: Position
    kind: Array  # an index into `STEPS`


def newton_step(at: Round) -> Step:
    _, g, h = at.objective.evaluate(at.start.margin(at.rows), at.rows.only(at.drawn))
    leaves = at.leaves(g, h, at.rules)
    return Step(leaves.tree, leaves.after(leaves.tree.value), jnp.int8(0))


def _in_units(rules: Regularizers, look: Look, shape: Shape) -> Regularizers:
    return dataclasses.replace(rules, unit=shape.unit.ravel(), influence=look.influence)


def _monotone(tree: Tree, weight: Array, signs: Array | None) -> Array:
    if signs is None:
        return weight
    cover = jnp.where(tree.cover > 0, lax.stop_gradient(tree.cover), 1)[:, None]
    means = tree.subtree_sums(weight * cover) / cover  # an inner node stands for its leaves' mean
    return constrain(tree, means, signs)


def plain_step(at: Round, plan: Plan) -> Step:
    """`auto_step` without its searches, which take long to compile. Only a `kind` of 0 is valid."""
    shape = true_shape(
        at.objective, plan.look, at.start.margin(at.rows), at.rows.only(at.drawn), plan.sample
    )
    leaves = at.leaves(shape.g, shape.h, _in_units(at.rules, plan.look, shape))
    end = leaves.after(leaves.tree.value)
    return Step(
        leaves.tree, end, (~shape.is_true | leaves.is_uphill(end, shape.g).any()).astype(jnp.int8)
    )


def auto_step(at: Round, plan: Plan) -> Step:
    look, margin = plan.look, at.start.margin(at.rows)
    shape = shape_at(at.objective, look, margin, at.rows.only(at.drawn), plan.sample)
    rules = _in_units(at.rules, look, shape)
    g, h = shape.g, shape.h
    if plan.is_held is not None:
        g, h = (jnp.where(along_rows(plan.is_held, x), 0, x) for x in (g, h))
    leaves = at.leaves(g, h, rules)
    tree, end = leaves.tree, leaves.after(leaves.tree.value)
    is_searched = ~shape.is_true | Leaves.is_uphill(*lax.stop_gradient((leaves, end, shape.g)))

    def search() -> tuple[Array, Position]:
        own = leaves
        if plan.is_held is not None:
            drawn = jnp.where(plan.is_held, 0, 1.0 if at.drawn is None else at.drawn)
            own = dataclasses.replace(leaves, drawn=drawn.astype(margin.dtype))
        found = searched_weights(own, look, shape.reach)
        weight = jnp.where((is_searched & tree.is_leaf)[:, None], found, tree.value)
        weight = _monotone(tree, weight, at.monotone)
        if (is_held := plan.is_held) is not None:
            weight = only_if(look.has_scale, lambda: confirmed(own, weight, shape, is_held), weight)
        return weight, leaves.after(weight)

    weight, end = only_if(is_searched.any(), search, (tree.value, end))
    kind = jnp.where(shape.is_true, is_searched.any(), 2).astype(jnp.int8)
    return Step(dataclasses.replace(tree, value=weight), end, kind)
