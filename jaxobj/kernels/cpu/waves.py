"""One call that sums, subtracts and scans a wave of new nodes, on any number of threads.

Only the lighter of two siblings is summed. Its work is cut into *tiles*, by features and by rows,
which threads claim in order. A tile with all of a node's rows is stored and scanned while it is in
the cache. The others are added up by *joins*, which come last, and so wait only for work under way.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from jaxobj.kernels.cpu.choice import choose, desk_for, scan_features
from jaxobj.kernels.cpu.compiling import Buffer, inner, loop, share
from jaxobj.kernels.cpu.fill import (
    AHEAD,
    Columns,
    Table,
    add_packs,
    add_pairs,
    columns_of,
    find_shifts,
    has_faint_rows,
)
from jaxobj.kernels.cpu.intrinsics import atomic_add, clear, copy, wait_for
from jaxobj.kernels.cpu.lists import Lists, gather, rows_in
from jaxobj.kernels.cpu.pool import Pool, are_equal, clear_bins, drop_empty, run_along, subtract

_BATCH = 8192  # rows gathered before they are added
_CACHED_BYTES = 2**18  # of histogram in one tile
_PART_ROWS = 2**14  # with fewer, a join would cost a few percent of what the rows do
_PARTS = 8  # for each thread, so that the last to finish is not far behind
_SCAN_ROWS = 1000  # that take as long to add as two nodes' bins take to scan
_LEAST_FEATURES = 4  # in a tile, or reading the rows again would cost more than it saves

# The columns of a plan, which has an entry for each root or pair of siblings, and one to end it.
_LIGHT, _HEAVY, _PARENT, _ROWS, _OTHERS, _COST = range(6)
_GROUPS, _ROW_PARTS, _TILE, _JOIN, _BUFFER = range(6, 11)
# The columns of `counters`. The last row's first is the number of tiles and joins claimed.
_FILLED, _SCANNED = range(2)


class _Room(NamedTuple):
    """One thread's own."""

    rows: Buffer
    shifts: Buffer
    places: Buffer
    kept: Buffer


