"""`Metric`: a score to watch and to stop on, which is never trained on."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.identity import identified
from jaxobj._core.pytree import pytree, static
from jaxobj._core.types import Labels, Numbers, Parameter
from jaxobj.data.keys import with_keys
from jaxobj.data.rows import Rows
from jaxobj.objectives.objective import Objective
from jaxobj.objectives.rowwise import RowLoss


@pytree
class Metric:
    """Lower is better."""

    objective: RowLoss  # it reads and checks the rows and, without `function`, scores them
    name: str = static()
    function: Callable[..., ArrayLike] | None = static(default=None)  # of all margins and labels

    @property
    def params(self) -> dict[str, Parameter]:
        return self.objective.params

    def __repr__(self) -> str:
        return self.name + repr(self.objective).removeprefix(self.objective.name)

    def with_params(self, **values: Parameter) -> Self:
        return dataclasses.replace(self, objective=self.objective.with_params(**values))

    def loss(
        self,
        margin: Numbers,
        y: Labels,
        *,
        sample_weight: Numbers | None = None,
        offset: Numbers | None = None,
    ) -> Array:
        """The score of these margins, for a built-in metric."""
        return Objective(self.objective).loss(margin, y, sample_weight=sample_weight, offset=offset)


def identified_metric(metric: Metric, rows: Rows, shape: tuple[int, ...]) -> Metric:
    """For one call of a program. With a `function`, the objective's slopes judge its sign."""
    objective = metric.objective.identified(rows, shape, is_derived=metric.function is not None)
    return identified(dataclasses.replace(metric, objective=objective), _use, rows, shape=shape)


def score_of(metric: Metric, margin: Array, rows: Rows) -> Array:
    function = metric.function
    if function is None:
        return rows.mean_of_weighted(metric.objective.row_losses(margin, rows))
    takes_weights = (
        rows.weight is not None and "sample_weight" in inspect.signature(function).parameters
    )
    weights = {"sample_weight": rows.weight} if takes_weights else {}
    try:
        score = jnp.asarray(function(margin, with_keys(rows.y), **weights), margin.dtype)
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError("`metric(margin, y)` must be written with `jax.numpy`.") from error
    if score.shape == (len(rows),):
        return rows.mean(score)
    if score.ndim or (rows.weight is not None and not takes_weights):
        raise ValueError(
            "`metric(margin, y)` must return one number for each row, or a single number; in "
            "that case weighted validation rows need it to take `sample_weight` too."
        )
    return score


def _use(metric: Metric, rows: Rows, shape: tuple[int, ...]) -> Array:
    return score_of(metric, jnp.zeros((len(rows), *shape)), rows)
