import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import jaxobj

X, y = reference.table(2000)
X_new, y_new = reference.table(500, seed=1)
WEIGHT = np.random.default_rng(0).uniform(0.5, 2, 2000)


def fit(objective="squared_error", X=X, y=y, **options):
    return jaxobj.fit(objective, X, y, **dict(rounds=20, max_depth=4) | options)


def xgboost_margin(labels, weight, **params):
    data = xgboost.DMatrix(X, labels, weight=weight)
    booster = xgboost.train(dict(max_depth=4, eta=0.1) | params, data, 20)
    return booster.predict(data, output_margin=True)


@pytest.mark.parametrize(
    ("name", "theirs"), [("squared_error", "reg:squarederror"), ("logistic", "binary:logistic")]
)
def test_margins_equal_xgboosts(kernel, name, theirs):
    labels = y > 1 if name == "logistic" else y
    for rules in (
        {},
        dict(reg_alpha=1.5, reg_lambda=4, min_child_weight=9),
        dict(gamma=1.0),
        dict(max_delta_step=0.4),
    ):
        model = fit(name, y=labels, sample_weight=WEIGHT, **rules)
        expected = xgboost_margin(
            labels, WEIGHT, objective=theirs, **rules | {"gamma": 2 * rules.get("gamma", 0)}
        )
        assert_allclose(model.margin(X), expected, atol=2e-5)
        assert model.step == "newton"


@pytest.mark.parametrize("missing_effect", [0, 3, -3])
def test_monotone_margins_equal_xgboosts(kernel, missing_effect):
    labels = y + missing_effect * np.isnan(X[:, 0])
    model = fit(y=labels, monotone={0: 1, 2: -1}, step="newton")
    assert_allclose(
        model.margin(X),
        xgboost_margin(labels, None, monotone_constraints=(1, 0, -1, 0, 0)),
        atol=2e-5,
    )


def test_a_hand_written_loss_gives_the_built_in_model():
    by_hand = fit(lambda m, y: jax.nn.softplus(m) - y * m, y=y > 1)
    built_in = fit("logistic", y=y > 1, step="newton")
    assert_allclose(by_hand.margin(X), built_in.margin(X), atol=2e-5)
    assert_allclose(built_in.predict(X), expit(built_in.margin(X)), atol=1e-6)
    assert_array_equal(by_hand.predict(X), by_hand.margin(X))


def test_weights_act_as_repeats_and_zero_removes_a_row(rng):
    features, weight = rng.normal(size=X.shape), rng.integers(0, 3, 2000)
    weighted = fit(X=features, y=np.where(weight > 0, y, np.nan), sample_weight=weight)
    repeated = fit(X=np.repeat(features, weight, axis=0), y=np.repeat(y, weight))
    assert_allclose(weighted.predict(features), repeated.predict(features), atol=1e-5)


def test_weights_that_sum_to_one_train_like_weights_of_one():
    assert_allclose(
        fit(sample_weight=np.full(2000, 2.0**-11)).margin(X), fit().margin(X), atol=1e-5
    )


def test_an_index_past_the_last_tree_is_refused():
    with pytest.raises(IndexError):
        fit().trees[np.int64(20)]


def test_a_second_label_column_and_an_offset_reach_the_validation_rows(rng):
    def loss(margin, y):
        return y["scale"] * (margin - y["value"]) ** 2 / 2

    offset, new_offset = rng.normal(size=2000), rng.normal(size=500)
    held_out = {"value": y_new + new_offset, "scale": np.full(500, 2.0)}
    model = fit(
        loss,
        y={"value": y + offset, "scale": WEIGHT},
        offset=offset,
        validation=(X_new, held_out, dict(offset=new_offset)),
    )
    assert_allclose(model.margin(X), fit(sample_weight=WEIGHT).margin(X), atol=1e-4)
    for rounds in (1, 20):
        error = model.margin(X_new, offset=new_offset, rounds=rounds) - held_out["value"]
        assert_allclose(model.history.validation[rounds - 1], np.mean(error**2), rtol=1e-5)


def mean_absolute(margin, y):
    return jnp.mean(abs(margin - y))


