"""What users of scikit-learn's histogram boosters rely on, asked of our estimators' defaults."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, mean_pinball_loss, mean_poisson_deviance

from jaxobj import losses
from jaxobj.sklearn import BoostedClassifier, BoostedRegressor

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (4000, 3))
Y = 2 * X[:, 0] + np.sin(4 * X[:, 1]) + RNG.normal(0, 0.3, len(X))
OLD, NEW = np.s_[:1000], np.s_[1000:]


def test_a_weight_counts_copies_of_a_row():
    weight = RNG.integers(0, 3, 1000)
    copies = np.repeat(np.arange(1000), weight)
    weighted = BoostedRegressor().fit(X[OLD], np.where(weight, Y[OLD], np.nan), weight)
    repeated = BoostedRegressor().fit(X[copies], Y[copies])
    assert weighted.model_.rounds == repeated.model_.rounds
    assert_allclose(weighted.predict(X[copies]), repeated.predict(X[copies]), atol=1e-4)


def test_rows_of_weight_zero_cannot_outvote_the_others():
    features, y = [[1, 0], [1, 0], [1, 0], [0, 1]], [0, 0, 1, 0]
    estimator = BoostedRegressor().fit(features, y, sample_weight=[0, 0, 1, 1])
    without = BoostedRegressor().fit(features[2:], y[2:])
    assert_allclose(estimator.predict(features), without.predict(features), atol=1e-6)
    assert estimator.predict([[1, 0]])[0] > 0.9


def test_a_gap_is_a_value_that_can_decide():
    has_gap = RNG.random(1000) < 0.3
    features = np.where(has_gap[:, None] & [True, False, False], np.nan, X[OLD])
    assert BoostedClassifier().fit(features, has_gap).score(features, has_gap) == 1


@pytest.mark.parametrize("side", [-1, 1])
def test_a_gap_that_training_never_saw_joins_the_majority(side):
    y = side * X[OLD, 0] > 0.5
    assert not BoostedClassifier().fit(X[OLD], y).predict([[np.nan, 0, 0]])[0]


def test_infinities_are_the_ends_of_a_column_and_not_gaps():
    column = np.repeat([-np.inf, 0, 1, np.inf, np.nan], 200)
    features, y = np.c_[column, np.zeros((1000, 2))], np.repeat([0.0, 1, 2, 3, -5], 200)
    assert_allclose(BoostedRegressor().fit(features, y).predict(features), y, atol=1e-3)


def test_only_the_order_of_a_columns_values_matters():
    a, b = (BoostedRegressor().fit(x, Y[OLD]).predict(x) for x in (X[OLD], np.exp(5 * X[OLD])))
    assert_allclose(a, b, atol=1e-5)


def test_a_constant_label_or_constant_features_give_the_mean():
    assert_allclose(BoostedRegressor().fit(X[OLD], np.full(1000, 7.0)).predict(X[NEW]), 7)
    estimator = BoostedRegressor().fit(np.ones((1000, 3)), Y[OLD])
    assert_allclose(estimator.predict(X[NEW]), Y[OLD].mean(), atol=1e-5)


def test_counts_keep_their_total_and_beat_squared_error():
    counts = RNG.poisson(np.exp(3 * X[:, 0] * X[:, 1]))
    kinds = (
        BoostedRegressor("poisson"),
        HistGradientBoostingRegressor(loss="poisson"),
        BoostedRegressor(),
    )
    models = [kind.fit(X[OLD], counts[OLD]) for kind in (*kinds, DummyRegressor())]
    ours, *others = (
        mean_poisson_deviance(counts[NEW], m.predict(X[NEW]).clip(1e-9)) for m in models
    )
    assert ours < min(others)
    assert_allclose(models[0].predict(X[OLD]).mean(), counts[OLD].mean(), rtol=0.02)
    with pytest.raises(ValueError, match="row 0"):
        BoostedRegressor("poisson").fit(X[OLD], np.r_[-1, counts[1:1000]])


def test_a_quantile_covers_its_share():
    ours = BoostedRegressor(losses.quantile.with_params(tau=0.8))
    theirs = HistGradientBoostingRegressor(loss="quantile", quantile=0.8)
    a, b = (kind.fit(X[OLD], Y[OLD]).predict(X[NEW]) for kind in (ours, theirs))
    assert abs(np.mean(Y[NEW] < a) - 0.8) <= abs(np.mean(Y[NEW] < b) - 0.8)
    assert mean_pinball_loss(Y[NEW], a, alpha=0.8) < mean_pinball_loss(Y[NEW], b, alpha=0.8)


def test_probabilities_of_classes_with_a_very_rare_one():
    y = np.array(["low", "middle", "high"], object)[np.digitize(Y, [-1, 1])]
    y[0] = "alone"
    a, b = (
        kind().fit(X[OLD], y[OLD]) for kind in (BoostedClassifier, HistGradientBoostingClassifier)
    )
    assert_array_equal(a.classes_, b.classes_)
    assert_allclose(a.predict_proba(X[NEW]).sum(1), 1)
    ours, theirs = (log_loss(y[NEW], x.predict_proba(X[NEW]), labels=a.classes_) for x in (a, b))
    assert ours < theirs


def test_a_constraint_binds_the_probability():
    estimator = BoostedClassifier(monotone=[1, -1, 0]).fit(X[OLD], Y[OLD] > 0)
    for column, sign in ((0, 1), (1, -1)):
        moved = X[NEW] + 0.2 * np.eye(3)[column]
        change = estimator.predict_proba(moved)[:, 1] - estimator.predict_proba(X[NEW])[:, 1]
        assert (sign * change >= -1e-6).all()
        assert change.any()


def test_features_that_may_not_meet_add_up():
    estimator = BoostedRegressor(interactions=[[0], [1], [2]]).fit(X[OLD], (Y * X[:, 2] + Y)[OLD])
    high, low = (estimator.predict(np.c_[np.full(3000, x), X[NEW, 1:]]) for x in (0.5, -0.5))
    assert np.ptp(high - low) < 1e-4 < (high - low).min()


def test_one_split_parts_any_set_of_categories_and_a_new_one_is_a_gap():
    kind = pd.Series(RNG.choice([*"abcdef", None], 1000))
    table, y = pd.DataFrame({"kind": kind}), kind.isin(["a", "d", "e"]) | kind.isna()
    estimator = BoostedClassifier(rounds=1, max_depth=1, learning_rate=1.0).fit(table, y)
    assert estimator.score(table, y) == 1
    new, gap = estimator.predict_proba(pd.DataFrame({"kind": ["z", None]}))
    assert_array_equal(new, gap)
