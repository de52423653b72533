"""What a loss is like where training starts, judged from its behaviour and never from its name."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.control import only_if, with_tangent_of
from jaxobj._core.pytree import pytree, static
from jaxobj.data.rows import Rows
from jaxobj.steps.apart import FLAT, Apart
from jaxobj.steps.homes import choose_home
from jaxobj.steps.loss import Loss

_FLAT_ROWS = 0.01  # the share that may be flat; the leaves' guard copes with so few
_NEGLIGIBLE = 1e-3  # of the sample's own curvature
_HELPED_ROWS = 0.85  # by Markov's inequality, a Poisson loss always passes
_LOGITS = np.arange(-20, 21, 2.0)  # where a curvature's peak is looked for
_HUMP = 4  # the textbook unit of the logistic loss, in multiples of its highest curvature
_FAR = 10  # times: one output's effect on another's slope, if it sets that one's scale
_DROWNED = 100  # times: an output whose gains are this much smaller than another's gets a voice


@pytree
class Look:
    """`fit` takes it at the intercept, so a warm start finds the same."""

    trusts_newton: Array
    peak: Array  # for each output, the size of a curvature that has a bound; else NaN
    dip: Array  # for each output, the steepest downward curve of a loss that only levels off
    home: Array  # see `choose_home`
    are_tied: Array  # whether one output's slope may depend on another output
    has_scale: Array  # whether one output can scale another's slope many times over
    influence: Array | None = None  # see `Regularizers`
    is_any_size: bool = static(default=False)  # so that a curvature near 1 means nothing

    def rescaled(self, objective: Loss, margin: Array, rows: Rows, index: Array) -> "Look":
        """For a loss whose size changes from round to round, as one with shared values does."""
        apart = objective.apart(margin, rows, *objective.evaluate(margin, rows)[1:])
        peak, dip = _extremes(apart.take(index[::8]))
        return dataclasses.replace(self, peak=peak, dip=dip, is_any_size=True)


def diagonal(h: Array) -> Array:
    return jnp.diagonal(h, axis1=1, axis2=2) if h.ndim == 3 else h


def is_convex(g: Array, h: Array) -> Array:
    """Whether no row of a sample curves downwards, and nearly none has a slope but no curvature."""
    g, bend = abs(g), _NEGLIGIBLE * abs(h).mean(0, keepdims=True)
    pull = g.mean(0, keepdims=True)
    is_flat = (g > _NEGLIGIBLE * pull) & (h <= bend * (g / pull))
    return ~jnp.any(h < -bend) & (is_flat.reshape(len(g), -1).any(1).mean() <= _FLAT_ROWS)


def _newton_helps(sample: Apart, g: Array, h: Array) -> Array:
    """Whether enough rows are no worse off for taking half of their own Newton step."""
    before, after = sample.losses(), sample.moved(jnp.where(h > 0, -g / h, 0) / 2).losses()
    rounding = 16 * np.finfo(g.dtype).eps * (abs(before) + abs(before).mean())
    return (after <= before + rounding).mean() >= _HELPED_ROWS


def _bend_after(sample: Apart, shift: Array) -> tuple[Array, Array]:
    return jax.jvp(sample.slopes_after, (shift,), (jnp.ones_like(shift),))


def _mean_curvatures(sample: Apart, shifts: Array) -> Array:
    return jax.vmap(lambda shift: _bend_after(sample, shift)[1].mean(0))(shifts)


def _extremes(sample: Apart) -> tuple[Array, Array]:
    """`Look.peak` and `dip`. Unlike a mean, these do not fade as rows are fitted."""
    frozen, shifts = lax.stop_gradient(sample), jnp.asarray(_LOGITS, sample.margin.dtype)
    g, h = lax.map(lambda shift: _bend_after(frozen, shift), shifts)
    h = jnp.where(jnp.isnan(g), jnp.nan, h)
    peak, dip = h.max(0), h.min(0)
    is_level = peak <= h[len(shifts) // 2] * (1 + np.sqrt(np.finfo(h.dtype).eps))
    has_peak = jnp.all((is_level | (peak > 2 * jnp.maximum(h[0], h[-1]))) & (peak < jnp.inf), 0)
    has_peak &= peak.mean(0) > 0
    has_faded = jnp.minimum(abs(g[0]), abs(g[-1])) <= FLAT * abs(g).max(0)
    has_dip = jnp.all(has_faded & ((g >= 0).all(0) | (g <= 0).all(0)) & (dip > -jnp.inf), 0)
    is_found = jnp.stack([has_peak, has_dip])
    places = jnp.where(is_found[:, None], shifts[jnp.stack([h.argmax(0), h.argmin(0)])], 0)
    peak, dip = with_tangent_of(_mean_curvatures, jnp.stack([peak, dip]).mean(1), sample, places)
    peak *= jnp.where(dip > peak / 2, 1, _HUMP)
    dip = jnp.where(has_dip & (dip < 0), -dip, 0)
    return jnp.where(has_peak, peak, jnp.nan), dip


def _interplay(sample: Apart, g: Array, distance: Array) -> tuple[Array, Array]:
    """Move each output well to either side, and see what that does to the others' slopes."""
    outputs, reach = jnp.arange(g.shape[1]), 3 * distance

    def effect(output: Array) -> tuple[Array, Array]:
        shifts = jnp.array([1, -1])[:, None] * jnp.where(outputs == output, reach, 0)[None]
        ends = jax.vmap(lambda shift: sample.moved(shift[None]).slopes())(shifts)
        ends = jnp.where(jnp.isnan(ends), jnp.inf, ends)
        pulls, is_other = abs(ends).sum(1), outputs != output
        is_moved = ~(abs(ends - g[None]).sum(1) <= abs(g).sum(0)[None] / _FAR).all(0)
        is_scaled = pulls.max(0) > _FAR * pulls.min(0)
        return (is_other & is_moved).any(), (is_other & is_scaled).any()

    are_tied, has_scale = lax.map(effect, outputs)
    return are_tied.any(), has_scale.any()


