"""`fit` and `init`: boosting, eagerly or under any JAX transformation."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import constant, float_type, floats, require_rows, scalar, whole_number
from jaxobj._core.memory import require_memory
from jaxobj._core.pytree import is_traced
from jaxobj._core.status import raise_if_known
from jaxobj._core.types import Columns, EitherArray, Interactions, Labels, Monotone, Numbers
from jaxobj.boosting.assembly import Run, finish, on_device
from jaxobj.boosting.beginning import Earlier, begin
from jaxobj.boosting.defaults import Options, with_defaults
from jaxobj.boosting.learning import name_any_runaway, read_learnt
from jaxobj.boosting.loop import run_rounds, scan_rounds
from jaxobj.boosting.model import Model
from jaxobj.boosting.rates import LearningRate, read_rates
from jaxobj.boosting.rounds import Problem
from jaxobj.boosting.sharing import shared, with_spare_rows, without_spare_nodes
from jaxobj.boosting.state import State
from jaxobj.boosting.validation import HeldOut, Metrics, read_validation
from jaxobj.data.binning import BinnedData, bin_values
from jaxobj.data.features import as_values, match_features, with_new_categories
from jaxobj.data.rows import require_spread
from jaxobj.data.schema import Schema, declared_categorical
from jaxobj.kernels.sharding import any_mesh, with_rows_on
from jaxobj.kernels.sparse import Values
from jaxobj.losses import LossLike, as_loss
from jaxobj.objectives.coupled.columns import Grouped
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.splits.newton import Regularizers
from jaxobj.splits.stats import Channels
from jaxobj.steps.ranks import columns_to_rank
from jaxobj.trees.grow import as_binned
from jaxobj.trees.limits import read_key, read_limits, read_share
from jaxobj.trees.predict import read_rows_to_predict
from jaxobj.trees.tree import with_spare_trees

MAX_ROUNDS = 10**7
_EARLIER_BYTES = 2**21  # of room for a warm start's trees, so that a loop of them compiles once


class _Request(NamedTuple):
    """`fit`'s arguments, once they have been read."""

    problem: Problem
    rounds: int
    init: Model | None
    values: Values | None  # what `init`'s trees see of the training rows
    schema: Schema
    has_bar: bool


def _read(
    objective: LossLike,
    X: Numbers | BinnedData,
    y: Labels,
    *,
    rounds: int = 100,
    learning_rate: LearningRate = 0.1,
    max_depth: int | None = None,
    max_leaves: int | None = None,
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
    min_child_rows: ArrayLike | None = None,
    subsample: ArrayLike = 1.0,
    colsample: ArrayLike = 1.0,
    colsample_node: ArrayLike = 1.0,
    key: ArrayLike | None = None,
    monotone: Monotone | None = None,
    interactions: Interactions | None = None,
    categorical: Columns | None = None,
    validation: HeldOut | None = None,
    metric: Metrics | None = None,
    patience: ArrayLike | None = None,
    learn: str | Iterable[str] | None = None,
    init: Model | None = None,
    progress: bool = True,
) -> _Request:
    loss, rounds = as_loss(objective), whole_number(rounds, "rounds", 0, MAX_ROUNDS)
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
    given = Options(
        shared_trees, max_depth, max_leaves, reg_lambda, min_child_weight, min_child_rows
    )
    chosen = with_defaults(given, loss, rows, shape, step == "auto", init)
    channels = Channels(int(np.prod(shape)), loss.hessian == "full" and shape != ())
    held_out = None
    if validation is not None:
        held_out = read_validation(validation, metric, loss, data, shape, rows)
    by_row, by_column = read_share(subsample, "subsample"), read_share(colsample, "colsample")
    limits = read_limits(
        data, channels if chosen.shared_trees else Channels(1, False), chosen.max_depth,
        chosen.max_leaves, chosen.min_child_rows, monotone, interactions, colsample_node,
        draws_for_trees=by_column is not None,
    )  # fmt: skip
    problem = Problem(
        objective=loss,
        data=data.anonymous(),
        rows=with_rows_on(data.shards, dataclasses.replace(rows, shards=data.shards)),
        rules=Regularizers.of(
            chosen.reg_lambda, gamma, reg_alpha, max_delta_step, chosen.min_child_weight
        ),
        rates=read_rates(learning_rate, init.rounds if init else 0, rounds, shape),
        limits=limits,
        subsample=by_row,
        colsample=by_column,
        key=read_key(key, subsample=by_row, colsample=by_column, colsample_node=limits.node_share),
        validation=held_out,
        patience=None if patience is None else _read_patience(patience),
        shape=shape,
        is_auto=step == "auto",
        learnt=learnt,
        by_output=not chosen.shared_trees,
        to_rank=columns_to_rank(data, rows) if step == "auto" else (),
    )
    _require_room(problem, channels, rounds)
    return _Request(problem, rounds, init, values, data.schema, progress)


