"""`Objective`: a scalar loss for one row, and everything that autodiff makes of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import count_rows, floats, require_rows
from jaxobj._core.pytree import is_traced, pytree
from jaxobj._core.status import (
    settle,
)
from jaxobj._core.types import Labels, Numbers, Parameter, PyTree
from jaxobj.kernels.sharding import any_mesh
from jaxobj.objectives import checked
from jaxobj.objectives.parameters import unwrap_partial
from jaxobj.objectives.report import Report, report_on
from jaxobj.objectives.rowwise import RowLoss


@dataclasses.dataclass
class _Doc:
    """A class keeps its docstring, and an objective has its loss's."""

    of_class: str | None

    def __get__(self, objective: "Objective | None", _: type) -> str | None:
        return (objective and objective.function.__doc__) or self.of_class


@pytree
class Objective:
    """A loss with its parameters and options. Make one with `jaxobj.objective`."""

    _loss: RowLoss

    @property
    def name(self) -> str:
        return self._loss.name

    @property
    def params(self) -> dict[str, Parameter]:
        return self._loss.params

    @property
    def function(self) -> Callable[..., ArrayLike]:
        return self._loss.function

    @property
    def link(self) -> Callable[..., PyTree] | None:
        return self._loss.link

    @property
    def labels(self) -> Callable[..., ArrayLike] | None:
        return self._loss.labels

    @property
    def outputs(self) -> int | Callable[..., int | None] | None:
        return self._loss.outputs

    @property
    def hessian(self) -> str:
        return self._loss.hessian

    @property
    def start(self) -> float | tuple[float, ...]:
        return self._loss.start

    @property
    def __name__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return repr(self._loss)

    def __call__(self, margin: ArrayLike, y: PyTree, *masks: Array, **named: Array) -> Array:
        """The loss as it was written: of one row, pair or query, or of the batch."""
        params = {name: named.pop(name) for name in named.keys() & self.params.keys()}
        return self._loss.with_params(**params)(margin, y, *masks, **named)

    def with_params(self, **values: Parameter) -> "Objective":
        """A copy with other values for the loss's named arguments."""
        return Objective(self._loss.with_params(**values))

    def with_options(self, **options: Any) -> "Objective":
        """A copy with other options; `jaxobj.objective` lists them."""
        return Objective(self._loss.with_options(**options))

    def prediction(self, margin: Numbers) -> PyTree:
        """The link, applied to each row of `margin`."""
        count_rows(margin := floats(margin, "margin"), "margin")
        return self._loss.prediction(margin)

    def derivatives(
        self,
        margin: Numbers,
        y: Labels,
        *,
        sample_weight: Numbers | None = None,
        offset: Numbers | None = None,
    ) -> tuple[Array, Array]:
        """Each row's gradient and Hessian at `offset + margin`, times its weight."""
        return self._run(checked.derivatives, margin, y, sample_weight, offset)

    def safe_derivatives(
        self,
        margin: Numbers,
        y: Labels,
        *,
        sample_weight: Numbers | None = None,
        offset: Numbers | None = None,
    ) -> tuple[Array, Array]:
        """Derivatives that any tree learner can use with its default settings.

        Where Newton's step is sound they are the true ones; elsewhere the curvature is a secant.
        Unless the curvature is already near 1, both are divided by its typical size.
        """
        return self._run(checked.safe_derivatives, margin, y, sample_weight, offset)

    def loss(
        self,
        margin: Numbers,
        y: Labels,
        *,
        sample_weight: Numbers | None = None,
        offset: Numbers | None = None,
    ) -> Array:
        """The weighted mean of the loss over rows."""
        return self._run(checked.loss, margin, y, sample_weight, offset)

    def row_losses(
        self,
        margin: Numbers,
        y: Labels,
        *,
        sample_weight: Numbers | None = None,
        offset: Numbers | None = None,
    ) -> Array:
        """Each row's loss, times its weight. Where rows are coupled, it is the row's share."""
        return self._run(checked.row_losses, margin, y, sample_weight, offset)

    @any_mesh
    def intercept(
        self, y: Labels, *, sample_weight: Numbers | None = None, offset: Numbers | None = None
    ) -> Array:
        """The constant margin that minimises `loss`, or a finite stand-in if none does."""
        rows, shape = self._loss.read(y, sample_weight, offset)
        return settle(*checked.intercept(self._loss.identified(rows, shape), rows, shape))

    @any_mesh
    def check(
        self,
        y: Labels,
        *,
        margin: Numbers | None = None,
        sample_weight: Numbers | None = None,
        offset: Numbers | None = None,
    ) -> Report:
        """A readable report on the loss for these labels, at the intercept or at `margin`."""
        at = None if margin is None else jnp.asarray(floats(margin, "margin"))
        rows, shape = self._loss.read(
            y, sample_weight, offset, None if at is None else at.shape[1:]
        )
        known = self._loss.identified(rows, shape)
        rows, status = checked.screened(known, rows, shape)
        status.check()
        if at is None:
            intercept = checked.intercept(known, rows, shape)[0]
            place = f"the intercept {np.array2string(np.asarray(intercept), precision=4)}"
            at = rows.at_constant(intercept)
        else:
            require_rows(at, "margin", len(rows), "y")
            place, at = "the given margins", rows.shifted(at)
        return report_on(known, at, rows, f"{self!r} on {len(rows)} rows, at {place}:")

    @functools.partial(any_mesh, has_markers=False)  # so `jax.debug_nans` sees into the loss
    def _run[T](
        self,
        stage: checked.Stage[T],
        given: Numbers,
        y: Labels,
        sample_weight: Numbers | None,
        offset: Numbers | None,
    ) -> T:
        margin = self._loss.read_margin(given)
        rows, _ = self._loss.read(y, sample_weight, offset, margin.shape[1:])
        require_rows(margin, "margin", len(rows), "y")
        shapes = {margin.shape[1:], getattr(rows.y, "shape", margin.shape)[1:]}
        if margin.ndim > 2 or (shapes == {(), (1,)} and self.outputs != 1):
            raise ValueError(
                f"`margin` has shape {margin.shape} and `y` has {jax.tree.map(jnp.shape, rows.y)}. "
                "Use [n] for one output and [n, K] for several; flatten a column with `.ravel()`."
            )
        is_derived = stage not in (checked.loss, checked.row_losses) or is_traced(
            self, margin, rows
        )
        known = self._loss.identified(rows, margin.shape[1:], is_derived=is_derived)
        return settle(*checked.run(stage, known, margin, rows))


