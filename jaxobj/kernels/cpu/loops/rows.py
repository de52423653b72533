"""Passes that take each row by itself: into its bins, into its group's sum, and through a loss."""

from typing import Any

import numpy as np
from numba import uint32, uint64

from jaxobj.kernels.cpu.loops.compiling import inner, share
from jaxobj.kernels.cpu.loops.intrinsics import address_of, call_address, clear
from jaxobj.kernels.cpu.loops.memory import empty
from jaxobj.kernels.cpu.operands import PLUG_LANES

_ENCODED_TOGETHER = 128  # rows, whose searches overlap


@inner
def _halve(column: Any, edges: Any, stride: int, code: Any) -> None:
    last = uint32(len(edges) - 1)
    for row in range(len(column)):
        probe = min(uint32(code[row] + uint32(stride - 1)), last)
        code[row] += uint32(stride) * (column[row] >= edges[probe])


@inner
def encode(task: int, tasks: int, heap: Any, arrays: Any) -> None:
    """A binary search of each value's thresholds."""
    values, thresholds, by_row, by_feature = arrays
    column, code = (
        empty(heap, (_ENCODED_TOGETHER,), values.dtype),
        empty(heap, (_ENCODED_TOGETHER,), np.uint32),
    )
    first, last = share(task, tasks, len(values))
    longest = 1
    while 2 * longest < thresholds.shape[1]:
        longest *= 2
    for start in range(first, last, _ENCODED_TOGETHER):
        count = min(_ENCODED_TOGETHER, last - start)
        for f in range(len(thresholds)):
            for row in range(count):
                column[row], code[row] = values[uint64(start + row), f], 0
            stride = longest
            while stride:
                _halve(column[:count], thresholds[f], stride, code)
                stride >>= 1
            for row in range(count):
                by_row[uint64(start + row), f] = by_feature[f, uint64(start + row)] = code[row]


@inner
def sum_groups(task: int, tasks: int, heap: Any, arrays: Any) -> None:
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


@inner
def call_plug(task: int, tasks: int, heap: Any, arrays: Any) -> None:
    """Run a function from `plug` on a task's rows."""
    entry, values, margins, labels, results = arrays
    first, last = share(task, tasks, len(margins) // PLUG_LANES)
    if first < last:
        sizes = PLUG_LANES * first, PLUG_LANES * last, len(margins)
        places = address_of(values), address_of(margins), address_of(labels), address_of(results)
        call_address(np.int64(entry[0]) + (np.int64(entry[1]) << 32), sizes + places)
