"""Walking finished trees."""

from typing import Any

import numpy as np
from numba import uint32, uint64
from numba.extending import register_jitable

from jaxobj.kernels.cpu.loops.compiling import inner, share
from jaxobj.kernels.cpu.loops.intrinsics import clear
from jaxobj.kernels.cpu.loops.memory import empty

_WALKED_TOGETHER = 128  # rows that go down a tree side by side, so that their loads overlap


@register_jitable
def _in_set(bits: Any, node: int, value: float) -> bool:
    is_known = 0 <= value < 8 * bits.shape[1] - 1 and value == int(value)
    bit = int(value) + 1 if is_known else 0
    return (bits[node, bit >> 3] >> (bit & 7)) & 1 == 1


@register_jitable
def goes_right(
    value: Any, node: Any, threshold: Any, missing_left: Any, is_categorical: Any, bits: Any
) -> Any:
    """The CUDA kernel is compiled from this too, so run `make ptx` after changing it."""
    is_right = (value >= threshold[node]) | ((value != value) & ~missing_left[node])
    if bits.shape[1] and is_categorical[node]:
        is_right = not _in_set(bits, node, value)
    return is_right


@inner
def _step(
    block: Any, at: Any, feature: Any, threshold: Any, missing_left: Any, left: Any,
    is_categorical: Any, bits: Any,
) -> bool:  # fmt: skip
    """Move each row of a block one level down a tree, and say whether any moved."""
    moved = uint32(0)
    for row in range(uint64(len(block))):
        node = at[uint64(row)]
        value = block[uint64(row), uint32(feature[node])]
        side = goes_right(value, node, threshold, missing_left, is_categorical, bits)
        at[uint64(row)] = left[node] + side
        moved |= at[uint64(row)] ^ node
    return bool(moved)


@inner
def sum_forest(task: int, tasks: int, heap: Any, arrays: Any) -> None:
    """Add up each row's leaves."""
    (
        sizes,
        values,
        feature,
        threshold,
        missing_left,
        left,
        is_categorical,
        bits,
        leaf_value,
        total,
    ) = arrays
    trees, depth, outputs = sizes[0], sizes[1], total.shape[1]
    at = empty(heap, (_WALKED_TOGETHER,), np.uint32)
    first, last = share(task, tasks, min(sizes[2], len(values)))
    if task == 0:
        clear(total[sizes[2] :])
    for start in range(first, last, _WALKED_TOGETHER):
        stop = min(last, start + _WALKED_TOGETHER)
        block, sums = values[start:stop], total[start:stop]
        clear(sums)
        for t in range(trees):
            clear(at)
            for _ in range(depth):
                if not _step(block, at, feature[t], threshold[t], missing_left[t], left[t],
                             is_categorical[t], bits[t]):  # fmt: skip
                    break
            leaves = leaf_value[t]
            if outputs == 1:
                for row in range(uint64(len(block))):
                    sums[uint64(row), 0] += leaves[at[uint64(row)], 0]
                continue
            for row in range(len(block)):
                for output in range(uint64(outputs)):
                    sums[row, uint64(output)] += leaves[at[row], uint64(output)]
