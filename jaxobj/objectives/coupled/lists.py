"""Objectives that see a whole query at once."""

import functools
from collections.abc import Callable
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxobj._core.types import PyTree
from jaxobj.data.rows import Rows
from jaxobj.objectives.coupled.queries import Queries, Ranking, slope_and_curvature
from jaxobj.objectives.objective import Objective, unwrapped, wrapped
from jaxobj.steps.apart import shared_distance
from jaxobj.steps.start import best_level


class Listwise(Ranking):
    """A loss for one query. Make one with `jaxobj.listwise`."""

    has_flat_labels = False
    _UNIT, _MEND = "one query", "Sum over the rows that `where` selects."

    def __call__(
        self, margin: Any, y: PyTree, where: Array | None = None, weights: Array | None = None
    ) -> Array:
        """One query's loss."""
        where = jnp.ones(len(margin), bool) if where is None else where
        masks = {"where": where, "weights": where * 1.0 if weights is None else weights}
        wanted = {name: masks[name] for name in masks.keys() & self.named_arguments()}
        return self.scalar(margin, y, **wanted)

    def _losses(self, queries: Queries, margin: Array) -> Array:
        of_each = jax.vmap(self, 1 - queries.axis)
        losses = of_each(margin, queries.label, queries.where, queries.weights)
        return jnp.expand_dims(losses, queries.axis)

    def slopes(self, margin: Array, rows: Rows, home: Array | None = None) -> Array:
        return jax.grad(lambda margin: self.row_losses(margin, rows).sum())(margin)

    def reach(self, margin: Array, rows: Rows, g: Array) -> Array:
        objective, margin, rows, g = lax.stop_gradient((self, margin, rows, g))
        return shared_distance(lambda x: objective.slopes(x, rows), margin, rows, g)

    def find_intercept(self, rows: Rows, shape: tuple[int, ...]) -> Array:
        return best_level(self, rows, self.start_value(shape))

    def query_losses(self, queries: Queries) -> Array:
        return self._losses(queries, queries.margin) / queries.sum(queries.where)

    def query_derivatives(self, queries: Queries) -> tuple[Array, Array]:
        gradient = jax.grad(lambda margin: self._losses(queries, margin).sum())
        g, hessian_times = jax.linearize(gradient, queries.margin)

        @jax.checkpoint
        def diagonal_entries(place: Array) -> Array:  # of every query at once
            return queries.at(hessian_times((queries.places == place).astype(g.dtype)), place)

        h = lax.map(diagonal_entries, jnp.arange(queries.width))
        return g, jnp.moveaxis(h.reshape(queries.width, -1), 0, queries.axis)


class Shares(Ranking):
    """A row-wise loss of the log of a row's softmax share, and `(label, the query's total)`.

    The softmax's denominator is held fixed, as the baseline is in `RiskSets`, so a query takes
    time in proportion to its size. One whose labels are all equal has a loss of 0.
    """

    def _rows(self, queries: Queries) -> tuple[Array, tuple[Array, Array]]:
        margin = queries.margin - lax.stop_gradient(queries.max(queries.margin))
        margin = jnp.where(queries.where, margin, 0)
        log_share = margin - jnp.log(queries.sum(queries.weights * jnp.exp(margin)))
        label = queries.label.astype(margin.dtype)
        label = jnp.where(queries.where & (queries.max(label) > -queries.max(-label)), label, 0)
        total = jnp.broadcast_to(queries.sum(queries.weights * label), label.shape)
        return log_share, (label, total)

    def query_losses(self, queries: Queries) -> Array:
        return queries.weights * jax.vmap(jax.vmap(self))(*self._rows(queries))

    def query_derivatives(self, queries: Queries) -> tuple[Array, Array]:
        g, h = slope_and_curvature(self, *self._rows(queries))
        return queries.weights * g, queries.weights * h


@overload
def listwise(loss: Callable[..., ArrayLike], /, **options: Any) -> Objective: ...
@overload
def listwise(
    loss: None = None, /, **options: Any
) -> Callable[[Callable[..., ArrayLike]], Objective]: ...
def listwise(
    loss: Callable[..., ArrayLike] | None = None, /, **options: Any
) -> Objective | Callable[[Callable[..., ArrayLike]], Objective]:
    """Turn `loss(margin, label, *, where, params…)`, a scalar for one query, into an `Objective`.

    `margin` and `label` hold the query's rows and some padding; `where` is true for the rows that
    count. A loss may also name `weights`: the rows' weights divided by their mean, or else 0.

    Its `y` is `{"label": …, "group": …}`, and `options` are those of `jaxobj.objective`.
    """
    if loss is None:
        return functools.partial(listwise, **options)
    objective = wrapped(Listwise, loss, **options)
    if not unwrapped(objective).named_arguments().keys() & {"where", "weights"}:
        raise TypeError(
            f"The loss `{objective.name}` must be `loss(margin, label, *, where)`, and ignore the "
            "rows in which `where` is false: they are padding, or have weight 0."
        )
    return objective
