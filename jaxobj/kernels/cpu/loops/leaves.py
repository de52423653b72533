"""The leaf that each row of a keyed block reaches, found without a branch on any row.

Every row meets every split of the top four levels, in vector registers. That costs less than four
steps of a walk. Rows then walk on side by side, so that their loads overlap.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from jaxobj.kernels.cpu.loops.compiling import inner, small
from jaxobj.kernels.cpu.loops.intrinsics import from_entry, keep_apart
from jaxobj.kernels.cpu.loops.keys import SPARE_COLUMNS, Keyed, as_comparison, is_outside
from jaxobj.kernels.cpu.loops.memory import empty, in_registers
from jaxobj.kernels.cpu.loops.packs import load_lanes, store_lanes
from jaxobj.kernels.cpu.operands import LANES
from jaxobj.kernels.formulae import where

_LEVELS = SPARE_COLUMNS.bit_length() - 1  # each split there may need a spare column
_FEW_LEVELS = 6  # with more below the top, paths differ so much that rows must stop early
_ABREAST = 8  # rows that then walk together, in registers


class Tops(NamedTuple):
    """The top levels in heap order: the root is 1, and `i` has children `2i` and `2i + 1`."""

    nodes: Any  # [trees, 2 × SPARE_COLUMNS]; a leaf is its own two children
    place: Any  # [SPARE_COLUMNS], for the tree at hand
    threshold: Any


@inner
def find_tops(heap: Any, keyed: Keyed) -> Tops:
    nodes = empty(heap, (len(keyed.left), 2 * SPARE_COLUMNS), keyed.keys.dtype)
    for t in range(len(nodes)):
        nodes[t, 1] = 0
        for i in range(1, SPARE_COLUMNS):
            left = keyed.left[t, nodes[t, i]]
            nodes[t, 2 * i], nodes[t, 2 * i + 1] = left, left + (keyed.place[t, nodes[t, i]] != 0)
    place = empty(heap, (SPARE_COLUMNS,), np.int64)
    return Tops(nodes, place, empty(heap, (SPARE_COLUMNS,), keyed.keys.dtype))


def _sweep(levels: int) -> Callable[..., Any]:
    """It gives the node, so many levels below position `i`, of each of `LANES` rows."""
    if not levels:
        return small(lambda keys, place, threshold, nodes, i: nodes[i])
    below = _sweep(levels - 1)

    def sweep(keys: Any, place: Any, threshold: Any, nodes: Any, i: int) -> Any:
        left = below(keys, place, threshold, nodes, 2 * i)
        right = below(keys, place, threshold, nodes, 2 * i + 1)
        return where(load_lanes(keys, place[i]) >= threshold[i], right, left)

    sweep.__qualname__ += str(levels)  # Numba names its symbols by this
    return small(sweep)


_sweep_top = _sweep(_LEVELS)


@small
def _step(keys: Any, tree: Any, node: Any) -> Any:
    place, threshold, left, _, _ = tree
    return uint64(np.uint32(left[node])) + uint64(keys[place[node]] >= threshold[node])


@small
def _step_with_categories(keys: Any, tree: Any, node: Any) -> Any:
    place, threshold, left, bits, width = tree
    key, is_set = keys[place[node]], uint64(threshold[node] == 0)
    # A threshold of 0 sends all right, so those in the set are taken back.
    is_inside = is_set & ~is_outside(from_entry(bits, node * width), key & -is_set)
    return uint64(np.uint32(left[node])) + uint64(key >= threshold[node]) - is_inside


@small
def _have_arrived(place: Any, at: Any, rows: int) -> bool:
    row = 0
    while row < rows and not place[at[row]]:
        row += 1
    return row == rows


def _walker(step: Callable[..., Any]) -> Callable[..., None]:
    def one_level(keys: Any, tree: Any, rows: int, at: Any) -> None:
        keep_apart()
        for row in range(rows):
            at[row] = step(from_entry(keys, row), tree, uint64(at[row]))

    def walk(keys: Any, tree: Any, levels: int, rows: int, at: Any) -> None:
        keep_apart()
        place = tree[0]
        if levels <= _FEW_LEVELS:
            for _ in range(levels):
                if _have_arrived(place, at, rows):
                    break
                one_level(keys, tree, rows, at)
            return
        nodes = in_registers(_ABREAST)
        for first in range(0, rows, _ABREAST):
            for lane in range(_ABREAST):
                nodes[lane] = at[first + lane]
            for _ in range(levels):
                any_place = np.uint32(0)
                for lane in range(_ABREAST):
                    any_place |= place[nodes[lane]]
                    nodes[lane] = step(from_entry(keys, first + lane), tree, nodes[lane])
                if not any_place:
                    break
            for lane in range(_ABREAST):
                at[first + lane] = nodes[lane]

    for function in (one_level, walk):
        function.__qualname__ += step.__name__
        inner(function)
    return walk


_walk, _walk_with_categories = _walker(_step), _walker(_step_with_categories)


@small
def find_leaves(keyed: Keyed, tops: Tops, t: int, depth: int, rows: int, at: Any) -> None:
    """Fill `at` with the rows' leaves in tree `t`."""
    nodes, keys = from_entry(tops.nodes[t], 0), from_entry(keyed.keys, 0)
    place, threshold = from_entry(tops.place, 0), from_entry(tops.threshold, 0)
    for i in range(1, SPARE_COLUMNS):
        place[i], threshold[i] = as_comparison(keyed, t, nodes[i], i, 0, rows)
    for row in range(0, rows, LANES):
        store_lanes(at, row, _sweep_top(from_entry(keys, row), place, threshold, nodes, 1))
    levels = depth - _LEVELS
    if levels <= 0:
        return
    tree = (
        from_entry(keyed.place[t], 0), from_entry(keyed.threshold[t], 0),
        from_entry(keyed.left[t], 0), from_entry(keyed.bits[t], 0), uint64(keyed.bits.shape[2]),
    )  # fmt: skip
    if keyed.has_categories[t]:
        _walk_with_categories(keys, tree, levels, rows, from_entry(at, 0))
    else:
        _walk(keys, tree, levels, rows, from_entry(at, 0))
