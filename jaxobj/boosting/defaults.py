"""The options that a user left to us, where the best value depends on the loss or the table."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxobj._core.pytree import is_traced
from jaxobj.boosting.ensemble import Ensemble
from jaxobj.data.rows import Rows
from jaxobj.objectives.outputs import Outputs, kind_of_outputs
from jaxobj.objectives.rowwise import RowLoss


class Options[T](NamedTuple):
    """As given, None is for us to choose. As chosen, it is for `read_limits` to."""

    shared_trees: bool | None
    max_depth: int | None
    max_leaves: int | None
    reg_lambda: T
    min_child_weight: T
    min_child_rows: T


type Given = Options[ArrayLike | None]

# `reg_lambda`, `min_child_weight` and `min_child_rows`.
_TEXTBOOK = 1.0, 1.0, 1
# Once a class is told apart, its Hessians all but vanish, and limits on their sum stop its trees.
# With rows enough, a leaf is better held to a number of rows. Tables in between get a blend.
_FOR_CLASSES = 0.1, 0.001, 20
_FEW_ROWS, _MANY_ROWS = 1500, 15_000
# A class lies in a corner of the table, which level-wise trees spend too few of their leaves on.
_BEST_FIRST_ROWS, _LEAVES = 5000, 31


def _read_sharing(
    given: object, loss: RowLoss, is_several: bool, init: Ensemble | None
) -> bool | None:
    if not isinstance(given, bool | np.bool_ | None):
        raise TypeError(f"`shared_trees` must be True, False or None, not {given!r}.")
    if not is_several:
        return True
    if init is not None and given not in (None, not init.trees.by_output):
        raise ValueError(f"`init` was trained with `shared_trees={not given}`. Leave that out.")
    given = given if init is None else not init.trees.by_output
    if loss.hessian == "full" and given not in (None, True):
        raise ValueError(
            "A full Hessian needs shared trees, but these are a tree for each output. Use "
            "`hessian='diagonal'`, or `shared_trees=True` from the first round."
        )
    return True if loss.hessian == "full" else None if given is None else bool(given)


def _balanced_rows(rows: Rows, classes: int) -> Any:
    """How many there would be if every class had as many as the middle one."""
    xp: ModuleType = jnp if is_traced(rows) else np
    y, weight = (rows.y, rows.weight) if xp is jnp else jax.device_get((rows.y, rows.weight))
    counts = xp.ones(len(rows)) if weight is None else 1.0 * (weight > 0)
    if getattr(y, "ndim", None) != 1:
        return counts.sum()
    place = xp.clip(xp.nan_to_num(y), 0, classes - 1).astype(int)
    sizes = xp.bincount(place, counts, **{"length" if xp is jnp else "minlength": classes})
    return xp.minimum(counts.sum(), classes * xp.median(sizes))


def _for_classes(given: Given, rows: Rows, classes: int) -> tuple[Given, tuple[ArrayLike, ...]]:
    count = _balanced_rows(rows, classes)
    xp = jnp if is_traced(count) else np
    share = xp.log(xp.clip(count, _FEW_ROWS, _MANY_ROWS) / _FEW_ROWS) / np.log(
        _MANY_ROWS / _FEW_ROWS
    )
    ridge, cover, least = (
        a * (b / a) ** share for a, b in zip(_TEXTBOOK, _FOR_CLASSES, strict=True)
    )
    # A tree's shape cannot follow traced labels, and must be the same without `jit`.
    if given.max_depth is None and given.max_leaves is None and len(rows) >= _BEST_FIRST_ROWS:
        given = given._replace(max_leaves=_LEAVES)
    return given, (ridge, cover, xp.round(least) if xp is jnp else round(least))


def with_defaults(
    given: Given, loss: RowLoss, rows: Rows, shape: tuple[int, ...], is_auto: bool,
    init: Ensemble | None,
) -> Options[ArrayLike]:  # fmt: skip
    shared = _read_sharing(given.shared_trees, loss, shape not in ((), (1,)), init)
    kind = Outputs.ONE_THING if shared else kind_of_outputs(loss, rows, shape)
    given = given._replace(shared_trees=kind is Outputs.ONE_THING if shared is None else shared)
    values: tuple[ArrayLike, ...] = _TEXTBOOK
    if kind is Outputs.CLASSES and is_auto:
        given, values = _for_classes(given, rows, *shape)
    chosen = (usual if own is None else own for own, usual in zip(given[3:], values, strict=True))
    return Options(*given[:3], *chosen)
