"""A step that minds what lies at its end: a stiff penalty, or a kink such as that of `abs(gap)`.

It is the proximal bundle method. Each trial step gives a plane below the function, and the next
trial is the best step above all the planes so far.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxobj.steps.search import ratio

_PLANES = 10  # a kink takes one, and each halves the error in a smooth penalty
_EXCHANGES = 48


class Bundle(NamedTuple):
    step: Array
    trials: Array  # [planes, …]; the first is 0
    shares: Array  # [planes]: the mixture of the trials' slopes that the step answers to


def _best_mixture(overlaps: Array, heights: Array, shares: Array) -> Array:
    """Maximise `heights · shares − ½ shares · overlaps · shares`, trading between two at a time."""

    def exchange(_: Array, shares: Array) -> Array:
        gains = heights - (overlaps * shares[None]).sum(1)
        worst = jnp.argmin(jnp.where(shares > 0, gains, jnp.inf))
        rises = jnp.maximum(gains - gains[worst], 0)
        bends = jnp.diagonal(overlaps) + overlaps[worst, worst] - 2 * overlaps[worst]
        amounts = jnp.where(rises < bends * shares[worst], ratio(rises, bends), shares[worst])
        best = jnp.argmax(amounts * (rises - amounts * bends / 2))
        amount = amounts[best] * (rises[best] > 0)
        return shares.at[worst].add(-amount).at[best].add(amount)

    return lax.fori_loop(0, _EXCHANGES, exchange, shares)


def proximal(
    function: Callable[[Array], tuple[Array, Array]], centre: Array, mobility: Array
) -> Bundle:
    """Minimise `function(step) + Σ (step − centre)² / 2 mobility`. It gives its slope too."""

    def add_plane(index: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        step, trials, slopes, origins, shares = state
        step *= jnp.minimum(1, lax.stop_gradient(ratio(reach, abs(step).max())))
        value, slope = function(step)
        is_sound = jnp.isfinite(value + slope.sum())
        slope = jnp.where(is_sound, slope, 0)
        trials, slopes = trials.at[index].set(step), slopes.at[index].set(slope)
        origins = origins.at[index].set(jnp.where(is_sound, value - (slope * step).sum(), -jnp.inf))
        flat = slopes.reshape(_PLANES, -1)
        overlaps = jnp.matmul(flat * mobility.reshape(1, -1), flat.T, precision="highest")
        # Where the function is not convex, a plane is trusted as little as it is wrong.
        heights = (flat * centre.reshape(1, -1)).sum(1) - abs(origins - origins[0])
        shares = _best_mixture(overlaps, jnp.nan_to_num(heights, neginf=-1e30), shares)
        pull = (shares[:, None] * flat).sum(0).reshape(centre.shape)
        return centre - mobility * pull, trials, slopes, origins, shares

    mobility, stack = (
        jnp.broadcast_to(mobility, centre.shape),
        jnp.zeros((_PLANES, *centre.shape), centre.dtype),
    )
    reach = 2 * abs(centre).max()  # of a trial: further out, a sigmoid would tell nothing of here
    first = jnp.zeros(_PLANES, centre.dtype).at[0].set(1)
    start = stack[0], stack, stack, jnp.full_like(first, -jnp.inf), first
    step, trials, _, _, shares = lax.fori_loop(0, _PLANES, add_plane, start)
    return Bundle(step, trials, shares)
