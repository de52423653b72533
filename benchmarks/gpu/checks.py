"""Whether the card gives the right answers. A wrong one raises, and nothing is timed after it."""

import functools
import runpy
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

import jaxobj
from benchmarks.datasets import synthetic
from benchmarks.gpu import KERNELS, size
from benchmarks.harness import CORES, row, table, with_kernel

# By its path, since other packages install a `tests` of their own.
brute = types.SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "tests/reference.py"))


def gains_equal_brute_force():
    X, g = brute.table(2000, 20)
    h = np.abs(g) + 0.1
    for max_bins in (None, 64):
        gains = jaxobj.split_gains(X, g, h, max_bins=max_bins)
        expected = brute.gains(X, g, h, np.asarray(gains.threshold))
        assert_allclose(gains.gain, expected, rtol=1e-4, atol=1e-4)


def many_rows_do_not_swamp_one():
    column = (jnp.arange(size(3 * 10**7, 10**4)) == 0).astype(jnp.float32)[:, None]
    split = jaxobj.best_split(column, 0.2 - 1.2 * column[:, 0], jnp.ones(len(column)), max_bins=4)
    assert_allclose([split.left_weight, split.right_weight], [-0.2, 0.5], rtol=2e-4)


def leaves_hold_their_rows_sums():
    """With heavy tails, gaps, and a narrow and a wide categorical column."""
    rng, rows = np.random.default_rng(0), size(300_001, 2001)
    X = rng.normal(size=(rows, 19)).astype(np.float32)
    X[:, 0], X[:, 1] = rng.integers(0, 1000, rows), rng.integers(0, 7, rows)
    g = (np.sin(X[:, :4]).sum(1) + rng.standard_t(3, rows)).astype(np.float32)
    X[rng.random(X.shape) < 0.1] = np.nan
    tree = jaxobj.grow_tree(X, g, np.ones(rows), max_depth=size(4, 2), categorical=[0, 1])
    values, leaf = np.unique(tree.predict(X), return_inverse=True)
    assert len(values) == 2**tree.depth
    assert_allclose(values, -np.bincount(leaf, g) / (np.bincount(leaf) + 1), rtol=1e-5)


def _small_fit(loss, X, y, weight=None):
    options = dict(rounds=20, max_depth=size(2, 1), categorical=[4], progress=False)
    return jaxobj.fit(loss, X, y, sample_weight=weight, **options).predict(X)


def a_model_equals_the_cpus_and_stays_on_the_device():
    X, y = brute.table(size(20_000, 500))
    arrays = X, y, np.arange(len(y), dtype=np.float32) % 3
    there = jax.device_put(arrays)
    with jax.transfer_guard("disallow"):
        found = _small_fit("absolute", *there)
    with jax.default_device(jax.devices("cpu")[0]), jaxobj.use_kernel("xla"):
        assert_allclose(np.asarray(found), _small_fit("absolute", *arrays), atol=1e-3)


def the_defaults_do_as_well_as_on_a_cpu():
    X, y = synthetic(size(20_000, 200), 5)

    def error():  # a tie may fall either way, and then the trees differ
        model = jaxobj.fit(
            "squared_error", X[::2], y[::2], **size({}, dict(smooth=True, max_depth=1))
        )
        return np.mean((np.asarray(model.predict(X[1::2])) - y[1::2]) ** 2)

    with jax.default_device(jax.devices("cpu")[0]), jaxobj.use_kernel("xla"):
        expected = error()
    assert_allclose(error(), expected, rtol=0.01)


def a_tree_within_limits_equals_the_cpus():
    X, g = brute.table(size(20_000, 500))
    groups = [[0, 1, 4], [1, 2, 3]]
    limits = dict(max_leaves=size(31, 3), min_child_rows=20, interactions=groups, categorical=[4])
    found = jaxobj.grow_tree(X, g, np.abs(g) + 0.1, **limits).predict(X)
    with jax.default_device(jax.devices("cpu")[0]), jaxobj.use_kernel("xla"):
        expected = jaxobj.grow_tree(X, g, np.abs(g) + 0.1, **limits).predict(X)
    assert_allclose(np.asarray(found), expected, atol=1e-5)


def sparse_classes_and_their_contributions_equal_the_cpus():
    X, y = brute.table(size(20_000, 300))
    X, y = np.where(X < 25, 0, X), np.digitize(y, [0.3, 1.5])

    def results(X):
        options = dict(rounds=3, max_depth=size(4, 1), step="newton", progress=False)
        model = jaxobj.fit("softmax", X, y, **options)
        return np.asarray(model.margin(X)), np.asarray(model.contributions(X[:100]))

    with jax.default_device(jax.devices("cpu")[0]), jaxobj.use_kernel("xla"):
        expected = results(X)
    for own in (X, csr_array(X))[size(0, 1) :]:
        for found, right in zip(results(own), expected, strict=True):
            assert_allclose(found, right, atol=1e-4)


def a_batch_equals_its_members():
    X, g = brute.table(size(20_000, 500))
    binned, labels = jaxobj.bin_features(X), np.stack([g, g**2, np.sin(g)])

    def predictions(y):
        options = dict(rounds=20, max_depth=size(3, 1), step="newton", progress=False)
        return jaxobj.fit("squared_error", binned, y, **options).predict(X)

    assert_allclose(jax.vmap(predictions)(labels), list(map(predictions, labels)), atol=1e-4)


def reference():
    table("Checks", "Check", "Kernel", "Result")
    checks = (
        gains_equal_brute_force,
        many_rows_do_not_swamp_one,
        leaves_hold_their_rows_sums,
        a_model_equals_the_cpus_and_stays_on_the_device,
        the_defaults_do_as_well_as_on_a_cpu,
        a_tree_within_limits_equals_the_cpus,
        sparse_classes_and_their_contributions_equal_the_cpus,
        a_batch_equals_its_members,
    )
    with ThreadPoolExecutor(CORES) as pool:  # the time is nearly all compilation
        runs = {(c, k): pool.submit(with_kernel(k, c)) for c in checks for k in KERNELS}
        for (check, kernel), run in runs.items():
            run.result()
            row(check.__name__.replace("_", " "), kernel, "passed")


def determinism():
    table("Five runs of 100 rounds", "Kernel", "Largest difference in a prediction")
    X, y = synthetic(size(10**6, 500), 28)
    y = y + np.random.default_rng(0).standard_t(2, len(y)).astype(np.float32)
    binned, options = jaxobj.bin_features(X), dict(rounds=100, max_depth=size(6, 1), progress=False)
    fit = functools.partial(jaxobj.fit, "absolute", binned, y, **options)
    for kernel in KERNELS:
        runs = np.stack([with_kernel(kernel, fit)().predict(binned) for _ in range(5)])
        row(kernel, f"{np.ptp(runs, axis=0).max():.1e}")
        if kernel == "cuda":
            assert_array_equal(np.ptp(runs, axis=0), 0)
