import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import treelite
import xgboost

import jaxobj
from jaxobj import losses

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # how XGBoost passes on its log

ROWS = 400
OPTIONS = {"rounds": 8, "max_depth": 5, "learning_rate": 0.5}
CITIES = [f'city "{index}"\\' for index in range(12)]


def with_gaps(rng, values):
    return pd.Series(values).mask(rng.random(len(values)) < 0.15)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    city, store = rng.integers(12, size=ROWS), rng.integers(5, size=ROWS)
    X = pd.DataFrame({
        'größe\t"$m$"': with_gaps(rng, rng.normal(size=ROWS)),
        "city": with_gaps(rng, np.array(CITIES)[city]).astype("category"),
        "store": pd.Categorical(10 * store),
        "age": with_gaps(rng, rng.normal(size=ROWS)),
    })  # fmt: skip
    effects = np.sin(3 * X.city.cat.codes) + np.cos(2 * store) + 2 * X.age.isna()
    return X, (effects + X.iloc[:, 0].fillna(1) + rng.normal(size=ROWS) / 4 + 50).to_numpy()


@pytest.fixture(scope="module")
def model(table):
    return jaxobj.fit("squared_error", *table, **OPTIONS)


@pytest.fixture(scope="module")
def classifier(table):
    X, y = table
    return jaxobj.fit("softmax", X, np.digitize(y, [49.5, 51]), **OPTIONS)


@pytest.fixture(params=["model", "classifier"])
def either(request):
    return request.getfixturevalue(request.param)


def matrix(X, **options):
    return xgboost.DMatrix(X, enable_categorical=True, **options)


def codes(X):
    numbers = X.apply(lambda c: c.cat.codes.replace(-1, np.nan) if c.dtype == "category" else c)
    return numbers.to_numpy(np.float32)


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=2e-6)


def test_the_model_has_every_kind_of_split(model):
    trees = jax.device_get(model.trees)
    assert set(trees.missing_left[trees.is_categorical]) == {True, False}
    assert set(trees.missing_left[np.isfinite(trees.threshold)]) == {True, False}
    assert np.isneginf(trees.threshold).any()


def test_margins_and_predictions_agree(either, table):
    X, booster = table[0], either.to_xgboost()
    assert_same(booster.predict(matrix(X), output_margin=True), either.margin(X))
    assert_same(booster.inplace_predict(X), either.predict(X))
    assert_same(booster.inplace_predict(X, iteration_range=(0, 3)), either.predict(X, rounds=3))


def test_single_rows_agree(either, table):
    X, booster = table[0], either.to_xgboost()
    singles = [booster.predict(matrix(X[i : i + 1]), output_margin=True)[0] for i in range(40)]
    assert_same(singles, either.margin(X)[:40])


def test_categories_are_matched_by_value(model, table):
    X = table[0]
    reordered = X.assign(
        city=X.city.cat.reorder_categories(CITIES[::-1]),
        store=X.store.cat.reorder_categories([30, 0, 40, 20, 10]),
    )
    assert_same(model.to_xgboost().inplace_predict(reordered), model.margin(X))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint16"])
def test_integer_categories_may_have_any_width(model, table, dtype):
    X, booster = table[0], model.to_xgboost()
    narrow = X.assign(store=X.store.astype(dtype).astype("category"))
    assert_same(booster.inplace_predict(narrow), model.margin(X))
    assert_same(booster.predict(matrix(narrow)), model.margin(X))


def test_unused_and_unseen_categories_are_read_as_the_model_reads_them(either, table, rng):
    X, booster = table[0], either.to_xgboost()
    city = X.city.cat.add_categories(["Atlantis", "Utopia"])
    X = X.assign(city=city.mask(X.age > 1, "Utopia"), store=X.store.cat.add_categories([99]))
    offset = rng.normal(size=either.margin(X).shape)
    expected = either.margin(X, offset=offset)
    assert_same(booster.predict(matrix(X, base_margin=offset), output_margin=True), expected)
    assert_same(booster.inplace_predict(X, predict_type="margin", base_margin=offset), expected)


def test_numbers_that_come_as_categories_are_still_numbers(model, table):
    X = table[0].assign(age=10 * table[0].age.fillna(0).round().astype(int))
    boxed, booster = X.astype({"age": "category"}), model.to_xgboost()
    assert_same(booster.inplace_predict(boxed), model.margin(X))
    assert_same(booster.predict(matrix(boxed)), model.margin(X))


