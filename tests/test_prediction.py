"""Prediction takes different roads for few rows and for many. All must reach the same leaves."""

import dataclasses

import forests
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

KINDS = {
    "shallow": dict(leaves=4, depth=3),
    "bushy": dict(leaves=40, depth=7),
    "deep": dict(leaves=60, depth=30),
    "shared": dict(outputs=11),
    "by_output": dict(outputs=3, by_output=True),
}


def without_categories(model):
    trees = model.trees
    trees = dataclasses.replace(
        trees,
        threshold=jnp.where(trees.is_categorical, 2, trees.threshold),
        is_categorical=jnp.zeros_like(trees.is_categorical),
        left_categories=trees.left_categories[..., :0],
    )
    return dataclasses.replace(model, trees=trees)


@pytest.mark.parametrize("kind", KINDS)
def test_any_number_of_rows_reach_the_right_leaves(kind, rng):
    model, X = forests.model(rng, **KINDS[kind]), forests.rows(rng, 1300)
    for own in (model, without_categories(model)):
        found = own.margin(X)
        assert_allclose(found, forests.margin(own, X), atol=1e-5)
        assert_allclose(own.margin(X, rounds=2), forests.margin(own, X, 2), atol=1e-5)
    for rows in (1, 5):
        assert_array_equal(own.margin(X[:rows]), found[:rows])


@pytest.mark.parametrize("kernel", ["xla", "gpu"], indirect=True)
def test_plain_kernels_take_each_outputs_trees_in_turn(kernel, rng):
    model, X = forests.model(rng, **KINDS["by_output"]), forests.rows(rng, 60)
    assert_allclose(model.margin(X, rounds=4), forests.margin(model, X, 4), atol=1e-5)


def test_float64_tells_values_apart_that_float32_cannot(rng):
    with jax.enable_x64():
        model, X = forests.model(rng, **KINDS["deep"]), forests.rows(rng, 300)
        X[:, :-1] *= 1 + rng.integers(-1, 2, (300, forests.FEATURES - 1)) * 1e-12
        assert_allclose(model.margin(X), forests.margin(model, X), atol=1e-12)


def test_traced_trees_with_bad_indices_give_nan(rng):
    model, X = forests.model(rng, **KINDS["bushy"]), forests.rows(rng, 300)
    margin = jax.jit(lambda trees: dataclasses.replace(model, trees=trees).margin(X))
    assert_array_equal(margin(model.trees), model.margin(X))
    for name, index in [("left", 10**6), ("left", -5), ("feature", 10**6), ("feature", -1)]:
        edited = getattr(model.trees, name).at[2, 0].set(index)
        assert np.isnan(margin(dataclasses.replace(model.trees, **{name: edited}))).all()


def test_the_gradient_of_each_outputs_leaves_counts_their_rows(rng):
    model, X = forests.model(rng, **KINDS["by_output"]), forests.rows(rng, 64)

    def total(value):
        trees = dataclasses.replace(model.trees, value=value)
        return dataclasses.replace(model, trees=trees).margin(X)[:, 1].sum()

    counts = np.asarray(jax.grad(total)(model.trees.value)).sum(2)
    assert_array_equal(counts, [[0, 64, 0]] * model.rounds)
