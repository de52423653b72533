"""Minimising along lines from slopes alone, and differentiating the result."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj.kernels.formulae import divide

_HALVINGS = 12

Function = Callable[[Array], Array]


def any_scale(like: Array) -> int:
    """The octaves either side of 1 that a search with no better guess covers."""
    return jnp.finfo(like.dtype).maxexp // 2


def ratio(a: Array, b: Array) -> Array:
    """0 unless `b` is positive."""
    return divide(a, b, b > 0)


def line_search(slope: Function, guess: Array, *, octaves: int, polish: int) -> Array:
    """For each entry, the distance at which `slope(distance)` stops being negative.

    The bracket starts `octaves` either side of `guess` and is halved, on a log scale, down to one
    octave. `polish` steps of false position follow. A NaN slope means too far, and the result is
    0 where even the shortest distance tried was too far.
    """
    halvings = (2 * octaves - 1).bit_length()

    def next_point(step: Array | int, near: Array, far: Array, down: Array, up: Array) -> Array:
        share = down / (down - up)
        # Beside an exponential wall false position crawls, so its first steps keep to the middle.
        edge = 0.25 ** (step - halvings + 1.0)
        linear = near + (far - near) * jnp.clip(share, edge, 1 - edge)
        return jnp.where((step >= halvings) & (share < 1), linear, jnp.sqrt(near) * jnp.sqrt(far))

    def narrow(step: Array, bracket: tuple[Array, ...]) -> tuple[Array, ...]:
        near, far, down, up = bracket
        point = next_point(step, *bracket).astype(guess.dtype)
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
    return jnp.where(down < 0, next_point(100, near, far, down, up), 0)


def backtrack(is_uphill: Function, step: Array) -> Array:
    """Halve each of the `[groups, outputs]` steps that goes uphill, or in the end drop it."""

    def halve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, step, _ = state
        is_bad = is_uphill(step)
        shorter = jnp.where(count < _HALVINGS, step / 2, 0)
        return count + 1, jnp.where(is_bad[:, None], shorter, step), is_bad.any()

    start = jnp.int32(0), step, jnp.array(True)
    return lax.while_loop(lambda s: s[2] & (s[0] <= _HALVINGS), halve, start)[1]


def solve_symmetric(matrix: Array, vector: Array) -> Array:
    """A least-squares solve, blind to the outputs' units, that takes any curvature as positive."""
    diagonal = abs(jnp.diagonal(matrix))
    scale = jnp.where(diagonal > 0, lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1)), 0)
    scaled = matrix * scale[:, None] * scale[None]
    if len(vector) == 1:
        return scale**2 * vector
    sizes, axes = jnp.linalg.eigh(scaled)
    is_real = abs(sizes) > 1e-5 * abs(sizes).max()
    along = (axes * (scale * vector)[:, None]).sum(0) / jnp.where(is_real, abs(sizes), jnp.inf)
    return scale * (axes * along[None]).sum(1)


def is_smooth(curvature: Array, averaged: Array) -> Array:
    """Whether a loss bends at a point about as it does around it. Near a kink it does not."""
    return curvature > averaged / 2


def root_shift(slope: Function, averaged: Function, root: Array) -> Array:
    """A stand-in whose derivative is that of `root`, by the implicit function theorem.

    Each entry of `slope(root)` is 0, and follows only its own entry of `root`, or else all move as
    one. `averaged` is the same slope over a short window, which gives a kink a curvature.
    """
    root = lax.stop_gradient(root)
    exact, around = (jax.jvp(f, (root,), (jnp.ones_like(root),)) for f in (slope, averaged))
    use_exact = is_smooth(exact[1], around[1])
    value, curvature = (jnp.where(use_exact, *pair) for pair in zip(exact, around, strict=True))
    curvature = lax.stop_gradient(curvature)
    return -value * jnp.where(curvature > 0, 1 / curvature, 0)
