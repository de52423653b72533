"""`split_gains` and `best_split`: every candidate of every feature, in one call."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import along_rows, numbers, require_rows, whole_number
from jaxobj._core.memory import require_memory
from jaxobj._core.programs import program
from jaxobj._core.pytree import is_traced, pytree, static
from jaxobj._core.status import Fault, Status, first_fault, flag, flag_rows, raise_if_known
from jaxobj._core.types import EitherArray, Numbers
from jaxobj.data.binned import BinnedData
from jaxobj.data.binning import bin_features
from jaxobj.data.features import learn_features
from jaxobj.data.schema import Schema
from jaxobj.kernels.sharding import any_mesh, row_shards, with_rows_on
from jaxobj.kernels.sparse import SparseRows
from jaxobj.splits import binned, exact
from jaxobj.splits.newton import Regularizers
from jaxobj.splits.scan import Search
from jaxobj.splits.score import Score, ScoreFunction, leading, on_kernel_for, read_score
from jaxobj.splits.stats import Channels, as_columns, stats_status

_FEATURES_SHOWN = 10


class Side(NamedTuple):
    """The sums on one side of each candidate: `[features, candidates]`, then a row's shape."""

    gradient: Array
    hessian: Array


@pytree
class SplitGains:
    """`[features, candidates]` arrays. A candidate that is not allowed has gain −inf.

    Candidate 0, whose threshold is −inf, parts missing values from present ones. The candidates
    of a categorical feature send left the categories whose leaf weight is below the threshold.
    """

    gain: Array
    threshold: Array
    missing_left: Array
    left: Side
    right: Side
    status: Status
    schema: Schema | None = static(default=None)

    def __repr__(self) -> str:
        """Each feature's best candidate, the highest gain first."""
        heading = f"SplitGains(shape={np.shape(self.gain)})"
        if self.schema is None or is_traced(self) or np.ndim(self.gain) != 2:
            return heading
        gain, threshold, missing_left = map(
            np.asarray, (self.gain, self.threshold, self.missing_left)
        )
        rows: list[tuple[str, ...]] = [("feature", "gain", "threshold", "missing")]
        for feature in np.argsort(-gain.max(1), kind="stable")[:_FEATURES_SHOWN].tolist():
            at = feature, gain[feature].argmax()
            digits = 15 if self.schema.origins[feature] else 6
            cut = (
                "by category" if self.schema.categorical[feature] else f"{threshold[at]:.{digits}g}"
            )
            found = f"{gain[at]:.6g}", cut, "left" if missing_left[at] else "right"
            rows.append((self.schema.label(feature), *(found if gain[at] > -np.inf else "–––")))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        more = len(gain) - _FEATURES_SHOWN
        return "\n".join([heading, *lines, *[f"… and {more} more"] * (more > 0)])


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


def _side(sums: Array, outputs: int, shapes: tuple[tuple[int, ...], ...]) -> Side:
    return Side(*map(leading, jnp.split(sums, [outputs], axis=-1), shapes))


