import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj

both_searches = pytest.mark.parametrize("max_bins", [None, 64], ids=["exact", "binned"])


def assert_matches_brute_force(X, g, h, max_bins, **rules):
    found = jaxobj.split_gains(X, g, h, max_bins=max_bins, **rules)
    expected = reference.gains(X, g, h, np.asarray(found.threshold), **rules)
    assert_allclose(found.gain, expected, rtol=1e-4, atol=1e-4)
    best = reference.best_gain(X, g, h, **rules)
    assert_allclose(found.gain.max(), best, rtol=1e-4, atol=1e-4)
    split = jaxobj.best_split(X, g, h, max_bins=max_bins, **rules)
    assert split.found == (split.gain > 0)
    assert_allclose(
        max(split.gain, -1e9) if best > 1e-4 else 0,
        best if best > 1e-4 else 0,
        rtol=1e-4,
        atol=1e-4,
    )
    if split.found:
        left = reference.goes_left(X[:, split.feature], split.threshold, split.missing_left)
        assert_allclose(split.gain, reference.gain(left, g, h, **rules), rtol=1e-4, atol=1e-4)
        own = {k: v for k, v in rules.items() if k not in ("gamma", "min_child_weight")}
        for weight, side in ((split.left_weight, left), (split.right_weight, ~left)):
            assert_allclose(weight, reference.weight(g[side], h[side], **own), rtol=1e-4, atol=1e-5)


VALUES = [np.nan, -np.inf, -3e38, -1, -0.0, 0, 1e-30, 1, 1.0000001, 3e38, np.inf]
quarters = st.integers(0, 12).map(lambda n: n / 4)


@both_searches
@given(
    X=arrays(np.float32, (12, 3), elements=st.sampled_from(np.float32(VALUES).tolist())),
    g=arrays(np.float32, 12, elements=st.floats(-8, 8, width=16)),
    h=arrays(np.float32, 12, elements=quarters),
    rules=st.fixed_dictionaries(
        dict.fromkeys(
            ["reg_lambda", "gamma", "reg_alpha", "max_delta_step", "min_child_weight"], quarters
        )
    ),
)
def test_every_gain_matches_brute_force(kernel, max_bins, X, g, h, rules):
    assert_matches_brute_force(X, g, h, max_bins, **rules)


@both_searches
@pytest.mark.parametrize(("outputs", "is_full"), [(3, False), (6, False), (2, True), (5, True)])
def test_vector_leaves_match_brute_force(rng, kernel, max_bins, outputs, is_full):
    X, _ = reference.table(40, 3)
    g, root = rng.normal(size=(40, outputs)), rng.normal(size=(40, outputs, outputs))
    h = root @ root.swapaxes(1, 2) if is_full else root[:, 0] ** 2
    assert_matches_brute_force(X, g, h, max_bins, min_child_weight=4.0)


@both_searches
def test_many_nodes_equal_one_at_a_time(rng, kernel, max_bins):
    X, g = reference.table(200, 3)
    h, node = rng.random(200), rng.choice([-1, 0, 1, 3], 200)
    g[node == -1] = np.nan
    options = dict(node=node, num_nodes=4, max_bins=max_bins)
    splits, gains = jaxobj.best_split(X, g, h, **options), jaxobj.split_gains(X, g, h, **options)
    assert_array_equal(splits.found, [True, True, False, True])
    for n in (0, 1, 3):
        own = X[node == n], g[node == n], h[node == n]
        assert_allclose(splits.gain[n], reference.best_gain(*own), rtol=1e-4)
        assert_allclose(
            gains.gain[n], reference.gains(*own, np.asarray(gains.threshold[n])), atol=1e-4
        )


@both_searches
def test_the_best_split_is_xgboosts_stump(kernel, max_bins):
    X, y = reference.table()
    params = dict(max_depth=1, base_score=0, eta=1, tree_method="hist" if max_bins else "exact")
    stump = xgboost.train(params, xgboost.DMatrix(X, y), 1)
    nodes = stump.trees_to_dataframe()
    split = jaxobj.best_split(X, -y, np.ones_like(y), max_bins=max_bins)
    assert nodes.Feature[0] == f"f{split.feature}"
    assert_allclose(2 * split.gain, nodes.Gain[0], rtol=1e-5)
    left = reference.goes_left(X[:, split.feature], split.threshold, split.missing_left)
    ours = np.where(left, split.left_weight, split.right_weight)
    assert_allclose(ours, stump.inplace_predict(X), rtol=1e-5)


@both_searches
def test_ties_go_to_the_lowest_feature_then_threshold(max_bins):
    X = np.array([[5, 0, 0], [5, 1, 1], [5, 2, 2], [5, 3, 3]])
    split = jaxobj.best_split(X, [1, -1, -1, 1], np.ones(4), max_bins=max_bins)
    assert (split.feature, split.threshold, split.missing_left) == (1, 0.5, False)


@both_searches
def test_rounding_alone_finds_no_split(rng, max_bins):
    h = rng.random(600).astype(np.float32)
    split = jaxobj.best_split(
        reference.table()[0], np.float32(123.4) * h, h, reg_lambda=0, max_bins=max_bins
    )
    assert not split.found


