"""Where training starts: the constant margin that minimises the loss, if there is one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.control import only_if, with_tangent_of
from jaxobj._core.pytree import pytree
from jaxobj.data.rows import SAMPLE_SIZE, Rows
from jaxobj.steps.apart import FLAT, WINDOW
from jaxobj.steps.homes import label_margins
from jaxobj.steps.loss import Loss
from jaxobj.steps.search import (
    Function,
    any_scale,
    backtrack,
    is_smooth,
    line_search,
    solve_symmetric,
)

MOST_STEPS = 50
_NEWTON_RUN = 8  # far out on an exponential, Newton's steps all succeed, and all are short
_LABELS_TRIED = 128
_FADED = 1e-6  # of the slope at the start: how near a minimum at infinity counts as reached
_SPREADS = 1, 0.4, 2  # typical distances that twins are parted by; the best valley is kept
_ALIKE = 1e-3  # the relative difference within which two outputs are twins


@pytree
class Constants:
    """The loss as a function of a constant margin, which is flat here whatever its `like` is."""

    objective: Loss
    rows: Rows
    like: Array

    def margin(self, value: Array) -> Array:
        return self.rows.at_constant(value.reshape(self.like.shape))

    def losses(self, value: Array) -> Array:
        return self.objective.row_losses(self.margin(value), self.rows)

    def slopes(self, value: Array) -> Array:
        return self.objective.slopes(self.margin(value), self.rows).reshape(len(self.rows), -1)

    def slope(self, value: Array) -> Array:
        return self.rows.total(self.slopes(value))

    def plain_slope(self, value: Array) -> Array:
        """Less exact than `slope`, and quicker to differentiate."""
        return self.slopes(value).sum(0)

    def rise(self, before: Array, value: Array) -> tuple[Array, Array]:
        """How much higher the loss is than `before`, and how much of that may be rounding."""
        after = self.losses(value)
        noise = 8 * np.finfo(value.dtype).eps * abs(before) * (after != before)
        rise, noise = self.rows.total(jnp.stack([after - before, noise], axis=1))
        return jnp.where(jnp.isfinite(rise), rise, jnp.where(rise == -jnp.inf, -1, jnp.inf)), noise

    def turning_point(self, value: Array, g: Array, downhill: Array, *, as_one: bool) -> Array:
        """The step to where the slope turns or fades: along `downhill`, or each output's own."""

        def slope(distance: Array) -> Array:
            each = downhill * (self.slope(value + downhill * distance) - _FADED * g)
            return each.sum(keepdims=True) if as_one else each

        guess = jnp.ones(1 if as_one else len(value), value.dtype)
        return downhill * line_search(slope, guess, octaves=any_scale(guess), polish=12)

    def searched(self, value: Array, g: Array, downhill: Array, before: Array) -> Array:
        def is_uphill(step: Array) -> Array:
            return jnp.greater(*self.rise(before, value + step[0]))[None]

        return backtrack(is_uphill, self.turning_point(value, g, downhill, as_one=True)[None])[0]

    def reach(self, value: Array) -> Array:
        margin = self.margin(value)
        apart = self.objective.apart(
            margin, self.rows, *self.objective.evaluate(margin, self.rows)[1:]
        )
        return apart.typical_distance().ravel()


def _jacobian(slope: Function, value: Array) -> Array:
    """A column at a time, since each holds a number for every row and output."""
    axes = jnp.eye(len(value), dtype=value.dtype)
    return lax.map(lambda axis: jax.jvp(slope, (value,), (axis,))[1], axes)


