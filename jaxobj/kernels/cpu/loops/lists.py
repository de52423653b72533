"""For each node, the list of its rows.

Rows are cut into shards, so that one shard's lists stay in the cache and fit in 16 bits.
Unsigned indices spare Numba its test for negative ones.
"""

from typing import Any

import numpy as np
from numba import uint64

from jaxobj.kernels.cpu.loops.compiling import Buffer, inner, share, small
from jaxobj.kernels.cpu.loops.intrinsics import clear, copy, lowest_bit, prefetch
from jaxobj.kernels.cpu.loops.memory import empty
from jaxobj.kernels.cpu.operands import Lists

_AHEAD = 128  # rows between a prefetch and its use


@inner
def rows_in(spans: Buffer, node: int) -> int:
    total = 0
    for shard in range(spans.shape[2]):
        total += spans[0, node, shard, 1] - spans[0, node, shard, 0]
    return total


@inner
def gather(rows: Buffer, order: Buffer, spans: Buffer, node: int, first: int, last: int) -> int:
    """List a node's rows, from its `first` to before its `last`. Returns how many there were."""
    seen = count = 0
    for shard in range(len(order)):
        start, stop = spans[0, node, shard, 0], spans[0, node, shard, 1]
        begin = start + max(0, first - seen)
        taken = max(0, min(stop, start + last - seen) - begin)
        for index in range(taken):
            rows[uint64(count + index)] = (
                shard * order.shape[1] + order[shard, uint64(begin + index)]
            )
        seen, count = seen + stop - start, count + taken
    return count


@inner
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


@inner
def list_rows(lists: Lists, shard: int, rows: int, node: Buffer, ends: Buffer) -> None:
    """Sort a shard's rows by their root. With no `node` array every row is at root 0.

    `ends` has room for two more than the roots.
    """
    roots, shard_rows, spans = len(ends) - 2, lists.order.shape[1], lists.spans
    listed, own = lists.order[shard], node[shard * shard_rows : (shard + 1) * shard_rows]
    count = max(0, min(shard_rows, rows - shard * shard_rows))
    clear(ends)
    if len(node) == 0:
        ends[0] = count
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


@small
def _append(rows: Buffer, start: Any, chosen: Any, target: Buffer, count: Any) -> Any:
    """Add the rows from `start` whose bits are set, after `count` others."""
    while chosen:
        target[count] = rows[start + lowest_bit(chosen)]
        count, chosen = count + uint64(1), chosen & (chosen - uint64(1))
    return count


@inner
def _partition(listed: Buffer, column: Buffer, goes_left: Buffer, spare: Buffer) -> int:
    """Move the rows that go left to the front, keeping their order.

    The sides are first collected as bits. A store whose address waited for them would hold up the
    next row's loads.
    """
    lefts = rights = uint64(0)
    for block in range(0, len(listed), 64):
        start, count, sides = uint64(block), min(64, len(listed) - block), uint64(0)
        ahead = uint64(min(block + _AHEAD, len(listed) - count))
        for index in range(count):
            at = uint64(count - 1 - index)
            prefetch(column, uint64(listed[ahead + at]))
            sides = sides + sides + uint64(goes_left[column[listed[start + at]]])
        rights = _append(listed, start, ~sides & (~uint64(0) >> uint64(64 - count)), spare, rights)
        lefts = _append(listed, start, sides, listed, lefts)
    copy(spare, listed[lefts:])
    return np.int64(lefts)  # type: ignore[return-value]


@inner
def route_rows(task: int, tasks: int, heap: Any, arrays: Any) -> None:
    """Divide the rows of each node that splits between its children."""
    first, stop, columns, feature, left, goes_left, (order, spans, parents) = arrays
    level = first[0], stop[0]
    for node in range(level[0], level[1] if task == 0 else 0):
        if left[node - level[0]] != node:
            parents[left[node - level[0]]] = node
    spare = empty(heap, (order.shape[1],), order.dtype)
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


@inner
def label_rows(task: int, tasks: int, heap: Any, arrays: Any) -> None:
    """Write each row's leaf."""
    nodes, left, (order, spans, _), leaf = arrays
    for shard in range(*share(task, tasks, len(order))):
        own = leaf[shard * order.shape[1] :]
        for node in range(nodes[0]):
            if left[node] == node:
                for lane in range(2):
                    start, stop = spans[lane, node, shard, 0], spans[lane, node, shard, 1]
                    for row in order[shard, start:stop]:
                        own[row] = node
