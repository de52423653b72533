"""What the steps of a batch's loss do with its rows. Any axis as long as the batch is theirs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxobj._core.jaxprs import CALLS, bind, kind_of, run

_MIXING = "conv_", "reduce_window", "fft", "dynamic_update"
_SIZES = "shape", "new_sizes", "limit_indices", "slice_sizes"  # the parameters that hold lengths


def row_axes(variable: Any, rows: int) -> list[int]:
    return [axis for axis, size in enumerate(getattr(variable.aval, "shape", ())) if size == rows]


def keeps_rows_apart(step: JaxprEqn, rows: int) -> bool:
    """Whether each row of its results comes from that row of its operands, and from no other."""
    name, params = step.primitive.name, step.params
    before, after = ([row_axes(x, rows) for x in xs] for xs in (step.invars, step.outvars))
    if not any(before):
        return True
    if max(map(len, before)) > 1 or {len(axes) for axes in after} != {1}:
        return False
    if name in (*CALLS, "custom_jvp_call"):
        (inner,) = jaxprs_in_params(params)
        return all(keeps_rows_apart(own, rows) for own in inner.eqns)
    if name.startswith("scatter"):  # as `margin.at[:, 0].set(…)` does
        indexed = params["dimension_numbers"].scatter_dims_to_operand_dims
        return bool(before[0] and before[2]) and before[0][0] not in indexed
    if name.startswith(_MIXING) or any(True for _ in jaxprs_in_params(params)):
        return False
    if not before[0]:
        return True
    (axis,), (new_axis,) = before[0], after[0]
    if name == "pad":
        return not any(params["padding_config"][axis])
    if name == "reshape":
        old, new = kind_of(step.invars[0]).shape, kind_of(step.outvars[0]).shape
        return math.prod(old[:axis]) == math.prod(new[:new_axis])
    if name == "gather":
        is_batched = axis in params["dimension_numbers"].operand_batching_dims
        return is_batched or params["slice_sizes"][axis] == rows
    along = params.get("dimensions") or [params.get("dimension", params.get("axis"))]
    return name == "stack" or axis not in along


def for_one_row(rows: int, step: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """Take a step that keeps rows apart, on operands whose row axis has length 1."""
    if step.primitive.name != "custom_jvp_call":
        sizes = {name: step.params[name] for name in step.params.keys() & _SIZES}
        sizes = {name: tuple(1 if x == rows else x for x in own) for name, own in sizes.items()}
        return bind(step.replace(params=step.params | sizes), operands)

    rule = functools.partial(for_one_row, rows)
    shapes = list(map(kind_of, step.invars))
    moving = [index for index, x in enumerate(shapes) if jnp.issubdtype(x.dtype, jnp.floating)]

    def with_tangents(primals: list[Any], tangents: list[Any]) -> Any:
        def call(*own: Any) -> Sequence[Any]:
            return bind(step, list((dict(enumerate(primals)) | dict(zip(moving, own))).values()))  # noqa: B905

        return jax.jvp(call, [primals[index] for index in moving], tangents)

    @jax.custom_jvp
    def own(*operands: Any) -> list[Any]:
        return run(step.params["call_jaxpr"], operands, rule)

    @own.defjvp
    def _(primals: Any, tangents: Any) -> Any:  # its own rule, which was written for all rows
        traced = jax.make_jaxpr(with_tangents)(shapes, [shapes[index] for index in moving])
        found = run(traced, [*primals, *(tangents[index] for index in moving)], rule)
        return found[: len(step.outvars)], found[len(step.outvars) :]

    return own(*operands)
