"""One call that sums, subtracts and scans a wave of new nodes, on any number of threads.

Only the lighter of two siblings is summed. Its work is cut into *tiles*, by features and by rows,
which threads claim in order. A tile with all of a node's rows is stored and scanned while it is in
the cache. The others are added up by *joins*, which come last, and so wait only for work under way.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from jaxobj.kernels.arrays import BUNDLE_BINS
from jaxobj.kernels.cpu.loops.choice import choose, desk_for, scan_features
from jaxobj.kernels.cpu.loops.columns import Columns, columns_of, joint_bins, unbundle
from jaxobj.kernels.cpu.loops.compiling import Buffer, inner, share
from jaxobj.kernels.cpu.loops.fill import (
    AHEAD,
    add_packs,
    add_pairs,
    find_shifts,
    has_faint_rows,
)
from jaxobj.kernels.cpu.loops.intrinsics import atomic_add, clear, copy, wait_for
from jaxobj.kernels.cpu.loops.lists import gather, rows_in
from jaxobj.kernels.cpu.loops.memory import empty
from jaxobj.kernels.cpu.loops.pool import are_equal, clear_bins, drop_empty, run_along, subtract
from jaxobj.kernels.cpu.operands import CACHED_BYTES, PART_ROWS, PARTS, Lists, Pool, Table

_BATCH = 8192  # rows gathered before they are added
_SCAN_ROWS = 1000  # that take as long to add as two nodes' bins take to scan
_LEAST_COLUMNS = 4  # in a tile, or reading the rows again would cost more than it saves

# The columns of a plan, which has an entry for each root or pair of siblings, and one to end it.
_LIGHT, _HEAVY, _PARENT, _ROWS, _OTHERS, _COST = range(6)
_GROUPS, _ROW_PARTS, _TILE, _JOIN, _BUFFER = range(6, 11)
# The columns of `counters`. The last row's first is the number of tiles and joins claimed.
_FILLED, _SCANNED = range(2)


class _Room(NamedTuple):
    """One thread's own."""

    rows: Buffer
    shifts: Buffer
    sources: Buffer  # the columns of codes that a tile reads
    places: Buffer  # and where their bins are
    kept: Buffer


