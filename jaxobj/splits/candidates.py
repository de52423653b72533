"""Candidates from sorted values and from histograms."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.data.binned import BinnedData
from jaxobj.data.cuts import between
from jaxobj.kernels import formulae
from jaxobj.kernels.arrays import Block, Choice, Sides
from jaxobj.kernels.base import Histograms, Kernel
from jaxobj.splits.newton import Sums, leaf_weight
from jaxobj.splits.scan import Candidates, Pick, Search


def sorted_candidates(kernel: Kernel, keys: Array, stats: Array) -> Candidates:
    """A candidate between every two distinct keys of `[..., features, n]`. NaN is missing."""
    lead, size = keys.shape[:-1], keys.shape[-1]
    stats = stats.reshape(-1, *stats.shape[-2:])
    ordered, running = kernel.sorted_sums(keys.reshape(-1, size), stats)
    lower, upper = ordered[:, :-1], ordered[:, 1:]
    inner = jnp.where(lower < upper, between(jnp, lower, upper), jnp.nan)
    edge = jnp.ones_like(ordered[:, :1])
    threshold = jnp.concatenate([-jnp.inf * edge, inner, jnp.nan * edge], axis=1)
    running = running.reshape(*lead, *running.shape[1:]).swapaxes(-3, -2)
    return Candidates(
        jax.lax.optimization_barrier(Sides.of(running, keys.dtype)), threshold.reshape(*lead, -1)
    )


def _category_keys(search: Search, sums: Array) -> Array:
    """The order to try one feature's categories in: by leaf weight, with absent ones as NaN.

    With several outputs, the one that differs most between the categories decides.
    """
    unpacked = search.channels.unpack(sums)
    g, h = unpacked.g, unpacked.diagonal
    weights = leaf_weight(Sums(g, h), search.rules)
    keys = weights[0]
    if len(weights) > 1:
        pooled = leaf_weight(Sums(g.sum(1), h.sum(1)), search.rules)
        keys = weights[jnp.argmax(formulae.spread(g, weights, pooled[:, None]).sum(1))]
    return jnp.where(search.has_rows(sums) & (jnp.arange(len(keys)) > 0), keys, jnp.nan)


def _pick(per_feature: Array | None, block: Block) -> Array | None:
    if per_feature is None or len(per_feature) == len(block.features):
        return per_feature
    return per_feature[np.asarray(block.features)]


def block_candidates(
    kernel: Kernel, data: BinnedData, histograms: Histograms, nodes: int, search: Search
) -> Iterator[tuple[Block, Search, Candidates, Array | None]]:
    """For each block: its search, its candidates in each node, and any categories' sort keys."""
    for index, block in enumerate(data.blocks):
        names = "monotone", "is_usable", "luck"
        picked: dict[str, Any] = {name: _pick(getattr(search, name), block) for name in names}
        if search.is_allowed is not None:
            picked["is_allowed"] = search.is_allowed[:, np.asarray(block.features)]
        own = dataclasses.replace(search, **picked)
        if block.is_categorical:
            running = histograms.running(nodes, index)
            sums = jnp.diff(running, prepend=0, axis=-1).astype(search.dtype).swapaxes(1, 2)
            keys = jax.vmap(jax.vmap(functools.partial(_category_keys, own)))(sums)
            candidates = sorted_candidates(kernel, keys, sums)
            if own.luck is not None:
                present = (~jnp.isnan(keys)).sum(2).astype(keys.dtype)
                by_luck = formulae.gain_by_luck(present, own.luck[None])
                candidates = candidates._replace(least_gain=by_luck[..., None])
            yield block, own, candidates, keys
        else:
            edges: Any = _pick(data.thresholds[:, : block.width], block)
            edges = jnp.broadcast_to(edges, (nodes, *edges.shape))
            yield block, own, Candidates(histograms.sides(nodes, index, search.dtype), edges), None


def _category_width(data: BinnedData) -> int:
    return max((block.width for block in data.blocks if block.is_categorical), default=0)


