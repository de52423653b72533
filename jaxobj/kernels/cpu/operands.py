"""The arrays that the loops and their launcher agree on. Importing this does not import Numba."""

from typing import Any, NamedTuple

from jaxobj.kernels.base import Bundles, Choice

ENTRY = "jaxobj_entry"  # a compiled loop's: a C function from one word to another
WIDTH = 8  # candidates that a scan takes at a time
SPARE = WIDTH  # entries that it may read past a feature's last
LANES = 32  # rows that meet a node together: several registers, to spread the cost of reading it
PLUG_LANES = 16  # rows that a plugged function takes at a time
CACHED_BYTES = 2**18  # of histogram in one tile
PART_ROWS = 2**14  # with fewer, a join would cost a few percent of what the rows do
PARTS = 8  # for each thread, so that the last to finish is not far behind

# A call's first argument controls it.
CONTROL_KEY, CONTROL_TASKS, CONTROL_INPUTS, CONTROL_HUGE_BYTES = range(4)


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


def staggered(start: int) -> int:
    """At an even stride, the busy bins of skewed columns would all compete for one cache set."""
    return start + start // 64
