"""`step="auto"` on losses whose true Hessian is zero, negative, vanishing or badly scaled."""

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxobj
from jaxobj import losses


def prices(seed):
    rng = np.random.default_rng(seed)
    X = rng.random((4000, 4), np.float32)
    return X, np.exp(6 + 2 * X[:, 0] + X[:, 1] ** 2 + rng.normal(0, 0.05 + 0.2 * X[:, 2])).astype(
        np.float32
    )


(X, y), (X_new, y_new) = prices(0), prices(1)


def fit(objective, y=y, **options):
    return jaxobj.fit(objective, X, y, **dict(max_depth=3) | options)


def held_out(loss, margin, labels=y_new):
    return float(jnp.mean(jax.vmap(loss)(jnp.asarray(margin), labels)))


def built_in(**params):
    params |= dict(max_depth=3, learning_rate=0.1, verbose=-1, num_threads=1)
    return lightgbm.train(params, lightgbm.Dataset(X, y), 100).predict(X_new)


def absolute(margin, y, *, factor=1.0):
    return factor * abs(margin - y)


def squared(margin, y, *, factor=1.0):
    return factor * (margin - y) ** 2 / 2


def pinball(margin, y):
    return jnp.maximum(0.9 * (y - margin), 0.1 * (margin - y))


@pytest.mark.parametrize(
    ("loss", "params"),
    [
        (absolute, dict(objective="l1")),
        (pinball, dict(objective="quantile", alpha=0.9)),
        (lambda m, y: abs(m - y) / y, dict(objective="mape")),
        (lambda m, y: jnp.sqrt(1 + (m - y) ** 2), dict(objective="l1")),
        (lambda m, y: abs(m - y) / (abs(m) + abs(y)), dict(objective="mape")),
        (lambda m, y: jnp.log1p(((m - y) / 200) ** 2), dict(objective="l1")),
        (lambda m, y: jnp.sqrt((m - y) ** 2), dict(objective="l1")),
        (lambda m, y: jnp.minimum(abs(m - y), 600), dict(objective="l1")),
    ],
    ids=["absolute", "pinball", "relative", "pseudo-Huber", "SMAPE", "Cauchy", "cusp", "capped"],
)
def test_plain_functions_train_as_well_as_a_built_in_and_never_go_uphill(loss, params):
    model = fit(loss)
    assert model.step == "search"
    assert held_out(loss, model.predict(X_new)) < 1.02 * held_out(loss, built_in(**params))
    assert np.all(np.diff(model.history.train) <= 1e-5 * model.history.train[0])
    if loss is pinball:
        assert 0.87 < np.mean(y_new <= model.predict(X_new)) < 0.93


@pytest.mark.parametrize("loss", [absolute, squared])
def test_the_scale_of_the_loss_and_of_the_labels_does_not_matter(loss):
    expected = held_out(loss, fit(loss).predict(X_new))
    for factor, stretch in ((1e-6, 1), (3e6, 1), (1, 1e4), (1, 1e-8)):
        model = fit(jaxobj.objective(loss).with_params(factor=factor), y * stretch)
        assert_allclose(held_out(loss, model.predict(X_new) / stretch), expected, rtol=0.02)


def test_labels_that_are_mostly_zero_and_a_wild_outlier():
    sparse, sparse_new = (np.where(A[:, 3] > 0.9, b, 0) for A, b in ((X, y), (X_new, y_new)))
    sparse[0] = 1e9
    assert (
        held_out(absolute, fit(absolute, sparse).predict(X_new), sparse_new)
        < 0.3 * sparse_new.mean()
    )


@pytest.mark.parametrize("name", ["poisson", "gamma"])
def test_targets_over_nine_orders_of_magnitude(name):
    labels = 10 ** (9 * X[:, 0] ** 4 - 3)
    model = fit(name, labels, learning_rate=0.5)
    assert model.history.train[-1] < 0.01 * getattr(losses, name).loss(
        np.full(4000, model.intercept), labels
    )


def test_a_loss_that_is_exponential_on_one_side_and_linear_on_the_other():
    def linex(margin, y):
        return jnp.exp((margin - y) / 500) - (margin - y) / 500 - 1

    assert held_out(linex, fit(linex).predict(X_new)) < held_out(linex, built_in(objective="l2"))


def test_focal_loss_trains_through_its_negative_curvature():
    model = fit("focal", y > 3000, learning_rate=1.0, rounds=20)
    assert np.all(np.diff(model.history.train) <= 0)
    assert np.mean((model.predict(X_new) > 0.5) == (y_new > 3000)) > 0.92


