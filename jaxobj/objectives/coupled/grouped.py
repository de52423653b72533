"""What ranking and Cox objectives share: named columns, one output, and leaves that interact."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj._core.pytree import pytree
from jaxobj._core.types import Labels, Numbers, PyTree
from jaxobj.data.labels import as_named_columns
from jaxobj.data.rows import Rows
from jaxobj.kernels.sharding import row_shards
from jaxobj.objectives.coupled.base import Coupled
from jaxobj.steps.apart import Apart

_SHARDED = (
    "This loss couples rows, so they cannot be sharded across devices. Gather them onto one, "
    "with `jax.device_put(array, jax.devices()[0])`."
)


@pytree
class CoupledRows(Rows):
    layout: PyTree = None  # which rows belong together
    gain: Array | None = None  # for NDCG; `screen` finds it, so that rounds need not

    def __post_init__(self) -> None:
        if self.shards is not None:
            raise ValueError(_SHARDED)


class Grouped(Coupled):
    """A subclass arranges the rows by one of their columns."""

    columns: ClassVar[tuple[str, str]]

    def with_options(self, **options: Any) -> Self:
        if options.get("outputs") is not None or options.get("hessian") == "full":
            raise ValueError(
                f"`{self.name}` couples rows, so it has one output and a diagonal Hessian."
            )
        return super().with_options(**options)

    def read(
        self,
        y: Labels,
        sample_weight: Numbers | None,
        offset: Numbers | None,
        shape: tuple[int, ...] | None = None,
    ) -> tuple[Rows, tuple[int, ...]]:
        if shape:
            raise ValueError(
                f"`{self.name}` has one output, but a row of the margin has shape {shape}. "
                "Flatten a column with `.ravel()`."
            )
        columns = self._named_columns(y)
        _refuse_shards(columns, sample_weight, offset)
        columns, layout = self.arrange(columns)
        rows, _ = super().read(columns, sample_weight, offset, ())
        return CoupledRows(rows.y, rows.weight, rows.offset, layout=layout), ()

    def arrange(self, columns: dict[str, PyTree]) -> tuple[dict[str, PyTree], PyTree]:
        """The columns as numbers, and the layout of the rows."""
        raise NotImplementedError

    def slopes(self, margin: Array, rows: Rows, home: Array | None = None) -> Array:
        return self.evaluate(margin, rows)[1]

    def apart(self, margin: Array, rows: Rows, g: Array, h: Array) -> Apart:
        known = rows.unweighted(g), rows.unweighted(h)
        loss = jax.tree_util.Partial(_as_far_as_known, self.reach(margin, rows, g))
        return Apart(loss, jnp.zeros_like(margin), known)

    def reach(self, margin: Array, rows: Rows, g: Array) -> Array:
        """How far a row's derivatives hold. Margins that only compare rows are logits."""
        return jnp.ones((), margin.dtype)

    def find_intercept(self, rows: Rows, shape: tuple[int, ...]) -> Array:
        """Only differences between margins count, unless a subclass says otherwise."""
        return self.start_value(shape)

    def _named_columns(self, y: object) -> dict[str, PyTree]:
        y = as_named_columns(y)
        if not isinstance(y, Mapping) or y.keys() != set(self.columns):
            given = f"the columns {list(y)}" if isinstance(y, Mapping) else type(y).__name__
            raise ValueError(
                f"`{self.name}` needs `y` as a dict or table with exactly the columns "
                f"{list(self.columns)}, not {given}."
            )
        return dict(y)

    def read_margin(self, given: Numbers) -> Array:
        _refuse_shards(given)
        return super().read_margin(given)


def _refuse_shards(*arguments: object) -> None:
    leaves = jax.tree.leaves(arguments, is_leaf=lambda x: isinstance(x, list))
    if any(map(row_shards, leaves)):
        raise ValueError(_SHARDED)


def _as_far_as_known(reach: Array, shift: Array, derivatives: tuple[Array, Array]) -> Array:
    """A row's loss as its derivatives describe it: downhill, up to its Newton step.

    It is level beyond `reach`, and NaN wherever nothing is known.
    """
    g, h = derivatives
    is_known = (shift == 0) | ((g * shift < 0) & (h * shift**2 <= -g * shift))
    shift = jnp.where(abs(shift) <= reach, shift, jnp.sign(shift) * reach)
    return jnp.where(is_known, g * shift + h * shift**2 / 2, jnp.nan)
