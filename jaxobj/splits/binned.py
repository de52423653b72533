"""The search between bins, for given nodes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.data.binning import BinnedData
from jaxobj.kernels.base import Histograms, Kernel
from jaxobj.kernels.gpu import footprints
from jaxobj.splits.candidates import (
    block_candidates,
    describe_binned,
    pick_binned,
)
from jaxobj.splits.scan import Choice, Search
from jaxobj.splits.stats import Channels, Stats


def footprint(data: BinnedData, nodes: int, channels: Channels, counts_rows: bool = False) -> int:
    size, rows = channels.size + counts_rows, len(data) // (data.shards.size if data.shards else 1)
    return footprints.of_histograms(data.layout, rows, nodes, size, channels.is_full)


def _histograms(
    kernel: Kernel, data: BinnedData, stats: Stats, node: Array | None, nodes: int
) -> Histograms:
    return kernel.histograms(
        data.stored, data.layout, stats, node, roots=nodes, width=nodes, nodes=nodes
    )


def all_gains(
    kernel: Kernel,
    data: BinnedData,
    stats: Stats,
    node: Array | None,
    search: Search,
    *,
    nodes: int,
) -> tuple[Array, ...]:
    histograms, parts = _histograms(kernel, data, stats, node, nodes), []
    width = data.bins - 1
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
    histograms = _histograms(kernel, data, stats, node, nodes)
    picks = pick_binned(kernel, data, histograms, nodes, search)
    choice, goes_left = describe_binned(data, search, *picks)
    categories = goes_left[:, 1:] if data.is_categorical.any() else goes_left[:, :0]
    return choice, categories & jnp.isnan(choice.threshold)[:, None]
