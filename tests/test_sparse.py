"""Sparse input gives the model that the same cells would if they were dense."""

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import pandas as pd
import pytest
import reference
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import jaxobj
from jaxobj.sklearn import BoostedClassifier, BoostedRegressor


def cells(rows=1500, seed=0):
    """Columns of each kind: full, one-sided, with gaps, of categories, empty, and rare."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 40)) * (rng.random((rows, 40)) < np.geomspace(0.6, 0.01, 40))
    X[:, 0], X[:, 1], X[:, 2] = rng.normal(3, 1, rows), abs(X[:, 1]), -abs(X[:, 2]).round()
    X[rng.random(rows) < 0.1, 3] = np.nan
    X[:, 4], X[:, 5] = rng.integers(0, 6, rows) * (rng.random(rows) < 0.5), 0
    y = np.sin(2 * np.nan_to_num(X[:, :12], nan=1)).sum(1) + rng.normal(0, 0.3, rows)
    return X.astype(np.float32), y


X, Y = cells()
NEW, NEW_Y = cells(300, seed=1)
CSR = sparse.csr_array(X)
SMALL = dict(rounds=6, learning_rate=0.5, progress=False)


def assert_same_model(ours, dense):
    for name in ("feature", "threshold", "missing_left", "left", "left_categories"):
        assert_array_equal(getattr(ours.trees, name), getattr(dense.trees, name))
    assert_allclose(ours.margin(sparse.csr_array(NEW)), dense.margin(NEW), atol=1e-5)


@pytest.fixture(scope="module")
def model():
    return jaxobj.fit("squared_error", CSR, Y, **SMALL)


@pytest.mark.parametrize("max_bins", [4, 256, 1000])
@pytest.mark.parametrize("weight", [None, np.arange(1500) % 3], ids=["plain", "weighted"])
def test_the_bins_are_the_dense_ones(max_bins, weight):
    options = dict(max_bins=max_bins, sample_weight=weight, categorical=[4])
    ours, dense = (jaxobj.bin_features(own, **options) for own in (CSR.tocsc(), X))
    assert_array_equal(ours.thresholds, dense.thresholds)
    assert_array_equal(ours.stored.by_row.dense(), dense.codes)
    assert_array_equal(ours.varying(), dense.varying())
    assert_array_equal(ours[5:900:2].stored.by_row.dense(), dense[5:900:2].codes)
    new = ours.transform(sparse.coo_matrix(NEW))
    assert_array_equal(new.stored.by_row.dense(), dense.transform(NEW).codes)


LIMITS = dict(
    max_leaves=20, min_child_rows=9, categorical=[4], monotone={1: 1, 6: -1}, subsample=0.8,
    colsample=0.9, colsample_node=0.8, key=0, reg_alpha=0.2,
)  # fmt: skip


@pytest.mark.parametrize("options", [dict(min_child_weight=8), LIMITS], ids=["levels", "limits"])
def test_the_model_is_the_dense_one(options, kernel):
    options = SMALL | options | dict(step="newton")
    assert_same_model(*(jaxobj.fit("squared_error", own, Y, **options) for own in (CSR, X)))


@pytest.mark.parametrize("loss", ["softmax", "normal"])
def test_several_outputs(loss):
    y = np.digitize(Y, [-0.5, 0.5]) if loss == "softmax" else Y
    assert_same_model(*(jaxobj.fit(loss, own, y, max_depth=3, **SMALL) for own in (CSR, X)))


def test_a_wide_table_is_the_same_in_any_number_of_bands(rng, monkeypatch):
    wide = sparse.random_array((3000, 400), density=0.08, rng=rng, dtype=np.float32)
    g = wide @ rng.normal(size=400) + rng.normal(0, 0.1, 3000)
    options = dict(max_leaves=200, min_child_rows=5)
    dense = jaxobj.grow_tree(wide.toarray(), g, np.ones(3000), **options)
    monkeypatch.setattr("joblib.cpu_count", lambda: 5)
    binned = jaxobj.bin_features(wide)
    assert len(binned.stored.index.bands) > 4
    ours = jaxobj.grow_tree(binned, g, np.ones(3000), **options)
    assert_array_equal(ours.leaves(wide), dense.leaves(wide.toarray()))
    assert_array_equal(ours.value, dense.value)


def test_bins_whose_sums_cancel_are_not_taken_for_empty():
    for seed in range(12):
        rng = np.random.default_rng(seed)
        own = rng.integers(1, 30, (300, 6)) * (rng.random((300, 6)) < 0.4)
        g, h = rng.choice([-1.0, 1.0], 300), 1.0 * (rng.random(300) < 0.3)
        ours, dense = (jaxobj.grow_tree(x, g, h).predict(own) for x in (sparse.csr_array(own), own))
        assert_array_equal(ours, dense)


def test_subnormal_numbers_are_zero_in_training_and_in_prediction(rng):
    x = rng.uniform(0, 40, 600)
    bumps = np.exp(-((x[:, None] - np.linspace(0, 40, 5)) ** 2)).astype(np.float32)
    for own in (sparse.csr_array(bumps), bumps):
        model = jaxobj.fit("squared_error", own, np.sin(x), progress=False)
        loss = jaxobj.losses.squared_error.loss(model.predict(own), np.sin(x))
        assert_allclose(loss, model.history.train[-1], rtol=1e-3)


def test_gains_equal_brute_force(kernel):
    h = np.abs(Y) + 0.1
    gains = jaxobj.split_gains(CSR[:, :8], Y, h, max_bins=8)
    expected = reference.gains(X[:, :8], Y, h, np.asarray(gains.threshold))
    assert_allclose(gains.gain, expected, rtol=1e-4, atol=1e-4)
    assert_allclose(jaxobj.best_split(CSR[:, :8], Y, h, max_bins=8).gain, expected.max(), 1e-4)


def test_every_form_of_the_same_cells_predicts_alike(model):
    expected, coo = model.predict(NEW), sparse.coo_array(NEW)
    halves = np.tile(coo.data / 2, 2), tuple(np.tile(x, 2) for x in coo.coords)
    forms = sparse.csc_matrix(NEW, dtype=float), sparse.coo_array(halves, NEW.shape), coo.todok()
    for form in (*forms, jaxobj.bin_features(CSR).transform(coo)):
        assert_array_equal(model.predict(form), expected)
    assert_array_equal(model.predict(coo.tocsr()[7]), expected[7])
    assert_array_equal(model.leaves(coo), model.leaves(NEW))
    assert_allclose(model.contributions(coo), model.contributions(NEW), atol=1e-6)


def test_it_saves_exports_validates_and_warm_starts(model, tmp_path):
    model.save(tmp_path / "model.npz")
    loaded = jaxobj.load(tmp_path / "model.npz")
    with pytest.raises(ValueError, match="sparse matrix with missing values"):
        loaded.to_xgboost()
    assert_allclose(
        loaded.to_xgboost(sparse=False).inplace_predict(X), model.predict(CSR), atol=1e-5
    )
    ours, dense = (
        jaxobj.fit("squared_error", own, Y, init=loaded, validation=(new, NEW_Y), **SMALL)
        for own, new in ((CSR, sparse.csr_array(NEW)), (X, NEW))
    )
    assert_same_model(ours, dense)
    assert_allclose(ours.history.validation, dense.history.validation, rtol=1e-6)


def test_an_exported_model_reads_an_absent_entry_as_zero():
    whole = sparse.csr_matrix(np.nan_to_num(X))
    own = jaxobj.fit("squared_error", whole, Y + X[:, 4] % 2, categorical=[4], **SMALL)
    own = jaxobj.fit("squared_error", whole.toarray(), Y, init=own, **SMALL | dict(rounds=1))
    assert own.trees.is_categorical.any()
    assert_allclose(own.to_xgboost().predict(xgboost.DMatrix(whole)), own.predict(whole), atol=1e-5)


def test_vmap_and_grad():
    def error(weight, reg_lambda, binned):
        options = SMALL | dict(sample_weight=weight, reg_lambda=reg_lambda, step="newton")
        own = jaxobj.fit("squared_error", binned, Y, max_depth=2, **options)
        return jnp.mean((1 - weight) * (own.predict(binned) - Y) ** 2)

    folds = 1.0 * (np.arange(len(Y)) % 2 == np.arange(2)[:, None])
    each = jax.jit(jax.vmap(jax.value_and_grad(error, 1), (0, None, None)))
    ours, dense = (each(folds, 5.0, jaxobj.bin_features(own)) for own in (CSR, X))
    assert_allclose(ours, dense, rtol=1e-3)


def test_a_pandas_table_with_sparse_columns_is_read_as_a_dense_one(rng):
    table = pd.DataFrame(X[:, 6:12]).add_prefix("x").assign(
        gaps=np.where(X[:, 1] > 0, X[:, 1], np.nan),
        flag=X[:, 2] < 0,
        town=rng.choice(["Ely", "Ayr", None], len(X)),
        when=pd.to_datetime(1.7e9 + X[:, 0].astype(float) * 100, unit="s"),
    )  # fmt: skip
    kinds = {f"x{at}": pd.SparseDtype(np.float32, 0) for at in range(6)}
    own = table.astype(kinds | dict(gaps=pd.SparseDtype(float), flag=pd.SparseDtype(bool)))
    y = Y + (table.town == "Ely")
    ours, dense = (jaxobj.fit("squared_error", x, y, max_depth=3, **SMALL) for x in (own, table))
    assert ours.trees.schema == dense.trees.schema
    assert jaxobj.bin_features(own).is_sparse
    assert_allclose(ours.predict(own[own.columns[::-1]]), dense.predict(table), atol=1e-5)
    flat = own.drop(columns="when")
    exported = jaxobj.fit("squared_error", flat, y, max_depth=3, **SMALL)
    assert_allclose(exported.to_xgboost().inplace_predict(flat), exported.predict(flat), atol=1e-5)
    assert_allclose(ours.predict(own.iloc[3]), dense.predict(table)[3], atol=1e-5)


def test_pipelines_of_text_and_of_one_hot_columns(rng):
    chance = 1 / np.arange(5, 305)
    words = rng.choice(300, (2000, 12), p=chance / chance.sum())
    y = np.isin(words, [3, 10, 40]).any(1) ^ (rng.random(2000) < 0.1)
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    ours, theirs = (
        make_pipeline(TfidfVectorizer(), own)
        .fit(texts[:1500], y[:1500])
        .score(texts[1500:], y[1500:])
        for own in (
            BoostedClassifier(rounds=30),
            lightgbm.LGBMClassifier(n_estimators=30, verbose=-1),
        )
    )
    assert ours > max(0.85, theirs - 0.02)
    labels = words[:, :2] % 7
    pipeline = make_pipeline(OneHotEncoder(), BoostedRegressor())
    assert (
        pipeline.fit(labels[:1500], labels[:1500, 0]).score(labels[1500:], labels[1500:, 0]) > 0.99
    )


def test_columns_cost_nothing_for_each_row(rng):
    """Dense, these cells would take 80 GB."""
    rows = np.arange(100_000)
    column = np.where(rows % 2, 5, rng.integers(0, 200_000, len(rows)))
    wide = sparse.csr_array((np.ones(len(rows)), (rows, column)), (len(rows), 200_000))
    own = jaxobj.fit("squared_error", wide, column == 5, rounds=1, learning_rate=1, step="newton")
    assert_allclose(own.predict(wide), column == 5, atol=1e-3)


def test_bad_input_names_its_cause(model):
    with pytest.raises(ValueError, match="has 39 columns, but training had 40"):
        model.predict(CSR[:, 1:])
    with pytest.raises(ValueError, match="no sparse"):
        jaxobj.best_split(CSR, Y, Y)
    with pytest.raises(ValueError, match="outside the trace"):
        jax.jit(lambda w: jaxobj.fit("squared_error", CSR, Y, sample_weight=w))(np.ones(len(Y)))
    with pytest.raises(TypeError, match="only features may be sparse"):
        jaxobj.fit("multilabel", X, CSR)
    broken = CSR.copy()
    broken.indices[3] = 40
    with pytest.raises(ValueError, match="ind"):
        model.predict(broken)