def _best_guess(sample: Constants, start: Array) -> Array:
    """`start`, or a label that does better: a non-convex loss has many valleys."""
    zero = sample.margin(0 * start)
    tried = max(2, _LABELS_TRIED * SAMPLE_SIZE // max(len(zero), SAMPLE_SIZE))
    labels = [(x - zero)[:: -(-len(x) // tried)] for x in label_margins(sample.rows.y, zero)]
    guesses = jnp.concatenate([start[None], *(x.reshape(len(x), -1) for x in labels)])
    losses = jax.vmap(lambda guess: sample.losses(guess).sum())(guesses)
    are_finite = jnp.isfinite(losses) & jnp.isfinite(guesses).all(1)  # log(0) can have a loss
    return guesses[jnp.argmin(jnp.where(are_finite, losses, jnp.inf))]


def _direction(
    whole: Constants, sample: Constants, value: Array, g: Array, are_tied: Array
) -> Array:
    """A way down that needs no curvature, and is blind to the outputs' units."""
    if len(g) == 1:
        return -jnp.sign(g)

    def cautious() -> Array:  # a wild trial of one output would hide the others' slopes
        pull = whole.rows.total(abs(whole.slopes(value)))
        return -g / jnp.where(pull > 0, pull, 1) * sample.reach(value)

    return lax.cond(
        are_tied, cautious, lambda: whole.turning_point(value, g, -jnp.sign(g), as_one=False)
    )


def minimise(
    whole: Constants,
    sample: Constants,
    guess: Array,
    project: Function = lambda step: step,
    most_steps: Array | int = MOST_STEPS,
) -> Array:
    """Newton's method for as long as it keeps its promises, and a line search when it does not."""
    scale = whole.rows.total_weight() / sample.rows.total_weight()

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, stalls, value = state
        before, g = whole.losses(value), project(whole.slope(value))
        hessian = scale * _jacobian(sample.plain_slope, value)
        step = -project(solve_symmetric(hessian, g))
        promised, (rise, noise) = -(g * step).sum() / 2, whole.rise(before, value + step)
        has_newton = (promised > 0) & (promised < jnp.inf) & ((step != 0) | (g == 0)).all()
        is_kept = has_newton & (abs(rise + promised) <= promised / 2 + noise)
        is_kept &= (promised <= noise) | (count % _NEWTON_RUN != _NEWTON_RUN - 1)

        def search() -> tuple[Array, Array, Array]:
            are_tied = jnp.any(hessian != jnp.diag(jnp.diagonal(hessian)))
            other = functools.partial(_direction, whole, sample, value, g, are_tied)
            downhill = only_if(~has_newton | (count % 2 == 0), other, step)  # the two take turns
            found = whole.searched(value, g, project(downhill), before)
            return found, *whole.rise(before, value + found)

        step, rise, noise = only_if(~is_kept, search, (step, rise, noise))
        return count + 1, jnp.where(rise < -noise, 0, stalls + 1), value + step

    def is_unfinished(state: tuple[Array, Array, Array]) -> Array:
        return (state[0] < most_steps) & (state[1] < 2)

    return lax.while_loop(is_unfinished, improve, (jnp.int32(0), jnp.int32(0), guess))[2]


def _twins(g: Array, value: Array) -> Array:
    """`[outputs, outputs]`: which have the same value, and the same slope in every row."""
    mark = (g * jnp.sin(jnp.arange(len(g), dtype=g.dtype) ** 2)[:, None]).sum(0)
    marks = jnp.stack([mark, abs(g).sum(0), value])
    are_alike = (abs(marks[:, None] - marks[:, :, None]) <= _ALIKE * abs(marks)[:, None]).all(0)
    return are_alike | jnp.eye(len(value), dtype=bool)


def _off_the_saddle(whole: Constants, sample: Constants, guess: Array) -> Array:
    """A mixture's components start as twins, which no step could part.

    So they first move as one, while their shares, which have no slope until then, stay still. Then
    they are spread over a typical distance, and everything moves.
    """
    if len(guess) == 1:
        return minimise(whole, sample, guess)
    g, order = sample.slopes(guess), jnp.arange(len(guess))
    pull, least = abs(g).mean(0), 8 * np.finfo(g.dtype).eps
    twins = _twins(g, guess) & (pull > least)[None]
    twins &= twins.sum(1, keepdims=True) > 1
    twins |= jnp.diag(pull > least * jnp.maximum(1, abs(sample.losses(guess)).mean()))
    as_one = twins / jnp.maximum(twins.sum(1, keepdims=True), 1).astype(g.dtype)
    ranks = (as_one * jnp.sign(order[:, None] - order[None])).sum(1)
    has_twins, spreads = ranks.any(), jnp.asarray(_SPREADS, g.dtype)

    def attempt(count: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        def project(step: Array) -> Array:
            return jnp.where(has_twins & (count == 0), (as_one * step[None]).sum(1), step)

        saddle, best = state
        parted = only_if(
            count > 0, lambda: spreads[count - 1] * ranks * sample.reach(saddle), 0 * saddle
        )
        found = minimise(whole, sample, saddle + parted, project)
        is_better = (count < 2) | jnp.less(*whole.rise(whole.losses(best), found))
        return jnp.where(count == 0, found, saddle), jnp.where(is_better, found, best)

    return lax.fori_loop(0, 1 + has_twins * len(spreads), attempt, (guess, guess))[1]


def runs_away(whole: Constants, start: Array, value: Array) -> Array:
    """For each output, whether the loss never comes back up beyond `value`, alone or with all."""
    before, outputs = whole.losses(value), jnp.arange(len(value))
    faded = _FADED * whole.rows.total(abs(whole.slopes(start)))

    def is_outside(step: Array) -> Array:  # of the loss's domain
        return ~jnp.isfinite(whole.losses(value + step[0]).sum())[None]

    def beyond(output: Array) -> Array:
        moves = (outputs == output) | (output == len(value))
        step = backtrack(is_outside, jnp.where(moves, value - start, 0)[None])[0]
        rise, noise = whole.rise(before, value + step)
        turns = (step * whole.slope(value + step)).sum() > (abs(step) * faded).sum()
        return (rise <= noise) & ~turns

    found = lax.map(beyond, jnp.arange(len(value) + (len(value) > 1)))
    return (value != start) & (found[: len(value)] | found[-1])


def _short_of_infinity(whole: Constants, start: Array, value: Array, is_endless: Array) -> Array:
    """If all rows pull one way, go until the pull fades. If not, stay where each can be heard."""
    value = jnp.where(is_endless, start, value)
    slopes = whole.slopes(value)
    g = whole.rows.total(slopes)
    downhill = -jnp.sign(g) * (is_endless & ~(slopes * jnp.sign(g)[None] < 0).any(0))

    def slope(distance: Array) -> Array:
        return downhill * whole.slope(value + downhill * distance) + _FADED * abs(g)

    distance = line_search(slope, jnp.ones_like(g), octaves=any_scale(g), polish=4)
    far = value + jnp.where(slope(2 * distance) >= 0, downhill * distance, 0)
    pull, before = (whole.rows.total(abs(x)) for x in (whole.slopes(far), slopes))
    silences_another = jnp.any((downhill == 0) & (pull < FLAT * before))
    return jnp.where(silences_another, value, far)


def minimiser_shift(whole: Constants, sample: Constants, value: Array, is_minimum: Array) -> Array:
    """A stand-in whose derivative is the minimiser's, by the implicit function theorem."""
    sample, value = lax.stop_gradient((sample, value))
    windows = jnp.diag(WINDOW * sample.reach(value))

    def averaged(at: Array) -> Array:
        def difference(window: Array) -> Array:
            rise = whole.rows.total(whole.losses(at + window) - whole.losses(at - window))
            return rise / (2 * window.sum())

        return lax.map(difference, windows)

    exact, around = _jacobian(whole.slope, value), _jacobian(averaged, value)
    use_exact = is_smooth(jnp.diagonal(exact), jnp.diagonal(around)).all()
    curvature = lax.stop_gradient(jnp.where(use_exact, exact, around))
    curvature = jnp.where(is_minimum[None] & is_minimum[:, None], curvature, 0)
    return -solve_symmetric(curvature, jnp.where(use_exact, whole.slope(value), averaged(value)))


def best_constant(objective: Loss, rows: Rows, start: Array, few: Rows) -> Array:
    """For a loss whose curvature a `few` of the rows can stand for."""
    given = Constants(objective, rows, start), Constants(objective, few, start)
    (whole, sample), origin = lax.stop_gradient(given), start.ravel()
    value = _off_the_saddle(whole, sample, _best_guess(sample, origin))
    is_endless = runs_away(whole, origin, value)
    short = functools.partial(_short_of_infinity, whole, origin, value, is_endless)
    value = only_if(is_endless.any(), short, value)
    return with_tangent_of(minimiser_shift, value, *given, value, ~is_endless).reshape(start.shape)


def _has_slope(whole: Constants, value: Array) -> Array:
    """For each output, whether the rows' slopes add up to more than rounding."""
    slopes = whole.slopes(value)
    g, size = whole.rows.total(slopes), whole.rows.total(abs(slopes))
    return (abs(g) > np.sqrt(np.finfo(g.dtype).eps) * size) | (size == 0)


def best_shared_constant(objective: Loss, rows: Rows, start: Array) -> Array:
    """For a loss of the whole batch. It stays at `start` if no level is better than another."""
    whole = lax.stop_gradient(Constants(objective, rows, start))
    has_slope = _has_slope(whole, start.ravel()).any()
    return only_if(has_slope, lambda: best_constant(objective, rows, start, rows), start)


def best_level(objective: Loss, rows: Rows, start: Array) -> Array:
    """For one output of any loss. It stays at `start` if only differences between rows count."""
    given = Constants(objective, rows, start)
    whole, origin = lax.stop_gradient(given), start.ravel()
    before, g = whole.losses(origin), whole.slope(origin)

    def search() -> tuple[Array, Array]:
        value = origin + whole.searched(origin, g, -jnp.sign(g), before)
        is_minimum = ~runs_away(whole, origin, value)
        return jnp.where(is_minimum, value, origin), is_minimum

    has_slope = _has_slope(whole, origin)[0]
    value, is_minimum = only_if(has_slope, search, (origin, jnp.array([False])))
    return with_tangent_of(minimiser_shift, value, given, given, value, is_minimum).reshape(
        start.shape
    )