def test_early_stopping_keeps_the_best_model_eagerly_and_under_jit():
    def train(rate):
        return fit(
            rounds=60,
            learning_rate=rate,
            validation=(X_new, y_new),
            metric=mean_absolute,
            patience=3,
        )

    eager, traced = train(0.7), jax.jit(train)(0.7)
    scores, best = np.asarray(eager.history.validation), int(eager.best_round)
    assert best == eager.rounds == scores.argmin() + 1 == len(scores) - 3 == traced.best_round
    assert_allclose(mean_absolute(eager.predict(X_new), y_new), scores.min(), rtol=1e-5)
    assert_allclose(traced.predict(X_new), eager.predict(X_new), atol=1e-5)
    assert_array_equal(np.isnan(traced.history.validation), np.arange(60) >= len(scores))


def test_sampling_follows_the_key_and_a_warm_start_continues_it():
    options = dict(subsample=0.5, colsample=0.4, key=jax.random.key(1))
    whole, again = fit(**options), fit(**options)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.tobytes() == b.tobytes(), whole, again))
    assert not np.allclose(whole.margin(X), fit(**options | {"key": jax.random.key(2)}).margin(X))
    assert_allclose(whole.trees.cover[:, 0].mean(), 1000, rtol=0.02)
    assert (
        max(len(set(tree.feature[~tree.is_leaf].tolist())) for tree in jax.device_get(whole.trees))
        == 2
    )
    halves = fit(rounds=12, init=fit(rounds=8, **options), **options)
    assert_allclose(halves.margin(X), whole.margin(X), atol=1e-5)
    assert_allclose(halves.history.train, whole.history.train, rtol=1e-5)


def test_a_warm_start_may_change_the_rows_and_the_depth():
    first = fit()
    more = fit(X=X_new, y=y_new, init=first, max_depth=2, rounds=5)
    assert_array_equal(more.margin(X, rounds=20), first.margin(X))
    assert_allclose(
        more.history.train[-1], np.mean((more.margin(X_new) - y_new) ** 2) / 2, rtol=1e-5
    )


def test_vector_leaves_with_identical_outputs_repeat_the_scalar_model():
    assert_allclose(
        fit(y=np.c_[y, -y]).predict(X), fit().predict(X)[:, None] * np.array([1, -1]), atol=1e-5
    )


def test_importances_find_the_features_that_matter():
    shares = fit().importances()
    assert_allclose(shares.sum(), 1, rtol=1e-6)
    assert shares[:3].min() > 10 * shares[3:].max()


def test_timestamps_and_adjacent_floats_are_separated():
    times = 1_700_000_000 + np.arange(1000.0)
    adjacent = np.where(np.arange(1000) % 2, np.nextafter(np.float32(1), 2), np.float32(1))
    features, labels = np.c_[times, adjacent], (np.arange(1000) > 332) + np.arange(1000) % 2 * 2
    model = fit(X=features, y=labels, rounds=1, learning_rate=1, reg_lambda=0, max_bins=1024)
    assert_allclose(model.predict(features), labels, atol=1e-5)
    assert "x0 < 1700000332.5" in repr(model.trees[0])


def test_a_second_fit_and_other_batch_sizes_compile_nothing(compilations):
    model = fit()
    whole = np.asarray(model.predict(X))
    model.predict(X[:65])
    compilations.clear()
    other = fit(X=X[::-1], rounds=33, reg_lambda=3, learning_rate=0.3)
    parts = [np.asarray(model.predict(X[:size])) for size in range(65, 500, 37)]
    assert not compilations
    assert other.rounds == 33
    assert all(np.array_equal(part, whole[: len(part)]) for part in parts)
    assert model.predict(X[:0]).shape == (0,)


def test_binned_rows_predict_like_raw_ones_and_foreign_bins_are_refused():
    model = fit()
    assert_array_equal(model.predict(jaxobj.bin_features(X).transform(X_new)), model.predict(X_new))
    with pytest.raises(ValueError, match="binned differently"):
        model.predict(jaxobj.bin_features(X_new / 3))


def test_no_rounds_give_the_intercept():
    assert_allclose(fit(rounds=0).predict(X[:2]), y.mean(), rtol=1e-6)


def test_models_pickle_and_print():
    model = pickle.loads(pickle.dumps(fit()))
    assert_array_equal(model.predict(X), fit().predict(X))
    assert repr(model).startswith(
        "Model(squared_error: 20 trees of depth ≤ 4, 5 features, step='newton'"
    )


def test_fits_from_several_threads_agree():
    with ThreadPoolExecutor(4) as pool:
        margins = list(pool.map(lambda scale: fit(y=scale * y).margin(X) / scale, [1, 2, 4, 8] * 2))
    assert_allclose(margins, [margins[0]] * 8, atol=1e-6)


