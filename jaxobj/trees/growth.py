"""Choosing a tree's splits, level by level, and scanning only the nodes that exist."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj.data.binning import BinnedData
from jaxobj.kernels.base import Histograms, Kernel, Level
from jaxobj.splits.candidates import describe_binned, no_picks, pick_binned
from jaxobj.splits.newton import Bounds
from jaxobj.splits.scan import Choice, Search
from jaxobj.trees.monotone import child_bounds, unbounded
from jaxobj.trees.tree import Tree

_SCANNED_TOGETHER = 2**16  # sums in one step of a CPU's scan, so that they stay in its cache
_NOISE = 2.0**-40  # of the root's sums: what rounding can leave in a sibling found by subtraction


class Sizes(NamedTuple):
    """Room for the largest tree that the depth and the number of rows allow."""

    depth: int
    width: int  # of the widest level that is searched; a power of two
    nodes: int

    @classmethod
    def of(cls, depth: int, rows: int) -> "Sizes":
        leaves = min(2**depth, 2 ** max(1, (rows - 1).bit_length()))
        return cls(depth, min(2 ** (depth - 1), leaves), 2 * leaves - 1)

    def bytes(self, data: BinnedData, channels: int) -> int:
        """Two levels of histograms, and the smaller siblings' before they are merged."""
        return 20 * self.width * data.layout.size * channels


class _Growth(NamedTuple):
    histograms: Histograms
    first: Array  # the current level is the nodes from `first` to `stop`
    stop: Array
    choices: Choice  # [nodes]
    left: Array
    goes_left: Array
    bounds: Bounds | None


def _put(arrays: Any, values: Any, start: Any) -> Any:
    return jax.tree.map(
        lambda a, v: lax.dynamic_update_slice_in_dim(a, v, start, 0), arrays, values
    )


def _take(arrays: Any, start: Any, count: int) -> Any:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, count), arrays)