def _influence(rows: Rows, g: Array, h: Array, trusts_newton: Array, distance: Array) -> Array:
    """Weights that keep an output in small units from being drowned in the gain."""
    largest = abs(g).max(0)
    relative = g / largest[None]
    squares, pull, bend = (rows.total(x) for x in (rows.unweighted(relative) * relative, abs(g), h))
    bend = jnp.where(trusts_newton, bend, pull / distance)
    size = squares * largest / bend * largest
    ratio = jnp.nanmax(jnp.where(size < jnp.inf, size, 0)) / size
    ramp = jnp.maximum(ratio / _DROWNED, 1) ** 4  # it soon catches up, but without a jump
    return jnp.where(ratio < jnp.inf, jnp.minimum(ratio, ramp), 1)


def look_at(rows: Rows, apart: Apart, index: Array, g: Array, h: Array) -> Look:
    """From the rows' weighted derivatives, and the sample of them at `index`."""
    extremes, is_diagonal = _extremes(apart.take(index[::8])), h.ndim == 2
    rows, sample, g, h = lax.stop_gradient((rows, apart.take(index), g, diagonal(h)))
    own_g, own_h = (rows.unweighted(x)[index] for x in (g, h))
    trusts = is_convex(own_g, own_h) & _newton_helps(sample, own_g, own_h)
    if g[0].size == 1:
        return Look(trusts, *extremes, choose_home(sample), jnp.array(False), jnp.array(False))

    def probe() -> tuple[Array, Array, Array]:
        distance = sample.typical_distance()
        return distance, *_interplay(sample, own_g, distance)

    # A sound curvature with a peak cannot run away, however a common class sways the rare ones.
    is_tame = trusts & ~jnp.isnan(extremes[0]).any()
    unprobed = jnp.ones_like(g[0]), jnp.array(True), jnp.array(False)
    distance, are_tied, has_scale = only_if(~is_tame, probe, unprobed)
    # A scale may also lie along a mixture of outputs, as a beta distribution's does.
    has_scale |= are_tied & (jnp.isnan(extremes[0]) & own_h.any(0)).any()
    trusts &= ~has_scale
    influence = _influence(rows, g, h, trusts, distance) if is_diagonal else None
    return Look(trusts, *extremes, choose_home(sample), are_tied, has_scale, influence)
