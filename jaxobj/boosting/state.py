"""Boosting one round at a time: `State` and `step`."""

import dataclasses
import math
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxobj._core.arrays import row_weights
from jaxobj._core.programs import program
from jaxobj._core.pytree import is_traced, pytree, static
from jaxobj._core.status import Fault, Status, first_fault, flag, raise_if_known
from jaxobj._core.types import Numbers, Parameter
from jaxobj.boosting.assembly import Run, finish
from jaxobj.boosting.beginning import revise
from jaxobj.boosting.loop import Records, advance, no_records
from jaxobj.boosting.model import Model
from jaxobj.boosting.rates import LearningRate, read_rates
from jaxobj.boosting.rounds import Problem, Progress
from jaxobj.data.labels import read_offset
from jaxobj.data.rows import Rows
from jaxobj.kernels.sharding import any_mesh, with_rows_on
from jaxobj.losses import LossLike, as_loss
from jaxobj.objectives.rowwise import RowLoss


@pytree
class State:
    """A fit under way, from `jaxobj.init`. It is a pytree, whose structure `step` keeps."""

    _run: Run
    _given: Rows  # before any row of weight 0 was replaced, since it may count later
    _records: Records
    _loss: Hashable = static()  # the identity of the one that the last eager step saw

    @classmethod
    def _of(cls, run: Run, given: Rows) -> "State":
        """With every array that a step may replace, so that none changes the structure."""
        problem = run.problem
        rates = problem.rates.tabulated(run.first, run.rounds, math.prod(problem.shape))
        run = dataclasses.replace(run, problem=dataclasses.replace(problem, rates=rates))
        records = no_records(run.problem.identified(), run.progress, max(1, run.rounds))
        return cls(run, given, records, _identity(problem, given))

    @property
    def margin(self) -> Array:
        """The training rows', with the offset."""
        return self.status.poison(self._run.progress.margin(self._run.problem.rows))

    @property
    def params(self) -> dict[str, Parameter]:
        """The loss's, with the latest values of any that are learnt."""
        return self._run.problem.objective.params | self._run.progress.learnt

    @property
    def rounds(self) -> Array:
        """How many have been taken, with those of a warm start."""
        return self._run.progress.rounds

    @property
    def is_stopped(self) -> Array:
        """Whether `patience` has run out, or there was a fault. A step then adds no tree."""
        return self._run.progress.is_stopped

    @property
    def status(self) -> Status:
        return self._run.progress.status

    @any_mesh
    def model(self) -> Model:
        """The model so far. Under a trace it has all `rounds` trees, and those to come are zero."""
        if jnp.ndim(self.rounds):
            return jax.vmap(State.model)(self)
        is_known = not is_traced(self)
        taken = int(self.rounds) - self._run.first if is_known else self._run.rounds
        records = jax.device_get(self._records) if is_known else self._records
        return finish(self._run, jax.tree.map(lambda x: x[:taken], records))

    def __repr__(self) -> str:
        taken = "" if is_traced(self.rounds) else f"{self.rounds - self._run.first} of "
        return f"State({self._run.problem.objective.name}: {taken}{self._run.rounds} rounds)"


def _identity(problem: Problem, given: Rows) -> Hashable:
    return jax.tree.structure(problem.objective.identified(given, problem.shape))


@program(static_argnames=("first", "room"))
def _step(
    problem: Problem, progress: Progress, records: Records, first: int, room: int
) -> tuple[Progress, Records]:
    index, was_stopped = progress.rounds - first, progress.is_stopped
    status = first_fault(
        progress.status,
        flag(Fault.LEARNING_RATE, ~problem.rates.are_valid),
        flag(Fault.NO_ROOM, ~was_stopped & (index >= room), room),
    )
    is_stopped = was_stopped | ~status.ok
    progress, record = advance(
        problem, dataclasses.replace(progress, status=status, is_stopped=is_stopped)
    )

    def put(old: Array, new: Array) -> Array:
        kept = lax.dynamic_index_in_dim(old, index, keepdims=False)
        return lax.dynamic_update_index_in_dim(old, jnp.where(is_stopped, kept, new), index, 0)

    return progress, jax.tree.map(put, records, record)


@any_mesh
def step(
    state: State,
    *,
    objective: LossLike | None = None,
    learning_rate: LearningRate | None = None,
    offset: Numbers | None = None,
    sample_weight: Numbers | None = None,
) -> State:
    """Take one round. Whatever is given holds from this round on.

    In a `scan`, a new `objective` may differ only in its traced parameters. Validation rows keep
    their own offset and weights, and the objective or metric that they started with.
    """
    if not isinstance(state, State):
        raise TypeError(f"`step` takes a `State`, from `jaxobj.init`, not {state!r}.")
    if jnp.ndim(state.rounds):
        raise ValueError("This is a batch of states, and `step` takes one. Use `vmap`.")
    run, given = state._run, state._given
    problem, progress = run.problem, run.progress
    if learning_rate is not None:
        rates = read_rates(learning_rate, run.first, run.rounds, problem.shape)
        rates = rates.tabulated(run.first, run.rounds, math.prod(problem.shape))
        problem = dataclasses.replace(problem, rates=rates)
    if objective is not None:
        problem = dataclasses.replace(problem, objective=_read_objective(objective, problem))
    changes = dict(
        offset=read_offset(offset, len(given), "y", problem.shape),
        weight=row_weights(sample_weight, len(given), "y"),
    )
    changes = {name: value for name, value in changes.items() if value is not None}
    given = dataclasses.replace(given, **with_rows_on(given.shards, changes))
    loss = _identity(problem, given)
    if changes or objective is not None or loss != state._loss:
        revised, progress = revise(problem.identified(), progress, given, "weight" in changes)
        problem = problem.settled(revised)
    progress, records = _step(problem.identified(), progress, state._records, run.first, run.rounds)
    raise_if_known(progress.status)
    run = dataclasses.replace(run, problem=problem, progress=progress)
    return State(run, given, records, state._loss if is_traced(progress) else loss)


def _read_objective(given: LossLike, problem: Problem) -> RowLoss:
    objective, old = as_loss(given), problem.objective
    shape = (objective.outputs,) if isinstance(objective.outputs, int) else problem.shape
    if type(objective) is not type(old) or shape != problem.shape:
        raise ValueError(
            f"`objective` must take the same kind of rows and as many outputs as `{old.name}`, "
            f"and `{objective.name}` does not."
        )
    if objective.hessian != old.hessian and problem.shape:
        raise ValueError(f"`objective` must keep `hessian={old.hessian!r}`.")
    return objective.with_params(**problem.learnt) if problem.learnt else objective
