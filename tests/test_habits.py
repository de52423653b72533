"""What a JAX user tries without reading the manual."""

import importlib.metadata
import inspect
import pydoc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj

X, Y = reference.table()


def test_predict_takes_one_row():
    model = jaxobj.fit("logistic", X, Y > 1, rounds=5)
    expected = model.predict(X, offset=Y)
    assert_allclose(jax.vmap(model.predict)(X, offset=Y), expected, rtol=1e-6)
    assert model.predict(list(X[3]), offset=Y[3]) == expected[3]
    assert_array_equal(model.leaves(X[3]), model.leaves(X)[3])
    with pytest.raises(ValueError, match="shape"):
        model.predict(X[:, 0])


def test_a_pandas_row_is_matched_by_name():
    table = pd.DataFrame({"size": X[:, 0], "kind": np.where(Y > 1, "a", "b"), "age": X[:, 1]})
    model = jaxobj.fit("squared_error", table, Y, rounds=5)
    assert model.predict(table.iloc[7][::-1]) == model.predict(table)[7]


def test_several_metrics_are_kept_and_the_first_decides(tmp_path):
    def worst(margin, y):
        return abs(margin - y).max()

    def fit(metric, **more):
        held_out = X[400:], Y[400:]
        return jaxobj.fit(
            "squared_error", X[:400], Y[:400], validation=held_out, metric=metric, **more
        )

    model, alone = fit(["absolute", worst], patience=5), fit("absolute", patience=5)
    assert model.best_round == alone.best_round
    assert_allclose(model.history.metrics["absolute"], alone.history.validation, rtol=1e-5)
    last = model.history.metrics["worst"][model.best_round - 1]
    assert_allclose(last, worst(model.predict(X[400:]), Y[400:]), rtol=1e-5)
    model.save(tmp_path / "model")
    loaded = jaxobj.load(tmp_path / "model")
    assert_array_equal(loaded.history.metrics["worst"], model.history.metrics["worst"])
    later = fit({"$a": "absolute", "worst": worst}, init=loaded, rounds=1).history.metrics
    assert later["worst"][-2] == last and np.isnan(later["$a"][:-1]).all()


def test_typed_keys_work_inside_y():
    def noisy(margin, y):
        return (margin - y["target"] - jax.random.normal(y["key"])) ** 2 / 2

    keys = jax.random.split(jax.random.key(0), len(Y))
    y = dict(target=Y, key=keys)
    model = jaxobj.fit(noisy, X, y, rounds=3, validation=(X, y), sample_weight=np.ones(len(Y)))
    expected = jaxobj.fit("squared_error", X, Y + jax.vmap(jax.random.normal)(keys), rounds=3)
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-4)


def test_an_objective_keeps_its_name_and_docstring():
    @jaxobj.objective(link=jnp.exp)
    def counts(margin, y, *, shrink=0.0):
        """Counts, shrunk."""
        return jnp.exp(margin) - y * margin + shrink * margin**2

    for own in (counts, counts.with_params(shrink=1.0)):
        assert (own.__name__, own.__doc__) == ("counts", "Counts, shrunk.")
    assert "Counts, shrunk." in pydoc.render_doc(counts)
    assert "Make one with" in jaxobj.Objective.__doc__
    assert_allclose(counts.row_losses([0, 0], [1, 2], sample_weight=[1, 3]), [1, 3])


def test_an_objectives_public_methods_are_all_in_the_manual():
    methods = inspect.getmembers(jaxobj.Objective, inspect.isfunction)
    page = (reference.ROOT / "docs" / "objectives.md").read_text()
    assert [name for name, _ in methods if name[0] != "_" and f"`{name}(" not in page] == []


def test_the_version_is_the_packages():
    assert jaxobj.__version__ == importlib.metadata.version("jaxobj")


def test_gains_print_as_a_short_table():
    table = pd.DataFrame({"flat": 1.0, "step": [1.0, 2, 3, 4]})
    assert repr(jaxobj.split_gains(table, [1, 1, -2, -2], np.ones(4), reg_lambda=0)).split() == [
        *("SplitGains(shape=(2,", "4))", "feature", "gain", "threshold", "missing"),
        *("step", "4.5", "2.5", "right", "flat", "–", "–", "–"),
    ]
