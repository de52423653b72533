"""Losses for counts and amounts. The margin is the log of the mean; exposure is an offset.

Each is half the deviance, so it is 0 at a perfect fit and loses nothing to a large constant.
"""

import jax.numpy as jnp
from jax import Array

from jaxobj.losses.columns import as_vector, each_column


def is_amount(y: Array) -> Array:
    return (as_vector(y) >= 0) & (as_vector(y) < jnp.inf)


def _log_ratio(margin: Array, y: Array) -> Array:
    """log(mean / y) where `y` is positive, and else 0."""
    return jnp.where(y > 0, margin - jnp.log(jnp.where(y > 0, y, 1)), 0)


@each_column(link=jnp.exp, labels=is_amount)
def poisson(margin: Array, y: Array) -> Array:
    """For labels of 0 or more."""
    return jnp.exp(margin) - y - y * _log_ratio(margin, y)


@each_column(link=jnp.exp, labels=lambda y: is_amount(y) & (as_vector(y) > 0))
def gamma(margin: Array, y: Array) -> Array:
    """For labels above 0."""
    ratio = margin - jnp.log(y)
    return ratio + jnp.exp(-ratio) - 1


@each_column(link=jnp.exp, labels=is_amount)
def tweedie(margin: Array, y: Array, *, power: float = 1.5) -> Array:
    """For labels of 0 or more, whose variance grows as the mean to a `power` between 1 and 2."""
    low, high = 1 - power, jnp.where((power > 1) & (power < 2), 2 - power, jnp.nan)
    best = jnp.where(y > 0, jnp.where(y > 0, y, 1.0) ** high, 0) / (low * high)
    return jnp.exp(high * margin) / high - y * jnp.exp(low * margin) / low + best
