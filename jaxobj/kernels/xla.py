"""The kernel in plain XLA: what a GPU runs, and a CPU without Numba."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj.kernels.base import Codes, Forest, Histograms, Kernel, Layout, Level
from jaxobj.pytree import pytree, static

# Updates in one scatter: a CPU wants them in its cache, and a GPU wants few launches.
_CPU_CHUNK, _GPU_CHUNK = 2**14, 2**27
# A GPU spreads its atomic adds over copies of a small histogram, so that they rarely collide.
_PRIVATE_COPIES, _PRIVATE_ENTRIES = 256, 2**21


class XlaKernel(Kernel):
    def _copies(self, rows: int, entries: int) -> int:
        if not self.fixed_trips:
            return 1
        return max(1, min(_PRIVATE_COPIES, _PRIVATE_ENTRIES // entries, rows // 256))

    def scatter(self, codes: Array, layout: Layout, stats: Array, slot: Array, slots: int) -> Array:
        """`[slots, channels, flat bins]` running sums of the rows whose `slot` is not negative."""
        rows, features = codes.shape
        chunk = min(rows, max(1, (_GPU_CHUNK if self.fixed_trips else _CPU_CHUNK) // features))
        copies = self._copies(rows, slots * layout.size)
        starts, _ = layout.spans()
        wanted, count = (None, rows) if self.fixed_trips else _listed(slot >= 0)

        def add_chunk(index: Any, sums: Array) -> Array:
            position = index * chunk + jnp.arange(chunk, dtype=jnp.int32)
            row = jnp.minimum(position, rows - 1)
            row = row if wanted is None else wanted[row]
            target = (position % copies * slots + slot[row]) * layout.size
            target = jnp.where((position < count) & (slot[row] >= 0), target, len(sums))
            entry = (target[:, None] + starts[None] + codes[row]).astype(jnp.int32)
            return sums.at[entry].add(stats[row][:, None].astype(self.wide), mode="drop")

        empty = jnp.zeros((copies * slots * layout.size, stats.shape[1]), self.wide)
        sums = lax.fori_loop(0, -(-count // chunk), add_chunk, empty)
        sums = self.across_devices(sums.reshape(copies, slots, layout.size, -1).sum(0))
        return _run_along_bins(sums.swapaxes(1, 2), layout)

    def histograms(
        self,
        codes: Codes,
        layout: Layout,
        stats: tuple[Array, Array],
        node: Array | None,
        *,
        roots: int,
        width: int,
        nodes: int,
    ) -> Histograms:
        joined = jnp.concatenate(stats, axis=1)
        node = jnp.zeros(len(joined), jnp.int32) if node is None else node
        sums = self.scatter(codes.by_row, layout, joined, node, roots)
        if not self.fixed_trips:  # one loop body serves every level
            sums = jnp.pad(sums, ((0, width - roots), (0, 0), (0, 0)))
        return _XlaHistograms(
            self, layout, codes, joined, node >= 0, jnp.maximum(node, 0), sums, jnp.int32(0)
        )

    def encode(self, values: Array, thresholds: Array, dtype: Any) -> Codes:
        features, width = thresholds.shape
        base, bits = width * jnp.arange(features, dtype=jnp.int32)[None], (width - 1).bit_length()

        def halve(step: Any, code: Array) -> Array:
            stride = jnp.int32(1) << (bits - 1 - step)
            probe = base + jnp.minimum(code + stride - 1, width - 1)
            edge = thresholds.ravel().at[probe].get(mode="promise_in_bounds")
            return jnp.where(values >= edge, code + stride, code).astype(dtype)

        code = lax.fori_loop(
            0, bits, halve, jnp.zeros(values.shape, dtype), unroll=self.fixed_trips
        )
        return Codes(code, code.T)

    def group_sums(self, values: Array, group: Array, groups: int) -> Array:
        copies = self._copies(len(values), groups)
        copy = jnp.arange(len(values), dtype=jnp.int32) % copies
        sums = jnp.zeros((copies, groups, values.shape[1]), self.wide)
        return self.across_devices(sums.at[copy, group].add(values.astype(self.wide)).sum(0))

    def sorted_sums(self, keys: Array, stats: Array) -> tuple[Array, Array]:
        order = jnp.argsort(keys, axis=1)
        keys = jnp.take_along_axis(keys, order, axis=1)
        stats = jnp.take_along_axis(stats, order[:, None], axis=2).astype(self.wide)
        is_missing = jnp.isnan(keys)[:, None]
        missing = jnp.where(is_missing, stats, 0).sum(2, keepdims=True)
        return keys, jnp.concatenate([missing, jnp.where(is_missing, 0, stats)], axis=2).cumsum(2)

    def forest_sum(self, forest: Forest, values: Array, rows: Any, trees: Any, depth: int) -> Array:
        row = jnp.arange(len(values), dtype=jnp.int32)

        def add_tree(total: Array, numbered: tuple[Array, Forest]) -> tuple[Array, None]:
            index, tree = numbered

            def step(_: Any, node: Array) -> Array:
                return tree.left[node] + ~_goes_left(tree, node, values[row, tree.feature[node]])

            leaf = lax.fori_loop(0, depth, step, jnp.zeros_like(row), unroll=self.fixed_trips)
            return total + jnp.where(index < trees, tree.value[leaf], 0), None

        total = jnp.zeros((len(values), forest.value.shape[2]), forest.value.dtype)
        return lax.scan(add_tree, total, (jnp.arange(len(forest.left)), forest))[0]


def _goes_left(tree: Forest, node: Array, value: Array) -> Array:
    missing_left = tree.missing_left[node]
    left = jnp.where(jnp.isnan(value), missing_left, ~(value >= tree.threshold[node]))
    if not (bits := 8 * tree.left_categories.shape[1]):
        return left
    is_known = (value >= 0) & (value < bits - 1) & (value == jnp.floor(value))
    bit = jnp.where(is_known, value + 1, 0).astype(jnp.int32)
    in_set = (tree.left_categories[node, bit // 8] >> (bit % 8)) & 1 == 1
    return jnp.where(tree.is_categorical[node], in_set, left)


def _listed(wanted: Array) -> tuple[Array, Array]:
    """The wanted rows first, and their number."""
    rank = jnp.cumsum(wanted, dtype=jnp.int32)
    row = jnp.arange(len(wanted), dtype=jnp.int32)
    position = jnp.where(wanted, rank - 1, len(wanted))
    return jnp.zeros_like(row).at[position].set(row, mode="drop"), rank[-1]


def _block(sums: Array, layout: Layout, index: int) -> Array:
    own = sums[..., layout.offset(index) : layout.offset(index + 1)]
    return own.reshape(*sums.shape[:2], -1, layout.blocks[index].width)


def _run_along_bins(sums: Array, layout: Layout) -> Array:
    parts = [_block(sums, layout, index).cumsum(-1) for index in range(len(layout.blocks))]
    return jnp.concatenate([part.reshape(*sums.shape[:2], -1) for part in parts], axis=-1)


@pytree
class _XlaHistograms(Histograms):
    kernel: XlaKernel = static()
    layout: Layout = static()
    codes: Codes
    stats: Array
    counts: Array  # whether a row is summed; the others are only routed
    node: Array
    sums: Array
    first: Array

    def at(self, first: Any, count: int) -> Histograms:
        return dataclasses.replace(self, first=jnp.int32(first))

    def running(self, count: int, index: int) -> Array:
        # XLA would fuse the slice into the scan, which it then cannot vectorise.
        sums = lax.optimization_barrier(lax.dynamic_slice_in_dim(self.sums, self.first, count))
        return _block(sums, self.layout, index)

    def descend(self, level: Level, width: int, levels_left: Any) -> Histograms:
        is_last = levels_left == 0
        row = jnp.arange(len(self.node), dtype=jnp.int32)
        at = jnp.minimum(self.node, len(level.left) - 1)
        moves = (self.node >= level.first) & (level.left[at] > self.node)
        went_left = level.goes_left[at, self.codes.by_feature[level.feature[at], row]]
        node = jnp.where(moves, level.left[at] + ~went_left, self.node)

        def children() -> Array:
            is_summed = moves & self.counts & (went_left == level.left_is_lighter[at])
            pair = jnp.where(is_summed, (node - level.stop) // 2, -1)
            pairs = -(-width // 2)
            lighter = self.kernel.scatter(self.codes.by_row, self.layout, self.stats, pair, pairs)
            ids = jnp.arange(len(level.left))
            is_parent = (ids >= level.first) & (ids < level.stop) & (level.left > ids)
            (parent,) = jnp.nonzero(is_parent, size=pairs, fill_value=0)
            heavier = self.sums[parent - level.first] - lighter
            is_left = level.left_is_lighter[parent][:, None, None]
            both = [jnp.where(is_left, lighter, heavier), jnp.where(is_left, heavier, lighter)]
            return jnp.stack(both, axis=1).reshape(-1, *lighter.shape[1:])[:width]

        if isinstance(is_last, jax.Array):
            sums = lax.cond(is_last, lambda: self.sums, children)
        else:
            sums = self.sums if is_last else children()
        return dataclasses.replace(self, node=node, sums=sums)

    def leaves(self, left: Array, nodes: Array) -> Array:
        return self.node
