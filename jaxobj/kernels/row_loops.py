"""Numba loops that add rows up in float64: into bins, into groups, and in sorted order."""

from typing import Any

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from jaxobj.kernels.intrinsics import add_vector, clear, prefetch
from jaxobj.kernels.routing_loops import share

AHEAD = 16  # rows between a prefetch and its use


@register_jitable
def staggered(start: Any) -> Any:
    """Where a feature's bins start while they are filled.

    At an even stride, the busy bins of binary or mostly missing features would all compete for
    one set of the cache.
    """
    return start + start // 64


@register_jitable
def _entry(starts: Any, feature: Any, code: Any) -> Any:
    """A code's place among the pairs. With no `starts`, each feature has 256 bins."""
    if starts is None:
        return (feature * uint64(staggered(256)) + code) * uint64(2)
    return (uint64(starts[feature]) + code) * uint64(2)


@register_jitable
def add_pairs(
    sums: Any, rows: Any, codes: Any, starts: Any, first: int, last: int, g: Any, h: Any
) -> None:
    """The hot loop for one output: one vector add for each row and feature."""
    stride, low, high = uint64(codes.shape[1]), uint64(first), uint64(last)
    for position in range(len(rows) - AHEAD):
        later = uint64(rows[uint64(position + AHEAD)])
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
def add_vectors(
    sums: Any, rows: Any, codes: Any, starts: Any, first: int, last: int, g: Any, h: Any
) -> None:
    """The same for any number of channels, four at a time."""
    lanes, outputs = uint64(sums.shape[1]), uint64(g.shape[1])
    stats, entries = np.zeros(sums.shape[1]), np.empty(last - first, np.uint64)
    for position in range(len(rows) - AHEAD):
        later = uint64(rows[position + AHEAD])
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
