"""A node's sums over sparse rows, for one band of features.

A node lists only the bins that its rows may have, in a region with room for one for each of its
entries, and an eighth more. So all the leaves together need no more room than the root. The heavier
child keeps its parent's list, and drops the empty bins only when it runs out of room.
"""

from typing import Any

import numpy as np
from numba import uint64

from jaxobj.kernels.cpu.loops.compiling import Buffer, inner, small
from jaxobj.kernels.cpu.loops.intrinsics import clear, copy, lowest_bit, prefetch
from jaxobj.kernels.cpu.loops.memory import empty
from jaxobj.kernels.cpu.loops.packs import add_pack, load_rounded
from jaxobj.kernels.cpu.loops.pool import are_equal
from jaxobj.kernels.cpu.operands import SparsePool, room_for_bins
from jaxobj.kernels.sparse import SparseIndex

START, LENGTH, ROOM = range(3)  # of a region
_AHEAD = 8  # rows between a prefetch and its use
_STRIDE = 16  # of a search along a list


@inner
def _list_ids(
    heap: Any, index: SparseIndex, band: int, rows: Buffer, low: int, ids: Buffer, places: Buffer
) -> int:
    """These rows' distinct ones, in order, less `low`; `places` leads to them. Returns how many."""
    bits = empty(heap, (len(places) // 64 + 1,), np.uint64)
    clear(bits)
    for row in rows:
        for entry in range(index.bounds[band, row], index.bounds[band + 1, row]):
            own = uint64(index.ids[uint64(entry)] - low)
            bits[own >> uint64(6)] |= uint64(1) << (own & uint64(63))
    count = 0
    for at in range(len(bits)):
        word = bits[uint64(at)]
        while word:
            own = uint64(64 * at) + lowest_bit(word)
            ids[uint64(count)], places[own] = own, count
            count, word = count + 1, word & (word - uint64(1))
    return count


@inner
def _add_rows(
    index: SparseIndex, band: int, rows: Buffer, stats: Buffer, shifts: Buffer, lane: int, low: int,
    places: Any, raw: Buffer,
) -> None:  # fmt: skip
    """Four lanes. The last of `raw` gets the totals. Without `places`, every id has one."""
    firsts, stops, lanes = index.bounds[band], index.bounds[band + 1], stats.shape[1]
    for at in range(len(rows)):
        row, later = uint64(rows[uint64(at)]), uint64(rows[uint64(min(at + _AHEAD, len(rows) - 1))])
        prefetch(index.ids, uint64(firsts[later]))
        prefetch(stats, later * uint64(lanes))
        values = load_rounded(stats, uint64(np.int64(row) * lanes + lane), shifts, uint64(lane), 4)
        add_pack(raw, uint64(4 * len(raw) - 4), values)
        for entry in range(firsts[row], stops[row]):
            add_pack(raw, uint64(4) * _place(places, index.ids[uint64(entry)] - low), values)


@small
def _place(places: Any, own: int) -> Any:
    if places is None:
        return uint64(own)
    return uint64(places[uint64(own)])


@inner
def _sum_rows(
    heap: Any, index: SparseIndex, band: int, rows: Buffer, entries: int, stats: Buffer,
    shifts: Buffer,
) -> tuple[Buffer, Buffer]:  # fmt: skip
    """The ids, and their `[layers, ids + 1, 4]` running sums, which end with the totals."""
    low: Any = np.int64(index.group_starts[2 * index.bands[band]])
    size = index.group_starts[2 * index.bands[band + 1]] - low
    is_full = size <= entries  # then most ids occur, and finding out which would take longer
    places = empty(heap, (0 if is_full else size,), np.int32)
    ids = empty(heap, (min(size, entries),), np.int32)
    ids = ids[: size if is_full else _list_ids(heap, index, band, rows, low, ids, places)]
    raw = empty(heap, (stats.shape[1] // 4, len(ids) + 1, 4), np.float64)
    clear(raw)
    for layer in range(len(raw)):
        if is_full:
            _add_rows(index, band, rows, stats, shifts, 4 * layer, low, None, raw[layer])
        else:
            _add_rows(index, band, rows, stats, shifts, 4 * layer, low, places, raw[layer])
    count, group = uint64(0), -1
    for at in range(len(ids)):
        own, is_heard = low + (at if is_full else ids[uint64(at)]), False
        goes_on = 1.0 if index.groups[uint64(own)] == group else 0.0
        for layer in range(len(raw)):
            new, old, before = (
                raw[layer, count],
                raw[layer, uint64(at)],
                raw[layer, max(count, uint64(1)) - uint64(1)],
            )
            for lane in range(4):
                is_heard |= old[lane] != 0
                new[lane] = old[lane] + (before[lane] if goes_on else 0.0)
        ids[count], count = own, count + uint64(is_heard)
        group = index.groups[uint64(own)] if is_heard else group
    return ids[: np.int64(count)], raw


@inner
def _subtract(
    index: SparseIndex, ids: Buffer, raw: Buffer, pool: SparsePool, start: int, stop: int
) -> None:
    """Take a child's running sums from its parent's, which lie from `start` to `stop`."""
    at, listed = start, pool.ids
    for own in range(len(ids)):
        first = ids[uint64(own)]
        end = index.group_starts[uint64(index.groups[uint64(first)] + 1)]
        end = min(end, ids[uint64(own + 1)]) if own + 1 < len(ids) else end
        while at + _STRIDE < stop and listed[uint64(at + _STRIDE)] < first:
            at += _STRIDE
        while at < stop and listed[uint64(at)] < first:
            at += 1
        while at < stop and listed[uint64(at)] < end:
            for lane in range(len(pool.sums)):
                pool.sums[lane, uint64(at)] -= raw[lane >> 2, uint64(own), lane & 3]
            at += 1


@inner
def _drop_empty(index: SparseIndex, pool: SparsePool, start: int, stop: int) -> int:
    """Returns how many bins are left."""
    kept, group = start, -1
    for at in range(start, stop):
        own, is_empty = index.groups[uint64(pool.ids[uint64(at)])], True
        if own == group:
            is_empty = are_equal(pool.sums, at, kept - 1)
        else:
            for lane in range(len(pool.sums)):
                is_empty &= pool.sums[lane, uint64(at)] == 0
        if not is_empty:
            pool.ids[uint64(kept)], group = pool.ids[uint64(at)], own
            for lane in range(len(pool.sums)):
                pool.sums[lane, uint64(kept)] = pool.sums[lane, uint64(at)]
            kept += 1
    return kept - start


@inner
def sum_node(
    heap: Any, index: SparseIndex, band: int, rows: Buffer, stats: Buffer, shifts: Buffer,
    pool: SparsePool, slot: int, parent: int,
) -> None:  # fmt: skip
    """Into `slot`, and out of the `parent`'s. Slot 0 is the root, and has no parent."""
    entries, before = 0, 0
    for row in rows:
        entries += index.bounds[band + 1, row] - index.bounds[band, row]
    ids, raw = _sum_rows(heap, index, band, rows, entries, stats, shifts)
    region, totals = pool.regions[band, slot], pool.totals[band]
    region[LENGTH], region[ROOM] = len(ids), room_for_bins(entries)
    for lane in range(len(pool.sums)):
        totals[slot, lane, 0] = raw[lane >> 2, raw.shape[1] - 1, lane & 3]
    if slot == 0:
        before = index.column_starts[index.bands[band]]
        region[START] = room_for_bins(before)
    else:
        whole = pool.regions[band, parent]
        _subtract(index, ids, raw, pool, whole[START], whole[START] + whole[LENGTH])
        for lane in range(len(pool.sums)):
            totals[parent, lane, 0] -= totals[slot, lane, 0]
        whole[ROOM] -= region[ROOM]
        if whole[LENGTH] > whole[ROOM]:
            whole[LENGTH] = _drop_empty(index, pool, whole[START], whole[START] + whole[LENGTH])
        region[START] = whole[START] + whole[ROOM]
    copy(ids, pool.ids[region[START] : region[START] + len(ids)])
    for lane in range(len(pool.sums)):
        target, source = pool.sums[lane, region[START] :], raw[lane >> 2]
        for at in range(len(ids)):
            target[uint64(at)] = source[uint64(at), lane & 3]


@inner
def leave_empty(task: int, tasks: int, heap: Any, arrays: Any) -> None:
    """Its outputs are memory that nothing has written to."""
