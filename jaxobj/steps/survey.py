"""One evaluation of a loss, from which it is both checked and judged."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.data.rows import Rows
from jaxobj.steps.anchor import anchor
from jaxobj.steps.apart import Apart, without_cusps
from jaxobj.steps.look import Look, look_at
from jaxobj.steps.loss import Loss


def as_seen(objective: Loss, margin: Array, rows: Rows) -> tuple[Loss, Rows]:
    """What the rule works on at `margin`."""
    if (is_shapeless := objective.is_shapeless(margin, rows)) is None:
        return objective, rows
    return objective.separated(anchor(objective, margin, rows, is_shapeless, is_shapeless), rows)


class Survey(NamedTuple):
    rows: Rows
    places: Array  # of the rows that stand for all
    raw: tuple[Array, Array, Array]  # what `evaluate` gave
    g: Array  # without cusps, as `h` is
    h: Array
    apart: Apart

    @classmethod
    def at(cls, objective: Loss, margin: Array, rows: Rows, index: Array) -> "Survey":
        objective, rows = as_seen(objective, margin, rows)
        raw = objective.evaluate(margin, rows)
        g, h = without_cusps(*raw)
        return cls(rows, index, raw, g, h, objective.apart(margin, rows, g, h))

    @property
    def sample(self) -> Apart:
        return self.apart.take(self.places)

    def look(self) -> Look:
        return look_at(self.rows, self.apart, self.places, self.g, self.h)

    def has_no_slope(self) -> Array:
        """Whether the loss is flat everywhere. A perfect fit has no slope, but has one nearby."""
        sample = jax.lax.stop_gradient(self.sample)
        shifts = [side * 10.0**power for power in range(-3, 10, 2) for side in (-0.4, 0.7)]
        nearby = jax.vmap(lambda shift: sample.moved(shift).slopes())(jnp.asarray(shifts))
        return ~jnp.any(self.g != 0) & ~jnp.any(abs(nearby) > 0)
