"""Adding rows into bins, exactly.

Each value is first rounded to a multiple of 2⁻⁵¹ of its channel's total size. No float64 sum of
those is ever rounded, so neither the number of threads nor a subtraction leaves a trace.

A bin's *lanes* are its channels, padded to fill a vector. More than eight, which is a cache line,
are filled in *layers* of eight.
"""

from typing import Any

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from jaxobj.kernels.cpu.loops.compiling import Buffer, inner, share, small
from jaxobj.kernels.cpu.loops.intrinsics import (
    add_vector,
    bits_in_order,
    clear,
    from_entry,
    power_below,
    prefetch,
)
from jaxobj.kernels.cpu.loops.lists import list_rows
from jaxobj.kernels.cpu.loops.memory import empty
from jaxobj.kernels.cpu.loops.packs import add_pack, load_rounded
from jaxobj.kernels.cpu.operands import Values, staggered

AHEAD = 40  # rows between a prefetch and its use


@register_jitable(_nrt=False, fastmath={"reassoc"})
def _measure(values: Values, first: int, last: int, sizes: Buffer) -> None:
    """Each lane's total size; then the least witness of a row that is not all zeros."""
    clear(sizes)
    g, h, joined = values.g[first:last], values.h[first:last], values.joined[first:last]
    least = none = bits_in_order(h.dtype.type(np.inf))
    pull, bend, witness = 0.0, 0.0, values.numbers[1]
    for row in range(uint64(len(g))):
        a, b = g.flat[uint64(row)], h.flat[uint64(row)]
        pull, bend = pull + abs(a), bend + abs(b)
        least = min(least, bits_in_order(b) if ((a != 0) | (b != 0)) & (witness == 1) else none)
    sizes[0], sizes[1] = pull, bend
    for row in range(len(joined)):
        own, is_heard = joined[row], False
        for lane in range(len(own)):
            sizes[lane], is_heard = sizes[lane] + abs(own[lane]), is_heard | (own[lane] != 0)
        least = min(least, bits_in_order(own[witness]) if is_heard else none)
    sizes[-1] = least


@inner
def start_tree(task: int, tasks: int, heap: Any, arrays: Any) -> None:
    """List the roots' rows, and measure the lanes, by shard."""
    counts, node, values, pool, lists, sizes = arrays
    rows, ends, each = counts[0], empty(heap, (counts[1] + 2,), np.int64), lists.order.shape[1]
    for at in range(len(pool.is_known) * (task == 0 and counts[1] > 1)):
        pool.is_known[at] = True
    for shard in range(*share(task, tasks, len(sizes))):
        list_rows(lists, shard, rows, node, ends)
        _measure(values, shard * each, (shard + 1) * each, sizes[shard])


@inner
def find_shifts(sizes: Buffer, shifts: Buffer) -> None:
    """For each lane, a number that rounds a value if it is added and then taken away."""
    for lane in range(len(shifts)):
        total = 0.0
        for shard in range(len(sizes)):
            total += sizes[shard, lane]
        # Rounding depends on the shards, so it must not decide for weights that add up to 1.
        shifts[lane] = 6 * power_below(1.0123 * total)


@inner
def has_faint_rows(sizes: Buffer, shift: float, like: Buffer) -> bool:
    """Whether some row may not raise the witness. If not, that shows which bins are empty."""
    unit, found = bits_in_order(like.dtype.type(shift * 2.0**-51)), False
    for shard in range(len(sizes)):
        found |= sizes[shard, -1] <= unit
    return found


@small
def _place(features: Any, places: Buffer, index: Any, codes: Buffer, width: Any) -> Any:
    """Where a row's bin is. With no `features`, they follow one another, with 256 bins each."""
    if features is None:
        return (index * uint64(staggered(256)) + codes[index]) * width
    return places[index] + codes[features[index]] * width


@small
def _add_row(
    add: Any, sums: Buffer, codes: Buffer, features: Any, places: Buffer, value: Any, width: int
) -> None:
    """The hot loop: one vector add for each feature."""
    f, count, lanes = uint64(0), uint64(len(places)), uint64(width)
    while f + uint64(4) <= count:
        a = _place(features, places, f, codes, lanes)
        b = _place(features, places, f + uint64(1), codes, lanes)
        c = _place(features, places, f + uint64(2), codes, lanes)
        d = _place(features, places, f + uint64(3), codes, lanes)
        for place in (a, b, c, d):
            add(sums, place, value)
        f += uint64(4)
    while f < count:
        add(sums, _place(features, places, f, codes, lanes), value)
        f += uint64(1)


@small
def _fetch(codes: Buffer, row: Any, span: tuple[Any, Any]) -> None:
    start = row * uint64(codes.shape[1])
    prefetch(codes, start + span[0])
    prefetch(codes, start + ((span[0] + span[1]) >> uint64(1)))
    prefetch(codes, start + span[1])


@inner
def add_pairs(
    sums: Buffer, rows: Buffer, codes: Buffer, features: Any, places: Buffer,
    span: tuple[Any, Any], g: Buffer, h: Buffer, shifts: Buffer,
) -> None:  # fmt: skip
    """For one output. `span` is the first and last of the features."""
    shift_g, shift_h = shifts[0], shifts[1]
    first = span[0] if features is None else uint64(0)
    for position in range(len(rows) - AHEAD):
        later, row = uint64(rows[uint64(position + AHEAD)]), uint64(rows[uint64(position)])
        _fetch(codes, later, span)
        prefetch(g, later)
        prefetch(h, later)
        a, b = (g.flat[row] + shift_g) - shift_g, (h.flat[row] + shift_h) - shift_h
        own = from_entry(codes, row * uint64(codes.shape[1]) + first)
        if sums.shape[1] == 2:
            _add_row(add_vector, sums, own, features, places, (a, b), 2)
        else:
            _add_row(add_vector, sums, own, features, places, (a, b, 1.0, 0.0), 4)


@inner
def add_packs(
    sums: Buffer, rows: Buffer, codes: Buffer, features: Buffer, places: Buffer,
    span: tuple[Any, Any], joined: Buffer, shifts: Buffer, lane: Any,
) -> None:  # fmt: skip
    """The same for the four or eight lanes from `lane` on."""
    lanes = uint64(joined.shape[1])
    for position in range(len(rows) - AHEAD):
        later, row = uint64(rows[uint64(position + AHEAD)]), uint64(rows[uint64(position)])
        _fetch(codes, later, span)
        prefetch(joined, later * lanes + lane)
        own, at = from_entry(codes, row * uint64(codes.shape[1])), row * lanes + lane
        if lanes == 4:
            _add_row(
                add_pack, sums, own, features, places, load_rounded(joined, at, shifts, 0, 4), 4
            )
        else:
            eight = load_rounded(joined, at, shifts, lane, 8)
            _add_row(add_pack, sums, own, features, places, eight, 8)
