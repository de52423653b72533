"""Sparse tables, from the matrix to the model, at LightGBM's defaults."""

import functools
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from scipy import sparse
from scipy.special import expit

import jaxobj
from benchmarks.datasets import held_out
from benchmarks.harness import CORES, duration, race, row, table, versus
from benchmarks.peers import AS_LIGHTGBM, lightgbm

_fit = functools.partial(jaxobj.fit, "logistic", rounds=100, progress=False, **AS_LIGHTGBM)


def documents(rows, columns, kind):
    """Thirty words in each, as common as in text or else evenly spread; as counts or weights."""
    rng = np.random.default_rng(0)
    chance = np.ones(columns) if kind == "even" else 1 / np.arange(10, columns + 10)
    words = np.concatenate([
        rng.choice(columns, (rows // 100, 30), p=chance / chance.sum()).astype(np.int32)
        for _ in range(100)
    ])  # fmt: skip
    starts = np.arange(0, words.size + 1, 30, dtype=np.int32)
    X = sparse.csr_matrix((np.ones(words.size, np.float32), words.ravel(), starts), (rows, columns))
    X.sum_duplicates()
    signal = X @ (rng.normal(0, 2, columns) * (rng.random(columns) < 0.1)).astype(np.float32)
    if kind == "weights":
        X.data *= rng.random(X.nnz, np.float32) + 0.5
    return X, rng.binomial(1, expit(signal - np.median(signal))).astype(np.float32)


def _lightgbm(X, y):
    params = dict(objective="binary", num_threads=CORES, verbose=-1)
    return lightgbm.train(params, lightgbm.Dataset(X, y), 100)


def _compare(rows, columns, kind):
    X, y, X_test, y_test = held_out(*documents(rows * 4 // 3, columns, kind))
    times = race({"ours": lambda: _fit(X, y), "LightGBM": lambda: _lightgbm(X, y)}, repeats=3)
    model, peer = _fit(X, y), _lightgbm(X, y)
    predict = {
        "ours": lambda: model.margin(X_test),
        "": lambda: peer.predict(X_test, raw_score=True),
    }
    row(
        f"{rows:,} × {columns:,}, {kind}",
        *(f"{jaxobj.losses.logistic.loss(own(), y_test):.4f}" for own in predict.values()),
        *versus(times),
        duration(times["ours"].first),
        versus(race(predict))[2],
    )


def speed():
    losses = "Our loss", "LightGBM's"
    table(
        "Binning and 100 rounds",
        "Data",
        *losses,
        "Ours",
        "LightGBM",
        "Ratio",
        "First call",
        "`predict`",
    )
    for kind in ("counts", "even", "weights"):
        _compare(15_000, 3000, kind)
    _compare(60_000, 10_000, "counts")


def _large(kind):
    X, y = documents(10**6, 10**5, kind)
    started = time.perf_counter()
    _fit(X, y)
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory():
    table(
        "A new process on 10⁶ × 10⁵, with 100 rounds", "Data", "Time", "Peak memory, with the data"
    )
    for kind in ("counts", "weights"):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds, peak = pool.submit(_large, kind).result()
        row(kind, duration(seconds), f"{peak:,.0f} MiB")


def main():
    speed()
    memory()