def test_a_polars_table_with_text_and_integers(model, table):
    X = pl.from_pandas(table[0].astype({"city": "string", "store": int}))
    assert_same(model.to_xgboost().inplace_predict(X), model.margin(table[0]))


def test_plain_integers_are_values_even_in_a_saved_file(model, table):
    cities = tuple(range(10, 46, 3))
    renamed = with_schema(model, levels=(None, cities, *model.trees.schema.levels[2:]))
    X = table[0].assign(city=10 + 3 * codes(table[0])[:, 1], store=table[0].store.astype(int))
    booster = renamed.to_xgboost()
    for reader in (booster, xgboost.Booster(model_file=booster.save_raw())):
        assert_same(reader.predict(matrix(X)), model.margin(table[0]))
        assert_same(reader.inplace_predict(X.to_numpy()), model.margin(table[0]))
    with pytest.raises(TypeError, match="rounded it to bins"):
        booster.predict(xgboost.QuantileDMatrix(X))


def test_integers_that_cannot_be_codes_need_their_type(model, table):
    stores = (-5, 0, 1, 7, 10**12)
    renamed = with_schema(model, levels=(*model.trees.schema.levels[:2], stores, None))
    X = table[0].assign(store=table[0].store.cat.rename_categories(stores))
    with pytest.warns(UserWarning, match="'store'.*saved"):
        booster, plain = renamed.to_xgboost()[:], X.astype({"store": int})
    assert_same(booster.predict(matrix(X)), model.margin(table[0]))
    assert_same(booster.inplace_predict(plain), model.margin(table[0]))
    for data, name in ((plain, "store"), (plain.assign(city=0), "city")):
        with pytest.raises(TypeError, match=f"'{name}'.*`category` type"):
            booster.predict(matrix(data))


