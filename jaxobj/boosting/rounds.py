"""Boosting as pure functions: where it starts, and one round."""

import dataclasses
import functools
from collections import OrderedDict
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.control import only_if
from jaxobj._core.programs import program
from jaxobj._core.pytree import pytree, static
from jaxobj._core.status import Fault, Status, fine, first_fault, flag
from jaxobj._core.types import PyTree
from jaxobj.boosting.ensemble import History
from jaxobj.boosting.rates import Rates
from jaxobj.boosting.validation import Validation
from jaxobj.data.binning import BinnedData
from jaxobj.data.rows import Rows
from jaxobj.kernels.sharding import with_rows_on
from jaxobj.objectives.checked import derivative_status
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.splits.newton import Regularizers
from jaxobj.steps.learning import Learnt, first_learnt, improved
from jaxobj.steps.leaves import Position
from jaxobj.steps.overlap import Overlap
from jaxobj.steps.ranks import with_ranks
from jaxobj.steps.rule import Plan, Round, Step, auto_step, newton_step, plain_step
from jaxobj.steps.survey import Survey
from jaxobj.steps.together import Together, batch_step
from jaxobj.trees.grow import grow_on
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
    to_rank: tuple[int, ...] = static(default=())  # columns that may have too many categories
    is_padded: bool = static(default=False)
    is_plain: bool = static(default=False)  # whether rounds are tried without their searches
    plan: Plan | None = None  # `begin` makes it, unless the step is the textbook's
    ranked: Ranked | None = None  # `begin` makes it, if there are columns `to_rank`

    def identified(self) -> "Problem":
        """For one call of a program."""
        return dataclasses.replace(
            self,
            objective=self.objective.identified(self.rows, self.shape),
            validation=self.validation and self.validation.identified(self.shape),
        )

    def for_any_depth(self) -> "Problem":
        """A tree's size plays no part in `begin`, which need not be compiled again for another."""
        unknown: PyTree = dict(sizes=None, depth=None)
        return dataclasses.replace(self, limits=dataclasses.replace(self.limits, **unknown))

    def settled(self, found: "Settled") -> "Problem":
        rows, plan, ranked, held_out = found
        validation = self.validation
        if validation is not None and held_out is not None:
            validation = validation.with_rows(held_out)
        return dataclasses.replace(self, rows=rows, plan=plan, ranked=ranked, validation=validation)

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


class Earlier(NamedTuple):
    """The model that a warm start continues."""

    intercept: Array
    trees: Tree
    rounds: Array  # any trees after these are padding
    values: Array  # what the trees see of the training rows
    status: Status


def _earlier_trees(
    init: Earlier | None, intercept: Array, rows: Rows, values: Array | None = None,
    ranked: Ranked | None = None,
) -> Array:  # fmt: skip
    if init is None:
        return with_rows_on(rows.shards, jnp.zeros((len(rows), *intercept.shape), intercept.dtype))
    trees, values = init.trees, init.values if values is None else values
    if ranked is not None:
        trees, values = ranked.as_in_training(trees, values)
    return walk(values, len(rows), rows.shards, trees, init.rounds, is_sound=False)


def _scale_status(rows: Rows) -> Status:
    """Gains are squares, which float32 holds only for labels of a moderate size."""
    if getattr(rows.y, "dtype", None) != jnp.float32:
        return fine()
    counts = jnp.isfinite(rows.y) & (rows.weighted(jnp.ones_like(rows.y)) > 0)
    size = jnp.max(jnp.where(counts, abs(rows.y), 0))
    return flag(Fault.LABEL_SIZE, (size > 1e16) | ((size > 0) & (size < 1e-16)))


def _survey(objective: RowLoss, margin: Array, rows: Rows) -> Survey:
    return Survey.at(objective, margin, rows, rows.sample_index())


def _start_status(is_auto: bool, survey: Survey) -> Status:
    results = (survey.raw[0], survey.g, survey.h) if is_auto else survey.raw
    return first_fault(derivative_status(*results), flag(Fault.NO_GRADIENT, survey.has_no_slope()))


def _screened(problem: Problem, given: Rows) -> tuple[Rows, Status]:
    rows, status = problem.objective.screen(given, problem.shape)
    return rows, first_fault(status, _scale_status(rows))


def _plan(problem: Problem, at_intercept: Survey) -> Plan | None:
    if not problem.is_auto:
        return None
    return Plan.of(at_intercept, problem.data.codes, problem.plan, bool(problem.learnt))


def _ranked(problem: Problem, at_intercept: Survey, plan: Plan | None) -> Ranked | None:
    if not problem.to_rank or plan is None:
        return None
    rows, g = at_intercept.rows, at_intercept.g
    if plan.is_held is not None:  # those rows must judge trees that have not seen them
        is_used = (~plan.is_held).astype(g.dtype)
        rows, g = rows.only(is_used), g * is_used[:, None]
    return with_ranks(problem.data, problem.to_rank, rows, g)


class Settled(NamedTuple):
    """The fields of a `Problem` that change once its values are seen."""

    rows: Rows
    plan: Plan | None
    ranked: Ranked | None
    validation_rows: list[Rows] | None = None


