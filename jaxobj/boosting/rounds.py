"""One round of boosting, as a pure function."""

import dataclasses
import functools
from collections import OrderedDict
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.control import only_if
from jaxobj._core.pytree import pytree, static
from jaxobj._core.status import Fault, Status, first_fault, flag
from jaxobj.boosting.ensemble import History
from jaxobj.boosting.rates import Rates
from jaxobj.boosting.validation import Validation
from jaxobj.data.binned import BinnedData
from jaxobj.data.rows import Rows
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.splits.newton import Regularizers
from jaxobj.steps.learning import Learnt, improved
from jaxobj.steps.leaves import Position
from jaxobj.steps.overlap import Overlap
from jaxobj.steps.rule import Plan, Round, Step, auto_step, newton_step, plain_step
from jaxobj.steps.smoothing import Smoothing
from jaxobj.steps.together import Together, batch_step
from jaxobj.trees.grow import Grow, grow_for_each, grow_on
from jaxobj.trees.limits import Limits, first_share
from jaxobj.trees.predict import walk
from jaxobj.trees.ranked import Ranked
from jaxobj.trees.tree import Tree


@pytree
class Problem:
    """Everything that stays the same from round to round."""

    objective: RowLoss
    data: BinnedData
    rows: Rows
    rules: Regularizers
    rates: Rates
    limits: Limits
    subsample: Array | None
    colsample: Array | None
    key: Array | None
    validation: Validation | None
    patience: Array | None
    shape: tuple[int, ...] = static()  # of one row's margin
    is_auto: bool = static()
    learnt: dict[str, Array]  # where the parameters in `learn` start
    by_output: bool = static(default=False)  # whether each output has a tree of its own
    easing: Array | None = None  # for smooth trees; see `Smoothing`
    to_rank: tuple[int, ...] = static(default=())  # columns that may have too many categories
    is_padded: bool = static(default=False)
    is_plain: bool = static(default=False)  # whether rounds are tried without their searches
    plan: Plan | None = None  # `begin` makes it, unless the step is the textbook's
    ranked: Ranked | None = None  # `begin` makes it, if there are columns `to_rank`
    smoothing: Smoothing | None = None  # `begin` makes it, if `is_smooth`
    last_round: Array | None = None  # under a trace, if there is room for more

    @property
    def is_smooth(self) -> bool:
        return self.easing is not None

    @property
    def trees_in_a_round(self) -> int:
        return self.shape[0] if self.by_output else 1

    def identified(self) -> "Problem":
        """For one call of a program."""
        return dataclasses.replace(
            self,
            objective=self.objective.identified(self.rows, self.shape),
            validation=self.validation and self.validation.identified(self.shape),
        )

    def settled(self, found: "Settled") -> "Problem":
        rows, plan, ranked, smoothing, held_out = found
        validation = self.validation
        if validation is not None and held_out is not None:
            validation = validation.with_rows(held_out)
        return dataclasses.replace(
            self, rows=rows, plan=plan, ranked=ranked, smoothing=smoothing, validation=validation
        )

    def with_learnt(self, params: dict[str, Array]) -> "Problem":
        return dataclasses.replace(
            self,
            objective=self.objective.with_learnt(params),
            validation=self.validation and self.validation.with_learnt(params),
        )

    def option_status(self) -> Status:
        is_full = self.objective.hessian == "full" and self.shape != ()
        shares = ((Fault.SUBSAMPLE, self.subsample), (Fault.COLSAMPLE, self.colsample))
        return first_fault(
            self.data.status,
            self.rules.status(is_full),
            self.limits.status(),
            flag(Fault.LEARNING_RATE, ~self.rates.are_valid | self.rates.is_zero),
            *(flag(fault, ~((s > 0) & (s <= 1))) for fault, s in shares if s is not None),
        )


