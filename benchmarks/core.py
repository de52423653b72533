"""From a loss to the best split."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxobj
from benchmarks import peers
from benchmarks.datasets import synthetic
from benchmarks.harness import duration, optional, race, row, table, versus, with_kernel
from benchmarks.peers import ON_GPU, lightgbm, xgboost

SIZES = ((10**4, 20), (10**5, 100), (10**6, 28))


def plain_logistic(margin, y):
    return jax.nn.softplus(margin) - y * margin


def numpy_logistic(margin, y):
    p = 1 / (1 + np.exp(-margin))
    return p - y, p * (1 - p)


def gain(left, total):
    (g, h), (all_g, all_h) = left, total
    return (g**2 / (h + 1) + (all_g - g) ** 2 / (all_h - h + 1) - all_g**2 / (all_h + 1)) / 2


def numpy_sums(codes, g, h):
    return np.array([[np.bincount(column, x, 256).cumsum() for column in codes] for x in (g, h)])


def numpy_vectorised(codes, g, h):
    sums = numpy_sums(codes, g, h)
    return gain(sums, sums[..., -1:])


def numpy_loop(codes, g, h):
    sums = numpy_sums(codes, g, h)
    return [[gain(sums[:, f, c], sums[:, f, -1]) for c in range(255)] for f in range(len(codes))]


def report(work, size, ours, others, uses_kernel=False):
    on_xla = with_kernel("xla", ours) if uses_kernel and not ON_GPU else None
    times = race({"ours": ours, "ours, XLA": on_xla, **others}, repeats=3)
    xla = duration(times["ours, XLA"].later) if on_xla else "–"
    row(work, "{:,} × {}".format(*size), *versus(times), xla, duration(times["ours"].first))


def derivatives(size, margin, y):
    ours, jaxboost = jaxobj.objective(plain_logistic), optional("jaxboost")
    theirs = jaxboost and jaxboost.auto_objective(plain_logistic)
    report(
        "`derivatives`, NumPy in and out",
        size,
        lambda: [np.asarray(x) for x in ours.derivatives(margin, y)],
        {"jaxboost": theirs and (lambda: theirs.grad_hess(margin, y))},
    )
    on_device = jnp.asarray(margin), jnp.asarray(y)
    report(
        "`derivatives`, on the device",
        size,
        lambda: jaxobj.losses.logistic.derivatives(*on_device),
        {"NumPy": lambda: numpy_logistic(margin, y)},
    )


def splits(size, X, margin, y):
    binned, on_device = jaxobj.bin_features(X), (jnp.asarray(margin), jnp.asarray(y))
    g, h = jaxobj.losses.logistic.derivatives(*on_device)
    hist = exact = None
    if xgboost:
        params = peers.xgboost_params(1, objective="binary:logistic")
        matrix = peers.xgboost_data(X, y)
        booster = xgboost.train(params, matrix, 1)
        greedy = params | {"tree_method": "exact", "device": "cpu"}
        hist, exact = (
            lambda: booster.update(matrix, 1),
            lambda: xgboost.train(greedy, xgboost.DMatrix(X, y), 1),
        )
    report(
        "`derivatives` + `best_split`, binned",
        size,
        lambda: jaxobj.best_split(binned, *jaxobj.losses.logistic.derivatives(*on_device)),
        {"XGBoost hist": hist},
        uses_kernel=True,
    )
    report(
        "`best_split`, exact",
        size,
        lambda: jaxobj.best_split(X, g, h),
        {"XGBoost exact": exact},
        uses_kernel=True,
    )
    arrays = np.ascontiguousarray(binned.codes.T), np.asarray(g), np.asarray(h)
    for name, function in (("NumPy loop", numpy_loop), ("NumPy, vectorised", numpy_vectorised)):
        others = {name: lambda function=function: function(*arrays)}
        report(
            "`split_gains`, binned",
            size,
            lambda: jaxobj.split_gains(binned, g, h),
            others,
            uses_kernel=True,
        )


def binning(size, X, y):
    others = {
        "XGBoost": xgboost and (lambda: peers.xgboost_data(X, y)),
        "LightGBM": lightgbm and (lambda: peers.lightgbm_data(X, y)),
    }
    report("`bin_features`", size, lambda: jaxobj.bin_features(X), others)


def main():
    table(
        "The core", "Work", "Rows × features", "Ours", "Peer", "Ratio", "XLA kernel", "First call"
    )
    for size in SIZES:
        X, target = synthetic(*size)
        y, margin = (target > 0).astype(np.float32), X[:, 0] / 2
        derivatives(size, margin, y)
        binning(size, X, y)
        splits(size, X, margin, y)
