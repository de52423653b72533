"""The XGBoost objective that an exported model names, for its link and further training."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj import losses
from jaxobj.boosting.ensemble import Ensemble
from jaxobj.objectives.objective import Objective

_LOG_LINK = ("count:poisson", "reg:gamma", "reg:tweedie", "survival:aft", "survival:cox")
_NAMES = {
    losses.poisson.function: "count:poisson",
    losses.gamma.function: "reg:gamma",
    losses.tweedie.function: "reg:tweedie",
    losses.aft.function: "survival:aft",
    losses.cox.function: "survival:cox",
    losses.absolute.function: "reg:absoluteerror",
    losses.quantile.function: "reg:quantileerror",
    losses.pseudo_huber.function: "reg:pseudohubererror",
    losses.pairwise_logistic.function: "rank:pairwise",
    losses.lambdarank.function: "rank:ndcg",
}


def xgboost_objective(model: Ensemble) -> tuple[dict[str, object], float]:
    """An objective with the model's link, if XGBoost has one, and its prediction at margin 0."""
    link, outputs = model.objective and model.objective.link, model.intercept.size
    if link is losses.logistic.link:
        return {"name": "binary:logistic"}, 0.5
    if link is jax.nn.softmax and outputs > 1:
        classes = {"num_class": str(outputs)}
        return {"name": "multi:softprob", "softmax_multiclass_param": classes}, 0.0
    same = _counterpart(model.objective) if model.objective and outputs == 1 else None
    is_log = link is jnp.exp and outputs == 1
    if same is None or (same["name"] in _LOG_LINK) != is_log:
        same = _counterpart(losses.poisson) if is_log else None
    return same or {"name": "reg:squarederror"}, float(is_log)


def _counterpart(objective: Objective) -> dict[str, object] | None:
    """XGBoost's form of the same loss, with which it goes on training."""
    if (name := _NAMES.get(objective.function)) is None:
        return None
    given = {key: str(np.squeeze(value)) for key, value in objective.params.items()}
    noise = {
        "aft_loss_distribution": given.get("noise"),
        "aft_loss_distribution_scale": given.get("scale"),
    }
    parameters: dict[str, dict[str, object]] = {
        "count:poisson": {"poisson_regression_param": {"max_delta_step": "0.7"}},
        "reg:tweedie": {"tweedie_regression_param": {"tweedie_variance_power": given.get("power")}},
        "survival:aft": {"aft_loss_param": noise},
        "reg:quantileerror": {"quantile_loss_param": {"quantile_alpha": given.get("tau")}},
        "reg:pseudohubererror": {"pseudo_huber_param": {"huber_slope": given.get("delta")}},
    }
    return {"name": name, **parameters.get(name, {})}
