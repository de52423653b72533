import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxobj


def awkward(rng, rows=3000):
    X = rng.normal(size=(rows, 5)).astype(np.float32)
    X[:, 1] = np.where(rng.random(rows) < 0.9, 0, X[:, 1])
    X[:, 2] = rng.choice(
        [-np.inf, -0.0, 0.0, 1, np.nextafter(np.float32(1), 2), np.inf, np.nan], rows
    )
    X[:, 3], X[:, 4] = 7, np.nan
    return X


def test_codes_count_the_thresholds_at_or_below_a_value(rng, kernel):
    X = awkward(rng)
    binned = jaxobj.bin_features(X)
    assert_array_equal(binned.codes, (X[:, :, None] >= np.asarray(binned.thresholds)).sum(2))
    assert_array_equal(binned.stored.by_feature, binned.codes.T)
    assert [len(np.unique(column)) for column in binned.codes.T] == [255, 255, 6, 1, 1]
    assert np.ptp(np.bincount(binned.codes[:, 0])[1:]) <= 1


@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_trace_gives_the_same_bins(rng, kernel, is_weighted):
    X, weight = awkward(rng), rng.integers(0, 3, 3000) if is_weighted else None
    eager = jaxobj.bin_features(X, sample_weight=weight)
    traced = jax.jit(jaxobj.bin_features)(X, sample_weight=weight)
    assert_array_equal(traced.thresholds, eager.thresholds)
    assert_array_equal(traced.codes, eager.codes)


def test_weights_act_as_repeats(rng):
    X, weight = awkward(rng), rng.integers(0, 3, 3000)
    weighted = jaxobj.bin_features(X, sample_weight=weight)
    assert_array_equal(
        weighted.thresholds, jaxobj.bin_features(np.repeat(X, weight, axis=0)).thresholds
    )


def test_a_value_that_occurs_once_in_millions_gets_a_bin():
    X = np.zeros((5_000_000, 1), np.float32)
    X[1::2], X[1_234_567], X[-1] = 1, 0.5, 2
    assert_array_equal(
        np.bincount(jaxobj.bin_features(X).codes[:, 0]), [0, 2_500_000, 1, 2_499_998, 1]
    )


@pytest.mark.parametrize("dtype", [np.float64, np.int64, "datetime64[s]"])
def test_consecutive_timestamps_stay_apart(dtype):
    X = (1_700_000_000 + np.arange(1000))[:, None].astype(dtype)
    binned = jaxobj.bin_features(X, max_bins=1024)
    assert_array_equal(binned.codes[:, 0], 1 + np.arange(1000))
    assert_array_equal(binned.transform(X[500:503]).codes[:, 0], [501, 502, 503])


def test_unseen_and_negative_categories_count_as_missing(kernel):
    binned = jaxobj.bin_features([[0], [2], [-1], [np.nan]], categorical=[0])
    assert_array_equal(binned.codes[:, 0], [1, 3, 0, 0])
    assert_array_equal(binned.transform([[2], [3], [1e9], [0.5]]).codes[:, 0], [3, 0, 0, 0])


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.zeros(3), {}, r"`X` must have shape \(rows, features\)"),
        (np.zeros((0, 2)), {}, "`X` has no rows"),
        ([["a"]], {}, "`X` must hold real numbers"),
        ([[1, 2], [3]], {}, "`X` must be a rectangular"),
        ([[1e300], [2e300]], {}, "float32 cannot hold"),
        ([[1]], dict(max_bins=2), "`max_bins` must be from 3"),
        ([[0], [1.5]], dict(categorical=[0]), "not a whole number.* row 1"),
        ([[0]], dict(categorical=[1]), "`categorical` takes names, or positions below 1"),
    ],
)
def test_bad_input_is_named(X, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxobj.bin_features(X, **options)


def test_a_traced_category_beyond_the_bins_is_reported():
    binned = jax.jit(lambda X: jaxobj.bin_features(X, max_bins=4, categorical=[0]))(
        jnp.array([[0], [3]])
    )
    with pytest.raises(ValueError, match="row 1"):
        binned.status.check()
