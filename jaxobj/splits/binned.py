"""The search between bins, for given nodes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.data.binned import BinnedData
from jaxobj.kernels.arrays import Choice, Shape, Stats
from jaxobj.kernels.base import Kernel
from jaxobj.kernels.dispatch import runs_natively
from jaxobj.kernels.gpu import footprints
from jaxobj.kernels.sparse import SparseCodes
from jaxobj.splits.candidates import (
    block_candidates,
)
from jaxobj.splits.nodes import best_splits, partition, sparse_chunk, sums_by_node
from jaxobj.splits.scan import Gains, Search
from jaxobj.splits.stats import Channels


def footprint(data: BinnedData, nodes: int, channels: Channels) -> int:
    size, rows = channels.size, len(data) // (data.shards.size if data.shards else 1)
    if isinstance(data.stored, SparseCodes):  # each entry holds its row's sums
        nodes, rows = (
            min(nodes, sparse_chunk(data, channels)),
            rows + len(data.stored.by_row.columns),
        )
    return footprints.of_histograms(data.layout, rows, nodes, size, channels.is_full)


def by_feature(data: BinnedData, by_block: Sequence[Array], axis: int) -> Array:
    order = np.argsort([feature for block in data.blocks for feature in block.features])
    joined = jnp.concatenate(by_block, axis)
    return joined if len(by_block) == 1 else jnp.take(joined, order, axis)


def all_gains(
    kernel: Kernel,
    data: BinnedData,
    stats: Stats,
    node: Array | None,
    search: Search,
    *,
    nodes: int,
) -> Gains:
    histograms = sums_by_node(kernel, data, stats, node, nodes)

    def widened(x: Array, fill: float) -> Array:
        padding = (0, 0), (0, 0), (0, max(0, data.bins - 1 - x.shape[2])), (0, 0)
        return jnp.pad(x, padding[: x.ndim], constant_values=fill)[:, :, : data.bins - 1]

    parts = [
        list(map(widened, jax.vmap(own.all_of)(candidates), (-np.inf, np.nan, 0, 0, 0)))
        for _, own, candidates, _ in block_candidates(kernel, data, histograms, nodes, search)
    ]
    return Gains(*(by_feature(data, field, axis=1) for field in zip(*parts, strict=True)))


def best(
    kernel: Kernel,
    data: BinnedData,
    stats: Stats,
    node: Array | None,
    search: Search,
    *,
    nodes: int,
) -> tuple[Choice, Array]:
    rows, search = partition(kernel, data, stats, node, search, Shape(nodes, nodes, nodes))
    _, choice, goes_left = best_splits(kernel, data, rows, search, 0, nodes, nodes)
    categories = goes_left[:, 1:] if data.is_categorical.any() else goes_left[:, :0]
    return choice, categories & jnp.isnan(choice.threshold)[:, None]


def growth_bytes(
    data: BinnedData, kept: int, width: int, channels: Channels, has_score: bool
) -> int:
    """Of a tree's sums, if `kept` nodes' are needed at a time, and `width` are searched."""
    is_scanned = runs_natively() and not channels.shows_sums(has_score)
    if isinstance(data.stored, SparseCodes) and is_scanned:
        return 14 * len(data.stored.by_row.columns) * channels.size
    if data.is_sparse or jax.default_backend() != "cpu":
        return footprint(data, width, channels)
    # A CPU may hold two levels, and the lighter siblings before they are merged.
    return 20 * kept * data.layout.size * channels.size
