"""The kernel that launches the Numba loops."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import joblib
import numpy as np
from jax import Array

from jaxobj._core.control import in_groups
from jaxobj._core.pytree import pytree, static
from jaxobj.kernels.arrays import (
    BUNDLE_BINS,
    Bundles,
    Choice,
    Codes,
    Forest,
    Index,
    Layout,
    Level,
    Paths,
    Question,
    Shape,
    Stats,
)
from jaxobj.kernels.base import Kernel, Partition, Scanner
from jaxobj.kernels.cpu.ffi import integers, launch, room
from jaxobj.kernels.cpu.operands import (
    CACHED_BYTES,
    LANES,
    PART_ROWS,
    PARTS,
    SPARE,
    Lists,
    Pool,
    Table,
    Values,
    room_for_answer,
    staggered,
)
from jaxobj.kernels.cpu.plain import CpuKernel
from jaxobj.kernels.cpu.sparse import SparsePartition
from jaxobj.kernels.shapley import points_for, rules_up_to
from jaxobj.kernels.sparse import SparseCodes, SparseRows
from jaxobj.kernels.xla import Blocks, by_block

_SHARD_ROWS = 2**16
_USUAL_DEPTH = 16  # few rows go further, however deep a tree may be
_FIRST_TREE = 4  # costs as much as so many more, since it has to read the rows
_SIDE_BY_SIDE_BYTES = 2**23  # of one tree's sums, at most, so that a few stay in the cache
_STEPS_PER_TASK = 2**15  # a task with fewer steps than this ends before another thread wakes


def tasks_for(steps: int) -> int:
    return max(1, min(joblib.cpu_count(), steps // _STEPS_PER_TASK))


def _spread(steps: int, members: int) -> dict[str, Any]:
    """How to launch a loop for one of so many trees, which grow side by side."""
    if members == 1:
        return dict(tasks=tasks_for(steps))
    threads = tasks_for(steps * members)
    return dict(tasks=min(threads, -(-2 * threads // members)), threads=threads)


def _buffers(threads: int, rows: int, size: int) -> int:
    """How many histograms a wave may fill at a time, if a layer has `size` bytes."""
    parts = min(2 * PARTS * threads * CACHED_BYTES // size + 1, 2 * PARTS * threads)
    return threads + min(parts, rows // PART_ROWS) * (threads > 1)


class NativeKernel(CpuKernel):
    is_native: ClassVar[bool] = True

    def map_growth[S, T](
        self, function: Callable[[Kernel, S], T], arrays: S, most: int, size: int
    ) -> T:
        """A small tree's steps are too short to share, so each thread takes other trees' steps."""
        cores, count = joblib.cpu_count(), len(jax.tree.leaves(arrays)[0])
        if size > _SIDE_BY_SIDE_BYTES or count <= 1 or self.axis is not None:
            return self.map(function, arrays, most)

        def group(own: S) -> T:
            kernel = dataclasses.replace(self, members=len(jax.tree.leaves(own)[0]))
            return jax.vmap(functools.partial(function, kernel))(own)

        return in_groups(group, arrays, max(3, 2 * cores * _SIDE_BY_SIDE_BYTES // size))

    def partition(
        self, codes: Codes | SparseCodes, layout: Layout, stats: Stats, node: Array | None,
        shape: Shape, *, is_usable: Array | None, shows_sums: bool,
    ) -> Partition:  # fmt: skip
        if not shows_sums and self.axis is None:  # a sum over devices comes before the gains
            if isinstance(codes, Codes):
                return _start(codes, layout, stats, node, shape, is_usable, self.members)
            if shape.roots == 1 and codes.index is not None:
                return SparsePartition.of(
                    codes.index, codes.by_row.absent, layout, stats, node, shape, is_usable
                )
        return super().partition(
            codes, layout, stats, node, shape, is_usable=is_usable, shows_sums=shows_sums
        )

    def own_running_sums(
        self, codes: Array, layout: Layout, stats: Stats, slot: Array | None,
        slots: int,
    ) -> Blocks:  # fmt: skip
        start = _start(Codes(codes, codes), layout, stats, slot, Shape(slots, slots, slots), None)
        pool, _ = start.launch(0, slots, slots, None, None)
        sums = pool.sums[:, : sum(x.shape[1] for x in stats), : layout.size]
        return by_block(sums, layout)

    def encode(self, values: Array, thresholds: Array, dtype: Any) -> Codes:
        codes = room(values.shape, dtype), room(values.shape[::-1], dtype)
        return Codes(
            *launch("rows.encode", tasks_for(4 * values.size), [values, thresholds], outputs=codes)
        )

    def group_sums(self, values: Array, group: Array, groups: int) -> Array:
        tasks = tasks_for(values.size)
        sums = room((tasks, groups, values.shape[1]), np.float64)
        (sums,) = launch("rows.sum_groups", tasks, [values, group], outputs=[sums])
        return sums.sum(0)

    def sorted_sums(self, keys: Array, stats: Array) -> tuple[Array, Array]:
        sums = room((len(keys), stats.shape[1], keys.shape[1] + 1), np.float64)
        ordered, sums = launch(
            "sorting.sort_and_sum", tasks_for(4 * keys.size), [keys, stats], outputs=[keys, sums]
        )
        return ordered, sums

    def forest_sum(
        self, forest: Forest, values: Array | SparseRows, rows: Any, trees: Any, depth: int,
        turns: int,
    ) -> Array:  # fmt: skip
        trees = jnp.minimum(trees, len(forest.left))
        sizes = integers(trees, depth, rows)
        outputs = [room((len(values), turns * forest.value.shape[2]), forest.value.dtype)]
        if isinstance(values, SparseRows):
            work = len(values.columns) + len(values) * len(forest.left) * depth // 4
            inputs = [sizes, tuple(jax.tree.leaves(values)), forest]
            tasks = min(len(values), tasks_for(work))
            return launch("sparse_forest.sum_forest", tasks, inputs, outputs=outputs)[0]
        steps = min(depth, _USUAL_DEPTH)
        most = tasks_for(len(values) * (len(forest.left) + _FIRST_TREE) * steps // 4)
        # Most of the rows may be padding, so the tasks are counted once that is known.
        wanted = (
            jnp.asarray(rows, jnp.int64) * (trees + _FIRST_TREE) * steps // (4 * _STEPS_PER_TASK)
        )
        counted = 1 if most == 1 else jnp.clip(wanted, 1, most)
        return launch("forest.sum_forest", counted, [sizes, values, forest], outputs=outputs)[0]

    def contributions(
        self, forest: Forest, paths: Paths, values: Array, rows: Any, trees: Any, depth: int,
        turns: int,
    ) -> Array:  # fmt: skip
        (size, features), dtype = values.shape, forest.value.dtype
        sizes = integers(jnp.minimum(trees, len(forest.left)), depth, rows)
        return launch(
            "shapley.explain_forest",
            min(-(-size // LANES), tasks_for(size * forest.value.size)),
            [sizes, values, forest, paths, rules_up_to(points_for(depth, features)).astype(dtype)],
            outputs=[room((size, turns * forest.value.shape[2], features + 1), dtype)],
        )[0]


def _start(
    codes: Codes, layout: Layout, stats: Stats, node: Array | None, shape: Shape,
    is_usable: Array | None, members: int = 1,
) -> "_NativePartition":  # fmt: skip
    (rows, features), channels = codes.by_row.shape, sum(x.shape[1] for x in stats)
    spread = _spread(4 * rows, members)
    tasks, outputs, none = spread["tasks"], stats[0].shape[1], jnp.zeros((0, 1), stats[0].dtype)
    lanes = 2 if channels == 2 else 4 if channels <= 4 else -(-channels // 8) * 8
    numbers = np.array([outputs, outputs if len(stats) == 2 else channels - 1])
    if outputs == stats[1].shape[1] == 1:
        values = Values(stats[0], stats[1], none, numbers)
    else:
        padding = jnp.zeros((rows, lanes - channels), none.dtype)
        values = Values(none, none, jnp.hstack([*stats, padding]), numbers)
    shards = tasks * -(-rows // (_SHARD_ROWS * tasks))
    pool = Pool(
        room((shape.width, channels + channels % 2, layout.size + SPARE), np.float64),
        room((shape.width, layout.size), codes.by_row.dtype),
        room((shape.width, features), np.int32),
        room((shape.nodes,), np.int32),
        room((layout.size,), bool),
    )
    lists = Lists(
        room((shards, -(-rows // shards)), np.uint16),
        room((2, shape.nodes, shards, 2), np.int32),
        room((shape.nodes,), np.int32),
    )
    # The pool is made here since, unlike `jnp.empty`, that leaves its pages untouched.
    pool, lists, sizes = launch(
        "fill.start_tree",
        inputs=[
            np.array([rows, shape.roots]),
            np.zeros(0, np.int32) if node is None else node,
            values,
        ],
        outputs=[pool, lists, room((shards, lanes + 1), np.float64)],
        **spread,
    )
    is_usable = jnp.zeros(0, bool) if is_usable is None else is_usable
    (starts, widths), each = layout.spans(), np.arange(features, dtype=np.int32)
    alone = Bundles(np.zeros((0, 0), codes.by_row.dtype), each, each, 0 * each, widths)
    table = Table(codes.by_row, values, starts, codes.bundles or alone, is_usable)
    return _NativePartition(layout, members, codes.by_feature, table, sizes, lists, pool)


@pytree
class _NativePartition(Scanner):
    layout: Layout = static()
    members: int = static()
    columns: Array  # the codes, by feature
    table: Table
    sizes: Array
    lists: Lists
    pool: Pool

    def launch(
        self, first: Index, stop: Index, width: int, question: Question | None, answer: Any
    ) -> tuple[Pool, Any]:
        table, lanes, bins = self.table, self.sizes.shape[1] - 1, staggered(self.layout.size)
        scans = 4 * min(max(width, 4), 32) * bins  # deeper levels have fewer bins in use
        spread = _spread((table.codes.size + scans) * lanes // 8, self.members)
        bins += table.bundles.codes.shape[1] * staggered(BUNDLE_BINS)
        buffers = _buffers(spread["tasks"], len(table.codes), 8 * bins * min(lanes, 8))
        pool, _, _, answer = launch(
            "waves.sum_wave",
            inputs=[integers(first), integers(stop), table, self.lists, self.sizes, question],
            updates=[self.pool, jnp.zeros((width + 1, 2), np.int64)],
            outputs=[room((buffers, -(-lanes // 8), bins, min(lanes, 8)), np.float64), answer],
            **spread,
        )
        return pool, answer

    def best(
        self, first: Index, stop: Index, width: int, question: Question
    ) -> tuple["_NativePartition", Choice, Array]:
        _, widths = self.layout.spans()
        answer = room_for_answer(question, width, widths.max(), len(widths))
        pool, answer = self.launch(first, stop, width, question, answer)
        return dataclasses.replace(self, pool=pool), answer.choice, answer.goes_left

    def descend(self, level: Level, width: int, levels_left: Index) -> Partition:
        splits = [level.feature, level.left, level.goes_left]
        (lists,) = launch(
            "lists.route_rows",
            inputs=[integers(level.first), integers(level.stop), self.columns, *splits],
            updates=[self.lists],
            **_spread(4 * len(self.table.codes), self.members),
        )
        return dataclasses.replace(self, lists=lists)

    def leaves(self, left: Array, nodes: Index) -> Array:
        rows = len(self.table.codes)
        inputs = [integers(nodes), left, self.lists]
        return launch(
            "lists.label_rows",
            inputs=inputs,
            outputs=[room((rows,), np.int32)],
            **_spread(rows, self.members),
        )[0]
