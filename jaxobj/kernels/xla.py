"""What the kernels for a CPU and for a GPU do alike, in plain XLA."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxobj._core.control import take
from jaxobj._core.pytree import pytree, static
from jaxobj.kernels import shapley
from jaxobj.kernels.arrays import Codes, Forest, Index, Layout, Level, Paths, Shape, Stats
from jaxobj.kernels.base import Histograms, Kernel, Partition, Summer
from jaxobj.kernels.sides import goes_left, route
from jaxobj.kernels.sparse import SparseCodes, SparseRows, Values
from jaxobj.kernels.sparse_histograms import SparseHistograms

Blocks = tuple[Array, ...]  # `[nodes, channels, features, bins]` running sums, for each block


class XlaKernel(Kernel):
    walked_together: ClassVar[int]  # leaves that `forest_sum` may find at a time
    explained_together: ClassVar[int]  # numbers that `contributions` may hold at a time

    @abc.abstractmethod
    def scatter(self, codes: Array, layout: Layout, stats: Array, slot: Array, slots: int) -> Array:
        """`[slots, flat bins, channels]` sums of the rows whose `slot` is not negative."""

    def repeat(self, count: int, step: Callable[[Array, Array], Array], start: Array) -> Array:
        """A short `fori_loop` over large arrays."""
        return lax.fori_loop(0, count, step, start)

    def sum_type(self, stats: Array) -> DTypeLike:
        return stats.dtype if stats.dtype.kind == "i" else self.wide

    def own_running_sums(
        self, codes: Array, layout: Layout, stats: Stats, slot: Array | None,
        slots: int,
    ) -> Blocks:  # fmt: skip
        """Over this device's rows."""
        slot = jnp.zeros(len(codes), jnp.int32) if slot is None else slot
        sums = self.scatter(codes, layout, jnp.concatenate(stats, axis=1), slot, slots)
        return tuple(block.cumsum(-1) for block in by_block(sums.swapaxes(1, 2), layout))

    def running_sums(
        self, codes: Array, layout: Layout, stats: Stats, slot: Array | None, slots: int
    ) -> Blocks:
        return self.across_devices(self.own_running_sums(codes, layout, stats, slot, slots))

    def histograms(
        self, codes: Codes, layout: Layout, stats: Stats, node: Array | None,
        shape: Shape,
    ) -> Histograms:  # fmt: skip
        """For growth level by level."""
        sums = self.running_sums(codes.by_row, layout, stats, node, shape.roots)
        node = jnp.zeros(len(codes.by_row), jnp.int32) if node is None else node
        return XlaHistograms(self, layout, codes, stats, node >= 0, jnp.maximum(node, 0), sums)

    def partition(
        self, codes: Codes | SparseCodes, layout: Layout, stats: Stats, node: Array | None,
        shape: Shape, *, is_usable: Array | None, shows_sums: bool,
    ) -> Partition:  # fmt: skip
        if shape.is_level_wise and isinstance(codes, Codes):
            return self.histograms(codes, layout, stats, node, shape)
        node = jnp.zeros(len(stats[0]), jnp.int32) if node is None else node
        if isinstance(codes, Codes):
            return _Routed(self, layout, codes, stats, node >= 0, jnp.maximum(node, 0))
        joined = jnp.where(node[:, None] >= 0, jnp.hstack(stats), 0)
        return SparseHistograms(layout, self.wide, codes, joined, jnp.maximum(node, 0))

    def encode(self, values: Array, thresholds: Array, dtype: DTypeLike) -> Codes:
        features, width = thresholds.shape
        base, bits = width * jnp.arange(features, dtype=jnp.int32)[None], (width - 1).bit_length()

        def halve(step: Array, code: Array) -> Array:
            stride = jnp.int32(1) << (bits - 1 - step)
            probe = base + jnp.minimum(code + stride - 1, width - 1)
            edge = thresholds.ravel().at[probe].get(mode="promise_in_bounds")
            return jnp.where(values >= edge, code + stride, code).astype(dtype)

        code = self.repeat(bits, halve, jnp.zeros(values.shape, dtype))
        return Codes(code, code.T)

    def group_sums(self, values: Array, group: Array, groups: int) -> Array:
        return jax.ops.segment_sum(values.astype(self.wide), group, groups)

    def sort(self, keys: Array) -> tuple[Array, Array]:
        """Each row's keys in order, and where they were."""
        return lax.sort_key_val(keys, lax.broadcasted_iota(jnp.int32, keys.shape, keys.ndim - 1))

    def sorted_sums(self, keys: Array, stats: Array) -> tuple[Array, Array]:
        keys, order = self.sort(keys)
        stats = jnp.take_along_axis(stats, order[:, None], axis=2).astype(self.wide)
        is_missing = jnp.isnan(keys)[:, None]
        # Fused into what follows, this sum would be left to a single thread of a GPU.
        missing = lax.optimization_barrier(jnp.where(is_missing, stats, 0).sum(2, keepdims=True))
        return keys, jnp.concatenate([missing, jnp.where(is_missing, 0, stats)], axis=2).cumsum(2)

    def sum_of_leaves(
        self, forest: Forest, values: Values, rows: Array, trees: Array, depth: int
    ) -> Array:
        """One turn of `forest_sum`. An override gets only dense rows."""
        row = jnp.arange(len(values), dtype=jnp.int32)

        def add_tree(total: Array, numbered: tuple[Array, Forest]) -> tuple[Array, None]:
            index, tree = numbered

            def step(_: Array, node: Array) -> Array:
                return tree.left[node] + ~goes_left(tree, node, values[row, tree.feature[node]])

            def added() -> Array:
                return total + tree.value[lax.fori_loop(0, depth, step, jnp.zeros_like(row))]

            return lax.cond(index < trees, added, lambda: total), None

        total = jnp.zeros((len(values), forest.value.shape[2]), forest.value.dtype)
        return lax.scan(add_tree, total, (jnp.arange(len(forest.left)), forest))[0]

    def forest_sum(
        self, forest: Forest, values: Values, rows: Array, trees: Array, depth: int, turns: int
    ) -> Array:
        def turn(kernel: Any, own: Forest) -> Array:
            walk = XlaKernel if isinstance(values, SparseRows) else type(kernel)
            return walk.sum_of_leaves(kernel, own, values, rows, trees // turns, depth)

        if turns == 1:
            return turn(self, forest)
        rounds = len(forest.left) // turns
        by_turn = jax.tree.map(
            lambda x: x.reshape(rounds, turns, *x.shape[1:]).swapaxes(0, 1), forest
        )
        most = self.walked_together // max(1, len(values) * rounds)
        sums = self.map(turn, by_turn, most).swapaxes(0, 1)
        return sums.reshape(len(values), turns * forest.value.shape[2])

    def contributions(
        self, forest: Forest, paths: Paths, values: Array, rows: Array, trees: Array, depth: int,
        turns: int,
    ) -> Array:  # fmt: skip
        most = self.explained_together // self.members
        return shapley.contributions(forest, paths, values, rows, trees, depth, turns, most)


def by_block(sums: Array, layout: Layout) -> Blocks:
    """From `[nodes, channels, flat bins]`."""
    parts = jnp.split(sums, list(map(layout.offset, range(1, len(layout.blocks)))), axis=2)
    return tuple(
        part.reshape(*sums.shape[:2], -1, block.width)
        for part, block in zip(parts, layout.blocks, strict=True)
    )


def add_rows(sums: Array, codes: Array, layout: Layout, stats: Array, slot: Array) -> Array:
    """Add each row's `stats` to its bins in `sums[slot]`, unless its `slot` is negative."""
    flat = sums.reshape(-1, sums.shape[2])
    target = jnp.where(slot >= 0, slot * layout.size, len(flat))
    entry = (target[:, None] + layout.spans()[0][None] + codes).astype(jnp.int32)
    terms = stats[:, None].astype(sums.dtype)
    return flat.at[entry].add(terms, mode="drop", wrap_negative_indices=False).reshape(sums.shape)


def listed(wanted: Array) -> tuple[Array, Array]:
    """The wanted rows, then the last row for the others; and the number that are wanted."""
    rank = jnp.cumsum(wanted, dtype=jnp.int32)
    row = jnp.arange(len(wanted), dtype=jnp.int32)
    position = jnp.where(wanted, rank - 1, len(wanted))
    return jnp.full_like(row, len(row) - 1).at[position].set(row, mode="drop"), rank[-1]


def with_siblings(parents: Blocks, lighter: Blocks, level: Level, width: int) -> Blocks:
    """The next level's sums, from those of the lighter of each two siblings."""
    parent: slice | Array = slice(None)
    if width != 2 * len(level.left):
        splits = level.left >= level.stop
        (parent,) = jnp.nonzero(splits, size=len(lighter[0]), fill_value=0)
    is_lighter = level.left_is_lighter[parent, None] == jnp.array([[True, False]])

    def both(whole: Array, part: Array) -> Array:
        heavier = whole[parent] - part
        sums = jnp.where(is_lighter[..., None, None, None], part[:, None], heavier[:, None])
        return sums.reshape(-1, *part.shape[1:])[:width]

    return tuple(map(both, parents, lighter))


@pytree
class _Routed(Summer):
    """For any order of splits. No sums are kept, so both children are summed from their rows."""

    kernel: XlaKernel = static()
    layout: Layout = static()
    codes: Codes
    stats: Stats
    counts: Array
    node: Array

    def newest(self, first: Index, width: int) -> Histograms:
        own, shape = jnp.where(self.counts, self.node - first, -1), Shape(width, width, width)
        return self.kernel.histograms(self.codes, self.layout, self.stats, own, shape)

    def descend(self, level: Level, width: int, levels_left: Index) -> Partition:
        return dataclasses.replace(self, node=route(level, self.codes, self.node)[0])

    def leaves(self, left: Array, nodes: Index) -> Array:
        return self.node


@pytree
class XlaHistograms(Histograms):
    kernel: XlaKernel = static()
    layout: Layout = static()
    codes: Codes
    stats: Stats
    counts: Array  # whether a row is summed; the others are only routed
    node: Array
    sums: Blocks

    def at(self, first: Index, count: int) -> Histograms:
        # XLA would fuse the slice into the scan, which it then cannot vectorise.
        return dataclasses.replace(
            self, sums=lax.optimization_barrier(take(self.sums, first, count))
        )

    def running(self, count: int, index: int) -> Array:
        return self.sums[index][:count]

    def descend(self, level: Level, width: int, levels_left: Index) -> Histograms:
        node, pair = route(level, self.codes, self.node)

        def children() -> Blocks:
            slot, pairs = jnp.where(self.counts, pair, -1), -(-width // 2)
            codes = self.codes.by_row
            lighter = self.kernel.running_sums(codes, self.layout, self.stats, slot, pairs)
            return with_siblings(self.sums, lighter, level, width)

        sums = self._unless_last(levels_left, children)
        return dataclasses.replace(self, node=node, sums=sums)

    def leaves(self, left: Array, nodes: Index) -> Array:
        return self.node

    def _unless_last(self, levels_left: Index, children: Callable[[], Blocks]) -> Blocks:
        return children() if levels_left else self.sums
