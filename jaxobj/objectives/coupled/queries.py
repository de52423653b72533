"""Objectives that add up a loss for each query."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj.objectives.coupled.base import Coupled
from jaxobj.objectives.coupled.groups import Block, read_groups
from jaxobj.objectives.rows import Rows
from jaxobj.status import Fault, Status, first_fault, flag_rows

_FLAT_SHARE = 0.1  # of all the slope: what rows without curvature may hold in a sound loss
_LEAST_CURVATURE = 0.01  # of the mean row; below it, default regularisation would stop training


class Query(NamedTuple):
    """One query, padded. At least one row counts."""

    margin: Array
    label: Any
    where: Array  # which rows count
    weights: Array  # their mean is 1 over the rows that count, and the others have 0


def take(values: Array, index: Array) -> Array:
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _queries(margin: Array, rows: Rows, block: Block) -> tuple[Query, Array]:
    """A block's queries, and the weight of each: the mean over its rows that count."""
    margin, label = jax.tree.map(lambda x: take(x, block.index), (margin, rows.y["label"]))
    place = jnp.arange(margin.shape[1])[None]
    where = place < block.size[:, None]
    if rows.weight is None:
        return Query(margin, label, where, where.astype(margin.dtype)), jnp.ones_like(margin[:, :1])
    weight = jnp.where(where, take(rows.weight, block.index), 0)
    count = (weight > 0).sum(1, keepdims=True, dtype=weight.dtype)
    mean = weight.sum(1, keepdims=True) / jnp.maximum(count, 1)
    # A query with no weight is scored on a stand-in, so that a loss never divides 0 by 0.
    weights = jnp.where(count > 0, weight / jnp.where(count > 0, mean, 1), where)
    return Query(jnp.where(weight > 0, margin, 0), label, weights > 0, weights), mean


def over_queries(function: Callable[[Query], Any], margin: Array, rows: Any) -> Any:
    """`function`'s values for each row of a query, times its weight, in the rows' own order."""

    def run(block: Block) -> Any:
        queries, weight = _queries(margin, rows, block)
        counts = queries.where & (weight > 0)
        results = jax.vmap(function)(queries)
        return jax.tree.map(lambda x: (weight * jnp.where(counts, x, 0)).ravel(), results)

    parts = map(run, rows.layout.blocks)
    return jax.tree.map(lambda *xs: take(jnp.concatenate(xs), rows.layout.cell), *parts)


class Ranking(Coupled):
    """A subclass gives `query_losses` and `query_derivatives`, each with a value for each row."""

    columns = ("label", "group")

    def query_losses(self, query: Query) -> Array:
        raise NotImplementedError

    def query_derivatives(self, query: Query) -> tuple[Array, Array]:
        raise NotImplementedError

    def arrange(self, columns: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        groups = read_groups(columns["group"])
        return {**columns, "group": groups.code}, groups._replace(code=None)

    def screen(self, rows: Rows, shape: tuple[int, ...]) -> tuple[Rows, Status]:
        has_no_group = rows.weighted(rows.y["group"] < 0) > 0
        rows, status = super().screen(rows, shape)
        return rows, first_fault(status, flag_rows(Fault.LABEL, has_no_group))

    def row_losses(self, margin: Array, rows: Rows) -> Array:
        return over_queries(self.query_losses, margin, rows)

    def evaluate(self, margin: Array, rows: Rows) -> tuple[Array, Array, Array]:
        return self.row_losses(margin, rows), *over_queries(self.query_derivatives, margin, rows)

    def safe_evaluate(self, margin: Array, rows: Rows) -> tuple[Array, Array]:
        """If the curvature is unsound, it is raised until no row steps by more than 1."""
        g, h = over_queries(self.query_derivatives, margin, rows)
        is_flat = h <= np.finfo(h.dtype).eps * abs(g)
        is_concave = h.min() < -1e-3 * h.max()
        is_sound = ~is_concave & (jnp.where(is_flat, abs(g), 0).sum() <= _FLAT_SHARE * abs(g).sum())
        h = jnp.maximum(h, jnp.where(is_sound, 0, abs(g)))
        unit = jnp.minimum(1, rows.mean_of_weighted(h) / _LEAST_CURVATURE)
        unit = jnp.where(unit > 0, unit, 1)
        return g / unit, h / unit


class Listwise(Ranking):
    """A loss for one query. Make one with `jaxobj.listwise`."""

    def query_loss(self, query: Query, margin: Array) -> Array:
        wanted = self.named_arguments()
        masks = {name: getattr(query, name) for name in ("where", "weights") if name in wanted}
        loss = self.function(margin, query.label, **(self.params | masks))
        if loss is None or isinstance(loss, tuple | list | dict) or jnp.shape(loss) != ():
            raise ValueError(
                f"The loss `{self.name}` must return a scalar for one query, but gave shape "
                f"{jax.tree.map(jnp.shape, loss)}. Sum over the rows that `where` selects."
            )
        return jnp.asarray(loss, margin.dtype)

    def query_losses(self, query: Query) -> Array:
        share = self.query_loss(query, query.margin) / query.where.sum(dtype=query.margin.dtype)
        return jnp.full_like(query.margin, share)

    def query_derivatives(self, query: Query) -> tuple[Array, Array]:
        gradient = jax.grad(functools.partial(self.query_loss, query))
        g, hessian_times = jax.linearize(gradient, query.margin)
        places = jnp.arange(len(g))

        @jax.checkpoint
        def diagonal_entry(place: Array) -> Array:
            return hessian_times((places == place).astype(g.dtype))[place]

        return g, lax.map(diagonal_entry, places)


def listwise(loss: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Turn `loss(margin, label, *, where, params…)`, a scalar for one query, into an `Objective`.

    `margin` and `label` hold the query's rows and some padding; `where` is true for the rows that
    count. A loss may also name `weights`: the rows' weights, divided by their mean, and 0 elsewhere.
    Its `y` is `{"label": …, "group": …}`, and `options` are those of `jaxobj.objective`.
    """
    if loss is None:
        return functools.partial(listwise, **options)
    objective = Listwise.of(loss, **options)
    if not objective.named_arguments().keys() & {"where", "weights"}:
        raise TypeError(
            f"The loss `{objective.name}` must take `where`, as in `loss(margin, label, *, where)`, "
            "and ignore the rows in which it is false: they are padding, or have weight 0."
        )
    return objective
