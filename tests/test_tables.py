import datetime
import decimal
import itertools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj
from jaxobj.data.features import learn_features, match_features, with_new_categories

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
    return jaxobj.fit("squared_error", CLEAN, y, learning_rate=0.5, max_depth=6)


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
    options, mask = dict(init=model, learning_rate=0.5), CLEAN.columns == "town"
    warm = jaxobj.fit("squared_error", moved, labels, categorical=mask, **options)
    assert_allclose(warm.predict(moved), labels, atol=0.1)  # of a shift of 7
    with pytest.raises(ValueError, match="names 'count', which `init` treats as numbers"):
        jaxobj.fit("squared_error", moved, labels, categorical=~mask, **options)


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
        (pl.DataFrame(COLUMNS).lazy(), "Collect it"),
    ],
)
def test_tables_that_cannot_be_matched_are_named(model, table, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.predict(table)


LIBRARIES = [pd.DataFrame, pl.DataFrame, pa.table]
HUNDRED = [str(number) for number in range(100)]
DAYS = [datetime.datetime(2024, 1, 2), None, datetime.datetime(2024, 3, 4)]
SPANS = [datetime.timedelta(days=1), None, datetime.timedelta(seconds=1.5)]
UTC_DAYS = [day and day.replace(tzinfo=datetime.UTC) for day in DAYS]
KINDS = {"number": [1.0, None, 2.0], "datetime": DAYS, "zoned": UTC_DAYS, "duration": SPANS}


def column(values, dtype=None):
    return pd.DataFrame({"x": pd.Series(values, dtype=dtype)})


def learn(table, categorical=None):
    values, schema = learn_features(table, categorical, 256)
    return values[:, 0], schema


def match(table, schema):
    return match_features(table, schema)[:, 0]


@pytest.mark.parametrize(
    ("values", "what"),
    [
        (["1,5", "2,5", "3"], "numbers"),
        (["1", "?", "n/a"], "numbers"),
        (["$1,200", "$3"], "numbers"),
        (["1 200,5", "1e-3", "(5%)", "-inf"], "numbers"),
        ([1, 2, "n/a"], "numbers"),
        (["0.39", "1.46", "T"], "numbers"),
        ([*HUNDRED, "refused", "<5"], "numbers"),
        (["20240131", "20240201"], "numbers"),
        (["13:30", "9:05"], "times"),
        (["1/2/2024", "3/4/2024 10:00"], "dates"),
        (["2024-01-02", "2024-02-31"], "dates.*'2024-02-31'"),
        (["2024-01-02", "2024-01-03", "soon"], "dates.*'soon'"),
    ],
)
def test_quantities_kept_as_text_are_not_silently_made_categorical(values, what):
    with pytest.raises(ValueError, match=f"'x' is text that looks like {what}"):
        learn(column(values))
    assert learn(column(values), "x")[1].categorical == (True,)


@pytest.mark.parametrize(
    "values",
    [
        ["50-59", "60-69", "80+"],
        ["0", "1", "2", "3+"],
        ["1-9km/h", "10-24", "25-39", "55+"],
        ["1", "2", "3", "K"],
        ["24-", "25+"],
        ["2009-10", "2010-11", "2011-12", "2012-13"],
        ["6:10", "6:11", "1:5"],
        ["1/25", "1/625"],
        ["1.2.3", "10.0.0.1"],
        ["02134", "90210"],
        [*HUNDRED, "7a", "7b"],
        ["?", "-"],
        ["2008-09", "2009-10", "2011-12"],
    ],
)
def test_labels_with_digits_are_categories(values):
    assert learn(column(values))[1].levels == (tuple(sorted(values)),)


@pytest.mark.parametrize(
    "values",
    [
        [*HUNDRED, "5O"],
        ["002.02", "013.50"],
        ["31-01-24", "01.02.24"],
        ["01/2024", "02/2024"],
        ["20240101T0000", "20240102T0000"],
        [*(f"{hour}:30" for hour in range(24)), "closed"],
        ["99:59:00", "100:01:00"],
    ],
)
def test_quantities_with_a_stray_or_in_a_rare_form_are_not_categories(values):
    with pytest.raises(ValueError, match="is text that looks like"):
        learn(column(values))


@pytest.mark.parametrize("table", LIBRARIES)
@pytest.mark.parametrize(
    ("text", "times"),
    [
        (["2024-01-02", None, "2024-03-04"], DAYS),
        (["2024-01-02T00:00", "", " 2024-03-04 00:00:00.000000000"], DAYS),
        (["2024-01-02T00:00:00Z", "?", "2024-03-04 02:00:00+02:00"], UTC_DAYS),
        (["2024-01", "9999-12-31"], [datetime.date(2024, 1, 1), datetime.date(9999, 12, 31)]),
    ],
)
def test_iso_text_is_read_as_dates(table, text, times):
    expected, schema = learn(pl.DataFrame({"x": times}))
    values, learned = learn(table({"x": text}))
    assert learned == schema
    assert_array_equal(values, expected)
    assert_array_equal(match(table({"x": text}), schema), expected)


def test_dates_that_cannot_be_read_are_named():
    with pytest.raises(TypeError, match=r"'x' mixes dates without a time zone .* with a time zone"):
        learn(column(["2024-01-02", "2024-01-02T00:00Z"]))
    for categorical in (None, "x"):
        with pytest.raises(TypeError, match=r"'x' held dates .* now holds '1/2/2024'"):
            match(column(["2024-01-02", "1/2/2024"]), learn(column(DAYS), categorical)[1])
    with pytest.raises(TypeError, match=r"'x' held numbers .* now holds '2024-01-02'"):
        match(column(["2024-01-02"]), learn(column([1, 2]))[1])


@pytest.mark.parametrize("categorical", [None, "x"])
@pytest.mark.parametrize("table", [*LIBRARIES, lambda data: pd.DataFrame(data, dtype=object)])
@pytest.mark.parametrize("trained", KINDS)
def test_a_column_must_keep_its_kind(trained, table, categorical):
    values, schema = learn(column(KINDS[trained]), categorical)
    assert schema.kinds == (trained,)
    assert learn(table({"x": KINDS[trained]}), categorical)[1].kinds == (trained,)
    assert_array_equal(match(table({"x": KINDS[trained]}), schema), values)
    for other in KINDS.keys() - {trained}:
        with pytest.raises(TypeError, match="Column 'x' held"):
            match(table({"x": KINDS[other]}), schema)
        assert np.isnan(match(table({"x": KINDS[other]})[1:2], schema)).all()


def test_an_array_must_keep_its_kind():
    arrays = [np.array([[1], [2]], dtype) for dtype in (float, "M8[D]", "m8[s]")]
    for trained, other in itertools.permutations(arrays, 2):
        values, schema = learn(trained)
        assert_array_equal(match(column(trained[:, 0]), schema), values)
        assert_array_equal(match(trained, learn(column(trained[:, 0]))[1]), values)
        with pytest.raises(TypeError, match="Column 'x0' held"):
            match(other, schema)
    with pytest.raises(TypeError, match=r"'x' held dates with a time zone"):
        match(arrays[1], learn(column(UTC_DAYS))[1])


@pytest.mark.parametrize("categorical", [None, "x"])
def test_an_empty_column_takes_its_kind_in_a_warm_start(categorical):
    schema = learn(column([np.nan]), categorical)[1]
    match(column(SPANS), schema)
    assert with_new_categories(column(DAYS), schema).kinds == ("datetime",)


def test_categories_that_are_times_match_in_any_form():
    dates, in_tokyo = (
        [day and day.date() for day in DAYS],
        column(UTC_DAYS).x.dt.tz_convert("Japan"),
    )
    fine = pl.DataFrame({"x": np.array([1001, "NaT", 2001], "M8[ns]")})
    for forms in (
        [column(DAYS), column(dates), column(["2024-01-02", None, "2024-03-04T00:00"]),
         column(DAYS, "category"), pl.DataFrame({"x": dates}), pa.table({"x": DAYS})],
        [column(UTC_DAYS), column(in_tokyo), pl.from_pandas(column(in_tokyo)),
         column(["2024-01-02T00:00Z", None, "2024-03-03T23:00-01:00"])],
        [fine, fine.to_arrow(), fine.to_pandas()],
    ):  # fmt: skip
        for trained, other in itertools.product(forms, repeat=2):
            schema = learn(trained, "x")[1]
            assert_array_equal(match(other, schema), [0, np.nan, 1])
            assert with_new_categories(other, schema) == schema
    schema = learn(column(["2024-01-02", "never"]), "x")[1]
    assert_array_equal(match(column([DAYS[0], "never", "new"]), schema), [0, 1, np.nan])
    with pytest.raises(TypeError, match="'x' held categories such as 'a'"):
        match(column(DAYS), learn(column(["a"]))[1])


@pytest.mark.parametrize("table", [*LIBRARIES, lambda data: pd.DataFrame(data, dtype="category")])
def test_categories_that_are_floats_match_by_value(table):
    places = np.array([0.1, 48.856610, 48.856611, 2.0**24 + 1])
    codes, schema = learn(table({"x": places}), "x")
    assert_array_equal(codes, [0, 1, 2, 3])
    assert np.isnan(match(table({"x": [48.8566105, 0.1 + 1e-12, 2.0**24]}), schema)).all()
    rounded = places.astype(np.float32)
    assert_array_equal(match(table({"x": rounded[[0, 3]]}), schema), [0, 3])
    assert_array_equal(match(table({"x": rounded[:1].astype(float)}), schema), [0])
    assert with_new_categories(table({"x": rounded[[0, 3]]}), schema) == schema
    with pytest.raises(ValueError, match=r"'x' is float32, which cannot tell .* 48\.856611 apart"):
        match(table({"x": rounded}), schema)
    schema = learn(table({"x": rounded}), "x")[1]
    assert_array_equal(match(table({"x": places}), schema), [0, 1, 1, 2])


@pytest.mark.parametrize("categorical", [None, "x"])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (["b", None, "a"], pa.string_view()),
        (["2024-01-02", None, "2024-03-04"], pa.string_view()),
        (["b", None, "a"], pa.dictionary(pa.int32(), pa.string_view())),
        ([day and day.date() for day in DAYS], pa.date64()),
        ([decimal.Decimal("1.5"), None, decimal.Decimal(2)], pa.decimal256(5, 1)),
        ([1.5, None, 2.0], pa.float16()),
        ([2**100, None, -1], pl.Int128),
        ([3, 2, 1], pl.Int128),
    ],
    ids=str,
)
def test_rarer_types_read_as_the_common_ones_do(values, dtype, categorical):
    if dtype == pl.Int128:
        tables = [pl.DataFrame({"x": values}, {"x": dtype})]
    else:
        array = pa.array(values)
        array = (array.dictionary_encode() if pa.types.is_dictionary(dtype) else array).cast(dtype)
        tables = [pa.table({"x": array}), column(pd.arrays.ArrowExtensionArray(array))]
    expected, schema = learn(column(values, object), categorical)
    for table in tables:
        assert_array_equal(learn(table, categorical)[0], expected)
        assert_array_equal(match(table, schema), expected)


