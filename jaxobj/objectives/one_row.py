"""Noticing a loss for one row that was written for all of them.

On one row `jnp.var(margin)` is 0 and `sqrt(mean(error**2))` is the absolute error, so it would
train some other model. A sum or a mean is harmless only if nothing but scaling and adding follows.
"""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxobj._core.jaxprs import kind_of, run
from jaxobj._core.types import PyTree

SCOPE = "objective"  # of the steps in another objective that a loss calls, which is for one row
_ACROSS = "reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "sort", "cum"
_ADDING = {
    "add", "sub", "neg", "convert_element_type", "copy", "reshape", "squeeze", "broadcast_in_dim",
    "reduce_sum",
}  # fmt: skip


class _Kind(enum.IntEnum):
    """What a value comes from. A step's result is of its highest operand's kind, at least."""

    CONSTANT, LABEL, MARGIN, AS_A_BATCH, SUM, BATCH = range(6)  # `AS_A_BATCH`: given an axis of 1


def _is_across_rows(step: JaxprEqn, kind: _Kind) -> bool:
    name, shape = step.primitive.name, kind_of(step.invars[0]).shape
    if name == "dot_general":
        shapes = {kind_of(x).shape for x in step.invars}
        return (kind, shapes) in ((_Kind.MARGIN, {()}), (_Kind.AS_A_BATCH, {(1,)}))
    if not name.startswith(_ACROSS):
        return False
    axes = step.params.get("axes", [step.params.get("axis", step.params.get("dimension"))])
    return not shape or (kind is _Kind.AS_A_BATCH and {shape[axis] for axis in axes} == {1})


def _stays_a_sum(name: str, kinds: list[_Kind]) -> bool:
    """A row's label may scale it, or choose it, as a weight would."""
    if name in ("mul", "div", "select_n"):
        return {"mul": min(kinds), "div": kinds[1], "select_n": kinds[0]}[name] <= _Kind.LABEL
    return name in _ADDING


def _follow(step: JaxprEqn, operands: list[Any]) -> list[_Kind]:
    kinds = [x if isinstance(x, _Kind) else _Kind.CONSTANT for x in operands]
    name, kind = step.primitive.name, max(kinds, default=_Kind.CONSTANT)
    if not kind:
        return [kind] * len(step.outvars)
    if SCOPE in str(step.source_info.name_stack):
        return [_Kind.BATCH if kind is _Kind.SUM else kind] * len(step.outvars)
    if name in ("custom_jvp_call", "cond") and kind < _Kind.SUM:
        inner = step.params.get("branches") or [step.params["call_jaxpr"]]
        found = [x for own in inner for x in run(own, kinds[name == "cond" :], _follow)]
        kind = max([kind, *(x for x in found if isinstance(x, _Kind))])
    elif _Kind.SUM in kinds and not _stays_a_sum(name, kinds):
        kind = _Kind.BATCH
    elif _is_across_rows(step, kind):
        kind = max(kind, _Kind.SUM) if name in ("reduce_sum", "dot_general") else _Kind.BATCH
    elif kind is _Kind.MARGIN and name in ("reshape", "broadcast_in_dim"):
        is_lifted = not kind_of(step.invars[0]).shape and set(kind_of(step.outvars[0]).shape) == {1}
        kind = _Kind.AS_A_BATCH if is_lifted else kind
    return [kind] * len(step.outvars)


def require_one_row(
    loss: Callable[[Array, PyTree], Array], name: str, y: PyTree, shape: tuple[int, ...]
) -> None:
    """`y` holds all the rows, and `shape` is that of one's margin."""
    row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), y)
    try:
        traced = jax.make_jaxpr(lambda margin, y: loss(margin, y))(jnp.zeros(shape), row)
    except (TypeError, ValueError, IndexError) as error:
        error.add_note("A loss gets one row. If it needs all of them, use `jaxobj.batchwise`.")
        raise
    kinds = [_Kind.MARGIN, *[_Kind.LABEL] * len(jax.tree.leaves(y))]
    if not shape and run(traced, kinds, _follow)[0] is _Kind.BATCH:
        raise ValueError(
            f"The loss `{name}` computes with a sum, mean, variance or extreme over rows, but gets "
            "one row at a time, where that would be lost. Wrap it in `jaxobj.batchwise`; or, if "
            "one row is meant, leave the reduction out."
        )
