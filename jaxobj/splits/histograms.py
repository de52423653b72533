"""`histograms`: the sums that every binned search starts from."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.arrays import floats, require_rows
from jaxobj._core.memory import require_memory
from jaxobj._core.programs import program
from jaxobj._core.status import Fault, Status, first_fault, flag_non_finite, settle
from jaxobj._core.types import Numbers
from jaxobj.data.binned import BinnedData
from jaxobj.kernels.base import Kernel
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.kernels.sharding import any_mesh, with_rows_on
from jaxobj.splits.binned import by_feature, footprint
from jaxobj.splits.nodes import sums_by_node
from jaxobj.splits.stats import Channels


def _sums(kernel: Kernel, data: BinnedData, values: Array) -> Array:
    stats = values, jnp.zeros_like(values[:, :1])  # kernels add at least two channels
    found = sums_by_node(kernel, data, stats, None, 1)
    parts = []
    for index, block in enumerate(data.blocks):
        sums = jnp.diff(found.running(1, index)[0, :-1], prepend=0).astype(values.dtype)
        padding = (0, 0), (0, data.bins - block.width), (0, 0)
        parts.append(jnp.pad(jnp.moveaxis(sums, 0, 2), padding))
    return by_feature(data, parts, axis=0)


@program
def _histograms(data: BinnedData, stats: Array) -> tuple[Array, Status]:
    values = stats.reshape(len(stats), -1)
    sums = on_kernel(
        _sums, data, values, shards=data.shards, in_rows=(data.row_axes(), 0),
        footprint=footprint(data, 1, Channels(values.shape[1], False)),
    )  # fmt: skip
    status = first_fault(data.status, flag_non_finite(Fault.STATS, stats))
    return sums.reshape(*sums.shape[:2], *stats.shape[1:]), status


@any_mesh
def histograms(binned: BinnedData, stats: Numbers) -> Array:
    """`[features, bins, …]`: the sum of `[rows, …]` values over the rows in each bin.

    Bin `b` holds the rows whose code is `b`, so bin 0 holds the missing values.
    """
    if not isinstance(binned, BinnedData):
        raise TypeError("`histograms` needs bins. Pass `jaxobj.bin_features(X)`.")
    values = floats(stats, "stats")
    require_rows(values, "stats", len(binned), "binned")
    needed = 40 * binned.shape[1] * binned.bins * int(np.prod(values.shape[1:]))
    require_memory(needed, "The histograms", "Pass fewer columns, or a lower `max_bins`.")
    return settle(*_histograms(binned.anonymous(), with_rows_on(binned.shards, values)))
