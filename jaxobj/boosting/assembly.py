"""Putting the rounds of a fit, and of the model it continued, together."""

import dataclasses
from collections import OrderedDict
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import along_rows
from jaxobj._core.placement import on_device
from jaxobj._core.pytree import is_traced, pytree, static
from jaxobj._core.status import first_fault, raise_if_known
from jaxobj.boosting.ensemble import Ensemble, History, Input
from jaxobj.boosting.loop import Records
from jaxobj.boosting.model import Model
from jaxobj.boosting.rounds import Problem, Progress
from jaxobj.boosting.validation import direction_status
from jaxobj.data.schema import Schema
from jaxobj.objectives.objective import Objective
from jaxobj.trees.stacks import joined
from jaxobj.trees.tree import Tree, with_true_depth


@pytree
class Run:
    """A fit, but for the trees that it has grown."""

    problem: Problem
    progress: Progress
    earlier: Ensemble | None  # the model that it continues
    schema: Schema = static()
    first: int = static()  # how many rounds that has
    rounds: int = static()  # the most that may be added


def _join_history(xp: ModuleType, earlier: History, kept: int, later: History) -> History:
    """The first `kept` rounds of `earlier`, then `later`. Rounds without a score get NaN."""

    def join(before: Array | None, after: Array) -> Array:
        return xp.concatenate(
            [(earlier.train * np.nan if before is None else before)[:kept], after]
        )

    return History(
        join(earlier.train, later.train),
        None if later.validation is None else join(earlier.validation, later.validation),
        join(earlier.step, later.step),
        OrderedDict((k, join(earlier.metrics.get(k), own)) for k, own in later.metrics.items()),
    )


def _up_to_best(xp: ModuleType, trees: Tree, best_round: Array) -> Tree:
    """Drop the trees after the best round or, since a trace's shapes are fixed, zero them."""
    if xp is np:
        return jax.tree.map(lambda x: x[: int(jax.device_get(best_round))], trees)
    is_kept = jnp.arange(len(trees.left)) < best_round
    value, gain = (jnp.where(along_rows(is_kept, x), x, 0) for x in (trees.value, trees.gain))
    return dataclasses.replace(trees, value=value, gain=gain)


def _input(run: Run) -> Input:
    data = run.problem.data
    if not data.is_sparse or run.schema.names:  # other libraries make a table dense
        return run.earlier.trained_on if run.earlier else "dense"
    had_gaps = run.earlier is not None and run.earlier.trained_on == "sparse with gaps"
    return "sparse with gaps" if data.has_missing or had_gaps else "sparse"


def finish(run: Run, records: Records) -> Model:
    """The model, given the records of the run's own rounds. Known ones are joined on the host."""
    progress, intercept = run.progress, run.progress.position.intercept
    learnt = progress.learnt if run.problem.patience is None else progress.best_learnt
    problem = run.problem.with_learnt(learnt)
    trees, history = records
    status, validation = progress.status, problem.validation
    if (
        problem.patience is not None
        and validation
        and validation.metric.function
        and len(history.train)
    ):
        scores = on_device(history.validation), progress.best_score
        own = direction_status(
            validation.identified(problem.shape), intercept, progress.validation_trees, *scores
        )
        status = first_fault(status, own)
    raise_if_known(status)
    xp: ModuleType = jnp if is_traced(run, records) else np
    if run.earlier is not None:
        earlier = run.earlier if xp is jnp else jax.device_get(run.earlier)
        learnt = run.earlier.learnt | learnt
        trees = joined(xp, earlier.trees, trees)
        history = _join_history(xp, earlier.history, earlier.rounds, history)
    if problem.patience is not None:
        trees = _up_to_best(xp, trees, progress.best_round)
    trees = with_true_depth(trees) if problem.limits.sizes.is_best_first else trees
    trees = dataclasses.replace(trees, schema=run.schema)
    if xp is jnp:
        intercept, history, learnt = status.poison((intercept, history, learnt))
        trees = dataclasses.replace(trees, value=status.poison(trees.value))
    trees, history = jax.tree.map(on_device, (trees, history))
    objective, has_link = (
        Objective(problem.objective.with_learnt(learnt)),
        bool(problem.objective.link),
    )
    return Model(
        objective,
        intercept,
        trees,
        history,
        progress.best_round,
        status,
        has_link,
        learnt,
        _input(run),
    )
