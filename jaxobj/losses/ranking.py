"""Losses that order the rows of each query. `y` is `{"label": …, "group": …}`."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxobj.losses.classification import softplus
from jaxobj.objectives.coupled.lists import Shares
from jaxobj.objectives.coupled.ndcg import is_relevance
from jaxobj.objectives.coupled.pairs import pairwise
from jaxobj.objectives.metric import Metric
from jaxobj.objectives.objective import unwrapped, wrapped


@pairwise
def pairwise_logistic(lead: Array, labels: tuple[Array, Array]) -> Array:
    """RankNet: the logistic loss of putting the better row of each pair first."""
    return softplus(-lead)


@pairwise(ndcg=True)
def lambdarank(lead: Array, labels: tuple[Array, Array]) -> Array:
    """The logistic loss of each pair, times what swapping it does to NDCG@`k`. Labels are ≥ 0."""
    return softplus(-lead)


@functools.partial(wrapped, Shares, labels=is_relevance)
def listwise_softmax(log_share: Array, labels: tuple[Array, Array]) -> Array:
    """−Σ label · log softmax(margin), for labels ≥ 0; 0 if the query's labels are all equal."""
    label, total = labels
    # Over a query's rows, the first two terms cancel.
    return total * jnp.exp(log_share) - label - label * log_share


# 1 − NDCG@`k`, with gains 2^label − 1, which is what `lambdarank` reports. Tied margins share their
# ranks evenly, and a query whose labels are all 0 counts as perfect.
ndcg = Metric(unwrapped(lambdarank), "ndcg")
