"""Rows that shape no tree, for a loss in which an output or a parameter sets a scale.

A scale that is learnt from the residuals of an overfitted mean is too small. That gives those rows
more weight, which overfits them further, and the loss has no floor to end it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import GOLDEN, mixed
from jaxobj.data.binning import BinnedData
from jaxobj.data.rows import Rows
from jaxobj.kernels.sharding import with_rows_on
from jaxobj.splits.newton import Sums, leaf_weight
from jaxobj.steps.curvature import Shape
from jaxobj.steps.leaves import Leaves, Position
from jaxobj.steps.look import diagonal

_SHARE = 0.2
_BUCKETS = 4096
_COMMON = 0.005  # of the rows: with labels that common, holding some back would bias the rest
EVIDENCE = 4  # typical rows' changes that a gain must exceed, so that a few rows cannot mislead


def _mark(values: Array) -> Array:
    return mixed(values.astype(jnp.float32).view(jnp.uint32))


def _marks(columns: Array) -> Array:
    """A hash of each row, whatever the order of its columns."""
    return mixed(_mark(columns.reshape(len(columns), -1)).sum(1, jnp.uint32))


def _copies(marks: Array, counts: Array) -> Array:
    """About how many rows have a typical row's mark, from how unevenly the marks fill buckets."""
    filled = jnp.zeros(_BUCKETS, jnp.int32).at[marks // (2**32 // _BUCKETS)].add(counts)
    return filled.var() / filled.mean()


def _counts(rows: Rows) -> Array:
    return (rows.weighted(jnp.ones(len(rows))) > 0).astype(jnp.int32)


def _share_of(marks: Array) -> Array:
    return marks < np.uint32(_SHARE * 2**32)


def _by_place(counts: Array) -> Array:
    return jnp.cumsum(counts).astype(jnp.uint32) * GOLDEN


def folds_by_place(rows: Rows, folds: int) -> Array:
    return (_by_place(_counts(rows)) // np.uint32(2**32 // folds + 1)).astype(jnp.int32)


def _by_label(rows: Rows) -> Array:
    return mixed(functools.reduce(jnp.add, map(_marks, jax.tree.leaves(rows.y))))


def held_back_blindly(rows: Rows) -> Array:
    """Which rows, with no sight of their features. Copies stay together if labels tell them."""
    counts, labels = _counts(rows), _by_label(rows)
    are_distinct = _copies(labels, counts) < _COMMON * counts.sum()
    return _share_of(jnp.where(are_distinct, labels, _by_place(counts)))


def held_back(rows: Rows, data: BinnedData) -> Array:
    """Which rows. They are chosen by their features, so that copies of a row stay together.

    But where the same features recur with other labels, that would hide whole cells of the table.
    Then they are chosen by their place.
    """
    counts, features = _counts(rows), mixed(data.row_sums(_mark))
    labels = _by_label(rows)
    alike, same, by_label = (_copies(x, counts) for x in (features, features + labels, labels))
    by_chance = alike * by_label / counts.sum()
    are_copies = same - by_chance > (alike - by_chance) / 2
    marks = jnp.where(are_copies, features, _by_place(counts))
    return with_rows_on(rows.shards, _share_of(marks))


def confirmed(
    leaves: Leaves, weight: Array, shape: Shape, is_held: Array
) -> tuple[Array, Position]:
    """What the held-back rows make of the leaves' weights, one output at a time.

    They set the level that all leaves share. The tree's departures from it are taken only if they
    lower those rows' loss.
    """
    held, rules = Rows(None, is_held.astype(weight.dtype)), leaves.rules
    g, h = (leaves.rows.total(held.weighted(x)).ravel() for x in (shape.g, diagonal(shape.h)))
    level = jnp.broadcast_to(leaf_weight(Sums(g, h), rules), weight.shape)
    mass = leaves.sums(leaves.rows.only(leaves.drawn).weighted(jnp.ones_like(leaves.start.losses)))
    departure = weight - ((mass * weight).sum(0) / jnp.where(mass.any(0), mass.sum(0), 1))[None]
    moves, outputs = jnp.stack([level, departure]), weight.shape[1]
    frozen, held, fixed = lax.stop_gradient((leaves, held, moves))

    count = frozen.rows.total(
        held.weighted(frozen.rows.weighted(jnp.ones_like(g, shape=len(is_held))) > 0)
    )

    def consider(move: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        taken, before = state
        trial = taken.at[move // outputs, 0, move % outputs].set(True)
        after = frozen.after(frozen.rules.limit((trial * fixed).sum(0))).losses
        change = held.weighted(after - before)
        size = frozen.rows.total(abs(change)) / count
        is_better = frozen.rows.total(change) < -EVIDENCE * size
        return jnp.where(is_better, trial, taken), jnp.where(is_better, after, before)

    start = jnp.zeros((2, 1, outputs), bool), frozen.start.losses
    taken, _ = lax.fori_loop(0, 2 * outputs, consider, start)
    weight = rules.limit((taken * moves).sum(0))
    return weight, leaves.after(weight)
