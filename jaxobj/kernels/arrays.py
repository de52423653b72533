"""The arrays that kernels take and give."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import DTypeLike

Index = int | Array
Stats = tuple[Array, ...]  # `[rows, columns]`: gradients, Hessians and perhaps 1 for each row
BUNDLE_BINS = 256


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
