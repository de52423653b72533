"""Minimising along lines from slopes alone, and differentiating the result."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_HALVINGS = 12


def line_search(
    slope: Callable[[Array], Array], guess: Array, *, octaves: int, polish: int
) -> Array:
    """For each entry, the distance at which `slope(distance)` stops being negative.

    The bracket starts `octaves` either side of `guess` and is halved, on a log scale, down to one
    octave. `polish` steps of false position follow. A NaN slope means too far, and the result is
    0 where even the shortest distance tried was too far.
    """
    halvings = (2 * octaves - 1).bit_length()

    def next_point(step: Any, near: Array, far: Array, down: Array, up: Array) -> Array:
        share = down / (down - up)
        linear = near + (far - near) * jnp.clip(share, 0.01, 0.99)
        return jnp.where((step >= halvings) & (share < 1), linear, jnp.sqrt(near) * jnp.sqrt(far))

    def narrow(step: Any, bracket: tuple[Array, ...]) -> tuple[Array, ...]:
        near, far, down, up = bracket
        point = next_point(step, *bracket)
        value = slope(point)
        is_short = value < 0
        return (
            jnp.where(is_short, point, near),
            jnp.where(is_short, far, point),
            jnp.where(is_short, value, down),
            jnp.where(is_short, up, jnp.where(value < jnp.inf, value, jnp.nan)),
        )

    unknown = jnp.full_like(guess, jnp.nan)
    start = (guess * 2.0**-octaves, guess * 2.0**octaves, unknown, unknown)
    near, far, down, up = lax.fori_loop(0, halvings + polish, narrow, start)
    return jnp.where(down < 0, next_point(halvings, near, far, down, up), 0)


def backtrack(is_uphill: Callable[[Array], Array], step: Array) -> Array:
    """Halve each of the `[groups, outputs]` steps that goes uphill, or in the end drop it."""

    def halve(state: tuple[Any, Array, Any]) -> tuple[Any, Array, Any]:
        count, step, _ = state
        is_bad = is_uphill(step)
        shorter = jnp.where(count < _HALVINGS, step / 2, 0)
        return count + 1, jnp.where(is_bad[:, None], shorter, step), is_bad.any()

    return lax.while_loop(lambda s: s[2] & (s[0] <= _HALVINGS), halve, (0, step, True))[1]


def solve_symmetric(matrix: Array, vector: Array) -> Array:
    """A least-squares solve that is blind to the outputs' units."""
    diagonal = abs(jnp.diagonal(matrix))
    scale = jnp.where(diagonal > 0, lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1)), 0)
    scaled = matrix * scale[:, None] * scale[None]
    inverse = scaled if len(vector) == 1 else jnp.linalg.pinv(scaled, 1e-5, hermitian=True)
    return scale * (inverse * (scale * vector)[None]).sum(1)


def minimiser_shift(totals: Callable[[Array], Array], minimiser: Array, window: Array) -> Array:
    """A stand-in whose derivative is that of `minimiser`, by the implicit function theorem.

    `totals` maps `[groups, outputs]` to each group's loss. Where `window` is positive, slopes are
    averaged over that distance either side, which gives a kink a curvature.
    """
    minimiser, window = lax.stop_gradient((minimiser, window))
    axes = jnp.eye(minimiser.shape[1], dtype=minimiser.dtype)
    width = jnp.where(window > 0, window, 1)

    def slopes(at: Array) -> Array:
        def averaged(shift: Array) -> Array:
            return (totals(at + shift[None]) - totals(at - shift[None])) / (2 * shift.sum())

        is_averaged = jnp.any(window > 0)
        return lax.cond(
            is_averaged,
            lambda: lax.map(averaged, axes * width[None]).T,
            lambda: jax.grad(lambda at: totals(at).sum())(at),
        )

    def column(axis: Array) -> Array:
        return jax.jvp(slopes, (minimiser,), (jnp.broadcast_to(axis, minimiser.shape),))[1]

    curvature = lax.stop_gradient(lax.map(column, axes)).transpose(1, 0, 2)
    return -jax.vmap(solve_symmetric)(curvature, slopes(minimiser))
