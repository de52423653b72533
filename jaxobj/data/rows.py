"""What a loss sees of each row besides its margin: labels, a weight and an offset."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import (
    along_rows,
    float_type,
)
from jaxobj._core.padding import padded
from jaxobj._core.placement import placed_as
from jaxobj._core.pytree import pytree, static
from jaxobj._core.types import PyTree
from jaxobj.kernels.base import Kernel
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.kernels.sharding import RowShards, with_rows_on

SAMPLE_SIZE = 1024


@pytree
class Rows:
    y: PyTree
    weight: Array | None = None
    offset: Array | None = None
    shards: RowShards | None = static(default=None)

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.y)[0])

    def padded(self, size: int) -> Self:
        """Known rows, followed by copies of weight 0."""
        count = len(self)
        weight: Any = np.ones(count) if self.weight is None else jax.device_get(self.weight)
        weight = np.pad(weight.astype(float_type()), (0, size - count))
        y, offset = padded((self.y, self.offset), size)
        return dataclasses.replace(self, y=y, weight=placed_as(self.weight, weight), offset=offset)

    def shifted(self, margin: Array) -> Array:
        return margin if self.offset is None else margin + self.offset

    def margin(self, intercept: Array, trees: Array) -> Array:
        """Training and prediction both add in this order, so that they round alike."""
        return self.shifted(trees + intercept[None])

    def at_constant(self, value: Array) -> Array:
        margin = jnp.broadcast_to(value, (len(self), *value.shape))
        return self.shifted(with_rows_on(self.shards, margin))

    def weighted(self, values: Array) -> Array:
        """`values` times the weights. Weight 0 gives 0, whatever the value."""
        return values if self.weight is None else times(along_rows(self.weight, values), values)

    def mean_of_weighted(self, values: Array) -> Array:
        """Rows of weight 0 must not show. Without any, a quick sum does for what is reported."""
        if self.weight is None:
            return values.sum(0) / float(len(values))
        return self.total(values) / self.total_weight()

    def mean(self, values: Array) -> Array:
        return self.mean_of_weighted(self.weighted(values))

    def unweighted(self, values: Array) -> Array:
        """Weighted `values`, as they were. Weight 0 leaves 0."""
        if self.weight is None:
            return values
        return values / along_rows(jnp.where(self.weight > 0, self.weight, 1), values)

    def only(self, drawn: Array | None) -> Self:
        """With weight 0 for the rows where `drawn` is 0."""
        if drawn is None:
            return self
        return dataclasses.replace(
            self, weight=drawn if self.weight is None else drawn * self.weight
        )

    def total(self, values: Array) -> Array:
        """The sum over rows, so exact that neither their order nor rows of 0 among them show."""
        return on_kernel(_total, values, shards=self.shards, in_rows=0)

    def total_weight(self) -> Array:
        if self.weight is None:
            # XLA would multiply by a constant's reciprocal, which rounds otherwise.
            return lax.optimization_barrier(jnp.asarray(len(self), float_type()))
        total = self.total(self.weight)
        return jnp.where(total > 0, total, 1)

    def counts(self) -> Array:
        """1 for each row of positive weight, and 0 for the others."""
        return (self.weighted(jnp.ones(len(self))) > 0).astype(jnp.int32)

    def places(self) -> Array:
        """Each row's position among those that count, from 1."""
        return on_kernel(_running_total, self.counts(), shards=self.shards, in_rows=0, out_rows=0)

    def sample_index(self, size: int = SAMPLE_SIZE) -> Array:
        """Rows that stand for all of them. Each is drawn as often as its weight says."""
        points = _sample_points(size)
        if self.weight is None:
            return jnp.asarray(points * len(self), jnp.int32)
        weight = lax.stop_gradient(self.weight)
        return on_kernel(_by_weight, weight, size=size, shards=self.shards, in_rows=0)

    def sample(self) -> "Rows":
        index = self.sample_index()
        return jax.tree.map(lambda x: x[index], Rows(self.y, None, self.offset))


def times(weight: Array, values: Array) -> Array:
    return weight * jnp.where((weight > 0) | jnp.isfinite(values), values, 0)


def _total(kernel: Kernel, values: Array) -> Array:
    return kernel.across_devices(values.astype(kernel.wide).sum(0)).astype(values.dtype)


def _sample_points(size: int) -> np.ndarray:
    """One point in each equal part of [0, 1), jittered so that no period in the rows matters."""
    parts = np.arange(size)
    return (parts + (0.5 + parts**2 * 0.6180339887) % 1) / size


def _running_total(kernel: Kernel, values: Array) -> Array:
    running = jnp.cumsum(values, dtype=values.dtype)
    if kernel.axis is None:
        return running
    totals = lax.all_gather(running[-1], kernel.axis)
    return running + (jnp.cumsum(totals, dtype=values.dtype) - totals)[lax.axis_index(kernel.axis)]


def _by_weight(kernel: Kernel, weight: Array, *, size: int) -> Array:
    running = _running_total(kernel, weight.astype(kernel.wide))
    total = running[-1] if kernel.axis is None else lax.pmax(running[-1], kernel.axis)
    passed = jnp.searchsorted(running, _sample_points(size) * total, side="right")
    return kernel.across_devices(passed).astype(jnp.int32)
