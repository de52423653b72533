"""LightGBM's conventions for a custom objective."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxobj._core.extras import require
from jaxobj._core.types import Labels, Numbers
from jaxobj.interop.adapter import Adapter, Batch, HostData
from jaxobj.interop.arguments import host_array, host_weights, merged
from jaxobj.losses import LossLike

if TYPE_CHECKING:
    from lightgbm import Booster

_OBJECTIVE_NAMES = {"objective", "objective_type", "app", "application", "loss"}
_ALIASES = {
    "metric": {"metrics", "metric_types"},
    "num_class": {"num_classes"},
    "verbosity": {"verbose"},
}
_HEADER = """tree
version=v4
num_class={outputs}
num_tree_per_iteration={outputs}
label_index=0
max_feature_idx=0
feature_names=none
feature_infos=none

"""
_CONSTANT_TREE = """Tree={index}
num_leaves=1
num_cat=0
leaf_value={value!r}
shrinkage=1

"""


class LightGBMAdapter(Adapter):
    """Callbacks for `lightgbm.train`, `lightgbm.cv` and `LGBMRegressor`."""

    host = "LightGBM"
    takes_label_columns = False

    @property
    def params(self) -> dict[str, object]:
        """The objective and the number of outputs."""
        return {
            "objective": self.objective,
            "num_class": self.intercept.size,
            "metric": "None",
            "feature_pre_filter": False,  # or a custom objective raises on very few rows
        }

    def init_model(self) -> "Booster":
        """For `init_model=`: one round of constant trees, which hold the intercept.

        An `init_score` would do for training, but LightGBM leaves that out of its predictions.
        """
        values = self.intercept.ravel().tolist()
        trees = (_CONSTANT_TREE.format(index=i, value=value) for i, value in enumerate(values))
        text = f"{_HEADER.format(outputs=len(values))}{''.join(trees)}end of trees\n"
        booster = require("lightgbm").Booster(model_str=text)
        booster.params["predict_disable_shape_check"] = True  # it suits any number of features
        return booster

    # The estimators count these methods' parameters to decide what to pass.
    def objective(
        self,
        first: np.ndarray,
        second: HostData | np.ndarray,
        weight: np.ndarray | None = None,
        group: np.ndarray | None = None,
    ) -> tuple[np.ndarray, ...]:
        """For `objective=`; `params` includes it."""
        return self._derivatives(_batch(first, second, weight, group))

    def loss(
        self,
        first: np.ndarray,
        second: HostData | np.ndarray,
        weight: np.ndarray | None = None,
        group: np.ndarray | None = None,
    ) -> tuple[str, float, bool]:
        """For `feval=` in `train` and `cv`, and for `eval_metric=` in `LGBMRegressor.fit`."""
        return "loss", self._loss(_batch(first, second, weight, group)), False


def _batch(
    first: np.ndarray,
    second: HostData | np.ndarray,
    weight: np.ndarray | None,
    group: np.ndarray | None,
) -> Batch:
    """The native interface passes `(margin, dataset)`, and the estimators `(label, margin)`."""
    if not isinstance(second, HostData):
        return Batch(second, first, weight, group)
    return Batch(first, second.get_label(), second.get_weight(), second.get_group())


def train_lightgbm(
    objective: LossLike,
    X: Numbers,
    y: Labels,
    *,
    sample_weight: Numbers | None = None,
    rounds: int = 100,
    params: Mapping[str, object] | None = None,
) -> "Booster":
    """A `lightgbm.Booster` trained on `objective`, with LightGBM's `params`. It predicts margins.

    Its first round holds the intercept, and `rounds` more follow.
    """
    lightgbm = require("lightgbm")
    adapter = LightGBMAdapter(objective, y, sample_weight=sample_weight)
    settings = merged({**adapter.params, "verbosity": -1}, params, _OBJECTIVE_NAMES, _ALIASES)
    data = lightgbm.Dataset(host_array(X), adapter.label(y), weight=host_weights(sample_weight))
    return lightgbm.train(settings, data, rounds, init_model=adapter.init_model())
