"""The card's timings, beside XGBoost's on the same card."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxobj
from benchmarks import peers
from benchmarks.boosting import classes, ours
from benchmarks.datasets import synthetic
from benchmarks.gpu import KERNELS, ON_CARD, size
from benchmarks.gpu.profile import kernel_times
from benchmarks.harness import (
    duration,
    optional,
    race,
    race_rounds,
    row,
    table,
    versus,
    with_kernel,
)

cupy = optional("cupy") if ON_CARD else None
has_cuda = cupy and peers.xgboost and peers.xgboost.build_info()["USE_CUDA"]
xgboost = peers.xgboost if has_cuda or not ON_CARD else None
_SHOWN = 8  # kinds of kernel, in the profile


def there(array):
    """Where XGBoost wants it."""
    return cupy.asarray(array) if ON_CARD else array


def finished(function):
    def call():
        result = function()
        if ON_CARD:
            cupy.cuda.Device().synchronize()
        return result

    return xgboost and call


def theirs(loss, X, y, depth, categorical=(), **more):
    """XGBoost's `train(rounds)`, on data that is binned already."""
    kinds = ["c" if feature in categorical else "q" for feature in range(X.shape[1])]
    matrix = peers.xgboost_data(there(X), there(y), feature_types=kinds)
    strategy = "multi_output_tree" if y.ndim == 2 else "one_output_per_tree"
    params = peers.xgboost_params(
        depth, objective=peers.XGBOOST_LOSS[loss], multi_strategy=strategy, **more
    )
    return functools.partial(xgboost.train, params, matrix)


def _round(work, loss, X, y, depth, kernel=KERNELS[0], **options):
    trainers = {"ours": with_kernel(kernel, ours(loss, X, y, depth, **options))}
    if "max_leaves" in options:
        options |= dict(grow_policy="lossguide")
    if xgboost:
        trainers["XGBoost"] = theirs(loss, X, y, depth, **options)
    times = race_rounds(trainers, size(100, 1), repeats=size(5, 1))
    shape = f"{len(X):,} × {X.shape[1]}, depth {depth}"
    row(shape + work, *versus(times), duration(times["ours"].first))


def _large():
    return classes(size(10**6, 1000), size(100, 5)), size(8, 1)


def rounds():
    table("One round", "Work", "Ours", "XGBoost", "Ratio", "First call")
    data, depth = _large()
    _round("", "logistic", *data, depth)
    _round(", plain XLA", "logistic", *data, depth, kernel="xla")
    depth = size(6, 1)
    for shape in ((10**7, 28), (10**4, 20), (10**4, 2000)):
        _round("", "logistic", *classes(*size(shape, data[0].shape)), depth)
    _round(", binary", "squared_error", (data[0] > 1).astype(np.float32), data[1], depth)
    X, y = synthetic(size(10**6, 500), 28)
    _round(", absolute loss", "absolute", X, y, depth)
    _round(", 31 leaves best first", "squared_error", X, y, size(30, 2), max_leaves=size(31, 3))
    targets = y[: 10**5, None] + X[: 10**5, :10] ** 2
    _round(", 10 outputs", "squared_error", X[: 10**5], targets, depth)
    X, y, rng = X[:300_000, :16].copy(), y[:300_000], np.random.default_rng(0)
    X[:, 12:] = rng.integers(0, [3, 16, 100, 4000], (len(X), 4))
    y = y + np.sin(X[:, 12:]).sum(1) / 4
    _round(", 4 categorical", "squared_error", X, y, depth, categorical=range(12, 16))


def stages():
    (X, y), _ = _large()
    table(f"Stages, {len(X):,} × {X.shape[1]}", "Work", "Ours", "XGBoost", "Ratio", "First call")
    features, labels, depth = *jax.device_put((X, y)), size(6, 1)
    loss, own = jaxobj.losses.logistic, xgboost and there(X)

    def report(work, function, other):
        times = race({"ours": function, "XGBoost": finished(other)}, size(5, 1))
        row(work, *versus(times), duration(times["ours"].first))

    report("`bin_features`", lambda: jaxobj.bin_features(features), lambda: peers.xgboost_data(own))
    report("the same, from NumPy", lambda: jaxobj.bin_features(X), lambda: peers.xgboost_data(X))
    binned = jaxobj.bin_features(features)
    model = jaxobj.fit(loss, binned, labels, rounds=100, max_depth=depth, progress=False)
    booster = xgboost and theirs("logistic", X, y, depth)(100)
    stumps = xgboost and theirs("logistic", X, y, 1)(1)
    matrix = xgboost and peers.xgboost_data(own, there(y))
    margin, stump = jnp.zeros_like(labels), lambda: stumps.update(matrix, 0)

    def gains(binned, margin, labels):
        return jaxobj.split_gains(binned, *loss.derivatives(margin, labels))

    for work, function in (
        ("`derivatives` + `split_gains`, against a stump", gains),
        ("the same, under one `jit`", jax.jit(gains)),
    ):
        report(work, functools.partial(function, binned, margin, labels), stump)
    report(
        "`predict`, 100 trees",
        lambda: model.predict(features),
        lambda: booster.inplace_predict(own),
    )
    report(
        "a whole fit of 100 rounds",
        lambda: jaxobj.fit(loss, features, labels, rounds=100, max_depth=depth, progress=False),
        lambda: theirs("logistic", own, y, depth)(100),
    )


def batch():
    members, rounds, depth = size(64, 3), size(100, 2), size(6, 1)
    X, y = synthetic(size(10**4, 500), 20)
    title = f"{members} fits of {rounds} rounds, {len(X):,} × 20, depth {depth}"
    table(title, "Ours, one `vmap`", "A loop of XGBoost", "Ratio", "First call")
    binned, labels, lambdas = (
        jaxobj.bin_features(X),
        jnp.asarray(y),
        np.geomspace(0.1, 100, members),
    )

    def fit(reg_lambda):
        options = dict(rounds=rounds, max_depth=depth, reg_lambda=reg_lambda)
        return jaxobj.fit("squared_error", binned, labels, **options)

    others = xgboost and [theirs("squared_error", X, y, depth, reg_lambda=x) for x in lambdas]
    loop = finished(lambda: [train(rounds) for train in others])
    times = race({"ours": lambda: jax.vmap(fit)(lambdas), "XGBoost": loop}, size(2, 1))
    row(*versus(times), duration(times["ours"].first))


def profile():
    ((X, y), depth), count = _large(), size(100, 2)
    table(
        f"A round by kernel, {len(X):,} × {X.shape[1]}, depth {depth}", "Kernel", "Launches", "Time"
    )
    binned, labels = jaxobj.bin_features(X), jnp.asarray(y)
    # Under `jit`, since the profiler cannot see into the one graph that an eager fit launches.
    fit = jax.jit(functools.partial(jaxobj.fit, "logistic", rounds=count, max_depth=depth))
    found = list(kernel_times(lambda: fit(binned, labels)).items())
    rest = [time for _, times in found[_SHOWN:] for time in times]
    everything = [time for _, times in found for time in times]
    for name, times in (*found[:_SHOWN], ("the rest", rest), ("all", everything)):
        row(name, f"{len(times) / count:.0f}", duration(sum(times) / count))
