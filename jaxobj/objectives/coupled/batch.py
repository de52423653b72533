"""Objectives that see all the rows at once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxobj._core.status import Fault, Status, first_fault, flag
from jaxobj._core.types import PyTree
from jaxobj.data.rows import Rows
from jaxobj.objectives.coupled.base import Coupled
from jaxobj.objectives.coupled.separation import separated
from jaxobj.objectives.coupled.weighing import has_a_double, weighed
from jaxobj.objectives.objective import Objective, wrapped
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.steps.anchor import is_shapeless
from jaxobj.steps.apart import Apart
from jaxobj.steps.start import best_shared_constant


class Batch(Coupled):
    """A loss for all the rows. Make one with `jaxobj.batchwise`.

    Each row's loss is the batch's, so that their mean is too.
    """

    _UNIT, _MEND = "all the rows", "Take its mean."

    def __call__(self, margin: Any, y: PyTree, weights: Array | None = None) -> Array:
        """The batch's loss."""
        loss, takes_weights = self._weighed(jnp.asarray(margin), y, weights)
        if not takes_weights:
            raise ValueError(Fault.UNWEIGHABLE.value)
        return loss

    @property
    def _names_weights(self) -> bool:
        """With a number or an array for its value, `weights` is a parameter like any other."""
        return "weights" in self.named_arguments().keys() - self.traced_params.keys()

    def _value(self, margin: Array, rows: Rows) -> Array:
        return self._weighed(margin, rows.y, _relative(rows))[0]

    def _weighed(self, margin: Array, y: PyTree, weights: Array | None) -> tuple[Array, bool]:
        call = functools.partial(self.scalar, y=y)
        if self._names_weights:
            ones = jnp.ones(len(margin), margin.dtype)
            return call(margin, weights=ones if weights is None else weights), True
        return (call(margin), True) if weights is None else weighed(call, margin, weights)

    def _total(self, margin: Array, rows: Rows) -> Array:
        return rows.total_weight() * self._value(margin, rows)

    def require_form(self, rows: Rows, shape: tuple[int, ...]) -> None:
        try:
            self._value(jnp.zeros((len(rows), *shape)), rows)
        except jax.errors.NonConcreteBooleanIndexError as error:
            raise TypeError(
                f"The loss `{self.name}` indexes with a mask, so its shapes would depend on the "
                "data. Use `x.mean(where=mask)`, `x.sum(where=mask)` or `jnp.where`."
            ) from error

    def screen(self, rows: Rows, shape: tuple[int, ...]) -> tuple[Rows, Status]:
        rows, status = super().screen(rows, shape)
        if rows.weight is None or self._names_weights:
            return rows, status
        margin = jnp.zeros((len(rows), *shape))
        _, takes_weights = self._weighed(margin, rows.y, _relative(rows))
        takes_weights = takes_weights and not has_a_double(self.scalar, margin, rows.y)
        is_lost = (not takes_weights) & (rows.weight != rows.weight[0]).any()
        return rows, first_fault(status, flag(Fault.UNWEIGHABLE, is_lost))

    def row_losses(self, margin: Array, rows: Rows) -> Array:
        return rows.weighted(jnp.full(len(rows), self._value(margin, rows)))

    def slopes(self, margin: Array, rows: Rows, home: Array | None = None) -> Array:
        return jax.grad(self._total)(margin, rows)

    def separated(self, margin: Array, rows: Rows) -> tuple[RowLoss, Rows]:
        own, rows = separated(functools.partial(self._total, rows=rows), margin, rows)
        return dataclasses.replace(own, hessian=self.hessian), rows

    def evaluate(self, margin: Array, rows: Rows) -> tuple[Array, Array, Array]:
        own, own_rows = self.separated(margin, rows)
        return self.row_losses(margin, rows), *own.evaluate(margin, own_rows)[1:]

    def apart(self, margin: Array, rows: Rows, g: Array, h: Array) -> Apart:
        own, rows = self.separated(margin, rows)
        return own.apart(margin, rows, g, h)

    def is_shapeless(self, margin: Array, rows: Rows) -> Array:
        return is_shapeless(*lax.stop_gradient((self, margin, rows)))

    def find_intercept(self, rows: Rows, shape: tuple[int, ...]) -> Array:
        return best_shared_constant(self, rows, self.start_value(shape))


def _relative(rows: Rows) -> Array | None:
    return None if rows.weight is None else rows.weight * (len(rows) / rows.total_weight())


@overload
def batchwise(loss: Callable[..., ArrayLike], /, **options: Any) -> Objective: ...
@overload
def batchwise(
    loss: None = None, /, **options: Any
) -> Callable[[Callable[..., ArrayLike]], Objective]: ...
def batchwise(
    loss: Callable[..., ArrayLike] | None = None, /, **options: Any
) -> Objective | Callable[[Callable[..., ArrayLike]], Objective]:
    """Turn `loss(margin, y, params…)`, one scalar for all the rows, into an `Objective`.

    `sample_weight`, divided by its mean, goes into each of the loss's sums over rows. A loss that
    names `weights` gets it there instead. `options` are those of `jaxobj.objective`.
    """
    return (
        functools.partial(batchwise, **options) if loss is None else wrapped(Batch, loss, **options)
    )
