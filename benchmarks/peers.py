"""XGBoost and LightGBM, set up to do the same work as `jaxobj.fit`."""

import jax
import numpy as np

from benchmarks.harness import CORES, optional

xgboost, lightgbm = optional("xgboost"), optional("lightgbm")
ON_GPU = jax.default_backend() == "gpu"

XGBOOST_LOSS = {
    "logistic": "binary:logistic",
    "squared_error": "reg:squarederror",
    "absolute": "reg:absoluteerror",
}
LIGHTGBM_LOSS = {"logistic": "binary", "squared_error": "l2", "absolute": "l1"}


def xgboost_params(depth=6, **more):
    device = "cuda" if ON_GPU and xgboost.build_info()["USE_CUDA"] else "cpu"
    return dict(max_depth=depth, eta=0.1, nthread=CORES, device=device, **more)


def lightgbm_params(depth=6, **more):
    same_limits = dict(lambda_l2=1, min_data_in_leaf=1, min_sum_hessian_in_leaf=1)
    return (
        dict(max_depth=depth, num_leaves=2**depth, learning_rate=0.1, num_threads=CORES, verbose=-1)
        | same_limits
        | more
    )


def xgboost_data(X, y=None, **more):
    return xgboost.QuantileDMatrix(X, y, enable_categorical=True, **more)


def lightgbm_data(X, y=None, **more):
    return lightgbm.Dataset(X, y, params=lightgbm_params(), **more).construct()


def trainers(X, y, depth, xgboost_options, lightgbm_options):
    """For each peer that is present, `train(rounds)` on data that is binned already."""
    found = {}
    if xgboost:
        matrix, params = xgboost_data(X, y), xgboost_params(depth, **xgboost_options)
        found["XGBoost"] = lambda rounds: xgboost.train(params, matrix, rounds)
        if np.ndim(y) == 2:
            vector = params | {"multi_strategy": "multi_output_tree"}
            found["XGBoost, vector leaves"] = lambda rounds: xgboost.train(vector, matrix, rounds)
    if lightgbm and np.ndim(y) == 1:
        dataset, options = lightgbm_data(X, y), lightgbm_params(depth, **lightgbm_options)
        found["LightGBM"] = lambda rounds: lightgbm.train(
            options, dataset, rounds, keep_training_booster=True
        )
    return found


def builtin_trainers(loss, X, y, depth=6):
    return trainers(
        X, y, depth, {"objective": XGBOOST_LOSS[loss]}, {"objective": LIGHTGBM_LOSS[loss]}
    )
