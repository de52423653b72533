import dataclasses
from pathlib import Path

import forests
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from test_storage import TABLE

import jaxobj

KINDS = {
    "one_output": dict(rounds=3, leaves=14, depth=10),
    "shared": dict(rounds=2, outputs=2),
    "by_output": dict(rounds=2, leaves=6, outputs=3, by_output=True),
}


def of_xgboost(model, X):
    matrix = xgboost.DMatrix(X, enable_categorical=True)
    return model.to_xgboost().predict(matrix, pred_contribs=True)


def with_trees(model, **fields):
    return dataclasses.replace(model, trees=dataclasses.replace(model.trees, **fields))


@pytest.fixture
def model(rng):
    return forests.model(rng, **KINDS["one_output"])


@pytest.mark.parametrize("kind", KINDS)
def test_they_are_the_shapley_values_of_the_definition(kind, kernel, rng):
    model, X = forests.model(rng, **KINDS[kind]), forests.rows(rng, 50)
    assert (model.trees.cover[model.trees.is_leaf] == 0).any()
    assert_allclose(model.contributions(X), forests.shapley_values(model, X), atol=5e-6)
    first = forests.shapley_values(model, X, rounds=1)
    assert_allclose(model.contributions(X, rounds=1), first, atol=5e-6)


def test_they_are_exact_in_float64_over_many_blocks_of_rows(rng):
    with jax.enable_x64():
        model, X = forests.model(rng, **KINDS["one_output"]), forests.rows(rng, 1300)
        assert_allclose(model.contributions(X), forests.shapley_values(model, X), atol=1e-12)


def test_a_gpus_program_agrees_in_many_groups(model, rng, monkeypatch):
    monkeypatch.setattr("jaxobj.kernels.gpu.plain.GpuKernel.explained_together", 2000)
    X = forests.rows(rng, 37)
    with jaxobj.use_kernel("gpu"):
        found = model.contributions(X)
    assert_allclose(found, model.contributions(X), atol=5e-6)


def test_they_equal_xgboosts_on_a_table_with_many_features_on_a_path(rng):
    X = pd.DataFrame(rng.normal(size=(500, 12)).astype(np.float32)).add_prefix("x")
    X["shop"] = pd.Categorical(rng.choice(list("abcdefghij"), 500))
    y = np.prod(np.tanh(X.iloc[:, :12] + 2), axis=1) + X.shop.cat.codes % 3 / 4
    X = X.mask(rng.random(X.shape) < 0.05)
    model = jaxobj.fit("squared_error", X, y, rounds=5, max_leaves=40, max_depth=None)
    found = model.contributions(X)
    assert_allclose(found, of_xgboost(model, X), atol=2e-6)
    assert_allclose(found.sum(1), model.margin(X), atol=2e-6)
    assert_array_equal(model.contributions(X.iloc[7]), found[7])


def test_a_format_1_model_with_several_outputs_adds_up():
    model = jaxobj.load(Path(__file__).parent / "fixtures" / "format-1.npz")
    found = model.contributions(TABLE)
    assert found.shape == (60, 2, 4)
    assert_allclose(found.sum(2), model.margin(TABLE), rtol=1e-5)


def test_an_offset_joins_the_bias(model, rng):
    X, offset = forests.rows(rng, 50), rng.normal(size=50)
    expected = np.array(model.contributions(X))
    expected[:, -1] += offset
    assert_allclose(model.contributions(X, offset=offset), expected, atol=1e-6)


def test_a_forest_of_single_trees_is_explained(model, rng):
    X = forests.rows(rng, 50)
    forest = jaxobj.Model.from_trees([model.trees[i] for i in range(3)], scale=0.5, intercept=2.0)
    assert_allclose(forest.contributions(X), forests.shapley_values(forest, X), atol=5e-6)


def test_no_rounds_leave_the_intercept_and_no_rows_leave_nothing(model, rng):
    X = forests.rows(rng, 50)
    expected = np.c_[np.zeros_like(X), np.full(50, model.intercept)].astype(np.float32)
    assert_array_equal(model.contributions(X, rounds=0), expected)
    empty = dataclasses.replace(model, trees=model.trees[:0])
    assert_array_equal(empty.contributions(X), expected)
    assert model.contributions(X[:0]).shape == (0, 6)


def test_a_batch_of_traced_models_is_explained_and_a_broken_member_is_nan(model, rng):
    X, left = forests.rows(rng, 50), np.array(model.trees.left)
    astray, tangled = left.copy(), left.copy()
    astray[0, 0] = 10**6
    first, second = np.flatnonzero(~model.trees.is_leaf[0])[-2:]
    tangled[0, first] = left[0, second]
    explain = jax.jit(jax.vmap(lambda left: with_trees(model, left=left).contributions(X)))
    found = explain(np.stack([left, astray, tangled]))
    assert_allclose(found[0], model.contributions(X), atol=1e-6)
    assert np.isnan(found[1:]).all()
    with pytest.raises(ValueError, match="tree 0 share a child"):
        with_trees(model, left=jnp.asarray(tangled), depth=20).contributions(X)


def test_they_are_linear_in_the_leaves_under_grad(model, rng):
    X = forests.rows(rng, 8)

    def of_a_feature(scale):
        return with_trees(model, value=scale * model.trees.value).contributions(X)[:, 1].sum()

    assert_allclose(*jax.jit(jax.value_and_grad(of_a_feature))(1.0), rtol=1e-5)
