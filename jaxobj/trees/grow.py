"""`grow_tree`: one tree from gradients and Hessians."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxobj._core.arrays import require_rows, whole_number
from jaxobj._core.control import with_tangent_of
from jaxobj._core.memory import require_memory
from jaxobj._core.status import Fault, first_fault, flag, raise_if_known
from jaxobj._core.types import Columns, Monotone, Numbers
from jaxobj.data.binning import BinnedData, bin_features
from jaxobj.kernels.base import Kernel
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.kernels.sharding import RowShards, any_mesh, with_rows_on
from jaxobj.splits.binned import footprint
from jaxobj.splits.newton import Regularizers, leaf_weight
from jaxobj.splits.scan import Search
from jaxobj.splits.stats import Channels, Stats, as_columns, read_stats, stats_status
from jaxobj.trees.growth import Sizes, grow
from jaxobj.trees.monotone import constrain, read_monotone
from jaxobj.trees.tree import Tree

MAX_DEPTH = 24


def as_binned(
    X: Numbers | BinnedData,
    max_bins: int | None,
    categorical: Columns | None,
    sample_weight: Numbers | None = None,
) -> BinnedData:
    if not isinstance(X, BinnedData):
        return bin_features(
            X,
            max_bins=256 if max_bins is None else max_bins,
            categorical=categorical,
            sample_weight=sample_weight,
        )
    if categorical is not None or max_bins is not None:
        raise ValueError(
            "`X` is binned already. Pass `max_bins` and `categorical` to `bin_features`."
        )
    return X


def read_depth(max_depth: int, data: BinnedData, channels: Channels) -> int:
    depth = whole_number(max_depth, "max_depth", 1, MAX_DEPTH)
    sizes, is_cpu = Sizes.of(depth, len(data)), jax.default_backend() == "cpu"
    require_memory(
        sizes.bytes(data, channels.size) if is_cpu else footprint(data, sizes.width, channels),
        f"The histograms for depth {depth}, {data.layout.size} bins and {channels.outputs} outputs",
        f"Lower `max_depth` or `max_bins`{', or use a diagonal Hessian' * channels.is_full}.",
    )
    return depth


def _group_sums(kernel: Kernel, values: Array, leaf: Array, *, nodes: int) -> Array:
    return kernel.group_sums(values, leaf, nodes).astype(values.dtype)


def leaf_sums(values: Array, leaf: Array, nodes: int, shards: RowShards | None) -> Array:
    """`[nodes, channels]` sums of each row's `values` at its leaf."""
    columns = values.reshape(len(values), -1)
    return on_kernel(_group_sums, columns, leaf, nodes=nodes, shards=shards, in_rows=0)


def _newton_weights(
    shards: RowShards | None, tree: Tree, leaf: Array, stats: Stats, search: Search
) -> Array:
    """What growth computes for a fixed structure, in a form that can be differentiated."""
    sums = tree.subtree_sums(
        leaf_sums(jnp.concatenate(stats, axis=1), leaf, len(tree.left), shards)
    )
    weight = jax.vmap(lambda own: leaf_weight(search.channels.unpack(own), search.rules))(sums)
    return weight if search.monotone is None else constrain(tree, weight, search.monotone)


def grow_on(
    data: BinnedData, g: Array, h: Array, rules: Regularizers, depth: int, *,
    counts: Array | None = None, monotone: Array | None = None, is_usable: Array | None = None,
    luck: Array | None = None,
) -> tuple[Tree, Array]:  # fmt: skip
    """A tree with `[nodes, outputs]` Newton weights, and each row's leaf. Nothing is checked."""
    sizes, channels, stats = Sizes.of(depth, len(data)), Channels.of(g, h), as_columns(g, h)
    search = Search(
        rules, channels, data.has_missing, monotone=monotone, is_usable=is_usable, luck=luck
    )
    tree, leaf = on_kernel(
        grow, *lax.stop_gradient((data, stats, counts, search)), sizes=sizes,
        shards=data.shards, in_rows=(data.row_axes(), 0, 0, None), out_rows=(None, 0),
        footprint=footprint(data, sizes.width, channels),
    )  # fmt: skip
    weights = functools.partial(_newton_weights, data.shards)
    value = with_tangent_of(weights, tree.value, tree, leaf, stats, search)
    return dataclasses.replace(tree, value=value), leaf


@functools.partial(jax.jit, static_argnames="depth")
def _grow_tree(
    data: BinnedData, g: Array, h: Array, rules: Regularizers, monotone: Array | None, depth: int
) -> Tree:
    tree, _ = grow_on(data, g, h, rules, depth, monotone=monotone)
    overflow = flag(Fault.OVERFLOW, jnp.any(tree.gain == jnp.inf))
    status = first_fault(data.status, rules.status(h.ndim == 3), stats_status(g, h), overflow)
    value = status.poison(tree.value.reshape(-1, *g.shape[1:]))
    return dataclasses.replace(tree, value=value, status=status)


@any_mesh
def grow_tree(
    X: Numbers | BinnedData,
    gradient: Numbers,
    hessian: Numbers,
    *,
    max_depth: int = 6,
    max_bins: int | None = None,
    categorical: Columns | None = None,
    monotone: Monotone | None = None,
    reg_lambda: ArrayLike = 1.0,
    gamma: ArrayLike = 0.0,
    reg_alpha: ArrayLike = 0.0,
    max_delta_step: ArrayLike = 0.0,
    min_child_weight: ArrayLike = 1.0,
) -> Tree:
    """Grow one tree, level by level, whose leaves hold Newton weights.

    `X` is `BinnedData`, or is binned with `max_bins` (256 if None) and `categorical`. `monotone`
    gives −1, 0 or 1 for each feature, as a sequence or as a dict by name or position.
    """
    data = as_binned(X, max_bins, categorical)
    g, h = with_rows_on(data.shards, read_stats(gradient, hessian))
    require_rows(g, "gradient", len(data), "X")
    rules = Regularizers.of(reg_lambda, gamma, reg_alpha, max_delta_step, min_child_weight)
    signs = read_monotone(monotone, data.schema, h.ndim == 3)
    tree = _grow_tree(
        data.anonymous(), g, h, rules, signs, read_depth(max_depth, data, Channels.of(g, h))
    )
    raise_if_known(tree.status)
    return dataclasses.replace(tree, schema=data.schema)
