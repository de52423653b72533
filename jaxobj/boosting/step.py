"""The two step rules: from the margins to the next tree."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxobj.boosting.refit import Leaves, refit
from jaxobj.control import only_if, with_tangent_of
from jaxobj.objectives import curvature
from jaxobj.objectives.objective import Objective
from jaxobj.objectives.rows import Rows
from jaxobj.pytree import pytree
from jaxobj.splits.newton import Regularizers
from jaxobj.trees.tree import Tree

STEPS = ("newton", "guarded", "search")  # what `History.step` counts through
_DROWNED = 100  # an output whose gains are this many times smaller than another's is given a voice


@pytree
class Auto:
    """What `step="auto"` has learnt about the loss. Models keep it, for a warm start."""

    is_sound: Array  # whether the true curvature has been sound in every round so far
    unit: Array  # [outputs]
    influence: Array  # [outputs]; NaN until the first round


class Round(NamedTuple):
    """What a step is taken from."""

    objective: Objective
    rows: Rows
    sample: tuple[Rows, Array]
    margin: Array
    rules: Regularizers
    learning_rate: Array
    monotone: Array | None
    grow: Callable[[Array, Array, Regularizers], tuple[Tree, Array]]


def first_look(objective: Objective, margin: Array, sample: tuple[Rows, Array]) -> Auto:
    unit = curvature.newton_unit(objective, margin[sample[1]], sample[0]).ravel()
    return Auto(jnp.array(True), unit, jnp.full_like(unit, jnp.nan))


def newton_step(at: Round) -> tuple[Tree, Array]:
    """The tree, before the learning rate, and each row's leaf."""
    _, g, h = at.objective.evaluate(at.margin, at.rows)
    return at.grow(g, h, at.rules)


def _influence(rows: Rows, g: Array, h: Array) -> Array:
    """Weights that keep an output in small units from being drowned in the gain."""
    largest = abs(g).max(0)
    squares = (g / largest[None]) ** 2
    if rows.weight is not None:
        squares = jnp.where(rows.weight[:, None] > 0, squares / rows.weight[:, None], 0)
    size = squares.sum(0) * largest / h.sum(0) * largest
    ratio = jnp.nanmax(jnp.where(size < jnp.inf, size, 0)) / size
    return jnp.where((ratio > _DROWNED) & (ratio < jnp.inf), ratio, 1)


def auto_step(at: Round, auto: Auto) -> tuple[Tree, Array, Array, Auto]:
    """Also the index in `STEPS` of what was done, and what is known now."""
    losses, g, h = at.objective.evaluate(at.margin, at.rows)
    objective, rows, margin, (sample, index) = lax.stop_gradient(
        (at.objective, at.rows, at.margin, at.sample)
    )
    is_sound = auto.is_sound & curvature.newton_is_sound(objective, margin[index], sample)

    def secant() -> tuple[Array, Array, Array]:
        typical = curvature.typical_distance(objective, margin[index], sample)
        plain = objective.row_gradients(margin, Rows(rows.y))
        safe = rows.weighted(
            curvature.secant_curvature(objective, margin, rows, plain, typical, own_distance=False)
        )
        unit = rows.mean_of_weighted(safe).ravel()
        window = curvature.KINK_WINDOW * typical.ravel()
        return curvature.like_hessian(safe, h), jnp.where(unit > 0, unit, 1), window

    h = h if h.ndim == 3 else jnp.where(h < 0, 0, h)
    used, unit, window = only_if(
        ~is_sound, secant, (lax.stop_gradient(h), auto.unit, 0 * auto.unit)
    )
    used, influence = with_tangent_of(lambda h: h, used, h), auto.influence
    rules = dataclasses.replace(at.rules, unit=unit)
    if g.ndim == 2 and h.ndim == 2:
        fixed = lax.stop_gradient((g, used))
        influence = only_if(jnp.isnan(influence[0]), lambda: _influence(rows, *fixed), influence)
        rules = dataclasses.replace(rules, influence=influence)
    tree, leaf = at.grow(g, used, rules)
    leaves = Leaves(at.objective, at.rows, at.margin, losses, tree, leaf, rules, at.learning_rate)
    weight, was_refitted = refit(leaves, ~is_sound, window, at.monotone)
    done = jnp.where(is_sound, was_refitted, 2).astype(jnp.int8)
    return dataclasses.replace(tree, value=weight), leaf, done, Auto(is_sound, auto.unit, influence)
