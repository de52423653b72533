"""One call that sums and scans a wave of new nodes of sparse rows, with a task for each band.

One sweep along a node's list, with no regard for where features end, finds the best feature. That
one is then laid out as a dense table's is, for the same scan to make the split.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from jaxobj.kernels import formulae
from jaxobj.kernels.arrays import ALPHA, MIN_CHILD_ROWS, Question
from jaxobj.kernels.cpu.loops.choice import Desk, choose, desk_for, scan_features
from jaxobj.kernels.cpu.loops.compiling import Buffer, inner, small
from jaxobj.kernels.cpu.loops.fill import find_shifts
from jaxobj.kernels.cpu.loops.intrinsics import atomic_add, clear
from jaxobj.kernels.cpu.loops.memory import empty, free_all, new_heap
from jaxobj.kernels.cpu.loops.packs import any_of, item, load, pack_like
from jaxobj.kernels.cpu.loops.pool import are_equal
from jaxobj.kernels.cpu.loops.scan import gains_at, has_limits, read_outputs
from jaxobj.kernels.cpu.loops.sparse_sums import LENGTH, START, sum_node
from jaxobj.kernels.cpu.operands import SPARE, WIDTH, Answer, Pool, SparsePool
from jaxobj.kernels.sparse import SparseIndex


class _Search(NamedTuple):
    entries: SparseIndex
    pool: SparsePool
    question: Question
    is_usable: Buffer
    # One thread's room for one feature, which is number 0 there.
    alone: Pool
    zero: Buffer
    width: Buffer
    desk: Desk
    answer: Answer


@small
def _may_use(search: _Search, place: int, feature: int) -> bool:
    is_allowed, is_usable = search.question.is_allowed, search.is_usable
    return (is_allowed.size == 0 or is_allowed[place, feature]) and (
        len(is_usable) == 0 or is_usable[feature]
    )


@small
def _is_special(search: _Search, feature: int) -> bool:
    """Whether its candidates are more than its bins' running sums, or obey more rules."""
    flags, signs = search.entries.is_special, search.question.monotone
    return (len(flags) > 0 and flags[feature]) or (len(signs) > 0 and signs[feature] != 0)


@inner
def _first_from(ids: Buffer, low: int, high: int, wanted: int) -> int:
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ids[middle] < wanted else (low, middle)
    return low


@inner
def _lay_out(search: _Search, band: int, slot: int, feature: int) -> None:
    """Running sums from the missing values up, in `search.alone`."""
    pool, starts = search.pool, search.entries.group_starts[2 * feature :]
    region, totals = pool.regions[band, slot], pool.totals[band, slot]
    first = _first_from(pool.ids, region[START], region[START] + region[LENGTH], starts[0])
    middle = _first_from(pool.ids, first, region[START] + region[LENGTH], starts[1])
    stop = _first_from(pool.ids, middle, region[START] + region[LENGTH], starts[2])
    sums, codes, absent = search.alone.sums[0], search.alone.codes[0], starts[1] - starts[0]
    count = int(absent > 0 and (first == middle or pool.ids[first] != starts[0]))
    codes[0] = 0
    for lane in range(len(totals)):
        sums[lane, 0] = 0
    for at in range(first, middle):
        codes[count] = pool.ids[at] - starts[0]
        for lane in range(len(totals)):
            sums[lane, count] = pool.sums[lane, at]
        count += 1
    for at in range(stop, middle - 1, -1):
        codes[count] = absent if at == stop else absent + starts[2] - pool.ids[at]
        for lane in range(len(totals)):
            sums[lane, count] = totals[lane, 0] - (pool.sums[lane, at - 1] if at > middle else 0)
        count += 1
    search.alone.entries[0, 0], search.width[0] = count, starts[2] - starts[0] + 1


@inner
def _scan_alone(
    search: _Search, band: int, slot: int, place: int, feature: int, is_root: bool, is_chosen: bool
) -> Any:
    """One feature's best gain."""
    _lay_out(search, band, slot, feature)
    whole, own, width = search.question, slice(feature, feature + 1), search.width[0]
    question = Question(
        whole.rules, whole.by_output, whole.thresholds[own], whole.is_categorical[own],
        whole.monotone[own], whole.luck[own], whole.is_allowed[:0], whole.bounds,
    )  # fmt: skip
    sums, codes, entries, slots, _ = search.alone
    is_known = search.pool.is_known[search.entries.group_starts[2 * feature] + feature :][:width]
    if is_root and whole.is_categorical[feature]:
        clear(is_known)
        for at in range(1, entries[0, 0]):
            is_known[codes[0, at]] = not are_equal(sums[0], at, at - 1)
    pool, zero = Pool(sums, codes, entries, slots, is_known), search.zero
    scan_features(question, pool, zero, zero, 0, place, search.desk, search.answer)
    if is_chosen:
        choose(question, pool, zero, search.width, zero, 0, place, search.desk, search.answer)
    return search.answer.gains[place, 0]


