"""Many classes or labels, with every library's default trees at a rate of 0.1."""

import functools

import numpy as np
from scipy.special import expit

import jaxobj
from benchmarks.datasets import held_out, real
from benchmarks.harness import CORES, duration, race, row, table
from benchmarks.peers import lightgbm, xgboost


def _letter():
    frame, y = real("letter")
    return "softmax", frame.to_numpy(np.float32), y


def _cut():
    frame, price = real("diamonds")
    y = frame["cut"].cat.codes.to_numpy(np.float32)
    return "softmax", frame.drop(columns="cut").assign(price=price), y


def _labels():
    """Each follows three features of its own."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((20_000, 40), np.float32)
    a, b, c = (X[:, rng.integers(0, 40, 30)] for _ in range(3))
    return "multilabel", X, rng.binomial(1, expit(2 * a * b + 2 * np.sin(2 * c) - 1)).astype(float)


def _xgboost(X, y):
    params = dict(objective="binary:logistic")
    if y.ndim == 1:
        params = dict(objective="multi:softprob", num_class=int(y.max()) + 1)
    matrix = xgboost.QuantileDMatrix(X, y, enable_categorical=True)
    booster = xgboost.train(params | dict(eta=0.1, nthread=CORES), matrix, 100)
    return functools.partial(booster.inplace_predict, predict_type="margin")


def _lightgbm(X, y):
    params, columns = dict(objective="binary"), y.T
    if y.ndim == 1:
        params, columns = dict(objective="multiclass", num_class=int(y.max()) + 1), [y]
    params |= dict(num_threads=CORES, verbose=-1)
    data = lightgbm.Dataset(X, columns[0], params=params).construct()
    boosters = [lightgbm.train(params, data.set_label(own), 100) for own in columns]
    return lambda X: np.column_stack([own.predict(X, raw_score=True) for own in boosters])


def _compare(name, loss, X, y):
    X, y, X_test, y_test = held_out(X, y)
    score = functools.partial(getattr(jaxobj.losses, loss).loss, y=y_test)
    fit = functools.partial(jaxobj.fit, loss, X, y, progress=False)
    peers = {"XGBoost": lambda: _xgboost(X, y), "LightGBM": lambda: _lightgbm(X, y)}
    scores = {peer: float(score(train()(X_test))) for peer, train in peers.items()}
    best = min(scores, key=scores.get)
    path = np.asarray(fit(rounds=200, validation=(X_test, y_test)).history.validation)
    rounds = int(np.argmax(path <= max(scores[best], path.min()))) + 1
    times = race({"ours": functools.partial(fit, rounds=rounds), best: peers[best]}, repeats=3)
    row(
        name,
        *(f"{x:.4g}" for x in (path[99], score(fit(rounds=100, shared_trees=True).margin(X_test)))),
        *(f"{x:.4g}" for x in scores.values()),
        rounds if path.min() <= scores[best] else f"{rounds}, to {path.min():.4g} only",
        duration(times["ours"].later),
        f"{duration(times[best].later)} ({best})",
        f"{times[best].later / times['ours'].later:.2f}×",
    )


def main():
    table(
        "Held-out loss after 100 rounds, and the time to reach the better peer's",
        *("Data", "jaxobj", "Shared trees", "XGBoost", "LightGBM"),
        *("Our rounds", "Our time", "The peer's time", "Ratio"),
    )
    for name, data in (("Letter", _letter), ("Diamonds' cut", _cut), ("30 labels", _labels)):
        _compare(name, *data())
