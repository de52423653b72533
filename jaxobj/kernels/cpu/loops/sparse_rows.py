"""Routing sparse rows, by the stored entries of the columns that split them.

A row is labelled with its node's *slot*. The heavier child keeps its parent's, so only the lighter
one's rows are touched.
"""

from typing import Any

import numpy as np
from numba import uint64

from jaxobj.kernels.cpu.loops.compiling import Buffer, inner
from jaxobj.kernels.cpu.loops.intrinsics import clear
from jaxobj.kernels.cpu.loops.memory import empty
from jaxobj.kernels.cpu.operands import Ledger
from jaxobj.kernels.sparse import SparseIndex

_NEW = -1  # the owner of a slot, until its rows are known


@inner
def _move_stored(
    index: SparseIndex, absent: int, column: int, first: int, count: int, splits: Any,
    ledger: Ledger, found: Buffer,
) -> int:  # fmt: skip
    """Move the rows that do not go the way of an absent entry. Returns how many there were."""
    (feature, left, goes_left), total = splits, 0
    for entry in range(index.column_starts[column], index.column_starts[column + 1]):
        row, code = index.column_rows[uint64(entry)], index.column_codes[uint64(entry)]
        own = ledger.owners[uint64(ledger.labels[uint64(row)])] - first
        is_split = 0 <= own < count and feature[own] == column and left[own] != first + own
        if is_split and goes_left[own, code] != goes_left[own, absent]:
            slot = (left[own] + 1) // 2
            ledger.labels[uint64(row)], found[uint64(total)] = slot, row
            ledger.counts[slot] += 1
            total += 1
    return total


@inner
def _exchange(ledger: Ledger, others: Buffer, found: Buffer) -> int:
    """Relabel each row from `others`, and list those in new slots afresh."""
    total = 0
    for row in range(len(ledger.labels)):
        slot = others[uint64(ledger.labels[uint64(row)])]
        ledger.labels[uint64(row)], found[uint64(total)] = slot, row
        total += ledger.owners[uint64(slot)] == _NEW
    return total


@inner
def route_rows(task: int, tasks: int, heap: Any, arrays: Any) -> None:
    """Divide the rows of each node that splits, and list the lighter children's."""
    level, index, absent, splits, ledger = arrays
    first, count, (feature, left, goes_left) = level[0], level[1] - level[0], splits
    labels, slots, owners, counts, parents, listed, ends = ledger
    splitting, size = empty(heap, (count,), np.int64), 0
    for own in range(count):
        if left[own] != first + own:
            slot = (left[own] + 1) // 2
            owners[slot], counts[slot], parents[slot] = _NEW, 0, slots[first + own]
            splitting[size], size = own, size + 1
    is_read, found = (
        empty(heap, (len(absent),), np.bool_),
        empty(heap, (len(labels) + 1,), np.int32),
    )
    clear(is_read)
    total = 0
    for own in splitting[:size]:
        column = feature[own]
        if not is_read[column]:
            is_read[column] = True
            total += _move_stored(
                index, absent[column], column, first, count, splits, ledger, found[total:]
            )
    are_heavier = False
    for own in splitting[:size]:
        slot = (left[own] + 1) // 2
        counts[parents[slot]] -= counts[slot]
        are_heavier |= counts[slot] > counts[parents[slot]]
    others = empty(heap, (len(owners) * are_heavier,), np.int32)
    for slot in range(len(others)):
        others[slot] = slot
    for own in splitting[:size]:
        slot, is_right = (left[own] + 1) // 2, goes_left[own, absent[feature[own]]]
        parent = parents[slot]
        if counts[slot] > counts[parent]:
            others[slot], others[parent], is_right = parent, slot, not is_right
            counts[slot], counts[parent] = counts[parent], counts[slot]
        light, heavy = left[own] + is_right, left[own] + (not is_right)
        slots[light], slots[heavy], owners[parent] = slot, parent, heavy
    total, start = _exchange(ledger, others, found) if are_heavier else total, 0
    for own in splitting[:size]:
        slot = (left[own] + 1) // 2
        owners[slot] = left[own] + (slots[left[own]] != slot)
        ends[slot], start = start, start + counts[slot]
    for row in found[:total]:
        slot = labels[uint64(row)]
        listed[uint64(ends[slot])] = row
        ends[slot] += 1
