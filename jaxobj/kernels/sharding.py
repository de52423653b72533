"""Rows that are spread over devices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec


class RowShards(NamedTuple):
    """A mesh, and the axis or axes of it that the rows are split along."""

    mesh: Any
    axis: Any

    def spec(self, row_axis: int | None) -> PartitionSpec:
        return PartitionSpec() if row_axis is None else PartitionSpec(*[None] * row_axis, self.axis)

    def map(self, function: Callable[..., Any], in_rows: Any, out_rows: Any) -> Callable[..., Any]:
        """Run `function` on each device's own rows."""
        in_specs, out_specs = jax.tree.map(
            self.spec, (in_rows, out_rows), is_leaf=lambda axis: axis is None
        )
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )


def row_shards(array: Any) -> RowShards | None:
    """How a concrete array's rows are spread, if they are."""
    sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not sharding.spec or sharding.spec[0] is None:
        return None
    mesh: Any = sharding.mesh
    automatic = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    return RowShards(automatic, sharding.spec[0])


def with_rows_on(shards: RowShards | None, arrays: Any) -> Any:
    """`arrays`, with their rows spread as `shards` says."""
    if shards is None:
        return arrays
    return jax.device_put(arrays, NamedSharding(shards.mesh, shards.spec(0)))