def test_a_rare_class_keeps_the_textbook_model():
    labels = y > np.quantile(y, 0.995)
    assert_allclose(
        fit("logistic", labels, rounds=100).margin(X),
        fit("logistic", labels, step="newton").margin(X),
        atol=1e-5,
    )


def test_a_loss_that_turns_bad_in_a_later_round():
    def squared_then_linear(margin, y):
        return jnp.where(abs(margin - y) > 0.5, (margin - y) ** 2 + 0.25, abs(margin - y))

    labels = np.where(X[:, 0] > 0.5, 5 + X[:, 1], -5 - X[:, 2])
    model = fit(squared_then_linear, labels)
    assert (model.history.step[0], model.history.step[-1]) == (0, 2)
    assert model.history.train[-1] < 0.03


def test_quantiles_never_cross_in_whatever_order_they_are_given():
    predicted = fit(losses.quantile.with_params(tau=[0.5, 0.49, 0.9])).predict(X_new)
    assert np.all((predicted[:, 1] <= predicted[:, 0]) & (predicted[:, 0] <= predicted[:, 2]))
    # A share of these rows, and the level that training's rows gave, each vary by about 0.01.
    assert_allclose(np.mean(y_new[:, None] <= predicted, 0), [0.5, 0.49, 0.9], atol=0.03)


def test_monotone_constraints_survive_refitting(rng):
    model = fit(
        pinball, y * (1.5 + np.sin(20 * X[:, 0])), monotone=[1, 0, -1, 0], learning_rate=0.5
    )
    for feature, sign in ((0, 1), (2, -1)):
        grid = np.repeat(X_new[:40], 100, axis=0)
        grid[:, feature] = np.tile(np.linspace(0, 1, 100), 40)
        assert np.all(sign * np.diff(model.predict(grid).reshape(40, 100)) >= 0)


@pytest.mark.parametrize("hessian", ["diagonal", "full"])
def test_a_mean_in_dollars_and_a_log_spread_both_learn(hessian):
    model = fit(losses.normal.with_options(hessian=hessian), rounds=150)
    spread = 0.05 + 0.2 * X_new[:, 2]
    median = np.exp(6 + 2 * X_new[:, 0] + X_new[:, 1] ** 2)
    ideal = losses.normal.loss(np.c_[median, np.log(median * spread)], y_new)
    constant, reached = (losses.normal.loss(model.margin(X_new, rounds=r), y_new) for r in (0, 150))
    assert constant - reached > 0.9 * (constant - ideal)


def test_a_target_in_small_units_is_not_drowned():
    predicted = fit("squared_error", np.c_[y, 1e-3 * X[:, 3]]).predict(X_new)
    assert np.std(predicted[:, 1] - 1e-3 * X_new[:, 3]) < 0.1 * np.std(1e-3 * X_new[:, 3])


def test_a_singular_full_hessian_trains():
    model = fit(
        losses.softmax.with_options(hessian="full"),
        (3 * X[:, 0]).astype(int),
        reg_lambda=0,
        min_child_weight=0,
        rounds=30,
    )
    assert np.mean(model.predict(X_new).argmax(1) == (3 * X_new[:, 0]).astype(int)) > 0.99


def test_a_loss_without_a_gradient_is_refused_but_a_perfect_fit_is_not():
    with pytest.raises(ValueError, match="no gradient in any row"):
        fit(lambda m, y: 1.0 * (abs(m - y) > 100))
    assert_allclose(fit(squared, np.full(4000, 3.0, np.float32)).predict(X_new), 3)


def test_safe_derivatives_serve_a_learner_that_cannot_refit():
    objective, binned = jaxobj.objective(absolute), jaxobj.bin_features(X)
    margin, predicted = (jnp.full(4000, objective.intercept(y)) for _ in range(2))
    for _ in range(100):
        tree = jaxobj.grow_tree(binned, *objective.safe_derivatives(margin, y), max_depth=3)
        margin, predicted = margin + 0.1 * tree.predict(X), predicted + 0.1 * tree.predict(X_new)
    assert held_out(absolute, predicted) < 1.02 * held_out(absolute, built_in(objective="l1"))


def test_safe_derivatives_of_a_sound_loss_are_the_true_ones(rng):
    margin, labels = rng.normal(-4, 2, 4000), rng.random(4000) < 0.02
    assert_allclose(
        losses.logistic.safe_derivatives(margin, labels),
        losses.logistic.derivatives(margin, labels),
        rtol=1e-6,
    )
