"""The CPU kernel: Numba loops, called from inside the compiled program."""

import dataclasses
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.pytree import pytree, static
from jaxobj.kernels import histogram_loops, routing_loops, row_loops
from jaxobj.kernels.base import Codes, Forest, Histograms, Index, Kernel, Layout, Level, Sides
from jaxobj.kernels.ffi import launch

_SHARD_ROWS = 2**16
_STEPS_PER_TASK = 2**15  # a task with fewer steps than this ends before another thread wakes
_SMALL_ROWS_PER_FEATURE = 300  # threads share a node this small by features, and not by rows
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
        order, spans, parents = launch(
            routing_loops.list_rows,
            tasks,
            [_integers(rows, roots), _NONE if node is None else node],
            outputs=[
                ((shards, -(-rows // shards)), np.uint16),
                ((2, nodes, shards, 2), np.int32),
                ((nodes,), np.int32),
            ],
        )
        channels = stats[0].shape[1] + stats[1].shape[1]
        # Odd and even levels take turns in two parts of the pool, which only live nodes touch.
        shape = (width if nodes == roots else 2 * width, channels + channels % 2, layout.size)
        pool: Any = jax.ShapeDtypeStruct(shape, np.float64)
        zero = jnp.int32(0)
        place = _Place(zero, zero, zero, zero, zero, zero > 0)
        state = _NativeHistograms(self, layout, codes, stats, order, spans, parents, pool, place)
        return state.fill(0, roots, _NONE, roots, 0)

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
            row_loops.sum_groups, tasks, [values, group], outputs=[(shape, np.float64)]
        )
        return self.across_devices(sums.sum(0))

    def sorted_sums(self, keys: Array, stats: Array) -> tuple[Array, Array]:
        bits = 8 * keys.dtype.itemsize
        signed = lax.bitcast_convert_type(keys, np.dtype(f"int{bits}"))
        ranks = (signed ^ ((signed >> (bits - 1)) | np.iinfo(signed.dtype).min)).view(f"uint{bits}")
        shape = (len(keys), stats.shape[1], keys.shape[1] + 1)
        ordered, sums = launch(
            row_loops.sort_and_sum,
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


class _Place(NamedTuple):
    """The nodes that are still to be summed, and their slots in the pool."""

    first: Index
    stop: Index
    slot: Array  # of the first
    parent_shift: Array  # from a parent's id to its slot
    current: Array  # the slot of the nodes last turned to
    is_kept: Array | bool  # whether the next level will need them


@pytree
class _NativeHistograms(Histograms):
    """Nodes are summed only when the scan turns to them, so that they are still in the cache."""

    kernel: Kernel = static()
    layout: Layout = static()
    codes: Codes
    stats: tuple[Array, Array]
    order: Array
    spans: Array
    parents: Array
    pool: Array
    place: _Place

    def _threads(self) -> int:
        """Histograms move slowly between cores, so small ones stay on one."""
        _, channels, bins = self.pool.shape
        return _tasks((self.codes.by_row.size + 8 * bins) * channels // 16)

    def fill(self, first: Any, stop: Any, parents: Array, most: int, slot: Any) -> Histograms:
        """Put nodes in the pool from `slot` on. At `most` so many are summed from their rows."""
        starts, widths = self.layout.spans()
        _, channels, bins = self.pool.shape
        lanes = channels if channels == 2 else -(-channels // 4) * 4
        tasks = self._threads()
        level = _integers(
            first,
            stop,
            self.place.parent_shift,
            slot - first,
            tasks,
            _SMALL_ROWS_PER_FEATURE * len(starts),
        )
        filled_at = row_loops.staggered(starts)
        is_regular = np.array_equal(starts, np.arange(0, bins, 256))
        pairs = histogram_loops.sum_pairs_of_256_bins if is_regular else histogram_loops.sum_pairs
        scratch: list[Any] = [((1 + most + tasks, row_loops.staggered(bins), lanes), np.float64)]
        pool, partial = launch(
            pairs if lanes == 2 else histogram_loops.sum_vectors,
            tasks,
            [
                filled_at,
                starts,
                widths,
                level,
                parents,
                self.order,
                self.spans,
                self.codes.by_row,
                *self.stats,
            ],
            # The roots make the pool. Unlike `jnp.empty`, that leaves its pages untouched.
            updates=[self.pool] if len(parents) else [],
            outputs=scratch if len(parents) else [(self.pool.shape, np.float64), *scratch],
        )
        if tasks > 1:
            (pool,) = launch(
                histogram_loops.merge_parts,
                _tasks(len(self.codes.by_row)),
                [filled_at, starts, widths, level, parents, self.spans, partial],
                updates=[pool],
            )
        return dataclasses.replace(
            self, pool=pool, place=self.place._replace(current=jnp.int32(slot))
        )

    def at(self, first: Any, count: int) -> Histograms:
        place = self.place
        start, slot = place.first + first, place.slot + jnp.where(place.is_kept, first, 0)
        return self.fill(
            start, jnp.minimum(start + count, place.stop), self.parents, -(-count // 2), slot
        )

    def _shape(self, count: int, index: int) -> tuple[int, ...]:
        block = self.layout.blocks[index]
        return count, sum(x.shape[1] for x in self.stats), len(block.features), block.width

    def running(self, count: int, index: int) -> Array:
        shape = self._shape(count, index)
        place = _integers(self.place.current, self.layout.offset(index))
        (sums,) = launch(
            histogram_loops.copy_sums, 1, [place, self.pool], outputs=[(shape, np.float64)]
        )
        return self.kernel.across_devices(sums)

    def sides(self, count: int, index: int, dtype: Any) -> Sides:
        if self.kernel.axis is not None:
            return super().sides(count, index, dtype)
        shape = self._shape(count, index)
        place = _integers(self.place.current, self.layout.offset(index))
        outputs = [(shape, dtype), (shape, dtype), ((*shape[:3], 1), dtype)]
        return Sides(
            *launch(
                histogram_loops.copy_sides,
                self._threads(),
                [place, self.pool],
                outputs=outputs,
            )
        )

    def descend(self, level: Level, width: int, levels_left: Index) -> Histograms:
        splits = [level.feature, level.left, level.goes_left]
        order, spans, parents = launch(
            routing_loops.route_rows,
            _tasks(self.order.size),
            [_integers(level.first, level.stop), self.codes.by_feature, *splits],
            updates=[self.order, self.spans, self.parents],
        )
        slot, old = width - self.place.slot, self.place.slot
        place = _Place(level.stop, level.next_stop, slot, old - level.first, slot, levels_left > 1)
        return dataclasses.replace(self, order=order, spans=spans, parents=parents, place=place)

    def leaves(self, left: Array, nodes: Index) -> Array:
        return launch(
            routing_loops.label_rows,
            _tasks(self.order.size),
            [_integers(nodes), left, self.order, self.spans],
            outputs=[((len(self.codes.by_row),), np.int32)],
        )[0]