@pytest.mark.parametrize("form", [list, np.array, jnp.array, pd.Series, pl.Series, pa.array])
def test_categorical_may_be_a_mask(form):
    for X in (np.eye(3), pd.DataFrame(np.eye(3), columns=list("abc"))):
        assert learn(X, form([False, False, True]))[1].categorical == (False, False, True)
        with pytest.raises(ValueError, match="mask of 2, but `X` has 3 columns"):
            learn(X, form([True, False]))
    assert learn(X, pd.Series(dict(c=True, a=False, b=False)))[1].categorical[2]


@pytest.mark.parametrize("form", ["{}.5 kg", "{}°C", "2023-W{}", "1 days 14:{}:08"])
def test_many_measures_as_text_are_refused(form):
    with pytest.raises(ValueError, match="'c' is text that looks like"):
        jaxobj.bin_features(pd.DataFrame({"c": [form.format(i) for i in range(10, 40)]}))


@pytest.mark.parametrize("form", ["%Y%m%d", "%d %b %Y"])
def test_date_categories_in_an_unknown_form_are_not_taken_for_new_ones(form):
    days = pd.date_range("2024-01-01", periods=10)
    binned = jaxobj.bin_features(pd.DataFrame({"d": days}), categorical=["d"])
    with pytest.raises(TypeError, match="'d' held dates"):
        binned.transform(pd.DataFrame({"d": days.strftime(form)}))
