"""The search between bins, for given nodes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.data.binning import BinnedData
from jaxobj.kernels.base import Choice, Kernel, Shape, Stats
from jaxobj.kernels.gpu import footprints
from jaxobj.splits.candidates import (
    block_candidates,
)
from jaxobj.splits.nodes import best_splits, partition
from jaxobj.splits.scan import Search
from jaxobj.splits.stats import Channels


def footprint(data: BinnedData, nodes: int, channels: Channels) -> int:
    size, rows = channels.size, len(data) // (data.shards.size if data.shards else 1)
    return footprints.of_histograms(data.layout, rows, nodes, size, channels.is_full)


def all_gains(
    kernel: Kernel,
    data: BinnedData,
    stats: Stats,
    node: Array | None,
    search: Search,
    *,
    nodes: int,
) -> tuple[Array, ...]:
    histograms = kernel.histograms(
        data.stored, data.layout, stats, node, Shape(nodes, nodes, nodes)
    )
    width, parts = data.bins - 1, []
    for _, own, candidates, _ in block_candidates(kernel, data, histograms, nodes, search):
        gain, missing_left = jax.vmap(own.gains)(candidates)
        padding = ((0, 0), (0, 0), (0, max(0, width - gain.shape[2])))
        filled = zip((gain, candidates.threshold, missing_left), (-np.inf, np.nan, 0), strict=True)
        parts.append([jnp.pad(x, padding, constant_values=fill)[..., :width] for x, fill in filled])
    order = np.argsort([feature for block in data.blocks for feature in block.features])
    return tuple(jnp.concatenate(field, axis=1)[:, order] for field in zip(*parts, strict=True))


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
