"""Custom scores, and the pieces between a split and a model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
import xgboost
from forests import left_codes
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_wine
from sklearn.tree import DecisionTreeClassifier

import jaxobj

X, Y = reference.table()
ONES = np.ones_like(Y)
BINNED = jaxobj.bin_features(X, categorical=[4])
TREE = jaxobj.grow_tree(BINNED, -Y, ONES, max_depth=3)


def newton(G, H):
    return G**2 / (H + 1)


def walk(tree, row):
    tree, node = jax.device_get(tree), 0
    while tree.left[node] != node:
        value = row[tree.feature[node]]
        if np.isnan(value):
            is_left = tree.missing_left[node]
        elif tree.is_categorical[node]:
            is_left = value in left_codes(tree, node)
        else:
            is_left = value < tree.threshold[node]
        node = tree.left[node] + (not is_left)
    return node


@pytest.mark.parametrize("max_bins", [None, 64])
def test_a_score_does_not_cancel_and_the_sums_are_each_sides(max_bins, kernel):
    g = Y + 1000
    found = jaxobj.split_gains(X, g, ONES, max_bins=max_bins, gamma=1, score=lambda G, H: G**2 / H)
    threshold, missing_left = np.asarray(found.threshold), np.asarray(found.missing_left)
    expected = reference.gains(X, g, ONES, threshold, reg_lambda=0, gamma=1)
    assert_allclose(found.gain, expected, rtol=1e-4, atol=1e-4)
    left = reference.goes_left(X[..., None], threshold, missing_left)
    exists = np.isfinite(expected)
    for side, rows in ((found.left, left), (found.right, ~left)):
        assert_allclose(side.gradient[exists], np.tensordot(g * 1.0, rows, 1)[exists], rtol=1e-5)
        assert_array_equal(side.hessian[exists], rows.sum(0)[exists])


def test_the_newton_score_grows_the_default_tree(kernel):
    found = jaxobj.grow_tree(BINNED, -Y, ONES, max_depth=3, score=newton)
    assert_allclose(found.predict(X), TREE.predict(X), rtol=1e-5)
    assert_allclose(found.gain, TREE.gain, rtol=1e-4)


def test_gini_gives_scikit_learns_splits():
    features, classes = load_wine(return_X_y=True)
    given = features, -np.eye(3)[classes], np.ones(len(classes))
    options = dict(score=lambda G, H: (G**2).sum() / H, reg_lambda=0)
    theirs = DecisionTreeClassifier(max_depth=2, random_state=0).fit(features, classes)
    split = jaxobj.best_split(*given, **options)
    assert split.feature == theirs.tree_.feature[0]
    assert_allclose(split.threshold, theirs.tree_.threshold[0], rtol=1e-6)
    tree = jaxobj.grow_tree(*given, max_depth=2, **options)
    assert_allclose(tree.predict(features), theirs.predict_proba(features), atol=1e-6)
    pure = jaxobj.grow_tree(features, given[1][0 * classes], given[2], max_depth=2, **options)
    assert pure.is_leaf[0]


def test_a_score_sees_traced_and_changed_values_and_any_two_arrays():
    h = np.stack([-ONES, Y], axis=1)

    def gain(ridge):
        return jaxobj.best_split(X, Y, h, score=lambda G, H: G**2 / (ridge - H[0])).gain

    def expected(ridge):
        return reference.best_gain(X, Y, ONES, reg_lambda=ridge)

    assert_allclose([gain(1.0), gain(9.0)], [expected(1), expected(9)], rtol=1e-5)
    values, slopes = jax.vmap(jax.value_and_grad(gain))(jnp.array([1.0, 9.0]))
    assert_allclose(values, [expected(1), expected(9)], rtol=1e-5)
    assert_allclose(slopes[0], (expected(1.001) - expected(0.999)) / 0.002, rtol=1e-3)
    with pytest.raises(ValueError, match="must return a scalar"):
        jaxobj.best_split(X, Y, h, score=lambda G, H: H)


def test_an_empty_side_does_not_spoil_a_derivative():
    def gain(search, g, **options):
        return search(X, g, ONES, max_bins=64, **options).gain.max()

    found = jax.grad(gain, 1)(jaxobj.split_gains, Y, score=lambda G, H: G**2 / H)
    assert_allclose(found, jax.grad(gain, 1)(jaxobj.best_split, Y, reg_lambda=0), atol=1e-4)


def test_histograms_are_the_sums_in_each_bin(kernel, rng):
    stats = rng.normal(size=(len(X), 3)).astype(np.float32)
    expected = np.zeros((5, BINNED.bins, 3))
    np.add.at(expected, (np.arange(5), np.asarray(BINNED.codes)), stats[:, None])
    assert_allclose(jaxobj.histograms(BINNED, stats), expected, atol=1e-5)
    missing = jax.grad(lambda x: jaxobj.histograms(BINNED, x)[2, 0])(Y)
    assert_array_equal(missing, np.isnan(X[:, 2]))


def test_leaves_are_where_a_walk_ends():
    assert_array_equal(TREE.leaves(X), [walk(TREE, row) for row in X])
    assert_array_equal(TREE.leaves(BINNED), TREE.leaves(X))
    model = jaxobj.fit("squared_error", BINNED, Y, rounds=4)
    values = np.asarray(model.trees.value)[np.arange(4), model.leaves(X)]
    assert_allclose(model.intercept + values.sum(1), model.predict(X), atol=1e-5)


@pytest.mark.parametrize("rows", [np.s_[::-3], [5, -1, 5], Y > 1, pd.Series(Y > 1)])
def test_rows_of_binned_data(rows):
    assert_array_equal(BINNED[rows].codes, BINNED.transform(X[rows]).codes)


def test_rows_of_bundled_columns_grow_the_same_tree(rng):
    features = rng.integers(0, 3, (9000, 8))
    binned, g, rows = jaxobj.bin_features(features), np.sin(features).prod(1), np.r_[:9000:2]
    trees = [
        jaxobj.grow_tree(own, g[rows], np.ones(4500), max_depth=2)
        for own in (binned[rows], features[rows])
    ]
    assert_array_equal(*(tree.predict(features) for tree in trees))
    with pytest.raises(IndexError):
        binned[[9000]]
    with pytest.raises(TypeError, match="Only rows"):
        binned[:, 0]


def test_a_refitted_leaf_is_its_rows_mean_or_else_its_parents():
    leaf, left = np.asarray(TREE.leaves(X)), np.asarray(TREE.left)
    keep = leaf != leaf.max()
    tree = TREE.refit(X[keep], -(Y[keep] ** 2), ONES[keep], reg_lambda=0)
    for node in np.unique(leaf[keep]):
        assert_allclose(tree.value[node], np.mean(Y[leaf == node] ** 2), rtol=1e-5)
    assert leaf.max() - 1 in left
    assert_allclose(tree.value[leaf.max()], tree.value[leaf.max() - 1], rtol=1e-6)


def test_a_vmap_forest_is_a_model(tmp_path):
    def grow(key):
        rows = jax.random.randint(key, (len(Y),), 0, len(Y))
        return jaxobj.grow_tree(BINNED[rows], -jnp.asarray(Y)[rows], ONES, max_depth=2)

    forest = jax.vmap(grow)(jax.random.split(jax.random.key(0), 5))
    expected = 1 + forest.predict(X).mean(0)
    jaxobj.Model.from_trees(forest, scale=1 / 5, intercept=1).save(tmp_path / "forest")
    model = jaxobj.load(tmp_path / "forest")
    assert_allclose(model.predict(X), expected, rtol=1e-5)
    data = xgboost.DMatrix(X, feature_types=list("qqqqc"), enable_categorical=True)
    assert_allclose(model.to_xgboost().predict(data), expected, rtol=1e-5)
    assert_allclose(model.importances().sum(), 1, rtol=1e-6)
    assert repr(model) == "Model(custom loss: 5 trees of depth ≤ 2, 5 features)"

    mixed = jaxobj.Model.from_trees([TREE, forest[0]], scale=[1, -1], objective="logistic")
    expected = jax.nn.sigmoid(TREE.predict(X) - forest[0].predict(X))
    assert_allclose(mixed.predict(X), expected, rtol=1e-5)
    other = dataclasses.replace(TREE, schema=jaxobj.bin_features(X).schema)
    with pytest.raises(ValueError, match="differ"):
        jaxobj.Model.from_trees([TREE, other])
