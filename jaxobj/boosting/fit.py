"""`fit` and `init`: boosting, eagerly or under any JAX transformation."""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Concatenate, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import constant, float_type, floats, require_rows, scalar, whole_number
from jaxobj._core.memory import require_memory
from jaxobj._core.pytree import is_traced, is_tracing
from jaxobj._core.status import raise_if_known
from jaxobj._core.types import Columns, EitherArray, Labels, Numbers
from jaxobj.boosting.assembly import Run, finish, on_device
from jaxobj.boosting.bar import Bar
from jaxobj.boosting.beginning import Earlier, begin
from jaxobj.boosting.defaults import MAX_ROUNDS, chosen_pace, chosen_trees
from jaxobj.boosting.learning import name_any_runaway, read_learnt
from jaxobj.boosting.loop import Records, Runner, scan_rounds
from jaxobj.boosting.model import Model
from jaxobj.boosting.rates import LearningRate, read_rates
from jaxobj.boosting.rounds import Problem, Progress
from jaxobj.boosting.sharing import shared, with_spare_rows, without_spare_nodes
from jaxobj.boosting.state import State
from jaxobj.boosting.trial import chosen_rounds, paced_for, traced_rounds
from jaxobj.boosting.validation import HeldOut, Metrics, read_validation
from jaxobj.data.binned import BinnedData
from jaxobj.data.binning import as_binned, bin_values, read_max_bins
from jaxobj.data.features import as_values, match_features, with_new_categories
from jaxobj.data.labels import require_spread
from jaxobj.data.rows import Rows
from jaxobj.data.schema import Schema, declared_categorical
from jaxobj.kernels.sharding import any_mesh, with_rows_on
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
from jaxobj.trees.tree import with_spare_trees

_EARLIER_BYTES = 2**21  # of room for a warm start's trees, so that a loop of them compiles once


class _Request(NamedTuple):
    """`fit`'s arguments, once they have been read."""

    problem: Problem
    rounds: int
    has_trial: bool
    init: Model | None
    values: Values | None  # what `init`'s trees see of the training rows
    schema: Schema
    has_bar: bool


@with_growth_keywords
def _read(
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
) -> _Request:
    loss, given = as_loss(objective), read_growth(growth, fit)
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
    chosen = chosen_trees(
        loss, rows, shape, given, init, is_auto=step == "auto", shared_trees=shared_trees,
        smooth=smooth, reg_lambda=reg_lambda, min_child_weight=min_child_weight,
    )  # fmt: skip
    may_choose &= chosen.are_smooth and step == "auto" and init is None
    rounds, rate, has_trial, likely_rounds = chosen_pace(
        rounds,
        learning_rate,
        may_choose=may_choose,
        has_patience=patience is not None,
        is_rowwise=loss.is_rowwise,
    )
    channels = Channels(int(np.prod(shape)), loss.hessian == "full" and shape != ())
    held_out = None
    if validation is not None:
        held_out = read_validation(validation, metric, loss, data, shape, rows)
    by_row, by_column = read_share(subsample, "subsample"), read_share(colsample, "colsample")
    in_a_tree = channels if chosen.are_shared else Channels(1, False)
    limits = read_limits(data, in_a_tree, chosen.growth, draws_for_trees=by_column is not None)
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
        is_smooth=chosen.are_smooth,
        to_rank=columns_to_rank(data, rows, chosen.are_smooth) if step == "auto" else (),
    )
    _require_room_for_trees(problem, rounds if is_tracing() else likely_rounds)
    _require_room_for_rows(problem, channels)
    return _Request(problem, rounds, has_trial, init, values, data.schema, progress)


def _with_arguments_of[**P, T](
    read: Callable[Concatenate[bool, P], _Request], *, may_choose: bool
) -> Callable[[Callable[[_Request], T]], Callable[P, T]]:
    """Give a function of a request the signature of what reads one, which is so written once."""

    def decorate(function: Callable[[_Request], T]) -> Callable[P, T]:
        parameters = [*inspect.signature(read).parameters.values()][1:]
        signature = inspect.Signature(
            parameters, return_annotation=function.__annotations__["return"]
        )

        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            return function(read(may_choose, *arguments, **keywords))

        call.__signature__ = signature  # type: ignore[attr-defined]
        return any_mesh(call)

    read.__qualname__ = "fit"  # for Python's own message about a missing argument
    return decorate