@program(static_argnames=("nodes", "wants_all"))
def _search(
    data: Any,
    g: Array,
    h: Array,
    node: Array | None,
    rules: Regularizers,
    score: Score | None,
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
    if (
        wants_all or score is not None
    ):  # count the rows too, since a side's other sums may all be zero
        stats = *stats, jnp.ones_like(stats[0][:, :1])
        channels = channels._replace(counts_rows=True)
    method = binned if is_binned else exact
    function = method.all_gains if wants_all else method.best
    placement = dict(shards=data.shards, in_rows=(data.row_axes(), 0, 0, None)) if is_binned else {}
    has_missing, traced = not is_binned or data.has_missing, score.traced(g, h) if score else None
    search = Search(rules, channels, has_missing, score=traced)
    footprint = method.footprint(data, nodes, channels)
    result = on_kernel_for(score)(
        function, data, stats, node, search, nodes=nodes, footprint=footprint, **placement
    )
    gain = result[0] if wants_all else result[0].gain
    status = first_fault(*statuses, flag(Fault.OVERFLOW, jnp.any(gain == jnp.inf)))
    result = status.poison(result if node is not None else jax.tree.map(lambda x: x[0], result))
    if wants_all:
        shapes = (g.shape[1:], h.shape[1:]) if score is None else score.shapes
        left, right = (_side(sums, channels.outputs, shapes) for sums in result[3:])
        return SplitGains(result.gain, result.threshold, result.missing_left, left, right, status)
    choice, categories = result
    weights = leading(choice.weight, (score.shapes[0] if score else g.shape[1:]))
    weights = jnp.moveaxis(weights, int(node is not None), 0)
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
    if isinstance(values, SparseRows) or any(schema.categorical) or row_shards(values):
        raise ValueError(
            "The exact search takes no categories, and no sparse or sharded rows. Pass `max_bins`."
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
    if node.dtype.itemsize >= 4:  # so that none wraps round
        node = node.clip(-(node.dtype.kind == "i"), 2**24)
    return node.astype(np.int32), whole_number(num_nodes, "num_nodes", 1, 2**24)


def _run(
    X: Numbers | BinnedData,
    gradient: Numbers,
    hessian: Numbers,
    max_bins: int | None,
    node: Numbers | None,
    num_nodes: int | None,
    rules: Regularizers,
    function: ScoreFunction | None,
    *,
    wants_all: bool,
) -> Any:
    data, schema = _read_features(X, max_bins)
    score, g, h = read_score(function, gradient, hessian)
    require_rows(g, "gradient", len(data), "X")
    node, nodes = _read_nodes(node, num_nodes, len(data))
    if isinstance(data, BinnedData):
        g, h, node = with_rows_on(data.shards, (g, h, node))
        needed = 20 * nodes * data.layout.size * Channels.of(g, h).size
    else:
        needed = (9 + 8 * Channels.of(g, h).size) * nodes * data.size * wants_all
    require_memory(needed, "The search", "Lower `num_nodes`, or pass a low `max_bins`.")
    result = _search(data, g, h, node, rules, score, nodes, wants_all)
    raise_if_known(result.status)
    feature = np.arange(len(schema))[:, None] if wants_all else result.feature
    result = dataclasses.replace(result, threshold=schema.to_user_units(result.threshold, feature))
    return dataclasses.replace(result, schema=schema) if wants_all else result


@any_mesh
def split_gains(
    X: Numbers | BinnedData,
    gradient: Numbers,
    hessian: Numbers,
    *,
    max_bins: int | None = None,
    node: Numbers | None = None,
    num_nodes: int | None = None,
    score: ScoreFunction | None = None,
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

    `score(G, H)` is a scalar function of a node's sums of the two arrays, which may then be any.
    A gain is half of what it rises by, less `gamma`.
    """
    rules = Regularizers.of(reg_lambda, gamma, reg_alpha, max_delta_step, min_child_weight)
    return _run(X, gradient, hessian, max_bins, node, num_nodes, rules, score, wants_all=True)


@any_mesh
def best_split(
    X: Numbers | BinnedData,
    gradient: Numbers,
    hessian: Numbers,
    *,
    max_bins: int | None = None,
    node: Numbers | None = None,
    num_nodes: int | None = None,
    score: ScoreFunction | None = None,
    reg_lambda: ArrayLike = 1.0,
    gamma: ArrayLike = 0.0,
    reg_alpha: ArrayLike = 0.0,
    max_delta_step: ArrayLike = 0.0,
    min_child_weight: ArrayLike = 0.0,
) -> Split:
    """The best of `split_gains`. Ties go to the lowest feature, then the lowest threshold."""
    rules = Regularizers.of(reg_lambda, gamma, reg_alpha, max_delta_step, min_child_weight)
    return _run(X, gradient, hessian, max_bins, node, num_nodes, rules, score, wants_all=False)
