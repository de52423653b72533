"""A node's best split: found feature by feature, and then written out in full."""

from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from jaxobj.kernels import formulae
from jaxobj.kernels.arrays import Question
from jaxobj.kernels.cpu.loops.compiling import Buffer, inner, small
from jaxobj.kernels.cpu.loops.memory import empty
from jaxobj.kernels.cpu.loops.scan import (
    INFLUENCE,
    OUTPUT_COLUMNS,
    PARENT,
    PER_UNIT,
    Ordering,
    best_cut,
    ends,
    has_missing,
    order_categories,
    read_outputs,
    terms_of,
)
from jaxobj.kernels.cpu.loops.sorting import sorter
from jaxobj.kernels.cpu.operands import SPARE, Answer, Pool


class Desk(NamedTuple):
    """One thread's room to scan in."""

    outputs: Buffer
    limits: Buffer
    ordering: Ordering


@inner
def desk_for(heap: Any, like: Buffer, outputs: int, pool: Pool, widths: Buffer) -> Desk:
    bins, lanes = 0, pool.sums.shape[1]
    for width in widths:
        bins = max(bins, width + SPARE)
    keys, levels = empty(heap, (bins,), like.dtype), empty(heap, (bins,), like.dtype)
    ordering = Ordering(
        keys, levels, empty(heap, (lanes, bins), np.float64), sorter(heap, bins, like)
    )
    return Desk(
        empty(heap, (outputs, OUTPUT_COLUMNS), like.dtype),
        empty(heap, (2 * lanes,), np.float64),
        ordering,
    )


@small
def _ordered(
    is_categorical: bool, sums: Buffer, start: int, count: int, rules: Buffer, desk: Desk
) -> tuple[int, int, int]:
    """The start and the count of the entries to cut, and how many categories there are, or −1.

    Categories' entries are put in `desk.ordering`.
    """
    if not is_categorical:
        return start, count, -1
    entries, categories = order_categories(sums, start, count, desk.outputs, rules, desk.ordering)
    return 0, entries, categories


@inner
def _read_node(
    question: Question, pool: Pool, starts: Buffer, node: int, place: int, feature: int, desk: Desk
) -> None:
    slot = pool.slots[node]
    last = starts[feature] + pool.entries[slot, feature] - 1
    rules, by_output, bounds = question.rules, question.by_output, question.bounds
    read_outputs(pool.sums[slot], last, rules, by_output, bounds, place, desk.outputs)


@inner
def scan_features(
    question: Question | None, pool: Pool, starts: Buffer, features: Buffer, node: int, place: int,
    desk: Desk, answer: Answer,
) -> None:  # fmt: skip
    """For the `node` that has this `place` in its wave."""
    if question is None:
        return
    _read_node(question, pool, starts, node, place, features[0], desk)
    real, slot, rules = question.rules.dtype.type, pool.slots[node], question.rules
    best, is_allowed = real(-np.inf), question.is_allowed
    for feature in features:
        gain, cut, missing_left = real(-np.inf), 0, False
        if is_allowed.size == 0 or is_allowed[place, feature]:
            sums, begin, entries = pool.sums[slot], starts[feature], pool.entries[slot, feature]
            start, count, categories = _ordered(
                question.is_categorical[feature], sums, begin, entries, rules, desk
            )
            sums = sums if categories < 0 else desk.ordering.sums
            sign = real(question.monotone[feature] if len(question.monotone) else 0)
            gain, cut, missing_left = best_cut(
                sums, start, count, desk.outputs, rules, sign, best, desk.limits
            )
            if categories >= 0 and len(question.luck):
                by_luck = formulae.gain_by_luck(real(categories), question.luck[feature])
                gain = formulae.beyond_luck(gain, by_luck)
        answer.gains[place, feature], answer.cuts[place, feature] = gain, 2 * cut + missing_left
        best = max(best, gain)


