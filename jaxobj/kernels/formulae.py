"""The maths of a leaf and of a split, for one output, and the rules for an allowed split.

It is plain arithmetic: JAX traces it over all the candidates at once, and Numba compiles it into
the CPU's scan. A leaf whose rows sum to `g` and `h` is given the weight `w` that minimises
`g·w + ½ w·(h + λ)·w + α|w|`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

Real = Any  # an array in JAX, and a number in Numba
Flag = Any


def where(condition: Flag, a: Real, b: Real) -> Real:
    """Numba has its own version of this and of `halved`, since it would widen a float32."""
    return jnp.where(condition, a, b)


def halved(value: Real) -> Real:
    return value / 2


class Terms(NamedTuple):
    """What a weight is penalised by, and kept within. None for `alpha` means only the ridge."""

    ridge: Real
    alpha: Real
    lower: Real
    upper: Real


def clip(value: Real, lower: Real, upper: Real) -> Real:
    # These selects are one instruction each; `jnp.clip` spends several on NaN.
    value = where(value < lower, lower, value)
    return where(value > upper, upper, value)


def divide(numerator: Real, denominator: Real, is_valid: Flag) -> Real:
    return where(is_valid, numerator / where(is_valid, denominator, 1), 0)


def interval(max_delta_step: Real, lower: Real, upper: Real) -> tuple[Real, Real]:
    """Where a weight may lie, given the bounds that monotone constraints have left it."""
    most = where(max_delta_step > 0, max_delta_step, np.inf)
    return clip(-most, lower, upper), clip(most, lower, upper)


def _weight(g: Real, curvature: Real, alpha: Real, lower: Real, upper: Real) -> Real:
    if alpha is None:
        return divide(-g, curvature, curvature > 0)
    pull = where(g >= alpha, alpha, where(g <= -alpha, -alpha, g)) - g
    return clip(divide(pull, curvature, curvature > 0), lower, upper)


def weight(g: Real, h: Real, terms: Terms) -> Real:
    """`−g / (h + λ)`, after L1 shrinkage and within the limits; 0 unless `h + λ` is positive."""
    return _weight(g, h + terms.ridge, terms.alpha, terms.lower, terms.upper)


def _with_lasso(smooth: Real, size: Real, alpha: Real) -> Real:
    if alpha is None:
        return smooth
    return smooth + alpha * size


def penalty(value: Real, terms: Terms) -> Real:
    return _with_lasso(halved(terms.ridge * (value * value)), abs(value), terms.alpha)


def improvement(g: Real, h: Real, old: Real, new: Real, terms: Terms) -> Real:
    """How far a leaf's penalised quadratic falls, from the weight `old` to `new`."""
    slope = g + (h + terms.ridge) * halved(old + new)
    return _with_lasso((old - new) * slope, abs(old) - abs(new), terms.alpha)


def gain(won_left: Real, won_right: Real, parent: Real, terms: Terms) -> Real:
    """`½ (score_left + score_right − score_parent)`, from each side's `improvement`.

    Large scores cancel in float32. So it is found as what each side wins by leaving the `parent`'s
    weight, less the penalty on that weight, which two leaves would pay twice.
    """
    return won_left + won_right - penalty(parent, terms)


def rounding_gain(h: Real, parent: Real, eps: Real) -> Real:
    """What any split at all appears to gain, because the parent's weight is rounded."""
    return abs(h) * (16 * eps * parent) ** 2


def without_rounding(found: Real, rounding: Real) -> Real:
    return where((found > 0) & (found < rounding), 0, found)


def both_reach(left: Real, right: Real, least: Real) -> Flag:
    return (left >= least) & (right >= least)


def is_reversed(sign: Real, left_weight: Real, right_weight: Real) -> Flag:
    """Whether two weights break a monotone constraint."""
    return sign * (right_weight - left_weight) < 0


def if_allowed(found: Real, is_allowed: Flag) -> Real:
    """Overflow must win the search, so that it is noticed."""
    return where(is_allowed, where(found < np.inf, found, np.inf), -np.inf)


def gain_by_luck(categories: Real, luck: Real) -> Real:
    """Any split has two sides, so two categories are free."""
    return where(categories > 2, categories - 2, 0) * luck


def beyond_luck(found: Real, by_luck: Real) -> Real:
    return where(found > by_luck, found - by_luck, -np.inf)


def missing_goes_left(has_missing: Flag, gains_more: Flag, below: Real, above: Real) -> Flag:
    """Where a node has no missing values, they follow the child with more cover. Ties go right."""
    return where(has_missing, gains_more, below > above)


def absent_goes_left(is_known: Flag, missing_left: Flag, left: Real, right: Real) -> Flag:
    """A category that a node lacks follows the child with more cover, or is missing if all do."""
    return where(is_known, left > right, missing_left)


def spread(g: Real, own_weight: Real, pooled_weight: Real) -> Real:
    """A category's part in how much one output differs between the categories."""
    return (pooled_weight - own_weight) * g


def shapley_terms(point: Real, width: Real, earlier_share: Real) -> tuple[Real, Real]:
    """A split's *pull* and *credit* at one point of a quadrature, as `shapley.py` explains."""
    reach = earlier_share + (1 - earlier_share) * point
    return point / reach, width * earlier_share / (reach * reach)
