"""Numba loops that add rows up, in float64. `routing_loops` describes `order` and `spans`."""

from typing import Any

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from jaxobj.kernels.intrinsics import add_vector, clear, copy, prefetch
from jaxobj.kernels.routing_loops import share

_BATCH = 8192  # rows gathered before they are added
_AHEAD = 16  # rows between a prefetch and its use
_CACHED_BYTES = 2**19  # of histogram filled in one pass over a batch
_NODE_COST = 128  # clearing a histogram, in rows


@register_jitable
def _rows_in(spans: Any, node: int) -> int:
    total = 0
    for shard in range(spans.shape[2]):
        total += spans[0, node, shard, 1] - spans[0, node, shard, 0]
    return total


@register_jitable
def _plan(level: Any, left: Any, spans: Any) -> Any:
    """The nodes to sum, each with its parent and its place on a line that tasks share evenly.

    Without `left` these are the roots. Otherwise they are the smaller child of each split.
    """
    plan = np.zeros((level[1] - level[0] + 1, 3), np.int64)
    count = 0
    for parent in range(level[0], level[1]):
        node = parent
        if len(left):
            if left[parent] == parent:
                continue
            node = left[parent] + (
                _rows_in(spans, left[parent] + 1) < _rows_in(spans, left[parent])
            )
        plan[count, 0], plan[count, 1] = node, parent
        plan[count + 1, 2] = plan[count, 2] + _rows_in(spans, node) + _NODE_COST
        count += 1
    return plan[: count + 1]


@register_jitable
def _part(plan: Any, entry: int, task: int, tasks: int) -> tuple[int, int]:
    """Which of a planned node's rows fall to a task. The range is empty if none do."""
    first, last = share(task, tasks, plan[-1, 2])
    start = plan[entry, 2]
    return max(first, start) - start, min(last, plan[entry + 1, 2]) - start


@register_jitable
def _entry(starts: Any, feature: Any, code: Any) -> Any:
    """A code's place among the pairs. With no `starts`, each feature has 256 bins."""
    if starts is None:
        return (feature * uint64(256) + code) * uint64(2)
    return (uint64(starts[feature]) + code) * uint64(2)


@register_jitable
def _add_pairs(
    sums: Any, rows: Any, codes: Any, starts: Any, first: int, last: int, g: Any, h: Any
) -> None:
    """The hot loop for one output: one vector add for each row and feature."""
    stride, low, high = uint64(codes.shape[1]), uint64(first), uint64(last)
    for position in range(len(rows) - _AHEAD):
        later = uint64(rows[uint64(position + _AHEAD)])
        prefetch(codes, later * stride + low)
        prefetch(codes, later * stride + ((low + high) >> uint64(1)))
        prefetch(codes, later * stride + high - uint64(1))
        prefetch(g, later)
        prefetch(h, later)
        row, f = uint64(rows[uint64(position)]), low
        pair = np.float64(g[row, 0]), np.float64(h[row, 0])
        while f + uint64(4) <= high:
            for lane in range(4):
                add_vector(
                    sums, _entry(starts, f + uint64(lane), codes[row, f + uint64(lane)]), pair
                )
            f += uint64(4)
        while f < high:
            add_vector(sums, _entry(starts, f, codes[row, f]), pair)
            f += uint64(1)


