"""Best-first growth, and the limits on rows and features."""

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj
from jaxobj.sklearn import BoostedRegressor

X, Y = reference.table(400, 4)
H = np.random.default_rng(0).random(400) + 0.1


def paths(tree):
    """The features above each leaf."""
    tree, pending, found = jax.device_get(tree), [(0, ())], []
    while pending:
        node, path = pending.pop()
        if tree.left[node] == node:
            found.append(path)
        else:
            pending += [(tree.left[node] + side, (*path, tree.feature[node])) for side in (0, 1)]
    return found


def best_first_by_brute_force(leaves, depth, **rules):
    """Each row's weight."""

    def best(rows, level):
        options = [
            (reference.gain(left, Y[rows], H[rows], **rules), left)
            for column in X[rows].T
            for value in [-np.inf, *np.unique(column[~np.isnan(column)])]
            for left in (reference.goes_left(column, value, way) for way in (False, True))
        ]
        gain, left = max(options, key=lambda option: option[0])
        return gain if level < depth else 0, rows, left, level

    found = [best(np.arange(len(X)), 0)]
    while len(found) < leaves and max(leaf[0] for leaf in found) > 0:
        _, rows, left, level = found.pop(np.argmax([leaf[0] for leaf in found]))
        found += [best(rows[left], level + 1), best(rows[~left], level + 1)]
    weights = np.zeros(len(X))
    for _, rows, _, _ in found:
        weights[rows] = reference.weight(Y[rows], H[rows])
    return weights


@pytest.mark.parametrize("name", ["numba", "xla", "gpu"])
def test_best_first_growth_equals_brute_force(name):
    for rows, gamma in ((7, 0.0), (45, 0.0), (7, 3.0), (7, 1e6)):
        rules = dict(min_child_rows=rows, gamma=gamma, min_child_weight=0.0)
        with jaxobj.use_kernel(name):
            tree = jaxobj.grow_tree(X, Y, H, max_leaves=12, max_depth=5, **rules)
        assert_allclose(tree.predict(X), best_first_by_brute_force(12, 5, **rules), atol=1e-5)
        assert tree.depth >= max(1, *map(len, paths(tree)))


def test_depth_has_no_limit_with_max_leaves(tmp_path):
    x = np.arange(40.0)
    options = dict(max_leaves=40, rounds=1, learning_rate=1.0, reg_lambda=0.0)
    with jax.enable_x64():
        model = jaxobj.fit("squared_error", x[:, None], (-2.0) ** x, **options)
        model.save(tmp_path / "deep.npz")
        assert model.trees.depth > 24
        found = jaxobj.load(tmp_path / "deep.npz").predict(x[:, None])
    assert_allclose(found, (-2.0) ** x, rtol=1e-3, atol=0.01)


def test_at_lightgbms_defaults_it_is_as_good_as_lightgbm(rng):
    table = rng.normal(size=(12_000, 6)).astype(np.float32)
    y = table[:, 0] * table[:, 1] + np.sin(2 * table[:, 2]) + rng.normal(size=12_000)
    old, new = np.s_[:6000], np.s_[6000:]
    options = dict(max_leaves=31, min_child_rows=20, reg_lambda=0.0, min_child_weight=1e-3)
    model = jaxobj.fit("squared_error", table[old], y[old], **options)
    peer = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(table[old], y[old]))
    ours, theirs = (np.mean((each.predict(table[new]) - y[new]) ** 2) for each in (model, peer))
    assert ours < 1.01 * theirs
    assert_allclose(model.to_xgboost().inplace_predict(table), model.predict(table), atol=1e-4)


def test_rows_are_counted_whatever_their_weight_unless_it_is_zero(kernel):
    weight = np.where(np.arange(400) % 3, 50 * H, 0)
    options = dict(sample_weight=weight, min_child_rows=15, rounds=3, max_depth=6)
    model = jaxobj.fit("squared_error", X, Y, **options)
    for values in model.trees.predict(X[weight > 0]):
        assert np.unique(values, return_counts=True)[1].min() in range(15, 18)


