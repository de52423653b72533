"""Rows that are spread over devices."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Mapping, Sized
from typing import Any, NamedTuple, cast, overload

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxobj._core.process import allows_nan, is_watched, refuse_forked_child
from jaxobj._core.pytree import is_traced, is_tracing
from jaxobj._core.types import PyTree
from jaxobj.kernels.base import MeshAxis


class RowShards(NamedTuple):
    """A mesh, and the axis or axes of it that the rows are split along."""

    mesh: Mesh | AbstractMesh
    axis: MeshAxis

    @property
    def size(self) -> int:
        names = self.axis if isinstance(self.axis, tuple) else (self.axis,)
        return math.prod(self.mesh.shape[name] for name in names)

    def spec(self, row_axis: int | None) -> PartitionSpec:
        return PartitionSpec() if row_axis is None else PartitionSpec(*[None] * row_axis, self.axis)

    def map[T](
        self, function: Callable[..., T], in_rows: PyTree, out_rows: PyTree
    ) -> Callable[..., T]:
        """Run `function` on each device's own rows."""
        in_specs, out_specs = jax.tree.map(
            self.spec, (in_rows, out_rows), is_leaf=lambda axis: axis is None
        )
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )


# Under a trace only explicit mesh axes show in a type, so `any_mesh` notes them, by row count.
_traced_shards: contextvars.ContextVar[Mapping[int, RowShards]] = contextvars.ContextVar("shards")


def _sharding(array: object) -> NamedSharding | None:
    is_tracer = isinstance(array, jax.core.Tracer)
    sharding = getattr(jax.typeof(array) if is_tracer else array, "sharding", None)
    return sharding if type(sharding) is NamedSharding and not sharding.mesh.empty else None


@overload
def _automatic(mesh: Mesh) -> Mesh: ...
@overload
def _automatic(mesh: AbstractMesh) -> AbstractMesh: ...
def _automatic(mesh: Mesh | AbstractMesh) -> Mesh | AbstractMesh:
    kinds = tuple(AxisType.Auto if kind == AxisType.Explicit else kind for kind in mesh.axis_types)
    if isinstance(mesh, Mesh):
        return Mesh(mesh.devices, mesh.axis_names, kinds)
    return mesh.update_axis_types(dict(zip(mesh.axis_names, kinds, strict=True)))


def row_shards(array: Sized) -> RowShards | None:
    """How an array's rows are spread, if they are."""
    sharding = _sharding(array)
    if sharding and sharding.spec and sharding.spec[0] is not None:
        return RowShards(_automatic(sharding.mesh), sharding.spec[0])
    return _traced_shards.get({}).get(len(array)) if is_traced(array) else None


def with_rows_on(shards: RowShards | None, arrays: PyTree) -> PyTree:
    """`arrays`, with their rows spread as `shards` says."""
    if shards is None:
        return arrays
    place = jax.lax.with_sharding_constraint if is_traced(arrays) else jax.device_put
    return place(arrays, NamedSharding(shards.mesh, shards.spec(0)))


def _retyped(
    array: Array, mesh: Mesh | AbstractMesh, traced_spec: Callable[[Array], PartitionSpec]
) -> Array:
    """The same array, on the same devices, but on `mesh`."""
    if is_traced(array):
        return jax.sharding.reshard(array, NamedSharding(mesh.abstract_mesh, traced_spec(array)))
    if sharding := _sharding(array):
        concrete: Any = sharding.mesh
        own = Mesh(concrete.devices, mesh.axis_names, mesh.axis_types)
        return jax.device_put(array, NamedSharding(own, sharding.spec))
    return array


def needs_no_care() -> bool:
    """Whether a call on NumPy's arrays may do without `any_mesh`. A forked child is refused."""
    refuse_forked_child()
    return jax.sharding.get_abstract_mesh().empty and not is_watched()


def any_mesh[F: Callable[..., object]](function: F, *, has_markers: bool = True) -> F:
    """Let a public function take arrays on explicit mesh axes, as `jax.make_mesh` gives.

    Inside, the axes are automatic, so that the compiler places what lies between the kernels.
    Every public computation comes through here, so this is also where a forked child is refused,
    and where results that use NaN as a marker are hidden from `jax.debug_nans`.
    """

    @functools.wraps(function)
    def call(*arguments: object, **keywords: object) -> object:
        refuse_forked_child()
        leaves = list(filter(_sharding, jax.tree.leaves((arguments, keywords))))
        meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in leaves)]
        mesh = next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)
        if mesh is None:
            return function(*arguments, **keywords)
        spread = {len(x): shards for x in leaves if x.ndim and (shards := row_shards(x))}

        def row_spec(array: Array) -> PartitionSpec:
            axes = [axis for axis, size in enumerate(array.shape) if size in spread]
            return spread[array.shape[axes[0]]].spec(axes[0]) if axes else PartitionSpec()

        with contextlib.ExitStack() as stack:
            stack.callback(_traced_shards.reset, _traced_shards.set(spread))
            if is_tracing():
                stack.enter_context(jax.sharding.use_abstract_mesh(_automatic(mesh)))
            elif not meshes[0].empty:
                stack.enter_context(jax.set_mesh(_automatic(jax.sharding.get_mesh())))
            arguments, keywords = jax.tree.map(
                lambda x: _retyped(x, _automatic(mesh), lambda _: PartitionSpec()),
                (arguments, keywords),
            )
            result = function(*arguments, **keywords)
        return jax.tree.map(lambda x: _retyped(x, mesh, row_spec), result)

    return cast(F, allows_nan(call) if has_markers else call)
