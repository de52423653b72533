import functools
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.datasets import load_diabetes, load_iris
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks

import jaxobj
from jaxobj.sklearn import BoostedClassifier, BoostedRegressor

SMALL = {"rounds": 10, "learning_rate": 0.5, "max_depth": 2, "max_bins": 16}
X, Y = (part[:240] for part in load_diabetes(return_X_y=True))
X = X[:, 2:]
FLOWERS, KINDS = load_iris(return_X_y=True)
NAMES = np.array(["setosa", "versicolor", "virginica"])[KINDS]


@parametrize_with_checks([BoostedRegressor(**SMALL), BoostedClassifier(**SMALL)])
def test_scikit_learns_own_checks(estimator, check, monkeypatch):
    if check.func.__name__.startswith("check_sample_weight_equivalence"):
        # It asks for a relative error of 1e-7, which is below one step of float32.
        in_float32 = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
        monkeypatch.setattr(estimator_checks, "assert_allclose_dense_sparse", in_float32)
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks([BoostedRegressor(), BoostedClassifier()])
def test_scikit_learns_own_checks_with_no_options(estimator, check, monkeypatch):
    test_scikit_learns_own_checks(estimator, check, monkeypatch)


def test_a_default_classifier_is_repeatable_and_follows_a_seed():
    a, b, seeded = (
        BoostedClassifier(random_state=seed).fit(FLOWERS, NAMES).predict_proba(FLOWERS)
        for seed in (None, None, 1)
    )
    np.testing.assert_array_equal(a, b)
    assert abs(a - seeded).max() > 1e-3


def test_a_last_class_of_weight_0_keeps_its_column():
    model = BoostedClassifier(**SMALL).fit(FLOWERS, NAMES, sample_weight=KINDS < 2)
    assert model.predict_proba(FLOWERS)[:, 2].max() < 0.01
    assert model.score(FLOWERS[KINDS < 2], NAMES[KINDS < 2]) == 1


def test_padding_changes_nothing_and_shares_a_program(compilations):
    BoostedRegressor(**SMALL).fit(X, Y).predict(X)
    compilations.clear()
    features, y = X[:199, :5], Y[:199]
    estimator = BoostedRegressor(**SMALL).fit(features, y)
    assert not compilations
    model = jaxobj.fit("squared_error", features, y, **SMALL)
    np.testing.assert_allclose(estimator.predict(features), model.predict(features), rtol=1e-5)
    np.testing.assert_allclose(estimator.feature_importances_, model.importances(), atol=1e-5)


def test_a_search_over_losses_in_a_pipeline_on_two_workers():
    losses = [jaxobj.losses.expectile.with_params(tau=tau) for tau in (0.02, 0.5, 0.98)]
    pipeline = make_pipeline(StandardScaler(), BoostedRegressor(**SMALL))
    grid = {"boostedregressor__objective": losses}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, refit=False, error_score="raise")
    assert search.fit(X, Y).best_index_ == 1


def test_label_columns_are_cut_with_the_folds():
    def net(margin, y):
        return (margin - y["gross"] + y["costs"]) ** 2 / 2

    costs = 1000 * X[:, 0]
    y = pd.DataFrame({"gross": Y + costs, "costs": costs})
    actual = cross_val_predict(BoostedRegressor(net, **SMALL), X, y, cv=3)
    expected = cross_val_predict(BoostedRegressor(**SMALL), X, Y, cv=3)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_text_labels_and_a_plain_loss_of_logits():
    def cross_entropy(margin, y):
        return jnp.log(jnp.exp(margin).sum()) - margin[y]

    custom = BoostedClassifier(cross_entropy, **SMALL).fit(FLOWERS, NAMES)
    default = pickle.loads(pickle.dumps(BoostedClassifier(**SMALL).fit(FLOWERS, NAMES)))
    assert list(custom.classes_) == ["setosa", "versicolor", "virginica"]
    assert np.mean(custom.predict(FLOWERS) == NAMES) > 0.95
    np.testing.assert_allclose(
        custom.predict_proba(FLOWERS), default.predict_proba(FLOWERS), atol=1e-3
    )


def test_a_table_with_text_early_stopping_and_sampling(rng):
    table = pd.DataFrame({"kind": NAMES, "noise": rng.normal(size=len(NAMES))})
    y = np.where(KINDS == 1, "yes", "no")
    options = SMALL | {"rounds": 200, "patience": 2, "subsample": 0.5}
    flipped = np.where(np.arange(len(y)) % 10 == 0, "yes", y)
    first, same, other = (
        BoostedClassifier(**options, random_state=seed).fit(table, y, validation=(table, flipped))
        for seed in (0, 0, 1)
    )
    assert first.model_.rounds < 10
    assert first.model_.feature_names == tuple(first.feature_names_in_) == ("kind", "noise")
    np.testing.assert_array_equal(first.predict(table), y)
    np.testing.assert_array_equal(first.predict_proba(table), same.predict_proba(table))
    assert not np.array_equal(first.predict_proba(table), other.predict_proba(table))


def test_an_ordinal_loss_sees_the_declared_order():
    sizes = ["small", "medium", "large"]
    labels = np.array(sizes)[KINDS]
    expected = BoostedClassifier("ordinal", **SMALL).fit(FLOWERS, KINDS).predict_proba(FLOWERS)
    ordered = pd.Categorical(labels, ["tiny", *sizes], ordered=True)
    enum = pl.Series(labels, dtype=pl.Enum(sizes))
    for y in (ordered, pd.Series(ordered), enum, pa.array(ordered)):
        estimator = BoostedClassifier("ordinal", **SMALL).fit(FLOWERS, y)
        assert list(estimator.order_) == sizes
        np.testing.assert_allclose(estimator.predict_proba(FLOWERS), expected[:, ::-1], rtol=1e-6)
        assert estimator.score(FLOWERS, labels) > 0.95
        assert get_scorer("neg_log_loss")(estimator, FLOWERS, labels) > -0.2


def test_both_tails_of_a_probability_are_accurate():
    estimator = BoostedClassifier(**SMALL).fit(FLOWERS, KINDS == 1)
    rows, margins = FLOWERS[:3], np.array([20.0, -20.0, 60.0])
    p = estimator.predict_proba(rows, offset=margins - estimator.model_.margin(rows))
    np.testing.assert_allclose(p[[0, 1, 2], [0, 1, 0]], np.exp(-abs(margins)), rtol=1e-4)


@pytest.mark.parametrize("kind", [BoostedRegressor, BoostedClassifier])
def test_a_failed_fit_leaves_no_model(kind):
    for estimator in (kind(**SMALL), kind(**SMALL).fit(FLOWERS, KINDS)):
        with pytest.raises(ValueError, match="rows"):
            estimator.fit(FLOWERS, KINDS[1:] + 1)
        with pytest.raises(NotFittedError):
            _ = estimator.feature_importances_
        with pytest.raises(NotFittedError):
            estimator.predict(FLOWERS)


def test_bad_classes_are_named():
    with pytest.raises(ValueError, match="3 classes, but `logistic`"):
        BoostedClassifier("logistic").fit(FLOWERS, NAMES)
    with pytest.raises(ValueError, match=r"lacks: \['virginica'\]"):
        BoostedClassifier().fit(FLOWERS[:100], NAMES[:100], validation=(FLOWERS, NAMES))
