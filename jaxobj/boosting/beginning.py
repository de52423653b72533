"""Where boosting starts. Judging the loss compiles slowest, so it sees no feature or option."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.arrays import along_rows
from jaxobj._core.programs import program
from jaxobj._core.status import Fault, Status, fine, first_fault, flag
from jaxobj._core.types import PyTree
from jaxobj.boosting.rounds import Problem, Progress, Settled
from jaxobj.data.rows import Rows
from jaxobj.kernels.sharding import with_rows_on
from jaxobj.kernels.sparse import SparseRows, Values
from jaxobj.objectives.checked import derivative_status
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.steps.learning import first_learnt
from jaxobj.steps.leaves import Position
from jaxobj.steps.look import Look
from jaxobj.steps.overlap import Overlap
from jaxobj.steps.ranks import with_ranks
from jaxobj.steps.rule import Plan
from jaxobj.steps.smoothing import Smoothing
from jaxobj.steps.survey import Survey
from jaxobj.steps.together import Together
from jaxobj.trees.predict import walk
from jaxobj.trees.ranked import Ranked
from jaxobj.trees.tree import Tree


class Earlier(NamedTuple):
    """The model that a warm start continues."""

    intercept: Array
    trees: Tree
    rounds: Array  # any trees after these are padding
    values: Values  # what the trees see of the training rows
    status: Status


def _earlier_trees(
    init: Earlier | None, intercept: Array, rows: Rows, values: Values | None = None,
    ranked: Ranked | None = None,
) -> Array:  # fmt: skip
    if init is None:
        return with_rows_on(rows.shards, jnp.zeros((len(rows), *intercept.shape), intercept.dtype))
    trees, values = init.trees, init.values if values is None else values
    if ranked is not None:
        assert not isinstance(values, SparseRows)
        trees, values = ranked.as_in_training(trees, values)
    return walk(values, len(rows), rows.shards, trees, init.rounds, is_sound=False)


def _scale_status(rows: Rows) -> Status:
    """Gains are squares, which float32 holds only for labels of a moderate size."""
    if getattr(rows.y, "dtype", None) != jnp.float32:
        return fine()
    counts = jnp.isfinite(rows.y) & (rows.weighted(jnp.ones_like(rows.y)) > 0)
    size = jnp.max(jnp.where(counts, abs(rows.y), 0))
    return flag(Fault.LABEL_SIZE, (size > 1e16) | ((size > 0) & (size < 1e-16)))


class _Findings(NamedTuple):
    """What a loss is like at the intercept."""

    rows: Rows  # screened
    look: Look | None  # None for the textbook's step
    places: Array
    g: Array
    together: Together | None


class _Judgement(NamedTuple):
    found: _Findings
    position: Position
    learnt: dict[str, Array]
    overlap: Overlap | None
    status: Status


def _survey(objective: RowLoss, margin: Array, rows: Rows) -> Survey:
    return Survey.at(objective, margin, rows, rows.sample_index())


def _start_status(is_auto: bool, survey: Survey) -> Status:
    results = (survey.raw[0], survey.g, survey.h) if is_auto else survey.raw
    return first_fault(derivative_status(*results), flag(Fault.NO_GRADIENT, survey.has_no_slope()))


def _screened(objective: RowLoss, given: Rows, shape: tuple[int, ...]) -> tuple[Rows, Status]:
    rows, status = objective.screen(given, shape)
    return rows, first_fault(status, _scale_status(rows))


def _findings(
    objective: RowLoss, rows: Rows, intercept: Array, is_auto: bool
) -> tuple[_Findings, Survey]:
    margin = rows.at_constant(intercept)
    survey, together = _survey(objective, margin, rows), Together.of(objective, margin, rows)
    look = survey.look() if is_auto else None
    return _Findings(rows, look, survey.places, survey.g, together), survey


@program(static_argnames=("shape", "is_auto"))
def _judge(
    objective: RowLoss, given: Rows, learnt: dict[str, Array], earlier: tuple[Array, Array] | None,
    shape: tuple[int, ...], is_auto: bool,
) -> _Judgement:  # fmt: skip
    """`earlier` is a warm start's intercept, and its trees' sum for each row."""
    rows, status = _screened(objective, given, shape)
    intercept = objective.find_intercept(rows, shape) if earlier is None else earlier[0]
    trees = _earlier_trees(None, intercept, rows) if earlier is None else earlier[1]
    if learnt:
        (level, learnt), own = first_learnt(objective, learnt, rows.margin(intercept, trees), rows)
        intercept, status = intercept + (earlier is None) * level.sum(), first_fault(status, own)
        objective = objective.with_learnt(learnt)
    found, survey = _findings(objective, rows, intercept, is_auto)
    position = Position.at(objective, rows, intercept, trees)
    survey = survey if earlier is None else _survey(objective, position.margin(rows), rows)
    overlap = Overlap.of(objective, learnt, position.margin(rows), rows)
    status = first_fault(status, _start_status(is_auto, survey))
    return _Judgement(found, position, learnt, overlap, status)


def _plan(problem: Problem, found: _Findings) -> Plan | None:
    if found.look is None:
        return None
    if found.g[0].size == 1 and not problem.learnt:
        return Plan(found.look, found.places, None)
    seen = found.look, found.places, found.rows, problem.data
    return Plan.holding_back(*seen, problem.plan, bool(problem.learnt))


def _ranked(problem: Problem, found: _Findings, plan: Plan | None) -> Ranked | None:
    if not problem.to_rank or plan is None:
        return None
    rows, g = found.rows, found.g
    if plan.is_held is not None:  # those rows must judge trees that have not seen them
        is_used = (~plan.is_held).astype(g.dtype)
        rows, g = rows.only(is_used), g * along_rows(is_used, g)
    return with_ranks(problem.data, problem.to_rank, rows, g, problem.is_smooth)


def _smoothing(problem: Problem, found: _Findings) -> Smoothing | None:
    if problem.easing is None:
        return None
    # Any other curvature's unit stands for as many rows as a leaf needs, which must not be eased.
    look = found.look
    is_bounded = look is not None and look.trusts_newton & ~jnp.isnan(look.peak).any()
    easing = jnp.where(is_bounded, problem.easing, jnp.inf)
    smoothing = Smoothing.of(problem.data, found.rows, easing)
    if look is None or problem.learnt or not problem.objective.is_rowwise:
        return smoothing
    return smoothing._replace(lift=jnp.zeros_like(found.g[0]).ravel())  # until a trial sets it


_earlier_sums = program(_earlier_trees)


def begin(problem: Problem, init: Earlier | None) -> tuple[Settled, Progress]:
    earlier = init and (init.intercept, _earlier_sums(init, init.intercept, problem.rows))
    given = problem.objective, problem.rows, problem.learnt, earlier
    judgement = _judge(*given, shape=problem.shape, is_auto=problem.is_auto)
    unknown: PyTree = dict(sizes=None, depth=None)  # so that another depth compiles nothing here
    limits = dataclasses.replace(problem.limits, **unknown)
    return _settle(dataclasses.replace(problem, limits=limits), judgement, init)


@program
def _settle(
    problem: Problem, judgement: _Judgement, init: Earlier | None
) -> tuple[Settled, Progress]:
    found, position, learnt, overlap, status = judgement
    problem, rows, intercept = problem.with_learnt(learnt), found.rows, position.intercept
    plan, validation = _plan(problem, found), problem.validation
    predicted = None if (ranked := _ranked(problem, found, plan)) is None else position.trees
    if ranked is not None and init is not None:
        out_of_fold = _earlier_trees(init, intercept, rows, ranked=ranked)
        position = Position.at(problem.objective, rows, intercept, out_of_fold)
    statuses, screened = [problem.option_status(), status], None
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
    progress = Progress(
        position, predicted, held_out, done, done, best_score, ~status.ok, status, found.together,
        learnt, learnt, overlap,
    )  # fmt: skip
    return Settled(rows, plan, ranked, _smoothing(problem, found), screened), progress


@program(static_argnames="is_reweighted")
def revise(
    problem: Problem, progress: Progress, given: Rows, is_reweighted: bool
) -> tuple[Settled, Progress]:
    """Like `begin`, for a new objective, or for new weights or offsets in the `given` rows."""
    problem, (intercept, trees, _) = problem.with_learnt(progress.learnt), progress.position
    rows, status = _screened(problem.objective, given, problem.shape)
    status = first_fault(progress.status, status)
    found, _ = _findings(problem.objective, rows, intercept, problem.is_auto)
    plan, together = _plan(problem, found), found.together
    ranked = _ranked(problem, found, plan) if is_reweighted else problem.ranked
    if jax.tree.map(jnp.shape, together) == jax.tree.map(jnp.shape, progress.together):
        together = progress.together  # its prices still hold, or soon will
    return Settled(rows, plan, ranked, _smoothing(problem, found)), dataclasses.replace(
        progress,
        together=together,
        position=Position.at(problem.objective, rows, intercept, trees),
        is_stopped=progress.is_stopped | ~status.ok,
        status=status,
    )
