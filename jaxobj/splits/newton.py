"""The second-order maths of one leaf and one split.

A leaf whose rows sum to `g` (`[outputs]`) and `h` (`[outputs]`, or `[outputs, outputs]` when it
is full) is given the weight `w` that minimises `g·w + ½ w·(h + λ)·w + α|w|`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj.arrays import scalar
from jaxobj.pytree import pytree
from jaxobj.status import Fault, Status, first_fault, flag

_NAMES = ("reg_lambda", "gamma", "reg_alpha", "max_delta_step", "min_child_weight")
_UNROLLED_OUTPUTS = 4


class Sums(NamedTuple):
    g: Array
    h: Array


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
    def of(cls, *values: Any) -> "Regularizers":
        """From users' values, in the order of the fields."""
        return cls(*map(scalar, values, _NAMES))

    @property
    def ridge(self) -> Array:
        return self.reg_lambda if self.unit is None else self.reg_lambda * self.unit

    def over_outputs(self, terms: Array) -> Array:
        return jnp.sum(terms if self.influence is None else terms * self.influence)

    def penalty(self, weight: Array) -> Array:
        return self.ridge * weight**2 / 2 + self.reg_alpha * abs(weight)

    def status(self, is_full: bool) -> Status:
        values = jnp.stack([getattr(self, name) for name in _NAMES])
        is_bad = ~((values >= 0) & (values < jnp.inf))
        return first_fault(
            *(flag(Fault[name.upper()], is_bad[index]) for index, name in enumerate(_NAMES)),
            flag(Fault.NO_CLOSED_FORM, is_full & (self.reg_alpha + self.max_delta_step > 0)),
        )

    def limit(self, weight: Array, bounds: Bounds | None = None) -> Array:
        most = jnp.where(self.max_delta_step > 0, self.max_delta_step, jnp.inf)
        weight = jnp.clip(weight, -most, most)
        return weight if bounds is None else jnp.clip(weight, *bounds)


def _divide(numerator: Array, denominator: Array, is_valid: Array) -> Array:
    return jnp.where(is_valid, numerator / jnp.where(is_valid, denominator, 1), 0)


def _solve(matrix: Array, vector: Array) -> Array:
    """Gauss-Jordan elimination that leaves at zero any output whose pivot is not positive.

    The outputs that remain form a positive definite system, so the step is finite and downhill.
    """
    size = len(vector)
    noise = 16 * np.finfo(matrix.dtype).eps * abs(jnp.diagonal(matrix))

    def eliminate(k: Any, system: Array) -> Array:
        pivot = _divide(system[k], system[k, k], system[k, k] > noise[k])[None]
        return jnp.where(jnp.arange(size)[:, None] == k, pivot, system - system[:, k, None] * pivot)

    system = jnp.concatenate([matrix, vector[:, None]], axis=1)
    return lax.fori_loop(0, size, eliminate, system, unroll=size <= _UNROLLED_OUTPUTS)[:, size]


def leaf_weight(sums: Sums, rules: Regularizers, bounds: Bounds | None = None) -> Array:
    """`−g / (h + λ)`, after L1 shrinkage and within the limits; 0 unless `h + λ` is positive."""
    g, h = sums
    if h.ndim == 2:
        return -_solve(h + jnp.diag(jnp.broadcast_to(rules.ridge, g.shape)), g)
    shrunk = jnp.where(abs(g) >= rules.reg_alpha, g - jnp.sign(g) * rules.reg_alpha, 0)
    curvature = h + rules.ridge
    return rules.limit(_divide(-shrunk, curvature, curvature > 0), bounds)


def improvement(sums: Sums, rules: Regularizers, old: Array, new: Array) -> Array:
    """How far a leaf's penalised quadratic falls as its weight moves from `old` to `new`."""
    middle = (old + new) / 2
    bend = (sums.h * middle[None]).sum(1) if sums.h.ndim == 2 else sums.h * middle
    slope = sums.g + bend + rules.ridge * middle
    return rules.over_outputs((old - new) * slope + rules.reg_alpha * (abs(old) - abs(new)))


def split_gain(
    left: Sums, right: Sums, parent_weight: Array, rules: Regularizers, bounds: Bounds | None = None
) -> tuple[Array, Array, Array]:
    """The gain `½ (score_left + score_right − score_parent) − γ`, and the two weights.

    Large scores cancel in float32. So the gain is found as what each side wins by leaving the
    parent's weight, less the penalty on that weight, which two leaves would pay twice.
    """
    weights = [leaf_weight(side, rules, bounds) for side in (left, right)]
    penalty = rules.over_outputs(rules.penalty(parent_weight))
    won = improvement(left, rules, parent_weight, weights[0])
    won += improvement(right, rules, parent_weight, weights[1])
    return won - penalty - rules.gamma, weights[0], weights[1]


def cover(h: Array, unit: Array | None = None) -> Array:
    """The Hessian as one number, which `min_child_weight` is compared with: trace / outputs."""
    diagonal = jnp.diagonal(h) if h.ndim == 2 else h
    return jnp.mean(diagonal if unit is None else diagonal / unit)
