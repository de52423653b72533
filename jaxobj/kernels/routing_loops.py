"""Numba loops that keep, for each node, the list of its rows, and that walk finished trees.

Rows are cut into shards, so that one shard's lists stay in the cache and fit in 16 bits.
`order[shard]` lists a shard's rows, and `spans[lane, node, shard]` is the start and stop of a
node's part of it. Lane 0 holds the rows that are summed, and lane 1 those that are only routed.
Unsigned indices spare Numba its test for negative ones.
"""

from typing import Any

import numpy as np
from numba import uint32, uint64
from numba.extending import register_jitable

from jaxobj.kernels.intrinsics import clear, copy, prefetch

_AHEAD = 96  # rows between a prefetch and its use
_WALKED_TOGETHER = 128  # rows that go down a tree side by side, so that their loads overlap


@register_jitable
def share(task: int, tasks: int, size: int) -> tuple[int, int]:
    """A task's even part of `range(size)`."""
    return size * task // tasks, size * (task + 1) // tasks


@register_jitable
def _halve(column: Any, edges: Any, stride: int, code: Any) -> None:
    last = uint32(len(edges) - 1)
    for row in range(len(column)):
        probe = min(uint32(code[row] + uint32(stride - 1)), last)
        code[row] += uint32(stride) * (column[row] >= edges[probe])


@register_jitable
def encode(task: int, tasks: int, arrays: Any) -> None:
    """A binary search of each value's thresholds."""
    values, thresholds, by_row, by_feature = arrays
    column, code = np.empty(_WALKED_TOGETHER, values.dtype), np.empty(_WALKED_TOGETHER, np.uint32)
    first, last = share(task, tasks, len(values))
    longest = 1
    while 2 * longest < thresholds.shape[1]:
        longest *= 2
    for start in range(first, last, _WALKED_TOGETHER):
        count = min(_WALKED_TOGETHER, last - start)
        for f in range(len(thresholds)):
            for row in range(count):
                column[row], code[row] = values[uint64(start + row), f], 0
            stride = longest
            while stride:
                _halve(column[:count], thresholds[f], stride, code)
                stride >>= 1
            for row in range(count):
                by_row[uint64(start + row), f] = by_feature[f, uint64(start + row)] = code[row]


@register_jitable
def _list_at_root_first(node: Any, listed: Any) -> int:
    """The usual case, without a branch. Returns how many rows are at the root."""
    at = 0
    for row in range(len(node)):
        listed[uint64(at)] = row
        at += node[row] == 0
    at_root, row = at, 0
    while at < len(node):
        listed[uint64(at)] = row
        at, row = at + (node[uint64(row)] != 0), row + 1
    return at_root


@register_jitable
def list_rows(task: int, tasks: int, arrays: Any) -> None:
    """Sort rows by `node`. With no `node` array every row is at the root."""
    sizes, node, order, spans, _ = arrays
    rows, roots, shard_rows = sizes[0], sizes[1], order.shape[1]
    for shard in range(*share(task, tasks, len(order))):
        listed, own = order[shard], node[shard * shard_rows : (shard + 1) * shard_rows]
        count = max(0, min(shard_rows, rows - shard * shard_rows))
        ends = np.zeros(roots + 2, np.int64)
        if len(node) == 0:
            ends[0] = ends[1] = count
            for row in range(count):
                listed[uint64(row)] = row
        elif roots == 1:
            ends[0] = _list_at_root_first(own, listed)
        else:
            for row in range(count):
                ends[1 + (own[row] if 0 <= own[row] < roots else roots)] += 1
            for group in range(roots):
                ends[group + 1] += ends[group]
            for row in range(count):
                group = own[row] if 0 <= own[row] < roots else roots
                listed[ends[group]] = row
                ends[group] += 1
        for group in range(roots):
            spans[0, group, shard, 0] = ends[group - 1] if group else 0
            spans[0, group, shard, 1] = ends[group]
        spans[1, 0, shard, 0], spans[1, 0, shard, 1] = ends[roots - 1], count


@register_jitable
def _partition(listed: Any, column: Any, goes_left: Any, spare: Any) -> int:
    """Move the rows that go left to the front, keeping their order, without a branch."""
    lefts, last = uint64(0), uint64(len(listed) - 1)
    for position in range(uint64(len(listed))):
        prefetch(column, uint64(listed[min(uint64(position) + uint64(_AHEAD), last)]))
        row = listed[uint64(position)]
        listed[lefts] = spare[uint64(position) - lefts] = row
        lefts += uint64(goes_left[column[row]])
    copy(spare, listed[lefts:])
    return np.int64(lefts)  # type: ignore[return-value]


@register_jitable
def route_rows(task: int, tasks: int, arrays: Any) -> None:
    """Divide the rows of each node that splits between its children."""
    level, columns, feature, left, goes_left, order, spans, parents = arrays
    for node in range(level[0], level[1] if task == 0 else 0):
        if left[node - level[0]] != node:
            parents[left[node - level[0]]] = node
    spare = np.empty(order.shape[1], order.dtype)
    for shard in range(*share(task, tasks, len(order))):
        for node in range(level[0], level[1]):
            own = node - level[0]
            child = left[own]
            if child == node:
                continue
            column = columns[feature[own], shard * order.shape[1] :]
            for lane in range(2):
                start, stop = spans[lane, node, shard, 0], spans[lane, node, shard, 1]
                middle = start + _partition(order[shard, start:stop], column, goes_left[own], spare)
                spans[lane, child, shard, 0], spans[lane, child, shard, 1] = start, middle
                spans[lane, child + 1, shard, 0], spans[lane, child + 1, shard, 1] = middle, stop


@register_jitable
def label_rows(task: int, tasks: int, arrays: Any) -> None:
    """Write each row's leaf."""
    nodes, left, order, spans, leaf = arrays
    for shard in range(*share(task, tasks, len(order))):
        own = leaf[shard * order.shape[1] :]
        for node in range(nodes[0]):
            if node >= len(left) or left[node] == node:
                for lane in range(2):
                    start, stop = spans[lane, node, shard, 0], spans[lane, node, shard, 1]
                    for row in order[shard, start:stop]:
                        own[row] = node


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


@register_jitable
def _step(
    block: Any, at: Any, feature: Any, threshold: Any, missing_left: Any, left: Any,
    is_categorical: Any, bits: Any,
) -> None:  # fmt: skip
    """Move each row of a block one level down a tree."""
    for row in range(uint64(len(block))):
        node = at[uint64(row)]
        value = block[uint64(row), uint32(feature[node])]
        side = goes_right(value, node, threshold, missing_left, is_categorical, bits)
        at[uint64(row)] = left[node] + side


@register_jitable
def sum_forest(task: int, tasks: int, arrays: Any) -> None:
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
    at = np.empty(_WALKED_TOGETHER, np.uint32)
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
                _step(block, at, feature[t], threshold[t], missing_left[t], left[t],
                      is_categorical[t], bits[t])  # fmt: skip
            leaves = leaf_value[t]
            if outputs == 1:
                for row in range(uint64(len(block))):
                    sums[uint64(row), 0] += leaves[at[uint64(row)], 0]
                continue
            for row in range(len(block)):
                for output in range(uint64(outputs)):
                    sums[row, uint64(output)] += leaves[at[row], uint64(output)]