@pytest.mark.parametrize(
    ("loss", "params"),
    [
        (losses.poisson, {"objective": "count:poisson"}),
        (losses.gamma, {"objective": "reg:gamma"}),
        (
            losses.tweedie.with_params(power=1.2),
            {"objective": "reg:tweedie", "tweedie_variance_power": 1.2},
        ),
        (
            losses.aft.with_params(scale=2.0, noise="logistic"),
            {
                "objective": "survival:aft",
                "aft_loss_distribution": "logistic",
                "aft_loss_distribution_scale": 2,
            },
        ),
        (losses.cox, {"objective": "survival:cox"}),
        (losses.absolute, {"objective": "reg:absoluteerror"}),
        (
            losses.quantile.with_params(tau=0.9),
            {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
        ),
        (
            losses.pseudo_huber.with_params(delta=3.0),
            {"objective": "reg:pseudohubererror", "huber_slope": 3},
        ),
        (losses.pairwise_logistic, {"objective": "rank:pairwise"}),
        (losses.lambdarank, {"objective": "rank:ndcg"}),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_training_goes_on_with_the_same_loss(model, table, rng, loss, params):
    X, y = table[0], rng.poisson(2, ROWS) + (loss.name in ("gamma", "aft"))
    linked = dataclasses.replace(
        model, objective=loss, has_link=loss.link is not None, intercept=np.float32(0.5)
    )
    booster, margin = linked.to_xgboost(), np.asarray(linked.margin(X))
    assert_same(booster.inplace_predict(X), np.exp(margin) if loss.link is jnp.exp else margin)
    treelite.frontend.from_xgboost(linked.to_xgboost(category_codes=True))

    labels = {"label": y, "label_lower_bound": y, "label_upper_bound": y}
    options = {"max_depth": 1, "nthread": 1}
    recoded = matrix(X, feature_types=booster.get_categories(), **labels)
    longer = xgboost.train(options, recoded, 1, xgb_model=booster)
    data = matrix(X, feature_types=booster.get_categories(), base_margin=margin, **labels)
    expected = xgboost.train(options | params, data, 1).predict(data, output_margin=True)
    np.testing.assert_allclose(longer.predict(matrix(X), output_margin=True), expected, atol=1e-4)


def test_an_unseen_code_follows_the_missing_values(model, table):
    booster, values = model.to_xgboost(category_codes=True), codes(table[0])
    unseen = np.where(np.isnan(values) & [False, True, False, False], 12 + values[:, [2]], values)
    assert_same(booster.inplace_predict(unseen), model.margin(table[0]))


def test_an_offset_is_a_base_margin(model, table, rng):
    X, offset = table[0], rng.normal(size=ROWS)
    margin = model.to_xgboost().predict(matrix(X, base_margin=offset))
    assert_same(margin, model.margin(X, offset=offset))


@pytest.mark.parametrize("covers", [1, 0, -1])
def test_shap_contributions_add_up(either, table, covers):
    trees = dataclasses.replace(either.trees, cover=covers * either.trees.cover)
    booster = dataclasses.replace(either, trees=trees).to_xgboost()
    contributions = booster.predict(matrix(table[0]), pred_contribs=True)
    np.testing.assert_allclose(contributions.sum(-1), either.margin(table[0]), atol=2e-4)


def test_gains_are_in_xgboosts_convention(model):
    total = sum(model.to_xgboost().get_score(importance_type="total_gain").values())
    np.testing.assert_allclose(total, 2 * model.trees.gain.sum(), rtol=1e-4)


def test_treelite_gives_the_same_margins(either, table):
    converted = treelite.frontend.from_xgboost(either.to_xgboost(category_codes=True))
    margin = treelite.gtil.predict(converted, codes(table[0]), pred_margin=True)
    assert_same(margin.squeeze(), either.margin(table[0]))


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_the_booster_saves_and_pickles(model, table, tmp_path, suffix):
    X, path = table[0], tmp_path / f"model.{suffix}"
    pickled = pickle.dumps(model.to_xgboost())
    assert b"jaxobj" not in pickled
    pickle.loads(pickled).save_model(path)
    assert_same(xgboost.Booster(model_file=path).inplace_predict(X), model.margin(X))


@pytest.mark.parametrize("name", ["logistic", "poisson"])
def test_links_that_xgboost_has_are_kept(model, table, name):
    linked = dataclasses.replace(
        model, objective=getattr(jaxobj.losses, name), has_link=True, intercept=np.float32(-20)
    )
    predictions = linked.to_xgboost().inplace_predict(table[0])
    np.testing.assert_allclose(predictions, linked.predict(table[0]), rtol=2e-5)


def test_several_outputs_without_a_link(classifier, table):
    unlinked = dataclasses.replace(classifier, objective=None)
    assert_same(unlinked.to_xgboost().inplace_predict(table[0]), classifier.margin(table[0]))


def test_a_model_without_trees_is_its_intercept(either, table):
    empty = dataclasses.replace(either, trees=either.trees[:0])
    margin = empty.to_xgboost().predict(matrix(table[0]), output_margin=True)
    assert_same(margin, either.margin(table[0], rounds=0))


def with_schema(model, **fields):
    schema = dataclasses.replace(model.trees.schema, **fields)
    return dataclasses.replace(model, trees=dataclasses.replace(model.trees, schema=schema))


def test_names_that_a_dmatrix_refuses_still_export(model, table):
    names = ("a[0]", "b<1", "c", "d")
    booster = with_schema(model, names=names).to_xgboost()
    assert_same(booster.inplace_predict(table[0].set_axis(names, axis=1)), model.margin(table[0]))


def test_categories_beyond_ascii_are_matched_or_refused(model, table):
    levels = model.trees.schema.levels
    cities = tuple(sorted("aäbZßéz中文€yñ"))
    renamed = with_schema(model, levels=(None, cities, *levels[2:]))
    if xgboost.__version__ < "3.4":
        with pytest.raises(ValueError, match="not ASCII"):
            renamed.to_xgboost()
    else:
        X = table[0].assign(city=table[0].city.cat.rename_categories(cities))
        saved = xgboost.Booster(model_file=renamed.to_xgboost().save_raw())
        assert_same(saved.inplace_predict(X), model.margin(table[0]))


def test_what_cannot_be_exact_is_refused(model):
    with pytest.raises(ValueError, match=r"'age' is split more finely.*1700000000"):
        with_schema(model, origins=(0, 0, 0, 1_700_000_000)).to_xgboost()
    with pytest.raises(ValueError, match=r"'store'.*all text or all integers"):
        with_schema(model, levels=(None, ("a",), (0.5, 1), None)).to_xgboost()
    wide = dataclasses.replace(model.trees, threshold=np.asarray(model.trees.threshold, float))
    with pytest.raises(ValueError, match="float64"):
        dataclasses.replace(model, trees=wide).to_xgboost()
    with pytest.raises(ValueError, match="batch of models"):
        jax.tree.map(lambda x: np.stack([x, x]), model).to_xgboost()
    with pytest.raises(ValueError, match="traced"):
        jax.jit(lambda model: model.to_xgboost())(model)
