"""Restating an eager fit, so that other rows, depths and losses share its programs."""

import dataclasses

import jax

from jaxobj._core.arrays import constant
from jaxobj._core.placement import is_on_host
from jaxobj._core.process import uninterrupted
from jaxobj.boosting.loop import Records
from jaxobj.boosting.rounds import Problem
from jaxobj.boosting.validation import Scorer
from jaxobj.data.extending import room_for_rows, with_spare_codes, with_spare_values
from jaxobj.kernels.dispatch import runs_natively
from jaxobj.kernels.sparse import Values
from jaxobj.objectives.metric import Metric
from jaxobj.trees.limits import Sizes

_SHARED_DEPTH = 6  # that there is room for


def with_spare_rows(problem: Problem, values: Values | None) -> tuple[Problem, Values | None]:
    """They have weight 0, and change nothing. `values` are a warm start's."""
    if problem.validation is not None:
        problem = dataclasses.replace(problem, validation=problem.validation.padded())
    is_fixed = problem.data.shards or not problem.objective.is_rowwise
    if is_fixed or not (size := room_for_rows(problem.data)):
        return problem, values
    data, rows = with_spare_codes(problem.data, size), problem.rows.padded(size)
    return dataclasses.replace(problem, data=data, rows=rows, is_padded=True), with_spare_values(
        values, size
    )


def shared(problem: Problem) -> Problem:
    """For one call of a program. On a small table, the depth and the loss become its arguments."""
    problem = problem.identified()
    if not (problem.is_padded and is_on_host(problem.data.thresholds) and runs_natively()):
        return problem
    limits, validation = problem.limits, problem.validation
    if limits.sizes.depth <= _SHARED_DEPTH and not limits.sizes.is_best_first:
        depth = constant(limits.sizes.depth, "int32")
        limits = dataclasses.replace(
            limits, sizes=Sizes(_SHARED_DEPTH, 2**_SHARED_DEPTH, False), depth=depth
        )
    if problem.shape or problem.learnt:
        return dataclasses.replace(problem, limits=limits)
    with uninterrupted():
        from jaxobj.objectives.plugged import plugged

    def plug(scorer: Scorer) -> Metric:
        objective = plugged(scorer.metric.objective, scorer.rows, is_derived=False)
        return dataclasses.replace(scorer.metric, objective=objective, name="")

    objective = plugged(problem.objective, problem.rows)
    validation = validation and validation.with_metrics(plug)
    return dataclasses.replace(problem, objective=objective, limits=limits, validation=validation)


def without_spare_nodes(records: Records, sizes: Sizes) -> Records:
    stacked = [slice(None)] * (records[0].left.ndim - 1)
    trees = jax.tree.map(lambda x: x[(*stacked, slice(sizes.nodes))], records[0])
    return dataclasses.replace(trees, depth=sizes.depth), records[1]
