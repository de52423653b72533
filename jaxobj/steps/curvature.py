"""Which gradient and curvature shape a tree."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.control import only_if, with_tangent_of
from jaxobj.data.rows import Rows
from jaxobj.steps.apart import Apart, without_cusps
from jaxobj.steps.homes import homes
from jaxobj.steps.look import Look, diagonal, is_convex
from jaxobj.steps.loss import Loss
from jaxobj.steps.units import newton_unit, secant_unit

_SPANS = 0.3, 1.0  # typical distances: one finds the rows near a kink, and one crosses a thin tail
_WALL = 32  # times a typical row's curvature: the most that a steep wall nearby may add


class Shape(NamedTuple):
    """What a tree is grown on."""

    g: Array
    h: Array
    is_true: Array  # whether `h` is the loss's own curvature, and not a secant
    reach: Array  # for each output, the distance that a secant spans
    unit: Array  # for each output


def _across(rows: Apart, reach: Array, is_usable: Array) -> Array:
    """The change in slope over each span either side, of which the greatest counts."""
    spans = jnp.asarray(_SPANS, reach.dtype)

    def slopes_after(span: Array) -> Array:
        return rows.slopes_after(jnp.where(is_usable, span * reach, 0)) / (2 * span * reach)

    return functools.reduce(jnp.maximum, (slopes_after(s) + slopes_after(-s) for s in spans))


def _secant(rows: Apart, index: Array, *, goes_all_the_way: bool) -> tuple[Array, Array, Array]:
    """Each row's unweighted slope and a positive curvature, and the typical distance.

    The curvature is the change in slope around the row or, if more, what makes its Newton step as
    long as that distance. With `goes_all_the_way`, a row that is further from its own minimum may
    step right up to it.
    """
    typical, g = rows.take(index).typical_distance(), rows.slopes()
    reach = longest = typical[None]
    if goes_all_the_way:
        longest = jnp.maximum(rows.distances(256 * reach, octaves=9, polish=1), reach)
    across = _across(*lax.stop_gradient((rows, reach)), jnp.array(True))
    is_finite = jnp.isfinite(across)  # an overflow would spoil every derivative under `grad`
    across = with_tangent_of(_across, across, rows, reach, is_finite)
    steepest = _WALL * jnp.maximum(abs(g), abs(g[index]).mean(0)[None]) / reach
    across = jnp.minimum(jnp.where(is_finite, across, 0), steepest)
    return g, jnp.maximum(abs(g) / longest, across), typical


def true_shape(objective: Loss, look: Look, margin: Array, rows: Rows, index: Array) -> Shape:
    """The loss's own derivatives, whether or not they describe it. `index` samples the rows."""
    g, h = without_cusps(*objective.evaluate(margin, rows))
    is_true = look.trusts_newton & is_convex(*lax.stop_gradient((g[index], diagonal(h)[index])))
    h = h if h.ndim == 3 else jnp.where(h < 0, 0, h)
    return Shape(g, h, is_true, jnp.ones_like(look.peak), newton_unit(look, rows, g, diagonal(h)))


def shape_at(
    objective: Loss, look: Look, margin: Array, rows: Rows, index: Array, *,
    goes_all_the_way: bool = False,
) -> Shape:  # fmt: skip
    """The true curvature if it describes the loss, and else a secant."""
    true = true_shape(objective, look, margin, rows, index)

    def secant() -> Shape:
        apart = objective.apart(margin, rows, true.g, true.h)
        apart = dataclasses.replace(apart, home=homes(apart.y, margin, look.home))
        g, h, reach = _secant(apart, index, goes_all_the_way=goes_all_the_way)
        g, h = rows.weighted(g), rows.weighted(h)
        unit = secant_unit(look, rows, g, h)
        return Shape(g, jax.vmap(jnp.diag)(h) if true.h.ndim == 3 else h, true.is_true, reach, unit)

    return only_if(~true.is_true, secant, true)
