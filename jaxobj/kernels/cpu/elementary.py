"""Functions in terms of simpler ones. The C library's would take one lane at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# The first has so few digits that its product with an exponent is exact.
_LN2 = 0.693359375, math.log(2) - 0.693359375
_FRACTION_BITS, _BIAS = 23, 127


def _polynomial(x: Array, *coefficients: Any) -> Array:
    """They start with the constant."""
    return functools.reduce(lambda total, own: total * x + own, reversed(coefficients))


def _exp(x: Array) -> Array:
    x = jnp.clip(x, -104, 89)  # beyond these it is 0 or infinite
    whole = lax.floor(x / math.log(2) + 0.5)
    rest = x - whole * _LN2[0] - whole * _LN2[1]
    result = _polynomial(rest, *[1 / math.factorial(k) for k in range(8)])
    exponent = whole.astype(np.int32)
    for part in (exponent >> 1, exponent - (exponent >> 1)):  # each is in range
        result *= lax.bitcast_convert_type((part + _BIAS) << _FRACTION_BITS, np.float32)
    return result


def _log(x: Array) -> Array:
    bits = lax.bitcast_convert_type(x, np.int32)
    exponent = (bits - np.float32(0.5**0.5).view(np.int32)) >> _FRACTION_BITS
    near_one = lax.bitcast_convert_type(bits - (exponent << _FRACTION_BITS), np.float32)
    ratio, whole = (near_one - 1) / (near_one + 1), exponent.astype(np.float32)
    series = ratio * _polynomial(ratio**2, *[2 / k for k in (1, 3, 5, 7, 9)])
    result = jnp.where(x < np.inf, whole * _LN2[1] + series + whole * _LN2[0], x)
    return jnp.where(x > 0, result, jnp.where(x == 0, np.float32(-np.inf), np.float32(np.nan)))


def _log1p(x: Array) -> Array:
    """The ratio undoes the rounding of the sum."""
    total = 1 + x
    return jnp.where((total == 1) | (x == np.inf), x, lax.log(total) * (x / (total - 1)))


IN_FLOAT32: dict[str, Callable[..., Array]] = {"exp": _exp, "log": _log, "log1p": _log1p}
IN_ANY_TYPE: dict[str, Callable[..., Array]] = {
    "clamp": lambda low, x, high: lax.min(lax.max(low, x), high),
    "is_finite": lambda x: abs(x) < np.inf,
    "logistic": lambda x: 1 / (1 + lax.exp(-x)),
    "max": lambda x, y: lax.select((x > y) | (x != x), x, y),
    "min": lambda x, y: lax.select((x < y) | (x != x), x, y),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": _polynomial,
    "rsqrt": lambda x: 1 / lax.sqrt(x),
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -1, x)),
    "square": lambda x: x * x,
}
