"""Reading the arguments of `fit` and `init`."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple, Unpack

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import floats, require_rows, scalar, whole_number
from jaxobj._core.pytree import is_tracing
from jaxobj._core.types import Columns, EitherArray, Labels, Numbers
from jaxobj.boosting.defaults import MAX_ROUNDS, chosen_pace, chosen_trees
from jaxobj.boosting.learning import read_learnt
from jaxobj.boosting.model import Model
from jaxobj.boosting.rates import LearningRate, read_rates
from jaxobj.boosting.room import require_room_for_rows, require_room_for_trees
from jaxobj.boosting.rounds import Problem
from jaxobj.boosting.validation import HeldOut, Metrics, read_validation
from jaxobj.data.binned import BinnedData
from jaxobj.data.binning import as_binned, bin_values, read_max_bins
from jaxobj.data.features import as_values, match_features, with_new_categories
from jaxobj.data.labels import require_spread
from jaxobj.data.schema import Schema, declared_categorical
from jaxobj.kernels.sharding import with_rows_on
from jaxobj.kernels.sparse import Values
from jaxobj.losses import LossLike, as_loss
from jaxobj.objectives.coupled.grouped import Grouped
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.splits.newton import Regularizers
from jaxobj.splits.stats import Channels
from jaxobj.steps.ranks import columns_to_rank
from jaxobj.trees.limits import read_key, read_limits, read_share
from jaxobj.trees.options import GrowthKeywords, read_growth, with_growth_keywords
from jaxobj.trees.predict import read_rows_to_predict


class Request(NamedTuple):
    """`fit`'s arguments, once they have been read."""

    problem: Problem
    rounds: int
    has_trial: bool
    init: Model | None
    values: Values | None  # what `init`'s trees see of the training rows
    schema: Schema
    has_bar: bool


@with_growth_keywords
def read_request(
    may_choose: bool,
    /,
    objective: LossLike,
    X: Numbers | BinnedData,
    y: Labels,
    *,
    rounds: int | None = None,
    learning_rate: LearningRate | None = None,
    smooth: bool | None = None,
    shared_trees: bool | None = None,
    max_bins: int | None = None,
    sample_weight: Numbers | None = None,
    offset: Numbers | None = None,
    step: str = "auto",
    reg_lambda: ArrayLike | None = None,
    gamma: ArrayLike = 0.0,
    reg_alpha: ArrayLike = 0.0,
    max_delta_step: ArrayLike = 0.0,
    min_child_weight: ArrayLike | None = None,
    subsample: ArrayLike = 1.0,
    colsample: ArrayLike = 1.0,
    key: ArrayLike | None = None,
    categorical: Columns | None = None,
    validation: HeldOut | None = None,
    metric: Metrics | None = None,
    patience: ArrayLike | None = None,
    learn: str | Iterable[str] | None = None,
    init: Model | None = None,
    progress: bool = True,
    **growth: Unpack[GrowthKeywords],
) -> Request:
    loss, given = as_loss(objective), read_growth(growth, read_request)
    if step not in ("auto", "newton"):
        raise ValueError(f"`step` must be 'auto' or 'newton', not {step!r}.")
    if validation is None and (metric is not None or patience is not None):
        raise ValueError("`metric` and `patience` need `validation=(X, y)`.")
    if init is not None:
        init = _read_init(init, loss)
        loss = loss.with_params(**init.learnt)
    learnt = read_learnt(learn, loss)
    loss = loss.with_params(**learnt)
    shape = None if init is None else init.intercept.shape
    rows, shape = loss.read(y, sample_weight, offset, shape)
    if not isinstance(loss, Grouped):  # whose times and group ids are never rounded
        require_spread(y, rows.weight)
    data, values = _read_features(X, max_bins, categorical, rows.weight, init)
    require_rows(data, "X", len(rows), "y")
    may_choose &= step == "auto" and init is None and rounds is None and learning_rate is None
    may_choose &= patience is not None or loss.is_rowwise  # a trial holds out single rows
    chosen = chosen_trees(
        loss, rows, shape, given, init, is_auto=step == "auto", shared_trees=shared_trees,
        smooth=smooth, reg_lambda=reg_lambda, min_child_weight=min_child_weight,
        features=data.shape[1], may_choose=may_choose,
    )  # fmt: skip
    rounds, rate, has_trial, likely_rounds = chosen_pace(
        rounds,
        learning_rate,
        may_choose=may_choose and chosen.are_smooth,
        has_patience=patience is not None,
    )
    channels = Channels(int(np.prod(shape)), loss.hessian == "full" and shape != ())
    held_out = None
    if validation is not None:
        held_out = read_validation(validation, metric, loss, data, shape, rows)
    by_row, by_column = read_share(subsample, "subsample"), read_share(colsample, "colsample")
    in_a_tree = channels if chosen.are_shared else Channels(1, False)
    limits = read_limits(data, in_a_tree, chosen.growth, draws_for_trees=by_column is not None)
    if key is None and by_row is None and by_column is None:
        key = chosen.key
    problem = Problem(
        objective=loss,
        data=data.anonymous(),
        rows=with_rows_on(data.shards, dataclasses.replace(rows, shards=data.shards)),
        rules=Regularizers.of(
            chosen.reg_lambda, gamma, reg_alpha, max_delta_step, chosen.min_child_weight
        ),
        rates=read_rates(rate, init.rounds if init else 0, rounds, shape),
        limits=limits,
        subsample=by_row,
        colsample=by_column,
        key=read_key(key, subsample=by_row, colsample=by_column, colsample_node=limits.node_share),
        validation=held_out,
        patience=None if patience is None else _read_patience(patience),
        shape=shape,
        is_auto=step == "auto",
        learnt=learnt,
        by_output=not chosen.are_shared,
        easing=scalar(chosen.easing, "easing") if chosen.are_smooth else None,
        to_rank=columns_to_rank(data, rows, chosen.are_smooth) if step == "auto" else (),
    )
    require_room_for_trees(problem, rounds if is_tracing() else likely_rounds)
    require_room_for_rows(problem, channels)
    return Request(problem, rounds, has_trial, init, values, data.schema, progress)


