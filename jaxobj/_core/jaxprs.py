"""Running what a user's function traced to, one step at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

type Rule = Callable[[JaxprEqn, list[Any]], Sequence[Any]]  # a step's results, from its operands
CALLS = "jit", "remat2", "checkpoint"  # steps that only call their `jaxpr`


def kind_of(variable: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype)


def bind(step: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """The rule that changes nothing."""
    found = step.primitive.bind(*operands, **step.primitive.get_bind_params(step.params))
    return found if step.primitive.multiple_results else [found]


def run(
    closed: Any, arguments: Sequence[Any], rule: Rule = bind, constants: Sequence[Any] | None = None
) -> list[Any]:
    """A jaxpr's results. `rule` takes every step, with those inside `jit` and `checkpoint`."""
    jaxpr = getattr(closed, "jaxpr", closed)
    given = [*(getattr(closed, "consts", ()) if constants is None else constants), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in variables]

    for step in jaxpr.eqns:
        if step.primitive.name in CALLS:
            results = run(step.params["jaxpr"], read(step.invars), rule)
        else:
            results = list(rule(step, read(step.invars)))
        values.update(zip(step.outvars, results, strict=True))
    return read(jaxpr.outvars)


def flattened(function: Callable[..., Any], *arguments: Any) -> Any:
    """The jaxpr of `function` without its `CALLS`, for arguments that are arrays."""
    traced = jax.make_jaxpr(functools.partial(function))(*arguments)  # JAX keeps no copy of it
    return jax.make_jaxpr(lambda *own: run(traced, own))(*arguments)
