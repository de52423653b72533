"""Losses for real-valued labels. Labels with K columns give K outputs, except for quantiles."""

import jax.numpy as jnp
from jax import Array

from jaxobj._core.types import Parameter, PyTree
from jaxobj.data.rows import Rows
from jaxobj.losses.columns import as_vector, each_column, label_columns
from jaxobj.objectives.objective import objective


@each_column()
def squared_error(margin: Array, y: Array) -> Array:
    """½ (margin − y)². It estimates the mean."""
    return (margin - y) ** 2 / 2


@each_column()
def absolute(margin: Array, y: Array) -> Array:
    """|margin − y|. It estimates the median."""
    return (margin - y) * jnp.sign(margin - y)  # unlike `abs`, this has no slope at a perfect fit


@each_column()
def huber(margin: Array, y: Array, *, delta: float = 1.0) -> Array:
    """Squared error within `delta` of the label, and linear beyond."""
    error = margin - y
    return jnp.where(abs(error) <= delta, error**2 / 2, delta * (abs(error) - delta / 2))


@each_column()
def pseudo_huber(margin: Array, y: Array, *, delta: float = 1.0) -> Array:
    """δ² (√(1 + (error / δ)²) − 1), a smooth Huber loss."""
    ratio = (margin - y) / delta
    is_far = abs(ratio) > 1
    # Each form keeps its own range's derivatives from cancelling.
    near, far = jnp.where(is_far, 0, ratio), abs(jnp.where(is_far, ratio, 1))
    inner = near**2 / (jnp.sqrt(1 + near**2) + 1)
    return delta**2 * jnp.where(is_far, far - 1 + 1 / (far + jnp.hypot(1, far)), inner)


@each_column()
def log_cosh(margin: Array, y: Array) -> Array:
    """log cosh(margin − y): squared near the label, and linear far from it."""
    size = jnp.where(margin >= y, margin - y, y - margin)
    near = jnp.log1p(2 * jnp.sinh(jnp.where(size < 1, size, 0) / 2) ** 2)
    return jnp.where(size < 1, near, size + jnp.log1p(jnp.exp(-2 * size)) - jnp.log(2))


def _levels(rows: Rows, *, tau: Parameter) -> int | None:
    return len(tau) if jnp.ndim(tau) else None


def _in_order(margin: Array, *, tau: float | Array) -> Array:
    return jnp.sort(margin)[jnp.argsort(jnp.argsort(tau))] if jnp.ndim(tau) else margin


def _tilt(margin: Array, y: Array, tau: float | Array) -> Array:
    if jnp.ndim(y) or jnp.shape(margin) != jnp.shape(tau):
        raise ValueError(
            f"A row needs one label, and a margin for each level in `tau`, but `y` has shape "
            f"{jnp.shape(y)}, the margin {jnp.shape(margin)} and `tau` {jnp.shape(tau)}."
        )
    return jnp.where((tau > 0) & (tau < 1), jnp.where(y > margin, tau, 1 - tau), jnp.nan)


@objective(outputs=_levels, link=_in_order)
def quantile(margin: Array, y: Array, *, tau: float | Array = 0.5) -> Array:
    """The pinball loss at a level `tau` in (0, 1), or at several, whose predictions never cross."""
    return jnp.sum(_tilt(margin, y, tau) * (margin - y) * jnp.sign(margin - y))


@objective(outputs=_levels, link=_in_order)
def expectile(margin: Array, y: Array, *, tau: float | Array = 0.5) -> Array:
    """Squared error weighted by `tau` below the label and `1 − tau` above; one level or several."""
    return jnp.sum(_tilt(margin, y, tau) * (margin - y) ** 2)


@each_column(link=jnp.expm1, labels=lambda y: (as_vector(y) > -1) & (as_vector(y) < jnp.inf))
def squared_log(margin: Array, y: Array) -> Array:
    """½ (log(1 + prediction) − log(1 + y))² for labels above −1; the margin is the first log."""
    return (margin - jnp.log1p(y)) ** 2 / 2


@objective(outputs=label_columns, labels=lambda y: ~jnp.isinf(as_vector(y)))
def masked_squared_error(margin: Array, y: PyTree) -> Array:
    """Squared error over several targets, of which a NaN one counts for nothing."""
    is_known = ~jnp.isnan(as_vector(y))
    # The NaN must go before it meets the margin, or it would come back through the gradient.
    return squared_error(jnp.where(is_known, margin, 0), jnp.where(is_known, as_vector(y), 0))
