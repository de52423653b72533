"""A model made ready to give one kind of output for new rows."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import constant, floats, whole_number
from jaxobj._core.identity import identified
from jaxobj._core.programs import MOST_SMALL, program
from jaxobj._core.status import Status
from jaxobj._core.types import Numbers, PyTree
from jaxobj.data.binned import BinnedData
from jaxobj.data.features import as_rows, is_ready
from jaxobj.data.labels import read_offset
from jaxobj.data.rows import Rows
from jaxobj.kernels.sharding import any_mesh, needs_no_care
from jaxobj.objectives.objective import Objective, unwrapped
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.trees.contributions import to_explain
from jaxobj.trees.predict import Batch, RowProgram
from jaxobj.trees.tree import Tree, is_settled, to_walk

type Output = Literal["margin", "prediction", "contributions"]


class _Parts(NamedTuple):
    """What a compiled program gets of a model."""

    objective: Any  # a `RowLoss`, if its link is needed
    intercept: Array
    trees: Any  # a `Tree`, or an `Explainer`
    status: Status

    def margin(self, batch: Batch, of_trees: Array) -> Array:
        return Rows(None, offset=batch.offset).margin(self.status.poison(self.intercept), of_trees)


def _margin(parts: _Parts, batch: Batch, rounds: Array) -> Array:
    return parts.margin(batch, batch.walk(parts.trees, rounds))


def _prediction(parts: _Parts, batch: Batch, rounds: Array) -> PyTree:
    return parts.objective.prediction(_margin(parts, batch, rounds))


def _contributions(parts: _Parts, batch: Batch, rounds: Array) -> PyTree:
    bias = parts.margin(batch, parts.trees.mean(rounds)[None])
    return parts.trees.contributions(batch, rounds, bias)


def _use_link(objective: RowLoss, margin: Array) -> PyTree:
    return objective.prediction(margin[None])


@program(most=MOST_SMALL)
def _only_row(results: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0], results)


class Predictor:
    """Of a model that has been checked. `rounds` may be asked for up to `most_rounds`."""

    def __init__(
        self, output: Output, objective: Objective | None, intercept: Array, trees: Tree,
        status: Status, most_rounds: int,
    ) -> None:  # fmt: skip
        self.schema, self.shape = trees.schema, intercept.shape
        self.rounds, self.most_rounds = len(trees.left), most_rounds
        given = unwrapped(objective) if objective and output == "prediction" else None
        known = given and identified(given, _use_link, intercept)
        if output == "contributions":
            parts = _Parts(None, intercept, to_explain(trees), status)
            self.program = RowProgram(_contributions, parts, trees, (*self.shape, len(self.schema)))
        else:
            parts = _Parts(known, intercept, to_walk(trees), status)
            self.program = RowProgram(_prediction if known else _margin, parts, trees, self.shape)
        # A user's link must be looked at again for each call, in case it has changed.
        self.can_be_kept = known is given and is_settled(trees) and not self.program.is_traced

    def __call__(
        self, X: Numbers | BinnedData, offset: Numbers | None, rounds: ArrayLike | None
    ) -> PyTree:
        is_usual = offset is None and rounds is None and not self.program.is_traced
        if is_usual and is_ready(X, self.schema) and needs_no_care():
            return self.program.in_batches(X, None, constant(self.rounds, np.int32))
        return self._read_and_run(X, offset, rounds)

    @any_mesh
    def _read_and_run(
        self, X: Numbers | BinnedData, offset: Numbers | None, rounds: ArrayLike | None
    ) -> PyTree:
        reader, (X, is_one_row) = None, as_rows(X, self.schema)
        if offset is not None:
            offset = floats(offset, "offset")[None] if is_one_row else offset
            reader = functools.partial(read_offset, offset, reference="X", shape=self.shape)
        found = self.program(X, reader, self._read_rounds(rounds))
        return _only_row(found) if is_one_row else found

    def _read_rounds(self, rounds: ArrayLike | None) -> Array:
        if rounds is None:
            return constant(self.rounds, np.int32)
        if isinstance(rounds, jax.Array):
            return jnp.clip(rounds, 0, self.rounds).astype(jnp.int32)  # spare trees follow
        wanted = whole_number(rounds, "rounds", 0, self.most_rounds)
        return constant(min(wanted, self.rounds), np.int32)
