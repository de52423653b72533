"""A loss's own parameters, set to whatever is best at the current margins."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxobj._core.control import with_tangent_of
from jaxobj._core.pytree import pytree
from jaxobj._core.status import Fault, Status, flag
from jaxobj.data.rows import Rows
from jaxobj.steps.apart import FLAT
from jaxobj.steps.loss import Loss
from jaxobj.steps.overlap import Overlap
from jaxobj.steps.start import MOST_STEPS, Constants, minimise, minimiser_shift, runs_away

_OWN_ROWS = 1 / 8  # their weight, so that the held-back fifth has two thirds of the say
_SETTLED = 1e-3  # of the loss's fall so far: the most that going as far again may promise


class Learnt(NamedTuple):
    # Added to every margin. Without it, a linear term and the trees would trade a level for ever.
    level: Array
    params: dict[str, Array]


@pytree
class _Parameters(Constants):
    """The loss as a function of a flat `Learnt`. The rows' offset holds the margins."""

    like: Any  # where it starts
    tilt: Array  # a slope that is added to the loss's
    shapes: Array  # [rows, 2]: what the two levels add to each margin: 1, and the trees
    is_free: Array

    def _at(self, value: Array) -> tuple[Loss, Array]:
        start, unravel = ravel_pytree(self.like)
        levels, params = unravel(jnp.where(self.is_free, value, start))
        assert self.rows.offset is not None
        margin = self.rows.offset
        margin += (self.shapes * levels[None]).sum(1) if len(levels) else 0
        return self.objective.with_learnt(params), margin

    def losses(self, value: Array) -> Array:
        objective, margin = self._at(value)
        tilted = (self.tilt * self.is_free * (value - ravel_pytree(self.like)[0])).sum() / len(
            self.rows
        )
        return objective.row_losses(margin, self.rows) + tilted

    def slope(self, value: Array) -> Array:
        return jax.grad(lambda value: self.losses(value).sum())(value)

    def plain_slope(self, value: Array) -> Array:
        return self.slope(value)

    def slopes(self, value: Array) -> Array:
        return jax.jacfwd(self.losses)(value)

    def reach(self, value: Array) -> Array:
        slopes = self.slopes(value)
        squares = (slopes**2).sum(0)
        return jnp.where(squares > 0, abs(slopes).sum(0) / squares, 1)

    def pull(self, value: Array) -> Array:
        objective, margin = self._at(value)
        return abs(objective.slopes(margin, self.rows)).sum()


def _minimised(
    objective: Loss, params: dict[str, Array], margin: Array, trees: Array, rows: Rows,
    overlap: Overlap | None, most_steps: int,
) -> tuple[Learnt, _Parameters, Array]:  # fmt: skip
    """A parameter that rescales the labels would shrink them to fit trees that are still small.

    So it is set first, as if those could stretch, and the others after it.
    """
    rows, is_rowwise = dataclasses.replace(rows, offset=margin), objective.is_rowwise
    like = Learnt(jnp.zeros(2 * (is_rowwise and margin.ndim == 1), margin.dtype), params)
    start, unravel = ravel_pytree(like)
    tilt, is_rescaling = jnp.zeros_like(start), jnp.zeros(len(start), bool)
    is_real = (jnp.arange(len(start)) != 1) | (not len(like.level))
    if overlap is not None:
        tilt = jnp.append(like.level, overlap.credit(objective.slopes(margin, rows), rows))
        is_rescaling = is_rescaling.at[2:].set(overlap.is_rescaling)
    shapes = jnp.stack([jnp.ones_like(trees), trees - rows.mean(trees)[None]], axis=1)
    given = [_Parameters(objective, rows, like, tilt, shapes, is_real)] * 2
    if is_rowwise:
        given[1] = dataclasses.replace(
            given[0], rows=rows.sample(), shapes=shapes[rows.sample_index()]
        )
    frozen = lax.stop_gradient(given)

    def solve(turn: Array, value: Array) -> Array:
        is_free = (turn == 0) | (is_real & ~is_rescaling)
        whole, sample = (
            dataclasses.replace(x, like=unravel(value), is_free=is_free) for x in frozen
        )
        found = minimise(
            whole, sample, value, most_steps=jnp.where(turn == 0, MOST_STEPS, most_steps)
        )
        return jnp.where(is_free & is_real, found, value)

    value = lax.fori_loop(1 - is_rescaling.any(), 2, solve, lax.stop_gradient(start))
    level, params = unravel(with_tangent_of(minimiser_shift, value, *given, value, is_real))
    return Learnt(level[:1], params), frozen[0], value


def improved(
    objective: Loss, params: dict[str, Array], margin: Array, trees: Array, rows: Rows,
    is_held: Array | None, overlap: Overlap | None,
) -> Learnt:  # fmt: skip
    """One step, which is enough after one tree.

    The trees fit their own rows too well, and held-back rows worse than the truth would. So a
    spread is judged by both.
    """
    if is_held is not None and objective.is_rowwise:
        rows = rows.only(jnp.where(is_held, 1, _OWN_ROWS).astype(margin.dtype))
    return _minimised(objective, params, margin, trees, rows, overlap, 1)[0]


def first_learnt(
    objective: Loss, params: dict[str, Array], margin: Array, rows: Rows
) -> tuple[Learnt, Status]:
    """A fault names the position, among the sorted `params`, of one that has no best value.

    A likelihood may be best in a limit, as Student's is for normal noise. Then it levels off, and
    still pulls on the margins.
    """
    found, whole, value = _minimised(objective, params, margin, 0 * margin, rows, None, MOST_STEPS)
    start = ravel_pytree(whole.like)[0]
    moved, (rise, _) = value - start, whole.rise(whole.losses(start), value)
    here, beyond = whole.pull(value), whole.pull(value + moved)
    is_limit = abs(whole.slope(value) * moved).sum() <= _SETTLED * abs(rise)
    is_limit &= abs(beyond - here) < 2 * FLAT * here
    is_broken = jnp.isfinite(whole.losses(start).sum()) & ~jnp.isfinite(whole.losses(value).sum())
    distance = abs(moved) * (is_broken | (runs_away(whole, start, value) & ~is_limit))
    _, by_name = ravel_pytree(whole.like)[1](jnp.nan_to_num(distance, nan=jnp.inf))
    distances = jnp.stack([by_name[name].max() for name in sorted(params)])
    return found, flag(Fault.RUNAWAY, distances.any(), distances.argmax())
