"""Objectives that add up a loss for each pair of rows in a query."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxobj._core.control import with_tangent_of
from jaxobj._core.status import Status
from jaxobj._core.types import Parameter, PyTree
from jaxobj.data.rows import Rows
from jaxobj.objectives.coupled import ndcg as dcg
from jaxobj.objectives.coupled.queries import Queries, Ranking, slope_and_curvature
from jaxobj.objectives.objective import Objective, unwrapped, wrapped
from jaxobj.objectives.rowwise import RowLoss

_NEAR = 0.01  # LambdaRank divides by this plus the gap in margins, to favour close pairs


class Row(NamedTuple):
    """A pair is led by the row of lower `rank`. Each step of a loop takes one leader a query."""

    margin: Array
    label: Array
    weight: Array
    rank: Array
    gain: Any = None
    discount: Any = None


class Pairwise(Ranking):
    """A loss for one pair. Make one with `jaxobj.pairwise`."""

    def pair_loss(self) -> RowLoss:
        return self

    def line_up(self, queries: Queries) -> tuple[Row, Row]:
        """The rows, and those of them that lead pairs, in order of rank."""
        weight = queries.weights * lax.rsqrt(queries.sum(queries.where))
        rows = Row(queries.margin, queries.label, weight, queries.places)
        return rows, rows

    def _over_leaders[T](self, queries: Queries, add: Callable[[T, Row, Row], T], totals: T) -> T:
        rows, leaders = self.line_up(queries)

        @jax.checkpoint
        def step(rank: Array, totals: T) -> T:
            return add(totals, jax.tree.map(lambda x: queries.at(x, rank), leaders), rows)

        return lax.fori_loop(0, leaders.rank.shape[queries.axis], step, totals)

    def query_losses(self, queries: Queries) -> Array:
        def add(total: Array, leader: Row, rows: Row) -> Array:
            lead, labels, _ = _pairs(leader, rows)
            weight = _weights(leader, rows, lax.stop_gradient(lead))
            return total + _weighted(weight, jax.vmap(jax.vmap(self.pair_loss()))(lead, labels))

        return self._over_leaders(queries, add, jnp.zeros_like(queries.margin))

    def query_derivatives(self, queries: Queries) -> tuple[Array, Array]:
        def add(totals: tuple[Array, Array], leader: Row, rows: Row) -> tuple[Array, Array]:
            lead, labels, sign = _pairs(leader, rows)
            weight, is_leader = _weights(leader, rows, lead), rows.rank == leader.rank
            g, h = slope_and_curvature(self.pair_loss(), lead, labels)
            g, h = _weighted(weight, sign * g), _weighted(weight, h)
            return (
                totals[0] + jnp.where(is_leader, queries.sum(g), -g),
                totals[1] + jnp.where(is_leader, queries.sum(h), h),
            )

        return self._over_leaders(queries, add, (jnp.zeros_like(queries.margin),) * 2)


def _pairs(leader: Row, rows: Row) -> tuple[Array, tuple[Array, Array], Array]:
    """How far the better row is ahead, the labels, and 1 if the leader is better, else −1."""
    is_better = leader.label > rows.label if rows.gain is None else leader.gain > rows.gain
    sign = jnp.where(is_better, 1, -1).astype(rows.margin.dtype)
    labels = jnp.maximum(leader.label, rows.label), jnp.minimum(leader.label, rows.label)
    return sign * (leader.margin - rows.margin), labels, sign


def _weights(leader: Row, rows: Row, lead: Array) -> Array:
    weight = leader.weight * rows.weight
    if rows.gain is None:
        return jnp.where((leader.rank < rows.rank) & (leader.label != rows.label), weight, 0)
    swap = abs(leader.gain - rows.gain) * jnp.maximum(leader.discount - rows.discount, 0)
    return weight * swap / (_NEAR + abs(lead))


def _weighted(weight: Array, values: Array) -> Array:
    return weight * jnp.where(weight > 0, values, 0)


class NdcgPairwise(Pairwise):
    """Each pair counts by how much NDCG@k would change if its rows swapped places.

    No fixed loss has these derivatives, and the weighted sum says nothing of a model's quality. So
    the loss that is reported is 1 − NDCG@k, which differentiates as that sum does.
    """

    def named_arguments(self) -> dict[str, Parameter]:
        return {"k": dcg.DEFAULT_K, **super().named_arguments()}

    def pair_loss(self) -> RowLoss:
        own = tuple(param for param in self.static_params if param[0] != "k")
        return RowLoss(self.function, self.traced_params, own)

    def __call__(self, margin: ArrayLike, y: PyTree) -> Array:
        return self.pair_loss()(margin, y)

    def screen(self, rows: Rows, shape: tuple[int, ...]) -> tuple[Rows, Status]:
        rows, status = super().screen(rows, shape)
        return dcg.with_gains(rows, self.params["k"]), status

    def line_up(self, queries: Queries) -> tuple[Row, Row]:
        k = dcg.cutoff(self.params["k"], queries)
        rank, gain = dcg.ranks(queries, queries.margin, k), queries.gain
        discount = dcg.discounts(rank, k, gain.dtype)
        rows = Row(queries.margin, queries.label, queries.weights, rank, gain, discount)
        top = dcg.top_places(queries, rank, k)
        return rows, jax.tree.map(lambda x: queries.pick(x, top), rows)

    def leaf_losses(self, sums: Array) -> Array:
        """A good step may well lower NDCG for a while, so no leaf is judged by it."""
        return jnp.zeros_like(sums)

    def row_losses(self, margin: Array, rows: Rows) -> Array:
        shortfalls = dcg.shortfalls(margin, rows, self.params["k"])
        return with_tangent_of(Pairwise.row_losses, shortfalls, self, margin, rows)


@overload
def pairwise(
    loss: Callable[..., ArrayLike], /, *, ndcg: bool = False, **options: Any
) -> Objective: ...
@overload
def pairwise(
    loss: None = None, /, *, ndcg: bool = False, **options: Any
) -> Callable[[Callable[..., ArrayLike]], Objective]: ...
def pairwise(
    loss: Callable[..., ArrayLike] | None = None, /, *, ndcg: bool = False, **options: Any
) -> Objective | Callable[[Callable[..., ArrayLike]], Objective]:
    """Turn `loss(lead, labels, params…)`, a scalar for one pair, into an `Objective`.

    A pair is two rows of a query with different labels. `lead` is the better row's margin minus
    the worse row's, and `labels` is `(better, worse)`. A query's loss is the sum over its pairs,
    divided by its size. With `ndcg`, each pair has LambdaRank's weight instead, the objective
    gains the parameter `k=10`, and its `loss` is 1 − NDCG@k.

    Its `y` is `{"label": …, "group": …}`, and `options` are those of `jaxobj.objective`.
    """
    if loss is None:
        return functools.partial(pairwise, ndcg=ndcg, **options)
    if not ndcg:
        return wrapped(Pairwise, loss, **options)
    if "k" in unwrapped(wrapped(Pairwise, loss)).named_arguments():
        raise TypeError("With `ndcg=True`, `k` is the rank to cut at. Rename the loss's own `k`.")
    objective = wrapped(NdcgPairwise, loss, **{"labels": dcg.is_relevance, **options})
    return objective.with_params(k=dcg.DEFAULT_K)
