"""Choosing rows as if at random, by hashes. Copies of a row stay together, as a weight does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.hashing import GOLDEN, mixed
from jaxobj.data.binned import BinnedData
from jaxobj.data.rows import Rows
from jaxobj.kernels.sharding import with_rows_on
from jaxobj.trees.sums import leaf_sums

_FEW_COPIES = 10  # that are never common, however small the table
_FIFTH = np.uint32(2**32 // 5)  # of all marks
BUCKETS = 4096
_HEAVY = 0.02  # of the weight
_COMMON = 0.005  # of the rows: with values that common, holding some back would bias the rest


def bucket_of(marks: Array) -> Array:
    return (marks // (2**32 // BUCKETS)).astype(jnp.int32)


def heavy_buckets(marks: Array, rows: Rows) -> Array:
    """For each bucket, whether it holds much of the rows' weight."""
    weight = jax.lax.stop_gradient(rows.weighted(jnp.ones(len(rows))))
    filled = leaf_sums(weight, bucket_of(marks), BUCKETS, rows.shards)[:, 0]
    return filled > _HEAVY * filled.sum()


def _mark(values: Array) -> Array:
    return mixed(values.astype(jnp.float32).view(jnp.uint32))


def _marks(columns: Array) -> Array:
    """A hash of each row, whatever the order of its columns."""
    return mixed(_mark(columns.reshape(len(columns), -1)).sum(1, jnp.uint32))


def _copies(marks: Array, counts: Array) -> Array:
    """About how many rows have a typical row's mark, from how unevenly the marks fill buckets."""
    filled = jnp.zeros(BUCKETS, jnp.int32).at[bucket_of(marks)].add(counts)
    return filled.var() / filled.mean()


def _by_place(rows: Rows) -> Array:
    return rows.places().astype(jnp.uint32) * GOLDEN


def folds_by_place(rows: Rows, folds: int) -> Array:
    return (_by_place(rows) // np.uint32(2**32 // folds + 1)).astype(jnp.int32)


def _by_label(rows: Rows) -> Array:
    return mixed(functools.reduce(jnp.add, map(_marks, jax.tree.leaves(rows.y))))


def held_back_blindly(rows: Rows) -> Array:
    """Which rows, with no sight of their features. Copies stay together if labels tell them."""
    counts, labels = rows.counts(), _by_label(rows)
    are_distinct = _copies(labels, counts) < _COMMON * counts.sum()
    return jnp.where(are_distinct, labels, _by_place(rows)) < _FIFTH


def by_features(data: BinnedData) -> Array:
    """A hash of each row's bins, to which constant columns at the end add nothing."""
    lowest = _mark(jnp.ones((), jnp.uint32))
    salts = mixed(jnp.arange(1, data.shape[1] + 1, dtype=jnp.uint32)) | 1
    marks = mixed(data.row_sums(lambda codes: _mark(codes) - lowest, salts))
    return with_rows_on(data.shards, marks)


def fifths(rows: Rows, features: Array) -> Array:
    """Each row's, by its `features`' hash, unless that is common or recurs with other labels.

    That would hide whole cells of the table, so then it is by the rows' places.
    """
    counts, labels = rows.counts(), _by_label(rows)
    alike, same, by_label = (_copies(x, counts) for x in (features, features + labels, labels))
    by_chance = alike * by_label / counts.sum()
    are_copies = same - by_chance > (alike - by_chance) / 2
    are_copies &= alike < jnp.maximum(_COMMON * counts.sum(), _FEW_COPIES)
    return with_rows_on(rows.shards, jnp.where(are_copies, features, _by_place(rows)) // _FIFTH)
