import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj

rng = np.random.default_rng(0)
COLUMNS = {
    "count": [None if v == 0 else int(v) for v in rng.integers(0, 9, 300)],
    "town": rng.choice(np.array(["Cork", "Åre", "Bath", None]), 300).tolist(),
    "open": rng.choice(np.array([True, False, None]), 300).tolist(),
    "day": rng.choice(
        np.array([None, *(datetime.date(2024, m, 1) for m in (1, 2, 3))]), 300
    ).tolist(),
    "empty": [None] * 300,
}
CLEAN = pd.DataFrame(COLUMNS).astype(
    {"count": float, "open": float, "day": "datetime64[ns]", "empty": float}
)
y = CLEAN["count"].fillna(20) + 5 * (CLEAN.town == "Bath") + CLEAN.open.fillna(3)
EXPECTED = np.c_[
    [v or 0 for v in COLUMNS["count"]],
    [[None, "Bath", "Cork", "Åre"].index(v) for v in COLUMNS["town"]],
    [[None, False, True].index(v) for v in COLUMNS["open"]],
    [v.month if v else 0 for v in COLUMNS["day"]],
    [0] * 300,
]
FORMS = {
    "pandas": CLEAN,
    "objects": pd.DataFrame(COLUMNS, dtype=object),
    "nullable": CLEAN.convert_dtypes(),
    "arrow-backed": pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype),
    "categories": CLEAN.astype({"town": pd.CategoricalDtype(["Åre", "Oslo", "Cork", "Bath"])}),
    "index": CLEAN.set_index(rng.permutation(300) // 2),
    "decimals": CLEAN.assign(count=[v and decimal.Decimal(v) for v in COLUMNS["count"]]),
    "spellings": CLEAN.assign(
        town=CLEAN.town.mask(CLEAN.index > 99, CLEAN.town.str.normalize("NFD") + " ")
    ),
    "polars": pl.DataFrame(COLUMNS),
    "polars categories": pl.DataFrame(COLUMNS).cast({"town": pl.Categorical}),
    "pyarrow": pa.table(COLUMNS),
    "pyarrow dictionary": pa.table(
        COLUMNS | {"town": pa.array(COLUMNS["town"]).dictionary_encode()}
    ),
}


@pytest.fixture(scope="module")
def model():
    return jaxobj.fit("squared_error", CLEAN, y, learning_rate=0.5)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_reads_the_same(model, form):
    assert_array_equal(jaxobj.bin_features(FORMS[form]).codes, EXPECTED)
    assert_allclose(model.predict(FORMS[form]), y, atol=0.02)


def test_columns_match_by_name_and_categories_by_value(model):
    rows = CLEAN[CLEAN.town == "Cork"]
    shuffled = rows.astype({"town": "category"}).assign(extra="x").iloc[:, ::-1]
    assert_array_equal(
        model.predict(shuffled), model.predict(CLEAN)[(CLEAN.town == "Cork").to_numpy()]
    )
    assert_array_equal(
        model.predict(rows.assign(town="Oslo")), model.predict(rows.assign(town=None))
    )
    assert model.feature_names == tuple(COLUMNS)


def test_a_warm_start_learns_new_categories(model):
    moved = CLEAN.assign(town=CLEAN.town.replace({"Cork": "Oslo"}))
    labels = y + 7 * (moved.town == "Oslo")
    assert_allclose(
        jaxobj.fit("squared_error", moved, labels, init=model, learning_rate=0.5).predict(moved),
        labels,
        atol=0.1,
    )


def test_options_follow_names_that_are_integers_or_an_index():
    binned = jaxobj.bin_features(pd.DataFrame([[0, 0], [1, 0]], columns=[1, 0]), categorical=[0])
    assert binned.schema.categorical == (False, True)
    signs = pd.Series({"0": 0, "1": 1})
    assert not jaxobj.grow_tree(binned, [-1, 1], [1, 1], monotone=signs, max_depth=1).gain.any()


def test_validation_labels_match_by_name():
    labels = pd.DataFrame({"u": y, "b": y + 100})
    model = jaxobj.fit(
        "squared_error", CLEAN, labels, rounds=2, validation=(CLEAN, labels[["b", "u"]])
    )
    assert_allclose(model.history.validation, model.history.train, rtol=1e-4)


def test_numbers_named_as_categories_match_by_value():
    binned = jaxobj.bin_features(pd.DataFrame({"zip": [90210, 10001]}), categorical=["zip"])
    assert_array_equal(
        binned.transform(pl.DataFrame({"zip": [10001.0, 5.0, 90210.0]})).codes[:, 0], [1, 0, 2]
    )


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_labels_may_be_a_table_whose_columns_keep_their_order_and_names(table):
    labels = table({"z": [1.0, 3.0], "a": [10, 30]})
    assert_array_equal(jaxobj.losses.squared_error.intercept(labels), [2, 20])
    product = jaxobj.objective(lambda m, y: (m - y["z"] * y["a"]) ** 2)
    assert_array_equal(product.derivatives([0, 0], labels)[0], [-20, -180])
    assert_array_equal(jaxobj.losses.squared_error.derivatives([0, 0], labels["a"])[0], [-10, -30])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CLEAN.drop(columns="open"), r"lacks the training columns \['open'\]"),
        (CLEAN.assign(count="three"), "'count' held numbers"),
        (CLEAN.assign(town=1), "'town' held categories"),
        (np.zeros((2, 5)), "Pass a table"),
        (scipy.sparse.eye(5), r"`X.toarray\(\)`"),
        (pl.DataFrame(COLUMNS).lazy(), "Collect it"),
    ],
)
def test_tables_that_cannot_be_matched_are_named(model, table, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.predict(table)


@pytest.mark.parametrize(
    "values",
    [
        ["1,5", "2,5", "3"],
        ["1", "2", "?"],
        ["$1,200", "$3"],
        ["2024-01-02", "2024-01-03"],
        [1, 2, "n/a"],
    ],
)
def test_text_that_looks_like_quantities_is_not_silently_made_categorical(values):
    with pytest.raises(ValueError, match="'x' is text that looks like numbers or dates"):
        jaxobj.bin_features(pd.DataFrame({"x": values}))
    assert jaxobj.bin_features(
        pd.DataFrame({"x": values}), categorical=["x"]
    ).schema.categorical == (True,)
