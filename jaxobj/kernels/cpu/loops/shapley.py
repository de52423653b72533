"""Shapley values, `LANES` rows at a time. `kernels/shapley.py` has the maths and its words.

A tree is toured depth first, so only the nodes on one path, and their siblings, hold any numbers.
Each has a *slot* for them: twice its level, plus 1 for a right child.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from jaxobj.kernels.cpu.loops.compiling import inner, share, small
from jaxobj.kernels.cpu.loops.intrinsics import clear, from_entry
from jaxobj.kernels.cpu.loops.keys import READINGS, Keyed, as_comparison, key_forest, key_rows
from jaxobj.kernels.cpu.loops.memory import empty
from jaxobj.kernels.cpu.loops.packs import (
    add_pack,
    load_lanes,
    multiply_add,
    store_lanes,
    zeros_like,
)
from jaxobj.kernels.cpu.operands import LANES
from jaxobj.kernels.formulae import shapley_terms, where

_MOST_ROWS, _MOST_SUMS = 512, 2**20  # in a block


class _Tour(NamedTuple):
    """One tree's."""

    stops: Any  # each split on the way down, and its complement on the way up
    pending: Any
    slots: Any  # [nodes]
    pulls: Any  # [nodes, points]
    credits: Any


class _Slots(NamedTuple):
    on_path: Any  # [slots, LANES]: 1 if the row agrees with all splits on the parent's feature
    surprises: Any
    flows: Any  # [slots, points, LANES]
    means: Any  # [outputs, slots, points, LANES]


class _Split(NamedTuple):
    slot: int
    below: int  # its left child's
    is_leaf: tuple[bool, bool]  # for each child
    left_share: Any
    points: int
    pulls: Any  # [points]
    credits: Any


@inner
def _plan(tour: _Tour, left: Any, earlier_share: Any, rule: Any, points: int) -> int:
    """Fill `tour`, and count its stops."""
    stops, pending, slots = from_entry(tour.stops, 0), from_entry(tour.pending, 0), tour.slots
    count, waiting, pending[0], slots[0] = 0, 1, 0, 0
    while waiting:
        waiting -= 1
        node = pending[waiting]
        if node >= 0 and left[node] == node:
            continue
        stops[count] = node
        count += 1
        if node < 0:
            continue
        child, slot = left[node], (slots[node] | 1) + 1
        slots[child], slots[child + 1] = slot, slot + 1
        pending[waiting], pending[waiting + 1], pending[waiting + 2] = ~node, child + 1, child
        waiting += 3
        pulls, credits = tour.pulls[node], tour.credits[node]
        for q in range(uint64(points)):
            pulls[q], credits[q] = shapley_terms(rule[0, q], rule[1, q], earlier_share[node])
    return count


@small
def _send_down(held: _Slots, split: _Split, is_on: Any, goes_right: Any) -> None:
    """Find its surprise, and what its children need if either is a split."""
    on_left, size = where(goes_right, 0, is_on), split.points * LANES
    surprise = multiply_add(is_on, -split.left_share, on_left)
    store_lanes(held.surprises, split.slot * LANES, surprise)
    if split.is_leaf[0] and split.is_leaf[1]:
        return
    store_lanes(held.on_path, split.below * LANES, on_left)
    store_lanes(held.on_path, (split.below + 1) * LANES, is_on - on_left)
    for q in range(split.points):
        flow = load_lanes(held.flows, split.slot * size + q * LANES)
        sent = flow * multiply_add(surprise, split.pulls[q], split.left_share)
        store_lanes(held.flows, split.below * size + q * LANES, sent)
        store_lanes(held.flows, (split.below + 1) * size + q * LANES, flow - sent)


@small
def _gather_up(held: _Slots, split: _Split, output: int, left_value: Any, right_value: Any) -> Any:
    """Find its mean of one output, and return what it adds to its feature's Shapley value."""
    means, size = from_entry(held.means[output], 0), split.points * LANES
    own, left, right = split.slot * size, split.below * size, (split.below + 1) * size
    if split.is_leaf[0]:  # its mean is its value, at every point
        store_lanes(means, left, left_value)
    if split.is_leaf[1]:
        store_lanes(means, right, right_value)
    surprise = load_lanes(held.surprises, split.slot * LANES)
    added = zeros_like(surprise)
    for q in range(split.points):
        right_mean = load_lanes(means, right + q * LANES * (not split.is_leaf[1]))
        gap = load_lanes(means, left + q * LANES * (not split.is_leaf[0])) - right_mean
        sent = multiply_add(surprise, split.pulls[q], split.left_share)
        store_lanes(means, own + q * LANES, multiply_add(sent, gap, right_mean))
        added = multiply_add(load_lanes(held.flows, own + q * LANES) * split.credits[q], gap, added)
    return added * surprise


