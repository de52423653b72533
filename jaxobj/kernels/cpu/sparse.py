"""The partition that launches the Numba loops for sparse rows."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.pytree import pytree, static
from jaxobj.kernels.arrays import Choice, Index, Layout, Level, Question, Shape, Stats
from jaxobj.kernels.base import Partition, Scanner
from jaxobj.kernels.cpu.ffi import integers, launch, room
from jaxobj.kernels.cpu.operands import SPARE, Ledger, SparsePool, room_for_answer, room_for_bins
from jaxobj.kernels.sparse import SparseIndex


@pytree
class SparsePartition(Scanner):
    bins: int = static()
    index: SparseIndex
    absent: Array
    stats: Array  # [rows, lanes], in fours
    sizes: Array  # [1, lanes]
    is_usable: Array
    ledger: Ledger
    pool: SparsePool

    @classmethod
    def of(
        cls, index: SparseIndex, absent: Array, layout: Layout, stats: Stats, node: Array | None,
        shape: Shape, is_usable: Array | None,
    ) -> "SparsePartition":  # fmt: skip
        """With one root."""
        joined = jnp.hstack(stats)
        if joined.shape[1] % 2 == 0:  # only a count of its rows can show that a bin is empty
            joined = jnp.hstack([joined, jnp.ones_like(joined[:, :1])])
        joined = joined if node is None else jnp.where(node[:, None] == 0, joined, 0)
        (rows, channels), slots, bands = joined.shape, shape.nodes // 2 + 1, len(index.bands) - 1
        joined = jnp.pad(joined, ((0, 0), (0, -channels % 4)))
        zeros, whole = jnp.zeros(slots, jnp.int32), jnp.full(slots, rows, jnp.int32)
        ledger = Ledger(
            jnp.zeros(rows, jnp.int32), jnp.zeros(shape.nodes, jnp.int32), zeros, whole, zeros,
            jnp.arange(rows, dtype=jnp.int32), whole,
        )  # fmt: skip
        size, has_categories = (
            room_for_bins(len(index.ids)),
            any(x.is_categorical for x in layout.blocks),
        )
        pool = SparsePool(
            room((bands, slots, 3), np.int64),
            room((bands, slots, channels, 1), np.float64),
            room((size,), np.int32),
            room((channels, size + SPARE), np.float64),
            room(((len(index.groups) + len(absent)) * has_categories,), bool),
        )
        # Unlike `jnp.empty`, this leaves the pages untouched.
        (pool,) = launch("sparse_sums.leave_empty", 1, [joined], outputs=[pool])
        sizes = abs(joined).sum(0, np.float64, keepdims=True)
        is_usable = jnp.zeros(0, bool) if is_usable is None else is_usable
        bins = max(block.width for block in layout.blocks)
        return cls(bins, index, absent, joined, sizes, is_usable, ledger, pool)

    def best(
        self, first: Index, stop: Index, width: int, question: Question
    ) -> tuple[Scanner, Choice, Array]:
        bands = len(self.index.bands) - 1
        pool, _, answer = launch(
            "sparse_waves.sum_wave",
            bands,
            [
                integers(first, stop),
                self.index,
                self.stats,
                self.sizes,
                self.is_usable,
                self.ledger,
                question,
            ],
            updates=[self.pool, jnp.zeros(1, np.int64)],
            outputs=[room_for_answer(question, width, self.bins, bands)],
        )
        return dataclasses.replace(self, pool=pool), answer.choice, answer.goes_left

    def descend(self, level: Level, width: int, levels_left: Index) -> Partition:
        splits = level.feature, level.left, level.goes_left
        inputs = [integers(level.first, level.stop), self.index, self.absent, splits]
        (ledger,) = launch("sparse_rows.route_rows", 1, inputs, updates=[self.ledger])
        return dataclasses.replace(self, ledger=ledger)

    def leaves(self, left: Array, nodes: Index) -> Array:
        return self.ledger.owners[self.ledger.labels]
