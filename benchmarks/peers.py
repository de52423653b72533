"""The peers, set up to do the same work as `jaxobj.fit`."""

import functools

import jax
import numpy as np

from benchmarks.harness import CORES, optional

xgboost, lightgbm, catboost = map(optional, ("xgboost", "lightgbm", "catboost"))
ensemble = optional("sklearn.ensemble")
ON_GPU = jax.default_backend() == "gpu"

AS_LIGHTGBM = dict(max_leaves=31, min_child_rows=20, reg_lambda=0.0, min_child_weight=1e-3)
XGBOOST_LOSS = {
    "logistic": "binary:logistic",
    "squared_error": "reg:squarederror",
    "absolute": "reg:absoluteerror",
}
LIGHTGBM_LOSS = {"logistic": "binary", "squared_error": "l2", "absolute": "l1"}
CATBOOST_LOSS = {"logistic": "Logloss", "squared_error": "RMSE", "absolute": "MAE"}
SKLEARN_LOSS = {
    "logistic": "log_loss",
    "squared_error": "squared_error",
    "absolute": "absolute_error",
}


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


def by_catboost(loss, X, y, depth, rounds):
    """With its users' symmetric trees and sampling of rows. `X` may be a `Pool` of both."""
    params = dict(loss_function=CATBOOST_LOSS[loss], depth=depth, learning_rate=0.1)
    quiet = dict(thread_count=CORES, verbose=0, allow_writing_files=False)
    return catboost.CatBoost(params | quiet | dict(iterations=rounds)).fit(X, y)


def by_sklearn(loss, X, y, depth, rounds):
    kind = ensemble.HistGradientBoostingRegressor
    return (ensemble.HistGradientBoostingClassifier if loss == "logistic" else kind)(
        loss=SKLEARN_LOSS[loss], max_iter=rounds, max_depth=depth, max_leaf_nodes=None,
        min_samples_leaf=1, l2_regularization=1, early_stopping=False,
    ).fit(X, y)  # fmt: skip


def can_join(X, y):
    """CatBoost and scikit-learn. The league times them on categories and on several outputs."""
    return isinstance(X, np.ndarray) and np.ndim(y) == 1 and not ON_GPU


def builtin_trainers(loss, X, y, depth=6):
    found = trainers(
        X, y, depth, {"objective": XGBOOST_LOSS[loss]}, {"objective": LIGHTGBM_LOSS[loss]}
    )
    if catboost and can_join(X, y):
        pool = catboost.Pool(X, y)
        pool.quantize()
        found["CatBoost"] = functools.partial(by_catboost, loss, pool, None, depth)
    if ensemble and can_join(X, y):  # it bins at each call, which `race_rounds` subtracts
        found["scikit-learn"] = functools.partial(by_sklearn, loss, X, y, depth)
    return found
