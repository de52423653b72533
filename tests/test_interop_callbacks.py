"""The adapters inside a user's own training call."""

import concurrent.futures
import pickle

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.base import clone
from test_interop_hosts import (
    ADAPTERS,
    PARAMS,
    ROWS,
    SIGNAL,
    WEIGHT,
    X,
    Y,
    catboost,
    pinball,
    squared,
    train,
    weighted_by_a_column,
)

from jaxobj import interop, losses

TWO_COLUMNS = {"amount": Y, "exposure": WEIGHT}
FOLDS = [(np.arange(ROWS)[k::2], np.arange(ROWS)[1 - k :: 2]) for k in (0, 1)]
GRADES, SIZES = np.digitize(SIGNAL, [-0.5, 0.5]), np.full(ROWS // 15, 15)
QUERIES = {"label": GRADES, "group": np.repeat(np.arange(len(SIZES)), SIZES)}


def fit_estimator(host, adapter, label, weight, held_out):
    """The host's regressor, cloned first, and its last score on `held_out`."""
    params = adapter.params | PARAMS[host] | {"n_estimators": 12}
    if host == "xgboost":
        model = xgboost.XGBRegressor(
            **params, objective=adapter.objective, eval_metric=adapter.loss
        )
        options = {"eval_set": [held_out], "sample_weight_eval_set": [weight], "verbose": False}
        model = clone(model).fit(X, label, sample_weight=weight, **options)
        return model, model.evals_result()["validation_0"]["loss"][-1]
    options = {"sample_weight": weight, "init_model": adapter.init_model()}
    if host == "lightgbm":
        rows = {"eval_X": held_out[0], "eval_y": held_out[1]}
        options |= {"eval_set": [held_out]} if lightgbm.__version__.startswith("4.6.") else rows
        options |= {"eval_sample_weight": [weight]}
        model = clone(lightgbm.LGBMRegressor(**params))
        model.fit(X, label, eval_metric=adapter.loss, **options)
        return model, model.evals_result_["valid_0"]["loss"][-1]
    options |= {"eval_set": catboost.Pool(*held_out, weight=weight), "use_best_model": False}
    model = clone(catboost.CatBoostRegressor(**params)).fit(X, label, verbose=False, **options)
    (scores,) = model.evals_result_["validation"].values()
    return model, scores[-1]


@pytest.mark.parametrize("host", PARAMS)
@pytest.mark.parametrize("has_columns", [False, True])
def test_estimators_train_score_clone_and_pickle(host, has_columns):
    loss, y = (weighted_by_a_column, TWO_COLUMNS) if has_columns else (squared, Y)
    other = {"amount": Y[::-1] + 1, "exposure": WEIGHT[::-1]} if has_columns else Y[::-1] + 1
    adapter = ADAPTERS[host](loss, y, sample_weight=WEIGHT)
    held_out = X[::-1].copy(), adapter.label(other)
    model, score = fit_estimator(host, adapter, adapter.label(y), WEIGHT, held_out)

    predictions = pickle.loads(pickle.dumps(model)).predict(X)
    one_call = train(host, loss, y, sample_weight=WEIGHT)
    expected = one_call.predict(xgboost.DMatrix(X) if host == "xgboost" else X)
    np.testing.assert_allclose(predictions, expected, atol=1e-4)
    held_out_loss = np.average(loss(predictions[::-1], other), weights=WEIGHT)
    np.testing.assert_allclose(score, held_out_loss, rtol=1e-4)


@pytest.mark.parametrize("host", PARAMS)
def test_fractions_in_validation_labels_survive_integer_training_labels(host):
    y, other = np.round(Y).astype(int), Y + 0.5
    adapter = ADAPTERS[host](squared, y, sample_weight=WEIGHT, safe=False)
    held_out = X.copy(), adapter.label(other)
    model, score = fit_estimator(host, adapter, adapter.label(y), WEIGHT, held_out)
    expected = np.average(squared(model.predict(X), other), weights=WEIGHT)
    np.testing.assert_allclose(score, expected, rtol=1e-4)


def cross_validate(host, adapter, label, group=None, weight=None, folds=FOLDS):
    """The held-out loss after each round."""
    params = adapter.params | PARAMS[host]
    if host == "xgboost":
        data = xgboost.DMatrix(X, label, group=group, weight=weight)
        split = {"folds": folds} if group is None else {"nfold": 2}
        callbacks = {"obj": adapter.objective, "custom_metric": adapter.loss}
        return xgboost.cv(params, data, 8, **callbacks, **split)["test-loss-mean"].to_numpy()
    data = lightgbm.Dataset(X, label, group=group, weight=weight, free_raw_data=False)
    start = adapter.init_model()
    scores = lightgbm.cv(params, data, 8, folds=folds, feval=adapter.loss, init_model=start)
    return np.array(scores["valid loss-mean"])


@pytest.mark.parametrize("host", ["xgboost", "lightgbm"])
def test_a_second_column_is_sliced_with_the_folds(host):
    adapter = ADAPTERS[host](weighted_by_a_column, TWO_COLUMNS)
    with_column = cross_validate(host, adapter, adapter.label(TWO_COLUMNS))
    adapter = ADAPTERS[host](squared, Y, sample_weight=WEIGHT)
    with_weights = cross_validate(host, adapter, Y, weight=WEIGHT)
    np.testing.assert_allclose(with_column, WEIGHT.mean() * with_weights, rtol=2e-3)
    assert with_weights[-1] < Y.var() / 8


@pytest.mark.parametrize("host", ["xgboost", "lightgbm"])
def test_the_hosts_own_groups_are_used_in_folds(host):
    halves = np.split(np.arange(ROWS), 2)
    adapter = ADAPTERS[host](losses.lambdarank)
    scores = cross_validate(host, adapter, GRADES, SIZES, folds=[halves, halves[::-1]])
    assert scores[-1] < scores[0] / 2


def test_xgboost_weighs_whole_groups(rng):
    margin, weight = rng.normal(size=ROWS).astype(np.float32), WEIGHT[: len(SIZES)]
    data = xgboost.DMatrix(X, GRADES, group=SIZES, weight=weight)
    actual = interop.XGBoostAdapter("lambdarank").objective(margin, data)
    by_row = np.repeat(weight, SIZES)
    expected = losses.lambdarank.safe_derivatives(margin, QUERIES, sample_weight=by_row)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_labels_given_in_place_of_tickets_are_refused():
    adapter = interop.XGBoostAdapter(weighted_by_a_column, TWO_COLUMNS)
    adapter.label(TWO_COLUMNS)
    for label in (np.zeros(ROWS), np.arange(ROWS), -Y):
        with pytest.raises(ValueError, match=r"adapter\.label\(y\)"):
            xgboost.train(adapter.params, xgboost.DMatrix(X, label), 1, obj=adapter.objective)


def test_forgetting_the_number_of_outputs_is_named():
    adapter = interop.XGBoostAdapter("softmax", GRADES[:200])
    with pytest.raises(ValueError, match=r"3 outputs.*adapter\.params"):
        xgboost.train({}, xgboost.DMatrix(X, GRADES), 1, obj=adapter.objective)


def test_without_safe_the_host_gets_the_true_hessian():
    adapter = interop.LightGBMAdapter(pinball, Y, safe=False)
    g, h = adapter.objective(Y, Y + 1)
    np.testing.assert_allclose(g, 0.2, rtol=1e-6)
    assert not h.any()


def test_catboosts_threads_see_a_change_to_the_loss_between_rounds():
    target = {"shift": 0.0}
    adapter = interop.CatBoostAdapter(lambda m, y: (m - y - target["shift"]) ** 2 / 2, Y)
    ask = adapter.params["loss_function"].calc_ders_range
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for shift in (0.0, 3.0, 0.0):
            target["shift"] = shift
            chunks = pool.map(lambda _: ask(np.zeros(500), Y[:500], None), range(16))
            for chunk in chunks:
                np.testing.assert_allclose(chunk[:, 0], Y[:500] + shift, rtol=1e-6)


def test_catboosts_chunks_share_one_program_and_one_unit(compilations):
    callbacks = interop.CatBoostAdapter(pinball, Y).params["loss_function"]
    callbacks.calc_ders_range(np.zeros(1000), Y[:1000], None)
    compilations.clear()
    slopes = [
        callbacks.calc_ders_range(np.full(rows, 110.0 + rows), Y[:rows], None)[0, 0]
        for rows in (1, 7, 344, 500, 1000)
    ]
    assert not compilations
    assert len(set(slopes)) == 1
