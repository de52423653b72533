"""`grow_tree`: one tree from gradients and Hessians."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxobj._core.arrays import require_rows
from jaxobj._core.control import with_tangent_of
from jaxobj._core.hashing import mixed
from jaxobj._core.programs import program
from jaxobj._core.status import Fault, first_fault, flag, raise_if_known
from jaxobj._core.types import Columns, Numbers
from jaxobj.data.binned import BinnedData
from jaxobj.data.binning import as_binned
from jaxobj.kernels.arrays import Stats
from jaxobj.kernels.sharding import RowShards, any_mesh, with_rows_on
from jaxobj.splits.binned import footprint
from jaxobj.splits.newton import Regularizers
from jaxobj.splits.scan import Search
from jaxobj.splits.score import Score, ScoreFunction, leading, on_kernel_for, read_score
from jaxobj.splits.stats import Channels, as_columns, stats_status
from jaxobj.trees.growth import grow
from jaxobj.trees.limits import Limits, read_key, read_limits
from jaxobj.trees.monotone import constrain
from jaxobj.trees.options import GrowthKeywords, read_growth, with_growth_keywords
from jaxobj.trees.sums import node_weights
from jaxobj.trees.tree import Tree

type Grow = Callable[[Array, Array, Regularizers, Limits, Array | None], tuple[Tree, Array]]


def _newton_weights(
    shards: RowShards | None, tree: Tree, leaf: Array, stats: Stats, search: Search
) -> Array:
    """What growth computes for a fixed structure, in a form that can be differentiated."""
    weight, _ = node_weights(tree, leaf, jnp.hstack(stats), search.channels, search.rules, shards)
    return weight if search.monotone is None else constrain(tree, weight, search.monotone)


def grow_on(
    data: BinnedData, g: Array, h: Array, rules: Regularizers, limits: Limits,
    counts: Array | None = None, score: Score | None = None,
) -> tuple[Tree, Array]:  # fmt: skip
    """A tree with `[nodes, outputs]` Newton weights, and each row's leaf. Nothing is checked."""
    counts_rows = limits.min_rows is not None or score is not None
    channels = Channels.of(g, h)._replace(counts_rows=counts_rows)
    stats = as_columns(g, h)
    if channels.counts_rows:
        ones = jnp.ones(len(g), g.dtype) if counts is None else counts.astype(g.dtype)
        stats = *stats, ones[:, None]
    signs = None if limits.monotone is None else limits.monotone[limits.sources(data.shape[1])]
    search = Search(
        rules, channels, data.has_missing, min_rows=limits.min_rows, monotone=signs,
        is_usable=limits.is_usable, luck=limits.luck, score=score.traced(g, h) if score else None,
    )  # fmt: skip
    sums = limits.sizes.kept * data.layout.size + len(data)
    is_shown = channels.shows_sums(score is not None)
    tree, leaf = on_kernel_for(score)(
        grow, *lax.stop_gradient((data, stats, counts, search, limits)),
        shards=data.shards, in_rows=(data.row_axes(), 0, 0, None, None), out_rows=(None, 0),
        footprint=footprint(data, limits.sizes.width, channels),
        growth=None if is_shown or data.is_sparse else 8 * channels.size * sums,
    )  # fmt: skip
    weights = functools.partial(_newton_weights, data.shards)
    value = with_tangent_of(weights, tree.value, tree, leaf, stats, search)
    return dataclasses.replace(tree, value=value), leaf


def grow_for_each(
    grow: Grow, g: Array, h: Array, rules: Regularizers, limits: Limits, counts: Array | None
) -> tuple[Tree, Array]:
    """A tree for each output, from its column of `g` and `h`, and `[outputs, rows]` leaves."""

    def one(g: Array, h: Array, unit: Array | None, seed: Array | None) -> tuple[Tree, Array]:
        own = dataclasses.replace(rules, unit=unit, influence=None)
        tree, leaf = grow(g, h, own, dataclasses.replace(limits, seed=seed), counts)
        return dataclasses.replace(tree, value=tree.value[:, 0]), leaf

    units = None if rules.unit is None else jnp.broadcast_to(rules.unit, g.shape[1:])[:, None]
    outputs = jnp.arange(g.shape[1], dtype=jnp.uint32)
    seeds = None if limits.seed is None else mixed(limits.seed + outputs)
    trees, leaves = jax.vmap(one)(g.T, h.T, units, seeds)
    return dataclasses.replace(trees, by_output=True), leaves


@program
def _grow_tree(
    data: BinnedData,
    g: Array,
    h: Array,
    rules: Regularizers,
    limits: Limits,
    key: Array | None,
    score: Score | None,
) -> Tree:
    tree, _ = grow_on(data, g, h, rules, limits.drawn_by(key), score=score)
    overflow = flag(Fault.OVERFLOW, jnp.any(tree.gain == jnp.inf))
    options = rules.status(h.ndim == 3), limits.status()
    status = first_fault(data.status, *options, stats_status(g, h), overflow)
    value = status.poison(leading(tree.value, score.shapes[0] if score else g.shape[1:]))
    return dataclasses.replace(tree, value=value, status=status)


@any_mesh
@with_growth_keywords
def grow_tree(
    X: Numbers | BinnedData,
    gradient: Numbers,
    hessian: Numbers,
    *,
    score: ScoreFunction | None = None,
    max_bins: int | None = None,
    categorical: Columns | None = None,
    key: ArrayLike | None = None,
    reg_lambda: ArrayLike = 1.0,
    gamma: ArrayLike = 0.0,
    reg_alpha: ArrayLike = 0.0,
    max_delta_step: ArrayLike = 0.0,
    min_child_weight: ArrayLike | None = None,
    **growth: Unpack[GrowthKeywords],
) -> Tree:
    """Grow one tree whose leaves hold Newton weights. The options are those of `fit`.

    It grows level by level to `max_depth` (6 if None) or, given `max_leaves`, best first.
    `score` is as in `split_gains`. `min_child_weight` is 1 if None, or 0 with a `score`.
    """
    data = as_binned(X, max_bins, categorical)
    own, g, h = read_score(score, gradient, hessian)
    min_child_weight = float(score is None) if min_child_weight is None else min_child_weight
    require_rows(g, "gradient", len(data), "X")
    g, h = with_rows_on(data.shards, (g, h))
    rules = Regularizers.of(reg_lambda, gamma, reg_alpha, max_delta_step, min_child_weight)
    limits = read_limits(
        data, Channels.of(g, h), read_growth(growth, grow_tree), has_score=own is not None
    )
    key = read_key(key, colsample_node=limits.node_share)
    tree = _grow_tree(data.anonymous(), g, h, rules, limits, key, own)
    raise_if_known(tree.status)
    return dataclasses.replace(tree, schema=data.schema)
