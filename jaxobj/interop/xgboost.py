"""XGBoost's conventions for a custom objective."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxobj._core.extras import require
from jaxobj._core.types import Labels, Numbers
from jaxobj.interop.adapter import Adapter, Batch, HostData
from jaxobj.interop.arguments import host_array, host_weights, merged
from jaxobj.losses import LossLike

if TYPE_CHECKING:
    from xgboost import Booster


class XGBoostAdapter(Adapter):
    """Callbacks for `xgboost.train`, `xgboost.cv` and `XGBRegressor`."""

    host = "XGBoost"

    @property
    def params(self) -> dict[str, object]:
        """The intercept and the number of outputs. XGBoost saves both with its model."""
        return {
            "base_score": self.intercept.tolist(),
            "num_target": self.intercept.size,
            "disable_default_eval_metric": True,
        }

    def objective(
        self,
        first: np.ndarray,
        second: HostData | np.ndarray,
        sample_weight: np.ndarray | None = None,
    ) -> tuple[np.ndarray, ...]:
        """For `obj=` in `train` and `cv`, and for `objective=` in `XGBRegressor`."""
        return self._derivatives(_batch(first, second, sample_weight))

    def loss(
        self,
        first: np.ndarray,
        second: HostData | np.ndarray,
        sample_weight: np.ndarray | None = None,
    ) -> tuple[str, float] | float:
        """For `custom_metric=` in `train` and `cv`, and for `eval_metric=` in `XGBRegressor`."""
        loss = self._loss(_batch(first, second, sample_weight))
        return ("loss", loss) if isinstance(second, HostData) else loss


def _batch(first: np.ndarray, second: HostData | np.ndarray, weight: np.ndarray | None) -> Batch:
    """The native interface passes `(margin, dmatrix)`, and the estimators `(label, margin)`."""
    if not isinstance(second, HostData):
        return Batch(second, first, weight)
    weight, group_sizes = second.get_weight(), second.get_group().astype(np.int64)
    if len(weight) and len(weight) == len(group_sizes):  # grouped data has a weight for each group
        weight = np.repeat(weight, group_sizes)
    return Batch(first, second.get_label(), weight if len(weight) else None, group_sizes)


def train_xgboost(
    objective: LossLike,
    X: Numbers,
    y: Labels,
    *,
    sample_weight: Numbers | None = None,
    rounds: int = 100,
    params: Mapping[str, object] | None = None,
) -> "Booster":
    """An `xgboost.Booster` trained on `objective`, with XGBoost's `params`. It predicts margins."""
    xgboost = require("xgboost")
    adapter = XGBoostAdapter(objective, y, sample_weight=sample_weight)
    settings = merged(adapter.params, params, {"objective"}, {})
    for name in ("n_estimators", "num_boost_round"):  # `xgboost.train` would not read them
        rounds = settings.pop(name, rounds)
    data = xgboost.DMatrix(
        host_array(X), adapter.label(y), weight=host_weights(sample_weight), enable_categorical=True
    )
    return xgboost.train(settings, data, rounds, obj=adapter.objective)
