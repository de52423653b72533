"""What every kernel provides."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxobj.kernels.arrays import (
    Choice,
    Codes,
    Forest,
    Index,
    Layout,
    Level,
    Paths,
    Question,
    Shape,
    Sides,
    Stats,
)
from jaxobj.kernels.sparse import SparseCodes, Values

MeshAxis = str | tuple[str, ...]
_NOISE = 2.0**-40  # of the root's sums


def first_maximum(values: Array) -> Array:
    """`argmax`, as two plain reductions, which XLA vectorises. Float64 dust counts as a tie."""
    index = jnp.arange(len(values), dtype=jnp.int32)
    return jnp.min(
        jnp.where(
            values >= values.max() * (1 - 1e-11 * jnp.sign(values.max())), index, len(values) - 1
        )
    )


class Partition(abc.ABC):
    """Rows by node, with the newest nodes' sums. A pytree, so that a loop can carry it."""

    @abc.abstractmethod
    def descend(self, level: Level, width: int, levels_left: Index) -> "Partition":
        """Route the rows through `level`, to a next one with room for `width` nodes."""

    @abc.abstractmethod
    def leaves(self, left: Array, nodes: Index) -> Array:
        """The leaf that each row has reached, in a finished tree of `nodes` nodes."""


class Scanner(Partition):
    """One that finds the best splits itself, with `formulae`."""

    @abc.abstractmethod
    def best(
        self, first: Index, stop: Index, width: int, question: Question
    ) -> tuple["Scanner", Choice, Array]:
        """For the newest nodes: their splits, and which bins go left. The rest is junk."""


class Summer(Partition):
    """One that shows its sums, for JAX to scan."""

    @abc.abstractmethod
    def newest(self, first: Index, width: int) -> "Histograms":
        """The sums of so many nodes from `first` on."""


class Histograms(Summer):
    """One that holds the sums of a level, and finds the next level's from them."""

    def newest(self, first: Index, width: int) -> "Histograms":
        return self

    @abc.abstractmethod
    def at(self, first: Index, count: int) -> "Histograms":
        """Turn to `count` nodes from position `first` in the level; past its end they are junk."""

    @abc.abstractmethod
    def running(self, count: int, index: int) -> Array:
        """Those nodes' `[count, channels, features, bins]` sums for one block, run along bins."""

    def sides(self, count: int, index: int, dtype: DTypeLike) -> Sides:
        return Sides.of(self.running(count, index), dtype)

    def noise(self, dtype: DTypeLike) -> Array | None:
        """At the root: what rounding may leave in a sibling found by subtraction, by channel."""
        return (_NOISE * abs(self.running(1, 0)[0, :, 0]).max(axis=1)).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    """Sums are kept in `wide`, and cover the rows of every device along the mesh `axis`."""

    axis: MeshAxis | None = None
    wide: DTypeLike = np.float64
    members: int = 1  # of a batch, that run together
    # Whether each level of a tree is compiled by itself, with a place for every node it may have.
    unrolls_levels: ClassVar[bool]
    is_native: ClassVar[bool] = False  # whether it runs the Numba loops

    def across_devices[T](self, sums: T) -> T:
        return sums if self.axis is None else jax.lax.psum(sums, self.axis)

    @abc.abstractmethod
    def map[S, T](self, function: Callable[["Kernel", S], T], arrays: S, most: int) -> T:
        """`function` of each entry along the first axis, with at `most` so many under way."""

    def map_growth[S, T](
        self, function: Callable[["Kernel", S], T], arrays: S, most: int, size: int
    ) -> T:
        """The same, where each grows a tree by its own `Scanner`, with `size` bytes of sums."""
        return self.map(function, arrays, most)

    @abc.abstractmethod
    def nodes_at_a_time(self, width: int, sums: int) -> int:
        """Of a level, for JAX to scan, if each node has so many `sums`."""

    @abc.abstractmethod
    def running_sum(self, values: Array, reverse: bool = False) -> Array:
        """Like `lax.cumsum`."""

    def highest(self, gains: Array) -> tuple[Array, Array, Array]:
        """The first maximum of a matrix, with its row and its column."""
        row = first_maximum(gains.max(axis=1))
        column = first_maximum(gains[row])
        return gains[row, column], row, column

    @abc.abstractmethod
    def partition(
        self, codes: Codes | SparseCodes, layout: Layout, stats: Stats, node: Array | None,
        shape: Shape, *, is_usable: Array | None, shows_sums: bool,
    ) -> Partition:  # fmt: skip
        """The rows at their `node` (None: one root; negative: skip), with `stats` to sum by bin.

        Only the usable features need be summed. With `shows_sums` it is a `Summer`, since JAX must
        solve for weights or call a score. Sparse rows are never sharded.
        """

    @abc.abstractmethod
    def encode(self, values: Array, thresholds: Array, dtype: DTypeLike) -> Codes:
        """How many of its feature's ascending, NaN-padded thresholds each value reaches."""

    @abc.abstractmethod
    def group_sums(self, values: Array, group: Array, groups: int) -> Array:
        """`[groups, channels]` sums of this device's `[rows, channels]` values."""

    @abc.abstractmethod
    def sorted_sums(self, keys: Array, stats: Array) -> tuple[Array, Array]:
        """Sort each of `[m, n]` keys, NaN last, and run sums of `[m or 1, channels, n]` stats.

        The sums are `[m, channels, n + 1]`, laid out like a histogram with a bin for each key.
        """

    @abc.abstractmethod
    def forest_sum(
        self, forest: Forest, values: Values, rows: Array, trees: Array, depth: int, turns: int
    ) -> Array:
        """`[rows, turns × outputs]`: the sum of each row's leaves in the first `trees` trees.

        Tree `t` adds to turn `t % turns`. Only the first `rows` rows matter; the rest are padding.
        """

    @abc.abstractmethod
    def contributions(
        self, forest: Forest, paths: Paths, values: Array, rows: Array, trees: Array, depth: int,
        turns: int,
    ) -> Array:  # fmt: skip
        """`[rows, turns × outputs, features + 1]`: Shapley values of that sum, and then 0."""
