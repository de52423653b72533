"""The second-order maths of a leaf and of a split.

A leaf whose rows sum to `g` and `h` is given the weight `w` that minimises
`g·w + ½ w·(h + λ)·w + α|w|`. Axis 0 is the outputs (axes 0 and 1, for a full Hessian). Candidates
broadcast along the axes after it, which is the order in which XLA can vectorise them.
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

    def penalty(self, weight: Array) -> Array:
        return per_output(self.ridge, weight) * weight**2 / 2 + self.reg_alpha * abs(weight)

    def status(self, is_full: bool) -> Status:
        values = jnp.stack([getattr(self, name) for name in _NAMES])
        is_bad = ~((values >= 0) & (values < jnp.inf))
        return first_fault(
            *(flag(Fault[name.upper()], is_bad[index]) for index, name in enumerate(_NAMES)),
            flag(Fault.NO_CLOSED_FORM, is_full & (self.reg_alpha + self.max_delta_step > 0)),
        )

    def limit(self, weight: Array, bounds: Bounds | None = None) -> Array:
        most = jnp.where(self.max_delta_step > 0, self.max_delta_step, jnp.inf)
        weight = _clip(weight, -most, most)
        return weight if bounds is None else _clip(weight, *(per_output(b, weight) for b in bounds))


def _clip(values: Array, lower: Array, upper: Array) -> Array:
    # These selects are one instruction each; `jnp.clip` spends several on NaN.
    values = jnp.where(values < lower, lower, values)
    return jnp.where(values > upper, upper, values)


def _divide(numerator: Array, denominator: Array, is_valid: Array) -> Array:
    return jnp.where(is_valid, numerator / jnp.where(is_valid, denominator, 1), 0)


def _solve(matrix: Array, vector: Array, diagonal: Array) -> Array:
    """Gauss-Jordan elimination that leaves at zero any output whose pivot is not positive.

    The outputs that remain form a positive definite system, so the step is finite and downhill.
    """
    size = len(vector)
    noise = 16 * np.finfo(matrix.dtype).eps * abs(diagonal)

    def eliminate(k: int | Array, system: Array) -> Array:
        pivot = _divide(system[k], system[k, k][None], (system[k, k] > noise[k])[None])[None]
        is_pivot = per_output(jnp.arange(size) == k, system)
        return jnp.where(is_pivot, pivot, system - system[:, k, None] * pivot)

    system = jnp.concatenate([matrix, vector[:, None]], axis=1)
    if size > _UNROLLED_OUTPUTS:
        return lax.fori_loop(0, size, eliminate, system)[:, size]
    return functools.reduce(lambda system, k: eliminate(k, system), range(size), system)[:, size]


def leaf_weight(sums: Sums, rules: Regularizers, bounds: Bounds | None = None) -> Array:
    """`−g / (h + λ)`, after L1 shrinkage and within the limits; 0 unless `h + λ` is positive."""
    g, h = sums
    curvature = sums.diagonal + per_output(rules.ridge, g)
    if sums.is_full:
        matrix = jnp.where(per_output(jnp.eye(len(g), dtype=bool), h), curvature[None], h)
        return -_solve(matrix, g, curvature)
    alpha = rules.reg_alpha
    pull = jnp.where(g >= alpha, alpha - g, jnp.where(g <= -alpha, -alpha - g, 0))
    return rules.limit(_divide(pull, curvature, curvature > 0), bounds)


def _improvement(sums: Sums, rules: Regularizers, old: Array, new: Array) -> Array:
    """How far each output's part of a leaf's penalised quadratic falls, from `old` to `new`."""
    middle = (old + new) / 2
    ridge = per_output(rules.ridge, middle)
    if sums.is_full:
        bend = over_outputs(sums.h * middle[:, None]) + ridge * middle
    else:
        bend = (sums.h + ridge) * middle
    return (old - new) * (sums.g + bend) + rules.reg_alpha * (abs(old) - abs(new))


def split_gain(
    left: Sums, right: Sums, parent_weight: Array, rules: Regularizers, bounds: Bounds | None = None
) -> tuple[Array, Array, Array]:
    """The gain `½ (score_left + score_right − score_parent) − γ`, and the two weights.

    Large scores cancel in float32. So the gain is found as what each side wins by leaving the
    parent's weight, less the penalty on that weight, which two leaves would pay twice.
    """
    weights = [leaf_weight(side, rules, bounds) for side in (left, right)]
    old = per_output(parent_weight, left.g)
    won = _improvement(left, rules, old, weights[0]) + _improvement(right, rules, old, weights[1])
    return rules.in_gain(won - rules.penalty(old)) - rules.gamma, weights[0], weights[1]


def rounding_gain(sums: Sums, rules: Regularizers, weight: Array) -> Array:
    """What any split at all appears to gain, because the parent's weight is rounded."""
    return rules.in_gain(abs(sums.diagonal) * (16 * np.finfo(weight.dtype).eps * weight) ** 2)


def cover(sums: Sums, rules: Regularizers) -> Array:
    """The Hessian as one number, which `min_child_weight` is compared with: trace / outputs."""
    h = sums.diagonal
    return over_outputs(h if rules.unit is None else h * per_output(1 / rules.unit, h)) / len(h)
