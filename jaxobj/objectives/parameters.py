"""A loss's named arguments: which are traced, and which are part of the program."""

import functools
import inspect
import numbers
import re
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._core.pytree import is_traced
from jaxobj._core.types import Parameter

# A clear word decides by itself. A short one needs the other argument to agree.
_NAMES = (
    (3, "margin pred predt prediction predicted hat logit output forecast approx"),
    (-3, "true truth label target actual observed ob"),
    (1, "m p f mu eta score prob proba raw"),
    (-1, "y t"),
)


def unwrap_partial[T](function: Callable[..., T]) -> tuple[Callable[..., T], dict[str, Parameter]]:
    """A keyword `partial` as its function and keywords, so that a fresh one does not recompile."""
    if isinstance(function, functools.partial) and not function.args:
        return function.func, dict(function.keywords)
    return function, {}


def named_arguments(function: Callable[..., object], skip: int) -> dict[str, Parameter]:
    """The arguments after the first `skip`, with their defaults. `**` stands for `**kwargs`."""
    return {
        "**" if p.kind is p.VAR_KEYWORD else p.name: p.default
        for p in list(inspect.signature(function).parameters.values())[skip:]
        if p.kind not in (p.VAR_POSITIONAL, p.POSITIONAL_ONLY)
    }


def _likeness(name: str) -> int:
    """Positive if a name suggests the margin, and negative if it suggests the labels."""
    words = re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    spellings = {word.removesuffix("s") for word in words}
    spellings |= {word.removeprefix("y") for word in spellings}  # as in `ytrue`
    return next((weight for weight, known in _NAMES if spellings & set(known.split())), 0)


def require_margin_first(function: Callable[..., object], what: str) -> None:
    """scikit-learn's order would train the mirror image of the loss, and only the names show it."""
    names = list(inspect.signature(function).parameters)[:2]
    if len(names) == 2 and _likeness(names[1]) - _likeness(names[0]) >= 2:
        raise TypeError(
            f"{what} takes `({names[0]}, {names[1]})`, but is called as `(margin, y)`: the "
            "prediction comes first. Swap the two arguments or, if they are right, rename them."
        )


def normalise(value: Parameter, previous: Parameter) -> Parameter:
    """Lists of numbers become arrays, and `delta=2` a float where `delta` was a float before."""
    if isinstance(value, list | tuple) and value and is_traced(value[0]) and not np.ndim(value[0]):
        return jnp.asarray(value)
    if isinstance(value, list | tuple) and all(isinstance(v, numbers.Real) for v in value):
        is_shape = isinstance(value, tuple) and all(isinstance(v, int) for v in value)
        is_real = is_dynamic(previous) and jnp.issubdtype(
            jnp.result_type(*jax.tree.leaves(previous)), np.floating
        )
        return (
            value
            if is_shape and not is_dynamic(previous)
            else np.asarray(value, float if is_real else None)
        )
    if hasattr(value, "to_numpy"):  # a column of a table
        return value.to_numpy()
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return float(value) if is_dynamic(previous) else int(value)
    return float(value) if isinstance(value, np.floating) else value


def is_dynamic(value: object) -> bool:
    leaves = jax.tree.leaves(value)
    is_numeric = [isinstance(leaf, float | np.ndarray | jax.Array) for leaf in leaves]
    return any(is_numeric) and all(
        isinstance(leaf, int | float | np.ndarray | jax.Array) for leaf in leaves
    )


def call_with[T](
    function: Callable[..., T], *arguments: object, available: Mapping[str, object]
) -> T:
    """Call `function`, adding whichever `available` values it names as keyword-only arguments."""
    parameters = inspect.signature(function).parameters.values()
    wanted = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name in available]
    return function(*arguments, **{name: available[name] for name in wanted})
