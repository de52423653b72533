"""The histograms of the nodes that may still split, without their empty bins.

A child has no rows where its parent has none, so the work for a node follows its rows, and not the
number of bins. The heavier child takes its parent's slot.
"""

import numpy as np
from numba import uint64

from jaxobj.kernels.cpu.loops.compiling import Buffer, inner
from jaxobj.kernels.cpu.loops.intrinsics import clear, from_entry, put_vector


@inner
def run_along(raw: Buffer, first: int, codes: Buffer, sums: Buffer, start: int) -> None:
    """Running sums of some bins of `[layers, bins, lanes]`, whose codes count from `first`."""
    lanes = uint64(raw.shape[2])
    for lane in range(0, len(sums), 2):
        g, h, own = 0.0, 0.0, from_entry(raw[lane // 8], first * raw.shape[2] + lane % 8)
        new_g, new_h = sums[lane, start:], sums[lane + 1, start:]
        for pair in range(uint64(len(codes) // 2)):  # stores side by side cost less
            at = uint64(2 * pair)
            a, b = codes[at] * lanes, codes[at + uint64(1)] * lanes
            half_g, half_h = g + own[a], h + own[a + uint64(1)]
            g, h = half_g + own[b], half_h + own[b + uint64(1)]
            put_vector(new_g, at, (half_g, g))
            put_vector(new_h, at, (half_h, h))
        if len(codes) % 2:
            at, a = uint64(len(codes) - 1), codes[-1] * lanes
            new_g[at], new_h[at] = g + own[a], h + own[a + uint64(1)]


@inner
def subtract(part: Buffer, whole: Buffer, start: int, count: int) -> None:
    for lane in range(len(whole)):
        for at in range(uint64(start), uint64(start + count)):
            whole[lane, uint64(at)] -= part[lane, uint64(at)]


@inner
def drop_empty(codes: Buffer, sums: Buffer, start: int, lane: int, kept: Buffer) -> int:
    """Those entries that do not raise a `lane`, but for the first. Returns how many are left."""
    count, witness = uint64(1), sums[lane, start:]
    for at in range(uint64(1), uint64(len(codes))):
        kept[count] = at
        count += uint64(witness[uint64(at)] > witness[uint64(at) - uint64(1)])
    for at in range(uint64(1), count):
        codes[uint64(at)] = codes[kept[uint64(at)]]
    for each in range(len(sums)):
        own = sums[each, start:]
        for at in range(uint64(1), count):
            own[uint64(at)] = own[kept[uint64(at)]]
    return np.int64(count)  # type: ignore[return-value]


@inner
def clear_bins(raw: Buffer, codes: Buffer) -> None:
    """Those with these `codes`, at least."""
    if 4 * len(codes) > len(raw):
        clear(raw)
        return
    for code in codes:
        for lane in range(0, raw.shape[1], 2):
            raw[code, uint64(lane)] = raw[code, uint64(lane + 1)] = 0


@inner
def are_equal(sums: Buffer, a: int, b: int) -> bool:
    """Whether no rows lie between two entries."""
    for lane in range(len(sums) - 1, -1, -1):
        if sums[lane, uint64(a)] != sums[lane, uint64(b)]:
            return False
    return True
