"""Losses for times that may be censored.

In `aft`, log(time) = margin + scale · noise. In `cox`, hazard(time) = baseline(time) · exp(margin).
"""

import functools
from collections.abc import Callable, Mapping

import jax.numpy as jnp
from jax import Array

from jaxobj.losses.classification import softplus
from jaxobj.objectives.coupled.risk import Baseline, RiskSets
from jaxobj.objectives.objective import objective, wrapped

_Curve = Callable[[Array], Array]
_Interval = Array | tuple[Array, Array] | Mapping[str, Array]


def _normal_log_cdf(z: Array) -> Array:
    from jax.scipy.special import log_ndtr  # slow to import

    return log_ndtr(z)


def _extreme_log_cdf(z: Array) -> Array:
    return jnp.where(z < -15, z, jnp.log(-jnp.expm1(-jnp.exp(jnp.clip(z, -16, 4)))))


# The noise's log density, log distribution function and log survival function.
_NOISES: dict[str, tuple[_Curve, _Curve, _Curve]] = {
    "normal": (
        lambda z: -(z**2 + jnp.log(2 * jnp.pi)) / 2,
        _normal_log_cdf,
        lambda z: _normal_log_cdf(-z),
    ),
    "logistic": (
        lambda z: -softplus(z) - softplus(-z),
        lambda z: -softplus(-z),
        lambda z: -softplus(z),
    ),
    "extreme": (lambda z: z - jnp.exp(z), _extreme_log_cdf, lambda z: -jnp.exp(z)),
}


def _interval(y: _Interval) -> tuple[Array, Array]:
    if isinstance(y, Mapping) and y.keys() == {"lower", "upper"}:
        return y["lower"], y["upper"]
    if isinstance(y, Mapping) or jnp.shape(jnp.asarray(y)) != (2,):
        raise ValueError("`aft` needs `y` as `(lower, upper)`, or with columns of those names.")
    return y[0], y[1]


def _is_interval(y: _Interval) -> Array:
    lower, upper = _interval(y)
    return (lower >= 0) & (lower < jnp.inf) & (upper >= lower) & (upper > 0)


@objective(link=jnp.exp, labels=_is_interval)
def aft(margin: Array, y: _Interval, *, scale: float = 1.0, noise: str = "normal") -> Array:
    """The likelihood of a time between `y = (lower, upper)`.

    Equal bounds are an exact time, `upper = inf` is right-censored and `lower = 0` left-censored.
    `noise` is `"normal"`, `"logistic"` or `"extreme"`: log-normal, log-logistic or Weibull times.
    """
    if noise not in _NOISES:
        raise ValueError(f"`noise` must be one of {list(_NOISES)}, not {noise!r}.")
    log_pdf, log_cdf, log_sf = _NOISES[noise]
    lower, upper = _interval(y)
    is_exact, has_lower, has_upper = lower == upper, lower > 0, upper < jnp.inf
    log_lower, log_upper = (
        jnp.log(jnp.where(has_lower, lower, 1)),
        jnp.log(jnp.where(has_upper, upper, 1)),
    )
    a = jnp.where(has_lower, log_lower - margin, 0) / scale
    b = jnp.where(has_upper, log_upper - margin, 0) / scale
    # The interval's mass is a difference; take it in whichever tail it is small.
    is_high = ~has_upper | (has_lower & (a + b > 0))
    whole = jnp.where(is_high, jnp.where(has_lower, log_sf(a), 0), log_cdf(b))
    is_between = has_lower & has_upper & ~is_exact
    beyond = jnp.where(is_between, jnp.where(is_high, log_sf(b), log_cdf(a)) - whole, -1)
    mass = whole + jnp.where(is_between, jnp.log(-jnp.expm1(beyond)), 0)
    return -jnp.where(is_exact, log_pdf(a) - jnp.log(scale) - log_lower, mass)


def _is_observation(y: Mapping[str, Array]) -> Array:
    return jnp.isfinite(y["time"]) & ((y["event"] == 0) | (y["event"] == 1))


@functools.partial(wrapped, RiskSets, link=jnp.exp, labels=_is_observation)
def cox(margin: Array, y: Baseline) -> Array:
    """The negative log partial likelihood, with Breslow's rule for tied times.

    `y` is `{"time": …, "event": …}`, where `event` is 1 for an event and 0 for a censored time.
    It predicts the hazard ratio, so higher means sooner.
    """
    # Expected and observed events cancel in the sum over rows, which leaves the partial likelihood.
    expected = jnp.exp(margin + y.log_hazard)
    return expected - y.event + y.event * (y.log_risk - margin)
