"""Which nodes split, and in what order: level by level, or the best first.

Under `vmap`, a finished tree takes idle steps. A loop would otherwise copy its sums at every step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.control import in_any_member, put, take
from jaxobj.data.binned import BinnedData
from jaxobj.kernels.arrays import Choice, Index, Level, Shape, Stats
from jaxobj.kernels.base import Kernel, Partition
from jaxobj.splits.nodes import best_splits, partition
from jaxobj.splits.scan import Search
from jaxobj.trees.limits import Limits, Sizes
from jaxobj.trees.lineage import Lineage
from jaxobj.trees.tree import Tree, children, packed_sets


class _Frontier(NamedTuple):
    """The level that is to be searched: the nodes from `first` to `stop`."""

    rows: Partition
    first: Index
    stop: Index
    exists: Array  # [width]
    lineage: Lineage  # [width]
    made: Index  # how many nodes exist, here and above


class _Nodes(NamedTuple):
    choice: Choice
    left: Array
    goes_left: Array


class _Grower(NamedTuple):
    """What stays the same while a tree grows."""

    kernel: Kernel
    data: BinnedData
    search: Search
    limits: Limits

    def best(
        self, rows: Partition, lineage: Lineage, first: Index, stop: Index, width: int
    ) -> tuple[Partition, Choice, Array]:
        search = lineage.narrow(self.search, self.limits, self.data.shape[1])
        return best_splits(self.kernel, self.data, rows, search, first, stop, width)

    def inherited(self, lineage: Lineage, choice: Choice) -> Lineage:
        return lineage.of_children(self.limits, choice, self.data.shape[1])

    def roots(self, count: int) -> Lineage:
        return Lineage.of_roots(self.limits, self.search, count)

    def no_nodes(self, first: int, stop: int) -> _Nodes:
        count, dtype = stop - first, self.search.dtype
        number, flag = jnp.zeros(count, dtype), jnp.zeros(count, bool)
        weights = jnp.zeros((count, 3, self.search.channels.outputs), dtype)
        return _Nodes(
            Choice(number, number.astype(jnp.int32), number, flag, weights, weights[..., 0]),
            jnp.arange(first, stop, dtype=jnp.int32),
            jnp.zeros((count, self.data.bins), bool),
        )


def _level(first: Index, stop: Index, nodes: _Nodes) -> Level:
    choice, left, goes_left = nodes
    is_lighter = choice.cover[:, 0] <= choice.cover[:, 1]
    return Level(first, stop, choice.feature, left, goes_left, is_lighter)


def _split_level(grower: _Grower, depth: Index, frontier: _Frontier) -> tuple[_Frontier, _Nodes]:
    """Every node that gains splits."""
    first, stop, width = frontier.first, frontier.stop, len(frontier.exists)
    sizes, has_places = grower.limits.sizes, isinstance(depth, int)
    rows, choice, goes_left = grower.best(frontier.rows, frontier.lineage, first, stop, width)
    room = min(2 * width, sizes.leaves) if has_places else width
    place, splits = jnp.arange(width, dtype=jnp.int32), frontier.exists & (choice.gain > 0)
    if room == 2 * width:  # no node need wait to learn which others split
        pair, exists = place, jnp.repeat(splits, 2)
    else:
        pair = jnp.cumsum(splits, dtype=jnp.int32) - 1
        splits &= frontier.made + 2 * pair + 2 <= sizes.nodes
        exists = jnp.arange(room) < 2 * splits.sum()
    made = 2 * splits.sum(dtype=jnp.int32)
    at = jnp.where(splits, 2 * pair, room)[:, None] + jnp.arange(2)[None]
    lineage = jax.tree.map(
        lambda old, new: old.at[at].set(new, mode="drop"),
        grower.roots(room),
        grower.inherited(frontier.lineage, choice),
    )
    own = _Nodes(choice, jnp.where(splits, stop + 2 * pair, first + place), goes_left)
    rows = rows.descend(_level(first, stop, own), room, sizes.depth - 1 - depth)
    next_stop = stop + (room if has_places else made)
    return _Frontier(rows, stop, next_stop, exists, lineage, frontier.made + made), own


def _in_a_loop(grower: _Grower, rows: Partition) -> tuple[_Nodes, Array]:
    """Every level has the same shape, so it is compiled once, and the loop may end early."""
    sizes, (zero, one) = grower.limits.sizes, jnp.arange(2, dtype=jnp.int32)
    root = _Frontier(rows, zero, one, jnp.arange(sizes.width) == 0, grower.roots(sizes.width), one)

    most = sizes.depth if grower.limits.depth is None else grower.limits.depth

    def add_level(state: tuple[Array, _Frontier, _Nodes]) -> tuple[Array, _Frontier, _Nodes]:
        depth, frontier, nodes = state
        below, own = _split_level(grower, depth, frontier)
        return depth + 1, below, put(nodes, own, frontier.first)

    _, last, nodes = lax.while_loop(
        lambda state: in_any_member((state[0] < most) & (state[1].first < state[1].stop)),
        add_level,
        (
            jnp.int32(0),
            root,
            grower.no_nodes(0, sizes.nodes + sizes.width),
        ),  # no level runs off the end
    )
    return take(nodes, 0, sizes.nodes), last.rows.leaves(nodes.left, last.stop)


def _unrolled(grower: _Grower, rows: Partition) -> tuple[_Nodes, Array]:
    """Every level has its own shape and place. The gaps are closed once, at the end."""
    sizes, frontier = (
        grower.limits.sizes,
        _Frontier(rows, 0, 1, jnp.ones(1, bool), grower.roots(1), 1),
    )
    levels, flags = [], [frontier.exists]
    for depth in range(sizes.depth):
        frontier, own = _split_level(grower, depth, frontier)
        levels.append(own)
        flags.append(frontier.exists)
    levels.append(grower.no_nodes(int(frontier.first), int(frontier.stop)))
    nodes, exists = jax.tree.map(lambda *xs: jnp.concatenate(xs), *levels), jnp.concatenate(flags)
    number = jnp.cumsum(exists, dtype=jnp.int32) - 1
    ids = jnp.arange(sizes.nodes, dtype=jnp.int32)
    place = jnp.searchsorted(number, ids, method="scan_unrolled")
    packed = jax.tree.map(lambda x: x.at[place].get(mode="clip"), nodes)
    packed = packed._replace(left=jnp.where(ids <= number[-1], number[packed.left], ids))
    return packed, number[frontier.rows.leaves(nodes.left, frontier.stop)]


class _Queue(NamedTuple):
    """A tree that grows best first. Its newest nodes, from `first` on, are yet to be searched."""

    rows: Partition
    nodes: _Nodes
    lineage: Lineage
    gains: Array  # of the leaves that may split; 0 elsewhere
    depths: Array
    first: Array
    made: Array


def _best_first(grower: _Grower, rows: Partition) -> tuple[_Nodes, Array]:
    """The leaf that gains most splits, until there are enough."""
    sizes = grower.limits.sizes

    def split_one(queue: _Queue) -> _Queue:
        rows, nodes, lineage, gains, depths, first, made = queue
        stop = jnp.where(depths[first] < sizes.depth, made, first)
        rows, choice, goes_left = grower.best(rows, take(lineage, first, 2), first, stop, 2)
        ids = first + jnp.arange(2, dtype=jnp.int32)
        nodes = put(nodes, _Nodes(choice, ids, goes_left), first)
        gains = put(gains, jnp.where((ids < stop) & (choice.gain > 0), choice.gain, 0), first)

        node = jnp.argmax(gains).astype(jnp.int32)
        splits = gains[node] > 0
        own = take(nodes, node, 1)._replace(left=jnp.where(splits, made, node)[None])
        below = grower.inherited(take(lineage, node, 1), own.choice)
        return _Queue(
            rows.descend(_level(node, node + 1, own), 2, 1),
            nodes._replace(
                left=put(nodes.left, jnp.where(splits, made, nodes.left[node])[None], node)
            ),
            put(lineage, jax.tree.map(lambda x: x[0], below), made),
            put(gains, jnp.zeros(1, gains.dtype), node),
            put(depths, jnp.full(2, depths[node] + 1), made),
            made,
            made + 2 * splits.astype(jnp.int32),
        )

    nodes = grower.no_nodes(0, sizes.nodes)
    zeros, (first, made) = nodes.choice, jnp.arange(2, dtype=jnp.int32)
    last = lax.while_loop(
        lambda queue: in_any_member((queue.first < queue.made) & (queue.made < sizes.nodes)),
        split_one,
        _Queue(rows, nodes, grower.roots(sizes.nodes), zeros.gain, zeros.feature, first, made),
    )
    return last.nodes, last.rows.leaves(last.nodes.left, last.made)


def _as_tree(data: BinnedData, sizes: Sizes, nodes: _Nodes) -> Tree:
    choices, left, goes_left = nodes
    is_split = left != jnp.arange(sizes.nodes)

    def by_node(families: Array) -> Array:
        values = jnp.zeros_like(families[:, 0]).at[0].set(families[0, 2])
        return values.at[children(left, is_split)].set(families[:, :2], mode="drop")

    is_categorical = is_split & jnp.isnan(choices.threshold)
    bits = goes_left if data.is_categorical.any() else goes_left[:, :0]
    return Tree(
        feature=jnp.where(is_split, choices.feature, 0),
        threshold=jnp.where(is_split, choices.threshold, jnp.nan),
        missing_left=jnp.where(is_split, choices.missing_left, True),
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
    kernel: Kernel, data: BinnedData, stats: Stats, counts: Array | None, search: Search,
    limits: Limits,
) -> tuple[Tree, Array]:  # fmt: skip
    """A tree with Newton weights, `[nodes, outputs]`, and each row's leaf.

    Rows where `counts` is false must have zero `stats`; they are routed, and not summed.
    """
    sizes, node = limits.sizes, None if counts is None else counts.astype(jnp.int32) - 1
    if sizes.is_best_first:
        run, places = _best_first, sizes.nodes
    elif kernel.unrolls_levels:
        run, places = _unrolled, sum(min(2**d, sizes.leaves) for d in range(sizes.depth + 1))
    else:
        run, places = _in_a_loop, sizes.nodes + sizes.width
    shape = Shape(1, sizes.kept, places, not sizes.is_best_first)
    rows, search = partition(kernel, data, stats, node, search, shape)
    nodes, leaf = run(_Grower(kernel, data, search, limits), rows)
    return _as_tree(data, sizes, nodes), leaf
