"""Scoring held-out rows after each round."""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import require_rows
from jaxobj._core.control import only_if
from jaxobj._core.padding import padded, room_for
from jaxobj._core.programs import program
from jaxobj._core.pytree import pytree
from jaxobj._core.status import Fault, Status, flag
from jaxobj._core.types import Labels, Numbers
from jaxobj.data.binning import BinnedData
from jaxobj.data.features import match_features
from jaxobj.data.rows import Rows
from jaxobj.kernels.sharding import RowShards, row_shards, with_rows_on
from jaxobj.losses import LossLike, as_metric
from jaxobj.objectives.coupled.base import Coupled
from jaxobj.objectives.metric import Metric
from jaxobj.objectives.objective import Objective

HeldOut = (
    tuple[Numbers | BinnedData, Labels] | tuple[Numbers | BinnedData, Labels, Mapping[str, Numbers]]
)


@pytree
class Validation:
    values: Array
    rows: Rows
    metric: Metric

    def identified(self, shape: tuple[int, ...]) -> "Validation":
        return dataclasses.replace(self, metric=self.metric.identified(self.rows, shape))

    def padded(self) -> "Validation":
        """Unless the metric sees all rows at once."""
        sees_all = self.metric.function or isinstance(self.metric.objective, Coupled)
        if sees_all or self.rows.shards or not (size := room_for(*self.values.shape)):
            return self
        return Validation(padded(self.values, size), self.rows.padded(size), self.metric)

    def screened(self, shape: tuple[int, ...]) -> tuple[Rows, Status]:
        rows, status = self.metric.objective.screen(self.rows, shape)
        return rows, flag(Fault.VALIDATION, ~status.ok, status.where)

    def score(self, margin: Array) -> Array:
        return self.metric.score(margin, self.rows)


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


def _values(X: Numbers | BinnedData, data: BinnedData) -> tuple[Array, RowShards | None]:
    if not isinstance(X, BinnedData):
        values = match_features(X, data.schema)
        return data.schema.to_working(values), row_shards(values)
    if not X.schema.agrees_with(data.schema) or not data.has_bins_of(X):
        raise ValueError(
            "`validation` is binned differently from `X`. Pass raw rows, or `X.transform(rows)`."
        )
    return X.values(), X.shards


def read_validation(
    validation: HeldOut,
    metric: LossLike | Metric | None,
    objective: Objective,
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
    scorer = as_metric(objective if metric is None else metric, objective)
    values, shards = _values(validation[0], data)
    rows, _ = scorer.objective.read(
        validation[1], extras.get("sample_weight"), extras.get("offset"), shape
    )
    if isinstance(training.y, OrderedDict) and isinstance(
        rows.y, OrderedDict
    ):  # tables match by name
        for name in filter(rows.y.__contains__, training.y):
            rows.y.move_to_end(name)
    require_rows(values, "validation[0]", len(rows), "validation[1]")
    values, rows = with_rows_on(shards, (values, dataclasses.replace(rows, shards=shards)))
    return Validation(values, rows, scorer)