def with_known_categories(data: BinnedData, root: Histograms, search: Search) -> Search:
    """A category that no row has is a missing value, whether or not it has a code."""
    if not data.has_missing or not data.is_categorical.any():
        return search  # then missing values follow the heavier child too
    is_known = jnp.zeros((data.is_categorical.sum(), data.bins), bool)
    for index, block in enumerate(data.blocks):
        if block.is_categorical:
            sums = jnp.diff(root.running(1, index)[0], prepend=0).astype(search.dtype)
            at = _among_categorical(data)[list(block.features)]
            is_known = is_known.at[at, : block.width].set(search.has_rows(sums))
    return dataclasses.replace(search, is_known=is_known)


def _among_categorical(data: BinnedData) -> np.ndarray:
    return np.cumsum(data.is_categorical) - 1


def no_picks(data: BinnedData, search: Search, nodes: int) -> tuple[Pick, Array]:
    """Room for what `pick_binned` returns."""
    number, sides = (
        jnp.zeros(nodes, search.dtype),
        jnp.zeros((nodes, search.channels.size, 3), search.dtype),
    )
    return Pick(number, number.astype(jnp.int32), number, sides), jnp.zeros(
        (nodes, _category_width(data)), search.dtype
    )


def pick_binned(
    kernel: Kernel, data: BinnedData, histograms: Histograms, nodes: int, search: Search
) -> tuple[Pick, Array]:
    """Each node's best candidate and, if it is categorical, the sort keys of its feature."""
    found = []
    for block, own, candidates, keys in block_candidates(kernel, data, histograms, nodes, search):
        pick = jax.vmap(Search.best, (own.node_axes(), 0, None))(own, candidates, kernel)
        key = (
            jnp.zeros((nodes, 0), search.dtype)
            if keys is None
            else keys[jnp.arange(nodes), pick.feature]
        )
        key = jnp.pad(
            key, ((0, 0), (0, _category_width(data) - key.shape[1])), constant_values=jnp.nan
        )
        if len(data.blocks) > 1:
            pick = pick._replace(feature=jnp.asarray(block.features, jnp.int32)[pick.feature])
        found.append((pick, key))
    return functools.reduce(jax.vmap(_better), found)


def _better(a: tuple[Pick, Array], b: tuple[Pick, Array]) -> tuple[Pick, Array]:
    is_tie = (a[0].gain == b[0].gain) & (a[0].feature < b[0].feature)
    return jax.tree.map(functools.partial(jnp.where, (a[0].gain > b[0].gain) | is_tie), a, b)


def describe_binned(
    data: BinnedData, search: Search, picks: Pick, keys: Array
) -> tuple[Choice, Array]:
    """Each node's split, and which bins it sends left. A categorical one has a NaN threshold."""
    choice = jax.vmap(Search.describe, (search.node_axes(), 0))(search, picks)
    edges, threshold = data.lower_edges(choice.feature), choice.threshold[:, None]
    goes_left = edges < threshold
    if keys.shape[1]:
        is_categorical = jnp.asarray(data.is_categorical)[choice.feature]
        keys = jnp.pad(keys, ((0, 0), (0, edges.shape[1] - keys.shape[1])), constant_values=jnp.nan)
        is_known: Array | bool = True
        if search.is_known is not None:
            is_known = search.is_known[jnp.asarray(_among_categorical(data))[choice.feature]]
        if_absent = formulae.absent_goes_left(
            is_known, choice.missing_left[:, None], choice.cover[:, :1], choice.cover[:, 1:2]
        )
        by_key = jnp.where(jnp.isnan(keys), if_absent, keys < threshold)
        goes_left = jnp.where(is_categorical[:, None], by_key, goes_left)
        choice = choice._replace(threshold=jnp.where(is_categorical, jnp.nan, choice.threshold))
    return choice, jnp.where(jnp.isnan(edges), choice.missing_left[:, None], goes_left)
