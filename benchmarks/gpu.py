"""For a machine with a card: checks, then timings. It needs only JAX and NumPy, and no network.

Run `python -m benchmarks.gpu` from the repository's root. On a CPU it runs the same program on
a hundredth of the rows, which tests the script and says nothing about a GPU.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import jaxobj
from benchmarks import peers
from benchmarks.boosting import classes, ours
from benchmarks.datasets import synthetic
from benchmarks.harness import duration, optional, race, race_rounds, row, table, versus
from benchmarks.peers import ON_GPU, xgboost
from tests import reference

MILLION = 10**6 if ON_GPU else 10**4


def check():
    X, g = reference.table(2000)
    h = np.abs(g) + 0.1
    for max_bins in (None, 64):
        gains = jaxobj.split_gains(X, g, h, max_bins=max_bins)
        expected = reference.gains(X, g, h, np.asarray(gains.threshold))
        assert_allclose(gains.gain, expected, rtol=1e-4, atol=1e-4)

    column = (jnp.arange(30 * MILLION) == 0).astype(jnp.float32)[:, None]
    split = jaxobj.best_split(column, 0.2 - 1.2 * column[:, 0], jnp.ones(len(column)), max_bins=4)
    assert_allclose([split.left_weight, split.right_weight], [-0.2, 0.5], rtol=1e-4)

    features, labels = jax.device_put((X, g))
    for loss in ("squared_error", "absolute"):
        fit = functools.partial(jaxobj.fit, loss, rounds=5, max_depth=3, progress=False)
        with jax.transfer_guard("disallow"):
            first, second = (fit(features, labels).predict(features) for _ in range(2))
        with jax.default_device(jax.devices("cpu")[0]), jaxobj.use_kernel("xla"):
            assert_allclose(np.asarray(first), fit(X, g).predict(X), atol=1e-3)
        print(f"{loss}: equals the CPU's model; two runs differ by {abs(first - second).max():.1e}")


def bandwidth():
    """Bytes a second, read and written."""
    array, increment = jnp.zeros(256 * MILLION, jnp.float32), jax.jit(lambda x: x + 1)
    return 2 * array.nbytes / race({"copy": lambda: increment(array)})["copy"].later


@jax.jit
def plain_histograms(codes, g, h):
    stats = jnp.stack([g, h], axis=1)
    return jax.vmap(lambda column: jax.ops.segment_sum(stats, column.astype(int), 256))(codes.T)


def stages():
    table("Stages, 100 features", "Work", "Ours", "Against", "Ratio", "Times the bandwidth floor")
    X, y = jax.device_put(classes(MILLION, 100))
    binned, speed, loss = jaxobj.bin_features(X), bandwidth(), jaxobj.losses.logistic
    g, h = loss.derivatives(y, y)
    model = jaxobj.fit(loss, binned, y, progress=False)
    for work, function, others, size in (
        ("`derivatives`", lambda: loss.derivatives(y, y), {}, 4 * y.nbytes),
        (
            "`split_gains`",
            lambda: jaxobj.split_gains(binned, g, h),
            {"`segment_sum`": lambda: plain_histograms(binned.codes, g, h)},
            binned.codes.nbytes + 2 * g.nbytes,
        ),
        ("`predict`, 100 trees", lambda: model.predict(X), {}, X.nbytes),
    ):
        times = race({"ours": function, **others})
        row(work, *versus(times), f"{times['ours'].later * speed / size:.1f}")
    print(f"\nMeasured bandwidth: {speed / 1e9:,.0f} GB/s.")


def rounds():
    table("One round", "Work", "Ours", "Fastest peer", "Ratio", "First call")
    py_boost = optional("py_boost") if ON_GPU else None
    for rows, features, depth in ((MILLION, 100, 8), (10 * MILLION, 28, 6)):
        X, y = classes(rows, features)
        trainers = {"ours": ours("logistic", X, y, depth)}
        if xgboost and xgboost.build_info()["USE_CUDA"]:
            params = peers.xgboost_params(depth, objective="binary:logistic")
            trainers["XGBoost"] = functools.partial(xgboost.train, params, peers.xgboost_data(X, y))
        if py_boost:
            make = functools.partial(
                py_boost.GradientBoosting, "bce", lr=0.1, max_depth=depth, verbose=10**6
            )
            trainers["Py-Boost"] = lambda count, make=make, X=X, y=y: make(ntrees=count).fit(X, y)
        times = race_rounds(trainers, 50 if ON_GPU else 1, repeats=2)
        row(f"{rows:,} × {features}, depth {depth}", *versus(times), duration(times["ours"].first))


def batch():
    table("64 small fits", "One `vmap`", "A loop", "Ratio", "First call")
    X, y = jax.device_put(synthetic(MILLION // 100, 20))
    binned, lambdas = jaxobj.bin_features(X), np.geomspace(0.1, 100, 64)

    def fit(reg_lambda):
        return jaxobj.fit(
            "squared_error", binned, y, rounds=20 if ON_GPU else 1, reg_lambda=reg_lambda
        )

    times = race(
        {"ours": lambda: jax.vmap(fit)(lambdas), "jaxobj": lambda: list(map(fit, lambdas))}, 2
    )
    row(*versus(times), duration(times["ours"].first))


if __name__ == "__main__":
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    with jaxobj.use_kernel("gpu"):
        check()
        stages()
        rounds()
        batch()