def _with_arguments_of[**P, T](
    read: Callable[P, _Request],
) -> Callable[[Callable[[_Request], T]], Callable[P, T]]:
    """Give a function of a request the signature of what reads one, which is so written once."""

    def decorate(function: Callable[[_Request], T]) -> Callable[P, T]:
        signature = inspect.signature(read).replace(
            return_annotation=function.__annotations__["return"]
        )

        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            return function(read(*arguments, **keywords))

        call.__signature__ = signature  # type: ignore[attr-defined]
        return any_mesh(call)

    read.__qualname__ = "fit"  # for Python's own message about an unknown argument
    return decorate


@_with_arguments_of(_read)
def fit(request: _Request) -> Model:
    """Boost `rounds` trees on `objective`: an `Objective`, a plain loss, or a built-in's name.

    - `X`: an array, a table or `BinnedData`. `max_bins` (256 if None) and `categorical` bin it.
    - `learning_rate`: a number, one for each output, or a schedule such as Optax's.
    - `max_depth`: 6 if None. With `max_leaves`, trees grow best first, and None sets no limit.
    - `shared_trees`: whether one tree serves all the outputs. If None, classes and columns of
      labels get a tree each, unless the Hessian is full.
    - `reg_lambda`, `min_child_weight`, `min_child_rows`: 1 if None. Trees for classes choose these,
      and their size, by the number of rows.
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
    if not is_traced(request.problem, request.values, request.init, jax.device_put(0)):
        problem, values = with_spare_rows(request.problem, request.values)
        request = request._replace(problem=problem, values=values)
    run = _start(request)
    if is_traced(run):
        progress, records = scan_rounds(run.problem.identified(), run.progress, run.rounds)
    else:
        progress, records = run_rounds(
            shared(run.problem), run.progress, run.rounds, request.has_bar
        )
        records = without_spare_nodes(records, run.problem.limits.sizes)
    return finish(dataclasses.replace(run, progress=progress), records)


@_with_arguments_of(_read)
def init(request: _Request) -> State:
    """The state before the first round of `fit` with these arguments, for `step` to advance.

    `rounds` is the room for trees. `state.model()` gives the model at any point.
    """
    problem = request.problem
    rows = problem.rows
    # A step may replace these, and must not change the state's structure by doing so.
    defaults = dict(
        weight=jnp.ones(len(rows), float_type()),
        offset=jnp.zeros((len(rows), *problem.shape), float_type()),
    )
    absent = {name: value for name, value in defaults.items() if getattr(rows, name) is None}
    rows = jax.tree.map(on_device, dataclasses.replace(rows, **with_rows_on(rows.shards, absent)))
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
    data = bin_values(values, schema, 256 if max_bins is None else max_bins, weight)
    return data, with_rows_on(data.shards, as_values(values, schema))


def _read_patience(patience: ArrayLike) -> Array:
    if not isinstance(patience, jax.Array):
        patience = whole_number(patience, "patience", 1, MAX_ROUNDS)
    return scalar(patience, "patience")


def _require_room(problem: Problem, channels: Channels, rounds: int) -> None:
    data, devices = problem.data, problem.data.shards.mesh.size if problem.data.shards else 1
    set_bytes = sum(block.width // 8 for block in data.blocks if block.is_categorical)
    node_bytes = (22 + set_bytes) * problem.trees_in_a_round + 4 * channels.outputs
    sizes = problem.limits.sizes
    require_memory(
        2 * rounds * sizes.nodes * node_bytes,
        f"{rounds} trees of {sizes.leaves} leaves",
        f"Lower `rounds` or `{'max_leaves' if sizes.is_best_first else 'max_depth'}`.",
    )
    copies = 8 * data.shape[1] * bool(problem.to_rank)  # of each row, with ranks and as floats
    learnt = sum(x.size for x in problem.learnt.values())
    row_bytes = len(data) * (12 * (channels.size + learnt) + copies) / devices
    require_memory(
        row_bytes,
        "The derivatives",
        "Use fewer rows, outputs or learnt numbers, or a diagonal Hessian.",
    )
