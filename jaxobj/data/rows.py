"""What a loss sees of each row besides its margin: labels, a weight and an offset."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import (
    along_rows,
    count_rows,
    float_type,
    floats,
    numbers,
    require_rows,
    row_weights,
)
from jaxobj._core.padding import padded, placed_as
from jaxobj._core.pytree import pytree, static
from jaxobj._core.types import EitherArray, Numbers, PyTree
from jaxobj.data.keys import KeyBits, as_bits, is_key
from jaxobj.kernels.base import Kernel
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.kernels.sharding import RowShards, with_rows_on

SAMPLE_SIZE = 1024
_SPREAD_ROWS = 2**14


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
        if self.weight is None:
            return values
        weight = along_rows(self.weight, values)
        return weight * jnp.where((weight > 0) | jnp.isfinite(values), values, 0)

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


def _total(kernel: Kernel, values: Array) -> Array:
    return kernel.across_devices(values.astype(kernel.wide).sum(0)).astype(values.dtype)


def _sample_points(size: int) -> np.ndarray:
    """One point in each equal part of [0, 1), jittered so that no period in the rows matters."""
    parts = np.arange(size)
    return (parts + (0.5 + parts**2 * 0.6180339887) % 1) / size


def _by_weight(kernel: Kernel, weight: Array, *, size: int) -> Array:
    running = jnp.cumsum(weight.astype(kernel.wide))
    totals, device = running[-1:], jnp.int32(0)
    if kernel.axis is not None:
        totals, device = lax.all_gather(running[-1], kernel.axis), lax.axis_index(kernel.axis)
    before = jnp.cumsum(totals)[device] - totals[device]
    passed = jnp.searchsorted(before + running, _sample_points(size) * totals.sum(), side="right")
    return kernel.across_devices(passed).astype(jnp.int32)


def _label_array(value: PyTree, name: str) -> EitherArray:
    array = numbers(value, name)
    if array.dtype.kind not in "biu":
        return floats(array, name)
    # Narrow and unsigned integers would wrap around in expressions such as `2 * y - 1`.
    wanted = jax.dtypes.canonicalize_dtype(np.int64)
    if isinstance(array, np.ndarray) and not np.can_cast(array.dtype, wanted):
        limits = np.iinfo(wanted)
        if array.min(initial=0) < limits.min or array.max(initial=0) > limits.max:
            return floats(array, name)
    return array if array.dtype == wanted else array.astype(wanted)


def require_spread(y: PyTree, weight: Array | None, name: str = "y") -> None:
    """Refuse labels that differ by little more than the working precision would move them."""
    if isinstance(y := _columns(y), Mapping) or _is_nested(y):
        for key, part in y.items() if isinstance(y, Mapping) else enumerate(y):
            if getattr(getattr(part, "dtype", None), "kind", "") not in ("i", "u"):  # not an id
                require_spread(part, weight, f"{name}[{key!r}]")
        return
    if is_key(y):
        return
    values = numbers(y, name)
    if isinstance(values, jax.Array):  # it was rounded before it came here
        return
    stride = np.s_[:: -(-len(values) // _SPREAD_ROWS)]
    values = values[stride].reshape(-1, values[0].size).astype(np.float64)
    if isinstance(weight, np.ndarray):
        values = values[weight[stride] > 0]
    for column in values.T:
        own = column[abs(column) < np.finfo(np.float32).max]
        if len(own) and 1e-13 * abs(own).max() < own.std() < 20 * (own - floats(own, name)).std():
            raise ValueError(
                f"`{name}` varies by {own.std():.2g} around {own.mean():.6g}, which float32 cannot "
                "hold. Subtract a constant from the labels, or enable float64."
            )


def _columns(y: PyTree) -> PyTree:
    """A table as an ordered dict of its columns, and anything else as it is."""
    if not hasattr(y, "columns") or isinstance(y, Mapping):
        return y
    from jaxobj.data.tables import as_table

    if (table := as_table(y, "y")) is None:
        return y
    return collections.OrderedDict((str(c.name), c.to_numpy()) for c in table.iter_columns())


def _is_nested(y: PyTree) -> bool:
    return isinstance(y, tuple) and bool(y) and not np.isscalar(y[0])


def read_labels(y: PyTree, name: str = "y") -> PyTree:
    """`y` as a pytree of arrays."""
    if isinstance(y := _columns(y), Mapping):
        kind = collections.OrderedDict if isinstance(y, collections.OrderedDict) else dict
        return kind((key, read_labels(value, f"{name}[{key!r}]")) for key, value in y.items())
    if _is_nested(y):
        parts = [read_labels(value, f"{name}[{index}]") for index, value in enumerate(y)]
        return type(y)(*parts) if hasattr(y, "_fields") else tuple(parts)
    if isinstance(y, KeyBits):
        return y
    if is_key(y) and not y.ndim:
        raise ValueError(
            f"`{name}` is one key. Give each row its own: `jax.random.split(key, rows)`."
        )
    return as_bits(y) if is_key(y) else _label_array(y, name)


def read_offset(
    given: Numbers | None, rows: int, reference: str, shape: tuple[int, ...]
) -> Array | None:
    if given is None:
        return None
    offset = floats(given, "offset")
    require_rows(offset, "offset", rows, reference)
    if offset.shape[1:] != shape:
        raise ValueError(
            f"`offset` must have the margin's shape {(rows, *shape)}, not {offset.shape}. With "
            "several outputs give each its own column, of zeros for one that should not move."
        )
    return offset


def read_rows(y: PyTree, sample_weight: Numbers | None) -> Rows:
    y = read_labels(y)
    leaves = jax.tree.leaves_with_path(y)
    if not leaves:
        raise ValueError("`y` holds no labels.")
    names = [f"y{jax.tree_util.keystr(path)}" for path, _ in leaves]
    rows = count_rows(leaves[0][1], names[0])
    for name, (_, leaf) in zip(names, leaves, strict=True):
        require_rows(leaf, name, rows, names[0])
    return Rows(y, row_weights(sample_weight, rows, "y"))