@small
def _sweep(search: _Search, band: int, slot: int, place: int, alpha: Any) -> tuple[Any, int]:
    """The best of the features that are not special, and its gain."""
    pool, rules, (outputs, limits, _) = search.pool, search.question.rules, search.desk
    start, real = pool.regions[band, slot, START], rules.dtype.type
    stop, counts = start + pool.regions[band, slot, LENGTH], 2 * len(outputs)
    best, chosen, every = real(-np.inf), -1, pack_like(1, real(0)) > 0
    least = max(1.0, rules[MIN_CHILD_ROWS])
    for at in range(start, stop, WIDTH):
        gains = gains_at(pool.sums, at, limits, outputs, rules, real(0), alpha, every)
        if not any_of(gains > best):
            continue
        rows, total = load(pool.sums, counts * pool.sums.shape[1] + at), limits[2 * counts + 1]
        gains = formulae.if_allowed(gains, formulae.both_reach(rows, total - rows, least))
        if not any_of(gains > best):
            continue
        for lane in range(min(WIDTH, stop - at)):
            if item(gains, lane) > best:
                feature = search.entries.groups[uint64(pool.ids[uint64(at + lane)])] >> 1
                if _may_use(search, place, feature) and not _is_special(search, feature):
                    best, chosen = item(gains, lane), feature
    return best, chosen


@inner
def _best_in_band(
    search: _Search, band: int, slot: int, place: int, is_root: bool
) -> tuple[Any, int]:
    question, (outputs, limits, _) = search.question, search.desk
    totals, rules, bands = search.pool.totals[band, slot], question.rules, search.entries.bands
    read_outputs(totals, 0, rules, question.by_output, question.bounds, place, outputs)
    for lane in range(len(totals)):
        limits[2 * lane], limits[2 * lane + 1] = 0, totals[lane, 0]
    if has_limits(outputs, rules):
        best, chosen = _sweep(search, band, slot, place, rules[ALPHA])
    else:
        best, chosen = _sweep(search, band, slot, place, None)
    may_be_special = len(search.entries.is_special) + len(question.monotone) > 0
    for feature in range(bands[band], bands[band + 1] if may_be_special else 0):
        is_open = _may_use(search, place, feature)
        if _is_special(search, feature) and (is_open or is_root):
            gain = _scan_alone(search, band, slot, place, feature, is_root, False)
            if is_open and (gain > best or (gain == best and feature < chosen)):
                best, chosen = gain, feature
    return best, chosen


@inner
def _search_for(
    heap: Any,
    index: SparseIndex,
    pool: SparsePool,
    question: Question,
    is_usable: Buffer,
    answer: Answer,
) -> _Search:
    nodes, bins = answer.goes_left.shape
    lanes, zero, width = len(pool.sums), empty(heap, (1,), np.int32), empty(heap, (1,), np.int32)
    sums = empty(heap, (1, lanes + lanes % 2, bins + SPARE), np.float64)
    clear(sums)
    zero[0], width[0] = 0, bins
    codes, entries = empty(heap, (1, bins), index.column_codes.dtype), empty(heap, (1, 1), np.int32)
    alone, rules = Pool(sums, codes, entries, zero, pool.is_known), question.rules
    desk = desk_for(heap, rules, question.by_output.shape[1], alone, width)
    gains, cuts = empty(heap, (nodes, 1), rules.dtype), empty(heap, (nodes, 1), np.int32)
    own = Answer(answer.choice, answer.goes_left, gains, cuts)
    return _Search(index, pool, question, is_usable, alone, zero, width, desk, own)


@inner
def sum_wave(band: int, bands: int, heap: Any, arrays: Any) -> None:
    """For the nodes from `first` to `stop`. `answer` has a gain and a feature for each band."""
    level, index, stats, sizes, is_usable, ledger, question, pool, done, answer = arrays
    first, stop, scratch = int(level[0]), int(level[1]), new_heap()
    search, shifts = (
        _search_for(heap, index, pool, question, is_usable, answer),
        empty(heap, (stats.shape[1],), np.float64),
    )
    find_shifts(sizes, shifts)
    for node in range(first, stop):
        if node == 0 or node % 2:
            slot = (node + 1) // 2
            rows = ledger.listed[ledger.ends[slot] - ledger.counts[slot] : ledger.ends[slot]]
            sum_node(scratch, index, band, rows, stats, shifts, pool, slot, ledger.parents[slot])
            free_all(scratch)
        found = _best_in_band(search, band, int(ledger.slots[node]), node - first, node == 0)
        answer.gains[node - first, band], answer.cuts[node - first, band] = found
    if atomic_add(done, 0, 1) + 1 < bands:
        return
    for place in range(stop - first):
        gains, best = answer.gains[place], 0
        for other in range(bands):
            best = other if gains[other] > gains[best] else best
        feature = int(answer.cuts[place, best] if gains[best] > -np.inf else index.bands[best])
        _scan_alone(search, best, int(ledger.slots[first + place]), place, feature, False, True)
        answer.choice.feature[place] = feature
        if not gains[best] > -np.inf:
            answer.choice.gain[place] = -np.inf
