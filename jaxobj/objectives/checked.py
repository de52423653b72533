"""The compiled programs behind an objective's methods. Each also reports what was wrong."""

from collections.abc import Callable

import jax
from jax import Array

from jaxobj._core.programs import MOST_LARGE, program
from jaxobj._core.status import (
    Fault,
    Status,
    first_fault,
    flag_non_finite,
)
from jaxobj.data.rows import Rows
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.steps.learners import for_learners, look_for_learners

type Stage[T] = Callable[[RowLoss, Array, Rows], tuple[T, Status]]


def derivative_status(*results: Array) -> Status:
    return flag_non_finite(Fault.DERIVATIVES, *results)


@program(static_argnums=0, most=2 * MOST_LARGE)
def run[T](stage: Stage[T], objective: RowLoss, margin: Array, rows: Rows) -> tuple[T, Status]:
    rows, row_status = objective.screen(rows, margin.shape[1:])
    margin_status = flag_non_finite(Fault.MARGIN, rows.weighted(margin))
    result, own_status = stage(objective, rows.shifted(margin), rows)
    return result, first_fault(row_status, margin_status, own_status)


def derivatives(
    objective: RowLoss, margin: Array, rows: Rows
) -> tuple[tuple[Array, Array], Status]:
    _, g, h = objective.evaluate(margin, rows)
    return (g, h), derivative_status(g, h)


def safe_derivatives(
    objective: RowLoss, margin: Array, rows: Rows
) -> tuple[tuple[Array, Array], Status]:
    objective, margin, rows = jax.lax.stop_gradient((objective, margin, rows))
    g, h, _ = for_learners(objective, look_for_learners(objective, margin, rows), margin, rows)
    return (g, h), derivative_status(g, h)


def row_losses(objective: RowLoss, margin: Array, rows: Rows) -> tuple[Array, Status]:
    losses = objective.row_losses(margin, rows)
    return losses, derivative_status(losses)


def loss(objective: RowLoss, margin: Array, rows: Rows) -> tuple[Array, Status]:
    losses, status = row_losses(objective, margin, rows)
    return rows.mean_of_weighted(losses), status


@program(static_argnums=2)
def screened(objective: RowLoss, rows: Rows, shape: tuple[int, ...]) -> tuple[Rows, Status]:
    return objective.screen(rows, shape)


@program(static_argnums=2)
def intercept(objective: RowLoss, rows: Rows, shape: tuple[int, ...]) -> tuple[Array, Status]:
    rows, status = objective.screen(rows, shape)
    value = objective.find_intercept(rows, shape)
    return value, first_fault(status, loss(objective, rows.at_constant(value), rows)[1])
