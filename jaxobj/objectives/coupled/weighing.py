"""Weights for a batch's loss that names none: they go into each of its sums over rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxobj._core.jaxprs import bind, kind_of, run
from jaxobj._core.types import PyTree
from jaxobj.data.rows import times
from jaxobj.objectives.coupled.row_axis import keeps_rows_apart, row_axes

_HIGHEST, _LOWEST = ("reduce_max", "reduce_or"), ("reduce_min", "reduce_and")


def _summed(step: JaxprEqn, rows: int) -> tuple[int, list[int]] | None:
    """Which operand a step adds up over rows, or finds the extreme of; and along which axes."""
    name, first = step.primitive.name, row_axes(step.invars[0], rows)
    if name in ("reduce_sum", *_HIGHEST, *_LOWEST):
        return 0, [axis for axis in first if axis in step.params["axes"]]
    if name == "dot_general":
        return 0, [axis for axis in first if axis in step.params["dimension_numbers"][0][0]]
    if name == "scatter-add" and not first:
        return 2, row_axes(step.invars[2], rows)
    return None


def _keeps_their_places(step: JaxprEqn, rows: int) -> bool:
    """As a matrix of all pairs does, or a look-up for each row. A later sum can weigh those."""
    if step.primitive.name == "gather":
        return bool(row_axes(step.invars[1], rows))
    most = max(len(row_axes(x, rows)) for x in step.invars)
    is_elementwise = not step.params.keys() & {"axis", "dimension", "dimensions", "jaxpr"}
    return is_elementwise and len(row_axes(step.outvars[0], rows)) == 2 >= most


def _with_weight(name: str, values: Array, weight: Array, axis: int) -> Array:
    weight = jnp.expand_dims(weight, [own for own in range(values.ndim) if own != axis])
    if name in (*_HIGHEST, *_LOWEST):
        return jnp.where(weight > 0, values, values.min() if name in _HIGHEST else values.max())
    return times(weight, values)


def _take_step(
    weight: Array, obstacles: list[str], step: JaxprEqn, operands: list[Any]
) -> Sequence[Any]:
    rows, name = len(weight), step.primitive.name
    if not keeps_rows_apart(step, rows):
        if name == "custom_jvp_call":  # such as `logsumexp`, whose own rule knows no weights
            rule = functools.partial(_take_step, weight, obstacles)
            return run(step.params["call_jaxpr"], operands, rule)
        if summed := _summed(step, rows):
            index, axes = summed
            for axis in axes:
                operands[index] = _with_weight(name, jnp.asarray(operands[index]), weight, axis)
        elif not _keeps_their_places(step, rows):
            obstacles.append(name)
    # A weighted count is no whole number, and nor is what meets it.
    old = [kind_of(x).dtype for x in step.invars]
    counts = {a for a, b in zip(old, operands, strict=True) if a != jax.typeof(b).dtype}
    if not counts:
        return bind(step, operands)
    params = {k: None if k == "preferred_element_type" else v for k, v in step.params.items()}
    for index, dtype in enumerate(old):
        if dtype in counts and not (name in ("gather", "scatter-add") and index == 1):
            operands[index] = jnp.asarray(operands[index], weight.dtype)
    if name == "scatter-add":
        numbers, mode = step.params["dimension_numbers"], step.params["mode"]
        return [jax.lax.scatter_add(operands[0], operands[1], operands[2], numbers, mode=mode)]
    return bind(step.replace(params=params), operands)


def weighed(loss: Callable[[Array], Array], margin: Array, weight: Array) -> tuple[Array, bool]:
    """The loss with weights of mean 1, and whether rows meet only in sums, so that it is right."""
    obstacles: list[str] = []
    (found,) = run(
        jax.make_jaxpr(loss)(margin), [margin], functools.partial(_take_step, weight, obstacles)
    )
    return found, not obstacles


def has_a_double(loss: Callable[[Array, PyTree], Array], margin: Array, y: PyTree) -> bool:
    """Whether another axis is as long as the batch by chance, and would be weighted too."""
    rows = len(margin)
    longer = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((rows + 1, *x.shape[1:]), x.dtype), (margin, y)
    )
    try:
        traced = jax.make_jaxpr(functools.partial(loss))(*longer)
    except (TypeError, ValueError):  # it reads an array with an entry for each row
        return False

    def has_one(jaxpr: Any) -> bool:
        return any(
            any(row_axes(x, rows) for x in (*step.invars, *step.outvars))
            or any(map(has_one, jaxprs_in_params(step.params)))
            for step in jaxpr.eqns
        )

    return has_one(traced.jaxpr)
