"""Which way a value goes at a node, for Numba. After a change, run `make loops` and `make ptx`."""

from typing import Any

from numba.extending import register_jitable


@register_jitable
def _in_set(bits: Any, node: int, value: float) -> bool:
    is_known = 0 <= value < 8 * bits.shape[1] - 1 and value == int(value)
    bit = int(value) + 1 if is_known else 0
    return (bits[node, bit >> 3] >> (bit & 7)) & 1 == 1


@register_jitable
def goes_right(
    value: Any, node: Any, threshold: Any, missing_left: Any, is_categorical: Any, bits: Any
) -> Any:
    is_right = (value >= threshold[node]) | ((value != value) & ~missing_left[node])
    if bits.shape[1] and is_categorical[node]:
        is_right = not _in_set(bits, node, value)
    return is_right
