"""Boosting as pure functions: where it starts, and one round."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj.boosting.model import History, Model
from jaxobj.boosting.refit import moved
from jaxobj.boosting.step import Auto, Round, auto_step, first_look, newton_step
from jaxobj.boosting.validation import Validation
from jaxobj.data.binning import BinnedData
from jaxobj.objectives.curvature import has_no_slope
from jaxobj.objectives.intercept import find_intercept
from jaxobj.objectives.objective import Objective, derivative_status
from jaxobj.objectives.rows import Rows
from jaxobj.pytree import pytree, static
from jaxobj.splits.newton import Regularizers
from jaxobj.status import Fault, Status, first_fault, flag
from jaxobj.trees.grow import grow_on
from jaxobj.trees.predict import walk
from jaxobj.trees.tree import Tree


@pytree
class Problem:
    """Everything that stays the same from round to round."""

    objective: Objective
    data: BinnedData
    rows: Rows
    rules: Regularizers
    learning_rate: Array
    monotone: Array | None
    subsample: Array | None
    colsample: Array | None
    key: Array | None
    validation: Validation | None
    patience: Array | None
    shape: tuple[int, ...] = static()  # of one row's margin
    depth: int = static()
    is_auto: bool = static()
    sample: tuple[Rows, Array] | None = None

    def option_status(self) -> Status:
        is_full = self.objective.hessian == "full" and self.shape != ()
        rate = self.learning_rate
        shares = ((Fault.SUBSAMPLE, self.subsample), (Fault.COLSAMPLE, self.colsample))
        return first_fault(
            self.data.status,
            self.rules.status(is_full),
            flag(Fault.LEARNING_RATE, ~((rate > 0) & (rate < jnp.inf))),
            *(flag(fault, ~((s > 0) & (s <= 1))) for fault, s in shares if s is not None),
        )


@pytree
class State:
    margin: Array
    validation_margin: Array | None
    auto: Auto | None
    rounds: Array  # done so far
    best_round: Array
    best_score: Array
    is_stopped: Array
    status: Status


def _margin_from(init: Model | None, intercept: Array, values: Any, rows: Rows) -> Array:
    margin = rows.at_constant(intercept)
    if init is None:
        return margin
    return margin + walk(values, len(rows), rows.shards, init.trees, len(init.trees.left))


def _start_status(
    objective: Objective, margin: Array, rows: Rows, sample: tuple[Rows, Array]
) -> Status:
    losses, g, h = objective.evaluate(margin, rows)
    if objective.couples_rows:
        return derivative_status(losses, g, h)
    is_flat = has_no_slope(objective, margin[sample[1]], sample[0], g)
    return first_fault(derivative_status(losses, g, h), flag(Fault.NO_GRADIENT, is_flat))


@jax.jit
def begin(problem: Problem, init: Model | None, values: Any) -> tuple[Rows, Any, Any, Array, State]:
    """The screened rows, their sample, the screened validation, the intercept and the state.

    A warm start continues from `init`, and needs the training rows' `values`.
    """
    objective, validation = problem.objective, problem.validation
    rows, row_status = objective.screen(problem.rows, problem.shape)
    sample = None if objective.couples_rows else rows.sample()
    intercept = objective.start_value(problem.shape) if init is None else init.intercept
    if init is None and sample is not None:
        intercept = find_intercept(objective, rows, intercept)
    margin = _margin_from(init, intercept, values, rows)
    frozen = lax.stop_gradient((objective, margin, rows, sample))
    statuses = [problem.option_status(), row_status, _start_status(*frozen)]
    auto = None
    if problem.is_auto:
        auto = (
            first_look(*frozen[:2], frozen[3]) if init is None or init.auto is None else init.auto
        )
    held_out, best_score = None, jnp.asarray(jnp.inf, margin.dtype)
    if validation is not None:
        validation, status = validation.screened(problem.shape)
        held_out = _margin_from(init, intercept, validation.values, validation.rows)
        statuses.append(status)
        if init is not None:
            best_score = validation.score(held_out)
    done = jnp.int32(0 if init is None else len(init.trees.left))
    status = first_fault(*statuses, *([] if init is None else [init.status]))
    state = State(margin, held_out, auto, done, done, best_score, ~status.ok, status)
    return rows, sample, validation, intercept, state


def _draw(problem: Problem, index: Array) -> tuple[Rows, Array | None]:
    """This round's rows, the others with weight 0, and which features it may use."""
    rows, is_usable = problem.rows, None
    if problem.key is None:
        return rows, is_usable
    row_key, column_key = jax.random.split(jax.random.fold_in(problem.key, index))
    if problem.subsample is not None:
        is_drawn = jax.random.uniform(row_key, (len(rows),), jnp.float32) < problem.subsample
        weight = is_drawn.astype(problem.subsample.dtype)
        rows = dataclasses.replace(
            rows, weight=weight if rows.weight is None else weight * rows.weight
        )
    if problem.colsample is not None:
        features = problem.data.shape[1]
        wanted = jnp.maximum(1, jnp.round(problem.colsample * features))
        is_usable = jax.random.permutation(column_key, features) < wanted
    return rows, is_usable


def _next_tree(problem: Problem, state: State) -> tuple[Tree, Array, Array, Auto | None]:
    rows, is_usable = _draw(problem, state.rounds)
    grow = functools.partial(
        grow_on, problem.data, depth=problem.depth, monotone=problem.monotone, is_usable=is_usable,
        counts=None if rows.weight is None or problem.objective.couples_rows else rows.weight > 0,
    )  # fmt: skip
    at = Round(
        problem.objective, rows, problem.sample, state.margin, problem.rules,
        problem.learning_rate, problem.monotone, grow,
    )  # fmt: skip
    if state.auto is None:
        return *newton_step(at), jnp.int8(0), None
    return auto_step(at, state.auto)


def one_round(problem: Problem, state: State) -> tuple[State, tuple[Tree, History]]:
    """Add a tree. Once training has stopped, the state stays as it is, and the history is NaN."""
    tree, leaf, step, auto = _next_tree(problem, state)
    value = jnp.where(state.is_stopped, 0, problem.learning_rate * tree.value)
    margin = moved(state.margin, value, leaf)
    tree = dataclasses.replace(tree, value=value.reshape(-1, *problem.shape))
    loss = problem.rows.mean_of_weighted(problem.objective.row_losses(margin, problem.rows))
    rounds = state.rounds + ~state.is_stopped

    is_finite = (
        jnp.isfinite(loss)
        & jnp.isfinite(value).all()
        & jnp.isfinite(tree.cover[0])
        & (tree.gain < jnp.inf).all()
    )
    status = first_fault(state.status, flag(Fault.DIVERGED, ~state.is_stopped & ~is_finite, rounds))
    held_out, score, best_round, best_score = None, None, rounds, state.best_score
    is_stopped = state.is_stopped | ~status.ok
    if (validation := problem.validation) is not None:
        rows = validation.rows
        held_out = state.validation_margin + walk(
            validation.values, len(rows), rows.shards, tree, 1
        )
        score = validation.score(held_out)
        is_best = ~state.is_stopped & (score < best_score)
        best_round = jnp.where(is_best, rounds, state.best_round)
        best_score = jnp.where(is_best, score, best_score)
        if problem.patience is not None:
            is_stopped |= rounds - best_round >= problem.patience
    scores = jax.tree.map(lambda x: jnp.where(state.is_stopped, jnp.nan, x), (loss, score))
    state = State(margin, held_out, auto, rounds, best_round, best_score, is_stopped, status)
    return state, (tree, History(*scores, step))
