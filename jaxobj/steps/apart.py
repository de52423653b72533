"""Each row as a problem of its own: its slope, and how far it is from its own minimum."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import along_rows
from jaxobj._core.control import with_tangent_of
from jaxobj._core.pytree import pytree
from jaxobj._core.types import PyTree
from jaxobj.data.rows import Rows
from jaxobj.steps.search import Function, any_scale, line_search, root_shift

FLAT = 0.05  # a slope that has fallen to this share has levelled off, as at a minimum
WINDOW = 0.05  # the share of a typical distance that `grad` averages a kink over
_WILD = 20  # times the mean: at most one row in this many can be so far out


def without_cusps(losses: Array, g: Array, h: Array) -> tuple[Array, Array]:
    """Zero for the infinite derivatives that a loss such as |error|^1.5 has at a perfect fit."""
    g = jnp.where(along_rows(losses == 0, g) & ~jnp.isfinite(g), 0, g)
    return g, jnp.where(jnp.isfinite(h), h, 0)


@pytree
class Apart:
    """Nothing here is weighted. Shifts and results have the margin's shape."""

    loss: Callable[[Array, PyTree], Array]  # a pytree
    margin: Array
    y: PyTree
    home: Array | None = None  # where each row's loss may be lowest; see `homes`

    def take(self, index: Array) -> "Apart":
        return Apart(self.loss, *jax.tree.map(lambda x: x[index], (self.margin, self.y, self.home)))

    def moved(self, shift: Array) -> "Apart":
        return dataclasses.replace(self, margin=self.margin + shift)

    def losses(self) -> Array:
        return jax.vmap(self.loss)(self.margin, self.y)

    def slopes(self) -> Array:
        """The gradient, for a search. It is NaN wherever the loss is.

        Where a bounded loss has levelled off, and would be lower at the row's home, the slope of
        the chord to there stands in. That never happens to a convex loss.
        """

        def row(margin: Array, y: PyTree, home: Array | None) -> Array:
            loss, g = jax.value_and_grad(self.loss)(margin, y)
            g = without_cusps(loss, g, g)[0].reshape(g.shape)
            if home is not None:
                drop, gap = loss - lax.stop_gradient(self.loss(home, y)), margin - home
                is_stranded = abs(g * gap).sum() < FLAT * drop
                is_stranded &= (drop > FLAT**2 * abs(loss)) & (drop < jnp.inf)
                drop, gap = jnp.where(is_stranded, drop, 0), jnp.where(is_stranded, gap, 1)
                g = jnp.where(is_stranded, drop / (gap**2).sum() * gap, g)
            return jnp.where(jnp.isnan(loss), jnp.nan, g)

        return jax.vmap(row)(self.margin, self.y, self.home)

    def each_alone(self, measure: Callable[["Apart"], Array], shift: Array) -> Array:
        """`measure`, of each row or of each entry, after each output has moved by itself."""
        if self.margin.ndim == 1:
            return measure(self.moved(shift))

        def one(output: Array) -> Array:
            is_own = jnp.arange(self.margin.shape[1]) == output
            values = measure(self.moved(jnp.where(is_own[None], shift, 0)))
            return values if values.ndim == 1 else values[:, output]

        return lax.map(one, jnp.arange(self.margin.shape[1])).T

    def slopes_after(self, shift: Array) -> Array:
        return self.each_alone(Apart.slopes, shift)

    def distances(self, guess: Array, *, octaves: int, polish: int) -> Array:
        """How far each output is from where its slope levels off."""
        frozen, guess = lax.stop_gradient((self, jnp.broadcast_to(guess, self.margin.shape)))
        g = frozen.slopes()
        distance = line_search(
            lambda distance: _slope_along(frozen, g, distance),
            guess,
            octaves=octaves,
            polish=polish,
        )
        distance = jnp.where(distance < guess * 2.0 ** (octaves - 1), distance, 0)
        return with_tangent_of(_distance_shift, distance, self, distance)

    def typical_distance(self) -> Array:
        """For each output, how far a typical row with a slope is from its own minimum.

        The mean is taken of square roots, so that near fits do not decide it, and without outliers.
        """
        guess = jnp.ones((), self.margin.dtype)
        distance = self.distances(guess, octaves=any_scale(guess), polish=5)
        root = jnp.sqrt(jnp.where(distance > 0, distance, 1))
        mean = jnp.full_like(root[0], jnp.inf)
        for _ in range(3):
            counts = (distance > 0) & (root < _WILD * mean[None])
            mean = (counts * root).sum(0) / jnp.maximum(counts.sum(0), 1)
        return jnp.where(mean > 0, mean**2, 1)


def _slope_along(rows: Apart, g: Array, distance: Array) -> Array:
    downhill = -jnp.sign(g)
    return downhill * rows.slopes_after(downhill * distance) + FLAT * abs(g)


def _distance_shift(rows: Apart, distance: Array) -> Array:
    g, distance = rows.slopes(), lax.stop_gradient(distance)
    downhill, window = -jnp.sign(g), WINDOW * distance

    def averaged(at: Array) -> Array:
        ends = [rows.each_alone(Apart.losses, downhill * (at + s * window)) for s in (1, -1)]
        return (ends[0] - ends[1]) / jnp.where(window > 0, 2 * window, 1) + FLAT * abs(g)

    return (distance > 0) * root_shift(lambda at: _slope_along(rows, g, at), averaged, distance)


def shared_distance(slopes: Function, margin: Array, rows: Rows, g: Array) -> Array:
    """Margins may be in any unit, so move them all downhill until that stops helping."""
    downhill = -jnp.sign(g)

    def slope(distance: Array) -> Array:
        return rows.total(downhill * slopes(margin + distance * downhill) + FLAT * abs(g)).sum()

    distance = line_search(slope, jnp.ones((), g.dtype), octaves=any_scale(g), polish=2)
    return jnp.where((distance > 0) & (distance < 2.0 ** (any_scale(g) - 1)), distance, 1)
