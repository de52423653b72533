"""Choosing a tree's splits, level by level, and scanning only the nodes that exist."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj.data.binning import BinnedData
from jaxobj.kernels.base import Histograms, Index, Kernel, Level
from jaxobj.splits.candidates import describe_binned, no_picks, pick_binned, with_known_categories
from jaxobj.splits.newton import Bounds
from jaxobj.splits.scan import Choice, Pick, Search
from jaxobj.splits.stats import Stats
from jaxobj.trees.monotone import child_bounds, unbounded
from jaxobj.trees.tree import Tree, packed_sets

T = TypeVar("T")
_SCANNED_TOGETHER = 2**16  # sums in one step of a CPU's scan, so that they stay in its cache


class Sizes(NamedTuple):
    """Room for the largest tree that the depth and the number of rows allow."""

    depth: int
    width: int  # of the widest level that is searched; a power of two
    nodes: int

    @classmethod
    def of(cls, depth: int, rows: int) -> "Sizes":
        leaves = min(2**depth, 2 ** max(1, (rows - 1).bit_length()))
        return cls(depth, min(2 ** (depth - 1), leaves), 2 * leaves - 1)

    @property
    def leaves(self) -> int:
        return (self.nodes + 1) // 2

    def bytes(self, data: BinnedData, channels: int) -> int:
        """Two levels of histograms, and the smaller siblings' before they are merged."""
        return 20 * self.width * data.layout.size * channels


class _Frontier(NamedTuple):
    """The level that is to be searched: the nodes from `first` to `stop`."""

    histograms: Histograms
    first: Index
    stop: Index
    exists: Array  # [width]
    bounds: Bounds | None  # [width]
    made: Index  # how many nodes exist, here and above


class _Nodes(NamedTuple):
    choice: Choice
    left: Array
    goes_left: Array


_Scanned = tuple[Histograms, tuple[Pick, Array]]
_SplitLevel = Callable[[Index, _Frontier], tuple[_Frontier, _Nodes]]
_NoNodes = Callable[..., _Nodes]


def _put(arrays: T, values: T, start: Index) -> T:
    return jax.tree.map(
        lambda a, v: lax.dynamic_update_slice_in_dim(a, v, start, 0), arrays, values
    )


def _take(arrays: T, start: Index, count: int) -> T:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, count), arrays)


