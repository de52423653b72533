"""What every kernel provides, and the arrays it works on."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxobj.kernels.sparse import SparseCodes, SparseRows

Index = int | Array
MeshAxis = str | tuple[str, ...]
Stats = tuple[Array, ...]  # `[rows, columns]`: gradients, Hessians and perhaps 1 for each row
BUNDLE_BINS = 256
_NOISE = 2.0**-40  # of the root's sums


class Bundles(NamedTuple):
    """The codes by row again, where features with few bins are digits of one number."""

    codes: Any  # [rows, columns]
    order: Any  # the features, column by column, and the highest digit first
    column: Any  # [features]
    stride: Any  # [features]: what a digit counts for; 0 for a feature that is alone
    widths: Any  # [features]: how many bins are summed


class Codes(NamedTuple):
    """Bin codes, in both orders: histograms read whole rows, and routing reads one column."""

    by_row: Array  # [rows, features]
    by_feature: Array  # [features, rows]
    bundles: Bundles | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.by_row.shape

    def at(self, row: Array, feature: Array) -> Array:
        return self.by_feature[feature, row]


class Block(NamedTuple):
    """Features that are searched together, with the same number of bins each."""

    features: tuple[int, ...]
    width: int
    is_categorical: bool


class Layout(NamedTuple):
    """A histogram's one flat axis holds the blocks in turn."""

    blocks: tuple[Block, ...]

    @property
    def size(self) -> int:
        return self.offset(len(self.blocks))

    def offset(self, index: int) -> int:
        return sum(len(block.features) * block.width for block in self.blocks[:index])

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each feature's bins start, and how many it has."""
        widths = np.concatenate([[block.width] * len(block.features) for block in self.blocks])
        order = np.argsort(np.concatenate([block.features for block in self.blocks]))
        return (np.cumsum(widths) - widths)[order].astype(np.int32), widths[order].astype(np.int32)


class Sides(NamedTuple):
    """`[..., channels, features, candidates]` sums of the present rows either side of a threshold.

    They are subtracted in float64 and only then rounded, so a small side stays accurate.
    """

    below: Array
    above: Array
    missing: Array  # with one candidate

    @classmethod
    def of(cls, running: Array, dtype: DTypeLike) -> "Sides":
        """From sums that run along the last axis, starting with the missing rows."""
        missing = running[..., :1]
        sides = running - missing, running[..., -1:] - running, missing
        return cls(*(side.astype(dtype) for side in sides))


class Level(NamedTuple):
    """The splits chosen for nodes `first` to `stop`.

    Arrays start at node `first`. If the next level is twice as wide, each node has its own two
    places there, whether or not it splits. Otherwise the children are packed, in order.
    """

    first: Index
    stop: Index
    feature: Array  # [nodes]
    left: Array  # [nodes]; a leaf points to itself, and the right child is `left + 1`
    goes_left: Array  # [nodes, bins]
    left_is_lighter: Array  # [nodes]


class Forest(NamedTuple):
    """Trees as `[trees, nodes, ...]` arrays. A leaf sends every value left, to itself."""

    feature: Array
    threshold: Array
    missing_left: Array
    left: Array
    is_categorical: Array
    left_categories: Array  # bit `code + 1`, lowest bit first
    value: Array  # [trees, nodes, outputs]


class Paths(NamedTuple):
    """What Shapley values need to know of each split of a `Forest`, whatever the rows."""

    left_share: Array  # [trees, nodes]: of its cover
    # The child, on the way here, of the last split on the same feature. Without one, the root.
    earlier: Array
    earlier_share: Array  # the product of the shares of all such children
    features: Array  # [trees]: the most distinct ones on any path


class Shape(NamedTuple):
    """How many nodes a partition starts with, and has room for."""

    roots: int
    width: int  # that are searched and may still split
    nodes: int  # in all
    is_level_wise: bool = True  # whether only the newest nodes ever split


class Choice(NamedTuple):
    """A node's best split."""

    gain: Any
    feature: Any
    threshold: Any
    missing_left: Any
    weight: Any  # [3, outputs]: the left child's, the right child's and the node's own
    cover: Any  # [3]


GAMMA, ALPHA, MAX_DELTA_STEP, MIN_CHILD_WEIGHT, MIN_CHILD_ROWS = range(5)


class Question(NamedTuple):
    """What a search obeys, as plain arrays. One that is empty sets no limit."""

    rules: Any  # from `GAMMA` to `MIN_CHILD_ROWS`
    by_output: Any  # [3, outputs]: the ridge, the influence, and one over the unit
    thresholds: Any  # [features, bins]
    is_categorical: Any  # [features]
    monotone: Any  # [features]
    luck: Any  # [features]
    is_allowed: Any  # [nodes, features]
    bounds: Any  # [nodes, 2, outputs]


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
    def histograms(
        self, codes: Codes, layout: Layout, stats: Stats, node: Array | None,
        shape: Shape,
    ) -> Histograms:  # fmt: skip
        """Sum the columns of `stats` by `node` (None: one root; negative: skip) and by bin."""

    @abc.abstractmethod
    def partition(
        self, codes: Codes, layout: Layout, stats: Stats, node: Array | None,
        shape: Shape, *, is_usable: Array | None, shows_sums: bool,
    ) -> Partition:  # fmt: skip
        """The same, where only the best splits on the usable features are wanted.

        With `shows_sums` it is a `Summer`, since JAX must solve for weights or call a score.
        """

    @abc.abstractmethod
    def sparse_partition(
        self, codes: SparseCodes, layout: Layout, stats: Stats, node: Array | None,
        shape: Shape, *, is_usable: Array | None, shows_sums: bool,
    ) -> Partition:  # fmt: skip
        """The same for sparse rows, which are never sharded."""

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
        self, forest: Forest, values: Array, rows: Array, trees: Array, depth: int
    ) -> Array:
        """`[rows, outputs]`: the sum of each row's leaves in the first `trees` trees.

        Only the first `rows` rows matter; the rest are padding.
        """

    @abc.abstractmethod
    def forest_sum_in_turns(
        self, forest: Forest, values: Array, rows: Array, trees: Array, depth: int, turns: int
    ) -> Array:
        """`[rows, turns]`: the same for scalar leaves, with tree `t` in column `t % turns`."""

    @abc.abstractmethod
    def sparse_forest_sum(
        self,
        forest: Forest,
        values: SparseRows,
        rows: Array,
        trees: Array,
        depth: int,
        turns: int,
    ) -> Array:
        """`[rows, turns × outputs]`: either of those, for sparse rows."""

    @abc.abstractmethod
    def contributions(
        self, forest: Forest, paths: Paths, values: Array, rows: Array, trees: Array, depth: int,
        turns: int,
    ) -> Array:  # fmt: skip
        """`[rows, turns × outputs, features + 1]`: Shapley values of that sum, and then 0."""
