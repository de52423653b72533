"""Sums of the rows in each node, and the weights that they give a tree of a fixed shape."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.programs import program
from jaxobj._core.status import Status, first_fault
from jaxobj.kernels.base import Kernel
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.kernels.sharding import RowShards
from jaxobj.splits.newton import Regularizers, cover, leaf_weight
from jaxobj.splits.stats import Channels, as_columns, stats_status


def _group_sums(kernel: Kernel, values: Array, leaf: Array, *, nodes: int) -> Array:
    return kernel.across_devices(kernel.group_sums(values, leaf, nodes)).astype(values.dtype)


def leaf_sums(values: Array, leaf: Array, nodes: int, shards: RowShards | None) -> Array:
    """`[nodes, channels]` sums of each row's `values` at its leaf."""
    columns = values.reshape(len(values), -1)
    return on_kernel(_group_sums, columns, leaf, nodes=nodes, shards=shards, in_rows=0)


def node_weights(
    tree: Any, leaf: Array, stats: Array, channels: Channels, rules: Regularizers,
    shards: RowShards | None,
) -> tuple[Array, Array]:  # fmt: skip
    """Each node's Newton weight, and the sums of its rows' `stats`."""
    sums = tree.subtree_sums(leaf_sums(stats, leaf, len(tree.left), shards))
    return jax.vmap(lambda own: leaf_weight(channels.unpack(own), rules))(sums), sums


@program(static_argnames="shards")
def refitted(
    tree: Any, leaf: Array, g: Array, h: Array, rules: Regularizers, shards: RowShards | None
) -> tuple[Array, Array, Status]:
    """Each node's value and cover. One that no row reaches takes its parent's value."""
    channels, nodes = Channels.of(g, h)._replace(counts_rows=True), len(tree.left)
    stats = jnp.hstack(as_columns(g, h))
    stats = jnp.hstack([stats, stats.any(1, keepdims=True).astype(g.dtype)])
    own, sums = node_weights(tree, leaf, stats, channels, rules, shards)
    parent = tree.parents()
    value = lax.fori_loop(
        0, tree.depth, lambda _, x: jnp.where(sums[:, -1:] > 0, own, x[parent]), own
    )
    status = first_fault(rules.status(channels.is_full), stats_status(g, h))
    value = status.poison(value.reshape(nodes, *g.shape[1:]))
    return value, cover(channels.unpack(sums.T), rules), status
