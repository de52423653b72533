"""What a tree's shape and splits are held to, besides the regularisers."""

import dataclasses
from collections.abc import Iterable
from numbers import Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import scalar, whole_number
from jaxobj._core.memory import require_memory
from jaxobj._core.pytree import pytree, static
from jaxobj._core.status import Fault, Status, first_fault, flag
from jaxobj._core.types import Interactions
from jaxobj.data.binned import BinnedData
from jaxobj.data.schema import Schema, column_position
from jaxobj.splits.binned import growth_bytes
from jaxobj.splits.stats import Channels
from jaxobj.trees.monotone import read_monotone
from jaxobj.trees.options import Growth

MAX_DEPTH = 24  # level by level
MAX_LEAVES = 2**17
_USUAL_DEPTH = 6


class Sizes(NamedTuple):
    """Room for the largest tree that the limits and the number of rows allow."""

    depth: int
    leaves: int
    is_best_first: bool

    @property
    def nodes(self) -> int:
        return 2 * self.leaves - 1

    @property
    def width(self) -> int:
        """The most nodes that are searched together."""
        return 2 if self.is_best_first else min(2 ** (self.depth - 1), self.leaves)

    @property
    def kept(self) -> int:
        """The most nodes whose sums are needed at a time."""
        return self.leaves if self.is_best_first else self.width


@pytree
class Limits:
    sizes: Sizes = static()
    min_rows: Array | None = None
    monotone: Array | None = None  # [features]: −1, 0 or 1
    groups: Array | None = None  # [groups, features]: those that may meet on a path
    node_share: Array | None = None  # a feature's chance to be drawn for a node
    depth: Array | None = None  # if `sizes` has room for more; only a CPU heeds it
    is_usable: Array | None = None  # [features]: those that vary, if some are drawn
    # The rest differs from tree to tree.
    seed: Array | None = None  # for the nodes' draws
    luck: Array | None = None  # see `Search`
    # For each column after the features, the feature that it stands for.
    stand_ins: tuple[int, ...] = static(default=())

    def status(self) -> Status:
        rows, share = self.min_rows, self.node_share
        return first_fault(
            flag(Fault.MIN_CHILD_ROWS, rows is not None and ~((rows >= 0) & (rows % 1 == 0))),
            flag(Fault.COLSAMPLE_NODE, share is not None and ~((share > 0) & (share <= 1))),
        )

    def drawn_by(self, key: Array | None) -> "Limits":
        if self.node_share is None or key is None:
            return self
        return dataclasses.replace(self, seed=jax.random.bits(key, dtype=jnp.uint32))

    def sources(self, columns: int) -> np.ndarray:
        """The feature of each column."""
        return np.r_[: columns - len(self.stand_ins), self.stand_ins].astype(np.int32)


def first_share(is_open: Array, order: Array, share: Array) -> Array:
    """That share of the open features, and at least one."""
    order = jnp.where(is_open, order, order.max())
    wanted = jnp.maximum(1, jnp.round(share * is_open.sum().astype(share.dtype))).astype(jnp.int32)
    return is_open & (order <= jnp.sort(order)[wanted - 1])


def read_share(share: ArrayLike | None, name: str) -> Array | None:
    is_whole = share is None or (isinstance(share, Real) and share == 1)
    return None if is_whole else scalar(share, name)


def read_key(key: object, **shares: Array | None) -> Array | None:
    """None, unless one of the `shares` is to be drawn."""
    if not (names := [name for name, share in shares.items() if share is not None]):
        return None
    if key is None:
        raise ValueError(f"`{names[0]}` needs `key=`, such as `jax.random.key(0)`.")
    if not isinstance(key, int | np.integer | np.ndarray | jax.Array):
        raise TypeError(f"`key` must be a JAX key or an integer seed, not {key!r}.")
    is_seed = not np.ndim(key) and jnp.issubdtype(getattr(key, "dtype", int), np.integer)
    return jax.random.key(key) if is_seed else jnp.asarray(key)


def _read_sizes(max_depth: int | None, max_leaves: int | None, rows: int) -> Sizes:
    most = 2 ** max(1, (rows - 1).bit_length())
    if max_leaves is None:
        depth = _USUAL_DEPTH if max_depth is None else max_depth
        depth = whole_number(depth, "max_depth", 1, MAX_DEPTH)
        return Sizes(depth, min(2**depth, most), False)
    leaves = min(whole_number(max_leaves, "max_leaves", 2, MAX_LEAVES), most)
    depth = leaves if max_depth is None else whole_number(max_depth, "max_depth", 1, MAX_LEAVES)
    return Sizes(min(depth, leaves - 1), min(leaves, 2**depth), True)


def _read_groups(interactions: Interactions | None, schema: Schema) -> Array | None:
    def is_list(value: object) -> bool:
        is_iterable = isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0
        return is_iterable and not isinstance(value, str | dict)

    if interactions is None:
        return None
    if not (given := list(interactions) if is_list(interactions) else [interactions]):
        return None
    groups = np.zeros((len(given), len(schema)), bool)
    for group, keys in zip(groups, given, strict=True):
        if not is_list(keys) or not is_list(interactions):
            raise TypeError(
                "`interactions` must be a list of lists of columns, such as "
                f"[['age', 'sex'], ['income']]; got {interactions!r}."
            )
        group[[column_position(k, schema.names, len(schema), "interactions") for k in keys]] = True
    return jax.device_put(groups)


def read_limits(
    data: BinnedData, channels: Channels, growth: Growth, *, draws_for_trees: bool = False,
    has_score: bool = False,
) -> Limits:  # fmt: skip
    sizes, min_rows = (
        _read_sizes(growth.max_depth, growth.max_leaves, len(data)),
        growth.min_child_rows,
    )
    counts_rows = not (isinstance(min_rows, int) and min_rows in (0, 1))
    channels, option = channels._replace(counts_rows=counts_rows or has_score), "max_depth"
    shape = f"depth {sizes.depth}"
    if sizes.is_best_first:
        option, shape = "max_leaves", f"{sizes.leaves} leaves"
    require_memory(
        growth_bytes(data, sizes.kept, sizes.width, channels, has_score),
        f"The histograms for {shape}, {data.layout.size} bins and {channels.outputs} outputs",
        f"Lower `{option}` or `max_bins`{', or use a diagonal Hessian' * channels.is_full}.",
    )
    node_share = read_share(growth.colsample_node, "colsample_node")
    return Limits(
        sizes,
        scalar(min_rows, "min_child_rows") if counts_rows else None,
        read_monotone(growth.monotone, data.schema, channels.is_full),
        _read_groups(growth.interactions, data.schema),
        node_share,
        is_usable=data.varying() if draws_for_trees or node_share is not None else None,
    )
