"""Losses of the whole batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxobj

_rng = np.random.default_rng(0)
X, X_NEW = _rng.normal(size=(2, 3000, 5)).astype(np.float32)
Y, Y_NEW = (
    (2 * np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + x[:, 3] + _rng.normal(size=len(x))).astype("f")
    for x in (X, X_NEW)
)
BINNED = jaxobj.bin_features(X)
fit = functools.partial(jaxobj.fit, progress=False)


@jaxobj.batchwise
def fair(margin, y, *, strength=1.0):
    p = jax.nn.sigmoid(margin)
    gap = p.mean(where=y["group"] == 1) - p.mean(where=y["group"] == 0)
    return optax.sigmoid_binary_cross_entropy(margin, y["label"]).mean() + strength * gap**2


def correlation(margin, y):
    return -jnp.corrcoef(margin, y)[0, 1]


def soft_f1(margin, y):
    p = jax.nn.sigmoid(margin)
    return 1 - 2 * (p * y).sum() / (p.sum() + (y == 1).sum())


def by_group(margin, y):
    sums = jax.ops.segment_sum(margin - y, y % 3, 3)
    return (sums**2).sum() / jnp.bincount(y % 3, length=3).sum() ** 2


def classes(margin, y):
    logits = jnp.stack([margin, -margin, margin**2], axis=1)
    return -jax.nn.log_softmax(logits)[jnp.arange(len(y)), y % 3].mean()


SUMS = [
    correlation,
    soft_f1,
    by_group,
    classes,
    lambda m, y: jax.nn.logsumexp(m) * jax.nn.relu(m - y).mean() + (y == 1).any(),
    lambda m, y: jnp.mean(jnp.pad(jnp.stack([m, m], 1).at[:, 0].set(y), ((0, 0), (1, 0))) ** 2),
    lambda m, y: jnp.sqrt(jnp.mean(jax.nn.softplus(m - y))) + jnp.var(m) + m.max(),
    lambda m, y: jnp.mean(jnp.tanh(m[:, None] - m[None]) * (y[:, None] > y[None])),
]
ORDERED = [
    lambda m, y: jnp.sort((m - y) ** 2)[-5:].mean(),
    lambda m, y: jnp.mean(jnp.diff(m) ** 2) + jnp.cumsum(m * y).min(),
]


@pytest.mark.parametrize("loss", SUMS + ORDERED)
def test_the_gradient_is_the_batchs(loss, rng):
    margin, y = rng.normal(size=40).astype("f"), rng.integers(0, 4, 40)
    g, _ = jaxobj.batchwise(loss).derivatives(margin, y)
    assert_allclose(g, 40 * jax.grad(loss)(margin, jnp.asarray(y)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("loss", SUMS)
def test_weights_count_as_copies_of_rows(loss, rng):
    margin, y = rng.normal(size=40).astype("f"), rng.integers(0, 4, 40)
    weight = np.tile([0, 1, 3, 0, 1], 8)
    found = jaxobj.batchwise(loss).loss(margin, y, sample_weight=7 * weight)
    assert_allclose(found, loss(*(jnp.repeat(x, weight) for x in (margin, y))), rtol=1e-5)


@pytest.mark.parametrize("loss", ORDERED)
def test_weights_are_refused_where_they_have_no_one_meaning(loss):
    objective, margin = jaxobj.batchwise(loss), np.arange(9.0)
    assert objective.loss(margin, -margin, sample_weight=np.full(9, 2)) == loss(margin, -margin)
    with pytest.raises(ValueError, match=r"\*, weights"):
        objective.loss(margin, margin, sample_weight=margin)


def test_a_loss_may_take_the_weights_itself():
    objective = jaxobj.batchwise(lambda m, y, *, weights: jnp.sort(weights * (m - y))[-1])
    assert objective.loss(np.ones(2), np.zeros(2), sample_weight=[1, 3]) == 1.5
    own = jaxobj.batchwise(lambda m, y, *, weights=5.0: weights * m.mean())
    assert own.loss(np.ones(2), np.zeros(2), sample_weight=[1, 3]) == 5


def test_another_axis_as_long_as_the_batch_is_not_weighted():
    objective = jaxobj.batchwise(lambda m, y: abs(m[:, None] - np.arange(12)).mean())
    with pytest.raises(ValueError, match="another axis"):
        objective.loss(np.ones(12), np.ones(12), sample_weight=np.arange(12))


def test_a_custom_derivative_around_a_jit_keeps_its_curvature(rng):
    margin, y = rng.normal(size=(2, 30))
    _, h = jaxobj.batchwise(lambda m, y: (jax.nn.relu(m - y) ** 3).mean()).derivatives(margin, y)
    assert_allclose(h, 6 * np.maximum(margin - y, 0), atol=1e-5)


def test_a_kink_after_the_rows_have_met_trains():
    model = fit(jaxobj.batchwise(lambda m, y: abs(m[1:] - y[1:]).mean()), BINNED, 1000 * Y)
    ours, rows = (
        abs(x.predict(X_NEW) - 1000 * Y_NEW).mean()
        for x in (model, fit("absolute", BINNED, 1000 * Y, rounds=100))
    )
    assert ours < 1.05 * rows  # its leaves share one curvature, and are not searched one by one


def test_a_mean_has_the_derivatives_of_its_rows(rng):
    row, margin = optax.softmax_cross_entropy_with_integer_labels, rng.normal(size=(50, 3))
    given = dict(margin=margin, y=rng.integers(0, 3, 50), sample_weight=rng.random(50))
    whole = jaxobj.batchwise(lambda m, y: row(m, y).mean(), outputs=3, hessian="full")
    expected = jaxobj.objective(row, outputs=3, hessian="full").derivatives(**given)
    for found, own in zip(whole.derivatives(**given), expected, strict=True):
        assert_allclose(found, own, atol=1e-5)


def test_a_sum_at_any_scale_trains_as_the_rows_do():
    objective = jaxobj.batchwise(lambda m, y, *, scale=1.0: scale * abs(m - y).sum())
    options = dict(
        rounds=30,
        sample_weight=np.arange(len(Y)) % 3,
        offset=X[:, 4],
        subsample=0.8,
        key=0,
        validation=(X_NEW, Y_NEW + 50, dict(offset=X_NEW[:, 4])),
    )
    rows = fit("absolute", BINNED, Y + 50, **options)
    for scale in (1e-9, 1 / len(Y), 1.0):
        model = fit(objective.with_params(scale=scale), BINNED, Y + 50, **options)
        assert_allclose(model.intercept, rows.intercept, rtol=1e-3)
        found = model.history.validation / (scale * len(Y))
        assert_allclose(found, rows.history.validation, rtol=0.02)


@pytest.mark.slow
def test_correlation_starts_and_does_as_well_as_squared_error(rng):
    objective = jaxobj.batchwise(correlation)
    leads = []
    for y in Y + 0.3 * rng.normal(size=(8, len(Y))):  # near ties make any one fit a matter of luck
        model, plain = (fit(loss, BINNED, y, rounds=100) for loss in (objective, "squared_error"))
        assert np.all(np.diff(model.history.train) <= 0)
        assert_allclose(model.history.train[-1], correlation(model.margin(X), y), rtol=1e-5)
        leads.append(np.diff([correlation(x.margin(X_NEW), Y_NEW) for x in (model, plain)]))
    assert np.mean(leads) > -0.002
    assert objective.check(Y).ok


def test_soft_f1_beats_the_logistic_loss():
    def f1(model):
        said, truth = np.asarray(model.margin(X_NEW)) > 0, Y_NEW > 2
        return 2 * (said & truth).sum() / (said.sum() + truth.sum())

    model = fit(jaxobj.batchwise(soft_f1), BINNED, Y > 2)
    assert np.all(np.diff(model.history.train) <= 0)
    assert f1(model) >= f1(fit("logistic", BINNED, Y > 2))


@pytest.mark.slow
def test_a_penalty_traces_a_smooth_trade_off_in_one_vmap():
    y = dict(label=(Y > 0) * 1.0, group=X[:, 3] + X[:, 4] > 0)
    strengths = jnp.array([0, 1, 3, 10, 100, 1000.0])
    models = jax.vmap(lambda s: fit(fair.with_params(strength=s), BINNED, y, max_depth=3))(
        strengths
    )
    p = np.asarray(jax.nn.sigmoid(jax.vmap(lambda model: model.margin(X))(models)))
    gaps = p[:, y["group"]].mean(1) - p[:, ~y["group"]].mean(1)
    losses = -np.log(np.where(y["label"], p, 1 - p)).mean(1)
    assert np.all(np.diff(gaps) < 0) and abs(gaps[-1]) < 0.002
    assert np.all(np.diff(losses[:-1]) > 0) and losses[-1] < 1.02 * losses[-2] < 0.55
    assert np.all(np.diff(models.history.train) <= 0)


def test_trees_run_along_a_kink_in_the_shared_values():
    y = dict(target=Y, group=(X[:, 3] > 0) * 1)

    @jaxobj.batchwise
    def penalised(margin, y):
        means = jax.ops.segment_sum(margin, y["group"], 2) / jnp.bincount(y["group"], length=2)
        return jnp.mean((margin - y["target"]) ** 2) + 3 * abs(means[1] - means[0])

    plain = np.asarray(fit("squared_error", BINNED, Y, rounds=100).margin(X))
    levelled = plain - np.array([plain[y["group"] == k].mean() for k in (0, 1)])[y["group"]]
    # The rival ignores the penalty for 100 rounds, and then gets its level for nothing.
    assert fit(penalised, BINNED, y).history.train[-1] < 1.03 * penalised.loss(
        levelled + Y.mean(), y
    )


def test_a_host_does_not_diverge_on_a_stiff_penalty():
    y = dict(label=(Y > 0) * 1.0, group=X[:, 3] > 0)
    objective = fair.with_params(strength=300.0)
    margin = jaxobj.interop.train_xgboost(objective, X, y).inplace_predict(X)
    assert objective.loss(margin, y) < 0.95 * objective.loss(0 * margin, y)


@pytest.mark.slow
def test_grad_reaches_a_penalty():
    y = dict(label=(Y[:200] > 0) * 1.0, group=X[:200, 3] > 0)

    def spread(strength):
        model = fit(fair.with_params(strength=strength), X[:200], y, rounds=3, max_depth=1)
        return model.margin(X[:200]).std()

    with jax.enable_x64():
        both = jax.jit(jax.value_and_grad(spread))
        difference = (both(2.001)[0] - both(1.999)[0]) / 0.002
        assert_allclose(both(2.0)[1], difference, rtol=0.02)


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, y: (m - y) ** 2 + jnp.var(m),
        lambda m, y: jnp.sqrt(jnp.mean((m - y) ** 2)),
        lambda m, y: jnp.mean((m - y) ** 2) + (m.mean() - 1) ** 2,
        lambda m, y: jnp.sum(y * (m - y) ** 2) / jnp.sum(y),
        lambda m, y: jnp.max(abs(m - y)),
        lambda m, y: (m - y) @ (m - y),
        lambda m, y: ((m - y) ** 2).sum() / len(y),
        lambda m, y: (m - y) ** 2 + jnp.vdot(m, y) ** 2,
        lambda m, y: jax.nn.logsumexp(abs(m - y)),
        correlation,
        soft_f1,
    ],
)
def test_a_batchs_loss_is_refused_as_a_rows(loss):
    for call in (lambda: fit(loss, X, Y), lambda: jaxobj.objective(loss).check(Y)):
        with pytest.raises((ValueError, TypeError), match="batchwise"):
            call()


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, y: jnp.mean((m - y) ** 2) / 2,
        lambda m, y: 0.25 * jnp.sum((m - y) ** 2) + jnp.mean((m - y) ** 2 / 4),
        lambda m, y: jnp.where(y < 99, y * jnp.sum((m - y) ** 2) / y, 0) / 2,
        lambda m, y: (y - jnp.sum(m * np.ones(1))) ** 2 / 2,
        lambda m, y: jnp.stack([m - y, y - m]).max() ** 2 / 2,
        lambda m, y: jnp.exp(jnp.log(jaxobj.losses.squared_error(m, y))),
    ],
)
def test_a_harmless_reduction_still_works(loss):
    assert_allclose(jaxobj.objective(loss).derivatives(Y + 1, Y)[0], 1, rtol=1e-5)
