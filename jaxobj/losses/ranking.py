"""Losses that order the rows of each query. `y` is `{"label": …, "group": …}`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.losses.classification import softplus
from jaxobj.objectives.coupled.ndcg import best_first, discounts, gains
from jaxobj.objectives.coupled.pairs import is_relevance, pairwise
from jaxobj.objectives.coupled.queries import Listwise, Query, listwise, over_queries
from jaxobj.objectives.rows import Rows


@pairwise
def pairwise_logistic(lead: Array, labels: Any) -> Array:
    """RankNet: the logistic loss of putting the better row of each pair first."""
    return softplus(-lead)


@pairwise(ndcg=True)
def lambdarank(lead: Array, labels: Any) -> Array:
    """The logistic loss of each pair, times what swapping it does to NDCG@`k`. Labels are ≥ 0."""
    return softplus(-lead)


@listwise(labels=is_relevance)
def listwise_softmax(margin: Array, label: Array, *, where: Array, weights: Array) -> Array:
    """−Σ label · log softmax(margin), for labels ≥ 0; 0 if the query's labels are all equal."""
    margin = margin - jax.lax.stop_gradient(jnp.where(where, margin, -jnp.inf).max())
    log_total = jnp.log((weights * jnp.exp(jnp.where(where, margin, 0))).sum())
    has_order = (where & (label < jnp.where(where, label, 0).max())).any()
    return jnp.where(has_order, (weights * label * (log_total - margin)).sum(), 0)


class _QueryMetric(Listwise):
    """A score that is averaged over queries, not rows, and has no gradient."""

    def row_losses(self, margin: Array, rows: Rows) -> Array:
        def shares(query: Query) -> tuple[Array, Array]:
            share = query.weights / query.weights.sum()
            return share * self.query_loss(query, query.margin), share

        scores, share = over_queries(shares, margin, rows)
        return scores / rows.mean_of_weighted(share)

    def query_derivatives(self, query: Query) -> tuple[Array, Array]:
        raise ValueError(
            f"`{self.name}` has no gradient. Pass it as `metric=`, and train on `lambdarank`."
        )


@functools.partial(_QueryMetric.of, labels=is_relevance)
def ndcg(margin: Array, label: Array, *, where: Array, k: int = 10) -> Array:
    """1 − NDCG@`k`, with gains 2^label − 1: a metric, for which lower is better.

    Tied margins share their ranks evenly. A query whose labels are all 0 counts as perfect.
    """
    discount = discounts(k, margin)
    gain = gains(label, where, discount)

    def mean_gain(level: Array) -> Array:
        is_tied = where & (margin == level)
        return jnp.where(is_tied, gain, 0).sum() / jnp.maximum(is_tied.sum(dtype=gain.dtype), 1)

    reached = jax.lax.map(mean_gain, best_first(margin, where, len(discount))[0])
    return jnp.where(gain.any(), 1 - (reached * discount).sum(), 0)
