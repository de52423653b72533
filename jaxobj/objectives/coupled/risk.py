"""Losses over risk sets: the rows that have lasted at least as long as a given one."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import count_rows, numbers
from jaxobj._core.pytree import is_traced, pytree, static
from jaxobj._core.types import EitherArray, PyTree
from jaxobj.data.rows import Rows
from jaxobj.kernels.base import Kernel
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.objectives.coupled.grouped import Grouped
from jaxobj.objectives.coupled.layout import remembered, require_flat, take
from jaxobj.objectives.rowwise import RowLoss


@pytree
class Times:
    """Each row's position among the times, in rising order. Tied rows share one."""

    position: EitherArray
    count: int = static()


class Baseline(NamedTuple):
    """What the other rows add to one row's loss."""

    event: Array
    log_risk: Array  # log Σ weight · exp(margin), over the row's risk set
    log_hazard: Array  # the log of Breslow's cumulative baseline hazard, at the row's time


@remembered
def _arrange(time: np.ndarray) -> Times:
    distinct, position = np.unique(time, return_inverse=True)
    return Times(position.astype(np.int32), len(distinct))


def _baseline(
    kernel: Kernel, margin: Array, event: Array, weight: Array, times: Times
) -> tuple[Array, Array]:
    risk = weight * jnp.exp(margin.astype(kernel.wide))
    totals = jnp.zeros(times.count, kernel.wide)
    risk, events = (totals.at[times.position].add(x) for x in (risk, weight * event))
    risk = kernel.running_sum(risk, reverse=True)
    risk = jnp.where((risk > 0) | (events > 0), risk, 1)
    hazard = kernel.running_sum(events / risk)
    log_hazard = jnp.where(hazard > 0, jnp.log(jnp.where(hazard > 0, hazard, 1)), -jnp.inf)
    return jnp.log(risk).astype(margin.dtype), log_hazard.astype(margin.dtype)


class RiskSets(Grouped):
    """A row-wise loss of `(margin, Baseline)`, with the baseline found again at each call.

    If the baseline minimises the loss, holding it fixed leaves the gradient exact, and gives a
    curvature that bounds the true one from above.
    """

    columns = ("time", "event")

    def arrange(self, columns: dict[str, PyTree]) -> tuple[dict[str, PyTree], Times]:
        columns = {name: numbers(column, f"y[{name!r}]") for name, column in columns.items()}
        for name, column in columns.items():
            require_flat(column, name)
        time = columns["time"]
        if is_traced(time):
            position = jnp.searchsorted(jnp.sort(time), time)
            return columns, Times(position, count_rows(time, "y['time']"))
        return columns, _arrange(np.asarray(time))

    def _with_baseline(self, margin: Array, rows: Any) -> tuple[Array, Rows]:
        weight = jnp.ones_like(margin) if rows.weight is None else rows.weight
        # Adding a constant changes nothing, so put the highest margin at 0, where none overflows.
        highest = lax.stop_gradient(jnp.where(weight > 0, margin, -jnp.inf).max())
        margin = jnp.where((weight > 0) | (margin < highest), margin - highest, 0)
        event = rows.y["event"].astype(margin.dtype)
        logs = on_kernel(_baseline, margin, event, weight, rows.layout)
        log_risk, log_hazard = (take(x, rows.layout.position) for x in logs)
        return margin, Rows(Baseline(event, log_risk, log_hazard), rows.weight)

    def row_losses(self, margin: Array, rows: Rows) -> Array:
        return RowLoss.row_losses(self, *self._with_baseline(margin, rows))

    def evaluate(self, margin: Array, rows: Rows) -> tuple[Array, Array, Array]:
        return RowLoss.evaluate(self, *self._with_baseline(margin, rows))
