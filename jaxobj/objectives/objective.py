"""`Objective`: a scalar loss for one row, and everything that autodiff makes of it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import floats, require_rows, whole_number
from jaxobj._core.pytree import is_traced, pytree
from jaxobj._core.status import (
    settle,
)
from jaxobj._core.types import Labels, Numbers, Parameter, PyTree
from jaxobj.data.rows import Rows, read_offset, read_rows
from jaxobj.kernels.sharding import any_mesh
from jaxobj.objectives import checked, parameters
from jaxobj.objectives.pickling import by_name, name_through_owner
from jaxobj.objectives.report import Report, report_on
from jaxobj.objectives.rowwise import RowLoss

MAX_OUTPUTS = 10_000
_OPTIONS = ("outputs", "hessian", "link", "start", "labels")


@pytree
class Objective(RowLoss):
    """A loss with its parameters and options. Make one with `jaxobj.objective`."""

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v}' for k, v in self.params.items())})"

    def with_params(self, **values: Parameter) -> Self:
        """A copy with other values for the loss's named arguments."""
        known, old = self.named_arguments(), self.params
        if "**" not in known and (unknown := sorted(values.keys() - known.keys())):
            raise TypeError(
                f"The loss `{self.name}` has no parameter {unknown}; it has {list(known)}."
            )
        params = old | {k: parameters.normalise(v, old.get(k)) for k, v in values.items()}
        traced = {k: v for k, v in params.items() if parameters.is_dynamic(v)}
        fixed = tuple(sorted((k, v) for k, v in params.items() if k not in traced))
        return dataclasses.replace(self, traced_params=traced, static_params=fixed)

    def named_arguments(self) -> dict[str, Parameter]:
        return parameters.named_arguments(self.function, skip=2)

    def with_options(self, **options: Any) -> Self:
        """A copy with other options; `jaxobj.objective` lists them."""
        if unknown := sorted(options.keys() - set(_OPTIONS)):
            raise TypeError(
                f"Unknown option {unknown}. Choose from {_OPTIONS}, or use `with_params`."
            )
        if options.get("hessian", "full") not in ("diagonal", "full"):
            raise ValueError(f"`hessian` must be 'diagonal' or 'full', not {options['hessian']!r}.")
        if options.get("outputs") is not None and not callable(options["outputs"]):
            options["outputs"] = whole_number(options["outputs"], "outputs", 1, MAX_OUTPUTS)
        if "start" in options:
            start = np.asarray(options["start"], float).tolist()
            options["start"] = tuple(start) if isinstance(start, list) else start
        return dataclasses.replace(self, **options)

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

    @any_mesh
    def intercept(
        self, y: Labels, *, sample_weight: Numbers | None = None, offset: Numbers | None = None
    ) -> Array:
        """The constant margin that minimises `loss`, or a finite stand-in if none does."""
        rows, shape = self.read(y, sample_weight, offset)
        return settle(*checked.intercept(self.identified(rows, shape), rows, shape))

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
        rows, shape = self.read(y, sample_weight, offset, None if at is None else at.shape[1:])
        known = self.identified(rows, shape)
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

    def prediction(self, margin: Array) -> PyTree:
        """The link, applied to each row of `margin`."""
        if self.link is None:
            return margin
        return jax.vmap(functools.partial(parameters.call_with, self.link, available=self.params))(
            margin
        )

    def read(
        self,
        y: Labels,
        sample_weight: Numbers | None,
        offset: Numbers | None,
        shape: tuple[int, ...] | None = None,
    ) -> tuple[Rows, tuple[int, ...]]:
        """The rows, and the shape of one row's margin, which is `shape` if that is given."""
        rows = read_rows(y, sample_weight)
        outputs = self.outputs
        if callable(outputs):
            outputs = (
                None
                if shape is not None
                else parameters.call_with(outputs, rows, available=self.params)
            )
        if outputs is not None:
            outputs = whole_number(outputs, "outputs", 1, MAX_OUTPUTS)
            if shape not in (None, (outputs,)):
                raise ValueError(
                    f"The loss has {outputs} outputs, but a row of `margin` has shape {shape}."
                )
        shape = shape or (() if outputs is None else (outputs,))
        return dataclasses.replace(rows, offset=read_offset(offset, len(rows), "y", shape)), shape

    @functools.partial(any_mesh, has_markers=False)  # so `jax.debug_nans` sees into the loss
    def _run[T](
        self,
        stage: checked.Stage[T],
        given: Numbers,
        y: Labels,
        sample_weight: Numbers | None,
        offset: Numbers | None,
    ) -> T:
        margin = floats(given, "margin")
        rows, _ = self.read(y, sample_weight, offset, margin.shape[1:])
        require_rows(margin, "margin", len(rows), "y")
        shapes = {margin.shape[1:], getattr(rows.y, "shape", margin.shape)[1:]}
        if margin.ndim > 2 or (shapes == {(), (1,)} and self.outputs != 1):
            raise ValueError(
                f"`margin` has shape {margin.shape} and `y` has {jax.tree.map(jnp.shape, rows.y)}. "
                "Use [n] for one output and [n, K] for several; flatten a column with `.ravel()`."
            )
        is_derived = stage is not checked.loss or is_traced(self, margin, rows)
        known = self.identified(rows, margin.shape[1:], is_derived=is_derived)
        return settle(*checked.run(stage, known, margin, rows))

    def __reduce__(self) -> tuple[Any, ...]:
        fields = [getattr(self, field.name) for field in dataclasses.fields(self)]
        name_through_owner(self.function)
        return type(self), tuple(map(by_name, fields))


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
    if isinstance(loss, Objective):
        return loss.with_options(**options)
    if not callable(loss):
        raise TypeError(
            f"An objective must be a function `loss(margin, y)` or a name, not {loss!r}."
        )
    function, keywords = parameters.unwrap_partial(loss)
    bare = Objective(function)
    parameters.require_margin_first(function, f"The loss `{bare.name}`")
    defaults = {k: v for k, v in bare.named_arguments().items() if v is not inspect.Parameter.empty}
    return bare.with_params(**defaults).with_params(**keywords).with_options(**options)