def _read_init(init: object, objective: RowLoss) -> Model:
    if not isinstance(init, Model):
        raise TypeError(f"`init` must be a `Model`, not {init!r}. For a file, use `jaxobj.load`.")
    init.require_single("init")
    if init.has_link and objective.link is None:
        raise ValueError(f"`init` was trained with a link, but `{objective.name}` has none.")

    def in_working_precision(array: EitherArray) -> EitherArray:
        return floats(array, "init") if array.dtype.kind == "f" else array

    learnt = {name: init.learnt[name] for name in init.learnt.keys() & objective.named_arguments()}
    own = dataclasses.replace(init, objective=None, learnt=learnt)
    return jax.tree.map(in_working_precision, own)


def _read_features(
    X: Numbers | BinnedData,
    max_bins: int | None,
    categorical: Columns | None,
    weight: Array | None,
    init: Model | None,
) -> tuple[BinnedData, Values | None]:
    """The binned features and, for a warm start, the values that the earlier trees will see."""
    if init is None:
        return as_binned(X, max_bins, categorical, weight), None
    if isinstance(X, BinnedData):
        return as_binned(X, max_bins, categorical), read_rows_to_predict(X, init.trees).values()
    schema = with_new_categories(X, init.trees.schema)
    for feature in sorted(declared_categorical(categorical, schema.names, len(schema))):
        if not schema.categorical[feature]:
            raise ValueError(
                f"`categorical` names {schema.label(feature)!r}, which `init` treats as numbers. "
                "Leave it out, or fit without `init`."
            )
    values = match_features(X, schema)
    data = bin_values(values, schema, read_max_bins(max_bins), weight)
    return data, with_rows_on(data.shards, as_values(values, schema))


def _read_patience(patience: ArrayLike) -> Array:
    if not isinstance(patience, jax.Array):
        patience = whole_number(patience, "patience", 1, MAX_ROUNDS)
    return scalar(patience, "patience")
