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
    has_categories: Any  # [trees]
    features: Any  # those that some split reads
    places: Any  # [all features, READINGS]: each column's; 0 for one that no split needs
    keys: Any  # [columns, rows]
    gathered: Any  # [rows]: one feature's values


@small
def _key(value: Any, if_missing: int) -> Any:
    key = bits_in_order(value + type(value)(0))  # −0 becomes 0
    return where(value == value, key, type(key)(if_missing))


@inner
def _key_nodes(forest: Any, t: int, like: Any, needs: Any, thresholds: Any) -> bool:
    """One tree's thresholds, and which of `places` each node `needs`. Is any split categorical?"""
    has_sets, any_set = forest.left_categories.shape[2] > 0, False
    feature, left, threshold = forest.feature[t], forest.left[t], forest.threshold[t]
    missing_left, is_categorical = forest.missing_left[t], forest.is_categorical[t]
    for node in range(uint64(len(left))):
        is_leaf = left[node] == np.int32(node)
        is_set = has_sets & is_categorical[node] & ~is_leaf
        reading = where(is_set, np.int32(_CATEGORIES), np.int32(not missing_left[node]))
        needs[node] = where(is_leaf, 0, READINGS * (feature[node] + 1) + reading)
        key = _key(like.dtype.type(threshold[node]), -1)
        thresholds[node] = where(is_leaf | is_set, type(key)(is_leaf), key)
        any_set |= is_set
    return any_set


@inner
def key_forest(heap: Any, forest: Any, trees: int, values: Any, most: int) -> Keyed:
    """The first `trees`, with room for at `most` so many rows of `values`."""
    nodes, features = forest.left.shape[1], values.shape[1]
    most_columns = SPARE_COLUMNS + min(READINGS * features, trees * nodes)
    rows = max(1, min(len(values) + LANES - 1, most, _MOST_KEYS // most_columns) // LANES) * LANES
    stride = rows + LANES // 2  # at a power of two, columns would compete for a few cache sets
    place = empty(heap, (trees, nodes), np.uint32)
    threshold = empty(heap, (trees, nodes), key_type(values))
    has_categories, used = empty(heap, (trees,), np.bool_), empty(heap, (features,), np.int64)
    places = empty(heap, (1 + features, READINGS), np.uint32)  # the leaves' come first
    clear(places)
    flat, columns, used_count = from_entry(places, 0), SPARE_COLUMNS, 0
    for t in range(trees):
        own = place[t]
        has_categories[t] = _key_nodes(forest, t, values, own, threshold[t])
        for node in range(uint64(nodes)):
            need = own[node]
            if flat[need] < np.uint32(need != 0):  # the first split to need it
                feature = need // READINGS
                if not places[feature, 0] | places[feature, 1] | places[feature, 2]:
                    used[used_count] = feature - 1
                    used_count += 1
                flat[need] = columns * stride
                columns += 1
            own[node] = flat[need]
    keys = empty(heap, (columns, stride), key_type(values))
    clear(keys)
    return Keyed(
        place, threshold, forest.left[:trees], forest.left_categories, has_categories,
        used[:used_count], places[1:], keys, empty(heap, (rows,), values.dtype),
    )  # fmt: skip


@inner
def key_rows(keyed: Keyed, block: Any) -> None:
    """Fill the columns from a block of rows."""
    rows, gathered, codes = uint64(len(block)), keyed.gathered, 8 * keyed.bits.shape[2] - 1
    for feature in keyed.features:
        for row in range(rows):
            gathered[row] = block[row, uint64(feature)]
        for reading in (_MISSING_LEFT, _MISSING_RIGHT):
            place = keyed.places[feature, reading]
            if place:
                keys = from_entry(keyed.keys, place)
                for row in range(rows):
                    keys[row] = _key(gathered[row], -reading)
        place = keyed.places[feature, _CATEGORIES]
        if place:
            keys = from_entry(keyed.keys, place)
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
