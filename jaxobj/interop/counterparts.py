"""The XGBoost objective that an exported model names, for its link and further training."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj import losses
from jaxobj.boosting.ensemble import Ensemble
from jaxobj.objectives.objective import Objective

_LOG_LINK = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:aft", "survival:cox")


def xgboost_objective(model: Ensemble) -> tuple[dict[str, object], float]:
    """An objective with the model's link, if XGBoost has one, and its prediction at margin 0."""
    link, outputs = model.objective and model.objective.link, model.intercept.size
    if link is losses.logistic.link:
        return {"name": "binary:logistic"}, 0.5
    if link in (jax.nn.softmax, losses.softmax.link) and outputs > 1:
        classes = {"num_class": str(outputs)}
        return {"name": "multi:softprob", "softmax_multiclass_param": classes}, 0.0
    same = _counterpart(model.objective) if model.objective and outputs == 1 else None
    is_log = link in (jnp.exp, losses.poisson.link) and outputs == 1
    if same is None or (same["name"] in _LOG_LINK) != is_log:
        same = _counterpart(losses.poisson) if is_log else None
    return same or {"name": "reg:squarederror"}, float(is_log)


def _counterpart(objective: Objective) -> dict[str, object] | None:
    """XGBoost's form of the same loss, with which it goes on training."""
    if not isinstance(getattr(losses, objective.name, None), Objective):
        return None
    given = {name: str(np.squeeze(value)) for name, value in objective.params.items()}
    noise = {
        "aft_loss_distribution": given.get("noise"),
        "aft_loss_distribution_scale": given.get("scale"),
    }
    known: list[tuple[Objective, str, dict[str, object]]] = [
        (losses.poisson, "count:poisson", {"poisson_regression_param": {"max_delta_step": "0.7"}}),
        (losses.gamma, "reg:gamma", {}),
        (
            losses.tweedie,
            "reg:tweedie",
            {"tweedie_regression_param": {"tweedie_variance_power": given.get("power")}},
        ),
        (losses.aft, "survival:aft", {"aft_loss_param": noise}),
        (losses.cox, "survival:cox", {}),
        (losses.absolute, "reg:absoluteerror", {}),
        (
            losses.quantile,
            "reg:quantileerror",
            {"quantile_loss_param": {"quantile_alpha": given.get("tau")}},
        ),
        (
            losses.pseudo_huber,
            "reg:pseudohubererror",
            {"pseudo_huber_param": {"huber_slope": given.get("delta")}},
        ),
        (losses.pairwise_logistic, "rank:pairwise", {}),
        (losses.lambdarank, "rank:ndcg", {}),
    ]
    for loss, name, parameters in known:
        if objective.function is loss.function:
            return {"name": name, **parameters}
    return None
