"""The best split of each of a partition's newest nodes: by its own scan, or else by JAX's."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.control import put, take
from jaxobj.data.binned import BinnedData
from jaxobj.kernels.arrays import Choice, Index, Question, Shape, Stats
from jaxobj.kernels.base import Histograms, Kernel, Partition, Scanner, Summer
from jaxobj.splits.candidates import describe_binned, no_picks, pick_binned, with_known_categories
from jaxobj.splits.scan import Pick, Search
from jaxobj.splits.stats import Channels

_SPARSE_SUMS = 2**25


def sums_by_node(
    kernel: Kernel, data: BinnedData, stats: Stats, node: Array | None, nodes: int
) -> Histograms:
    shape = Shape(nodes, nodes, nodes)
    rows = kernel.partition(
        data.stored, data.layout, stats, node, shape, is_usable=None, shows_sums=True
    )
    assert isinstance(rows, Summer)
    return rows.newest(0, nodes)


def sparse_chunk(data: BinnedData, channels: Channels) -> int:
    """How many nodes of sparse rows JAX may scan at a time."""
    return 2 ** (max(1, _SPARSE_SUMS // (data.layout.size * channels.size)).bit_length() - 1)


def partition(
    kernel: Kernel, data: BinnedData, stats: Stats, node: Array | None, search: Search, shape: Shape
) -> tuple[Partition, Search]:
    """The rows at their roots, and the search with what those show."""
    shows_sums = search.channels.shows_sums(search.score is not None)
    rows = kernel.partition(
        data.stored,
        data.layout,
        stats,
        node,
        shape,
        is_usable=search.is_usable,
        shows_sums=shows_sums,
    )
    if isinstance(rows, Summer) and shape.roots == 1:
        root = rows.newest(0, 1)
        search = dataclasses.replace(search, noise=root.noise(search.dtype))
        search = with_known_categories(data, root, search)
    return rows, search


def _question(data: BinnedData, search: Search) -> Question:
    rules, outputs, dtype = search.rules, search.channels.outputs, search.dtype

    def given(array: Array | None, dtype: np.dtype | type, rank: int = 1) -> Array | np.ndarray:
        return np.zeros((0,) * rank, dtype) if array is None else array.astype(dtype)

    influence, unit = (1 if x is None else x for x in (rules.influence, rules.unit))
    limits = rules.gamma, rules.reg_alpha, rules.max_delta_step, rules.min_child_weight
    min_rows = 0 if search.min_rows is None else search.min_rows
    by_output = [jnp.full(outputs, x, dtype) for x in (rules.ridge, influence, 1 / unit)]
    return Question(
        jnp.array([*limits, min_rows], dtype),
        jnp.stack(by_output),
        data.thresholds.astype(dtype),
        data.is_categorical,
        given(search.monotone, np.int8),
        given(search.luck, dtype),
        given(search.is_allowed, bool, 2),
        given(search.bounds and jnp.stack(search.bounds, axis=1), dtype, 3),
    )


def best_splits(
    kernel: Kernel, data: BinnedData, rows: Partition, search: Search, first: Index, stop: Index,
    width: int,
) -> tuple[Partition, Choice, Array]:  # fmt: skip
    """For nodes `first` to `stop`, in arrays of `width`: their splits, and the bins sent left."""
    if isinstance(rows, Scanner):
        return rows.best(first, stop, width, _question(data, search))
    assert isinstance(rows, Summer)
    sums = rows.newest(first, width)
    chunk = kernel.nodes_at_a_time(width, data.layout.size * search.channels.size)
    chunk = min(chunk, sparse_chunk(data, search.channels)) if data.is_sparse else chunk

    def scan(index: Index, picks: tuple[Pick, Array]) -> tuple[Pick, Array]:
        bounds, is_allowed = take((search.bounds, search.is_allowed), index * chunk, chunk)
        own = dataclasses.replace(search, bounds=bounds, is_allowed=is_allowed)
        found = pick_binned(kernel, data, sums.at(index * chunk, chunk), chunk, own)
        return put(picks, found, index * chunk)

    picks, steps = no_picks(data, search, width), (stop - first + chunk - 1) // chunk
    picks = scan(0, picks) if chunk == width else lax.fori_loop(0, steps, scan, picks)
    return rows, *describe_binned(data, search, *picks)
