"""The options for how a tree grows, which `grow_tree`, `fit` and the estimators all take."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypedDict

from jax.typing import ArrayLike

from jaxobj._core.types import Interactions, Monotone


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Growth:
    """As given. `read_limits` reads them."""

    max_depth: int | None = None
    max_leaves: int | None = None
    min_child_rows: ArrayLike = 1
    colsample_node: ArrayLike | None = None
    monotone: Monotone | None = None
    interactions: Interactions | None = None


class GrowthKeywords(TypedDict, total=False):
    """The same, as type checkers need them."""

    max_depth: int | None
    max_leaves: int | None
    min_child_rows: ArrayLike
    colsample_node: ArrayLike | None
    monotone: Monotone | None
    interactions: Interactions | None


def read_growth(keywords: GrowthKeywords, function: Callable[..., object]) -> Growth:
    """An unknown keyword is reported among all of the `function`'s."""
    if unknown := sorted(keywords.keys() - GrowthKeywords.__optional_keys__):
        known = inspect.signature(function).parameters.values()
        options = ", ".join(x.name for x in known if x.kind is x.KEYWORD_ONLY)
        raise TypeError(
            f"Got an unexpected keyword argument {unknown[0]!r}. These are known: {options}."
        )
    return Growth(**keywords)


def with_growth_keywords[F: Callable[..., Any]](function: F) -> F:
    """Show them in its signature, in place of `**growth`."""
    signature = inspect.signature(function)
    own = [*signature.parameters.values()][:-1]
    vars(function)["__signature__"] = signature.replace(
        parameters=[*own, *inspect.signature(Growth).parameters.values()]
    )
    return function