@pytest.mark.parametrize("size", [dict(max_depth=4), dict(max_leaves=14)])
def test_every_kernel_obeys_all_the_limits_alike(size):
    table = np.c_[X, np.arange(400) % 7]
    options = dict(
        interactions=[[0, 1], [1, 2, 4]], colsample_node=0.6, key=3, monotone=[-1, 0, 0, 0, 0],
        categorical=[4], min_child_rows=5, **size,
    )  # fmt: skip
    found = []
    for name in ("numba", "gpu"):
        with jaxobj.use_kernel(name):
            found.append(jaxobj.grow_tree(table, Y + table[:, 4] % 2, H, **options))
    assert_allclose(found[0].predict(table), found[1].predict(table), atol=1e-5)
    used = [set(path) for path in paths(found[0])]
    assert max(map(len, used)) > 1
    assert all(own <= {0, 1} or own <= {1, 2, 4} or own == {3} for own in used)
    rows = np.repeat(table[:20, None], 40, axis=1)
    rows[:, :, 0] = np.arange(40)
    assert np.diff(found[0].predict(rows.reshape(-1, 5)).reshape(20, 40)).max() <= 0


def test_features_in_no_group_meet_nothing_and_ranks_obey_too(rng):
    frame = pd.DataFrame(dict(a=X[:, 0], b=X[:, 1], c=X[:, 2], id=np.arange(400) % 20))
    y = Y + rng.normal(size=20)[frame.id]
    options = dict(interactions=[["a", "id"]], categorical=["id"], rounds=20, max_leaves=6)
    model = BoostedRegressor(**options).fit(frame, y).model_
    used = {frozenset(path) for index in range(20) for path in paths(model.trees[index])}
    assert {own for own in used if len(own) > 1} == {frozenset({0, 3})}
    assert frozenset({2}) in used


def test_each_node_draws_its_own_features_under_vmap():
    copies = jaxobj.bin_features(np.repeat(X[:, :1], 8, axis=1))  # a tie goes to the lowest

    def features(key, share):
        return jaxobj.grow_tree(copies, Y, H, max_depth=2, colsample_node=share, key=key).feature[
            :3
        ]

    keys = jax.random.split(jax.random.key(0), 400)
    drawn = jax.jit(jax.vmap(jax.vmap(features, (0, None)), (None, 0)))(keys, np.array([0.25, 1]))
    assert_array_equal(drawn[1], 0)
    assert_allclose((drawn[0] == 0).mean(0), 0.25, atol=0.07)  # three standard errors
    assert drawn[0].max() == 7
    assert abs(np.corrcoef(drawn[0].T)[np.triu_indices(3, 1)]).max() < 0.2


@pytest.mark.parametrize("option", ["colsample", "colsample_node"])
def test_constant_columns_are_never_drawn(option):
    table = np.c_[np.zeros((len(X), 18)), X[:, 0]]
    model = jaxobj.fit("squared_error", table, Y, rounds=9, key=np.array(0), **{option: 0.2})
    assert_array_equal(model.trees.feature[:, 0], 18)


def test_options_may_be_arrays():
    def tree(seed):
        groups = jnp.array([[0, 1], [2, 3]])
        return jaxobj.grow_tree(X, Y, H, colsample_node=0.5, key=seed, interactions=groups)

    assert_array_equal(jax.vmap(tree)(jnp.arange(2)).feature[1], tree(1).feature)


def test_the_gpus_plain_code_walks_deep_trees():
    x = np.arange(40.0)[:, None]
    tree = jaxobj.grow_tree(x, (-1) ** x[:, 0], np.ones(40), max_leaves=16, reg_lambda=0)
    with jaxobj.use_kernel("gpu"):
        found = tree.predict(x)
    assert tree.depth == 15
    assert_array_equal(found, tree.predict(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(max_leaves=1), ValueError, "`max_leaves` must be from 2"),
        (dict(min_child_rows=-1), ValueError, "`min_child_rows` must be"),
        (dict(min_child_rows=0.05), ValueError, "not a share"),
        (dict(colsample_node="sqrt"), TypeError, "must be a number, not 'sqrt'"),
        (dict(interactions=np.array(3)), TypeError, "list of lists"),
        (dict(colsample_node=0.5), ValueError, "`colsample_node` needs `key=`"),
        (dict(colsample_node=0.0, key=0), ValueError, "`colsample_node` must be above 0"),
        (dict(interactions=[0, 1]), TypeError, "list of lists"),
        (dict(interactions=[[0, 9]]), ValueError, "`interactions` takes names, or positions"),
    ],
)
def test_bad_limits_are_named(options, error, message):
    with pytest.raises(error, match=message):
        jaxobj.grow_tree(X, Y, H, **options)
