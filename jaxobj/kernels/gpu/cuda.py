"""The kernel for NVIDIA cards: exact sums in shared memory, over rows listed by node."""

import dataclasses
import functools
import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.pytree import pytree, static
from jaxobj.kernels.arrays import Block, Codes, Forest, Index, Layout, Level, Shape, Sides, Stats
from jaxobj.kernels.base import Histograms
from jaxobj.kernels.gpu import geometry
from jaxobj.kernels.gpu.geometry import (
    BINS,
    COUNT,
    FEATURES,
    LIST_COLUMNS,
    SIDE,
    START,
    THREADS,
    WARP,
)
from jaxobj.kernels.gpu.launch import Launch, run
from jaxobj.kernels.gpu.plain import GpuKernel, end_to_end
from jaxobj.kernels.sides import route
from jaxobj.kernels.xla import Blocks, with_siblings

_BITS = 62  # of a sum; its sign and its terms' rounding take the other two
_BLOCKS = 264  # that a large card runs at a time
_BLOCK_ROWS = 1024  # a block with fewer rows would spend its time starting and ending
_ONE_ROW: Any = np.zeros(1, np.int32)  # which a program takes to stand for all the rows


class CudaKernel(GpuKernel):
    def histograms(
        self, codes: Codes, layout: Layout, stats: Stats, node: Array | None,
        shape: Shape,
    ) -> Histograms:  # fmt: skip
        roots, nodes = shape.roots, shape.nodes
        rows, joined = len(codes.by_row), jnp.concatenate(stats, axis=1).astype(self.wide)
        if node is not None:
            joined = jnp.where(node[:, None] >= 0, joined, 0)
        unit = _unit(self.across_devices(abs(joined).sum(0)))
        fixed = jnp.round(joined * (1 / unit)[None]).astype(jnp.int64)
        fixed = jnp.pad(fixed, ((0, 0), (0, len(unit) % 2)))
        if node is None or roots == 1:
            root = np.zeros((1, LIST_COLUMNS), np.int32)
            root[0, COUNT], root[0, SIDE] = rows, 1  # node 0 is the second of list 0's siblings
            order, lists = _ONE_ROW, jnp.pad(root, ((0, nodes // 2), (0, 0)))
        else:
            order, lists = _listed(node, roots)
        counts = _ONE_ROW == 0 if node is None else node >= 0
        table = _Table(self, layout, stats[0].dtype, codes, fixed, unit, counts)
        zeros = jnp.zeros(table.shape(roots), jnp.int64)
        narrow = table.narrow_sums(order, lists, 0, zeros, None, roots)
        wide = table.wide_sums(jnp.zeros(rows, jnp.int32) if node is None else node, roots)
        return _CudaHistograms(table, _ONE_ROW, lists, narrow, wide)

    def route(
        self, level: Level, codes: Codes, counts: Array, node: Array, lists: Array, cleared: int
    ) -> tuple[Array, Array, Array, Array]:
        """The rows' next nodes. Unless `cleared` is 0: their order, its lists, so many zeros."""
        columns, rows = codes.by_feature, len(codes.by_row)
        helpers = min(_BLOCKS // self.members, cleared // (BINS * WARP))
        grid = max(-(-rows // geometry.ROUTED_ROWS), helpers), 1
        splits = jnp.stack([level.feature, level.left, ~level.left_is_lighter], axis=1)
        lists, moved, order, zeros = run(
            Launch(f"route_rows_{columns.dtype}", grid, (int(level.first), int(level.stop)), 0),
            [columns, counts, node, splits, level.goes_left],
            updates=[lists],
            outputs=[
                ((rows,), np.int32),
                ((rows if cleared else 1,), np.int32),
                ((cleared or 1,), np.int64),
            ],
        )
        return moved, order, lists, zeros

    def sum_of_leaves(
        self, forest: Forest, values: Any, rows: Any, trees: Any, depth: int
    ) -> Array:
        count, nodes, outputs = forest.value.shape
        shared_bytes = (WARP * (values.shape[1] | 1) + THREADS * outputs) * values.dtype.itemsize
        is_compiled = values.dtype == forest.value.dtype == forest.threshold.dtype
        is_busy = len(values) > 0 and count >= THREADS // WARP  # each warp has a tree
        if not (is_compiled and is_busy and shared_bytes <= geometry.SHARED_BYTES):
            return super().sum_of_leaves(forest, values, rows, trees, depth)
        grid = min(-(-len(values) // WARP), -(-_BLOCKS // self.members)), 1
        return run(
            Launch(f"sum_forest_{values.dtype}", grid, (nodes, depth), shared_bytes),
            [values, *end_to_end(forest), jnp.asarray(trees, jnp.int32)[None]],
            outputs=[((len(values), outputs), values.dtype)],
        )[0]

    def group_sums(self, values: Array, group: Array, groups: int) -> Array:
        rows, channels = values.shape
        across = channels * -(-groups // geometry.GROUPS)
        tiles = max(1, min(2 * _BLOCKS // across, rows // (4 * _BLOCK_ROWS)))
        bits = _BITS - (-(-rows // tiles)).bit_length()
        (sums,) = run(
            Launch(f"sum_groups_{values.dtype}", (across, tiles), (bits,)),
            [values, group],
            outputs=[((tiles, groups, channels), np.float64)],
        )
        return sums.sum(0)


def has_card() -> bool:
    return "cuda" in jax.local_devices()[0].client.platform_version.lower()


@functools.cache
def can_run() -> bool:
    """Whether this JAX and this card take the programs. Without a card it is assumed."""
    if not has_card():
        return True

    def trial() -> Array:
        return CudaKernel().group_sums(jnp.ones((1, 1), jnp.float32), jnp.zeros(1, jnp.int32), 1)

    try:
        with jax.enable_x64(), jax.default_device(jax.local_devices()[0]):
            jax.jit(trial).lower().compile()().block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        message = f"jaxobj's CUDA kernel cannot run here, so a slower one is used: {error!s:.200}"
        warnings.warn(message, stacklevel=1)
        return False
    return True


def _unit(sizes: Array) -> Array:
    """The least power of two in which no sum can overflow; NaN if a term is not finite."""
    exponent = jnp.maximum((sizes.view(jnp.int64) >> 52) + 1 - _BITS, 1)
    return jnp.where(jnp.isfinite(sizes), (exponent << 52).view(jnp.float64), jnp.nan)


def _listed(node: Array, nodes: int) -> tuple[Array, Array]:
    """The rows in order of their node, and each node's list of them."""
    order = jnp.argsort(node).astype(jnp.int32)
    edges = jnp.searchsorted(node[order], jnp.arange(nodes + 1), method="scan_unrolled")
    lists = jnp.zeros((nodes, LIST_COLUMNS), jnp.int32).at[:, START].set(edges[:-1])
    return order, lists.at[:, COUNT].set(jnp.diff(edges))


class _Narrow(NamedTuple):
    """A level's sums for the features that fit in shared memory."""

    sums: Array  # as the programs lay them out
    sides: Sides


@pytree
class _Table:
    """What stays the same while a tree grows. `stats` are whole numbers of `unit`."""

    kernel: CudaKernel = static()
    layout: Layout = static()
    dtype: np.dtype = static()
    codes: Codes
    stats: Array
    unit: Array  # [channels]
    counts: Array  # whether a row is summed; the others are only routed

    @property
    def narrow(self) -> tuple[Block, ...]:
        return geometry.by_width(self.layout)[0]

    @property
    def wide(self) -> tuple[Block, ...]:
        return geometry.by_width(self.layout)[1]

    @property
    def bins(self) -> int:
        return max(block.width for block in self.narrow)

    def shape(self, nodes: int) -> tuple[int, ...]:
        """Of narrow sums: `[nodes, groups of features × pairs of channels, bins × WARP]`."""
        if not self.narrow:
            return 1, 1, 1
        groups, bins = geometry.padded(self.narrow)
        return nodes, groups * self.stats.shape[1] // 2, bins * WARP

    def narrow_sums(
        self, order: Array, lists: Array, first: int, zeros: Array, above: _Narrow | None,
        nodes: int, *, is_kept: bool = True,
    ) -> _Narrow | None:  # fmt: skip
        """Sum the lists from `first` on, and find any siblings from the level `above`."""
        if not self.narrow:
            return None
        (count, parts, size), (rows, features) = zeros.shape, self.codes.by_row.shape
        columns, most = _features(self.narrow), rows // _BLOCK_ROWS + count
        grid = parts, max(1, min(most, _BLOCKS // (parts * self.kernel.members)))
        sizes = rows, features, self.stats.shape[1], size // WARP, first, count
        (summed,) = run(
            Launch(f"sum_bins_{self.codes.by_row.dtype}", grid, sizes),
            [columns, self.codes.by_row.ravel(), self.stats.ravel(), order, lists],
            updates=[zeros.ravel()],
        )
        summed = self.kernel.across_devices(summed).reshape(zeros.shape)
        side = nodes, len(self.unit), len(columns), self.bins
        is_kept = above is not None and (is_kept or any(b.is_categorical for b in self.narrow))
        sums, below, over, missing = run(
            Launch(f"find_sides_{self.dtype}", (nodes * parts, 1), (first, is_kept)),
            [summed, summed if above is None else above.sums, lists, self.unit],
            outputs=[
                (self.shape(nodes) if is_kept else (1, 1, 1), np.int64),
                *((shape, self.dtype) for shape in (side, side, side[:3])),
            ],
        )
        return _Narrow(sums if is_kept else summed, Sides(below, over, missing[..., None]))

    def wide_sums(self, slot: Array, slots: int) -> Blocks:
        """Atomic adds to so many bins rarely collide, so these are scattered."""
        if not self.wide:
            return ()
        codes, stats = self.codes.by_row[:, np.sort(_features(self.wide))], self.stats
        return self.kernel.running_sums(
            codes, Layout(self.wide), (stats[:, :1], stats[:, 1 : len(self.unit)]), slot, slots
        )

    def own_part(self, array: Array, block: Block) -> Array:
        """A narrow block's part of a `[nodes, channels, features, bins]` array."""
        start = len(_features(self.narrow[: self.narrow.index(block)]))
        return array[:, : len(self.unit), start : start + len(block.features), : block.width]


def _features(blocks: tuple[Block, ...]) -> np.ndarray:
    return np.array([feature for block in blocks for feature in block.features], np.int32)


@pytree
class _CudaHistograms(Histograms):
    table: _Table
    node: Array
    lists: Array
    narrow: _Narrow | None
    wide: Blocks

    def at(self, first: Index, count: int) -> Histograms:
        return self

    def noise(self, dtype: Any) -> None:
        return None

    def running(self, count: int, index: int) -> Array:
        table, block = self.table, self.table.layout.blocks[index]
        if self.narrow is None or block in table.wide:
            sums = self.wide[table.wide.index(block)]
        else:
            pairs, bins = table.stats.shape[1] // 2, self.narrow.sums.shape[2] // WARP
            sums = self.narrow.sums.reshape(count, -1, pairs, bins, 2, FEATURES)
            sums = sums.transpose(0, 2, 4, 1, 5, 3).reshape(count, 2 * pairs, -1, bins)
            sums = table.own_part(sums, block)
        return sums * table.unit[None, :, None, None]

    def sides(self, count: int, index: int, dtype: Any) -> Sides:
        block = self.table.layout.blocks[index]
        if self.narrow is None or block in self.table.wide:
            return super().sides(count, index, dtype)
        return Sides(*(self.table.own_part(side, block) for side in self.narrow.sides))

    def descend(self, level: Level, width: int, levels_left: Index) -> Histograms:
        table = self.table
        rows, shape = len(table.stats), table.shape(width // 2)
        cleared = math.prod(shape) if levels_left else 0
        node, order, lists, zeros = table.kernel.route(
            level, table.codes, table.counts, self.node, self.lists, cleared
        )
        if not levels_left:
            return dataclasses.replace(self, node=node)
        zeros, is_kept = zeros.reshape(shape), bool(levels_left > 1)
        narrow = table.narrow_sums(
            order, lists, (int(level.stop) + 1) // 2, zeros, self.narrow, width, is_kept=is_kept
        )
        wide: Blocks = ()
        if table.wide:
            _, pair = route(level, table.codes, jnp.broadcast_to(self.node, rows))
            lighter = table.wide_sums(jnp.where(table.counts, pair, -1), width // 2)
            wide = with_siblings(self.wide, lighter, level, width)
        return _CudaHistograms(table, node, lists, narrow, wide)

    def leaves(self, left: Array, nodes: Index) -> Array:
        return self.node
