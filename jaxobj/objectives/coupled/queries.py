"""Objectives that add up a loss for each query."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.status import Fault, Status, first_fault, flag_rows
from jaxobj._core.types import PyTree
from jaxobj.data.labels import read_labels
from jaxobj.data.rows import Rows
from jaxobj.objectives.coupled.grouped import Grouped
from jaxobj.objectives.coupled.groups import Block, Groups, read_groups
from jaxobj.objectives.coupled.layout import require_flat, take


class Queries(NamedTuple):
    """A block of padded queries, whose rows lie along `axis`. In each, at least one row counts."""

    margin: Array
    label: PyTree
    where: Array  # which rows count
    weights: Array  # their mean is 1 over the rows that count, and the others have 0
    gain: Any
    axis: int

    @property
    def width(self) -> int:
        return self.margin.shape[self.axis]

    @property
    def places(self) -> Array:
        return lax.broadcasted_iota(np.int32, self.margin.shape, self.axis)

    def sum(self, values: Array) -> Array:
        return values.sum(self.axis, self.margin.dtype, keepdims=True)

    def max(self, values: Array) -> Array:
        return jnp.where(self.where, values, -jnp.inf).max(self.axis, keepdims=True)

    def pick(self, values: Array, places: Array) -> Array:
        return jnp.take_along_axis(values, places, self.axis, mode="promise_in_bounds")

    def at(self, values: Array, place: Array) -> Array:
        return lax.dynamic_index_in_dim(values, place, self.axis, allow_negative_indices=False)


def _gather(margin: Array, rows: Any, block: Block) -> tuple[Queries, Array]:
    """A block's queries, and the weight of each: the mean over its rows that count."""
    columns = margin, rows.y["label"], rows.weight, rows.gain
    margin, label, weight, gain = take(columns, block.index)
    where = lax.broadcasted_iota(np.int32, margin.shape, block.axis) < block.size
    queries = Queries(margin, label, where, where.astype(margin.dtype), gain, block.axis)
    if weight is None:
        return queries, jnp.ones(block.size.shape, margin.dtype)
    weight = jnp.where(where, weight, 0)
    count = queries.sum(weight > 0)
    mean = queries.sum(weight) / jnp.maximum(count, 1)
    # A query with no weight is scored on a stand-in, so that a loss never divides 0 by 0.
    weights = jnp.where(count > 0, weight / jnp.where(count > 0, mean, 1), queries.weights)
    margin = jnp.where(weight > 0, margin, 0)
    return queries._replace(margin=margin, where=weights > 0, weights=weights), mean


def over_queries[T](function: Callable[[Queries], T], margin: Array, rows: Any) -> T:
    """`function`'s value for each row, times its query's weight, in the rows' own order."""

    def run(block: Block) -> T:
        queries, weight = _gather(margin, rows, block)
        counts = queries.where & (weight > 0)
        return jax.tree.map(lambda x: (weight * jnp.where(counts, x, 0)).ravel(), function(queries))

    parts = map(run, rows.layout.blocks)
    return take(jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts), rows.layout.cell)


def slope_and_curvature(
    loss: Callable[..., Array], x: Array, y: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The first two derivatives of a scalar `loss(x, y)`, in each cell of a block."""
    return jax.vmap(jax.vmap(jax.value_and_grad(jax.grad(loss))))(x, y)


class Ranking(Grouped):
    """A subclass gives `query_losses` and `query_derivatives`, each with a value for each row."""

    columns = ("label", "group")
    has_flat_labels = True

    def query_losses(self, queries: Queries) -> Array:
        raise NotImplementedError

    def query_derivatives(self, queries: Queries) -> tuple[Array, Array]:
        raise NotImplementedError

    def arrange(self, columns: dict[str, PyTree]) -> tuple[dict[str, PyTree], Groups]:
        code, groups = read_groups(columns["group"])
        label = read_labels(columns["label"], "y['label']")
        if self.has_flat_labels:
            require_flat(label, "label")
        return {"label": label, "group": code}, groups

    def screen(self, rows: Rows, shape: tuple[int, ...]) -> tuple[Rows, Status]:
        has_no_group = rows.weighted(rows.y["group"] < 0) > 0
        rows, status = super().screen(rows, shape)
        return rows, first_fault(status, flag_rows(Fault.LABEL, has_no_group))

    def row_losses(self, margin: Array, rows: Rows) -> Array:
        return over_queries(self.query_losses, margin, rows)

    def evaluate(self, margin: Array, rows: Rows) -> tuple[Array, Array, Array]:
        g, h = over_queries(self.query_derivatives, margin, rows)
        return self.row_losses(margin, rows), g, h
