"""Built-in losses. Each is an ordinary `Objective`, and its name works wherever one is expected."""

from collections.abc import Callable

from jax.typing import ArrayLike

from jaxobj.losses.classification import focal, hinge, logistic, multilabel, ordinal, softmax
from jaxobj.losses.counts import gamma, poisson, tweedie
from jaxobj.losses.likelihoods import negative_binomial, normal, student_t
from jaxobj.losses.ranking import lambdarank, listwise_softmax, ndcg, pairwise_logistic
from jaxobj.losses.regression import (
    absolute,
    expectile,
    huber,
    log_cosh,
    masked_squared_error,
    pseudo_huber,
    quantile,
    squared_error,
    squared_log,
)
from jaxobj.losses.survival import aft, cox
from jaxobj.objectives.metric import Metric
from jaxobj.objectives.objective import Objective, objective, unwrapped
from jaxobj.objectives.parameters import require_margin_first
from jaxobj.objectives.rowwise import RowLoss

__all__ = [
    "absolute",
    "aft",
    "cox",
    "expectile",
    "focal",
    "gamma",
    "hinge",
    "huber",
    "lambdarank",
    "listwise_softmax",
    "log_cosh",
    "logistic",
    "masked_squared_error",
    "multilabel",
    "ndcg",
    "negative_binomial",
    "normal",
    "ordinal",
    "pairwise_logistic",
    "poisson",
    "pseudo_huber",
    "quantile",
    "softmax",
    "squared_error",
    "squared_log",
    "student_t",
    "tweedie",
]

# The parameters in which a loss is a likelihood.
LEARNABLE = {("student_t", "df"), ("aft", "scale")}

# An objective, a plain loss, or a built-in's name.
LossLike = Objective | Callable[..., ArrayLike] | str


def _named(name: str) -> Objective | Metric:
    if name not in __all__:
        raise ValueError(
            f"Unknown objective: {name!r}. The built-in ones are {', '.join(__all__)}."
        )
    return globals()[name]


def as_objective(loss: LossLike) -> Objective:
    """An `Objective`, from one, from a plain function, or from a built-in's name."""
    found = _named(loss) if isinstance(loss, str) else loss
    if isinstance(found, Metric):
        raise ValueError(
            f"`{found.name}` has no gradient. Pass it as `metric=`, and train on "
            f"`{found.objective.name}`."
        )
    return found if isinstance(found, Objective) else objective(found)


def as_loss(loss: LossLike) -> RowLoss:
    return unwrapped(as_objective(loss))


def original_of(loss: RowLoss) -> RowLoss | None:
    """The built-in that `loss` is, but for its parameters and options."""
    found = globals()[loss.name] if loss.name in __all__ else None
    own = unwrapped(found) if isinstance(found, Objective) else None
    return own if own and (type(own), own.function) == (type(loss), loss.function) else None


def as_metric(metric: LossLike | Metric, training: RowLoss) -> Metric:
    """A plain function sees all the margins and labels, as the `training` objective reads them."""
    found = _named(metric) if isinstance(metric, str) else metric
    if isinstance(found, Metric):
        return found
    if isinstance(found, Objective):
        return Metric(unwrapped(found), found.name)
    if not callable(found):
        raise TypeError(f"`metric` must be a name, an objective or a function, not {found!r}.")
    require_margin_first(found, "`metric`")
    return Metric(training, getattr(found, "__name__", "metric"), found)
