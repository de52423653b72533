"""Objectives that add up a loss for each pair of rows in a query."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj.objectives.coupled import ndcg
from jaxobj.objectives.coupled.base import require_flat
from jaxobj.objectives.coupled.queries import Query, Ranking
from jaxobj.objectives.objective import Objective
from jaxobj.objectives.rows import Rows

_DEFAULT_K = 32


class Row(NamedTuple):
    """A pair is led by the row of lower `rank`."""

    margin: Array
    label: Array
    weight: Array
    rank: Array
    gain: Array | None = None
    discount: Array | None = None


class Pairwise(Ranking):
    """A loss for one pair. Make one with `jaxobj.pairwise`."""

    def read(self, *arguments: Any) -> tuple[Rows, tuple[int, ...]]:  # type: ignore[override]
        rows, shape = super().read(*arguments)
        require_flat(rows.y["label"], "label")
        return rows, shape

    def pair_loss(self) -> Objective:
        return self

    def line_up(self, query: Query) -> tuple[Row, Array]:
        """The rows, and the places of those that lead pairs."""
        places = jnp.arange(len(query.margin))
        weight = query.weights * lax.rsqrt(query.where.sum(dtype=query.margin.dtype))
        return Row(query.margin, query.label, weight, places), places

    def query_losses(self, query: Query) -> Array:
        rows, places = self.line_up(query)
        loss = jax.vmap(self.pair_loss())

        @jax.checkpoint
        def add(total: Array, leader: Row) -> tuple[Array, None]:
            lead, labels, _, weight = _pairs(leader, rows)
            return total + _weighted(weight, loss(lead, labels)), None

        leaders = jax.tree.map(lambda x: x[places], rows)
        return lax.scan(add, jnp.zeros_like(query.margin), leaders)[0]

    def query_derivatives(self, query: Query) -> tuple[Array, Array]:
        rows, places = self.line_up(query)
        derivatives = jax.vmap(jax.value_and_grad(jax.grad(self.pair_loss())))

        @jax.checkpoint
        def add(totals: tuple[Array, Array], leader: Row) -> Any:
            lead, labels, sign, weight = _pairs(leader, rows)
            g, h = (_weighted(weight, x) for x in derivatives(lead, labels))
            return (totals[0] - sign * g, totals[1] + h), ((sign * g).sum(), h.sum())

        leaders = jax.tree.map(lambda x: x[places], rows)
        (g, h), (leader_g, leader_h) = lax.scan(add, (jnp.zeros_like(query.margin),) * 2, leaders)
        return g.at[places].add(leader_g), h.at[places].add(leader_h)


def _pairs(leader: Row, rows: Row) -> tuple[Array, tuple[Array, Array], Array, Array]:
    """How far the better row is ahead, the labels, 1 if the leader is better, and the weight."""
    sign = jnp.where(leader.label > rows.label, 1, -1).astype(rows.margin.dtype)
    labels = jnp.maximum(leader.label, rows.label), jnp.minimum(leader.label, rows.label)
    weight = leader.weight * rows.weight
    if rows.gain is not None:
        weight *= abs((leader.gain - rows.gain) * (leader.discount - rows.discount))
    is_pair = (leader.rank < rows.rank) & (leader.label != rows.label)
    return sign * (leader.margin - rows.margin), labels, sign, jnp.where(is_pair, weight, 0)


def _weighted(weight: Array, values: Array) -> Array:
    return weight * jnp.where(weight > 0, values, 0)


class NdcgPairwise(Pairwise):
    """Each pair counts by how much NDCG@k would change if its rows swapped places."""

    def named_arguments(self) -> dict[str, Any]:
        return {"k": _DEFAULT_K, **super().named_arguments()}

    def pair_loss(self) -> Objective:
        own = tuple(param for param in self.static_params if param[0] != "k")
        return Objective(self.function, self.traced_params, own)

    def __call__(self, margin: Any, y: Any) -> Array:
        return self.pair_loss()(margin, y)

    def line_up(self, query: Query) -> tuple[Row, Array]:
        discount = ndcg.discounts(self.params["k"], query.margin)
        _, places = ndcg.best_first(query.margin, query.where, len(discount))
        rank = jnp.full(len(query.margin), len(places)).at[places].set(jnp.arange(len(places)))
        gain = ndcg.gains(query.label, query.where, discount)
        discount = jnp.append(discount, 0)[rank]
        return Row(query.margin, query.label, query.weights, rank, gain, discount), places


def pairwise(
    loss: Callable[..., Any] | None = None, /, *, ndcg: bool = False, **options: Any
) -> Any:
    """Turn `loss(lead, labels, params…)`, a scalar for one pair, into an `Objective`.

    A pair is two rows of a query with different labels. `lead` is the better row's margin minus the
    worse row's, and `labels` is `(better, worse)`. A query's loss is the sum over its pairs, divided
    by its size. With `ndcg`, each pair counts instead by the change in NDCG@k that swapping it would
    make, and the objective gains the parameter `k=32`.

    Its `y` is `{"label": …, "group": …}`, and `options` are those of `jaxobj.objective`.
    """
    if loss is None:
        return functools.partial(pairwise, ndcg=ndcg, **options)
    if not ndcg:
        return Pairwise.of(loss, **options)
    if "k" in Pairwise.of(loss).named_arguments():
        raise TypeError("With `ndcg=True`, `k` is the rank to cut at. Rename the loss's own `k`.")
    return NdcgPairwise.of(loss, **{"labels": is_relevance, **options}).with_params(k=_DEFAULT_K)


def is_relevance(y: Any) -> Array:
    return (y["label"] >= 0) & (y["label"] < jnp.inf)
