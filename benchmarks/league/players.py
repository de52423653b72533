"""Each library as its users call it, from a raw table to predictions.

`rounds` cuts a fit short.
"""

import catboost
import lightgbm
import numpy as np
import xgboost
from sklearn import ensemble, metrics, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.model_selection import KFold

import jaxobj
from benchmarks.harness import CORES

ROUNDS, PATIENCE = 1000, 50  # with early stopping


def held_out_loss(task, y, predicted):
    """Squared error, Poisson deviance or log loss, in float64."""
    predicted = np.asarray(predicted, np.float64)
    if task == "regression":
        return metrics.mean_squared_error(y, predicted)
    if task == "counts":
        return metrics.mean_poisson_deviance(y, predicted)
    if predicted.ndim == 1:
        predicted = np.c_[1 - predicted, predicted]
    return -np.log(predicted[np.arange(len(y)), y].clip(1e-15)).mean()


def _is_class(task):
    return task in ("binary", "classes")


def _predict(task, model, X):
    return model.predict_proba(X) if _is_class(task) else model.predict(X)


LOSSES = dict(regression="squared_error", binary="logistic", classes="softmax", counts="poisson")


def by_jaxobj(task, train, stop, X, rounds=None):
    options = dict(validation=stop, patience=PATIENCE) if stop else {}  # it has 1,000 rounds too
    model = jaxobj.fit(LOSSES[task], *train, rounds=rounds, progress=False, **options)
    return np.asarray(model.predict(X))


def by_xgboost(task, train, stop, X, rounds=None):
    options = dict(enable_categorical=True, n_jobs=CORES)
    if task == "counts":
        options |= dict(objective="count:poisson")
    if stop:  # nobody who stops early keeps its rate of 0.3
        options |= dict(n_estimators=ROUNDS, early_stopping_rounds=PATIENCE, learning_rate=0.1)
    options |= dict(n_estimators=rounds) if rounds else {}
    model = (xgboost.XGBClassifier if _is_class(task) else xgboost.XGBRegressor)(**options)
    return _predict(task, model.fit(*train, eval_set=stop and [stop], verbose=False), X)


def by_lightgbm(task, train, stop, X, rounds=None):
    options, stopping = dict(n_jobs=CORES, verbose=-1), {}
    if task == "counts":
        options |= dict(objective="poisson")
    if stop:
        options |= dict(n_estimators=ROUNDS, early_stopping_round=PATIENCE)
        stopping = dict(eval_X=stop.X, eval_y=stop.y)
    options |= dict(n_estimators=rounds) if rounds else {}
    model = (lightgbm.LGBMClassifier if _is_class(task) else lightgbm.LGBMRegressor)(**options)
    return _predict(task, model.fit(*train, **stopping), X)


def _as_codes(X, names):
    return X.assign(**{name: X[name].cat.codes for name in names})


def by_catboost(task, train, stop, X, rounds=None):
    names = list(X.select_dtypes("category"))  # it refuses a gap in these, but takes its code
    options = dict(cat_features=names, thread_count=CORES, verbose=0, allow_writing_files=False)
    if task == "counts":
        options |= dict(loss_function="Poisson")
    if stop:  # its default is 1,000 rounds, and naming them changes nothing
        options |= dict(early_stopping_rounds=PATIENCE)
    options |= dict(iterations=rounds) if rounds else {}
    kind = catboost.CatBoostClassifier if _is_class(task) else catboost.CatBoostRegressor
    held_out = stop and (_as_codes(stop.X, names), stop.y)
    model = kind(**options).fit(_as_codes(train.X, names), train.y, eval_set=held_out)
    return _predict(task, model, _as_codes(X, names))


def by_sklearn(task, train, stop, X, rounds=None):
    options = dict(loss="poisson") if task == "counts" else {}
    if stop:
        options |= dict(max_iter=ROUNDS, early_stopping=True, n_iter_no_change=PATIENCE)
    options |= dict(max_iter=rounds) if rounds else {}
    kind = ensemble.HistGradientBoostingClassifier
    kind = kind if _is_class(task) else ensemble.HistGradientBoostingRegressor
    tables = [train.X, X, stop and stop.X]
    # It refuses over 255 categories, and its manual advises target encoding for those.
    if wide := [n for n in X.select_dtypes("category") if len(X[n].cat.categories) > 255]:
        is_numeric = "auto" if _is_class(task) else "continuous"
        encoder = preprocessing.TargetEncoder(target_type=is_numeric, cv=KFold(5))
        encode = make_column_transformer((encoder, wide), remainder="passthrough")
        encode.set_output(transform="pandas")
        tables = [
            encode.fit_transform(*train),
            encode.transform(X),
            stop and encode.transform(stop.X),
        ]
    stopping = dict(X_val=tables[2], y_val=stop.y) if stop else {}
    model = kind(random_state=0, **options).fit(tables[0], train.y, **stopping)
    if not stop:
        return _predict(task, model, tables[1])
    # It keeps the rounds after the best one too.
    stages = model.staged_predict_proba if _is_class(task) else model.staged_predict
    best = max(1, np.argmax(model.validation_score_))
    return next(p for done, p in enumerate(stages(tables[1]), 1) if done == best)


PLAYERS = {
    "jaxobj": by_jaxobj,
    "XGBoost": by_xgboost,
    "LightGBM": by_lightgbm,
    "CatBoost": by_catboost,
    "scikit-learn": by_sklearn,
}
