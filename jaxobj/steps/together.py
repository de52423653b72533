"""A step for a loss of the whole batch: the rule takes it row by row, and the batch corrects it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.control import only_if
from jaxobj._core.types import PyTree
from jaxobj.data.rows import Rows
from jaxobj.steps.anchor import anchor
from jaxobj.steps.bundle import Bundle, proximal
from jaxobj.steps.leaves import Leaves, Position
from jaxobj.steps.look import diagonal
from jaxobj.steps.loss import Loss
from jaxobj.steps.rule import Plan, Round, Step, auto_step, newton_step
from jaxobj.steps.search import backtrack, ratio

_MEMORY = 8  # rounds of prices, since any one tree says little about them
_STIFF = 0.2  # of what a step gains: the most that it may lose to what the rows share


class Together(NamedTuple):
    """What the rule keeps for such a loss."""

    is_shapeless: Array  # at the intercept
    stiff_rounds: Array  # since a step first met a stiff penalty or a kink
    # What trees are grown at from then on: a running mean of the prices that the steps answered to.
    # The price on either side of a kink would shape a tree that only crosses it.
    prices: PyTree

    @classmethod
    def of(cls, objective: Loss, margin: Array, rows: Rows) -> "Together | None":
        if (is_shapeless := objective.is_shapeless(margin, rows)) is None:
            return None
        shapes = jax.eval_shape(lambda: objective.separated(margin, rows)[1].y.prices)
        return cls(is_shapeless, jnp.int32(0), jax.tree.map(jnp.zeros_like, shapes))


def _mixed_prices(
    objective: Loss,
    rows: Rows,
    bundle: Bundle,
    margin_after: Callable[[Array], Array],
    like: PyTree,
) -> PyTree:
    def add(index: Array, total: PyTree) -> PyTree:
        share, margin = bundle.shares[index], margin_after(bundle.trials[index])
        prices = objective.separated(margin, rows)[1].y.prices
        return jax.tree.map(lambda a, b: a + share * jnp.where(share > 0, b, 0), total, prices)

    return lax.fori_loop(0, len(bundle.shares), add, jax.tree.map(jnp.zeros_like, like))


def _corrected(
    batch: Leaves, own: Step, place: Array, kept: Together, may: Array
) -> tuple[Array, Together]:
    """The weights, minding what holding the shared values still has left out."""
    apart, rate = own.leaves, batch.learning_rate
    is_leaf, prices = batch.is_leaf, apart.rows.y.prices

    def left_out(step: Array) -> tuple[Array, Array]:
        margin = place + batch.by_row(step)
        parts = [(x.objective, x.rows) for x in (batch, apart)]
        rises = [f.row_losses(margin, rows) - f.row_losses(place, rows) for f, rows in parts]
        slopes = [f.slopes(margin, rows) for f, rows in parts]
        return batch.rows.total(rises[0] - rises[1]), batch.sums(slopes[0] - slopes[1])

    step = is_leaf * rate * own.weight
    mobility = is_leaf * ratio(rate, batch.sums(diagonal(own.h)) + batch.rules.ridge[None])
    is_stiff = (left_out(step)[1] * step).sum() > _STIFF * ratio(step**2, mobility).sum()
    is_stiff = lax.stop_gradient((kept.stiff_rounds > 0) | (may & is_stiff))

    def solve() -> tuple[Array, PyTree]:
        bundle = proximal(left_out, step, mobility)
        new = _mixed_prices(
            batch.objective, batch.rows, bundle, lambda x: place + batch.by_row(x), prices
        )
        share = 1 / jnp.minimum(kept.stiff_rounds + 1, _MEMORY).astype(step.dtype)
        mixed = jax.tree.map(lambda a, b: a + share * (b - a), prices, new)
        return jnp.where(is_leaf, ratio(bundle.step, rate), own.weight), mixed

    weight, prices = only_if(is_stiff, solve, (own.weight, prices))
    return weight, Together(kept.is_shapeless, kept.stiff_rounds + is_stiff, prices)


def _never_uphill(leaves: Leaves, weight: Array) -> tuple[Array, Position]:
    rows, before = leaves.rows, leaves.rows.mean_of_weighted(leaves.start.losses)
    before = jnp.where(jnp.isnan(before), jnp.inf, before)  # as a correlation's is at a constant

    def is_uphill(end: Position) -> Array:
        return ~(rows.mean_of_weighted(end.losses) <= before)

    def shortened() -> tuple[Array, Position]:
        frozen, fixed = lax.stop_gradient((leaves, weight))
        share = backtrack(
            lambda share: is_uphill(frozen.after(share * fixed))[None], jnp.ones_like(fixed[:1, :1])
        )
        found, kept = (share * weight, leaves.after(share * weight)), (0 * weight, leaves.start)
        return jax.tree.map(lambda a, b: jnp.where(is_uphill(found[1]), b, a), found, kept)

    end = leaves.after(weight)
    return only_if(lax.stop_gradient(is_uphill(end)), shortened, (weight, end))


def batch_step(at: Round, plan: Plan | None, kept: Together) -> tuple[Step, Together]:
    """Without a `plan`, it is the textbook's step on each row's own curvature."""
    intercept, trees, _ = at.start
    is_constant = kept.is_shapeless & (trees == trees[:1]).all()
    place = anchor(at.objective, at.start.margin(at.rows), at.rows, kept.is_shapeless, is_constant)
    objective, rows = at.objective.separated(place, at.rows)
    choose = functools.partial(jnp.where, kept.stiff_rounds > 0)
    prices = jax.tree.map(choose, kept.prices, rows.y.prices)
    rows = dataclasses.replace(rows, y=rows.y._replace(prices=prices))
    start = Position.at(objective, rows, intercept, trees)
    own = at._replace(objective=objective, rows=rows, start=start)
    step = newton_step(own) if plan is None else auto_step(own, plan.rescaled(own))
    leaves = dataclasses.replace(step.leaves, objective=at.objective, rows=at.rows, start=at.start)
    if plan is None:
        return step._replace(end=leaves.after(step.weight)), kept
    # At a nudge, the shared values say nothing of the model.
    weight, kept = _corrected(leaves, step, place, kept, ~is_constant)
    weight = leaves.within_monotone(leaves.rules.limit(weight), at.monotone)
    weight, end = _never_uphill(leaves, weight)
    kind = jnp.maximum(step.kind, (leaves.is_leaf & (weight != step.weight)).any())
    return step._replace(weight=weight, end=end, kind=kind), kept