@inner
def cached_groups(size: int) -> int:
    return -(-size // _CACHED_BYTES)


def buffers(threads: int, rows: int, size: int) -> int:
    """How many histograms a call fills at a time, at most, if a layer has `size` bytes."""
    shared = min(2 * _PARTS * threads // cached_groups(size) + 1, rows // _PART_ROWS)
    return threads + shared * (threads > 1)


@inner
def _plan(
    first: int, lists: Lists, pool: Pool, threads: int, features: int, size: int, plan: Buffer
) -> None:
    total, least = 0, min(features, cached_groups(size))
    clear(plan)
    for entry in range(len(plan) - 1):
        own = plan[entry]
        if first == 0:
            light, heavy, rows, others = entry, -1, rows_in(lists.spans, entry), 0
            pool.slots[light] = light
        else:
            light, heavy = first + 2 * entry, first + 2 * entry + 1
            rows, others = rows_in(lists.spans, light), rows_in(lists.spans, heavy)
            own[_PARENT] = pool.slots[lists.parents[light]]
            if others < rows:
                light, heavy, rows, others = heavy, light, others, rows
            pool.slots[light], pool.slots[heavy] = (light + 1) // 2, own[_PARENT]
        own[_LIGHT], own[_HEAVY], own[_ROWS], own[_OTHERS] = light, heavy, rows, others
        own[_COST] = rows + min(_SCAN_ROWS, 4 * (rows + others) + 32)
        total += own[_COST]
    for entry in range(len(plan) - 1):
        own, after = plan[entry], plan[entry + 1]
        busy = own[_COST] * threads / total if threads > 1 else 0.0  # threads that it can occupy
        parts = int(np.ceil(_PARTS * busy / cached_groups(size)))  # `buffers` relies on this
        parts = max(1, min(parts, own[_ROWS] // _PART_ROWS))
        wanted = min(threads, int(np.ceil(2 * busy / parts)), features // _LEAST_FEATURES)
        own[_GROUPS], own[_ROW_PARTS] = max(least, wanted), parts
        after[_TILE] = own[_TILE] + own[_GROUPS] * parts
        after[_JOIN] = own[_JOIN] + (parts > 1) * min(features, max(least, threads))
        after[_BUFFER] = own[_BUFFER] + (parts > 1) * parts


@inner
def _fill(
    table: Table, columns: Columns, lists: Lists, pool: Pool, planned: Buffer, part: int, low: int,
    high: int, raw: Buffer, base: int, room: _Room,
) -> None:  # fmt: skip
    """Sum a part of a node's rows, for columns `low` to `high`, into `raw` less `base`."""
    features, starts, parent = columns.features, columns.starts, planned[_PARENT]
    first, last = share(part, planned[_ROW_PARTS], planned[_ROWS])
    own_features, places = features[low:high], room.places[: high - low]
    for index in range(high - low):
        places[index] = (starts[low + index] - base) * raw.shape[2]
    span = uint64(features[low]), uint64(features[high - 1])
    codes, shifts = table.codes, room.shifts
    g, h, joined, _ = table.values
    for layer in range(len(raw)):
        sums = raw[layer]
        if planned[_HEAVY] < 0 or planned[_ROW_PARTS] > 1:
            clear(sums[starts[low] - base : starts[high] - base])
        else:
            for index in range(low, high):
                feature = features[index]
                own = pool.codes[parent, table.starts[feature] :][: pool.entries[parent, feature]]
                clear_bins(sums[starts[index] - base :][: table.widths[feature]], own)
        for start in range(first, last, _BATCH):
            stop = min(last, start + _BATCH)
            count = gather(room.rows, lists.order, lists.spans, planned[_LIGHT], start, stop)
            rows = room.rows[: count + AHEAD]
            if len(joined):
                lane = uint64(8 * layer)
                add_packs(sums, rows, codes, own_features, places, span, joined, shifts, lane)
            elif columns.are_regular:
                add_pairs(sums[starts[low] - base :], rows, codes, None, places, span, g, h, shifts)
            else:
                add_pairs(sums, rows, codes, own_features, places, span, g, h, shifts)


@inner
def _accumulate(part: Buffer, total: Buffer) -> None:
    for index in range(total.size):
        total.flat[uint64(index)] += part.flat[uint64(index)]


@inner
def _store(
    table: Table, columns: Columns, pool: Pool, planned: Buffer, low: int, high: int, raw: Buffer,
    base: int, keeps_all: bool, is_only_root: bool, room: _Room,
) -> None:  # fmt: skip
    light, heavy, is_root = pool.slots[planned[_LIGHT]], planned[_PARENT], planned[_HEAVY] < 0
    for index in range(low, high):
        feature = columns.features[index]
        start = table.starts[feature]
        count = table.widths[feature] if is_root else pool.entries[heavy, feature]
        codes = pool.codes[light, start : start + count]
        for code in range(count if is_root else 0):
            codes[code] = code
        if not is_root:
            copy(pool.codes[heavy, start:], codes)
        run_along(raw, columns.starts[index] - base, codes, pool.sums[light], start)
        for at in range(start, start + count * is_only_root):
            pool.is_known[at] = not are_equal(pool.sums[0], at, max(start, at - 1))
        if not is_root:
            subtract(pool.sums[light], pool.sums[heavy], start, count)
        for side in range(1 if is_root else 2):
            slot, left = heavy if side else light, count
            # With more rows, too few bins are empty to pay for this.
            if not keeps_all and (is_root or planned[_ROWS + side] < len(room.shifts) * count):
                codes = pool.codes[slot, start : start + count]
                left = drop_empty(codes, pool.sums[slot], start, table.values.numbers[1], room.kept)
            pool.entries[slot, feature] = left


@loop
def sum_wave(thread: int, threads: int, arrays: Any) -> None:
    """For the nodes from `first` to `stop`. With no `question`, all bins are kept."""
    firsts, stops, table, lists, sizes, question, pool, counters, raws, answer = arrays
    first, stop = int(firsts[0]), int(stops[0])
    columns, lanes = columns_of(table), sizes.shape[1] - 1
    plan = np.empty(((stop - first) // (1 + (first > 0)) + 1, _BUFFER + 1), np.int64)
    like, _, _, numbers = table.values
    desk, count = desk_for(like, numbers[0], lanes, table.widths), len(columns.features)
    rows, kept = np.empty(_BATCH + AHEAD, np.uint32), np.empty(raws.shape[2], np.uint32)
    room = _Room(rows, np.empty(lanes), np.empty(count, np.uint64), kept)
    find_shifts(sizes, room.shifts)
    keeps_all = question is None or has_faint_rows(sizes, room.shifts[numbers[1]], like)
    _plan(first, lists, pool, threads, count, raws.strides[1], plan)
    tiles, entry, was_join = plan[-1, _TILE], 0, False
    while True:
        claim = atomic_add(counters[-1], 0, 1)
        if claim >= tiles + plan[-1, _JOIN]:
            return
        is_join = claim >= tiles
        column, index = (_JOIN, claim - tiles) if is_join else (_TILE, claim)
        entry, was_join = entry * (is_join == was_join), is_join
        while plan[entry + 1, column] <= index:
            entry += 1
        planned, index = plan[entry], index - plan[entry, column]
        parts, shared = planned[_ROW_PARTS], threads + planned[_BUFFER]
        if is_join:
            low, high = share(index, plan[entry + 1, _JOIN] - planned[_JOIN], count)
            raw, base, start, end = raws[shared], 0, columns.starts[low], columns.starts[high]
            wait_for(counters[entry], _FILLED, parts * planned[_GROUPS])
            for part in range(1, parts):
                for layer in range(len(raw)):
                    _accumulate(raws[shared + part, layer, start:end], raw[layer, start:end])
        else:
            part, (low, high) = index % parts, share(index // parts, planned[_GROUPS], count)
            raw = raws[thread if parts == 1 else shared + part]
            base = np.int64(columns.starts[low]) * (parts == 1)
            _fill(table, columns, lists, pool, planned, part, low, high, raw, base, room)
            if parts > 1:
                atomic_add(counters[entry], _FILLED, 1)
                continue
        _store(table, columns, pool, planned, low, high, raw, base, keeps_all, stop == 1, room)
        nodes, features = planned[_LIGHT : _LIGHT + 1 + (planned[_HEAVY] >= 0)], columns.features
        for node in nodes:
            scan_features(
                question, pool, table, features[low:high], node, node - first, desk, answer
            )
        if atomic_add(counters[entry], _SCANNED, high - low) + high - low == count:
            for node in nodes:
                choose(question, pool, table, features, node, node - first, desk, answer)
