"""A batch's loss as a loss for each row, with what the rows share held still.

A loss works on each row by itself, up to a step where rows meet: a sum, say, or a sort. Autodiff
gives the price of each value that enters such a step. A row's own loss is its values at those
prices, with whatever came out of such steps kept as it was. It has the batch's gradient. For a
mean it is the row's term, and for a correlation it is a squared error.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from jaxobj._core.control import only_if
from jaxobj._core.hashing import signs
from jaxobj._core.jaxprs import bind, flattened, run
from jaxobj.data.rows import Rows
from jaxobj.objectives.coupled.row_axis import for_one_row, keeps_rows_apart, row_axes
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.steps.apart import shared_distance

_LINEAR = {
    "add", "sub", "neg", "mul", "div", "select_n", "convert_element_type", "copy", "reshape",
    "squeeze", "broadcast_in_dim", "transpose", "concatenate", "stack", "slice", "reduce_sum",
}  # fmt: skip
_CHANCE = 4  # standard errors: less curvature than this comes from a few shared sums


class _Row(NamedTuple):
    """What a row's own loss takes as its labels."""

    prices: list[Array]
    held: dict[int, Array]  # the other operands that have a row axis
    anchor: Array  # the margin at which all this was found


class _Outline(NamedTuple):
    rows: int
    margin: Any
    steps: list[JaxprEqn]  # that follow a row's margin, and keep rows apart
    priced: list[Any]  # their variables that enter a step where rows meet
    held: list[Any]  # their other operands
    is_straight: bool  # whether they are all linear in the margin


def _outline(closed: Any, rows: int) -> _Outline:
    (margin,) = closed.jaxpr.invars
    own, steps, is_straight = {id(margin)}, [], True
    priced: dict[int, Any] = {}
    held: dict[int, Any] = {}
    for step in closed.jaxpr.eqns:
        if not (moving := {id(x): x for x in step.invars if id(x) in own}):
            continue
        if keeps_rows_apart(step, rows):
            steps.append(step)
            is_straight &= _is_linear(step.primitive.name, [id(x) in own for x in step.invars])
            own |= set(map(id, step.outvars))
            held |= {id(x): x for x in step.invars if id(x) not in moving and not _is_number(x)}
        else:
            priced |= {k: x for k, x in moving.items() if jnp.issubdtype(x.aval.dtype, jnp.inexact)}
    return _Outline(rows, margin, steps, list(priced.values()), list(held.values()), is_straight)


def _is_linear(name: str, moves: list[bool]) -> bool:
    return name in _LINEAR and not ((name == "mul" and all(moves)) or (name == "div" and moves[1]))


def _is_number(variable: Any) -> bool:
    return isinstance(variable, Literal) and not np.ndim(variable.val)


def _prices(closed: Any, outline: _Outline, margin: Array) -> tuple[list[Array], list[Array]]:
    """The loss's slope in each priced variable, and the value of each that is held."""
    own_steps = set(map(id, outline.steps))

    def loss(changes: list[Array]) -> tuple[Array, list[Array]]:
        change = dict(zip(map(id, outline.priced), changes, strict=True))
        seen: dict[int, Any] = {}

        def rule(step: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            named = list(zip(map(id, step.invars), operands, strict=True))
            if id(step) in own_steps:
                seen.update(named)
                return bind(step, operands)
            return bind(step, [x + change[key] if key in change else x for key, x in named])

        (value,) = run(closed, [margin], rule)
        return value, [jnp.asarray(seen[id(x)]) for x in outline.held]

    zeros = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in outline.priced]
    return jax.grad(loss, has_aux=True)(zeros)


@dataclasses.dataclass(frozen=True, eq=False)
class _OwnLoss:
    outline: _Outline

    def __call__(self, margin: Array, y: _Row, *, shared: dict[int, Array], bend: Array) -> Array:
        rows, first, steps, priced, held, _ = self.outline

        def as_in_batch(value: Array, variable: Any) -> Array:
            return jnp.expand_dims(value, row_axes(variable, rows)[0])

        values = {id(held[k]): value for k, value in shared.items()}
        values |= {id(held[k]): as_in_batch(value, held[k]) for k, value in y.held.items()}
        values[id(first)] = margin[None]
        for step in steps:
            operands = [x.val if _is_number(x) else values[id(x)] for x in step.invars]  # type: ignore[union-attr]
            values.update(
                zip(map(id, step.outvars), for_one_row(rows, step, operands), strict=True)
            )
        total = (bend * (margin - y.anchor) ** 2).sum() / 2
        for variable, price in zip(priced, y.prices, strict=True):
            value, price = values[id(variable)], as_in_batch(price, variable)
            total += (price * jnp.where(jnp.isfinite(value) | (price != 0), value, 0)).sum()
        return total


def _lost_curvature(
    loss: Callable[[Array], Array], own: RowLoss, margin: Array, rows: Rows
) -> Array:
    """For each output, a typical row's curvature that comes only after the rows have met."""

    def difference(margin: Array) -> Array:
        return loss(margin) - own.row_losses(margin, rows).sum()

    probe = signs(margin.shape, margin.dtype)
    found = probe * jax.jvp(jax.grad(difference), (margin,), (probe,))[1]
    found /= (size := jnp.maximum(abs(found).max(0), np.finfo(found.dtype).tiny))[None]
    total = found.sum(0)
    is_real = total > _CHANCE * jnp.sqrt((found**2).sum(0))
    return jnp.where(is_real, total * size / rows.total_weight(), 0)


def _secant(loss: Callable[[Array], Array], margin: Array, rows: Rows) -> Array:
    """For a loss whose only bends are kinks, and come after the rows have met."""
    g = jax.grad(loss)(margin)
    span = 2 * shared_distance(jax.grad(loss), margin, rows, g)  # the kinks all lie on one side
    return abs(g).sum(0) / rows.total_weight() / span


def separated(loss: Callable[[Array], Array], margin: Array, rows: Rows) -> tuple[RowLoss, Rows]:
    """A loss for one row, and its rows, whose weighted sum has `loss`'s gradient at `margin`."""
    closed = flattened(loss, margin)
    outline = _outline(closed, len(rows))
    prices, held = _prices(closed, outline, margin)
    axes = [row_axes(x, len(rows)) for x in outline.held]

    def by_row(prices: list[Array]) -> list[Array]:
        pairs = zip(outline.priced, prices, strict=True)
        return [given.unweighted(jnp.moveaxis(x, row_axes(v, len(rows))[0], 0)) for v, x in pairs]

    given = rows
    y = _Row(
        by_row(prices),
        {k: jnp.moveaxis(held[k], own[0], 0) for k, own in enumerate(axes) if own},
        margin,
    )
    rows = dataclasses.replace(rows, y=y)
    shared = {k: held[k] for k, own in enumerate(axes) if not own}
    with_params = functools.partial(RowLoss, _OwnLoss(outline))
    bend = jnp.zeros(margin.shape[1:], margin.dtype)
    bend = _lost_curvature(loss, with_params(dict(shared=shared, bend=bend)), margin, rows)
    if outline.is_straight:
        bend = only_if(~bend.any(), lambda: lax.stop_gradient(_secant(loss, margin, given)), bend)
    return with_params(dict(shared=shared, bend=bend)), rows
