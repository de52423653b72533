"""The best cut of one feature's entries, by `formulae`."""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from jaxobj.kernels import formulae
from jaxobj.kernels.arrays import ALPHA, GAMMA, MAX_DELTA_STEP, MIN_CHILD_ROWS, MIN_CHILD_WEIGHT
from jaxobj.kernels.cpu.loops.compiling import Buffer, inner, small
from jaxobj.kernels.cpu.loops.packs import any_of, counting, item, load, pack_like
from jaxobj.kernels.cpu.loops.pool import are_equal
from jaxobj.kernels.cpu.loops.sorting import Sorter, in_order
from jaxobj.kernels.cpu.operands import WIDTH
from jaxobj.kernels.formulae import Terms

# The columns of a node's `outputs`, after those of `Terms`.
PARENT, INFLUENCE, PER_UNIT = range(4, 7)
OUTPUT_COLUMNS = 7


class Ordering(NamedTuple):
    """Room to put a feature's categories in order."""

    keys: Buffer  # for each entry; NaN if it has no rows
    levels: Buffer  # the distinct keys, lowest first, from index 1
    sums: Buffer  # like a pool's, with an entry for each of those
    sorter: Sorter


@small
def terms_of(outputs: Buffer, k: int) -> Terms:
    return Terms(outputs[k, 0], outputs[k, 1], outputs[k, 2], outputs[k, 3])


@inner
def read_outputs(
    sums: Buffer, last: int, rules: Buffer, by_output: Buffer, bounds: Buffer, node: int,
    outputs: Buffer,
) -> None:  # fmt: skip
    """What is the same for all of a node's candidates. Its totals are entry `last`."""
    real = outputs.dtype.type
    for k in range(len(outputs)):
        lower, upper = real(-np.inf), real(np.inf)
        if len(bounds):
            lower, upper = bounds[node, 0, k], bounds[node, 1, k]
        lower, upper = formulae.interval(rules[MAX_DELTA_STEP], lower, upper)
        outputs[k, 0], outputs[k, 1] = by_output[0, k], rules[ALPHA]
        outputs[k, 2], outputs[k, 3] = lower, upper
        g, h = real(sums[k, last]), real(sums[len(outputs) + k, last])
        outputs[k, PARENT] = formulae.weight(g, h, terms_of(outputs, k))
        outputs[k, INFLUENCE], outputs[k, PER_UNIT] = by_output[1, k], by_output[2, k]


@small
def ends(running: Buffer, start: int, count: int, missing_left: bool) -> tuple[float, float]:
    """Less the first, an entry is the left side's sum; taken from the second, the right's."""
    base = 0.0 if missing_left else running[uint64(start)]
    return base, running[uint64(start + count - 1)] + base


@small
def _sides(sums: Buffer, lane: int, place: int, limits: Buffer, like: Any) -> tuple[Any, Any]:
    """They are subtracted in float64 and only then rounded, so a small side stays accurate."""
    own, at = load(sums, lane * sums.shape[1] + place), uint64(2 * lane)
    return pack_like(own - limits[at], like), pack_like(limits[at + uint64(1)] - own, like)


@small
def gains_at(
    sums: Buffer, at: int, limits: Buffer, outputs: Buffer, rules: Buffer, sign: Any, alpha: Any,
    is_ordered: Any,
) -> Any:  # fmt: skip
    """Of a pack of candidates. Without `has_limits` or a `sign`, `alpha` may be None."""
    gain = left_cover = right_cover = pack_like(0, sign)
    for k in range(len(outputs)):
        terms = Terms(outputs[k, 0], alpha, outputs[k, 2], outputs[k, 3])
        parent, per_unit = outputs[k, PARENT], outputs[k, PER_UNIT]
        left_g, right_g = _sides(sums, k, at, limits, sign)
        left_h, right_h = _sides(sums, len(outputs) + k, at, limits, sign)
        left = formulae.weight(left_g, left_h, terms)
        right = formulae.weight(right_g, right_h, terms)
        won_left = formulae.improvement(left_g, left_h, parent, left, terms)
        won_right = formulae.improvement(right_g, right_h, parent, right, terms)
        gain = gain + outputs[k, INFLUENCE] * formulae.gain(won_left, won_right, parent, terms)
        left_cover = left_cover + left_h * per_unit
        right_cover = right_cover + right_h * per_unit
        if alpha is not None:
            is_reversed = formulae.is_reversed(sign, left, right) & is_ordered
            left_cover = formulae.where(is_reversed, -np.inf, left_cover)
    least = rules[MIN_CHILD_WEIGHT] * rules.dtype.type(len(outputs))
    return formulae.if_allowed(
        gain - rules[GAMMA], formulae.both_reach(left_cover, right_cover, least)
    )


@small
def has_limits(outputs: Buffer, rules: Buffer) -> bool:
    """On the weights. Without any, which is usual, a scan takes half the time."""
    found = rules[ALPHA] != 0
    for k in range(len(outputs)):
        found |= outputs[k, 2] != -np.inf or outputs[k, 3] != np.inf
    return found


@small
def _sweep(
    sums: Buffer, start: int, first: int, last: int, limits: Buffer, outputs: Buffer,
    rules: Buffer, sign: Any, alpha: Any,
) -> tuple[Any, Any]:  # fmt: skip
    """A pack of the highest gains, and one of their entries."""
    zero = pack_like(0, sign)
    highest, places, own = zero - np.inf, zero, counting(sign) + first
    for at in range(first, last, WIDTH):
        # Missing values have no order, so may be parted off either way.
        gain = gains_at(sums, start + at, limits, outputs, rules, sign, alpha, own > 0)
        is_higher = (gain > highest) & (own < last)
        places = formulae.where(is_higher, own, places)
        highest, own = formulae.where(is_higher, gain, highest), own + WIDTH
    return highest, places


