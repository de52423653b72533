"""Scoring held-out rows after each round."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import require_rows
from jaxobj._core.control import only_if
from jaxobj._core.programs import program
from jaxobj._core.pytree import is_traced, pytree, static
from jaxobj._core.status import Fault, Status, first_fault, flag
from jaxobj._core.types import Labels, Numbers
from jaxobj.data.binned import BinnedData
from jaxobj.data.extending import room_for_rows, with_spare_values
from jaxobj.data.features import as_values, match_features
from jaxobj.data.rows import Rows
from jaxobj.kernels.sharding import RowShards, row_shards, with_rows_on
from jaxobj.kernels.sparse import Values
from jaxobj.losses import LossLike, as_metric
from jaxobj.objectives.metric import Metric, identified_metric, score_of
from jaxobj.objectives.objective import Objective
from jaxobj.objectives.rowwise import RowLoss

HeldOut = (
    tuple[Numbers | BinnedData, Labels] | tuple[Numbers | BinnedData, Labels, Mapping[str, Numbers]]
)
type OneMetric = LossLike | Metric
type Metrics = OneMetric | Sequence[OneMetric] | Mapping[str, OneMetric]


@pytree
class Scorer:
    """A metric, and the held-out rows as it reads them."""

    rows: Rows
    metric: Metric
    is_of_the_loss: bool = static()  # and so takes any parameters that are learnt

    @property
    def sees_all(self) -> bool:
        return bool(self.metric.function) or not self.metric.objective.is_rowwise


@pytree
class Validation:
    values: Values
    scorers: tuple[Scorer, ...]  # the first one decides
    names: tuple[str, ...] = static()  # if `metric` was a list or a dict

    @property
    def rows(self) -> Rows:
        return self.scorers[0].rows

    @property
    def metric(self) -> Metric:
        return self.scorers[0].metric

    def with_metrics(self, change: Callable[[Scorer], Metric]) -> "Validation":
        scorers = tuple(dataclasses.replace(x, metric=change(x)) for x in self.scorers)
        return dataclasses.replace(self, scorers=scorers)

    def with_rows(self, rows: Iterable[Rows]) -> "Validation":
        pairs = zip(self.scorers, rows, strict=True)
        scorers = tuple(dataclasses.replace(scorer, rows=own) for scorer, own in pairs)
        return dataclasses.replace(self, scorers=scorers)

    def identified(self, shape: tuple[int, ...]) -> "Validation":
        return self.with_metrics(lambda x: identified_metric(x.metric, x.rows, shape))

    def with_learnt(self, params: dict[str, Array]) -> "Validation":
        def change(scorer: Scorer) -> Metric:
            objective = scorer.metric.objective.with_learnt(params if scorer.is_of_the_loss else {})
            return dataclasses.replace(scorer.metric, objective=objective)

        return self.with_metrics(change)

    def padded(self) -> "Validation":
        """Unless a metric sees all rows at once."""
        sees_all = any(scorer.sees_all for scorer in self.scorers)
        if sees_all or self.rows.shards or not (size := room_for_rows(self.values)):
            return self
        own = dataclasses.replace(self, values=with_spare_values(self.values, size))
        return own.with_rows(scorer.rows.padded(size) for scorer in self.scorers)

    def screened(self, shape: tuple[int, ...]) -> tuple[list[Rows], Status]:
        found = [x.metric.objective.screen(x.rows, shape) for x in self.scorers]
        status = first_fault(*(status for _, status in found))
        is_of_a_row = ~status.ok & ~status.has(Fault.UNWEIGHABLE)
        status = first_fault(flag(Fault.VALIDATION, is_of_a_row, status.where), status)
        return [rows for rows, _ in found], status

    def scores(self, margin: Array) -> list[Array]:
        return [score_of(scorer.metric, margin, scorer.rows) for scorer in self.scorers]

    def score(self, margin: Array) -> Array:
        return score_of(self.metric, margin, self.rows)


@program
def direction_status(
    validation: Validation, intercept: Array, trees: Array, scores: Array, best: Array
) -> Status:
    """Whether a metric is one that should be high, given its `scores` and where they ended.

    It must have ended no better than it began, and must rise when the validation rows are moved
    down their own loss. Either alone can happen to a metric that should be low.
    """
    margin = validation.rows.margin(intercept, trees)
    validation, margin, scores, best = lax.stop_gradient((validation, margin, scores, best))
    objective, rows = validation.metric.objective, validation.rows

    def rises_downhill() -> Array:
        downhill = -objective.slopes(margin, rows)
        downhill = downhill / abs(downhill).max()
        lengths = 2.0 ** jnp.arange(-30, 50, dtype=margin.dtype)
        losses = lax.map(lambda x: objective.row_losses(margin + x * downhill, rows).sum(), lengths)
        move = lengths[jnp.nanargmin(losses)] * downhill
        return validation.score(margin + move) > validation.score(margin - move)

    last = scores[jnp.count_nonzero(~jnp.isnan(scores)) - 1]
    has_risen = last - scores[0] >= jnp.maximum(scores[0] - best, 0)
    return flag(Fault.METRIC_RISES, only_if(has_risen, rises_downhill, jnp.array(False)))


def _values(X: Numbers | BinnedData, data: BinnedData) -> tuple[Values, RowShards | None]:
    if not isinstance(X, BinnedData):
        values = match_features(X, data.schema)
        return as_values(values, data.schema), row_shards(values)
    if not X.schema.agrees_with(data.schema) or not data.has_bins_of(X):
        raise ValueError(
            "`validation` is binned differently from `X`. Pass raw rows, or `X.transform(rows)`."
        )
    return X.values(), X.shards


def read_validation(
    validation: HeldOut,
    metric: Metrics | None,
    objective: RowLoss,
    data: BinnedData,
    shape: tuple[int, ...],
    training: Rows,
) -> Validation:
    extras = validation[2] if isinstance(validation, tuple | list) and len(validation) == 3 else {}
    is_well_formed = isinstance(validation, tuple | list) and len(validation) in (2, 3)
    if not (
        is_well_formed
        and isinstance(extras, Mapping)
        and extras.keys() <= {"sample_weight", "offset"}
    ):
        raise TypeError(
            "`validation` must be `(X, y)` or `(X, y, dict(sample_weight=…, offset=…))`."
        )
    if training.offset is not None and extras.get("offset") is None:
        raise ValueError("Training has an `offset`, so pass `validation=(X, y, dict(offset=…))`.")
    values, shards = _values(validation[0], data)

    def scorer(metric: Metric) -> Scorer:
        rows, _ = metric.objective.read(
            validation[1], extras.get("sample_weight"), extras.get("offset"), shape
        )
        if isinstance(training.y, OrderedDict) and isinstance(rows.y, OrderedDict):
            for name in filter(rows.y.__contains__, training.y):  # tables match by name
                rows.y.move_to_end(name)
        require_rows(values, "validation[0]", len(rows), "validation[1]")
        rows = with_rows_on(shards, dataclasses.replace(rows, shards=shards))
        return Scorer(rows, metric, _is_the_same(metric.objective, objective))

    metrics, names = _read_metrics(Objective(objective) if metric is None else metric, objective)
    return Validation(with_rows_on(shards, values), tuple(map(scorer, metrics)), names)


def _is_close(pair: tuple[Any, Any]) -> bool:
    if pair[0] is pair[1] or is_traced(pair):
        return True
    a, b = map(np.asarray, jax.device_get(pair))
    is_comparable = a.shape == b.shape and {a.dtype.kind, b.dtype.kind} <= set("if")
    return np.allclose(a, b, atol=0) if is_comparable else np.array_equal(a, b)


def _is_the_same(a: RowLoss, b: RowLoss) -> bool:
    """So far as that is known."""
    if a.function is not b.function:
        return False
    mine, theirs = (jax.tree.leaves(dict(sorted(x.params.items()))) for x in (a, b))
    leaves = list(zip(mine, theirs, strict=False))
    return all(map(_is_close, leaves))


def _read_metrics(given: Metrics, objective: RowLoss) -> tuple[list[Metric], tuple[str, ...]]:
    if isinstance(given, str) or not isinstance(given, Sequence | Mapping):
        return [as_metric(given, objective)], ()
    if not given:
        raise ValueError("`metric` is empty. Leave it out to watch the loss itself.")
    if isinstance(given, Mapping):
        return [as_metric(x, objective) for x in given.values()], tuple(map(str, given))
    metrics = [as_metric(x, objective) for x in given]
    names = [metric.name.strip("<>") for metric in metrics]
    numbered = (x if names.count(x) == 1 else f"{x}_{index}" for index, x in enumerate(names))
    return metrics, tuple(numbered)
