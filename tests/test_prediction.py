"""Prediction takes different roads for few rows and for many. All must reach the same leaves."""

import dataclasses
import gc
import weakref

import forests
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxobj.data.features import learn_features, match_features
from jaxobj.data.tables import as_table, match_column, matching_columns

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


def test_a_size_that_recurs_gives_the_same_free_array_and_the_rows_are_not_kept(rng):
    model, X = forests.model(rng), forests.rows(rng, 8).astype(np.float32)
    expected = forests.margin(model, X)
    with jax.transfer_guard("disallow"):
        found = [model.predict(X[:5]) for _ in range(70)] + [model.predict(X)]
    X[:] = 0
    for own in found:
        assert isinstance(own, jax.Array) and not own.committed
        assert_allclose(own, expected[: len(own)], atol=1e-5)


def test_batches_are_joined_with_their_offsets_even_under_jit(rng, monkeypatch):
    monkeypatch.setattr("jaxobj.trees.predict._BATCH_CELLS", 8 * forests.FEATURES)
    model, X, offset = forests.model(rng), forests.rows(rng, 21), rng.normal(size=21)
    expected = forests.margin(model, X) + offset
    assert_allclose(model.margin(np.asfortranarray(X), offset=offset), expected, atol=1e-5)
    assert_allclose(jax.jit(lambda: model.margin(X, offset=offset))(), expected, atol=1e-5)


def test_a_model_that_has_predicted_sees_edits_checks_rows_and_can_be_freed(rng):
    model, X = forests.model(rng), forests.rows(rng, 8)
    model.predict(X)
    with pytest.raises(ValueError, match="4 columns, but training had 5"):
        model.predict(X[:, :4])
    editable = jax.tree.map(np.array, model)
    editable.predict(X)
    editable.trees.value[:] = 0
    assert_allclose(editable.predict(X), model.intercept, rtol=1e-6)
    remembered = weakref.ref(model.trees)
    del model
    gc.collect()
    assert remembered() is None


def mixed_table(rows):
    index = np.arange(rows)
    return pd.DataFrame({
        "float": np.where(index % 5, index / 7, np.nan),
        "narrow": (index / 3).astype(np.float32),
        "flag": index % 2 == 0,
        "nullable": pd.array([None if i % 3 == 1 else i for i in index], "Int64"),
        "text": np.array(["a", " b", None, "c"], object)[index % 4],
        "category": pd.Categorical.from_codes(index % 4 - 1, ["z", "y", "x"]),
        "whole": pd.Categorical(index % 3 * 10),
        "fraction": pd.Categorical((index % 3 / 10).astype(np.float32)),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(index, "D"),
        7: 2**40 + index,
    })  # fmt: skip


@pytest.mark.parametrize("columns", [slice(None), slice(3), [0, 4, 5, 6, 9]], ids=str)
def test_shortcuts_for_tables_read_what_whole_columns_give(columns):
    table = mixed_table(40).iloc[:, columns]
    schema = learn_features(table[:3], None, None)[1]  # so that some categories are new
    each = enumerate(matching_columns(as_table(table), schema))
    expected = np.stack([match_column(column, schema, at) for at, column in each], axis=1)
    for own in (table, table.iloc[:, ::-1], table.assign(spare="unused")):
        assert_array_equal(match_features(own, schema), expected)
        assert_array_equal(match_features(own[:6], schema), expected[:6])
    for row in range(4):
        assert_array_equal(match_features(table[row : row + 1], schema), expected[row : row + 1])
    for own in (pl.from_pandas(table.rename(columns=str)), pa.table(table.rename(columns=str))):
        assert_array_equal(match_features(own[:6], schema), expected[:6])


@pytest.mark.parametrize("rows", [1, 40])
def test_pandas_shortcuts_refuse_what_any_table_does(rows):
    table = mixed_table(41)[["narrow", "text"]]
    schema, table = learn_features(table, None, None)[1], table[:rows]
    for wrong, message in [
        (table.assign(narrow="wide"), "held numbers in training"),
        (table.assign(text=3), "held categories such as"),
        (table[["text"]], "lacks the training columns"),
        (table[["text", "text", "narrow"]], "the same name"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            match_features(wrong, schema)
