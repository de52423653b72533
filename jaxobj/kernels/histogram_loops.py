"""Numba loops that share a level's histograms between threads, and keep them in a pool.

Threads share a large node by rows, each into a `partial` histogram, which `merge_parts` adds up.
They share a small node by features, since there the merge would cost more than the rows do.
`routing_loops` describes `order` and `spans`.
"""

from typing import Any

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from jaxobj.kernels.intrinsics import clear, copy
from jaxobj.kernels.routing_loops import share
from jaxobj.kernels.row_loops import AHEAD, add_pairs, add_vectors

_BATCH = 8192  # rows gathered before they are added
_CACHED_BYTES = 2**19  # of histogram filled in one pass over a batch
# The entries of `level`. Adding a shift to a node's id gives its slot in the pool.
_FIRST, _STOP, _PARENT_SHIFT, _SHIFT, _TASKS, _SMALL_ROWS = range(6)
# The columns of a plan. `_START` places the large nodes' rows on a line that tasks share evenly.
_NODE, _ELDER, _ROWS, _START = range(4)


@register_jitable
def _rows_in(spans: Any, node: int) -> int:
    total = 0
    for shard in range(spans.shape[2]):
        total += spans[0, node, shard, 1] - spans[0, node, shard, 0]
    return total


@register_jitable
def _plan(level: Any, parents: Any, spans: Any) -> Any:
    """The nodes to sum: without `parents` the roots, and otherwise the smaller of each pair."""
    step = 2 if len(parents) else 1
    plan = np.zeros((max(0, level[_STOP] - level[_FIRST]) // step + 1, 4), np.int64)
    for entry in range(len(plan) - 1):
        elder = level[_FIRST] + step * entry
        sizes = _rows_in(spans, elder), _rows_in(spans, elder + step - 1)
        rows = min(sizes[0], sizes[1])
        is_large = level[_TASKS] > 1 and rows > level[_SMALL_ROWS]
        plan[entry, _NODE], plan[entry, _ELDER] = elder + (sizes[1] < sizes[0]), elder
        plan[entry, _ROWS], plan[entry + 1, _START] = rows, plan[entry, _START] + rows * is_large
    return plan


@register_jitable
def _part(plan: Any, entry: int, task: int, tasks: int) -> tuple[int, int]:
    """Which of a large node's rows fall to a task. The range is empty if none do."""
    first, last = share(task, tasks, plan[-1, _START])
    start = plan[entry, _START]
    return max(first, start) - start, min(last, plan[entry + 1, _START]) - start


@register_jitable
def _gather(rows: Any, order: Any, spans: Any, node: int, first: int, last: int) -> int:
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


@register_jitable
def _run_along(raw: Any, channel: int, first: Any, second: Any) -> None:
    """Running sums of two channels of `[bins, channels]`."""
    a = b = 0.0
    for index in range(len(raw)):
        a += raw[index, uint64(channel)]
        b += raw[index, uint64(channel + 1)]
        first[index], second[index] = a, b


@register_jitable
def _subtract(whole: Any, part: Any, rest: Any) -> None:
    for index in range(len(rest)):
        rest[index] = whole[index] - part[index]


@register_jitable
def _accumulate(part: Any, total: Any) -> None:
    for index in range(len(total)):
        total[index] += part[index]


@register_jitable
def _store(raw: Any, start: int, planned: Any, level: Any, parents: Any, pool: Any) -> None:
    """Put one feature's sums in the pool; the node's sibling gets the parent's less these."""
    node, elder, stop = planned[_NODE], planned[_ELDER], start + len(raw)
    own = pool[node + level[_SHIFT]]
    for c in range(0, len(own), 2):
        _run_along(raw, c, own[c, start:stop], own[c + 1, start:stop])
    if len(parents):
        whole = pool[parents[elder] + level[_PARENT_SHIFT]]
        rest = pool[2 * elder + 1 - node + level[_SHIFT]]
        for c in range(len(own)):
            _subtract(whole[c, start:stop], own[c, start:stop], rest[c, start:stop])


@register_jitable
def _sum_nodes(add_rows: Any, bins_at: Any, task: int, tasks: int, arrays: Any) -> None:
    """Store the small nodes, and leave parts of the large ones in `partial[1 + entry + task]`."""
    filled_at, starts, widths, level, parents, order, spans, codes, g, h, pool, partial = arrays
    plan, rows = _plan(level, parents, spans), np.zeros(_BATCH + AHEAD, np.uint32)
    group = max(1, _CACHED_BYTES * len(starts) // partial.strides[0])
    for entry in range(len(plan) - 1):
        is_small = plan[entry, _START] == plan[entry + 1, _START]
        first, last = (0, plan[entry, _ROWS]) if is_small else _part(plan, entry, task, tasks)
        low, high = share(task, tasks, len(starts)) if is_small else (0, len(starts))
        if first >= last and not is_small:
            continue
        sums = partial[0 if is_small else 1 + entry + task]
        for f in range(low, high):
            clear(sums[filled_at[f] : filled_at[f] + widths[f]])
        for start in range(first, last, _BATCH):
            count = _gather(
                rows, order, spans, plan[entry, _NODE], start, min(last, start + _BATCH)
            )
            for f in range(low, high, group):
                add_rows(sums, rows[: count + AHEAD], codes, bins_at, f, min(high, f + group), g, h)
        for f in range(low, high if is_small else low):
            _store(
                sums[filled_at[f] : filled_at[f] + widths[f]],
                starts[f],
                plan[entry],
                level,
                parents,
                pool,
            )


@register_jitable
def sum_pairs_of_256_bins(task: int, tasks: int, arrays: Any) -> None:
    _sum_nodes(add_pairs, None, task, tasks, arrays)


@register_jitable
def sum_pairs(task: int, tasks: int, arrays: Any) -> None:
    _sum_nodes(add_pairs, arrays[0], task, tasks, arrays)


@register_jitable
def sum_vectors(task: int, tasks: int, arrays: Any) -> None:
    _sum_nodes(add_vectors, arrays[0], task, tasks, arrays)


@register_jitable
def merge_parts(task: int, tasks: int, arrays: Any) -> None:
    """Add up and store the large nodes."""
    filled_at, starts, widths, level, parents, spans, partial, pool = arrays
    plan, merged = _plan(level, parents, spans), np.empty(partial.shape[1:])
    for entry in range(len(plan) - 1):
        is_large = plan[entry, _START] < plan[entry + 1, _START]
        for f in range(*share(task, tasks, len(starts) * is_large)):
            raw = merged[: widths[f]]
            clear(raw)
            for summer in range(level[_TASKS]):
                first, last = _part(plan, entry, summer, level[_TASKS])
                if first < last:
                    _accumulate(partial[1 + entry + summer, filled_at[f] :].ravel(), raw.ravel())
            _store(raw, starts[f], plan[entry], level, parents, pool)


@register_jitable
def copy_sums(task: int, tasks: int, arrays: Any) -> None:
    """One block of a few nodes; `place` is the first node's slot and the block's offset."""
    place, pool, sums = arrays
    for node in range(len(sums)):
        for channel in range(sums.shape[1]):
            copy(pool[place[0] + node, channel, place[1] :], sums[node, channel])


@register_jitable
def _either_side(running: Any, below: Any, above: Any) -> None:
    missing, total = running[0], running[len(below) - 1]
    for index in range(len(below)):
        below[index], above[index] = running[index] - missing, total - running[index]


@register_jitable
def copy_sides(task: int, tasks: int, arrays: Any) -> None:
    """The same as `Sides`, in one pass."""
    place, pool, below, above, missing = arrays
    nodes, channels, features, width = below.shape
    for line in range(nodes * channels):
        n, c = divmod(line, channels)
        for f in range(*share(task, tasks, features)):
            running = pool[place[0] + n, c, place[1] + f * width :]
            _either_side(running, below[n, c, f], above[n, c, f])
            missing[n, c, f, 0] = running[0]
