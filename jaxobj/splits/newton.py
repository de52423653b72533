"""`formulae` for sums with several outputs, and with a full Hessian.

Axis 0 is the outputs (axes 0 and 1, for a full Hessian). Candidates broadcast along the axes after
it, which is the order in which XLA can vectorise them.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxobj._core.arrays import scalar
from jaxobj._core.pytree import pytree
from jaxobj._core.status import Fault, Status, first_fault, flag
from jaxobj.kernels import formulae
from jaxobj.kernels.formulae import Terms, clip, divide

_NAMES = ("reg_lambda", "gamma", "reg_alpha", "max_delta_step", "min_child_weight")
_UNROLLED_OUTPUTS = 4


class Sums(NamedTuple):
    g: Array
    h: Array

    @property
    def is_full(self) -> bool:
        return self.h.ndim > self.g.ndim

    @property
    def diagonal(self) -> Array:
        return jnp.stack([self.h[k, k] for k in range(len(self.g))]) if self.is_full else self.h


def per_output(values: Array, like: Array) -> Array:
    """A scalar or `[outputs]` array, shaped to broadcast against `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def over_outputs(terms: Array) -> Array:
    """The sum over axis 0, in forms that XLA vectorises; it does not a fused reduction."""
    if len(terms) <= _UNROLLED_OUTPUTS:
        return functools.reduce(jnp.add, terms)
    return lax.optimization_barrier(terms).sum(0)


class Bounds(NamedTuple):
    """The interval that monotone constraints leave for a node's weight."""

    lower: Array
    upper: Array


@pytree
class Regularizers:
    reg_lambda: Array
    gamma: Array
    reg_alpha: Array
    max_delta_step: Array
    min_child_weight: Array
    # For each output, the curvature that `reg_lambda` and `min_child_weight` are multiples of.
    unit: Array | None = None
    # For each output, how much its part of the gain counts. Only for a diagonal Hessian.
    influence: Array | None = None

    @classmethod
    def of(cls, *values: ArrayLike) -> "Regularizers":
        """From users' values, in the order of the fields."""
        return cls(*map(scalar, values, _NAMES))

    @property
    def ridge(self) -> Array:
        return self.reg_lambda if self.unit is None else self.reg_lambda * self.unit

    def in_gain(self, terms: Array) -> Array:
        """Each output's part of a gain, added up."""
        return over_outputs(
            terms if self.influence is None else terms * per_output(self.influence, terms)
        )

    def terms(self, like: Array, bounds: Bounds | None = None) -> Terms:
        lower, upper = (
            (-np.inf, np.inf) if bounds is None else (per_output(b, like) for b in bounds)
        )
        limits = formulae.interval(self.max_delta_step, lower, upper)
        return Terms(per_output(self.ridge, like), self.reg_alpha, *limits)

    def status(self, is_full: bool) -> Status:
        values = jnp.stack([getattr(self, name) for name in _NAMES])
        is_bad = ~((values >= 0) & (values < jnp.inf))
        return first_fault(
            *(flag(Fault[name.upper()], is_bad[index]) for index, name in enumerate(_NAMES)),
            flag(Fault.NO_CLOSED_FORM, is_full & (self.reg_alpha + self.max_delta_step > 0)),
        )

    def limit(self, weight: Array) -> Array:
        return clip(weight, *formulae.interval(self.max_delta_step, -np.inf, np.inf))


def _solve(matrix: Array, vector: Array, diagonal: Array) -> Array:
    """Gauss-Jordan elimination that leaves at zero any output whose pivot is not positive.

    The outputs that remain form a positive definite system, so the step is finite and downhill.
    """
    size = len(vector)
    noise = 16 * np.finfo(matrix.dtype).eps * abs(diagonal)

    def eliminate(k: int | Array, system: Array) -> Array:
        pivot = divide(system[k], system[k, k][None], (system[k, k] > noise[k])[None])[None]
        is_pivot = per_output(jnp.arange(size) == k, system)
        return jnp.where(is_pivot, pivot, system - system[:, k, None] * pivot)

    system = jnp.concatenate([matrix, vector[:, None]], axis=1)
    if size > _UNROLLED_OUTPUTS:
        return lax.fori_loop(0, size, eliminate, system)[:, size]
    return functools.reduce(lambda system, k: eliminate(k, system), range(size), system)[:, size]


def leaf_weight(sums: Sums, rules: Regularizers, bounds: Bounds | None = None) -> Array:
    g, h = sums
    if not sums.is_full:
        return formulae.weight(g, h, rules.terms(g, bounds))
    curvature = sums.diagonal + per_output(rules.ridge, g)
    matrix = jnp.where(per_output(jnp.eye(len(g), dtype=bool), h), curvature[None], h)
    return -_solve(matrix, g, curvature)


def _improvement(sums: Sums, old: Array, new: Array, terms: Terms) -> Array:
    if not sums.is_full:
        return formulae.improvement(*sums, old, new, terms)
    slope = sums.g + over_outputs(sums.h * ((old + new) / 2)[:, None])
    return formulae.improvement(slope, 0, old, new, terms)


def split_gain(
    left: Sums, right: Sums, parent_weight: Array, rules: Regularizers, bounds: Bounds | None = None
) -> tuple[Array, Array, Array]:
    """The gain less γ, and the two weights."""
    weights = [leaf_weight(side, rules, bounds) for side in (left, right)]
    old, terms = per_output(parent_weight, left.g), rules.terms(left.g)
    won = _improvement(left, old, weights[0], terms), _improvement(right, old, weights[1], terms)
    return rules.in_gain(formulae.gain(*won, old, terms)) - rules.gamma, weights[0], weights[1]


def rounding_gain(sums: Sums, rules: Regularizers, weight: Array) -> Array:
    return rules.in_gain(formulae.rounding_gain(sums.diagonal, weight, np.finfo(weight.dtype).eps))


def cover(sums: Sums, rules: Regularizers) -> Array:
    """The Hessian as one number, which `min_child_weight` is compared with: trace / outputs."""
    h = sums.diagonal
    return over_outputs(h if rules.unit is None else h * per_output(1 / rules.unit, h)) / len(h)
