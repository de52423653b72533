"""A step for a loss of the whole batch: the rule takes it row by row, and the batch corrects it."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.control import only_if
from jaxobj.steps.anchor import anchor
from jaxobj.steps.leaves import Leaves, Position
from jaxobj.steps.look import diagonal
from jaxobj.steps.rule import Plan, Round, Step, auto_step, newton_step, within_monotone
from jaxobj.steps.search import backtrack

_CONJUGATE_STEPS = 4  # each meets about one stiff penalty
_NEGLIGIBLE = 0.02  # of the leaves' own curvature


def _coupling(
    batch: Leaves, apart: Leaves, place: Array, is_shapeless: Array
) -> Callable[[Array], Array]:
    """The curvature in the leaves' weights that holding the shared values still has left out.

    For a shapeless loss, `anchor` has seen to the part of a step that only stretches the margins.
    """
    spread = jnp.where(is_shapeless, place - batch.rows.mean(place)[None], 0)
    weighted = batch.rows.weighted(spread)
    size = jnp.where(is_shapeless, (weighted * spread).sum(), 1)

    def slopes(step: Array) -> Array:
        moves = batch.by_row(step)
        margin = place + moves - spread * (weighted * moves).sum() / size
        whole, own = (x.objective.slopes(margin, x.rows) for x in (batch, apart))
        return batch.sums(whole - own - weighted * (spread * (whole - own)).sum() / size)

    return lambda step: jax.jvp(slopes, (jnp.zeros_like(step),), (step,))[1]


def _corrected(weight: Array, own: Array, coupling: Callable[[Array], Array]) -> Array:
    """Conjugate gradients, from the weights that are best under their `own` curvature alone."""

    def ratio(a: Array, b: Array) -> Array:
        return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), 0)

    def improve(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        weight, residual, direction = state
        bent = coupling(direction)
        bent = own * direction + jnp.where((bent * direction).sum() > 0, bent, 0)
        size = (residual * ratio(residual, own)).sum()
        length = ratio(size, (bent * direction).sum())
        residual -= length * bent
        turn = ratio((residual * ratio(residual, own)).sum(), size)
        return weight + length * direction, residual, ratio(residual, own) + turn * direction

    residual = -coupling(weight)
    is_stiff = -(residual * weight).sum() > _NEGLIGIBLE * (own * weight**2).sum()
    start = weight, residual, ratio(residual, own)
    return only_if(is_stiff, lambda: lax.fori_loop(0, _CONJUGATE_STEPS, improve, start)[0], weight)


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


def batch_step(at: Round, plan: Plan | None, is_shapeless: Array) -> Step:
    """Without a `plan`, it is the textbook's step on each row's own curvature."""
    intercept, trees, _ = at.start
    is_constant = is_shapeless & (trees == trees[:1]).all()
    place = anchor(at.objective, at.start.margin(at.rows), at.rows, is_shapeless, is_constant)
    objective, rows = at.objective.separated(place, at.rows)
    start = Position.at(objective, rows, intercept, trees)
    own = at._replace(objective=objective, rows=rows, start=start)
    step = newton_step(own) if plan is None else auto_step(own, plan.rescaled(own))
    leaves = dataclasses.replace(step.leaves, objective=at.objective, rows=at.rows, start=at.start)
    tree = step.tree
    if plan is None:
        return step._replace(end=leaves.after(tree.value))
    is_leaf = tree.is_leaf[:, None]
    curvature = is_leaf * (leaves.sums(diagonal(step.h)) + leaves.rules.ridge[None])
    coupling = _coupling(leaves, step.leaves, place, is_shapeless)
    # At a nudge, the shared values say nothing of the model.
    weight = _corrected(is_leaf * tree.value, curvature, lambda x: ~is_constant * coupling(x))
    weight = leaves.rules.limit(jnp.where(is_leaf, weight, tree.value))
    weight, end = _never_uphill(leaves, within_monotone(tree, weight, at.monotone))
    kind = jnp.maximum(step.kind, (is_leaf & (weight != tree.value)).any())
    return step._replace(tree=dataclasses.replace(tree, value=weight), end=end, kind=kind)
