"""The CPU kernel: Numba loops, called from inside the compiled program."""

import dataclasses
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj.kernels import routing_loops, sum_loops
from jaxobj.kernels.base import Codes, Forest, Histograms, Kernel, Layout, Level
from jaxobj.kernels.ffi import launch
from jaxobj.pytree import pytree, static

_SHARD_ROWS = 2**16
_STEPS_PER_TASK = 2**15  # a task with fewer steps than this ends before another thread wakes
_NONE: Any = np.zeros(0, np.int32)


def _tasks(steps: int) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, steps // _STEPS_PER_TASK))


def _integers(*values: Any) -> Array:
    return jnp.stack([jnp.asarray(value, jnp.int32) for value in values])


class NativeKernel(Kernel):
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
        rows, tasks = len(codes.by_row), _tasks(len(codes.by_row))
        shards = tasks * -(-rows // (_SHARD_ROWS * tasks))
        order, spans = launch(
            routing_loops.list_rows,
            tasks,
            [_integers(rows, roots), _NONE if node is None else node],
            outputs=[((shards, -(-rows // shards)), np.uint16), ((2, nodes, shards, 2), np.int32)],
        )
        channels = stats[0].shape[1] + stats[1].shape[1]
        # Odd and even levels take turns in two parts of the pool, which only live nodes touch.
        slots = width if nodes == roots else 2 * width
        shape = (slots, channels + channels % 2, layout.size)
        pool: Any = jax.ShapeDtypeStruct(shape, np.float64)
        state = _NativeHistograms(self, layout, width, codes, stats, order, spans, pool)
        return state.fill(0, roots, _NONE, roots, 0, 0)

    def encode(self, values: Array, thresholds: Array, dtype: Any) -> Codes:
        outputs = [(values.shape, dtype), (values.shape[::-1], dtype)]
        return Codes(
            *launch(
                routing_loops.encode, _tasks(4 * values.size), [values, thresholds], outputs=outputs
            )
        )

    def group_sums(self, values: Array, group: Array, groups: int) -> Array:
        tasks = _tasks(values.size)
        shape = (tasks, groups, values.shape[1])
        (sums,) = launch(
            sum_loops.sum_groups, tasks, [values, group], outputs=[(shape, np.float64)]
        )
        return self.across_devices(sums.sum(0))

    def sorted_sums(self, keys: Array, stats: Array) -> tuple[Array, Array]:
        bits = 8 * keys.dtype.itemsize
        signed = lax.bitcast_convert_type(keys, np.dtype(f"int{bits}"))
        ranks = (signed ^ ((signed >> (bits - 1)) | np.iinfo(signed.dtype).min)).view(f"uint{bits}")
        shape = (len(keys), stats.shape[1], keys.shape[1] + 1)
        ordered, sums = launch(
            sum_loops.sort_and_sum,
            _tasks(4 * keys.size),
            [keys, ranks, stats],
            outputs=[(keys.shape, keys.dtype), (shape, np.float64)],
        )
        return ordered, sums

    def forest_sum(self, forest: Forest, values: Array, rows: Any, trees: Any, depth: int) -> Array:
        return launch(
            routing_loops.sum_forest,
            min(len(values), _tasks(len(values) * len(forest.left) * depth // 4)),
            [_integers(jnp.minimum(trees, len(forest.left)), depth, rows), values, *forest],
            outputs=[((len(values), forest.value.shape[2]), forest.value.dtype)],
        )[0]


@pytree
class _NativeHistograms(Histograms):
    kernel: Kernel = static()
    layout: Layout = static()
    width: int = static()
    codes: Codes
    stats: tuple[Array, Array]
    order: Array
    spans: Array
    pool: Array

    def _slot(self, depth: Any) -> Any:
        return depth % 2 * self.width

    def fill(
        self, first: Any, stop: Any, left: Array, most: int, parent_shift: Any, child_shift: Any
    ) -> Histograms:
        """Sum up to `most` nodes, or children of nodes; a node's slot is its id plus a shift."""
        starts, widths = (np.asarray(x, np.int32) for x in self.layout)
        _, channels, bins = self.pool.shape
        lanes = channels if channels == 2 else -(-channels // 4) * 4
        tasks = _tasks(self.codes.by_row.size * lanes // 2)
        level = _integers(first, stop, parent_shift, child_shift, tasks)
        is_regular = np.array_equal(starts, np.arange(0, bins, 256))
        pairs = sum_loops.sum_pairs_of_256_bins if is_regular else sum_loops.sum_pairs
        (partial,) = launch(
            pairs if lanes == 2 else sum_loops.sum_vectors,
            tasks,
            [starts, level, left, self.order, self.spans, self.codes.by_row, *self.stats],
            outputs=[((most + tasks, bins, lanes), np.float64)],
        )
        (pool,) = launch(
            sum_loops.finish_bins,
            _tasks(most * bins * channels // 4),
            [level, left, self.spans, starts, widths, partial],
            # The roots make the pool. Unlike `jnp.empty`, that leaves its pages untouched.
            **(
                {"updates": [self.pool]}
                if len(left)
                else {"outputs": [(self.pool.shape, np.float64)]}
            ),
        )
        return dataclasses.replace(self, pool=pool)

    def read(self, depth: Any, first: Any, count: int) -> Array:
        channels = self.stats[0].shape[1] + self.stats[1].shape[1]
        # XLA would fuse a dynamic slice into the scan, which it then cannot vectorise.
        (sums,) = launch(
            sum_loops.copy_slots,
            _tasks(count * channels * self.layout.size // 2),
            [_integers(self._slot(depth) + first), self.pool],
            outputs=[((count, channels, self.layout.size), np.float64)],
        )
        return self.kernel.across_devices(sums)

    def descend(self, level: Level, width: int, is_last: Any) -> Histograms:
        splits = [level.feature, level.left, level.goes_left]
        order, spans = launch(
            routing_loops.route_rows,
            _tasks(self.order.size),
            [_integers(level.first, level.stop), self.codes.by_feature, *splits],
            updates=[self.order, self.spans],
        )
        return dataclasses.replace(self, order=order, spans=spans).fill(
            level.first,
            jnp.where(is_last, level.first, level.stop),
            level.left,
            -(-width // 2),
            self._slot(level.depth) - level.first,
            self._slot(level.depth + 1) - level.stop,
        )

    def leaves(self, left: Array, nodes: Array) -> Array:
        return launch(
            routing_loops.label_rows,
            _tasks(self.order.size),
            [_integers(nodes), left, self.order, self.spans],
            outputs=[((len(self.codes.by_row),), np.int32)],
        )[0]
