"""Columns with many categories, judged on held-out rows."""

import jax
import lightgbm
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj

ROWS, IDS = 6000, 300
_rng = np.random.default_rng(0)
x, NOISE = _rng.normal(size=(2, 2 * ROWS))
ID, EFFECTS = _rng.integers(IDS, size=2 * ROWS), _rng.normal(size=(IDS, 8))
X, EFFECT = np.c_[x, ID].astype(np.float32), EFFECTS[ID, 0]
OLD, NEW = np.s_[:ROWS], np.s_[ROWS:]
BINNED, ALL = jaxobj.bin_features(X[OLD], categorical=[1]), np.ones(ROWS)


def fit(y, sample_weight=ALL, **options):
    return jaxobj.fit("squared_error", BINNED, y[OLD], sample_weight=sample_weight, **options)


def error(model, y):
    return ((model.predict(X[NEW]) - y[NEW]) ** 2).mean()


def test_ids_that_are_noise_cost_nothing():
    y = np.sin(2 * x) + NOISE / 2
    peer = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(X[OLD, :1], y[OLD]))
    assert error(fit(y), y) < 1.02 * np.mean((peer.predict(X[NEW, :1]) - y[NEW]) ** 2)


@pytest.mark.parametrize(
    "signal", [x + EFFECT / 2, x + 5 * EFFECT, 2 * x * EFFECT],
    ids=["weak", "strong", "interaction"],
)  # fmt: skip
def test_real_effects_are_learnt_as_well_as_by_lightgbm(signal):
    y = signal + NOISE
    data = lightgbm.Dataset(X[OLD], y[OLD], categorical_feature=[1])
    peer = lightgbm.train({"verbose": -1, "num_threads": 1}, data)
    assert error(fit(y), y) < 1.02 * error(peer, y)


def test_an_effect_that_a_strong_number_hides_at_first_is_still_found():
    y = 10 * x + EFFECT + NOISE
    unexplained = error(fit(y), y) - error(fit(y - EFFECT), y - EFFECT)
    assert unexplained < EFFECT.var() / 4


def test_the_history_agrees_with_predict_and_a_fit_resumes():
    y = x + EFFECT / 2 + NOISE
    whole, first = fit(y, rounds=30), fit(y, rounds=10)
    expected = np.mean((whole.predict(X[OLD]) - y[OLD]) ** 2) / 2
    assert_allclose(whole.history.train[-1], expected, rtol=1e-5)
    assert_allclose(fit(y, rounds=20, init=first).predict(X), whole.predict(X), atol=1e-5)


def test_rows_of_weight_zero_reach_no_statistics_under_vmap():
    y, folds = x + EFFECT / 2 + NOISE, 1.0 * (np.arange(ROWS) % 3 != np.arange(2)[:, None])
    spoilt = np.where(folds > 0, y[OLD], 100 * ID[OLD])
    models = jax.vmap(lambda y, weight: fit(y, weight, rounds=10))(spoilt, folds)
    for index, weight in enumerate(folds):
        assert_allclose(models[index].predict(X), fit(y, weight, rounds=10).predict(X), atol=1e-5)


def test_weights_given_to_a_step_keep_rows_out_of_the_ranks():
    y, weight = x + EFFECT / 2 + NOISE, 1.0 * (np.arange(ROWS) % 2)
    predictions = []
    for labels in (y[OLD], np.where(weight > 0, y[OLD], y[OLD][::-1][np.arange(ROWS) - 1])):
        state = jaxobj.init("squared_error", BINNED, labels, rounds=5)
        for _ in range(5):
            state = jaxobj.step(state, sample_weight=weight)
        predictions.append(state.model().predict(X))
    assert_allclose(*predictions, atol=1e-4)


def test_a_few_odd_blanks_do_not_decide_for_every_new_category():
    y, table = x + EFFECT + NOISE, X[OLD].copy()
    table[:3, 1], y[:3] = np.nan, y[:3] + 6
    model = jaxobj.fit("squared_error", table, y[OLD], categorical=[1])
    assert abs(model.predict(np.c_[x, 0 * x + IDS]).mean() - y.mean()) < 0.3


def test_many_classes_use_the_ranks():
    gumbel = np.random.default_rng(1).gumbel(size=(2 * ROWS, 8))
    logits = 2 * EFFECTS[ID, :2] @ EFFECTS[:2] + x[:, None] * EFFECTS[3]
    y = (logits + gumbel).argmax(1)
    ours = jaxobj.fit("softmax", BINNED, y[OLD], rounds=40).margin(X[NEW])
    data = lightgbm.Dataset(X[OLD], y[OLD], categorical_feature=[1])
    params = {"objective": "multiclass", "num_class": 8, "verbose": -1, "num_threads": 1}
    theirs = lightgbm.train(params, data, 40).predict(X[NEW], raw_score=True)
    ours, theirs = (jaxobj.losses.softmax.loss(margin, y[NEW]) for margin in (ours, theirs))
    assert ours < 1.02 * theirs


@pytest.mark.parametrize("rare", [0, 1])
def test_what_a_node_never_saw_follows_its_heavier_child(rare):
    side = (np.arange(200) < 20) == rare
    gradient, hessian = np.where(np.arange(200) < 20, -3.0, 0), np.ones(200)
    for column, unseen, kind in ((1.0 * side, [np.nan], None), (2.0 * side, [np.nan, 1, 9], [0])):
        tree = jaxobj.grow_tree(column[:, None], gradient, hessian, categorical=kind, max_depth=1)
        assert_array_equal(tree.predict(np.array(unseen)[:, None]), 0)


def test_one_large_code_does_not_widen_the_other_features(rng):
    table = rng.normal(size=(50, 200))
    table[:, 0] = np.arange(50) * 1000
    binned = jaxobj.bin_features(table, categorical=[0])
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(binned)) < 10 * table.nbytes
    assert_array_equal(binned.values()[:, 0], table[:, 0])


def test_a_category_that_no_row_has_is_missing_whatever_its_code():
    column = np.repeat([0, 2, np.nan], [100, 10, 10])[:, None]
    gradient = np.repeat([0.0, -3, -3], [100, 10, 10])
    table = np.c_[column, np.arange(120) % 110]  # 100 bins do not fill their last byte
    options = dict(categorical=[0], max_depth=1, max_bins=100)
    tree = jaxobj.grow_tree(table, gradient, np.ones(120), **options)
    unseen = np.c_[[np.nan, 1, 3, 100, 500], np.zeros(5)]
    assert_allclose(tree.predict(unseen), 60 / 21)


def test_ranks_under_jit_and_grad_with_a_monotone_number_and_sampled_columns():
    y = x + EFFECT / 2 + NOISE

    def trained(binned, rate):
        options = dict(rounds=8, max_depth=3, monotone=[1, 0], colsample=0.6, key=0)
        model = jaxobj.fit("squared_error", binned, y[OLD], learning_rate=rate, **options)
        return error(model, y), model

    (score, model), slope = jax.jit(jax.value_and_grad(trained, 1, has_aux=True))(BINNED, 0.2)
    assert score < 0.75 * y.var()
    assert -np.inf < slope < 0  # eight rounds are too few
    assert model.trees.is_categorical.any()
    assert np.all(np.diff(model.predict(np.c_[np.sort(x), 0 * x + 7])) >= 0)
