"""Trees and rows restated so that a split is one comparison of unsigned integers.

A block of rows becomes columns of *keys*, which sort as the values do. A feature has a column for
each way that a split reads it: with missing values lowest, with them highest, or as categories.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from jaxobj.kernels.cpu.loops.compiling import inner, small
from jaxobj.kernels.cpu.loops.intrinsics import bits_in_order, clear, from_entry, key_type
from jaxobj.kernels.cpu.loops.memory import empty
from jaxobj.kernels.cpu.operands import LANES
from jaxobj.kernels.formulae import where

SPARE_COLUMNS = 16  # they come first. Leaves read column 0, which stays 0
READINGS = 3
_MISSING_LEFT, _MISSING_RIGHT, _CATEGORIES = range(READINGS)
_MOST_KEYS = 2**22  # in a block, unless it has only `LANES` rows


class Keyed(NamedTuple):
    """A row goes right if its key reaches the `threshold`. A threshold of 0 marks categories."""

    place: Any  # [trees, nodes]: where the node's column starts in `keys`; 0 at a leaf
    threshold: Any
    left: Any
    bits: Any  # the forest's `left_categories`
    depth: Any  # [trees]
    has_categories: Any  # [trees]
    features: Any  # those that some split reads
    columns: Any  # [all features, READINGS]; 0 for one that no split needs
    keys: Any  # [columns, rows]
    gathered: Any  # [rows]: one feature's values


@small
def _key(value: Any, if_missing: int) -> Any:
    key = bits_in_order(value + type(value)(0))  # −0 becomes 0
    return where(value == value, key, type(key)(if_missing))


@inner
def key_forest(heap: Any, forest: Any, trees: int, depth: int, values: Any, most: int) -> Keyed:
    """The first `trees`, cut off at `depth`, with room for at `most` so many rows of `values`."""
    nodes, features = forest.left.shape[1], values.shape[1]
    most_columns = SPARE_COLUMNS + min(READINGS * features, trees * nodes)
    rows = max(1, min(len(values) + LANES - 1, most, _MOST_KEYS // most_columns) // LANES) * LANES
    stride = rows + LANES // 2  # at a power of two, columns would compete for a few cache sets
    place, left = empty(heap, (trees, nodes), np.uint32), empty(heap, (trees, nodes), np.uint32)
    threshold = empty(heap, (trees, nodes), key_type(values))
    depths, has_categories = empty(heap, (trees,), np.int64), empty(heap, (trees,), np.bool_)
    columns, used = empty(heap, (features, READINGS), np.uint32), empty(heap, (features,), np.int64)
    level = empty(heap, (nodes,), np.int32)  # from 1 at the root; 0 where no row can be
    clear(columns)
    column_count, used_count = SPARE_COLUMNS, 0
    for t in range(uint64(trees)):
        clear(level)
        level[0], deepest, any_categories = 1, 0, False
        for node in range(uint64(nodes)):
            child, own_level = uint64(forest.left[t, node]), level[node]
            if child == node or not 0 < own_level <= depth:
                place[t, node], threshold[t, node], left[t, node] = 0, 1, node
                continue
            for each in (child, child + uint64(1)):
                level[each] = max(level[each], own_level + 1)
            is_set = forest.left_categories.shape[2] > 0 and forest.is_categorical[t, node]
            reading = uint64(_CATEGORIES if is_set else not forest.missing_left[t, node])
            own = from_entry(columns, READINGS * forest.feature[t, node])
            if not own[reading]:
                if not own[_MISSING_LEFT] | own[_MISSING_RIGHT] | own[_CATEGORIES]:
                    used[used_count] = forest.feature[t, node]
                    used_count += 1
                own[reading] = column_count
                column_count += 1
            place[t, node], left[t, node] = own[reading] * stride, child
            key = _key(values.dtype.type(forest.threshold[t, node]), -1)
            threshold[t, node] = where(is_set, type(key)(0), key)
            deepest, any_categories = max(deepest, own_level), any_categories | is_set
        depths[t], has_categories[t] = deepest, any_categories
    keys = empty(heap, (column_count, stride), key_type(values))
    gathered = empty(heap, (rows,), values.dtype)
    clear(keys)
    return Keyed(
        place, threshold, left, forest.left_categories, depths, has_categories,
        used[:used_count], columns, keys, gathered,
    )  # fmt: skip


@inner
def key_rows(keyed: Keyed, block: Any) -> None:
    """Fill the columns from a block of rows."""
    rows, gathered, codes = uint64(len(block)), keyed.gathered, 8 * keyed.bits.shape[2] - 1
    for feature in keyed.features:
        for row in range(rows):
            gathered[row] = block[row, uint64(feature)]
        for reading in (_MISSING_LEFT, _MISSING_RIGHT):
            column = keyed.columns[feature, reading]
            if column:
                keys = keyed.keys[column]
                for row in range(rows):
                    keys[row] = _key(gathered[row], -reading)
        column = keyed.columns[feature, _CATEGORIES]
        if column:
            keys = keyed.keys[column]
            for row in range(rows):
                value = gathered[row]
                code = np.int32(where((value >= 0) & (value < codes), value, type(value)(-1)))
                keys[row] = (code + 1) * (code == value)


@small
def is_outside(bits: Any, key: Any) -> Any:
    """1 if a set of categories lacks the one with this key, and else 0."""
    return ~uint64(bits[uint64(key) >> uint64(3)]) >> (uint64(key) & uint64(7)) & uint64(1)


@small
def as_comparison(keyed: Keyed, tree: int, node: int, spare: int, first: int, stop: int) -> Any:
    """A node's place and threshold. Categories' sides are first written to a `spare` column."""
    place, threshold = (
        keyed.place[uint64(tree), uint64(node)],
        keyed.threshold[uint64(tree), uint64(node)],
    )
    if threshold:
        return np.int64(place), threshold
    keys, sides = from_entry(keyed.keys, place), from_entry(keyed.keys[spare], 0)
    bits = from_entry(keyed.bits[tree, node], 0)
    for row in range(uint64(first), uint64(stop)):
        sides[row] = is_outside(bits, keys[row])
    return spare * keyed.keys.shape[1], type(threshold)(1)