def test_a_short_fit_prints_nothing(capsys):
    fit()
    capsys.readouterr()
    fit()
    assert capsys.readouterr() == ("", "")


def test_divergence_names_the_round():
    with pytest.raises(FloatingPointError, match="in round 4"):
        fit(learning_rate=1e5, step="newton")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(y=np.where(np.arange(2000) == 7, np.nan, y)), "`y` is NaN or infinite in row 7"),
        (dict(y=y[:5]), "`X` has 2000 rows, but `y` has 5"),
        (dict(y=y * 1e19), "Rescale the labels"),
        (dict(init="model.npz"), "use `jaxobj.load`"),
        (dict(objective="normal", offset=y), "its own column"),
        (dict(y={"b": y, "a": y}), "not as a dict"),
        (
            dict(validation=(X_new, y_new), metric=lambda m, y: np.mean(np.asarray(m))),
            "`jax.numpy`",
        ),
        (dict(validation=(X_new, y_new), metric=lambda m, y: jnp.log(-abs(m))), "NaN in round 1"),
        (dict(learning_rate=0), "`learning_rate`"),
        (dict(min_child_weight=-1), "`min_child_weight`"),
        (dict(max_depth=25), "`max_depth` must be from 1 to 24"),
        (dict(rounds=1.5), "`rounds` fixes a shape"),
        (dict(step="exact"), "`step`"),
        (dict(subsample=0.5), "needs `key=`"),
        (dict(patience=3), "need `validation"),
        (dict(monotone=[1]), "each of the 5 features"),
        (dict(monotone={0: 1}, categorical=[0]), "no order"),
        (dict(validation=(X_new[:, :2], y_new)), "2 columns"),
        (dict(validation=(X_new, y_new), offset=y), "offset"),
        (dict(validation=X_new), "`validation` must be"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**options)


def area_under_curve(margin, y):
    is_ahead = jnp.sign(margin[:, None] - margin[None]) / 2 + 0.5
    return is_ahead.mean(where=y[:, None] > y[None])


def accuracy(margin, y):
    return jnp.mean((margin > 0) == y)


@pytest.mark.parametrize("score", [area_under_curve, accuracy])
def test_a_metric_that_should_be_high_is_refused_until_it_is_negated(score):
    labels, held_out = (y > np.quantile(y, 0.7)), (X_new, y_new > np.quantile(y, 0.7))
    options = dict(validation=held_out, patience=10, rounds=30, max_depth=3)
    with pytest.raises(ValueError, match="Negate it"):
        jaxobj.fit("logistic", X, labels, metric=score, **options)
    model = jaxobj.fit("logistic", X, labels, metric=lambda m, y: -score(m, y), **options)
    assert model.best_round > 5


def test_a_row_of_weight_zero_adds_no_class_and_no_scale():
    weight, classes = np.arange(len(y)) > 0, np.r_[999, np.arange(1, len(y)) % 3]
    assert jaxobj.losses.softmax.intercept(classes, sample_weight=weight).shape == (3,)
    huge, usual = (fit(y=np.r_[first, y[1:]], sample_weight=weight) for first in (1e30, 0))
    assert_allclose(huge.predict(X), usual.predict(X), atol=1e-5)


@pytest.mark.parametrize("loss", ["squared_error", "absolute"])
def test_small_steps_survive_beside_a_large_intercept(rng, loss):
    features = rng.normal(size=(8000, 6))
    labels = 1e6 + features[:, 0] + 0.1 * rng.normal(size=8000)
    train, held_out = (features[:4000], labels[:4000]), (features[4000:], labels[4000:])
    model = jaxobj.fit(loss, *train, validation=held_out)
    assert np.sqrt(np.mean((np.float64(model.predict(held_out[0])) - held_out[1]) ** 2)) < 0.115
    for history, (rows, targets) in zip(
        jax.tree.leaves(model.history), (train, held_out), strict=False
    ):
        assert_allclose(history[-1], model.objective.loss(model.margin(rows), targets), rtol=1e-4)


@pytest.mark.parametrize("labels", [1e7 + np.float64(y), 10**9 + np.arange(len(y)) % 9])
def test_labels_whose_spread_float32_cannot_hold_are_refused(labels):
    with pytest.raises(ValueError, match="Subtract a constant"):
        fit(y=labels)