def _search_level(
    kernel: Kernel, data: BinnedData, search: Search, growth: _Growth, width: int
) -> tuple[Histograms, Choice, Array]:
    """The splits of a level's `width` nodes. Only those that exist are scanned."""
    fitting = max(2, _SCANNED_TOGETHER // (data.layout.size * search.channels.size))
    chunk = width if kernel.fixed_trips else min(width, 2 ** (fitting.bit_length() - 1))
    search = dataclasses.replace(search, bounds=_take(growth.bounds, growth.first, width))

    def scan(index: Any, state: tuple[Histograms, Any]) -> tuple[Histograms, Any]:
        histograms = state[0].at(index * chunk, chunk)
        own = dataclasses.replace(search, bounds=_take(search.bounds, index * chunk, chunk))
        return histograms, _put(
            state[1], pick_binned(kernel, data, histograms, chunk, own), index * chunk
        )

    state = growth.histograms, no_picks(data, search, width)
    steps = (growth.stop - growth.first + chunk - 1) // chunk
    histograms, picks = scan(0, state) if chunk == width else lax.fori_loop(0, steps, scan, state)
    return histograms, *describe_binned(data, search, *picks)


def _split_level(
    kernel: Kernel, data: BinnedData, search: Search, sizes: Sizes, depth: Any, growth: _Growth
) -> _Growth:
    width = min(2**depth, sizes.width) if kernel.fixed_trips else sizes.width
    first, stop = growth.first, growth.stop
    histograms, own, own_goes_left = _search_level(kernel, data, search, growth, width)
    choices, goes_left = _put((growth.choices, growth.goes_left), (own, own_goes_left), first)
    ids = first + jnp.arange(width, dtype=jnp.int32)
    splits = (ids < stop) & (own.gain > 0)
    rank = jnp.cumsum(splits, dtype=jnp.int32)
    splits &= stop + 2 * rank <= sizes.nodes
    children = jnp.where(splits, stop + 2 * rank - 2, ids)
    left, bounds = _put(growth.left, children, first), growth.bounds
    if search.monotone is not None:
        sign = search.monotone[own.feature]
        below = child_bounds(
            _take(bounds, first, width), sign, own.threshold, own.weight[:, 0], own.weight[:, 1]
        )
        at = jnp.where(splits, children, len(left))[:, None] + jnp.arange(2)[None]
        bounds = jax.tree.map(lambda old, new: old.at[at].set(new, mode="drop"), bounds, below)

    is_lighter = choices.cover[:, 0] <= choices.cover[:, 1]
    next_stop = stop + 2 * splits.sum(dtype=jnp.int32)
    level = Level(first, stop, next_stop, choices.feature, left, goes_left, is_lighter)
    histograms = histograms.descend(level, min(2 * width, sizes.width), sizes.depth - 1 - depth)
    return _Growth(histograms, stop, next_stop, choices, left, goes_left, bounds)


def _as_tree(data: BinnedData, sizes: Sizes, growth: _Growth) -> Tree:
    choices, left, goes_left = _take(
        (growth.choices, growth.left, growth.goes_left), 0, sizes.nodes
    )
    is_split = left != jnp.arange(sizes.nodes)
    children = jnp.where(is_split, left, sizes.nodes)[:, None] + jnp.arange(2)[None]

    def by_node(families: Array) -> Array:
        values = jnp.zeros_like(families[:, 0]).at[0].set(families[0, 2])
        return values.at[children].set(families[:, :2], mode="drop")

    is_categorical = is_split & jnp.isnan(choices.threshold)
    bits = goes_left if data.is_categorical.any() else goes_left[:, :0]
    return Tree(
        feature=jnp.where(is_split, choices.feature, 0),
        threshold=jnp.where(is_split, choices.threshold, jnp.nan),
        missing_left=choices.missing_left | ~is_split,
        left=left,
        is_categorical=is_categorical,
        left_categories=jnp.packbits(bits & is_categorical[:, None], axis=1, bitorder="little"),
        value=by_node(choices.weight),
        gain=jnp.where(is_split, choices.gain, 0),
        cover=by_node(choices.cover),
        depth=sizes.depth,
        schema=data.schema,
    )


def grow(
    kernel: Kernel,
    data: BinnedData,
    stats: Any,
    counts: Array | None,
    search: Search,
    *,
    sizes: Sizes,
) -> tuple[Tree, Array]:
    """A tree with Newton weights, `[nodes, outputs]`, and each row's leaf.

    Rows where `counts` is false must have zero `stats`; they are routed, and not summed.
    """
    room = sizes.nodes + sizes.width  # so that no slice of a level runs off the end
    node = None if counts is None else counts.astype(jnp.int32) - 1
    histograms = kernel.histograms(
        data.stored, data.layout, stats, node, roots=1, width=sizes.width, nodes=room
    )
    dtype = stats[0].dtype
    noise = _NOISE * abs(histograms.running(1, 0)[0, :, 0]).max(axis=1)
    search = dataclasses.replace(search, noise=noise.astype(dtype))

    number, weights = jnp.zeros(room, dtype), jnp.zeros((room, 3, search.channels.outputs), dtype)
    flag, integer = jnp.zeros(room, bool), jnp.zeros(room, jnp.int32)
    growth = _Growth(
        histograms,
        jnp.int32(0),
        jnp.int32(1),
        Choice(number, integer, number, flag, weights, weights[..., 0]),
        jnp.arange(room, dtype=jnp.int32),
        jnp.zeros((room, data.thresholds.shape[1]), bool),
        None if search.monotone is None else unbounded(weights[:, 0]),
    )
    if kernel.fixed_trips:
        for depth in range(sizes.depth):
            growth = _split_level(kernel, data, search, sizes, depth, growth)
    else:
        _, growth = lax.while_loop(
            lambda state: (state[0] < sizes.depth) & (state[1].first < state[1].stop),
            lambda state: (state[0] + 1, _split_level(kernel, data, search, sizes, *state)),
            (np.int32(0), growth),
        )
    tree = _as_tree(data, sizes, growth)
    return tree, growth.histograms.leaves(growth.left, growth.stop)
