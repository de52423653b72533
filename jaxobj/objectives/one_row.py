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

    CONSTANT, LABEL, MARGIN, SUM, BATCH = range(5)


def _follow(step: JaxprEqn, operands: list[Any]) -> list[_Kind]:
    kinds = [x if isinstance(x, _Kind) else _Kind.CONSTANT for x in operands]
    name, kind = step.primitive.name, max(kinds, default=_Kind.CONSTANT)
    if name.startswith(_ACROSS) and kind and SCOPE not in str(step.source_info.name_stack):
        shape = kind_of(step.invars[0]).shape
        axes = step.params.get("axes", [step.params.get("axis", step.params.get("dimension"))])
        if not shape or (kind > _Kind.LABEL and axes and all(shape[axis] == 1 for axis in axes)):
            kind = max(kind, _Kind.SUM) if name == "reduce_sum" else _Kind.BATCH
    if _Kind.SUM in kinds and name not in _ADDING:
        is_scaled = (name == "mul" and not min(kinds)) or (name == "div" and not kinds[1])
        kind = kind if is_scaled else _Kind.BATCH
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
