"""What every kernel provides, and the arrays it works on."""

import abc
import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array


class Codes(NamedTuple):
    """Bin codes, in both orders: histograms read whole rows, and routing reads one column."""

    by_row: Array  # [rows, features]
    by_feature: Array  # [features, rows]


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
    def of(cls, running: Array, dtype: Any) -> "Sides":
        """From sums that run along the last axis, starting with the missing rows."""
        missing = running[..., :1]
        sides = running - missing, running[..., -1:] - running, missing
        return cls(*(side.astype(dtype) for side in sides))


class Level(NamedTuple):
    """The splits chosen for nodes `first` to `stop`, whose children end at `next_stop`."""

    first: Array
    stop: Array
    next_stop: Array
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


class Histograms(abc.ABC):
    """The histograms of one level of a tree. A pytree, so that a loop can carry it."""

    @abc.abstractmethod
    def at(self, first: Any, count: int) -> "Histograms":
        """Turn to `count` nodes from position `first` in the level; past its end they are junk."""

    @abc.abstractmethod
    def running(self, count: int, index: int) -> Array:
        """Those nodes' `[count, channels, features, bins]` sums for one block, run along bins."""

    def sides(self, count: int, index: int, dtype: Any) -> Sides:
        return Sides.of(self.running(count, index), dtype)

    @abc.abstractmethod
    def descend(self, level: Level, width: int, levels_left: Any) -> "Histograms":
        """Route the rows through `level`, to up to `width` nodes of the next one to be searched."""

    @abc.abstractmethod
    def leaves(self, left: Array, nodes: Array) -> Array:
        """The leaf that each row has reached, in a finished tree of `nodes` nodes."""


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    """Sums are kept in `wide`, and cover the rows of every device along the mesh `axis`."""

    axis: Any = None
    wide: Any = np.float64
    # A GPU waits for the host to test a loop's condition, so there every trip count is fixed.
    fixed_trips: bool = False

    def across_devices(self, sums: Array) -> Array:
        return sums if self.axis is None else jax.lax.psum(sums, self.axis)

    @abc.abstractmethod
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
        """Sum the columns of `stats` by `node` (None: one root; negative: skip) and by bin.

        There is room for `width` nodes in a level, and for `nodes` in all.
        """

    @abc.abstractmethod
    def encode(self, values: Array, thresholds: Array, dtype: Any) -> Codes:
        """How many of its feature's ascending, NaN-padded thresholds each value reaches."""

    @abc.abstractmethod
    def group_sums(self, values: Array, group: Array, groups: int) -> Array:
        """`[groups, channels]` sums of `[rows, channels]` values."""

    @abc.abstractmethod
    def sorted_sums(self, keys: Array, stats: Array) -> tuple[Array, Array]:
        """Sort each of `[m, n]` keys, NaN last, and run sums of `[m or 1, channels, n]` stats.

        The sums are `[m, channels, n + 1]`, laid out like a histogram with a bin for each key.
        """

    @abc.abstractmethod
    def forest_sum(self, forest: Forest, values: Array, rows: Any, trees: Any, depth: int) -> Array:
        """`[rows, outputs]`: the sum of each row's leaves in the first `trees` trees.

        Only the first `rows` rows matter; the rest are padding.
        """