def _first_values(
    problem: Problem, rows: Rows, init: Earlier | None
) -> tuple[Array, dict[str, Array], Status]:
    """The intercept, and the parameters that are learnt."""
    objective = problem.objective
    intercept = objective.find_intercept(rows, problem.shape) if init is None else init.intercept
    if not problem.learnt:
        return intercept, {}, fine()
    margin = rows.margin(intercept, _earlier_trees(init, intercept, rows))
    (level, learnt), status = first_learnt(objective, problem.learnt, margin, rows)
    return intercept + (init is None) * level.sum(), learnt, status


@program
def begin(problem: Problem, init: Earlier | None) -> tuple[Settled, Progress]:
    rows, row_status = _screened(problem, problem.rows)
    intercept, learnt, learnt_status = _first_values(problem, rows, init)
    problem = problem.with_learnt(learnt)
    objective, validation = problem.objective, problem.validation
    at_intercept = _survey(objective, rows.at_constant(intercept), rows)
    plan = _plan(problem, at_intercept)
    ranked = _ranked(problem, at_intercept, plan)
    earlier = functools.partial(_earlier_trees, init, intercept, rows)
    position = Position.at(objective, rows, intercept, earlier(ranked=ranked))
    here = at_intercept if init is None else _survey(objective, position.margin(rows), rows)
    statuses = [problem.option_status(), row_status, learnt_status]
    statuses.append(_start_status(problem.is_auto, here))
    screened = None
    held_out, best_score = None, jnp.asarray(jnp.inf, position.trees.dtype)
    if validation is not None:
        screened, status = validation.screened(problem.shape)
        validation = validation.with_rows(screened)
        held_out = _earlier_trees(init, intercept, validation.rows, validation.values)
        statuses.append(status)
        if init is not None:
            best_score = validation.score(validation.rows.margin(intercept, held_out))
    done = jnp.int32(0 if init is None else init.rounds)
    status = first_fault(*statuses, *([] if init is None else [init.status]))
    predicted = None if ranked is None else earlier()
    together = Together.of(objective, rows.at_constant(intercept), rows)
    overlap = Overlap.of(objective, learnt, position.margin(rows), rows)
    progress = Progress(
        position,
        predicted,
        held_out,
        done,
        done,
        best_score,
        ~status.ok,
        status,
        together,
        learnt,
        learnt,
        overlap,
    )
    return Settled(rows, plan, ranked, screened), progress


@program(static_argnames="is_reweighted")
def revise(
    problem: Problem, progress: Progress, given: Rows, is_reweighted: bool
) -> tuple[Settled, Progress]:
    """Like `begin`, for a new objective, or for new weights or offsets in the `given` rows."""
    problem = problem.with_learnt(progress.learnt)
    (rows, status), (intercept, trees, _) = _screened(problem, given), progress.position
    status = first_fault(progress.status, status)
    at_intercept = _survey(problem.objective, rows.at_constant(intercept), rows)
    plan = _plan(problem, at_intercept)
    ranked = _ranked(problem, at_intercept, plan) if is_reweighted else problem.ranked
    together = Together.of(problem.objective, rows.at_constant(intercept), rows)
    if jax.tree.map(jnp.shape, together) == jax.tree.map(jnp.shape, progress.together):
        together = progress.together  # its prices still hold, or soon will
    return Settled(rows, plan, ranked), dataclasses.replace(
        progress,
        together=together,
        position=Position.at(problem.objective, rows, intercept, trees),
        is_stopped=progress.is_stopped | ~status.ok,
        status=status,
    )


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
        grow = problem.ranked.grow if problem.ranked else functools.partial(grow_on, problem.data)
        return grow(g, h, rules, limits, None if weight is None else weight > 0)

    at = Round(
        problem.objective,
        problem.rows,
        drawn,
        progress.position,
        problem.rules,
        rate,
        limits.monotone,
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
    tree, end, kind, *_ = step
    tree = dataclasses.replace(tree, value=(rate * tree.value).reshape(-1, *problem.shape))
    progress, rows = dataclasses.replace(progress, position=end, together=together), problem.rows
    if problem.learnt:
        progress, tree = _learn(problem, progress, tree, step)
        problem, end = problem.with_learnt(progress.learnt), progress.position
    losses = end.losses
    if problem.ranked is not None and progress.predicted_trees is not None:
        added = walk(problem.ranked.values, len(rows), rows.shards, tree, 1)
        progress = dataclasses.replace(progress, predicted_trees=added + progress.predicted_trees)
        losses = problem.objective.row_losses(progress.margin(rows), rows)
    loss, rounds = rows.mean_of_weighted(losses), progress.rounds + ~was_stopped
    is_finite = jnp.isfinite(
        jnp.stack(
            [rows.mean_of_weighted(end.losses), tree.value.sum(), tree.cover[0], tree.gain.max()]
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
    loss, *scores = (jnp.where(was_stopped, jnp.nan, x) for x in (loss, *scores))
    named = OrderedDict(
        zip(problem.validation.names if problem.validation else (), scores, strict=False)
    )
    return progress, (tree, History(loss, scores[0] if scores else None, kind, named))