@inner
def _with_rows(
    sums: Buffer, start: int, count: int, missing_left: bool, outputs: int, least: float
) -> tuple[int, int]:
    """The candidates that leave rows on both sides: `least` of them, if a lane counts rows."""
    first, last = 0, count - 1
    while first < last and not missing_left and are_equal(sums, start + first, start):
        first += 1
    while first < last and are_equal(sums, start + last - 1, start + count - 1):
        last -= 1
    if len(sums) > 2 * outputs:
        rows = sums[2 * outputs, start:]
        base, top = ends(rows, 0, count, missing_left)
        while first < last and not formulae.both_reach(
            rows[first] - base, top - rows[first], least
        ):
            first += 1
        while first < last and not formulae.both_reach(
            rows[last - 1] - base, top - rows[last - 1], least
        ):
            last -= 1
    return first, last


@inner
def has_missing(sums: Buffer, start: int) -> bool:
    found = False
    for lane in range(len(sums)):
        found |= sums[lane, uint64(start)] != 0
    return found


@inner
def best_cut(
    sums: Buffer,
    start: int,
    count: int,
    outputs: Buffer,
    rules: Buffer,
    sign: Any,
    to_beat: Any,
    limits: Buffer,
) -> tuple[Any, int, bool]:
    """The highest gain that reaches `to_beat`, the last entry on its left, and `missing_left`.

    Ties go to the first entry, and then to the right.
    """
    best, cut, gains_more = rules.dtype.type(-np.inf), 0, False
    is_plain = sign == 0 and not has_limits(outputs, rules)
    for direction in range(1 + has_missing(sums, start)):
        missing_left, least = direction == 1, rules[MIN_CHILD_ROWS]
        first, last = _with_rows(sums, start, count, missing_left, len(outputs), least)
        for lane in range(2 * len(outputs)):
            limits[2 * lane], limits[2 * lane + 1] = ends(sums[lane], start, count, missing_left)
        if is_plain:
            highest, places = _sweep(sums, start, first, last, limits, outputs, rules, sign, None)
        else:
            alpha = rules[ALPHA]
            highest, places = _sweep(sums, start, first, last, limits, outputs, rules, sign, alpha)
        for index in range(WIDTH if any_of(highest >= to_beat) else 0):
            gain, place = item(highest, index), int(item(places, index))
            if gain > best or (gain == best and place < cut):
                best, cut, gains_more = gain, place, missing_left
    return best, cut, gains_more


@small
def _category_weight(
    sums: Buffer, at: int, k: int, outputs: Buffer, terms: Terms
) -> tuple[Any, Any]:
    real, own, before = outputs.dtype.type, uint64(at), uint64(at - 1)
    g = real(sums[k, own] - sums[k, before])
    return g, formulae.weight(
        g, real(sums[len(outputs) + k, own] - sums[len(outputs) + k, before]), terms
    )


@inner
def _unbounded(outputs: Buffer, k: int, rules: Buffer) -> Terms:
    most = rules.dtype.type(np.inf)
    lower, upper = formulae.interval(rules[MAX_DELTA_STEP], -most, most)
    return Terms(outputs[k, 0], outputs[k, 1], lower, upper)


@inner
def _most_varied(sums: Buffer, start: int, count: int, outputs: Buffer, rules: Buffer) -> int:
    real, chosen, most = rules.dtype.type, 0, -np.inf
    for k in range(len(outputs)):
        terms, g, h = _unbounded(outputs, k, rules), sums[k, start:], sums[len(outputs) + k, start:]
        pooled = formulae.weight(real(g[count - 1]), real(h[count - 1]), terms)
        missing = formulae.weight(real(g[0]), real(h[0]), terms)
        total = 0.0 + formulae.spread(real(g[0]), missing, pooled)
        for at in range(start + 1, start + count):
            pull, own = _category_weight(sums, at, k, outputs, terms)
            total += formulae.spread(pull, own, pooled)
        if total > most:
            chosen, most = k, total
    return chosen


@inner
def order_categories(
    sums: Buffer, start: int, count: int, outputs: Buffer, rules: Buffer, room: Ordering
) -> tuple[int, int]:
    """By leaf weight, in the output that varies most. Returns the entries, and the categories."""
    k = _most_varied(sums, start, count, outputs, rules) if len(outputs) > 1 else 0
    terms, keys = _unbounded(outputs, k, rules), room.keys[:count]
    keys[0] = np.nan
    for at in range(1, count):
        keys[uint64(at)] = _category_weight(sums, start + at, k, outputs, terms)[1]
    for at in range(1, count):
        if keys[uint64(at)] == 0 and are_equal(sums, start + at, start + at - 1):
            keys[uint64(at)] = np.nan
    listed, entry = room.sorter.places[0, : in_order(keys, room.sorter)], uint64(0)
    for lane in range(0, len(sums), 2):
        g, h = sums[lane, start:], sums[lane + 1, start:]
        new_g, new_h = room.sums[lane], room.sums[lane + 1]
        a, b, level, entry = g[0], h[0], keys[0], uint64(0)
        new_g[0], new_h[0] = a, b
        for place in listed:
            before = place - uint64(1)
            a, b = a + (g[place] - g[before]), b + (h[place] - h[before])
            entry, level = entry + uint64(keys[place] != level), keys[place]
            new_g[entry], new_h[entry], room.levels[entry] = a, b, level
    return np.int64(entry) + 1, len(listed)  # type: ignore[return-value]