@inner
def _plan(
    first: int, lists: Lists, pool: Pool, threads: int, columns: int, raws: Buffer, plan: Buffer
) -> None:
    total, least = 0, min(columns, -(-columns * BUNDLE_BINS * raws.strides[2] // CACHED_BYTES))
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
        parts = min(int(np.ceil(PARTS * busy / least)), own[_ROWS] // PART_ROWS)
        parts = max(1, min(parts, len(raws) - threads - own[_BUFFER]))
        wanted = min(threads, int(np.ceil(2 * busy / parts)), columns // _LEAST_COLUMNS)
        own[_GROUPS], own[_ROW_PARTS] = max(least, wanted), parts
        after[_TILE] = own[_TILE] + own[_GROUPS] * parts
        after[_JOIN] = own[_JOIN] + (parts > 1) * min(columns, max(least, threads))
        after[_BUFFER] = own[_BUFFER] + (parts > 1) * parts


@inner
def _sources(
    table: Table, columns: Columns, low: int, high: int, is_bundled: bool, sums: Buffer, base: int,
    room: _Room,
) -> int:  # fmt: skip
    """List what to read for columns `low` to `high`, and where to add it. Returns how many."""
    count = 0
    for column in range(low, high):
        first, last = columns.firsts[column], columns.firsts[column + 1]
        for index in range(first, first + 1 if is_bundled else last):
            source, place = np.int64(columns.features[index]), columns.starts[index] - base
            if is_bundled and table.bundles.stride[source]:
                place = joint_bins(sums, column)
                clear(sums[place : place + BUNDLE_BINS])
            room.sources[count] = table.bundles.column[source] if is_bundled else source
            room.places[count], count = place * sums.shape[1], count + 1
    return count


@inner
def _fill(
    table: Table, columns: Columns, lists: Lists, pool: Pool, planned: Buffer, part: int, low: int,
    high: int, raw: Buffer, base: int, room: _Room,
) -> None:  # fmt: skip
    """Sum a part of a node's rows, for columns `low` to `high`, into `raw` less `base`."""
    starts, parent, bundles = columns.starts, planned[_PARENT], table.bundles
    first, last = share(part, planned[_ROW_PARTS], planned[_ROWS])
    begin, end = columns.firsts[low], columns.firsts[high]
    is_bundled = len(bundles.codes) > 0 and last - first > BUNDLE_BINS
    codes, shifts = bundles.codes if is_bundled else table.codes, room.shifts
    g, h, joined, _ = table.values
    for layer in range(len(raw)):
        sums = raw[layer]
        if planned[_HEAVY] < 0 or planned[_ROW_PARTS] > 1:
            clear(sums[starts[begin] - base : starts[end] - base])
        else:
            for index in range(begin, end):
                feature = columns.features[index]
                own = pool.codes[parent, table.starts[feature] :][: pool.entries[parent, feature]]
                clear_bins(sums[starts[index] - base :][: bundles.widths[feature]], own)
        count = _sources(table, columns, low, high, is_bundled, sums, base, room)
        sources, places = room.sources[:count], room.places[:count]
        span = uint64(sources[0]), uint64(sources[-1])
        for start in range(first, last, _BATCH):
            stop = min(last, start + _BATCH)
            count = gather(room.rows, lists.order, lists.spans, planned[_LIGHT], start, stop)
            rows = room.rows[: count + AHEAD]
            if len(joined):
                lane = uint64(8 * layer)
                add_packs(sums, rows, codes, sources, places, span, joined, shifts, lane)
            elif columns.are_regular:
                add_pairs(sums[starts[low] - base :], rows, codes, None, places, span, g, h, shifts)
            else:
                add_pairs(sums, rows, codes, sources, places, span, g, h, shifts)
        for column in range(low, high if is_bundled else low):
            if bundles.stride[columns.features[columns.firsts[column]]]:
                unbundle(sums, base, bundles, columns, column)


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
        count = table.bundles.widths[feature] if is_root else pool.entries[heavy, feature]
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


@inner
def sum_wave(thread: int, threads: int, heap: Any, arrays: Any) -> None:
    """For the nodes from `first` to `stop`. With no `question`, all bins are kept."""
    firsts, stops, table, lists, sizes, question, pool, counters, raws, answer = arrays
    first, stop = int(firsts[0]), int(stops[0])
    columns, lanes = columns_of(heap, table.bundles, table.is_usable), sizes.shape[1] - 1
    plan = empty(heap, ((stop - first) // (1 + (first > 0)) + 1, _BUFFER + 1), np.int64)
    like, _, _, numbers = table.values
    starts, widths = table.starts, table.bundles.widths
    desk, features = desk_for(heap, like, numbers[0], pool, widths), columns.features
    rows, kept = empty(heap, (_BATCH + AHEAD,), np.uint32), empty(heap, (raws.shape[2],), np.uint32)
    sources, places = (
        empty(heap, (len(features),), np.uint32),
        empty(heap, (len(features),), np.uint64),
    )
    room, count = (
        _Room(rows, empty(heap, (lanes,), np.float64), sources, places, kept),
        len(columns.firsts) - 1,
    )
    find_shifts(sizes, room.shifts)
    keeps_all = question is None or has_faint_rows(sizes, room.shifts[numbers[1]], like)
    _plan(first, lists, pool, threads, count, raws, plan)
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
        groups = plan[entry + 1, _JOIN] - planned[_JOIN] if is_join else planned[_GROUPS]
        low, high = share(index if is_join else index // parts, groups, count)
        begin, end, base = columns.firsts[low], columns.firsts[high], 0
        if is_join:
            raw, a, b = raws[shared], columns.starts[begin], columns.starts[end]
            wait_for(counters[entry], _FILLED, parts * planned[_GROUPS])
            for part in range(1, parts):
                for layer in range(len(raw)):
                    _accumulate(raws[shared + part, layer, a:b], raw[layer, a:b])
        else:
            raw = raws[thread if parts == 1 else shared + index % parts]
            base = np.int64(columns.starts[begin]) * (parts == 1)
            _fill(table, columns, lists, pool, planned, index % parts, low, high, raw, base, room)
            if parts > 1:
                atomic_add(counters[entry], _FILLED, 1)
                continue
        _store(table, columns, pool, planned, begin, end, raw, base, keeps_all, stop == 1, room)
        nodes = planned[_LIGHT : _LIGHT + 1 + (planned[_HEAVY] >= 0)]
        for node in nodes:
            scan_features(
                question, pool, starts, features[begin:end], node, node - first, desk, answer
            )
        if atomic_add(counters[entry], _SCANNED, high - low) + high - low == count:
            for node in nodes:
                choose(question, pool, starts, widths, features, node, node - first, desk, answer)
