"""A loss as the user defined it: a function, its parameters and its options."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import floats, whole_number
from jaxobj._core.pytree import pytree, static
from jaxobj._core.types import Labels, Numbers, Parameter, PyTree
from jaxobj.data.labels import read_offset, read_rows
from jaxobj.data.rows import Rows
from jaxobj.objectives import parameters
from jaxobj.objectives.pickling import by_name, name_through_owner

MAX_OUTPUTS = 10_000
_OPTIONS = ("outputs", "hessian", "link", "start", "labels")


@pytree
class Definition:
    function: Callable[..., ArrayLike] = static()
    traced_params: dict[str, Parameter] = dataclasses.field(default_factory=dict)
    static_params: tuple[tuple[str, Parameter], ...] = static(default=())
    outputs: int | Callable[..., int | None] | None = static(default=None)
    hessian: str = static(default="diagonal")
    link: Callable[..., PyTree] | None = static(default=None)
    start: float | tuple[float, ...] = static(default=0.0)
    labels: Callable[..., ArrayLike] | None = static(default=None)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def params(self) -> dict[str, Parameter]:
        return {**dict(self.static_params), **self.traced_params}

    @classmethod
    def of(cls, loss: Callable[..., ArrayLike]) -> Self:
        if not callable(loss):
            raise TypeError(
                f"An objective must be made from a function `loss(margin, y)`, not {loss!r}."
            )
        function, keywords = parameters.unwrap_partial(loss)
        bare = cls(function)
        parameters.require_margin_first(function, f"The loss `{bare.name}`")
        defaults = {
            k: v for k, v in bare.named_arguments().items() if v is not inspect.Parameter.empty
        }
        return bare.with_params(**defaults).with_params(**keywords)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v}' for k, v in self.params.items())})"

    def with_params(self, **values: Parameter) -> Self:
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
        if unknown := sorted(options.keys() - set(_OPTIONS)):
            raise TypeError(
                f"Unknown option {unknown}. Choose from {_OPTIONS}, or use `with_params`."
            )
        if options.get("hessian", "full") not in ("diagonal", "full"):
            raise ValueError(f"`hessian` must be 'diagonal' or 'full', not {options['hessian']!r}.")
        for name in ("link", "labels"):
            if options.get(name) is not None and not callable(options[name]):
                raise TypeError(f"`{name}` must be a function or None, not {options[name]!r}.")
        if options.get("outputs") is not None and not callable(options["outputs"]):
            options["outputs"] = whole_number(options["outputs"], "outputs", 1, MAX_OUTPUTS)
        if "start" in options:
            start = np.asarray(options["start"], float).tolist()
            options["start"] = tuple(start) if isinstance(start, list) else start
        return dataclasses.replace(self, **options)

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

    def read_margin(self, given: Numbers) -> Array:
        return floats(given, "margin")

    def __reduce__(self) -> tuple[Any, ...]:
        fields = [getattr(self, field.name) for field in dataclasses.fields(self)]
        name_through_owner(self.function)
        return type(self), tuple(map(by_name, fields))
