"""Cox's proportional hazards: hazard(time) = baseline(time) · exp(margin)."""

import functools
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array

from jaxobj.objectives.coupled.risk import Baseline, RiskSets
from jaxobj.objectives.objective import wrapped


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
