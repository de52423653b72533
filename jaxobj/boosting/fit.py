"""`fit` and `init`: boosting, eagerly or under any JAX transformation."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Concatenate

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._core.arrays import constant, float_type
from jaxobj._core.placement import on_device
from jaxobj._core.pytree import is_traced, is_tracing
from jaxobj._core.status import raise_if_known
from jaxobj.boosting.assembly import Run, finish
from jaxobj.boosting.bar import Bar
from jaxobj.boosting.beginning import Earlier, begin
from jaxobj.boosting.learning import name_any_runaway
from jaxobj.boosting.loop import Records, Runner, scan_rounds
from jaxobj.boosting.model import Model
from jaxobj.boosting.request import Request, read_request
from jaxobj.boosting.room import require_room_for_trees
from jaxobj.boosting.rounds import Progress
from jaxobj.boosting.sharing import shared, with_spare_rows, without_spare_nodes
from jaxobj.boosting.state import State
from jaxobj.boosting.trial import traced_tried, tried
from jaxobj.data.rows import Rows
from jaxobj.kernels.sharding import any_mesh, with_rows_on
from jaxobj.trees.tree import with_spare_trees

_EARLIER_BYTES = 2**21  # of room for a warm start's trees, so that a loop of them compiles once


def _with_arguments_of[**P, T](
    read: Callable[Concatenate[bool, P], Request], *, may_choose: bool
) -> Callable[[Callable[[Request], T]], Callable[P, T]]:
    """Give a function of a request the signature of what reads one, which is so written once."""

    def decorate(function: Callable[[Request], T]) -> Callable[P, T]:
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


@_with_arguments_of(read_request, may_choose=True)
def fit(request: Request) -> Model:
    """Boost trees on `objective`: an `Objective`, a plain loss, or a built-in's name.

    - `X`: an array, a table or `BinnedData`. `max_bins` (256 if None) and `categorical` bin it.
    - `rounds`, `learning_rate`: if both are None, a trial on held-out rows chooses them, and the
      level of a quantile; or, with `patience`, the rate rises over up to 1,000 rounds. Otherwise
      None is 100, or 0.1, as it is with plain trees or `init`. A loss that couples rows has no
      trial. A rate may also be one for each output, or a schedule such as Optax's.
    - `smooth`: half of the rows choose each tree's splits, and leaves lean on their ancestors.
      If None, it is on unless you give `max_depth`, `max_leaves` or `step="newton"`.
    - `max_depth`: if None, 7 for smooth trees and 6 for others. With `max_leaves`, trees grow best
      first, and None sets no limit.
    - `shared_trees`: whether one tree serves all the outputs. If None, classes and columns of
      labels get a tree each, unless the Hessian is full.
    - `reg_lambda`, `min_child_weight`: 1 if None; 0.3 and 0.001 with a smooth tree for each class.
      For rare positives, a smooth tree lowers that `min_child_weight` to 2% of its cover.
    - `step`: `"auto"` trains any loss; `"newton"` is the textbook step and nothing else.
    - `subsample`, `colsample`: the share of rows and of features drawn for each tree, from `key`.
    - `colsample_node`: each of those features' chance to be drawn for a node. If None, it is 1, or
      0.5 with a smooth tree for each class, if `fit` chooses the rounds, on up to 256 features.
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


def _run_traced(run: Run, request: Request) -> tuple[Progress, Records]:
    problem = run.problem.identified()
    if request.has_trial:
        problem = traced_tried(problem, run.progress)
    return scan_rounds(problem, run.progress, run.rounds)


def _run_known(run: Run, request: Request) -> tuple[Progress, Records]:
    problem, rounds = shared(run.problem), run.rounds
    with contextlib.closing(Bar(request.has_bar and jax.process_index() == 0)) as bar:
        if request.has_trial:
            problem, rounds = tried(problem, run.progress, bar)
            require_room_for_trees(problem, rounds)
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


@_with_arguments_of(read_request, may_choose=False)
def init(request: Request) -> State:
    """The state before the first round of `fit` with these arguments, for `step` to advance.

    `rounds` is the room for trees, and there is no trial. `state.model()` gives the model so far.
    """
    problem = request.problem
    # A step may replace these, and must not change the state's structure by doing so.
    rows = _filled_in(problem.rows, weight=(), offset=problem.shape)
    return State._of(
        _start(request._replace(problem=dataclasses.replace(problem, rows=rows))), rows
    )


def _start(request: Request) -> Run:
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
