"""`split_gains` and `best_split`: every candidate of every feature, in one call."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import along_rows, numbers, require_rows, whole_number
from jaxobj._core.memory import require_memory
from jaxobj._core.programs import program
from jaxobj._core.pytree import pytree
from jaxobj._core.status import Fault, Status, first_fault, flag, flag_rows, raise_if_known
from jaxobj._core.types import EitherArray, Numbers
from jaxobj.data.binning import BinnedData, bin_features
from jaxobj.data.features import learn_features
from jaxobj.data.schema import Schema
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.kernels.sharding import any_mesh, row_shards, with_rows_on
from jaxobj.splits import binned, exact
from jaxobj.splits.newton import Regularizers
from jaxobj.splits.scan import Search
from jaxobj.splits.stats import Channels, as_columns, read_stats, stats_status


@pytree
class SplitGains:
    """`[features, candidates]` arrays. A candidate that is not allowed has gain −inf.

    Candidate 0, whose threshold is −inf, parts missing values from present ones. The candidates
    of a categorical feature send left the categories whose leaf weight is below the threshold.
    """

    gain: Array
    threshold: Array
    missing_left: Array
    status: Status


@pytree
class Split:
    """`x[feature] < threshold` goes left. Without a positive gain, `found` is false.

    For a categorical feature the threshold is NaN, and code `c` goes left if `left_categories[c]`.
    """

    found: Array
    feature: Array
    threshold: Array
    missing_left: Array
    gain: Array
    left_weight: Array
    right_weight: Array
    left_categories: Array
    status: Status


@program(static_argnames=("nodes", "wants_all"))
def _search(
    data: Any,
    g: Array,
    h: Array,
    node: Array | None,
    rules: Regularizers,
    nodes: int,
    wants_all: bool,
) -> SplitGains | Split:
    channels, is_binned = Channels.of(g, h), isinstance(data, BinnedData)
    statuses = [rules.status(channels.is_full), *([data.status] if is_binned else [])]
    if node is not None:
        statuses.append(flag_rows(Fault.NODE, node >= nodes))
        g, h = (jnp.where(along_rows(node >= 0, x), x, 0) for x in (g, h))
    statuses.append(stats_status(g, h))
    stats = as_columns(g, h)
    if wants_all:  # count the rows too, since a side's other sums may all be zero
        stats = *stats, jnp.ones_like(stats[0][:, :1])
        channels = channels._replace(counts_rows=True)
    method = binned if is_binned else exact
    function = method.all_gains if wants_all else method.best
    placement = dict(shards=data.shards, in_rows=(data.row_axes(), 0, 0, None)) if is_binned else {}
    search = Search(rules, channels, has_missing=not is_binned or data.has_missing)
    footprint = method.footprint(data, nodes, channels)
    result = on_kernel(
        function, data, stats, node, search, nodes=nodes, footprint=footprint, **placement
    )
    gain = result[0] if wants_all else result[0].gain
    status = first_fault(*statuses, flag(Fault.OVERFLOW, jnp.any(gain == jnp.inf)))
    result = status.poison(result if node is not None else jax.tree.map(lambda x: x[0], result))
    if wants_all:
        return SplitGains(result[0], result[1], result[2], status)
    choice, categories = result
    weights = jnp.moveaxis(
        choice.weight if g.ndim == 2 else choice.weight[..., 0], int(node is not None), 0
    )
    return Split(
        choice.gain > 0, choice.feature, choice.threshold, choice.missing_left, choice.gain,
        weights[0], weights[1], categories, status,
    )  # fmt: skip


def _read_features(
    X: Numbers | BinnedData, max_bins: int | None
) -> tuple[Array | BinnedData, Schema]:
    if not isinstance(X, BinnedData) and max_bins is not None:
        X = bin_features(X, max_bins=max_bins)
    if isinstance(X, BinnedData):
        return X.anonymous(), X.schema
    values, schema = learn_features(X, None, None)
    if any(schema.categorical) or row_shards(values):
        raise ValueError(
            "The exact search takes neither categorical columns nor sharded rows. Pass `max_bins`."
        )
    return schema.to_working(values), schema


def _read_nodes(
    node: Numbers | None, num_nodes: int | None, rows: int
) -> tuple[EitherArray | None, int]:
    if (node is None) != (num_nodes is None):
        raise ValueError("Pass `node` and `num_nodes` together.")
    if node is None:
        return None, 1
    node = numbers(node, "node")
    require_rows(node, "node", rows, "X")
    if node.ndim != 1 or node.dtype.kind not in "biu":
        raise TypeError(f"`node` must be one integer for each row, not {node.dtype}{node.shape}.")
    return node.astype(np.int32), whole_number(num_nodes, "num_nodes", 1, 2**24)


def _run(
    X: Numbers | BinnedData,
    gradient: Numbers,
    hessian: Numbers,
    max_bins: int | None,
    node: Numbers | None,
    num_nodes: int | None,
    rules: Regularizers,
    *,
    wants_all: bool,
) -> Any:
    data, schema = _read_features(X, max_bins)
    g, h = read_stats(gradient, hessian)
    require_rows(g, "gradient", len(data), "X")
    node, nodes = _read_nodes(node, num_nodes, len(data))
    if isinstance(data, BinnedData):
        g, h, node = with_rows_on(data.shards, (g, h, node))
        needed = 20 * nodes * data.layout.size * Channels.of(g, h).size
    else:
        needed = 9 * nodes * data.size * wants_all
    require_memory(needed, "The search", "Lower `num_nodes`, or pass a low `max_bins`.")
    result = _search(data, g, h, node, rules, nodes, wants_all)
    raise_if_known(result.status)
    feature = np.arange(len(schema))[:, None] if wants_all else result.feature
    return dataclasses.replace(result, threshold=schema.to_user_units(result.threshold, feature))


@any_mesh
def split_gains(
    X: Numbers | BinnedData,
    gradient: Numbers,
    hessian: Numbers,
    *,
    max_bins: int | None = None,
    node: Numbers | None = None,
    num_nodes: int | None = None,
    reg_lambda: ArrayLike = 1.0,
    gamma: ArrayLike = 0.0,
    reg_alpha: ArrayLike = 0.0,
    max_delta_step: ArrayLike = 0.0,
    min_child_weight: ArrayLike = 0.0,
) -> SplitGains:
    """The gain of every candidate split of every feature.

    `X` is an array, a table or `BinnedData`. Unless it is binned, or `max_bins` is given, there
    is a candidate between every two distinct values. `node` gives each row's node, below
    `num_nodes` (negative: no node), and adds a leading axis to the results.
    """
    rules = Regularizers.of(reg_lambda, gamma, reg_alpha, max_delta_step, min_child_weight)
    return _run(X, gradient, hessian, max_bins, node, num_nodes, rules, wants_all=True)


@any_mesh
def best_split(
    X: Numbers | BinnedData,
    gradient: Numbers,
    hessian: Numbers,
    *,
    max_bins: int | None = None,
    node: Numbers | None = None,
    num_nodes: int | None = None,
    reg_lambda: ArrayLike = 1.0,
    gamma: ArrayLike = 0.0,
    reg_alpha: ArrayLike = 0.0,
    max_delta_step: ArrayLike = 0.0,
    min_child_weight: ArrayLike = 0.0,
) -> Split:
    """The best of `split_gains`. Ties go to the lowest feature, then the lowest threshold."""
    rules = Regularizers.of(reg_lambda, gamma, reg_alpha, max_delta_step, min_child_weight)
    return _run(X, gradient, hessian, max_bins, node, num_nodes, rules, wants_all=False)
