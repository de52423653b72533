"""A scalar loss for one row, as the step rule uses it."""

import dataclasses
import functools
import operator
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import along_rows, float_type
from jaxobj._core.identity import identified
from jaxobj._core.pytree import pytree
from jaxobj._core.status import (
    Fault,
    Status,
    finite_rows,
    first_fault,
    flag,
    flag_rows,
    weight_status,
)
from jaxobj._core.types import PyTree
from jaxobj.data.keys import with_keys
from jaxobj.data.rows import Rows
from jaxobj.objectives import parameters
from jaxobj.objectives.definition import Definition
from jaxobj.objectives.diagonal import hessian_diagonal
from jaxobj.objectives.one_row import SCOPE, require_one_row
from jaxobj.steps.apart import Apart
from jaxobj.steps.start import best_constant

_HESSIAN_CELLS = 2**24  # of full Hessians held at a time while their diagonals are taken


@pytree
class RowLoss(Definition):
    """It implements `steps.loss.Loss`. `Objective` wraps it for users."""

    is_rowwise: ClassVar[bool] = True
    _UNIT: ClassVar[str] = "one row"
    _MEND: ClassVar[str] = (
        "For several outputs, set `outputs=` and sum over them; for one, flatten `y`."
    )

    __repr__ = Definition.__repr__

    def __call__(self, margin: ArrayLike, y: PyTree) -> Array:
        """One row's loss."""
        with jax.named_scope(SCOPE):
            return self.scalar(margin, y)

    def scalar(self, margin: ArrayLike, y: PyTree, **more: Array) -> Array:
        loss = self.function(margin, with_keys(y), **(self.params | more))
        if loss is None or isinstance(loss, tuple | list | dict) or jnp.shape(loss) != ():
            shapes = jax.tree.map(jnp.shape, (loss, margin, y))
            raise ValueError(
                f"The loss `{self.name}` must return a scalar for {self._UNIT}, but gave shape "
                f"{shapes[0]} for a margin of shape {shapes[1]} and a `y` of shape {shapes[2]}. "
                + self._MEND
            )
        return jnp.asarray(loss, jnp.result_type(margin, float))

    def require_form(self, rows: Rows, shape: tuple[int, ...]) -> None:
        require_one_row(self.scalar, self.name, rows.y, shape)

    def with_learnt(self, params: dict[str, Array]) -> Self:
        return dataclasses.replace(self, traced_params=self.traced_params | params)

    def identified(self, rows: Rows, shape: tuple[int, ...], *, is_derived: bool = True) -> Self:
        """For one call of a program on such rows, which may need only the loss itself."""
        probe = _use_derivatives if is_derived else _use_losses
        return identified(self, probe, rows, shape=shape)

    def start_value(self, shape: tuple[int, ...]) -> Array:
        if np.shape(self.start) not in ((), shape):
            raise ValueError(f"`start` must be one number or have shape {shape}: {self.start}.")
        return jnp.broadcast_to(jnp.asarray(self.start, float_type()), shape)

    def accepts(self, y: PyTree, shape: tuple[int, ...]) -> Array:
        """Whether one row's labels are valid."""
        if self.labels is None:
            return functools.reduce(
                operator.and_, (jnp.isfinite(x).all() for x in jax.tree.leaves(y))
            )
        available = {**self.params, "outputs": shape[0] if shape else None}
        return jnp.all(parameters.call_with(self.labels, with_keys(y), available=available))

    def screen(self, rows: Rows, shape: tuple[int, ...]) -> tuple[Rows, Status]:
        """Check the rows' values. Bad rows of weight 0 are replaced, so that no NaN leaks out."""
        is_valid = jax.vmap(lambda y: self.accepts(y, shape))(rows.y)
        counts = jnp.ones(len(rows), bool) if rows.weight is None else rows.weight > 0
        bad = flag_rows(Fault.LABEL_RANGE, counts & ~is_valid)
        is_gap = ~finite_rows(jax.tree.map(lambda x: x[bad.where[None]], rows.y))[0]
        statuses = [weight_status(rows.weight), flag(Fault.LABEL, ~bad.ok & is_gap, bad.where), bad]
        if rows.offset is not None:
            has_offset = finite_rows(rows.offset)
            statuses.append(flag_rows(Fault.OFFSET, counts & ~has_offset))
            is_valid &= has_offset
        if rows.weight is not None:
            good = jnp.argmax(counts)[None]
            y, offset = jax.tree.map(
                lambda x: jnp.where(along_rows(is_valid, x), x, x[good]), (rows.y, rows.offset)
            )
            rows = dataclasses.replace(rows, y=y, offset=offset)
        return rows, first_fault(*statuses)

    def row_losses(self, margin: Array, rows: Rows) -> Array:
        return rows.weighted(jax.vmap(self)(margin, rows.y))

    def slopes(self, margin: Array, rows: Rows, home: Array | None = None) -> Array:
        return rows.weighted(Apart(self, margin, rows.y, home).slopes())

    def by_leaf(self, sums: Array) -> Array:
        return sums

    def leaf_losses(self, sums: Array) -> Array:
        return self.by_leaf(sums)

    def apart(self, margin: Array, rows: Rows, g: Array, h: Array) -> Apart:
        return Apart(self, margin, rows.y)

    def separated(self, margin: Array, rows: Rows) -> tuple["RowLoss", Rows]:
        return self, rows

    def is_shapeless(self, margin: Array, rows: Rows) -> Array | None:
        return None

    def find_intercept(self, rows: Rows, shape: tuple[int, ...]) -> Array:
        return best_constant(self, rows, self.start_value(shape), rows.sample())

    def evaluate(self, margin: Array, rows: Rows) -> tuple[Array, Array, Array]:
        """Each row's loss, gradient and Hessian."""

        def diagonal_entries(margin: Array, y: PyTree) -> Array:
            return hessian_diagonal(lambda own: self(own, y), margin, together)

        together = max(1, _HESSIAN_CELLS // margin.size)
        is_whole = margin.ndim == 1 or self.hessian == "full"
        losses, g = jax.vmap(jax.value_and_grad(self))(margin, rows.y)
        h = jax.vmap(jax.hessian(self) if is_whole else diagonal_entries)(margin, rows.y)
        return rows.weighted(losses), rows.weighted(g), rows.weighted(h)


def _use_losses(objective: RowLoss, rows: Rows, shape: tuple[int, ...]) -> PyTree:
    objective.require_form(rows, shape)
    rows, status = objective.screen(rows, shape)
    return status, objective.row_losses(jnp.zeros((len(rows), *shape)), rows)


def _use_derivatives(objective: RowLoss, rows: Rows, shape: tuple[int, ...]) -> PyTree:
    objective.require_form(rows, shape)
    rows, status = objective.screen(rows, shape)
    return status, objective.evaluate(jnp.zeros((len(rows), *shape)), rows)
