"""An accelerator's kernel in plain XLA, which JAX can also export."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jaxobj._core.control import in_groups
from jaxobj.kernels.arrays import Forest, Layout
from jaxobj.kernels.base import Kernel
from jaxobj.kernels.gpu.footprints import EXPLAINED_TOGETHER, WALKED_TOGETHER
from jaxobj.kernels.gpu.launch import MAX_MEMBERS
from jaxobj.kernels.sides import goes_left
from jaxobj.kernels.xla import XlaKernel, add_rows

_CHUNK = 2**27  # cells at a time, which keeps indices within 32 bits
# Atomic adds are spread over copies of a small histogram, so that they rarely collide.
_COPIES, _COPIED_SUMS = 256, 2**22
_UNROLLED = 32  # steps of a loop in one kernel
_LEVELS_A_KERNEL = 6  # of a walk; each one more may take four times as long to compile
_SORTED_ALONE = 2**17  # XLA has a radix sort for one long array, but not for a few


def _in_order(bits: Array) -> Array:
    """From a float32's bits to an integer that sorts as it does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def end_to_end(forest: Forest) -> Forest:
    """`[trees × nodes, ...]` arrays."""
    return jax.tree.map(lambda x: x.reshape(forest.left.size, *x.shape[2:]), forest)


class GpuKernel(XlaKernel):
    """It takes things together, and fixes trip counts, since testing one waits for the host."""

    unrolls_levels: ClassVar[bool] = True
    walked_together: ClassVar[int] = WALKED_TOGETHER
    explained_together: ClassVar[int] = EXPLAINED_TOGETHER

    def map[S, T](self, function: Callable[[Kernel, S], T], arrays: S, most: int) -> T:
        def group(own: S) -> T:
            members = self.members * len(jax.tree.leaves(own)[0])
            kernel = dataclasses.replace(self, members=members)
            return jax.vmap(functools.partial(function, kernel))(own)

        if not len(jax.tree.leaves(arrays)[0]):  # a grid cannot be empty
            return lax.map(functools.partial(function, self), arrays)
        return in_groups(group, arrays, min(MAX_MEMBERS, most) // self.members)

    def nodes_at_a_time(self, width: int, sums: int) -> int:
        return width

    def running_sum(self, values: Array, reverse: bool = False) -> Array:
        return lax.cumsum(values, reverse=reverse)

    def repeat(self, count: int, step: Callable[[Array, Array], Array], start: Array) -> Array:
        return lax.fori_loop(0, count, step, start, unroll=_UNROLLED)

    def _copies(self, rows: int, sums: int) -> int:
        return max(1, min(_COPIES, _COPIED_SUMS // (sums * self.members), rows // 256))

    def highest(self, gains: Array) -> tuple[Array, Array, Array]:
        """In one reduction, of keys that hold a gain above its position, so no gain is stored."""
        if gains.dtype != jnp.float32:
            return super().highest(gains)
        place = lax.broadcasted_iota(jnp.int64, gains.shape, 0) * gains.shape[1]
        place += lax.broadcasted_iota(jnp.int64, gains.shape, 1)
        bits = _in_order(jnp.where(gains == 0, 0, gains.view(jnp.int32)))
        key = ((bits.astype(jnp.int64) << 32) | (0xFFFFFFFF - place)).max(axis=1).max()
        row, column = jnp.divmod(~key.astype(jnp.uint32), jnp.uint32(gains.shape[1]))
        gain = _in_order((key >> 32).astype(jnp.int32)).view(jnp.float32)
        return gain, row.astype(jnp.int32), column.astype(jnp.int32)

    def scatter(self, codes: Array, layout: Layout, stats: Array, slot: Array, slots: int) -> Array:
        (rows, features), channels = codes.shape, stats.shape[1]
        chunk = min(rows, max(1, _CHUNK // features))
        copies = self._copies(rows, slots * layout.size * channels)

        def add_chunk(index: Array, sums: Array) -> Array:
            row = index * chunk + jnp.arange(chunk, dtype=jnp.int32)
            own = slot.at[row].get(mode="fill", fill_value=-1)
            own = jnp.where(own >= 0, row % copies * slots + own, -1)
            return add_rows(sums, codes[row], layout, stats[row], own)

        empty = jnp.zeros((copies * slots, layout.size, channels), self.sum_type(stats))
        sums = lax.fori_loop(0, -(-rows // chunk), add_chunk, empty)
        return sums.reshape(copies, slots, layout.size, channels).sum(0)

    def group_sums(self, values: Array, group: Array, groups: int) -> Array:
        copies = self._copies(len(values), groups * values.shape[1])
        copy = jnp.arange(len(values), dtype=jnp.int32) % copies
        sums = jnp.zeros((copies, groups, values.shape[1]), self.wide)
        return sums.at[copy, group].add(values.astype(self.wide)).sum(0)

    def sort(self, keys: Array) -> tuple[Array, Array]:
        if keys.shape[1] < _SORTED_ALONE:
            return super().sort(keys)
        return jax.vmap(sequential_vmap(super().sort))(keys)

    def sum_of_leaves(
        self, forest: Forest, values: Any, rows: Any, trees: Any, depth: int
    ) -> Array:
        count, nodes, outputs = forest.value.shape
        root, is_used = nodes * jnp.arange(count, dtype=jnp.int32), jnp.arange(count) < trees
        whole = end_to_end(forest._replace(left=forest.left + root[:, None]))

        def add_trees(values: Array) -> Array:
            start = values.shape[1] * jnp.arange(len(values), dtype=jnp.int32)[:, None]
            node = jnp.broadcast_to(root[None], (len(values), count))  # a warp shares a row

            def step(_: Array, node: Array) -> Array:
                value = values.ravel()[start + whole.feature[node]]
                return whole.left[node] + ~goes_left(whole, node, value)

            run = functools.partial(self.repeat, min(depth, _LEVELS_A_KERNEL), step)
            node = lax.fori_loop(0, -(-depth // _LEVELS_A_KERNEL), lambda _, own: run(own), node)
            return jnp.where(is_used[None, :, None], whole.value[node], 0).sum(1)

        most = min(self.walked_together // (count * outputs), _CHUNK // values.shape[1])
        return in_groups(add_trees, values, most)


class TangentKernel(GpuKernel):
    """What JAX differentiates, on any device. It has no 64-bit integers, and keeps little."""

    highest = Kernel.highest
    sum_of_leaves = XlaKernel.sum_of_leaves