@_with_arguments_of(_read, may_choose=True)
def fit(request: _Request) -> Model:
    """Boost trees on `objective`: an `Objective`, a plain loss, or a built-in's name.

    - `X`: an array, a table or `BinnedData`. `max_bins` (256 if None) and `categorical` bin it.
    - `rounds`, `learning_rate`: if both are None, a trial on held-out rows chooses them or, with
      `patience`, the rate rises over up to 1,000 rounds. Otherwise None is 100, or 0.1, as it is
      with plain trees or `init`. A loss that couples rows has no trial. A rate may also be one for
      each output, or a schedule such as Optax's.
    - `smooth`: half of the rows choose each tree's splits, and leaves lean on their ancestors.
      If None, it is on unless you give `max_depth`, `max_leaves` or `step="newton"`.
    - `max_depth`: if None, 7 for smooth trees and 6 for others. With `max_leaves`, trees grow best
      first, and None sets no limit.
    - `shared_trees`: whether one tree serves all the outputs. If None, classes and columns of
      labels get a tree each, unless the Hessian is full.
    - `reg_lambda`, `min_child_weight`: 1 if None; 0.3 and 0.001 with a smooth tree for each class.
    - `step`: `"auto"` trains any loss; `"newton"` is the textbook step and nothing else.
    - `subsample`, `colsample`: the share of rows and of features drawn for each tree, from `key`.
      `colsample_node` is the share of those features drawn for each node.
    - `interactions`: lists of the features that may meet on a path.
    - `monotone`: −1, 0 or 1 for each feature, as a sequence or as a dict by name or position.
    - `validation`: `(X, y)` or `(X, y, dict(sample_weight=…, offset=…))`, scored after each round.
    - `metric`: an objective, or a function of all the margins and labels. Lower is better.
      Of a list or a dict of them, the first decides, and all are in `history.metrics`.
    - `patience`: stop after this many rounds without a better score, and keep the best model.
    - `learn`: names of the loss's parameters to fit too. See `model.objective.params`.
    - `init`: a model to add `rounds` more trees to.
    - `progress`: show a progress bar once training has taken a few seconds.
    """
    problem, values = request.problem, request.values
    if not (is_tracing() or is_traced(problem, values, request.init)):
        problem, values = with_spare_rows(problem, values)
        if request.has_trial:  # which then shares the fit's program
            problem = dataclasses.replace(problem, rows=_filled_in(problem.rows, weight=()))
    run = _start(request._replace(problem=problem, values=values))
    progress, records = (_run_traced if is_traced(run) else _run_known)(run, request)
    return finish(dataclasses.replace(run, progress=progress), records)


def _run_traced(run: Run, request: _Request) -> tuple[Progress, Records]:
    problem = run.problem.identified()
    if request.has_trial:
        rounds = traced_rounds(problem, run.progress)
        problem = dataclasses.replace(paced_for(problem, rounds), last_round=rounds)
    return scan_rounds(problem, run.progress, run.rounds)


def _run_known(run: Run, request: _Request) -> tuple[Progress, Records]:
    problem, rounds = shared(run.problem), run.rounds
    with contextlib.closing(Bar(request.has_bar and jax.process_index() == 0)) as bar:
        if request.has_trial:
            rounds = chosen_rounds(problem, run.progress, bar)
            _require_room_for_trees(problem, rounds)
            problem = paced_for(problem, rounds)
        bar.expect(rounds)
        progress, parts = Runner(problem, run.progress, bar).run(run.progress, rounds)
    records = jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
    return progress, without_spare_nodes(records, run.problem.limits.sizes)


def _filled_in(rows: Rows, **shapes: tuple[int, ...]) -> Rows:
    """With weights of 1 or offsets of 0 where there are none, given the shape of one row's."""
    absent = {
        name: (jnp if is_tracing() else np).full(
            (len(rows), *shape), name == "weight", float_type()
        )
        for name, shape in shapes.items()
        if getattr(rows, name) is None
    }
    return jax.tree.map(on_device, dataclasses.replace(rows, **with_rows_on(rows.shards, absent)))


@_with_arguments_of(_read, may_choose=False)
def init(request: _Request) -> State:
    """The state before the first round of `fit` with these arguments, for `step` to advance.

    `rounds` is the room for trees, and there is no trial. `state.model()` gives the model so far.
    """
    problem = request.problem
    # A step may replace these, and must not change the state's structure by doing so.
    rows = _filled_in(problem.rows, weight=(), offset=problem.shape)
    return State._of(
        _start(request._replace(problem=dataclasses.replace(problem, rows=rows))), rows
    )


def _start(request: _Request) -> Run:
    init = request.init
    earlier = init and dataclasses.replace(init, trees=init.trees.anonymous())
    problem, start = jax.tree.map(on_device, request.problem), None
    if init is not None:
        trees, rounds = (
            with_spare_trees(init.trees, _EARLIER_BYTES),
            constant(init.rounds, np.int32),
        )
        assert request.values is not None
        start = Earlier(init.intercept, trees, rounds, request.values, init.status)
    settled, progress = begin(shared(problem), jax.tree.map(on_device, start))
    name_any_runaway(progress.status, problem.learnt)
    raise_if_known(progress.status)
    problem, first = problem.settled(settled), init.rounds if init else 0
    return Run(problem, progress, earlier, request.schema, first, request.rounds)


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


def _require_room_for_trees(problem: Problem, rounds: int) -> None:
    data = problem.data
    set_bytes = -(-data.bins // 8) * bool(data.is_categorical.any())
    node_bytes = (22 + set_bytes) * problem.trees_in_a_round + 4 * math.prod(problem.shape)
    sizes = problem.limits.sizes
    require_memory(
        2 * rounds * sizes.nodes * node_bytes,
        f"{rounds} trees of {sizes.leaves} leaves",
        f"Lower `rounds` or `{'max_leaves' if sizes.is_best_first else 'max_depth'}`.",
    )


def _require_room_for_rows(problem: Problem, channels: Channels) -> None:
    data, devices = problem.data, problem.data.shards.size if problem.data.shards else 1
    copies = 8 * data.shape[1] * bool(problem.to_rank)  # of each row, with ranks and as floats
    learnt = sum(x.size for x in problem.learnt.values())
    row_bytes = len(data) * (12 * (channels.size + learnt) + copies) / devices
    require_memory(
        row_bytes,
        "The derivatives",
        "Use fewer rows, outputs or learnt numbers, or a diagonal Hessian.",
    )
