"""Candidates from sorted values and from histograms."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.data.binning import BinnedData, Block
from jaxobj.data.cuts import between
from jaxobj.kernels.base import Kernel
from jaxobj.splits.newton import Sums, leaf_weight
from jaxobj.splits.scan import Candidates, Choice, Search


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
    return Candidates(running, threshold.reshape(*lead, -1))


def _category_keys(search: Search, sums: Array) -> Array:
    """The order to try one feature's categories in: by leaf weight, with absent ones as NaN.

    With several outputs, the one that differs most between the categories decides.
    """
    unpacked = search.unpack(sums)
    g, h = unpacked.g, unpacked.diagonal
    weights = leaf_weight(Sums(g, h), search.rules)
    keys = weights[0]
    if len(weights) > 1:
        pooled = leaf_weight(Sums(g.sum(1), h.sum(1)), search.rules)
        keys = weights[jnp.argmax(((pooled[:, None] - weights) * g).sum(1))]
    return jnp.where(search.has_rows(sums) & (jnp.arange(len(keys)) > 0), keys, jnp.nan)


def _pick(per_feature: Array | None, block: Block) -> Array | None:
    if per_feature is None or len(per_feature) == len(block.features):
        return per_feature
    return per_feature[np.asarray(block.features)]


def block_candidates(
    kernel: Kernel, data: BinnedData, histograms: Array, search: Search
) -> Iterator[tuple[Block, Search, Candidates, Array]]:
    """For each block: its search, its candidates in every node, and the key of each bin.

    A bin goes left if its key is below the threshold, and a NaN key counts as missing.
    """
    start, nodes = 0, len(histograms)
    for block in data.blocks:
        stop = start + len(block.features) * block.width
        running = histograms[..., start:stop].reshape(*histograms.shape[:2], -1, block.width)
        start = stop
        own = dataclasses.replace(
            search, monotone=_pick(search.monotone, block), is_usable=_pick(search.is_usable, block)
        )
        if block.is_categorical:
            sums = jnp.diff(running, prepend=0, axis=-1).swapaxes(1, 2)
            keys = jax.vmap(jax.vmap(functools.partial(_category_keys, own)))(sums)
            yield block, own, sorted_candidates(kernel, keys, sums), keys
        else:
            edges = _pick(data.thresholds[:, : block.width], block)
            edges = jnp.broadcast_to(edges, (nodes, *edges.shape))  # type: ignore[union-attr, arg-type]
            keys = jnp.pad(edges[..., :-1], ((0, 0), (0, 0), (1, 0)), constant_values=jnp.nan)
            yield block, own, Candidates(running, edges), keys


def better(a: Choice, b: Choice) -> Array:
    """Whether `a` beats `b`; ties go to the lower feature."""
    return (a.gain > b.gain) | ((a.gain == b.gain) & (a.feature < b.feature))


def best_binned(
    kernel: Kernel, data: BinnedData, histograms: Array, search: Search
) -> tuple[Choice, Array]:
    """Each node's best split, and which bins it sends left. `search.bounds` has a node axis."""
    width, best = data.thresholds.shape[1], None
    for block, own, candidates, keys in block_candidates(kernel, data, histograms, search):

        def in_node(bounds, candidates, keys, block=block, own=own):  # type: ignore[no-untyped-def]
            choice = dataclasses.replace(own, bounds=bounds).best(candidates)
            key = jnp.pad(keys[choice.feature], (0, width - block.width), constant_values=jnp.nan)
            goes_left = jnp.where(jnp.isnan(key), choice.missing_left, key < choice.threshold)
            threshold = choice.threshold * (jnp.nan if block.is_categorical else 1)
            feature = jnp.asarray(block.features, jnp.int32)[choice.feature]
            return choice._replace(feature=feature, threshold=threshold), goes_left

        found = jax.vmap(in_node)(search.bounds, candidates, keys)
        best = found if best is None else jax.vmap(keep_better)(found, best)
    assert best is not None
    return best


def keep_better(a: tuple[Choice, Array], b: tuple[Choice, Array]) -> tuple[Choice, Array]:
    return jax.tree.map(functools.partial(jnp.where, better(a[0], b[0])), a, b)