@pytree
class Progress:
    position: Position
    # With ranks, `position` is out of fold, and this is what `predict` would give the same rows.
    predicted_trees: Array | None
    validation_trees: Array | None  # as in a `Position`
    rounds: Array  # done so far
    best_round: Array
    best_score: Array
    is_stopped: Array
    status: Status
    together: Together | None  # for a whole batch's loss
    learnt: dict[str, Array]
    best_learnt: dict[str, Array]  # at the best round
    overlap: Overlap | None

    def margin(self, rows: Rows) -> Array:
        intercept, trees, _ = self.position
        return rows.margin(
            intercept, trees if self.predicted_trees is None else self.predicted_trees
        )


class Settled(NamedTuple):
    """The fields of a `Problem` that change once its values are seen."""

    rows: Rows
    plan: Plan | None
    ranked: Ranked | None
    smoothing: Smoothing | None
    validation_rows: list[Rows] | None = None


def _draw(problem: Problem, index: Array) -> tuple[Array | None, Limits]:
    """Which rows a round may use, as 0 or 1; and which features."""
    drawn, limits = None, problem.limits
    if problem.key is None:
        return drawn, limits
    row_key, column_key = jax.random.split(jax.random.fold_in(problem.key, index))
    if problem.subsample is not None:
        # With this generator alone, a row's draw does not depend on how many rows follow.
        row_key = jax.random.wrap_key_data(jax.random.key_data(row_key)[:2], impl="threefry2x32")
        with jax.threefry_partitionable(True):
            chance = jax.random.uniform(row_key, (len(problem.rows),), jnp.float32)
        drawn = (chance < problem.subsample).astype(problem.subsample.dtype)
    if problem.colsample is not None and limits.is_usable is not None:
        order = jax.random.permutation(column_key, problem.data.shape[1])
        is_usable = first_share(limits.is_usable, order, problem.colsample)
        limits = dataclasses.replace(limits, is_usable=is_usable)
    return drawn, limits.drawn_by(jax.random.fold_in(column_key, 1))


def _take_step(problem: Problem, progress: Progress, rate: Array) -> tuple[Step, Together | None]:
    drawn, limits = _draw(problem, progress.rounds)

    def grow(g: Array, h: Array, rules: Regularizers) -> tuple[Tree, Array]:
        weight = problem.rows.only(drawn).weight
        own: Grow = (
            problem.ranked.grow if problem.ranked else functools.partial(grow_on, problem.data)
        )
        if problem.smoothing is not None:
            own = problem.smoothing.growing(own, progress.rounds, problem.rows.shards)
        own = functools.partial(grow_for_each, own) if problem.by_output else own
        return own(g, h, rules, limits, None if weight is None else weight > 0)

    at = Round(
        problem.objective,
        problem.rows,
        drawn,
        progress.position,
        problem.rules,
        rate,
        limits.monotone,
        problem.smoothing and problem.smoothing.share,
        grow,
    )
    if progress.together is not None:
        return batch_step(at, problem.plan, progress.together)
    if problem.plan is None:
        return newton_step(at), None
    plan = problem.plan.rescaled(at) if problem.learnt else problem.plan
    return (plain_step if problem.is_plain else auto_step)(at, plan), None


def _learn(problem: Problem, progress: Progress, tree: Tree, step: Step) -> tuple[Progress, Tree]:
    """Set the loss's own parameters after a tree, which takes any change in the level."""
    rows, (intercept, trees, _) = problem.rows, progress.position
    margin, is_held = progress.position.margin(rows), problem.plan.is_held if problem.plan else None
    if (overlap := progress.overlap) is not None:
        after = functools.partial(overlap.after, step.leaves, step.h, progress.learnt, margin)
        overlap = only_if(overlap.is_linear.any(), after, overlap)
    found = improved(problem.objective, progress.learnt, margin, trees, rows, is_held, overlap)
    kept = Learnt(jnp.zeros_like(found.level), progress.learnt)
    level, learnt = jax.tree.map(functools.partial(jnp.where, progress.is_stopped), kept, found)
    objective = problem.objective.with_learnt(learnt)
    position = Position.at(objective, rows, intercept, trees + level.sum())
    tree = dataclasses.replace(tree, value=tree.value + level.sum())
    return dataclasses.replace(progress, position=position, learnt=learnt, overlap=overlap), tree


