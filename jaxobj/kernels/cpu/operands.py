"""The arrays that the loops and their launcher agree on. Importing this does not import Numba."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxobj.kernels.arrays import Bundles, Choice, Question

ENTRY = "jaxobj_entry"  # a compiled loop's: a C function from one word to another
WIDTH = 8  # candidates that a scan takes at a time
SPARE = WIDTH  # entries that it may read past a feature's last
LANES = 32  # rows that meet a node together: several registers, to spread the cost of reading it
PLUG_LANES = 16  # rows that a plugged function takes at a time
CACHED_BYTES = 2**18  # of histogram in one tile
PART_ROWS = 2**14  # with fewer, a join would cost a few percent of what the rows do
PARTS = 8  # for each thread, so that the last to finish is not far behind

# A call's first argument controls it. For a batch, it ends with each operand's bytes for one
# member, or −1 if they share it.
CONTROL_KEY, CONTROL_TASKS, CONTROL_THREADS, CONTROL_MEMBERS = range(4)
CONTROL_INPUTS, CONTROL_HUGE_BYTES, CONTROL_STRIDES = range(4, 7)


class Values(NamedTuple):
    """Each row's. One output's stay apart; with four lanes, the third counts the rows."""

    g: Any
    h: Any
    joined: Any  # `[rows, lanes]` for more outputs. Either this is empty, or the others are
    # The outputs, and the *witness*: a lane that nearly always rises with each row.
    numbers: Any


class Table(NamedTuple):
    """What is summed."""

    codes: Any  # [rows, features]
    values: Values
    starts: Any  # [features]: where each one's bins are among all
    bundles: Bundles  # without codes if every feature is alone
    is_usable: Any  # [features], or empty for all


class Lists(NamedTuple):
    order: Any  # [shards, rows in a shard]
    # [2, nodes, shards, 2]: the start and stop of a node's part of `order`. First come the rows
    # that are summed, and then those that are only routed.
    spans: Any
    parents: Any  # [nodes], for left children


class Pool(NamedTuple):
    """A feature's entries lie from its start on. The first is for its missing values."""

    sums: Any  # [slots, channels made even, bins + SPARE], running along a feature's entries
    codes: Any  # [slots, bins]: each entry's bin
    entries: Any  # [slots, features]: how many
    slots: Any  # [nodes]
    is_known: Any  # [bins]: whether the root has rows there; all true with several roots


class Answer(NamedTuple):
    """For each node of a wave."""

    choice: Choice
    goes_left: Any  # [nodes, bins]
    gains: Any  # [nodes, features]; −inf where another feature was known to be better
    cuts: Any  # the same: twice the last entry on the left, plus 1 if missing values are too


class Ledger(NamedTuple):
    """Where sparse rows are. Each leaf has a *slot*."""

    labels: Any  # [rows]: each one's slot
    slots: Any  # [nodes]
    owners: Any  # [slots]: each one's node
    counts: Any  # [slots]: of rows
    parents: Any  # [slots]: the one that it was taken from
    listed: Any  # [rows]: those of the newest slots, in turn
    ends: Any  # [slots]: of its part of that list


class SparsePool(NamedTuple):
    """For each band and slot, a list of ids with their running sums."""

    regions: Any  # [bands, slots, 3]: its start, its length and its room
    totals: Any  # [bands, slots, channels, 1]
    ids: Any
    sums: Any  # [channels, ids + SPARE]
    is_known: Any  # as in a `Pool`, or empty without categories


def room_for_bins(entries: int) -> int:
    """In a `SparsePool`. No two parts of the entries get more than their whole."""
    return entries + entries // 8


def room_for_answer(question: Question, nodes: int, bins: int, features: int) -> Answer:
    dtype, outputs, room = question.rules.dtype, question.by_output.shape[1], jax.ShapeDtypeStruct
    number, each = room((nodes,), dtype), (nodes, features)
    choice = Choice(
        number, room((nodes,), np.int32), number, room((nodes,), bool),
        room((nodes, 3, outputs), dtype), room((nodes, 3), dtype),
    )  # fmt: skip
    return Answer(choice, room((nodes, bins), bool), room(each, dtype), room(each, np.int32))


def staggered(start: int) -> int:
    """At an even stride, the busy bins of skewed columns would all compete for one cache set."""
    return start + start // 64