def _search_level(
    kernel: Kernel, data: BinnedData, search: Search, frontier: _Frontier
) -> tuple[Histograms, Choice, Array]:
    """The splits of a level's nodes. A CPU scans only those that exist."""
    width = len(frontier.exists)
    fitting = max(2, _SCANNED_TOGETHER // (data.layout.size * search.channels.size))
    chunk = width if kernel.fixed_trips else min(width, 2 ** (fitting.bit_length() - 1))
    search = dataclasses.replace(search, bounds=frontier.bounds)

    def scan(index: Index, state: _Scanned) -> _Scanned:
        histograms = state[0].at(index * chunk, chunk)
        own = dataclasses.replace(search, bounds=_take(search.bounds, index * chunk, chunk))
        return histograms, _put(
            state[1], pick_binned(kernel, data, histograms, chunk, own), index * chunk
        )

    state = frontier.histograms, no_picks(data, search, width)
    steps = (frontier.stop - frontier.first + chunk - 1) // chunk
    histograms, picks = scan(0, state) if chunk == width else lax.fori_loop(0, steps, scan, state)
    return histograms, *describe_binned(data, search, *picks)


def _split_level(
    kernel: Kernel,
    data: BinnedData,
    search: Search,
    sizes: Sizes,
    depth: Index,
    frontier: _Frontier,
) -> tuple[_Frontier, _Nodes]:
    histograms, choice, goes_left = _search_level(kernel, data, search, frontier)
    first, stop, width = frontier.first, frontier.stop, len(frontier.exists)
    room = min(2 * width, sizes.leaves) if kernel.fixed_trips else width
    place, splits = jnp.arange(width, dtype=jnp.int32), frontier.exists & (choice.gain > 0)
    if room == 2 * width:  # no node need wait to learn which others split
        pair, exists = place, jnp.repeat(splits, 2)
    else:
        pair = jnp.cumsum(splits, dtype=jnp.int32) - 1
        splits &= frontier.made + 2 * pair + 2 <= sizes.nodes
        exists = jnp.arange(room) < 2 * splits.sum()
    children = 2 * splits.sum(dtype=jnp.int32)
    left, bounds = jnp.where(splits, stop + 2 * pair, first + place), frontier.bounds
    if search.monotone is not None and bounds is not None:
        sign, weights = search.monotone[choice.feature], jnp.unstack(choice.weight[:, :2], axis=1)
        below = child_bounds(bounds, sign, choice.threshold, *weights)
        at = jnp.where(splits, 2 * pair, room)[:, None] + jnp.arange(2)[None]
        bounds = unbounded(jnp.zeros((room, search.channels.outputs), search.dtype))
        bounds = jax.tree.map(lambda old, new: old.at[at].set(new, mode="drop"), bounds, below)

    next_stop = stop + (room if kernel.fixed_trips else children)
    is_lighter = choice.cover[:, 0] <= choice.cover[:, 1]
    level = Level(first, stop, next_stop, choice.feature, left, goes_left, is_lighter)
    histograms = histograms.descend(level, room, sizes.depth - 1 - depth)
    below_level = _Frontier(histograms, stop, next_stop, exists, bounds, frontier.made + children)
    return below_level, _Nodes(choice, left, goes_left)


def _no_nodes(data: BinnedData, search: Search, first: int, stop: int) -> _Nodes:
    number, flag = jnp.zeros(stop - first, search.dtype), jnp.zeros(stop - first, bool)
    weights = jnp.zeros((stop - first, 3, search.channels.outputs), search.dtype)
    return _Nodes(
        Choice(number, number.astype(jnp.int32), number, flag, weights, weights[..., 0]),
        jnp.arange(first, stop, dtype=jnp.int32),
        jnp.zeros((stop - first, data.bins), bool),
    )


def _in_a_loop(
    split: _SplitLevel, no_nodes: _NoNodes, sizes: Sizes, root: _Frontier
) -> tuple[_Nodes, Array]:
    """Every level has the same shape, so it is compiled once, and the loop may end early."""

    def add_level(state: tuple[Array, _Frontier, _Nodes]) -> tuple[Array, _Frontier, _Nodes]:
        depth, frontier, nodes = state
        below, own = split(depth, frontier)
        return depth + 1, below, _put(nodes, own, frontier.first)

    _, last, nodes = lax.while_loop(
        lambda state: (state[0] < sizes.depth) & (state[1].first < state[1].stop),
        add_level,
        (jnp.int32(0), root, no_nodes(0, sizes.nodes + sizes.width)),  # no level runs off the end
    )
    return _take(nodes, 0, sizes.nodes), last.histograms.leaves(nodes.left, last.stop)


def _unrolled(
    split: _SplitLevel, no_nodes: _NoNodes, sizes: Sizes, frontier: _Frontier
) -> tuple[_Nodes, Array]:
    """Every level has its own shape and place. The gaps are closed once, at the end."""
    levels, flags = [], [frontier.exists]
    for depth in range(sizes.depth):
        frontier, own = split(depth, frontier)
        levels.append(own)
        flags.append(frontier.exists)
    levels.append(no_nodes(frontier.first, frontier.stop))
    nodes, exists = jax.tree.map(lambda *xs: jnp.concatenate(xs), *levels), jnp.concatenate(flags)
    number = jnp.cumsum(exists, dtype=jnp.int32) - 1
    ids = jnp.arange(sizes.nodes, dtype=jnp.int32)
    place = jnp.searchsorted(number, ids, method="scan_unrolled")
    packed = jax.tree.map(lambda x: x.at[place].get(mode="clip"), nodes)
    packed = packed._replace(left=jnp.where(ids <= number[-1], number[packed.left], ids))
    return packed, number[frontier.histograms.leaves(nodes.left, frontier.stop)]


def _as_tree(data: BinnedData, sizes: Sizes, nodes: _Nodes) -> Tree:
    choices, left, goes_left = nodes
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
        left_categories=packed_sets(bits & is_categorical[:, None]),
        value=by_node(choices.weight),
        gain=jnp.where(is_split, choices.gain, 0),
        cover=by_node(choices.cover),
        depth=sizes.depth,
        schema=data.schema,
    )


def grow(
    kernel: Kernel,
    data: BinnedData,
    stats: Stats,
    counts: Array | None,
    search: Search,
    *,
    sizes: Sizes,
) -> tuple[Tree, Array]:
    """A tree with Newton weights, `[nodes, outputs]`, and each row's leaf.

    Rows where `counts` is false must have zero `stats`; they are routed, and not summed.
    """
    levels = (min(2**depth, sizes.leaves) for depth in range(sizes.depth + 1))
    places = sum(levels) if kernel.fixed_trips else sizes.nodes + sizes.width
    node = None if counts is None else counts.astype(jnp.int32) - 1
    histograms = kernel.histograms(
        data.stored, data.layout, stats, node, roots=1, width=sizes.width, nodes=places
    )
    search = dataclasses.replace(search, noise=histograms.noise(search.dtype))
    search = with_known_categories(data, histograms, search)

    width, run = (1, _unrolled) if kernel.fixed_trips else (sizes.width, _in_a_loop)
    weights = jnp.zeros((width, search.channels.outputs), search.dtype)
    bounds = None if search.monotone is None else unbounded(weights)
    zero, one = (0, 1) if kernel.fixed_trips else jnp.arange(2, dtype=jnp.int32)
    nodes, leaf = run(
        functools.partial(_split_level, kernel, data, search, sizes),
        functools.partial(_no_nodes, data, search),
        sizes,
        _Frontier(histograms, zero, one, jnp.arange(width) == 0, bounds, one),
    )
    return _as_tree(data, sizes, nodes), leaf
