"""Walking finished trees."""

from typing import Any

import numpy as np
from numba import uint32, uint64

from jaxobj.kernels.cpu.loops.compiling import inner, share, small
from jaxobj.kernels.cpu.loops.intrinsics import clear, from_entry
from jaxobj.kernels.cpu.loops.keys import key_forest, key_rows
from jaxobj.kernels.cpu.loops.leaves import find_leaves, find_tops
from jaxobj.kernels.cpu.loops.memory import empty
from jaxobj.kernels.cpu.loops.packs import add_pack, load
from jaxobj.kernels.cpu.operands import WIDTH
from jaxobj.kernels.walking import goes_right

_WALKED_TOGETHER = 128  # rows that go down a tree side by side, so that their loads overlap
_KEYED_TOGETHER, _LEAST_KEYED_ROWS = 256, 8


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


@small
def _add_leaves(leaves: Any, at: Any, rows: int, sums: Any) -> None:
    """To `[rows, outputs]` sums."""
    width, flat = uint64(leaves.shape[1]), from_entry(leaves, 0)
    if width == 1:
        for row in range(uint64(rows)):
            sums[uint64(row)] += flat[at[uint64(row)]]
        return
    for row in range(uint64(rows)):
        own, leaf = from_entry(sums, row * width), from_entry(leaves, at[uint64(row)] * width)
        whole = np.int64(width) // WIDTH * WIDTH
        for output in range(0, whole, WIDTH):
            add_pack(own, output, load(leaf, output))
        for output in range(whole, np.int64(width)):
            own[output] += leaf[output]


@inner
def _copy_out(sums: Any, total: Any) -> None:
    """From `[turns, rows, outputs]` to `[rows, turns × outputs]`."""
    for turn in range(len(sums)):
        for output in range(sums.shape[2]):
            for row in range(uint64(len(total))):
                column = uint64(turn * sums.shape[2] + output)
                total[uint64(row), column] = sums[turn, uint64(row), output]


@inner
def sum_plainly(heap: Any, forest: Any, trees: int, depth: int, values: Any, total: Any) -> None:
    feature, threshold, missing_left, left, is_categorical, bits, leaves = forest
    size, turns = min(len(values), _WALKED_TOGETHER), total.shape[1] // leaves.shape[2]
    at = empty(heap, (size,), np.uint32)
    sums = empty(heap, (turns, size, leaves.shape[2]), total.dtype)
    for start in range(0, len(values), _WALKED_TOGETHER):
        block = values[start : start + size]
        clear(sums)
        for t in range(trees):
            clear(at)
            for _ in range(depth):
                if not _step(block, at, feature[t], threshold[t], missing_left[t], left[t],
                             is_categorical[t], bits[t]):  # fmt: skip
                    break
            _add_leaves(leaves[t], at, len(block), from_entry(sums[t % turns], 0))
        _copy_out(sums, total[start : start + size])


@inner
def _sum_by_keys(heap: Any, forest: Any, trees: int, depth: int, values: Any, total: Any) -> None:
    keyed, leaves = key_forest(heap, forest, trees, values, _KEYED_TOGETHER), forest.value
    size, turns = len(keyed.gathered), total.shape[1] // leaves.shape[2]
    tops = find_tops(heap, keyed)
    at = empty(heap, (size,), keyed.keys.dtype)
    sums = empty(heap, (turns, size, leaves.shape[2]), total.dtype)
    for start in range(0, len(values), size):
        block = values[start : start + size]
        key_rows(keyed, block)
        clear(sums)
        for t in range(trees):
            find_leaves(keyed, tops, t, depth, len(block), at)
            _add_leaves(leaves[t], at, len(block), from_entry(sums[t % turns], 0))
        _copy_out(sums, total[start : start + size])


@inner
def sum_forest(task: int, tasks: int, heap: Any, arrays: Any) -> None:
    """Add up each row's leaves. With more outputs than a leaf has, the trees take turns."""
    sizes, values, forest, total = arrays
    trees, depth, nodes = sizes[0], sizes[1], forest.left.shape[1]
    first, last = share(task, tasks, min(sizes[2], len(values)))
    if task == 0:
        clear(total[sizes[2] :])
    # Keys cost a pass over the nodes, and one over the columns, which many walks must repay.
    has_many_rows = last - first >= _LEAST_KEYED_ROWS + nodes // 32
    if has_many_rows and trees * depth >= min(values.shape[1], 256) and trees > 1:
        _sum_by_keys(heap, forest, trees, depth, values[first:last], total[first:last])
    else:
        sum_plainly(heap, forest, trees, depth, values[first:last], total[first:last])