def test_categories_are_partitioned_as_well_as_brute_force_can(rng, kernel):
    codes = rng.integers(0, 6, 300)
    g, h = rng.normal(size=6)[codes] + rng.normal(size=300), np.ones(300)
    binned = jaxobj.bin_features(np.c_[rng.random(300), codes], categorical=[1])
    split = jaxobj.best_split(binned, g, h)
    subsets = itertools.product([False, True], repeat=6)
    best = max(reference.gain(np.array(subset)[codes], g, h) for subset in subsets)
    assert_allclose(split.gain, best, rtol=1e-5)
    assert_allclose(reference.gain(np.asarray(split.left_categories)[codes], g, h), best)
    assert_allclose(jaxobj.split_gains(binned, g, h).gain[1].max(), best, rtol=1e-5)


def test_timestamps_split_between_neighbours():
    X = 1_700_000_000 + np.arange(1000)[:, None]
    split = jaxobj.best_split(X, np.where(np.arange(1000) < 333, 1, -1), np.ones(1000))
    assert split.threshold == 1_700_000_332.5


@both_searches
def test_large_means_do_not_cancel_the_gain(kernel, max_bins):
    X = np.repeat(np.float32([[0], [1]]), 500_000, axis=0)
    g, h = np.float32(100 + 0.05 * X[:, 0]), np.ones(10**6, np.float32)
    split = jaxobj.best_split(X, g, h, reg_lambda=0, max_bins=max_bins)
    assert_allclose(split.gain, reference.gain(X[:, 0] == 0, g, h, reg_lambda=0), rtol=1e-3)


def test_sums_over_thirty_million_rows_stay_accurate(kernel):
    X = np.zeros((30_000_000, 1), np.uint8)
    X[-1] = 1
    g = jnp.full(len(X), 0.2).at[-1].set(-1)
    split = jaxobj.best_split(jaxobj.bin_features(X), g, jnp.ones(len(X)))
    assert_allclose([split.left_weight, split.right_weight], [-0.2, 0.5], rtol=1e-6)


@both_searches
def test_transformations(rng, kernel, max_bins):
    X, g = reference.table(60, 3)
    h, lambdas = jnp.ones(60), jnp.array([0.5, 20.0])

    def gain(X, g, reg_lambda):
        return jaxobj.best_split(X, g, h, reg_lambda=reg_lambda, max_bins=max_bins).gain

    expected = [reference.best_gain(X, g, np.ones(60), reg_lambda=x) for x in (0.5, 20.0)]
    assert_allclose(jax.jit(jax.vmap(gain, (None, None, 0)))(X, g, lambdas), expected, rtol=1e-4)
    direction = rng.normal(size=60)
    ends = [reference.best_gain(X, g + s * direction, np.ones(60)) for s in (1e-5, -1e-5)]
    assert_allclose(jax.grad(gain, 1)(X, g, 1.0) @ direction, (ends[0] - ends[1]) / 2e-5, rtol=1e-3)


def test_regularizers_compile_nothing(compilations):
    X, g = reference.table()
    binned, h = jaxobj.bin_features(X), np.ones_like(g)
    jaxobj.best_split(binned, g, h)
    compilations.clear()
    jaxobj.best_split(
        binned,
        g,
        h,
        reg_lambda=3,
        gamma=0.1,
        reg_alpha=np.float64(1),
        max_delta_step=2,
        min_child_weight=5,
    )
    assert not compilations


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(gradient=[1], hessian=[1]), "`gradient` has 1 rows, but `X` has 2"),
        (dict(gradient=[1, np.nan]), "`gradient` .* row 1"),
        (dict(gradient=[1e30, -1e30]), "overflow"),
        (dict(gradient=[3e30, 1e30]), "overflow"),
        (dict(reg_lambda=-1), "`reg_lambda`"),
        (dict(gamma=[1, 2]), "`gamma` must be one number"),
        (dict(node=[0, 1]), "together"),
        (dict(node=[0, 2], num_nodes=2), "`node` .* row 1"),
        (dict(hessian=np.ones((2, 1, 1)), gradient=[[1], [2]], reg_alpha=1), "no closed form"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxobj.best_split(**dict(X=[[0], [1]], gradient=[1, -1], hessian=[1, 1]) | arguments)


def test_a_trace_returns_nan_and_the_same_error():
    split = jax.jit(jaxobj.best_split)(jnp.array([[0], [1]]), jnp.array([1, jnp.nan]), jnp.ones(2))
    assert not split.found
    assert np.isnan([split.gain, split.left_weight]).all()
    with pytest.raises(ValueError, match=r"`gradient` .* row 1"):
        split.status.check()


def test_a_node_too_large_for_int32_does_not_wrap_round():
    binned, node = jaxobj.bin_features(np.arange(2.0)[:, None]), np.array([0, 2**32 + 1])
    with pytest.raises(ValueError, match=r"`node`.*row 1"):
        jaxobj.best_split(binned, np.ones(2), np.ones(2), node=node, num_nodes=2)
