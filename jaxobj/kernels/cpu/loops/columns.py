"""Which features a wave sums, which columns of codes hold them, and where their bins lie."""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from jaxobj.kernels.arrays import BUNDLE_BINS, Bundles
from jaxobj.kernels.cpu.loops.compiling import Buffer, inner
from jaxobj.kernels.cpu.loops.intrinsics import from_entry
from jaxobj.kernels.cpu.loops.memory import empty
from jaxobj.kernels.cpu.operands import staggered


class Columns(NamedTuple):
    features: Buffer  # column by column
    starts: Buffer  # where their bins are while they are filled, and then where the last end
    firsts: Buffer  # where each column's features begin among those, and then where the last end
    are_regular: bool  # whether they are all the features, each alone and with 256 bins


@inner
def columns_of(heap: Any, bundles: Bundles, is_usable: Buffer) -> Columns:
    size, count, columns, end, last, are_regular = len(bundles.order), 0, 0, 0, -1, True
    features, starts = empty(heap, (size,), np.uint32), empty(heap, (size + 1,), np.uint32)
    firsts = empty(heap, (size + 1,), np.int64)
    for index in range(size):
        feature = bundles.order[index]
        is_last_chance = count == 0 and index == size - 1  # the root's sums are always wanted
        if len(is_usable) == 0 or is_usable[feature] or is_last_chance:
            features[count], starts[count], firsts[columns] = feature, staggered(end), count
            columns, last = columns + (bundles.column[feature] != last), bundles.column[feature]
            count, end = count + 1, end + bundles.widths[feature]
        are_regular &= bundles.widths[feature] == 256 and feature == index
    starts[count], firsts[columns] = staggered(end), count
    return Columns(features[:count], starts, firsts[: columns + 1], are_regular and count == size)


@inner
def joint_bins(sums: Buffer, column: int) -> int:
    """Where a bundle's own bins start. They come after those of all the features."""
    return len(sums) - (column + 1) * staggered(BUNDLE_BINS)


@inner
def unbundle(sums: Buffer, base: int, bundles: Bundles, columns: Columns, column: int) -> None:
    """From a bundle's `[bins, lanes]` sums to those of each of its features."""
    lanes, size = sums.shape[1], BUNDLE_BINS
    joint = from_entry(sums, joint_bins(sums, column) * lanes)
    for index in range(columns.firsts[column], columns.firsts[column + 1]):
        feature, start = columns.features[index], columns.starts[index] - base
        stride, width = bundles.stride[feature], bundles.widths[feature]
        for higher in range(stride * width, size, stride * width):  # sum the higher digits away
            for at in range(uint64(lanes * min(stride * width, size - higher))):
                joint[uint64(at)] += joint[uint64(lanes * higher + at)]
        size = stride * width
        for code in range(width):
            for lane in range(0, lanes, 2):
                a = b = 0.0
                for at in range(lanes * code * stride + lane, lanes * (code + 1) * stride, lanes):
                    a, b = a + joint[uint64(at)], b + joint[uint64(at + 1)]
                sums[start + code, lane], sums[start + code, lane + 1] = a, b