@inner
def _explain_tree(
    keyed: Keyed, t: int, paths: Any, leaves: Any, tour: _Tour, stops: int, points: int,
    held: _Slots, rows: int, sums: Any,
) -> None:  # fmt: skip
    """Add to `[outputs, columns, rows]` sums, which are laid out like the keys."""
    left, place = from_entry(keyed.left[t], 0), from_entry(keyed.place[t], 0)
    shares, earlier = from_entry(paths.left_share[t], 0), from_entry(paths.earlier[t], 0)
    slots, outputs = from_entry(tour.slots, 0), leaves.shape[1]
    store_lanes(held.on_path, 0, 1)
    for q in range(points):
        store_lanes(held.flows, q * LANES, 1)
    for row in range(0, rows, LANES):
        for stop in tour.stops[:stops]:
            node = max(stop, ~stop)
            child, terms = np.int64(left[node]), node * tour.pulls.shape[1]
            is_leaf = left[child] == child, left[child + 1] == child + 1
            pulls, credits = from_entry(tour.pulls, terms), from_entry(tour.credits, terms)
            split = _Split(slots[node], slots[child], is_leaf, shares[node], points, pulls, credits)
            if stop >= 0:
                column, threshold = as_comparison(keyed, t, node, 1, row, row + LANES)
                is_on = load_lanes(held.on_path, slots[earlier[node]] * LANES)
                _send_down(held, split, is_on, load_lanes(keyed.keys, column + row) >= threshold)
                continue
            for output in range(outputs):
                values = from_entry(leaves, child * outputs + output)
                added = _gather_up(held, split, output, values[0], values[outputs])
                add_pack(from_entry(sums[output], 0), place[node] + row, added)


@inner
def _copy_out(keyed: Keyed, sums: Any, total: Any) -> None:
    """From the columns of keys to `[rows, outputs, features + 1]`."""
    clear(total)
    for output in range(uint64(len(sums))):
        for feature in keyed.features:
            for reading in range(READINGS):
                place = keyed.places[feature, reading]
                own = from_entry(sums[output], place)
                for row in range(uint64(len(total) if place else 0)):
                    total[row, output, uint64(feature)] += own[row]


@inner
def explain_forest(task: int, tasks: int, heap: Any, arrays: Any) -> None:
    """With more outputs than a leaf has, the trees take turns."""
    sizes, values, forest, paths, rules, total = arrays
    trees, (_, nodes, width), outputs = sizes[0], forest.value.shape, total.shape[1]
    first, last = share(task, tasks, min(sizes[2], len(values)))
    if task == 0:
        clear(total[sizes[2] :])
    if first == last:
        return
    most = min(_MOST_ROWS, _MOST_SUMS // (outputs * values.shape[1]))
    keyed = key_forest(heap, forest, trees, values[first:last], most)
    slots, most_points, dtype = 2 * min(sizes[1], nodes) + 2, len(rules), total.dtype
    tour = _Tour(
        empty(heap, (nodes,), np.int64), empty(heap, (slots + 2,), np.int64),
        empty(heap, (nodes,), np.int64),
        empty(heap, (nodes, most_points), dtype), empty(heap, (nodes, most_points), dtype),
    )  # fmt: skip
    held = _Slots(
        empty(heap, (slots, LANES), dtype), empty(heap, (slots, LANES), dtype),
        empty(heap, (slots, most_points, LANES), dtype),
        empty(heap, (width, slots, most_points, LANES), dtype),
    )  # fmt: skip
    sums = empty(heap, (outputs, len(keyed.keys), keyed.keys.shape[1]), dtype)
    for start in range(first, last, len(keyed.gathered)):
        stop = min(last, start + len(keyed.gathered))
        key_rows(keyed, values[start:stop])
        clear(sums)
        for t in range(trees):
            points = max(1, min(most_points, (paths.features[t] + 1) // 2))
            stops = _plan(tour, keyed.left[t], paths.earlier_share[t], rules[points - 1], points)
            own = sums[t * width % outputs :]
            _explain_tree(
                keyed, t, paths, forest.value[t], tour, stops, points, held, stop - start, own
            )
        _copy_out(keyed, sums, total[start:stop])
