"""A Hessian's diagonal, in time that is linear in the outputs where the loss allows it.

Most losses join their outputs only through a few sums, as softmax does. The Hessian is then a
diagonal plus a few outer products, which one pass over its product with a vector can follow.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxobj._core.jaxprs import bind, kind_of, run

_ENTRYWISE = {"add", "add_any", "sub", "neg", "mul", "div", "select_n", "convert_element_type"}
_OWN = -1


class _Tangled(Exception):
    """The outputs are mixed in some other way."""


@dataclasses.dataclass
class _Linear:
    """A linear function of the vector: `_OWN` times its own entry, and multiples of its sums."""

    factors: dict[int, Array]


def _follow(sums: list[Array], step: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """`sums` gains the weights of any new sum of the vector."""
    linear = [x for x in operands if isinstance(x, _Linear)]
    if not linear:
        return bind(step, operands)

    def of(factor: Callable[[_Linear], Array | None]) -> Sequence[Array]:
        own = [factor(x) if isinstance(x, _Linear) else x for x in operands]
        zeros = (jnp.zeros_like(kind_of(x)) for x in step.invars)
        return bind(step, [zero if x is None else x for x, zero in zip(own, zeros, strict=True)])

    sources = sorted({source for x in linear for source in x.factors})
    if _OWN not in sources or step.primitive.name in _ENTRYWISE:
        found = {source: of(lambda x, s=source: x.factors.get(s)) for source in sources}  # type: ignore[misc]
        return [_Linear({s: x[i] for s, x in found.items()}) for i in range(len(step.outvars))]
    if len(linear) > 1 or [kind_of(x).size for x in step.outvars] != [1]:
        raise _Tangled
    factors, one = linear[0].factors, jnp.ones_like(kind_of(step.outvars[0]))
    (weights,) = jax.linear_transpose(lambda x: of(lambda _: x)[0], factors[_OWN])(one)
    sums.append(
        sum(weights * x if s == _OWN else (weights * x).sum() * sums[s] for s, x in factors.items())  # type: ignore[arg-type]
    )
    return [_Linear({len(sums) - 1: one})]


def hessian_diagonal(loss: Callable[[Array], Array], margin: Array, together: int) -> Array:
    """If it must be read from the Hessian's columns, so many are held `together`."""
    _, times = jax.linearize(jax.grad(loss), margin)
    sums: list[Array] = []

    def entry(output: Array) -> Array:
        return times((jnp.arange(len(margin)) == output).astype(margin.dtype))[output]

    try:
        vector = _Linear({_OWN: jnp.ones_like(margin)})
        (found,) = run(jax.make_jaxpr(times)(margin), [vector], lambda *own: _follow(sums, *own))
    except _Tangled:
        return jax.lax.map(entry, jnp.arange(len(margin)), batch_size=together)
    factors = found.factors if isinstance(found, _Linear) else {}
    parts = (x if source == _OWN else x * sums[source] for source, x in factors.items())
    return sum(parts, jnp.zeros_like(margin))
