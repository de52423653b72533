"""Frozen dataclasses that JAX can transform."""

import dataclasses
from typing import Any, dataclass_transform

import jax


def static(**options: Any) -> Any:
    """A field that is part of the compiled program, and not traced."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass whose fields, unless `static`, are traced."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def is_traced(*trees: object) -> bool:
    """Whether any value is unknown, because `jit`, `vmap` or `grad` is tracing it."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_tracing() -> bool:
    """Whether `jit` is tracing, so that even known values would give traced results."""
    return is_traced(jax.device_put(0))
