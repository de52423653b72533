"""An order for a column's categories that a row's own label plays no part in.

Ordering categories by their own rows' gradients memorises the labels if each has few rows. So they
are also ranked, once, by their shrunken mean gradient, and a row is trained at the rank that the
other folds give its category.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.pytree import is_traced
from jaxobj._core.types import EitherArray
from jaxobj.data.binned import BinnedData
from jaxobj.data.rows import Rows
from jaxobj.steps.marks import folds_by_place
from jaxobj.trees.ranked import RANK_BINS, Ranked
from jaxobj.trees.sums import leaf_sums

_FEW_CATEGORIES = 16  # cannot memorise much, however few rows they have
_AMPLE_ROWS = 100  # in a typical category: its own mean is then wrong by 1% of the variance
_AMPLE_IF_SMOOTH = 1000  # deeper trees and more rounds find smaller errors
_FOLDS = 5
_MOST_RANKS = 4  # of one column, for a margin with more outputs than that
_SIGNIFICANT = 5  # standard errors; a weaker rank is mostly noise, and partitions do better


class _Column(NamedTuple):
    """A column's ranks, as bins: one for each direction of the gradient."""

    of_rows: Array  # [directions, rows], out of fold
    of_codes: Array  # [directions, codes]
    is_telling: Array  # [directions]: whether the rank predicts rows that it has not seen
    is_present: Array  # [codes]
    is_thin: Array  # whether there are many categories, with few rows each


def _is_thin(categories: EitherArray, rows: Array | int, is_smooth: bool) -> EitherArray:
    ample = _AMPLE_IF_SMOOTH if is_smooth else _AMPLE_ROWS
    return (categories > _FEW_CATEGORIES) & (categories * ample > rows)


def columns_to_rank(data: BinnedData, rows: Rows, is_smooth: bool) -> tuple[int, ...]:
    """Those that may prove thin, so far as that can be known before compiling."""
    if data.is_sparse:
        return ()
    most = data.layout.spans()[1] * data.is_categorical
    if data.categories is None or is_traced(data.categories):
        return tuple(np.flatnonzero(_is_thin(most, 0, is_smooth)).tolist())
    most = jax.device_get(data.categories) + 1  # the missing values are one more
    weight = jax.device_get(rows.weight) if not is_traced(rows.weight) else np.zeros(0)
    counted = len(rows) if weight is None else int(np.count_nonzero(weight))
    return tuple(np.flatnonzero(_is_thin(most, counted, is_smooth)).tolist())


def _main_directions(rows: Rows, codes: Array, width: int, g: Array) -> Array:
    """The gradient along the mixtures of outputs that differ most between categories."""
    if g.shape[1] <= _MOST_RANKS:
        return g
    size = leaf_sums(rows.weighted(jnp.ones_like(g[:, 0])), codes, width, rows.shards)
    sums = leaf_sums(g, codes, width, rows.shards)
    means = sums / jnp.where(size > 0, size, 1)

    def improve(_: Array, axes: Array) -> Array:
        return jnp.linalg.qr(sums.T @ (means @ axes))[0]

    any_axes = np.random.default_rng(0).normal(size=(g.shape[1], _MOST_RANKS))
    return g @ lax.fori_loop(0, 4, improve, jnp.asarray(any_axes, g.dtype))


def _prior(weight: Array, weight_squares: Array, total: Array, squares: Array) -> Array:
    """The weight of rows at 0 that shrinks each category's mean best, from sums by category.

    Two rows of a category covary by as much as the categories' true means vary.
    """
    share = 1 / jnp.where(weight > 0, weight, jnp.inf)
    between = (share * (total**2 - squares)).sum() / (share * (weight**2 - weight_squares)).sum()
    variance = squares.sum() / weight_squares.sum()
    noise_to_signal = jnp.where(between > 1e-6 * variance, variance / between - 1, 1e6)
    return jnp.maximum(noise_to_signal, 1e-2) * weight_squares.sum() / weight.sum()


def _rank(weight: Array, weight_squares: Array, total: Array, squares: Array) -> tuple[Array, ...]:
    """From `[folds, codes]` sums: the bins without each fold, with all, and `is_telling`."""
    whole = [x.sum(0) for x in (weight, weight_squares, total, squares)]
    prior, is_present = _prior(*whole), whole[0] > 0
    # New categories share the missing values' rank, so a few blanks must not move it far.
    prior += _AMPLE_ROWS * whole[1].sum() / whole[0].sum() * (jnp.arange(len(is_present)) == 0)
    means = whole[2] / (whole[0] + prior)
    others = (whole[2][None] - total) / (whole[0][None] - weight + prior[None])
    # A pair of rows counts twice in this covariance, which doubles its variance.
    is_telling = (total * others).sum() > _SIGNIFICANT * jnp.sqrt(2 * (squares * others**2).sum())

    ordered = jnp.sort(jnp.where(is_present, means, jnp.inf))
    places = jnp.arange(1, RANK_BINS - 1) * is_present.sum() // (RANK_BINS - 1)
    above = jnp.searchsorted(ordered, ordered[places])  # no edge may fall between equal means
    edges = jnp.where(above > 0, (ordered[above - 1] + ordered[above]) / 2, -jnp.inf)
    means = jnp.where(is_present, means, means[0])  # an unseen category is a missing value
    bins = 1 + jnp.searchsorted(edges, jnp.concatenate([others, means[None]]), side="right")
    return bins[:-1].astype(np.uint8), bins[-1].astype(np.uint8), is_telling


def _column(
    rows: Rows, g: Array, fold: Array, width: int, is_smooth: bool, codes: Array
) -> _Column:
    codes = codes.astype(jnp.int32)
    g, cell = _main_directions(rows, codes, width, g), fold * width + codes

    def sums(values: Array) -> Array:
        return leaf_sums(values, cell, _FOLDS * width, rows.shards).T.reshape(-1, _FOLDS, width)

    weight = rows.weighted(jnp.ones_like(g[:, :1]))
    found = sums(jnp.concatenate([weight, weight**2, g, g**2], axis=1))
    rank = jax.vmap(functools.partial(_rank, found[0], found[1]))
    of_cells, of_codes, is_telling = rank(*jnp.split(found[2:], 2))
    is_present = found[0].sum(0) > 0
    is_thin = jnp.asarray(_is_thin(is_present.sum(), (weight > 0).sum(), is_smooth))
    of_rows = of_cells.reshape(len(of_cells), -1)[:, cell]
    return _Column(of_rows, of_codes, is_telling & is_thin, is_present, is_thin)


def with_ranks(
    data: BinnedData, columns: tuple[int, ...], rows: Rows, g: Array, is_smooth: bool
) -> Ranked:
    """Given the rows' weighted gradient at the intercept. Rows of weight 0 play no part."""
    rows, g = lax.stop_gradient((rows, g.reshape(len(g), -1)))
    if rows.weight is not None:  # so that no square overflows
        rows = Rows(rows.y, rows.weight / rows.weight.max(), shards=rows.shards)
    g = g / jnp.where(g.any(0), abs(g).max(0), 1)[None]
    g -= rows.weighted(jnp.broadcast_to(rows.total(g) / rows.total_weight(), g.shape))
    column = functools.partial(_column, rows, g, folds_by_place(rows, _FOLDS), data.bins, is_smooth)
    return Ranked.of(data, columns, *lax.map(column, data.dense.by_feature[np.array(columns)]))
