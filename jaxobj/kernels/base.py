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


class Layout(NamedTuple):
    """Where each feature's bins lie on a histogram's one flat axis."""

    starts: tuple[int, ...]
    widths: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(self.widths)


class Level(NamedTuple):
    """The splits chosen for nodes `first` to `stop`, whose children are numbered from `stop`."""

    depth: Any
    first: Array
    stop: Array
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
    def read(self, depth: Any, first: Any, count: int) -> Array:
        """`[count, channels, flat bins]` for the nodes from position `first` in their level.

        Sums run along each feature's bins, so bin 0 holds the missing rows and the last bin
        holds every row. Positions past the level's end hold arbitrary values.
        """

    @abc.abstractmethod
    def descend(self, level: Level, width: int, is_last: Any) -> "Histograms":
        """Route the rows through `level`; unless it is the last, sum up to `width` children."""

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
