"""The options that a user left to us, where the best value depends on the others or on the loss."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import whole_number
from jaxobj.boosting.ensemble import Ensemble
from jaxobj.boosting.rates import LearningRate
from jaxobj.boosting.trial import MOST_ROUNDS
from jaxobj.data.rows import Rows
from jaxobj.objectives.outputs import Outputs, kind_of_outputs
from jaxobj.objectives.rowwise import RowLoss
from jaxobj.trees.options import Growth

MAX_ROUNDS = 10**7
_ROUNDS, _PATIENT_ROUNDS, _RATE = 100, 1000, 0.1
_SMOOTH_DEPTH = 7
# `reg_lambda` and `min_child_weight`. Once a class is told apart its Hessians all but vanish, and
# the textbook's limits on their sum would stop its trees.
_TEXTBOOK, _FOR_CLASSES = (1.0, 1.0), (0.3, 0.001)
_EASING = 0.02  # with a handful of positives, a whole table's cover is little more than 1
_NODE_SHARE_FOR_CLASSES = 0.5  # or the classes' trees would all lean on the same few features
_MOST_DRAWN_FROM = 256  # features; with more, as in text, a draw costs more than the search


class Pace(NamedTuple):
    rounds: int  # the most, if there is a trial
    rate: LearningRate
    has_trial: bool
    likely_rounds: int  # that there must be memory for, before more is known


def _rising_rate(count: Array) -> Array:
    """A noisy table stops while the steps are small, and a clean one still gets far."""
    return jnp.minimum(0.2, 0.03 + count / 2500)


def chosen_pace(
    rounds: int | None, rate: LearningRate | None, *, may_choose: bool, has_patience: bool
) -> Pace:
    if may_choose and has_patience:
        return Pace(_PATIENT_ROUNDS, _rising_rate, False, _ROUNDS)
    if may_choose:
        return Pace(MOST_ROUNDS, _RATE, True, _ROUNDS)
    rounds = _ROUNDS if rounds is None else whole_number(rounds, "rounds", 0, MAX_ROUNDS)
    return Pace(rounds, _RATE if rate is None else rate, False, rounds)


class Trees(NamedTuple):
    are_shared: bool
    are_smooth: bool
    growth: Growth
    reg_lambda: ArrayLike
    min_child_weight: ArrayLike
    easing: float  # see `Smoothing`
    key: ArrayLike | None  # for a draw that the user did not ask for


def _read_flag(given: object, name: str) -> bool | None:
    if not isinstance(given, bool | np.bool_ | None):
        raise TypeError(f"`{name}` must be True, False or None, not {given!r}.")
    return None if given is None else bool(given)


def _read_sharing(
    given: bool | None, loss: RowLoss, is_several: bool, init: Ensemble | None
) -> bool | None:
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
    return True if loss.hessian == "full" else given


def chosen_trees(
    loss: RowLoss, rows: Rows, shape: tuple[int, ...], growth: Growth, init: Ensemble | None, *,
    is_auto: bool, shared_trees: bool | None, smooth: bool | None, reg_lambda: ArrayLike | None,
    min_child_weight: ArrayLike | None, features: int, may_choose: bool,
) -> Trees:  # fmt: skip
    shared, smooth = _read_flag(shared_trees, "shared_trees"), _read_flag(smooth, "smooth")
    shared = _read_sharing(shared, loss, shape not in ((), (1,)), init)
    kind = Outputs.ONE_THING if shared else kind_of_outputs(loss, rows, shape)
    has_size = growth.max_depth is not None or growth.max_leaves is not None
    smooth = is_auto and not has_size if smooth is None else smooth
    is_by_class = smooth and kind is Outputs.CLASSES
    ridge, cover = _FOR_CLASSES if is_by_class else _TEXTBOOK
    if smooth and not has_size:
        growth = dataclasses.replace(growth, max_depth=_SMOOTH_DEPTH)
    may_draw = is_by_class and may_choose and features <= _MOST_DRAWN_FROM  # it takes more rounds
    if draws := may_draw and growth.colsample_node is None:
        growth = dataclasses.replace(growth, colsample_node=_NODE_SHARE_FOR_CLASSES)
    return Trees(
        kind is Outputs.ONE_THING if shared is None else shared,
        smooth,
        growth,
        ridge if reg_lambda is None else reg_lambda,
        cover if min_child_weight is None else min_child_weight,
        _EASING if min_child_weight is None else np.inf,
        0 if draws else None,
    )
