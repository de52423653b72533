"""Tables with many categories: held-out squared error, with defaults and early stopping."""

import numpy as np
import pandas as pd

import jaxobj
from benchmarks.datasets import real
from benchmarks.harness import CORES, optional, row, table

xgboost, lightgbm, catboost = map(optional, ("xgboost", "lightgbm", "catboost"))
ROUNDS, PATIENCE = 500, 20


def noise_ids():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=10_000), "id": rng.integers(0, 2000, 10_000)})
    y = np.sin(2 * X.x.to_numpy()) + rng.normal(size=len(X)) / 2
    return X.astype({"id": "category"}), y.astype(np.float32)


def insteval():
    X, y = real("insteval")
    return X.astype(dict.fromkeys(["s", "d", "dept"], "category")), y


TABLES = {
    "InstEval": insteval,
    "2,000 ids that are noise": noise_ids,
    "ames": lambda: real("ames"),
    "txhousing": lambda: real("txhousing"),
    "flights": lambda: real("flights"),
}


def parts(X, y, turn):
    """Three fifths to train on, one to stop on, and one to score, which differs with the turn."""
    order, a, b = np.roll(np.arange(len(y)), turn * len(y) // 5), len(y) * 6 // 10, len(y) * 8 // 10
    return [(X.iloc[part], y[part]) for part in np.split(order, [a, b])]


def ours(train, stop, X):
    options = dict(rounds=ROUNDS, validation=stop, patience=PATIENCE, progress=False)
    return jaxobj.fit("squared_error", *train, **options).predict(X)


def by_xgboost(train, stop, X):
    model = xgboost.XGBRegressor(
        n_estimators=ROUNDS, learning_rate=0.1, enable_categorical=True,
        early_stopping_rounds=PATIENCE, n_jobs=CORES,
    )  # fmt: skip
    return model.fit(*train, eval_set=[stop], verbose=False).predict(X)


def by_lightgbm(train, stop, X):
    model = lightgbm.LGBMRegressor(n_estimators=ROUNDS, verbose=-1, n_jobs=CORES)
    stopping = lightgbm.early_stopping(PATIENCE, verbose=False)
    return model.fit(*train, eval_X=stop[0], eval_y=stop[1], callbacks=[stopping]).predict(X)


def by_catboost(train, stop, X):
    names = list(X.select_dtypes("category"))

    def coded(frame):
        return frame.assign(**{name: frame[name].cat.codes for name in names})

    model = catboost.CatBoostRegressor(
        iterations=ROUNDS, learning_rate=0.1, early_stopping_rounds=PATIENCE, cat_features=names,
        thread_count=CORES, verbose=0, allow_writing_files=False,
    )  # fmt: skip
    model.fit(coded(train[0]), train[1], eval_set=(coded(stop[0]), stop[1]))
    return model.predict(coded(X))


def main():
    peers = {"XGBoost": by_xgboost, "LightGBM": by_lightgbm, "CatBoost": by_catboost}
    table("Held-out squared error", "Data", "jaxobj", *peers, "Against the best")
    for name, load in TABLES.items():
        data, scores = load(), np.zeros(1 + len(peers))
        for turn in range(5):
            train, stop, (X, y) = parts(*data, turn)
            for index, fit in enumerate((ours, *peers.values())):
                scores[index] += np.mean((fit(train, stop, X) - y) ** 2) / 5
        row(name, *(f"{x:.4g}" for x in scores), f"{scores[0] / min(scores[1:]) - 1:+.1%}")
