"""A loss that is an argument of a program, and not a part of it. A new one compiles no program."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxobj._core.arrays import float_type
from jaxobj._core.pytree import pytree, static
from jaxobj._core.types import PyTree
from jaxobj.data.rows import Rows
from jaxobj.kernels.cpu import plug
from jaxobj.kernels.cpu.arithmetic import Untranslatable
from jaxobj.objectives.rowwise import RowLoss

_MOST_PARAMS = 8
_ACCEPTS, _LOSS = range(2)  # among the functions; the derivatives follow the loss


@dataclasses.dataclass(frozen=True)
class _Kept:
    code: object = dataclasses.field(default=None, compare=False)


@pytree
class _Plugged(RowLoss):
    kept: _Kept = static(default=_Kept())

    def __call__(self, margin: ArrayLike, y: PyTree) -> Array:
        return self._call(_LOSS, jnp.asarray(margin), y)

    def accepts(self, y: PyTree, shape: tuple[int, ...]) -> Array:
        return self._call(_ACCEPTS, jnp.zeros((), float_type()), y) > 0

    def _call(self, index: int, margin: Array, y: PyTree) -> Array:
        addresses, values = self.traced_params["addresses"], self.traced_params["values"]
        return plug.call(addresses, values, margin, *jax.tree.leaves(y), index=index)


@functools.lru_cache(maxsize=128)
def _machine_code(
    objective: PyTreeDef, labels: PyTreeDef, dtypes: tuple[np.dtype, ...], is_derived: bool
) -> tuple[np.ndarray, object] | None:
    def of_scalars(use: Callable[[RowLoss, Array, PyTree], Array]) -> Any:
        def function(*scalars: Array) -> Array:
            params, (margin, *y) = scalars[:shared], scalars[shared:]
            return use(objective.unflatten(params), margin, labels.unflatten(y))

        return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))

    def curvature(loss: RowLoss, margin: Array, y: PyTree) -> Array:
        return jax.jvp(lambda m: jax.grad(loss)(m, y), (margin,), (jnp.ones_like(margin),))[1]

    shared = objective.num_leaves
    uses: list[Callable[..., Array]] = [
        lambda loss, margin, y: loss.accepts(y, ()).astype(margin.dtype),
        lambda loss, margin, y: loss(margin, y),
        *[lambda loss, margin, y: jax.grad(loss)(margin, y), curvature] * is_derived,
    ]
    try:
        return plug.compiled(list(map(of_scalars, uses)), shared)
    except Untranslatable:
        return None


def plugged(objective: RowLoss, rows: Rows, *, is_derived: bool = True) -> RowLoss:
    """An identified objective of one output, as machine code if it is arithmetic on scalars."""
    (params, structure), (y, labels) = jax.tree.flatten(objective), jax.tree.flatten(rows.y)
    params, dtype = jax.device_get(params), float_type()
    if (
        type(objective) is not RowLoss
        or len(params) > _MOST_PARAMS
        or any(np.ndim(x) or np.asarray(x).dtype.kind != "f" for x in params)
        or any(x.ndim != 1 for x in y)
    ):
        return objective
    dtypes = (dtype,) * (len(params) + 1) + tuple(x.dtype for x in y)
    if (code := _machine_code(structure, labels, dtypes, is_derived)) is None:
        return objective
    values = np.array(params + [0] * (_MOST_PARAMS - len(params)), dtype)
    traced = jax.device_put({"addresses": code[0], "values": values})
    return _Plugged(plugged, traced, start=objective.start, kept=_Kept(code[1]))  # type: ignore[arg-type]
