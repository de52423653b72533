"""The search between every two distinct values, for given nodes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj.kernels.arrays import Choice, Stats
from jaxobj.kernels.base import Kernel, first_maximum
from jaxobj.kernels.gpu import footprints
from jaxobj.splits.candidates import (
    sorted_candidates,
)
from jaxobj.splits.scan import Candidates, Gains, Search
from jaxobj.splits.stats import Channels

_SORTED_TOGETHER = 2**21  # cells


def footprint(X: Array, nodes: int, channels: Channels) -> int:
    cells = min(X.size, max(2 * len(X), _SORTED_TOGETHER))
    return footprints.of_sorting(cells, channels.size) + (16 + 16 * channels.size) * nodes * X.size


def _each_group[T](
    kernel: Kernel,
    X: Array,
    stats: Stats,
    node: Array | None,
    nodes: int,
    action: Callable[[Candidates], T],
) -> tuple[T, Array]:
    """`action(candidates)` for `[nodes, groups]` of features, and each group's first feature."""
    rows, features = X.shape
    groups = -(-features // max(2, _SORTED_TOGETHER // rows))
    size = -(-features // groups)
    columns = jnp.pad(X.T, ((0, groups * size - features), (0, 0)), constant_values=jnp.nan)
    joined = jnp.concatenate([column.T for column in stats])

    def in_node(index: Array) -> T:
        is_member = jnp.full((1, rows), True) if node is None else (node == index)[None]
        own = jnp.where(is_member, joined, 0)
        return lax.map(
            lambda keys: action(
                sorted_candidates(kernel, jnp.where(is_member, keys, jnp.nan), own)
            ),
            columns.reshape(groups, size, rows),
        )

    return lax.map(in_node, jnp.arange(nodes)), size * jnp.arange(groups, dtype=jnp.int32)


def all_gains(
    kernel: Kernel, X: Array, stats: Stats, node: Array | None, search: Search, *, nodes: int
) -> Gains:
    def action(candidates: Candidates) -> Gains:
        return Gains(*(field[:, :-1] for field in search.all_of(candidates)))

    fields, _ = _each_group(kernel, X, stats, node, nodes, action)
    return Gains(*(x.reshape(nodes, -1, *x.shape[3:])[:, : X.shape[1]] for x in fields))


def best(
    kernel: Kernel, X: Array, stats: Stats, node: Array | None, search: Search, *, nodes: int
) -> tuple[Choice, Array]:
    found, firsts = _each_group(kernel, X, stats, node, nodes, lambda own: search.best(own, kernel))
    found = found._replace(feature=found.feature + firsts[None])
    picks = jax.vmap(lambda own: jax.tree.map(lambda x: x[first_maximum(own.gain)], own))(found)
    return jax.vmap(search.describe)(picks), jnp.zeros((nodes, 0), bool)
