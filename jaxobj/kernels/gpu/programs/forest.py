"""Adding up each row's leaves."""

from typing import Any

from numba import cuda, uint32

from jaxobj.kernels.gpu.geometry import THREADS, WARP
from jaxobj.kernels.walking import goes_right

_WARPS = THREADS // WARP


@cuda.jit(device=True)
def _stage(shared: Any, values: Any, first: Any, stride: Any) -> None:
    """Copy `WARP` rows to shared memory."""
    column = uint32(cuda.threadIdx.x % WARP)
    while column < values.shape[1]:
        for turn in range(WARP // _WARPS):
            row = turn * _WARPS + cuda.threadIdx.x // WARP
            given = values[uint32(min(first + row, len(values) - 1)), column]
            shared[uint32(row * stride + column)] = given
        column = uint32(column + WARP)


def sum_forest(
    values: Any, feature: Any, threshold: Any, missing_left: Any, left: Any, is_categorical: Any,
    bits: Any, leaf_value: Any, trees: Any, total: Any, nodes: int, depth: int,
) -> None:  # fmt: skip
    """A block keeps `WARP` rows at a time in shared memory, and its warps share the trees.

    The trees' `nodes` are laid end to end. Rows are an odd stride apart, and so in different
    banks. Indices are clamped, since one bad read would end the process's use of the card.
    The loops are `while`, since Numba's `range` costs more instructions and registers.
    """
    shared = cuda.shared.array(0, values.dtype)
    (rows, features), outputs = values.shape, total.shape[1]
    lane, warp, stride = cuda.threadIdx.x % WARP, cuda.threadIdx.x // WARP, features | 1
    last_node, last_feature = uint32(len(left) - 1), uint32(features - 1)
    sums, end = WARP * stride + cuda.threadIdx.x, uint32(max(0, min(trees[0] * nodes, len(left))))
    first = cuda.blockIdx.x * WARP
    while first < rows:
        _stage(shared, values, first, stride)
        cuda.syncthreads()
        for at in range(outputs):
            shared[uint32(sums + at * THREADS)] = 0
        root = uint32(warp * nodes)
        while root < end:
            node, steps = root, uint32(depth)
            while steps:
                value = shared[uint32(lane * stride + min(uint32(feature[node]), last_feature))]
                side = goes_right(value, node, threshold, missing_left, is_categorical, bits)
                node, steps = min(uint32(root + left[node] + side), last_node), uint32(steps - 1)
            output = uint32(0)
            while output < outputs:
                shared[uint32(sums + output * THREADS)] += leaf_value[node, output]
                output = uint32(output + 1)
            root = uint32(root + _WARPS * nodes)
        cuda.syncthreads()
        output = uint32(warp)
        while output < outputs and first + lane < rows:
            at = WARP * stride + output * THREADS + lane
            own = shared[uint32(at)]
            for other in range(1, _WARPS):
                own += shared[uint32(at + other * WARP)]
            total[uint32(first + lane), output] = own
            output = uint32(output + _WARPS)
        first += cuda.gridDim.x * WARP
