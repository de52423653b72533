"""Choosing the rounds, their rate and the level, by a quick trial without a fifth of the rows.

What matters most is the *length* of training: the rounds times their rate. The trial finds it at a
high rate, and the fit then covers it in smaller steps, with every row.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.control import in_any_member, only_if
from jaxobj._core.programs import program
from jaxobj.boosting.bar import Bar
from jaxobj.boosting.loop import Runner, traced_round
from jaxobj.boosting.rates import Rates
from jaxobj.boosting.rounds import Problem, Progress
from jaxobj.data.rows import Rows
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.steps.level import level_shift
from jaxobj.steps.marks import BUCKETS, bucket_of, fifths, heavy_buckets
from jaxobj.steps.units import count_of
from jaxobj.trees.sums import leaf_sums

_TRIAL_RATE = 0.3
_CHECKS = np.array([0, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64, 91, 128, 181, 256], np.int32)
_PATIENCE = 2  # checks, which doubles the rounds
_FIRST_VERDICT = 4  # the check before which the trial never ends
_LONGER = 1.25  # since more rows and smaller steps both overfit later
_ROUNDS_AT_RATE_ONE = 2500  # a longer fit takes both more rounds and larger steps
_LEAST_ROWS = 20  # held out; fewer could not tell one length from another
# Too short is worse than too long, so this check stands in then, and up to it two heavy rows
# cannot end the trial.
_UNJUDGED = 9
# As a scale sharpens, a rare row in a thin tail costs ever more, and a few judges may have none.
_ROWS_FOR_A_ROUND = 5  # held out, for each round of the trial, with such a tail
_ALWAYS_SAFE = 7  # the check that it may reach however few they are
_THIN = 0.1  # one row's share of the cost of ignoring the features, which shows such a tail

_LENGTHS = _LONGER * _TRIAL_RATE * np.maximum(_CHECKS, 1)
_ROUNDS = np.ceil(np.sqrt(_ROUNDS_AT_RATE_ONE * _LENGTHS)).astype(np.int32)
MOST_ROUNDS = int(_ROUNDS[-1])


class _Judges(NamedTuple):
    rows: Rows
    buckets: Array  # in which copies of a row count as one
    is_heavy: Array  # for each bucket
    last_safe_check: Array  # with a thin tail
    is_held: Array
    may_lift: Array  # whether they set the level; see `level_shift`


class _Standing(NamedTuple):
    check: Array  # the next one
    chosen: Array
    margin: Array  # at the chosen check
    losses: Array  # the judges', at the best check
    is_over: Array


@program
def _without_a_fifth(
    problem: Problem, progress: Progress
) -> tuple[Rows, Array, _Judges, _Standing]:
    """The rows that train and their losses, the others, and the standing at first."""
    rows, losses = problem.rows, progress.position.losses
    assert problem.smoothing is not None
    assert problem.plan is not None
    marks, look = problem.smoothing.marks, problem.plan.look
    is_held = fifths(rows, marks) == 1  # the first may be held back already
    training, held = (rows.only(x.astype(losses.dtype)) for x in (~is_held, is_held))
    is_over = (count_of(held) < _LEAST_ROWS) | progress.is_stopped
    first_losses = jnp.where(is_held, losses, 0)
    chosen = jnp.where(look.has_scale, _ALWAYS_SAFE, _UNJUDGED).astype(jnp.int32) * is_over
    standing = _Standing(
        jnp.int32(1), chosen, progress.position.margin(rows), first_losses, is_over
    )
    count = jnp.minimum(count_of(held), held.counts().sum())
    can_judge = (_ROWS_FOR_A_ROUND * _CHECKS[:-1] < count) | ~look.has_scale
    last_safe = jnp.maximum(can_judge.sum(), _ALWAYS_SAFE)
    # Tied outputs cannot be searched alone, and a lift could exceed `max_delta_step`.
    may_lift = ~(is_over | look.trusts_newton | look.are_tied | (problem.rules.max_delta_step > 0))
    may_lift &= problem.smoothing.lift is not None
    is_heavy = heavy_buckets(marks, held)[:, None]
    judges = _Judges(held, bucket_of(marks), is_heavy, last_safe, is_held, may_lift)
    return training, jnp.where(is_held, 0, losses), judges, standing


@program
def _lift(objective: RowLoss, rows: Rows, held: _Judges, standing: _Standing) -> Array:
    return level_shift(objective, standing.margin, rows, held.is_held, held.buckets)


def _has_thin_tail(objective: RowLoss, held: _Judges, margin: Array, losses: Array) -> Array:
    """At the mean margin, the scale is as sharp as ever and each row is an outlier."""
    rows = held.rows
    blind = objective.row_losses(rows.at_constant(rows.mean(margin)), rows)
    costs = leaf_sums(blind - losses, held.buckets, BUCKETS, rows.shards)
    return ~(costs.max() <= _THIN * abs(costs).sum())


@program
def _judged(objective: RowLoss, held: _Judges, progress: Progress, before: _Standing) -> _Standing:
    """The rows that are held out have weight 0, so the rounds have kept their margins too."""
    objective = objective.with_learnt(progress.learnt)
    margin = progress.position.margin(held.rows)
    losses = objective.row_losses(margin, held.rows)
    # Row by row, so that an outlier's size cannot drown the change.
    rises = leaf_sums(losses - before.losses, held.buckets, BUCKETS, held.rows.shards)
    check, is_on = before.check, ~before.is_over & ~progress.is_stopped
    doubt = 2 * jnp.where(held.is_heavy & (check <= _UNJUDGED), rises, 0).max()
    chosen = jnp.where(is_on & (rises.sum() < doubt), check, before.chosen)
    is_stale = (check - chosen >= _PATIENCE) & (check >= _FIRST_VERDICT)
    is_over = ~is_on | is_stale | (check == len(_CHECKS) - 1)
    if (trees := progress.position.trees).ndim > 1:
        own = trees + progress.position.intercept[None]
        is_over |= (check >= held.last_safe_check) & _has_thin_tail(objective, held, own, losses)
    margin = jnp.where(chosen == check, margin, before.margin)
    losses = jnp.where(is_on & (rises.sum() < 0), losses, before.losses)
    return _Standing(check + 1, chosen, margin, losses, is_over)


def _at_rate(problem: Problem, rate: Array | np.ndarray | float) -> Problem:
    table = jnp.asarray if isinstance(rate, Array) else np.asarray
    return dataclasses.replace(
        problem, rates=Rates(jax.device_put(table(rate, problem.rates.table.dtype)))
    )


def _set_up(problem: Problem, progress: Progress) -> tuple[Problem, Progress, _Judges, _Standing]:
    training, losses, held, standing = _without_a_fifth(problem, progress)
    problem = dataclasses.replace(_at_rate(problem, _TRIAL_RATE), rows=training)
    position = progress.position._replace(losses=losses)
    return problem, dataclasses.replace(progress, position=position), held, standing


def tried(problem: Problem, progress: Progress, bar: Bar) -> tuple[Problem, int]:
    """A known problem with what the trial chose, and its rounds."""
    trial, progress, held, standing = _set_up(problem, progress)
    runner = Runner(trial, progress, bar)
    for rounds in np.diff(_CHECKS).tolist():
        if jax.device_get(standing.is_over):
            break
        progress, _ = runner.run(progress, rounds)
        standing = _judged(problem.objective, held, progress, standing)
    chosen, may_lift = jax.device_get((standing.chosen, held.may_lift))
    lift = _lift(problem.objective, problem.rows, held, standing) if may_lift else None
    rounds = int(_ROUNDS[chosen])
    return _with_choices(problem, rounds, lift), rounds


@program
def _traced_choices(problem: Problem, progress: Progress) -> tuple[Array, Array | None]:
    whole, progress = lax.stop_gradient((problem, progress))
    problem, progress, held, standing = _set_up(whole, progress)

    def next_check(carry: tuple[Progress, _Standing]) -> tuple[Progress, _Standing]:
        progress, standing = carry
        rounds = jnp.diff(_CHECKS)[standing.check - 1]
        progress = lax.fori_loop(0, rounds, lambda _, x: traced_round(problem, x)[0], progress)
        return progress, _judged(problem.objective, held, progress, standing)

    _, standing = lax.while_loop(
        lambda carry: in_any_member(~carry[1].is_over), next_check, (progress, standing)
    )
    lift = whole.smoothing and whole.smoothing.lift
    if lift is not None:
        found = functools.partial(_lift, whole.objective, whole.rows, held, standing)
        lift = only_if(held.may_lift, found, lift)
    return jnp.asarray(_ROUNDS)[standing.chosen], lift


def traced_tried(problem: Problem, progress: Progress) -> Problem:
    """Like `tried`, under a trace."""
    rounds, lift = _traced_choices(problem, progress)
    return dataclasses.replace(_with_choices(problem, rounds, lift), last_round=rounds)


def _with_choices(problem: Problem, rounds: Array | int, lift: Array | None) -> Problem:
    if lift is not None and problem.smoothing is not None:
        problem = dataclasses.replace(problem, smoothing=problem.smoothing._replace(lift=lift))
    rates = np.arange(MOST_ROUNDS + 1) / _ROUNDS_AT_RATE_ONE  # a trace would divide in float32
    return _at_rate(problem, (jnp.asarray(rates) if isinstance(rounds, Array) else rates)[rounds])
