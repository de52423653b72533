"""The three formulae of second-order boosting, on per-row arrays."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.process import refuse_forked_child
from jaxobj._core.programs import program
from jaxobj._core.status import Status, first_fault, settle
from jaxobj._core.types import Labels, Numbers
from jaxobj.data.rows import Rows
from jaxobj.losses import LossLike, as_objective
from jaxobj.splits.newton import Regularizers, Sums, leaf_weight, split_gain
from jaxobj.splits.stats import Channels, Stats, as_columns, read_stats, stats_status


def compute_gradients(
    y_true: Labels,
    y_pred: Numbers,
    objective: LossLike = "squared_error",
    *,
    sample_weight: Numbers | None = None,
    offset: Numbers | None = None,
) -> dict[str, Array]:
    """Each row's `"gradient"` and `"hessian"`. `y_pred` is a margin: a logit for `"logistic"`."""
    g, h = as_objective(objective).derivatives(
        y_pred, y_true, sample_weight=sample_weight, offset=offset
    )
    return {"gradient": g, "hessian": h}


def _sums(g: Array, h: Array) -> Sums:
    return Channels.of(g, h).unpack(Rows(None).total(jnp.hstack(as_columns(g, h))))


@program
def _leaf_weight(g: Array, h: Array, rules: Regularizers) -> tuple[Array, Status]:
    status = first_fault(rules.status(h.ndim == 3), stats_status(g, h))
    return leaf_weight(_sums(g, h), rules).reshape(g.shape[1:]), status


@program
def _split_gain(left: Stats, right: Stats, rules: Regularizers) -> tuple[Array, Status]:
    status = first_fault(rules.status(left[1].ndim == 3), stats_status(*left), stats_status(*right))
    sides = _sums(*left), _sums(*right)
    parent = leaf_weight(jax.tree.map(jnp.add, *sides), rules)
    gain = split_gain(*sides, parent, rules)[0] if len(left[0]) and len(right[0]) else -rules.gamma
    return gain, status


def compute_leaf_weight(
    gradient: Numbers,
    hessian: Numbers,
    reg_lambda: ArrayLike = 1.0,
    *,
    reg_alpha: ArrayLike = 0.0,
    max_delta_step: ArrayLike = 0.0,
) -> Array:
    """`−G / (H + λ)` for the sums G and H over the rows; 0 unless `H + λ` is positive."""
    refuse_forked_child()
    rules = Regularizers.of(reg_lambda, 0.0, reg_alpha, max_delta_step, 0.0)
    return settle(*_leaf_weight(*read_stats(gradient, hessian), rules))


def compute_split_gain(
    gradient_left: Numbers,
    hessian_left: Numbers,
    gradient_right: Numbers,
    hessian_right: Numbers,
    reg_lambda: ArrayLike = 1.0,
    gamma: ArrayLike = 0.0,
    *,
    reg_alpha: ArrayLike = 0.0,
    max_delta_step: ArrayLike = 0.0,
) -> Array:
    """`½ (score_left + score_right − score_parent) − γ`, with `score = G² / (H + λ)`.

    A score is 0 unless `H + λ` is positive, so a split with an empty side gains `−γ`.
    """
    refuse_forked_child()
    left = read_stats(gradient_left, hessian_left, "_left")
    right = read_stats(gradient_right, hessian_right, "_right")
    shapes = [[x.shape[1:] for x in side] for side in (left, right)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"A row of `gradient_left` and `hessian_left` has shapes {shapes[0]}, but a row of "
            f"`gradient_right` and `hessian_right` has {shapes[1]}."
        )
    rules = Regularizers.of(reg_lambda, gamma, reg_alpha, max_delta_step, 0.0)
    return settle(*_split_gain(left, right, rules))