Objective.__doc__ = _Doc(Objective.__doc__)  # type: ignore[assignment]


def unwrapped(objective: Objective) -> RowLoss:
    """What the library works with."""
    return objective._loss


def _applied(loss: Callable[..., ArrayLike]) -> Callable[..., ArrayLike]:
    """A `partial` of an objective is that objective, with its link, and other parameters."""
    inner, keywords = unwrap_partial(loss)
    return inner.with_params(**keywords) if isinstance(inner, Objective) else loss


def wrapped(kind: type[RowLoss], loss: Callable[..., ArrayLike], **options: Any) -> Objective:
    """A function, or the one in another objective with its settings, as a `kind` of loss."""
    own = unwrapped(loss) if isinstance(loss := _applied(loss), Objective) else RowLoss.of(loss)
    return Objective(kind(**vars(own)).with_options(**options))


@overload
def objective(loss: Callable[..., ArrayLike], /, **options: Any) -> Objective: ...


@overload
def objective(
    loss: None = None, /, **options: Any
) -> Callable[[Callable[..., ArrayLike]], Objective]: ...


def objective(loss: Callable[..., ArrayLike] | None = None, /, **options: Any) -> Any:
    """Turn `loss(margin, y, params…)`, a scalar for one row, into an `Objective`.

    Use it as a decorator, with or without these options:

    - `outputs`: the length of one row's margin, if it is a vector.
    - `hessian`: `"diagonal"` (the default) or `"full"`.
    - `link`: one row's margin to its prediction, which may be a pytree.
    - `start`: where the search for the intercept starts, for a loss undefined at 0.
    - `labels`: one row's `y` to whether it is valid. The default is that it is finite.

    `link` and `labels` receive any of the loss's parameters that they name after a `*`.
    """
    if loss is None:
        return functools.partial(objective, **options)
    if isinstance(loss := _applied(loss), Objective):
        return loss.with_options(**options)
    return wrapped(RowLoss, loss, **options)