@inner
def _weigh(
    sums: Buffer, start: int, count: int, cut: int, missing_left: bool, outputs: Buffer,
    weights: Buffer, covers: Buffer,
) -> Any:  # fmt: skip
    """Write the children's and the node's weights and covers. Returns the gain of rounding."""
    real, eps = covers.dtype.type, covers.dtype.type(np.finfo(covers.dtype).eps)
    covers[0] = covers[1] = covers[2] = rounding = real(0)
    for k in range(len(outputs)):
        g, h = sums[k, start:], sums[len(outputs) + k, start:]
        (base_g, top_g), (base_h, top_h) = (
            ends(g, 0, count, missing_left),
            ends(h, 0, count, missing_left),
        )
        pulls = g[cut] - base_g, top_g - g[cut], g[count - 1]
        bends = h[cut] - base_h, top_h - h[cut], h[count - 1]
        for side in range(3):
            pull, bend = real(pulls[side]), real(bends[side])
            weights[side, k] = formulae.weight(pull, bend, terms_of(outputs, k))
            covers[side] += bend * outputs[k, PER_UNIT]
        own = formulae.rounding_gain(real(bends[2]), outputs[k, PARENT], eps)
        rounding += real(outputs[k, INFLUENCE] * own)
    for side in range(3):
        covers[side] /= real(len(outputs))
    return rounding


@inner
def _send_categories(
    ordering: Ordering, codes: Buffer, cut: int, is_known: Buffer, missing_left: bool,
    covers: Buffer, goes_left: Buffer,
) -> None:  # fmt: skip
    left, right = covers[0], covers[1]
    for code in range(len(goes_left)):
        is_seen = code < len(is_known) and is_known[uint64(code)]
        goes_left[code] = formulae.absent_goes_left(is_seen, missing_left, left, right)
    for at in range(1, len(codes)):
        if ordering.keys[at] == ordering.keys[at]:
            goes_left[codes[at]] = cut > 0 and ordering.keys[at] <= ordering.levels[cut]


@inner
def choose(
    question: Question | None, pool: Pool, starts: Buffer, widths: Buffer, features: Buffer,
    node: int, place: int, desk: Desk, answer: Answer,
) -> None:  # fmt: skip
    """Once all the `features` have been scanned. Ties go to the lowest."""
    if question is None:
        return
    feature, gains, choice, slot = features[0], answer.gains[place], answer.choice, pool.slots[node]
    for other in features:
        is_tied = gains[other] == gains[feature] and other < feature
        feature = other if is_tied or gains[other] > gains[feature] else feature
    _read_node(question, pool, starts, node, place, feature, desk)
    codes = pool.codes[slot, starts[feature] :][: pool.entries[slot, feature]]
    sums, rules = pool.sums[slot], question.rules
    start, count, categories = _ordered(
        question.is_categorical[feature], sums, starts[feature], len(codes), rules, desk
    )
    sums = sums if categories < 0 else desk.ordering.sums
    cut, gains_more = answer.cuts[place, feature] >> 1, answer.cuts[place, feature] & 1 == 1
    weights, covers, goes_left = choice.weight[place], choice.cover[place], answer.goes_left[place]
    rounding = _weigh(sums, start, count, cut, gains_more, desk.outputs, weights, covers)
    missing_left = formulae.missing_goes_left(
        has_missing(sums, start), gains_more, covers[0], covers[1]
    )
    gain, threshold = gains[feature], np.nan
    if categories < 0:
        threshold, last = question.thresholds[feature, codes[cut]], codes[cut]
        for code in range(len(goes_left)):
            goes_left[code] = code <= last
    else:
        is_known = pool.is_known[starts[feature] :][: widths[feature]]
        _send_categories(desk.ordering, codes, cut, is_known, missing_left, covers, goes_left)
        if len(question.luck):
            gain += formulae.gain_by_luck(gains.dtype.type(categories), question.luck[feature])
    goes_left[0] = choice.missing_left[place] = missing_left
    choice.gain[place] = formulae.without_rounding(gain, rounding)
    choice.feature[place], choice.threshold[place] = feature, threshold
