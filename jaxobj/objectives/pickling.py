"""Letting pickle find the functions inside an objective by name."""

import dataclasses
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any


def _look_up(function: object, path: str) -> Any:
    module = sys.modules.get(getattr(function, "__module__", ""))
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module)


def name_through_owner(function: Callable[..., object]) -> None:
    """A decorated loss's name belongs to its objective, so name it and its lambdas as fields."""
    path = getattr(function, "__qualname__", "").removesuffix(".function")
    owner = _look_up(function, path)
    if getattr(owner, "function", None) is not function:
        return
    for field in ("function", "link", "labels", "outputs"):
        value = getattr(owner, field)
        if value is function or getattr(value, "__name__", "") == "<lambda>":
            value.__module__, value.__qualname__ = function.__module__, f"{path}.{field}"


@dataclasses.dataclass
class _Name:
    name: str

    def __reduce__(self) -> tuple[Callable[[str], object], tuple[str]]:
        return pkgutil.resolve_name, (self.name,)


def by_name(value: object) -> object:
    """`value` or, for a library's jitted function such as `jax.nn.sigmoid`, a reference to it."""
    path = getattr(value, "__qualname__", "")
    found = _look_up(value, path)
    if inspect.isfunction(value):  # a worker process sends back a copy of a function in __main__
        is_copy = "<locals>" not in path and getattr(found, "__code__", None) == value.__code__
        return found if is_copy else value
    if not path or found is not value:
        return value
    return _Name(f"{value.__module__}:{path}")
