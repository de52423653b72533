"""Sorting floats, and running sums in their order."""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from jaxobj.kernels.cpu.loops.compiling import Buffer, inner, share
from jaxobj.kernels.cpu.loops.intrinsics import bits_in_order, clear, copy
from jaxobj.kernels.cpu.loops.memory import empty

_FEW = 48  # keys, for which a radix sort's counters cost more than an insertion sort


class Sorter(NamedTuple):
    """Room to sort in. The radix sort goes back and forth between two halves."""

    bits: Buffer
    places: Buffer
    ends: Buffer


@inner
def sorter(heap: Any, size: int, like: Buffer) -> Sorter:
    kind = type(bits_in_order(like.dtype.type(0)))
    return Sorter(
        empty(heap, (2, size), kind),
        empty(heap, (2, size), np.uint32),
        empty(heap, (257,), np.uint32),
    )


@inner
def _insertion_sort(keys: Buffer, places: Buffer) -> None:
    for new in range(1, len(keys)):
        key, place, at = keys[new], places[new], new
        while at > 0 and keys[at - 1] > key:
            keys[at], places[at] = keys[at - 1], places[at - 1]
            at -= 1
        keys[at], places[at] = key, place


@inner
def _radix_sort(bits: Buffer, places: Buffer, ends: Buffer, count: int) -> int:
    source = 0
    for byte in range(bits.itemsize):
        shift, keys, listed = uint64(8 * byte), bits[source, :count], places[source]
        clear(ends)
        for key in keys:
            ends[((key >> shift) & uint64(255)) + uint64(1)] += 1
        if ends[((keys[0] >> shift) & uint64(255)) + uint64(1)] == count:
            continue
        for digit in range(256):
            ends[digit + 1] += ends[digit]
        source = 1 - source
        new_keys, new_listed = bits[source], places[source]
        for position in range(uint64(count)):
            key = keys[uint64(position)]
            at = ends[(key >> shift) & uint64(255)]
            new_keys[at], new_listed[at] = key, listed[uint64(position)]
            ends[(key >> shift) & uint64(255)] = at + 1
    return source


@inner
def in_order(keys: Buffer, room: Sorter) -> int:
    """List in `room.places[0]` the keys that are not NaN, lowest first, and count them."""
    (bits, places, ends), count = room, 0
    for place in range(len(keys)):
        bits[0, uint64(count)], places[0, uint64(count)] = bits_in_order(keys[place]), place
        count += keys[place] == keys[place]
    if count <= _FEW:
        _insertion_sort(bits[0, :count], places[0])
    elif _radix_sort(bits, places, ends, count):
        copy(places[1], places[0, :count])
    return count


@inner
def _sum_in_order(keys: Buffer, stats: Buffer, room: Sorter, ordered: Buffer, sums: Buffer) -> None:
    count, listed = in_order(keys, room), room.places[0]
    for position in range(len(keys)):
        ordered[position] = keys[listed[position]] if position < count else np.nan
    for channel in range(len(stats)):
        values, running, total = stats[channel], sums[channel], 0.0
        for row in range(len(keys) if count < len(keys) else 0):
            total += values[row] if keys[row] != keys[row] else 0.0
        running[0] = total
        for position in range(len(keys)):
            total += values[listed[position]] if position < count else 0.0
            running[position + 1] = total


@inner
def sort_and_sum(task: int, tasks: int, heap: Any, arrays: Any) -> None:
    keys, stats, ordered, sums = arrays
    room = sorter(heap, keys.shape[1], keys)
    for m in range(*share(task, tasks, len(keys))):
        _sum_in_order(keys[m], stats[min(m, len(stats) - 1)], room, ordered[m], sums[m])
