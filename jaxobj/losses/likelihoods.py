"""Negative log-likelihoods with two outputs: a location, and the log of a spread."""

import jax.numpy as jnp
from jax import Array, lax

from jaxobj.losses.classification import softplus
from jaxobj.losses.counts import is_amount
from jaxobj.objectives.objective import objective


def _location_and_scale(margin: Array) -> dict[str, Array]:
    return {"loc": margin[0], "scale": jnp.exp(margin[1])}


def _standardised(margin: Array, y: Array) -> Array:
    return (y - margin[0]) * jnp.exp(-margin[1])


@objective(outputs=2, link=_location_and_scale)
def normal(margin: Array, y: Array) -> Array:
    """It predicts a dict of `"loc"` and `"scale"`."""
    return margin[1] + (_standardised(margin, y) ** 2 + jnp.log(2 * jnp.pi)) / 2


@objective(outputs=2, link=_location_and_scale)
def student_t(margin: Array, y: Array, *, df: float = 4.0) -> Array:
    """With `df` degrees of freedom. It predicts a dict of `"loc"` and `"scale"`."""
    constant = lax.lgamma(df / 2) - lax.lgamma((df + 1) / 2) + jnp.log(df * jnp.pi) / 2
    return margin[1] + (df + 1) / 2 * jnp.log1p(_standardised(margin, y) ** 2 / df) + constant


def _stirling_rest(x: Array) -> Array:
    """lgamma(x) − ((x − ½) log x − x), which stays small where lgamma would swamp float32."""
    large, small = jnp.maximum(x, 8), jnp.minimum(x, 8)
    series = jnp.log(2 * jnp.pi) / 2 + (1 / 12 - (1 / large) ** 2 / 360) / large
    return jnp.where(x > 8, series, lax.lgamma(small) - (small - 0.5) * jnp.log(small) + small)


@objective(
    outputs=2,
    link=lambda margin: {"mean": jnp.exp(margin[0]), "dispersion": jnp.exp(margin[1])},
    labels=is_amount,
)
def negative_binomial(margin: Array, y: Array) -> Array:
    """For counts with variance `mean + dispersion · mean²`. It predicts a dict of those two.

    Both outputs are logs, so an exposure is an `[n, 2]` offset whose second column is 0.
    """
    size, y = jnp.exp(-margin[1]), y * 1.0
    rising = (
        (y + size - 0.5) * jnp.log1p(y / size) - y + _stirling_rest(y + size) - _stirling_rest(size)
    )
    return (y + size) * softplus(margin[0] + margin[1]) - y * margin[0] - rising + lax.lgamma(y + 1)