@register_jitable
def _add_vectors(
    sums: Any, rows: Any, codes: Any, starts: Any, first: int, last: int, g: Any, h: Any
) -> None:
    """The same for any number of channels, four at a time."""
    lanes, outputs = uint64(sums.shape[1]), uint64(g.shape[1])
    stats, entries = np.zeros(sums.shape[1]), np.empty(last - first, np.uint64)
    for position in range(len(rows) - _AHEAD):
        later = uint64(rows[position + _AHEAD])
        prefetch(codes, later * uint64(codes.shape[1]) + uint64(first))
        prefetch(g, later * outputs)
        prefetch(h, later * uint64(h.shape[1]))
        row = rows[position]
        for channel in range(outputs):
            stats[uint64(channel)] = g[row, uint64(channel)]
        for channel in range(uint64(h.shape[1])):
            stats[outputs + uint64(channel)] = h[row, uint64(channel)]
        for f in range(first, last):
            entries[uint64(f - first)] = (uint64(starts[uint64(f)]) + codes[row, uint64(f)]) * lanes
        for lane in range(0, sums.shape[1], 4):
            c = uint64(lane)
            four = stats[c], stats[c + uint64(1)], stats[c + uint64(2)], stats[c + uint64(3)]
            for entry in entries:
                add_vector(sums, entry + c, four)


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
def _sum_bins(add_rows: Any, task: int, tasks: int, starts: Any, arrays: Any) -> None:
    """Sum a task's part of each planned node into `partial[entry + task]`, `[bins, channels]`."""
    level, left, order, spans, codes, g, h, partial = arrays
    plan, rows = _plan(level, left, spans), np.zeros(_BATCH + _AHEAD, np.uint32)
    features = codes.shape[1]
    passes = min(features, 1 + partial.strides[0] // _CACHED_BYTES)
    for entry in range(len(plan) - 1):
        first, last = _part(plan, entry, task, tasks)
        if first < last:
            sums = partial[entry + task]
            clear(sums)
            for start in range(first, last, _BATCH):
                count = _gather(
                    rows, order, spans, plan[entry, 0], start, min(last, start + _BATCH)
                )
                for index in range(passes):
                    low, high = share(index, passes, features)
                    add_rows(sums, rows[: count + _AHEAD], codes, starts, low, high, g, h)


@register_jitable
def sum_pairs_of_256_bins(task: int, tasks: int, arrays: Any) -> None:
    _sum_bins(_add_pairs, task, tasks, None, arrays[1:])


@register_jitable
def sum_pairs(task: int, tasks: int, arrays: Any) -> None:
    _sum_bins(_add_pairs, task, tasks, arrays[0], arrays[1:])


@register_jitable
def sum_vectors(task: int, tasks: int, arrays: Any) -> None:
    _sum_bins(_add_vectors, task, tasks, arrays[0], arrays[1:])


@register_jitable
def _run_along(partial: Any, first: int, last: int, start: int, stop: int, running: Any) -> None:
    """Running sums of `partial[first:last]` together, from `[bins, channels]` to the transpose."""
    for channel in range(0, len(running), 2):
        c, d, a, b = uint64(channel), uint64(channel + 1), 0.0, 0.0
        if last - first == 1:
            for index in range(start, stop):
                a += partial[uint64(first), uint64(index), c]
                b += partial[uint64(first), uint64(index), d]
                running[c, uint64(index)], running[d, uint64(index)] = a, b
            continue
        for index in range(start, stop):
            for part in range(first, last):
                a += partial[uint64(part), uint64(index), c]
                b += partial[uint64(part), uint64(index), d]
            running[c, uint64(index)], running[d, uint64(index)] = a, b


@register_jitable
def _subtract(whole: Any, part: Any, rest: Any) -> None:
    for index in range(len(rest)):
        rest[index] = whole[index] - part[index]


@register_jitable
def finish_bins(task: int, tasks: int, arrays: Any) -> None:
    """Merge the tasks' parts and run along the bins; a sibling is its parent less this node."""
    level, left, spans, starts, widths, partial, pool = arrays
    plan, features = _plan(level, left, spans), len(starts)
    parent_shift, child_shift, summers = level[2], level[3], level[4]
    first, last = share(task, tasks, (len(plan) - 1) * features)
    for entry in range(first // features, -(-last // features)):
        low, high = summers, 0
        for summer in range(summers):
            begin, end = _part(plan, entry, summer, summers)
            if begin < end:
                low, high = min(low, summer), summer + 1
        node, parent = plan[entry, 0], plan[entry, 1]
        running = pool[node + child_shift]
        for f in range(max(0, first - entry * features), min(features, last - entry * features)):
            start, stop = starts[f], starts[f] + widths[f]
            _run_along(partial, entry + low, entry + high, start, stop, running)
            if len(left):
                whole, rest = (
                    pool[parent + parent_shift],
                    pool[2 * left[parent] + 1 - node + child_shift],
                )
                for c in range(len(running)):
                    _subtract(whole[c, start:stop], running[c, start:stop], rest[c, start:stop])


@register_jitable
def copy_slots(task: int, tasks: int, arrays: Any) -> None:
    first, pool, sums = arrays
    start, stop = share(task, tasks, pool.shape[2])
    for slot in range(min(len(sums), len(pool) - first[0])):
        for channel in range(sums.shape[1]):
            copy(pool[first[0] + slot, channel, start:stop], sums[slot, channel, start:stop])


@register_jitable
def sum_groups(task: int, tasks: int, arrays: Any) -> None:
    """Sum a task's rows by group into `sums[task]`."""
    values, group, sums = arrays
    first, last = share(task, tasks, len(values))
    own, channels = sums[task], values.shape[1]
    clear(own)
    for index in range(uint64(first), uint64(last)):
        row = uint64(index)
        at = min(uint64(group[row]), uint64(len(own) - 1))
        if channels == 1:
            own[at, 0] += values[row, 0]
        else:
            for channel in range(uint64(channels)):
                own[at, uint64(channel)] += values[row, uint64(channel)]


@register_jitable
def _radix_sort(bits: Any, rows: Any, count: int) -> int:
    """Sort the first `count` of `bits[0]` and `rows[0]`. Returns which half holds the result."""
    source = 0
    for byte in range(bits.itemsize):
        shift, ends = uint64(8 * byte), np.zeros(257, np.uint32)
        keys, listed = bits[source, :count], rows[source]
        for key in keys:
            ends[((key >> shift) & uint64(255)) + uint64(1)] += 1
        if ends.max() == count:
            continue
        for digit in range(256):
            ends[digit + 1] += ends[digit]
        source = 1 - source
        new_keys, new_listed = bits[source], rows[source]
        for position in range(uint64(count)):
            key = keys[uint64(position)]
            at = ends[(key >> shift) & uint64(255)]
            new_keys[at], new_listed[at] = key, listed[uint64(position)]
            ends[(key >> shift) & uint64(255)] = at + 1
    return source


@register_jitable
def sort_and_sum(task: int, tasks: int, arrays: Any) -> None:
    """Sort each row of `keys` by `ranks`, unsigned integers in the same order, and run sums."""
    keys, ranks, stats, ordered, sums = arrays
    size = keys.shape[1]
    bits, rows = np.empty((2, size), ranks.dtype), np.empty((2, size), np.uint32)
    for m in range(*share(task, tasks, len(keys))):
        own, present, count = stats[min(m, len(stats) - 1)], keys[m], 0
        for row in range(size):
            bits[0, count], rows[0, count] = ranks[m, row], row
            count += present[row] == present[row]
        listed = rows[_radix_sort(bits, rows, count), :count]
        for position in range(count):
            ordered[m, position] = present[listed[position]]
        ordered[m, count:] = np.nan
        for channel in range(len(own)):
            values, running, total = own[channel], sums[m, channel], 0.0
            for row in range(size if count < size else 0):
                total += values[row] if present[row] != present[row] else 0.0
            running[0] = total
            for position in range(count):
                total += values[listed[position]]
                running[position + 1] = total
            running[count + 1 :] = total
