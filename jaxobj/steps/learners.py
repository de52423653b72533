"""The step rule for learners that see only derivatives, and cannot search their leaves."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.hashing import signs
from jaxobj.data.rows import SAMPLE_SIZE, Rows
from jaxobj.steps.curvature import shape_at
from jaxobj.steps.held_back import EVIDENCE
from jaxobj.steps.look import Look, diagonal
from jaxobj.steps.loss import Loss
from jaxobj.steps.marks import held_back_blindly
from jaxobj.steps.search import Function, ratio
from jaxobj.steps.survey import Survey, as_seen

_USUAL_RATE = 0.3  # XGBoost's. Up to twice that, a stiff penalty cannot make steps grow
_DOUBT = 0.1  # not 0, since a tree cannot shrink an offset, or a column that it was not given


def _sample_index(rows: Rows) -> Array:
    """No more than there are, since CatBoost asks about one row at a time."""
    return rows.sample_index(min(len(rows), SAMPLE_SIZE))


def look_for_learners(objective: Loss, margin: Array, rows: Rows) -> Look:
    return Survey.at(objective, margin, rows, _sample_index(rows)).look()


def _stiffness(coupling: Function, margin: Array, h: Array) -> Array:
    """The most that a batch's shared values add to the rows' own curvature, as a multiple of it."""

    def power(step: Array, _: None) -> tuple[Array, Array]:
        step /= jnp.sqrt((h * step**2).sum())
        bent = jax.jvp(coupling, (margin,), (step,))[1]
        return ratio(bent, h), (bent * step).sum()

    return jnp.nan_to_num(lax.scan(power, signs(margin.shape, margin.dtype), length=4)[1][-1])


def for_learners(
    objective: Loss, look: Look, margin: Array, rows: Rows, unit: Array | None = None
) -> tuple[Array, Array, Array]:
    """The gradient and the curvature, and the unit that they are divided by."""
    own, own_rows = as_seen(objective, margin, rows)
    if own is not objective:
        look = look.rescaled(own, margin, own_rows, _sample_index(rows))
    shape = shape_at(own, look, margin, own_rows, _sample_index(rows), goes_all_the_way=True)
    if own is not objective:

        def coupling(margin: Array) -> Array:
            return objective.slopes(margin, rows) - own.slopes(margin, own_rows)

        stiffness = _stiffness(coupling, margin, diagonal(shape.h))
        shape = shape._replace(h=shape.h * jnp.maximum(1, _USUAL_RATE * stiffness))
    if unit is None:
        unit = shape.unit.min() if shape.h.ndim == 3 else shape.unit[None]
    return shape.g / unit, shape.h / unit, unit


def holding_back(g: Array, h: Array, margin: Array, rows: Rows) -> tuple[Array, Array]:
    """Derivatives through which held-back rows have the last word, for a loss with a scale.

    Those rows set each output's level. Whenever they find its departures from that level too
    large, the next tree is asked to shrink them, and the other rows are barely heard. If they are
    too few to judge, nothing moves.
    """
    is_held = held_back_blindly(rows)[:, None]

    def without_level(among: Array) -> tuple[Array, Array]:
        level = h * ratio(rows.total(among * g), rows.total(among * h))[None]
        return g - level, level

    (held_g, level), (own_g, _) = without_level(is_held), without_level(~is_held)
    departure = margin - ratio(rows.total(is_held * h * margin), rows.total(is_held * h))[None]
    excess = ratio(*(rows.total(is_held * x * departure)[None] for x in (held_g, h * departure)))
    g = level + jnp.where(excess > 0, excess * h * departure + _DOUBT * own_g, own_g)
    can_judge = rows.total(is_held * (h > 0) * 1.0)[None] > EVIDENCE
    return (~is_held & can_judge) * g, ~is_held * h