def _validate(
    problem: Problem, validation: Validation, progress: Progress, tree: Tree
) -> tuple[Progress, list[Array]]:
    """The progress and the scores once `tree` has been added on the validation rows too."""
    rows = validation.rows
    assert progress.validation_trees is not None
    trees = progress.validation_trees + walk(validation.values, len(rows), rows.shards, tree, 1)
    scores = validation.scores(rows.margin(progress.position.intercept, trees))
    score = scores[0]
    is_best = ~progress.is_stopped & (score < progress.best_score)
    best_round = jnp.where(is_best, progress.rounds, progress.best_round)
    is_nan = ~progress.is_stopped & jnp.isnan(score)
    is_stale = problem.patience is not None and progress.rounds - best_round >= problem.patience
    return dataclasses.replace(
        progress,
        validation_trees=trees,
        status=first_fault(progress.status, flag(Fault.METRIC, is_nan, progress.rounds)),
        best_round=best_round,
        best_score=jnp.where(is_best, score, progress.best_score),
        best_learnt=jax.tree.map(
            functools.partial(jnp.where, is_best), progress.learnt, progress.best_learnt
        ),
        is_stopped=progress.is_stopped | is_stale | is_nan,
    ), scores


def one_round(problem: Problem, progress: Progress) -> tuple[Progress, tuple[Tree, History]]:
    """Add a tree. Once training has stopped, it is zero and its history is NaN."""
    problem, was_stopped = problem.with_learnt(progress.learnt), progress.is_stopped
    rate = jnp.where(was_stopped, 0, problem.rates.at(progress.rounds))
    step, together = _take_step(problem, progress, rate)
    weight, end, kind, leaves, _ = step
    lift = None if problem.is_plain or problem.smoothing is None else problem.smoothing.lift
    value = rate * weight
    if lift is not None:
        value += jnp.where(progress.rounds == 0, lift, 0)[None]
    tree = leaves.tree_with(value)
    progress, rows = dataclasses.replace(progress, position=end, together=together), problem.rows
    if problem.learnt:
        progress, tree = _learn(problem, progress, tree, step)
        problem, end = problem.with_learnt(progress.learnt), progress.position
    losses = end.losses
    if problem.ranked is not None and progress.predicted_trees is not None:
        added = walk(problem.ranked.values, len(rows), rows.shards, tree, 1)
        progress = dataclasses.replace(progress, predicted_trees=added + progress.predicted_trees)
        losses = problem.objective.row_losses(progress.margin(rows), rows)
    elif lift is not None:
        level = end.intercept + lift.reshape(problem.shape)
        lifted = functools.partial(Position.at, problem.objective, rows, level, end.trees)
        losses = only_if(lift.any(), lambda: lifted().losses, losses)
    loss, rounds = rows.mean_of_weighted(losses), progress.rounds + ~was_stopped
    is_finite = jnp.isfinite(
        jnp.stack(
            [
                rows.mean_of_weighted(end.losses),
                tree.value.sum(),
                tree.cover[..., 0].sum(),
                tree.gain.max(),
            ]
        )
    ).all()
    status = first_fault(progress.status, flag(Fault.DIVERGED, ~was_stopped & ~is_finite, rounds))
    progress = dataclasses.replace(
        progress,
        rounds=rounds,
        is_stopped=was_stopped | ~status.ok,
        status=status,
    )
    scores: list[Array] = []
    if problem.validation is None:
        progress = dataclasses.replace(progress, best_round=rounds)
    else:
        progress, scores = _validate(problem, problem.validation, progress, tree)
    if problem.last_round is not None:
        is_over = progress.is_stopped | (rounds >= problem.last_round)
        progress = dataclasses.replace(progress, is_stopped=is_over)
    loss, *scores = (jnp.where(was_stopped, jnp.nan, x) for x in (loss, *scores))
    named = OrderedDict(
        zip(problem.validation.names if problem.validation else (), scores, strict=False)
    )
    return progress, (tree, History(loss, scores[0] if scores else None, kind, named))
