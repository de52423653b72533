"""Losses for classes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.pytree import is_traced
from jaxobj.data.rows import Rows
from jaxobj.losses.columns import as_vector, each_column
from jaxobj.objectives.objective import objective


def _tail(x: Array) -> Array:
    return jnp.log1p(jnp.exp(jnp.where(x >= 0, -x, x)))


def softplus(x: Array) -> Array:
    """log(1 + eˣ), whose first two derivatives keep their accuracy in both tails and at 0."""
    return _tail(x) + jnp.where(x >= 0, x, 0)


def _is_probability(y: Array) -> Array:
    return (as_vector(y) >= 0) & (as_vector(y) <= 1)


def _is_binary(y: Array) -> Array:
    return (as_vector(y) == 0) | (as_vector(y) == 1)


def _is_class(y: Array, *, outputs: int | None) -> Array:
    return (y >= 0) & (y < (outputs or 0)) & (y % 1 == 0)


def _classes(rows: Rows) -> int:
    if is_traced(rows.y):
        raise ValueError("Traced labels cannot be counted. Use `with_options(outputs=…)`.")
    y = np.asarray(jax.device_get(rows.y))
    if y.ndim != 1:
        shape = jax.tree.map(np.shape, rows.y)
        raise ValueError(f"`y` must hold one class number for each row, not shape {shape}.")
    counts = np.isfinite(y)
    if rows.weight is not None and not is_traced(rows.weight):
        counts &= jax.device_get(rows.weight) > 0
    return max(2, int(np.max(y, where=counts, initial=0)) + 1)


def _cross_entropy(margin: Array, y: Array) -> Array:
    # `softplus(margin) - y * margin` would lose the derivatives to rounding beyond |margin| = 15.
    return _tail(margin) + margin * jnp.where(margin >= 0, 1 - y, -y)


@each_column(link=jax.nn.sigmoid, labels=_is_probability)
def logistic(margin: Array, y: Array) -> Array:
    """Cross-entropy of a logit, for labels from 0 to 1."""
    return _cross_entropy(margin, y)


@each_column(link=jax.nn.sigmoid, labels=_is_probability)
def multilabel(margin: Array, y: Array, *, positive_weight: float = 1.0) -> Array:
    """A logistic loss for each column of labels from 0 to 1, with a weight on the positives."""
    return positive_weight * y * softplus(-margin) + (1 - y) * softplus(margin)


@each_column(link=jax.nn.sigmoid, labels=_is_binary)
def focal(margin: Array, y: Array, *, focus: float = 2.0, alpha: float = 0.5) -> Array:
    """Cross-entropy times (1 − p)^`focus`, for labels 0 and 1; `alpha` is class 1's share."""
    right = jnp.where(y > 0, margin, -margin)
    share = 2 * jnp.where(y > 0, alpha, 1 - alpha)
    return share * jnp.exp(-focus * softplus(right)) * softplus(-right)


@each_column(link=lambda margin: (margin > 0).astype(margin.dtype), labels=_is_binary)
def hinge(margin: Array, y: Array) -> Array:
    """max(0, 1 − margin) for label 1, and its mirror for label 0. It predicts the class."""
    return jax.nn.relu(1 - (2 * y - 1) * margin)


@objective(outputs=_classes, link=jax.nn.softmax, labels=_is_class)
def softmax(margin: Array, y: Array) -> Array:
    """Cross-entropy over the classes 0, 1, …, with a logit for each."""
    is_label = jnp.arange(jnp.size(margin)) == y
    return jax.nn.logsumexp(margin) - jnp.sum(jnp.where(is_label, margin, 0))


def _class_probabilities(margin: Array) -> Array:
    reached = jnp.cumprod(jnp.append(1, jax.nn.sigmoid(margin)))
    return reached * jnp.append(jax.nn.sigmoid(-margin), 1)


@objective(
    outputs=lambda rows: _classes(rows) - 1,
    link=_class_probabilities,
    labels=lambda y, *, outputs: _is_class(y, outputs=outputs and outputs + 1),
)
def ordinal(margin: Array, y: Array) -> Array:
    """For ordered classes 0 to K. Output k is the logit of passing class k, once it is reached.

    It predicts the K + 1 probabilities.
    """
    rank = jnp.arange(jnp.size(margin))
    return jnp.sum(jnp.where(y >= rank, _cross_entropy(margin, (y > rank) * 1.0), 0))
