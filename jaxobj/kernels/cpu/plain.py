"""A CPU's kernel in plain XLA, for where there is no Numba."""

import functools
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.pytree import pytree
from jaxobj.kernels.arrays import Codes, Index, Layout, Level, Shape, Stats
from jaxobj.kernels.base import Histograms, Kernel
from jaxobj.kernels.xla import Blocks, XlaHistograms, XlaKernel, add_rows, listed

_CHUNK = 2**14  # cells in one scatter, so that they stay in the cache
_SCANNED_TOGETHER = 2**16  # sums, likewise


def _rows_of(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


class CpuKernel(XlaKernel):
    """It takes things in turn, each in the cache, and loops only over what exists."""

    unrolls_levels: ClassVar[bool] = False
    walked_together: ClassVar[int] = 1
    explained_together: ClassVar[int] = 2**20

    def map[S, T](self, function: Callable[[Kernel, S], T], arrays: S, most: int) -> T:
        return lax.map(functools.partial(function, self), arrays)

    def nodes_at_a_time(self, width: int, sums: int) -> int:
        return min(width, 2 ** (max(2, _SCANNED_TOGETHER // sums).bit_length() - 1))

    def running_sum(self, values: Array, reverse: bool = False) -> Array:
        # This compiles into one plain loop, which is several times quicker than `cumsum`.
        return lax.scan(lambda sum, x: (sum + x,) * 2, 0 * values[0], values, reverse=reverse)[1]

    def scatter(self, codes: Array, layout: Layout, stats: Array, slot: Array, slots: int) -> Array:
        """`[slots, flat bins, channels]` sums of the rows whose `slot` is not negative."""
        rows, features = codes.shape
        slot = lax.optimization_barrier(slot)  # or JAX 0.10.0 lists a root's rows while it compiles
        chunk, (wanted, count) = min(rows, max(1, _CHUNK // features)), listed(slot >= 0)

        def add_chunk(index: Array, sums: Array) -> Array:
            position = index * chunk + jnp.arange(chunk, dtype=jnp.int32)
            row = _rows_of(wanted, jnp.minimum(position, rows - 1))
            own = jnp.where(position < count, _rows_of(slot, row), -1)
            # Fused into the scatter, these gathers would be done again for each cell.
            own, *picked = lax.optimization_barrier(
                (own, _rows_of(codes, row), _rows_of(stats, row))
            )
            return add_rows(sums, picked[0], layout, picked[1], own)

        empty = jnp.zeros((slots, layout.size, stats.shape[1]), self.sum_type(stats))
        return lax.fori_loop(0, -(-count // chunk), add_chunk, empty)

    def histograms(
        self, codes: Codes, layout: Layout, stats: Stats, node: Array | None, shape: Shape
    ) -> Histograms:
        fields = vars(super().histograms(codes, layout, stats, node, shape))
        padding = (0, shape.width - shape.roots), *[(0, 0)] * 3  # one loop body serves every level
        fields["sums"] = tuple(jnp.pad(x, padding) for x in fields["sums"])
        return _Looped(**fields)


@pytree
class _Looped(XlaHistograms):
    def descend(self, level: Level, width: int, levels_left: Index) -> Histograms:
        # Without the barrier, a node's split would be worked out again for each row.
        return super().descend(lax.optimization_barrier(level), width, levels_left)

    def _unless_last(self, levels_left: Index, children: Callable[[], Blocks]) -> Blocks:
        return lax.cond(levels_left > 0, children, lambda: self.sums)
