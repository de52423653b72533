"""What holds for every host, through its one-call function."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

import jaxobj
from jaxobj import interop, losses

catboost = pytest.importorskip("catboost")  # it has no build for Python 3.15

ROWS, ROUNDS = 1500, 12
_rng = np.random.default_rng(0)
X = _rng.integers(12, size=(ROWS, 4)).astype(np.float32)
SIGNAL = np.sin(X[:, 0]) + X[:, 1] / 6 - 1
Y = (100 + SIGNAL + _rng.normal(size=ROWS) / 3).astype(np.float32)
CLASSES = (SIGNAL + _rng.logistic(size=ROWS) > 1).astype(np.float32)
WEIGHT = _rng.integers(1, 4, size=ROWS).astype(np.float32)

# Nothing is drawn at random, and no rule counts rows.
PARAMS = {
    "xgboost": {"eta": 0.3, "max_depth": 3, "nthread": 1},
    "lightgbm": {
        **{"learning_rate": 0.3, "num_leaves": 8, "min_data_in_leaf": 0, "min_data_in_bin": 1},
        **{"num_threads": 1, "verbosity": -1},
    },
    "catboost": {
        **{"learning_rate": 0.3, "depth": 3, "thread_count": 1, "allow_writing_files": False},
        **{"bootstrap_type": "No", "random_strength": 0, "l2_leaf_reg": 0},
    },
}
ADAPTERS = {
    "xgboost": interop.XGBoostAdapter,
    "lightgbm": interop.LightGBMAdapter,
    "catboost": interop.CatBoostAdapter,
}


def squared(margin, y):
    return (margin - y) ** 2 / 2


def logistic(margin, y):
    return jnp.logaddexp(0, margin) - y * margin


def pinball(margin, y, *, tau=0.8):
    return jnp.maximum(tau * (y - margin), (tau - 1) * (y - margin))


def scaled(margin, y, *, scale=1e-6):
    return scale * squared(margin, y)


def weighted_by_a_column(margin, y):
    return y["exposure"] * squared(margin, y["amount"])


@pytest.fixture(params=PARAMS)
def host(request):
    return request.param


def train(host, loss, y, features=X, rounds=ROUNDS, params=(), **options):
    function = getattr(interop, f"train_{host}")
    return function(loss, features, y, rounds=rounds, params=PARAMS[host] | dict(params), **options)


def margin(model, features=X):
    if isinstance(model, xgboost.Booster):
        return model.inplace_predict(features, predict_type="margin")
    if isinstance(model, lightgbm.Booster):
        return model.predict(features, raw_score=True)
    return model.predict(features, prediction_type="RawFormulaVal")


def built_in(host, name, y, weight=None, rounds=ROUNDS, **params):
    params |= PARAMS[host]
    if host == "xgboost":
        data = xgboost.DMatrix(X, y, weight=weight)
        return xgboost.train(params | {"objective": name}, data, rounds)
    if host == "lightgbm":
        data = lightgbm.Dataset(X, y, weight=weight)
        return lightgbm.train(params | {"objective": name}, data, rounds)
    params |= {"loss_function": name, "iterations": rounds, "boost_from_average": True}
    return catboost.CatBoost(params).fit(X, y, sample_weight=weight, verbose=False)


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
def test_squared_error_gives_the_built_in_model(host, weight):
    name = {"xgboost": "reg:squarederror", "lightgbm": "l2", "catboost": "RMSE"}[host]
    ours = train(host, squared, Y, sample_weight=weight)
    np.testing.assert_allclose(margin(ours), margin(built_in(host, name, Y, weight)), atol=1e-4)


@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
def test_logistic_loss_gives_the_built_in_model(host, weight):
    name = {"xgboost": "binary:logistic", "lightgbm": "binary", "catboost": "Logloss"}[host]
    one_step = {"leaf_estimation_iterations": 1} if host == "catboost" else {}
    ours = train(host, logistic, CLASSES, sample_weight=weight)
    theirs = built_in(host, name, CLASSES, weight, **one_step)
    np.testing.assert_allclose(margin(ours), margin(theirs), atol=1e-4)


def test_a_kinked_loss_on_large_labels_trains_like_the_built_in(host):
    name, options = {
        "xgboost": ("reg:quantileerror", {"quantile_alpha": 0.8}),
        "lightgbm": ("quantile", {"alpha": 0.8}),
        "catboost": ("Quantile:alpha=0.8", {}),
    }[host]
    prices = 1000 * Y
    ours = margin(train(host, pinball, prices, rounds=30))
    theirs = margin(built_in(host, name, prices, rounds=30, **options))
    assert pinball(ours, prices).mean() < 1.02 * pinball(theirs, prices).mean()


def test_a_tiny_loss_still_trains(host):
    ours, plain = (margin(train(host, loss, Y)) for loss in (scaled, squared))
    np.testing.assert_allclose(ours, plain, atol=0.02)


@pytest.mark.parametrize("host", ["xgboost", "catboost"])
def test_a_loss_that_turns_concave_keeps_a_positive_curvature(host):
    def cauchy(margin, y):
        return jnp.log1p(((margin - y) / 5) ** 2)

    adapter, far = ADAPTERS[host](cauchy, Y), np.full(ROWS, 150, np.float32)
    if host == "catboost":
        g, h = -adapter.params["loss_function"].calc_ders_range(far[:900], Y[:900], None).T
    else:
        g, h = adapter.objective(far, xgboost.DMatrix(X, Y))
    assert np.all((g / h > 10) & (g / h < 55))  # each row steps most of the way to its label


def test_a_second_column_follows_its_row(host):
    y = pd.DataFrame({"amount": Y, "exposure": WEIGHT})
    model = train(host, weighted_by_a_column, y)
    expected = margin(train(host, squared, Y, sample_weight=WEIGHT))
    if host == "catboost":  # it scores splits by the weights, and not by the Hessians
        np.testing.assert_allclose(margin(model), expected, atol=0.25)
    else:
        np.testing.assert_allclose(margin(model), expected, atol=1e-4)


def test_weight_two_repeats_a_row_and_zero_removes_it(host):
    weight = WEIGHT - 1
    weighted = train(host, squared, np.where(weight > 0, Y, np.nan), sample_weight=weight)
    index = np.repeat(np.arange(ROWS), weight.astype(int))
    repeated = train(host, squared, Y[index], X[index])
    np.testing.assert_allclose(margin(weighted), margin(repeated), atol=1e-4)


def test_each_output_learns_its_own_target(host):
    features = X[:200]
    targets = np.stack([features[:, 0] > 5, 100 - 2.0 * (features[:, 1] > 3)], axis=1)
    model = train(host, "squared_error", targets, features, params={"learning_rate": 0.5})
    np.testing.assert_allclose(margin(model, features), targets, atol=0.05)  # of up to 100


def test_several_outputs_from_one_label(host):
    features, classes = X[:200], X[:200, 0].astype(int) // 4
    model = train(host, "softmax", classes, features, rounds=3)
    np.testing.assert_array_equal(margin(model, features).argmax(1), classes)


def test_a_full_hessian_is_used_or_refused(host):
    def correlated(margin, y):
        return squared(margin.sum(), y.sum()) + squared(margin[0], y[0])

    loss = jaxobj.objective(correlated, outputs=2, hessian="full")
    features = X[:200]
    targets = np.stack([features[:, 0] > 5, features[:, 1] > 3], axis=1) * 1.0
    if host == "catboost":  # one whole Newton step solves a quadratic loss
        model = train(host, loss, targets, features, rounds=1, params={"learning_rate": 1})
        np.testing.assert_allclose(margin(model, features), targets, atol=1e-3)
    else:
        with pytest.raises(ValueError, match="only a diagonal Hessian"):
            train(host, loss, targets, features)


def test_categories_are_learnt_when_the_host_holds_tickets(host, rng):
    level = rng.integers(30, size=ROWS)
    table = pd.DataFrame({"shop": pd.Categorical([f"shop {i}" for i in level])})
    y = {"amount": level % 2 + rng.normal(size=ROWS) / 10, "exposure": np.ones(ROWS)}
    params = {"lightgbm": {"min_data_per_group": 1}, "xgboost": {"max_cat_to_onehot": 4}}
    model = train(host, weighted_by_a_column, y, table, params=params.get(host, {}))
    np.testing.assert_allclose(margin(model, table), level % 2, atol=0.25)  # each is on its side


def test_models_pickle_and_keep_their_intercept(host):
    model = train(host, squared, Y)
    np.testing.assert_array_equal(margin(pickle.loads(pickle.dumps(model))), margin(model))


def test_adapters_pickle_with_their_labels(host):
    y = {"amount": Y, "exposure": WEIGHT}
    adapter = ADAPTERS[host](weighted_by_a_column, y)
    label = adapter.label(y)
    copy = pickle.loads(pickle.dumps(adapter))
    if host == "catboost":
        g, h = -copy.params["loss_function"].calc_ders_range(Y[:900] + 2, label[:900], None).T
    else:
        g, h = copy.objective(label, Y + 2)
    np.testing.assert_allclose([g[:900], h[:900]], [2 * WEIGHT[:900], WEIGHT[:900]], rtol=1e-4)


def test_every_name_for_the_objective_is_refused(host):
    names = {
        "xgboost": ["objective"],
        "lightgbm": lightgbm.basic._ConfigAliases.get("objective"),
        "catboost": ["objective", "loss_function"],
    }
    for name in names[host]:
        with pytest.raises(ValueError, match=f"'{name}'.*first argument is the objective"):
            train(host, squared, Y, params={name: "MAE"})


def test_the_rounds_may_be_given_by_another_name(host):
    model = train(host, squared, Y, rounds=1, params={"n_estimators": ROUNDS})
    np.testing.assert_array_equal(margin(model), margin(train(host, squared, Y)))


def test_boolean_weights_are_numbers(host):
    actual, expected = (
        margin(train(host, squared, Y, sample_weight=weight))
        for weight in (WEIGHT > 1, np.float32(WEIGHT > 1))
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "params",
    [
        {"iterations": 100},
        {"n_estimators": 60, "grow_policy": "Depthwise"},
        {"num_trees": 10, "grow_policy": "Lossguide"},
    ],
)
def test_catboosts_defaults_give_the_built_in_model(params, capfd):
    params = params | {"thread_count": 1, "silent": True, "allow_writing_files": False}
    params |= {"bootstrap_type": "No", "random_strength": 0, "depth": 3}
    ours = interop.train_catboost(squared, X[:300], Y[:300], params=params)
    theirs = catboost.CatBoostRegressor(**params).fit(X[:300], Y[:300])
    assert ours.learning_rate_ == pytest.approx(theirs.learning_rate_, rel=1e-4)
    np.testing.assert_allclose(margin(ours), margin(theirs), atol=1e-3)
    assert not capfd.readouterr().out


def test_catboosts_rate_for_two_classes_is_the_built_in_one():
    params = {"thread_count": 1, "depth": 1, "verbose": False, "allow_writing_files": False}
    ours = interop.train_catboost(
        jaxobj.objective(logistic, link=jax.nn.sigmoid), X, CLASSES, rounds=40, params=params
    )
    theirs = catboost.CatBoostClassifier(iterations=40, **params).fit(X, CLASSES)
    assert ours.learning_rate_ == pytest.approx(theirs.learning_rate_, rel=1e-4)


def test_bad_input_is_named(host):
    with pytest.raises(ValueError, match="row 7"):
        train(host, squared, np.where(np.arange(ROWS) == 7, np.nan, Y))
    with pytest.raises(TypeError, match="training labels"):
        ADAPTERS[host](squared)
    with pytest.raises(ValueError, match="adapter was made for"):
        ADAPTERS[host](squared, Y).label({"amount": Y})


@pytest.mark.parametrize("host", ["xgboost", "lightgbm"])
def test_ranking_with_groups_in_any_order(host, rng):
    y = {"label": np.digitize(SIGNAL, [-0.5, 0.5]), "group": rng.choice(list("abcdefghij"), ROWS)}
    ranks = margin(train(host, losses.pairwise_logistic, y))
    assert np.corrcoef(ranks, y["label"])[0, 1] > 0.9


@pytest.mark.parametrize("host", ["xgboost", "lightgbm"])
def test_cox_recovers_the_log_hazard(host, rng):
    y = {"time": rng.exponential(np.exp(-SIGNAL)), "event": rng.random(ROWS) < 0.8}
    assert np.corrcoef(margin(train(host, "cox", y)), SIGNAL)[0, 1] > 0.85


@pytest.mark.parametrize("name", ["cox", "lambdarank"])
def test_catboost_refuses_a_loss_that_couples_rows(name):
    with pytest.raises(ValueError, match="couples rows, and CatBoost"):
        interop.train_catboost(name, X, {"time": Y, "event": CLASSES})


def test_hosts_are_imported_on_first_use_and_a_missing_one_gives_the_command():
    script = (
        "import sys, jaxobj.interop, jaxobj.plots\n"
        "print(sys.modules.keys() & {'xgboost', 'lightgbm', 'catboost', 'matplotlib'})\n"
        "sys.modules['lightgbm'] = None\n"
        "jaxobj.interop.train_lightgbm('squared_error', [[0]], [0])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "set()"
    assert "Run `pip install lightgbm`" in result.stderr


@pytest.mark.parametrize("train", [interop.train_xgboost, interop.train_lightgbm])
def test_a_likelihood_keeps_its_scale_with_the_hosts_defaults(train, rng):
    table = rng.normal(size=(8000, 6))
    scale = np.exp(table[:, 1] / 2)
    y = table[:, 0] + scale * rng.normal(size=len(table))
    booster = train("normal", table[:4000], y[:4000], params={"nthread": 1})
    margin = getattr(booster, "inplace_predict", booster.predict)(table[4000:])
    truth = np.c_[table[:, 0], np.log(scale)][4000:]
    assert losses.normal.loss(margin, y[4000:]) < losses.normal.loss(truth, y[4000:]) + 0.1


@pytest.mark.parametrize("case", ["copies", "few columns", "offset", "few rows"])
def test_holding_rows_back_neither_leaks_nor_stalls(case, rng):
    table, noise = rng.normal(size=(8000, 6)), rng.normal(size=8000)
    offset = np.c_[2 * rng.normal(size=8000), 0 * noise] * (case == "offset")
    y = table[:, 0] + 0.9 * offset[:, 0] + noise
    old = np.arange(10 if case == "few rows" else 4000) % (1000 if case == "copies" else 4000)
    adapter = interop.XGBoostAdapter("normal", y[old])
    start = offset + adapter.intercept
    params = adapter.params | {"nthread": 1, "colsample_bytree": 0.3 if "col" in case else 1}
    data = xgboost.DMatrix(table[old], y[old], base_margin=start[old])
    booster = xgboost.train(params, data, 100, obj=adapter.objective)
    margin = booster.predict(xgboost.DMatrix(table[4000:], base_margin=start[4000:]))
    ours, constant = (losses.normal.loss(m, y[4000:]) for m in (margin, start[4000:]))
    assert ours <= (constant if case == "few rows" else 1.58)  # the truth scores 1.42
