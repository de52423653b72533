"""Walking finished trees with sparse rows."""

from typing import Any

import numpy as np
from numba import uint64

from jaxobj.kernels.arrays import Forest
from jaxobj.kernels.cpu.loops.compiling import inner, share
from jaxobj.kernels.cpu.loops.forest import sum_plainly
from jaxobj.kernels.cpu.loops.intrinsics import clear
from jaxobj.kernels.cpu.loops.memory import empty, free_all, new_heap

_BLOCK = 32  # rows


@inner
def sum_forest(task: int, tasks: int, heap: Any, arrays: Any) -> None:
    """A few rows at a time are spread over the columns that the trees use, and one for the rest."""
    sizes, (starts, columns, values, absent), forest, total = arrays
    trees, depth, scratch = sizes[0], sizes[1], new_heap()
    first, last = share(task, tasks, min(sizes[2], len(total)))
    if task == 0:
        clear(total[sizes[2] :])
    places, feature = (
        empty(heap, (len(absent),), np.int32),
        empty(heap, forest.left.shape, np.int32),
    )
    blank, count = empty(heap, (len(absent) + 1,), values.dtype), 1
    clear(places)
    blank[0] = 0
    for at in range(trees * feature.shape[1]):
        own = forest.feature.flat[at]
        if places[own] == 0:
            places[own], blank[count], count = count, absent[own], count + 1
        feature.flat[at] = places[own]
    _, threshold, missing_left, left, is_categorical, bits, leaves = forest
    narrow = Forest(feature, threshold, missing_left, left, is_categorical, bits, leaves)
    block = empty(heap, (min(_BLOCK, last - first), count), values.dtype)
    for row in range(len(block)):
        for place in range(count):
            block[row, uint64(place)] = blank[uint64(place)]
    for start in range(first, last, _BLOCK):
        stop = min(last, start + _BLOCK)
        for row in range(start, stop):
            for entry in range(starts[row], starts[row + 1]):
                place = places[uint64(columns[uint64(entry)])]
                block[uint64(row - start), uint64(place)] = values[uint64(entry)]
        sum_plainly(scratch, narrow, trees, depth, block[: stop - start], total[start:stop])
        free_all(scratch)
        for row in range(start, stop):
            for entry in range(starts[row], starts[row + 1]):
                place = places[uint64(columns[uint64(entry)])]
                block[uint64(row - start), uint64(place)] = blank[uint64(place)]
