"""Numba loops that add rows up, in float64. `routing_loops` describes `order` and `spans`."""

from typing import Any

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from jaxobj.kernels.intrinsics import add_vector, prefetch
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
def _add_pairs(sums: Any, rows: Any, count: int, codes: Any, starts: Any, first: int, g: Any,
               h: Any) -> None:  # fmt: skip
    """The hot loop for one output: one vector add for each row and feature."""
    stride, features = uint64(codes.shape[1]), uint64(len(starts))
    flat = codes.reshape(-1)[first:]
    for position in range(uint64(count)):
        later = uint64(rows[uint64(position) + uint64(_AHEAD)])
        prefetch(flat, later * stride)
        prefetch(flat, later * stride + (features >> uint64(1)))
        prefetch(flat, later * stride + features - uint64(1))
        prefetch(g, later)
        prefetch(h, later)
        row = uint64(rows[uint64(position)])
        pair, base, done = (np.float64(g[row, 0]), np.float64(h[row, 0])), row * stride, uint64(0)
        while done + uint64(4) <= features:
            for lane in range(4):
                f = done + uint64(lane)
                add_vector(sums, (uint64(starts[f]) + flat[base + f]) * uint64(2), pair)
            done += uint64(4)
        while done < features:
            add_vector(sums, (uint64(starts[done]) + flat[base + done]) * uint64(2), pair)
            done += uint64(1)


@register_jitable
def _add_vectors(sums: Any, rows: Any, count: int, codes: Any, starts: Any, first: int, g: Any,
                 h: Any) -> None:  # fmt: skip
    """The same for any number of channels, four at a time."""
    lanes, outputs = uint64(sums.shape[1]), uint64(g.shape[1])
    stats, entries = np.zeros(sums.shape[1]), np.empty(len(starts), np.uint64)
    for position in range(count):
        later = uint64(rows[position + _AHEAD])
        prefetch(codes, later * uint64(codes.shape[1]) + uint64(first))
        prefetch(g, later * outputs)
        prefetch(h, later * uint64(h.shape[1]))
        row = rows[position]
        for channel in range(outputs):
            stats[uint64(channel)] = g[row, uint64(channel)]
        for channel in range(uint64(h.shape[1])):
            stats[outputs + uint64(channel)] = h[row, uint64(channel)]
        for f in range(uint64(len(starts))):
            entries[uint64(f)] = (uint64(starts[uint64(f)]) + codes[row, uint64(first + f)]) * lanes
        for lane in range(0, sums.shape[1], 4):
            c = uint64(lane)
            four = stats[c], stats[c + uint64(1)], stats[c + uint64(2)], stats[c + uint64(3)]
            for entry in entries:
                add_vector(sums, entry + c, four)


@register_jitable
def _add_batch(sums: Any, rows: Any, count: int, codes: Any, starts: Any, g: Any, h: Any) -> None:
    passes = min(len(starts), 1 + sums.nbytes // _CACHED_BYTES)
    for index in range(passes):
        first, last = share(index, passes, len(starts))
        if sums.shape[1] == 2:
            _add_pairs(sums, rows, count, codes, starts[first:last], first, g, h)
        else:
            _add_vectors(sums, rows, count, codes, starts[first:last], first, g, h)


@register_jitable
def sum_bins(
    task: int, tasks: int, level: Any, left: Any, order: Any, spans: Any, codes: Any, starts: Any,
    g: Any, h: Any, partial: Any,
) -> None:  # fmt: skip
    """Sum a task's part of each planned node into `partial[entry + task]`, `[bins, channels]`."""
    plan, rows = _plan(level, left, spans), np.zeros(_BATCH + _AHEAD, np.uint32)
    for entry in range(len(plan) - 1):
        first, last = _part(plan, entry, task, tasks)
        if first >= last:
            continue
        sums, node, seen, count = partial[entry + task], plan[entry, 0], 0, 0
        sums.reshape(-1)[:] = 0
        for shard in range(len(order)):
            listed = order[shard, spans[0, node, shard, 0] : spans[0, node, shard, 1]]
            own, seen = listed[max(0, first - seen) : max(0, last - seen)], seen + len(listed)
            while len(own):
                taken, base = min(len(own), _BATCH - count), shard * order.shape[1]
                for position in range(uint64(taken)):
                    rows[uint64(count) + uint64(position)] = base + own[uint64(position)]
                own, count = own[taken:], count + taken
                if count == _BATCH:
                    _add_batch(sums, rows, count, codes, starts, g, h)
                    count = 0
        _add_batch(sums, rows, count, codes, starts, g, h)


@register_jitable
def _add(a: Any, b: Any, total: Any) -> None:
    flat = total.reshape(-1)
    for index in range(uint64(len(a))):
        flat[uint64(index)] = a[uint64(index)] + b[uint64(index)]


@register_jitable
def _run_sums(raw: Any, running: Any, start: int) -> None:
    """Running sums of `[bins, channels]` as `[channels, bins]`, two channels at a time."""
    for channel in range(0, len(running), 2):
        first, second, a, b = running[channel, start:], running[channel + 1, start:], 0.0, 0.0
        for index in range(uint64(len(raw))):
            a += raw[uint64(index), uint64(channel)]
            b += raw[uint64(index), uint64(channel + 1)]
            first[uint64(index)], second[uint64(index)] = a, b


@register_jitable
def _subtract(parent: Any, child: Any, sibling: Any, start: int, stop: int) -> None:
    for channel in range(len(parent)):
        whole, part, rest = parent[channel], child[channel], sibling[channel]
        for index in range(uint64(start), uint64(stop)):
            rest[uint64(index)] = whole[uint64(index)] - part[uint64(index)]


@register_jitable
def finish_bins(
    task: int, tasks: int, level: Any, left: Any, spans: Any, starts: Any, widths: Any,
    partial: Any, pool: Any,
) -> None:  # fmt: skip
    """Merge the tasks' parts and run along the bins; a sibling is its parent less this node."""
    plan, features = _plan(level, left, spans), len(starts)
    parent_shift, child_shift, summers = level[2], level[3], level[4]
    merged = np.empty((widths.max(), partial.shape[2]))
    first, last = share(task, tasks, (len(plan) - 1) * features)
    for entry in range(first // features, -(-last // features)):
        parts = [t for t in range(summers) if np.subtract(*_part(plan, entry, t, summers)) < 0]
        node, parent = plan[entry, 0], plan[entry, 1]
        running = pool[node + child_shift]
        for f in range(max(0, first - entry * features), min(features, last - entry * features)):
            start, stop = starts[f], starts[f] + widths[f]
            raw = partial[entry + parts[0], start:stop]
            for part in parts[1:]:
                _add(raw.reshape(-1), partial[entry + part, start:stop].reshape(-1), merged)
                raw = merged[: widths[f]]
            _run_sums(raw, running, start)
            if len(left):
                sibling = pool[2 * left[parent] + 1 - node + child_shift]
                _subtract(pool[parent + parent_shift], running, sibling, start, stop)


@register_jitable
def sum_groups(task: int, tasks: int, values: Any, group: Any, sums: Any) -> None:
    """Sum a task's rows by group into `sums[task]`."""
    first, last = share(task, tasks, len(values))
    own, channels = sums[task], values.shape[1]
    own[:] = 0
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
def sort_and_sum(
    task: int, tasks: int, keys: Any, ranks: Any, stats: Any, ordered: Any, sums: Any
) -> None:
    """Sort each row of `keys` by `ranks`, unsigned integers in the same order, and run sums."""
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
