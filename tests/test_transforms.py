import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import jaxobj
from jaxobj import losses

X, y = reference.table(400)
X_new, y_new = reference.table(200, seed=1)


def train(data, tau, reg_lambda, labels, weight, key):
    return jaxobj.fit(
        losses.expectile.with_params(tau=tau),
        data,
        labels,
        rounds=5,
        max_depth=3,
        reg_lambda=reg_lambda,
        sample_weight=weight,
        subsample=0.8,
        key=key,
    )


@pytest.mark.parametrize("name", ["numba", "gpu"])
def test_vmap_over_everything_equals_a_loop(name):
    binned, folds = jaxobj.bin_features(X), np.arange(400) % 3 != np.arange(3)[:, None]
    batch = (
        jnp.array([0.2, 0.5, 0.8]),
        jnp.array([0.1, 1, 10]),
        np.stack([y, -y, 2 * y]),
        folds,
        jax.random.split(jax.random.key(0), 3),
    )
    with jaxobj.use_kernel(name):
        models = jax.vmap(train, (None, 0, 0, 0, 0, 0))(binned, *batch)
        predictions = jax.vmap(lambda model: model.predict(X_new))(models)
    for i in range(3):
        alone = train(binned, *(x[i] for x in batch)).predict(X_new)
        assert_allclose(predictions[i], alone, atol=1e-5)
        assert_allclose(models[i].predict(X_new), alone, atol=1e-5)
    with pytest.raises(ValueError, match="batch of models"):
        models.predict(X_new)


def test_members_of_a_batch_choose_their_own_step_and_report_their_own_faults():
    def train(delta, labels):
        return jaxobj.fit(losses.huber.with_params(delta=delta), X, labels, rounds=5, max_depth=3)

    models = jax.vmap(train)(jnp.array([100, 0.01, 1]), np.stack([y, y, np.r_[y[:-1], np.nan]]))
    assert (models[0].step, models[1].step) == ("newton", "search")
    assert_allclose(models[1].predict(X), train(0.01, y).predict(X), atol=1e-3)
    assert np.isnan(models[2].predict(X)).all()
    with pytest.raises(ValueError, match=r"Member 2 .* row 399"):
        models.status.check()


def test_jit_from_raw_features_equals_the_eager_fit():
    def margin(X, y):
        return jaxobj.fit("squared_error", X, y, rounds=5, max_depth=3).margin(X)

    assert_allclose(jax.jit(margin)(X, y), margin(X, y), atol=1e-5)


def test_a_model_works_inside_a_users_function():
    model = jaxobj.fit("squared_error", X, y, rounds=5, max_depth=3)
    expected = 2 * model.predict(X_new)
    assert_allclose(jax.jit(lambda model, X: 2 * model.predict(X))(model, X_new), expected)
    assert_allclose(jax.jit(lambda: 2 * model.predict(X_new))(), expected)
    assert_allclose(jax.vmap(lambda row: 2 * model.predict(row[None])[0])(X_new), expected)


def smooth(margin, y, *, power=1.0):
    return jnp.exp(power * margin) / power - jnp.exp(y) * margin


def heavy_tailed(margin, y, *, power=1.0):
    return jnp.sqrt(0.1 * power + (margin - y) ** 2)


@jaxobj.objective(outputs=2)
def with_scale(margin, y, *, power=1.0):
    return margin[1] + heavy_tailed((margin[0] - y) * jnp.exp(-margin[1]), 0, power=power)


@pytest.mark.parametrize(
    ("loss", "options", "step", "tolerance"),
    [
        (smooth, {}, "newton", 1e-4),
        (smooth, dict(monotone={2: 1}), "newton", 1e-4),
        (heavy_tailed, {}, "search", 0.02),
        pytest.param(with_scale, {}, "search", 0.02, marks=pytest.mark.slow),
    ],
)
def test_grad_of_a_validation_loss_matches_finite_differences(rng, loss, options, step, tolerance):
    with jax.enable_x64():
        binned = jaxobj.bin_features(X)

        def score(p):
            model = jaxobj.fit(
                jaxobj.objective(loss).with_params(power=p["power"]),
                binned,
                y,
                rounds=4,
                max_depth=2,
                **{name: value for name, value in p.items() if name != "power"},
                **options,
            )
            return jnp.mean((model.margin(X_new).reshape(200, -1)[:, 0] - y_new) ** 2), model

        point = dict(
            power=1.1,
            learning_rate=0.3,
            sample_weight=rng.uniform(0.5, 2, 400),
            offset=rng.normal(0, 0.1, (400, 2) if loss is with_scale else 400),
        )
        differentiate = jax.jit(jax.grad(score, has_aux=True))
        for point["reg_lambda"] in (1.0, 10.0):
            gradient, model = differentiate(point)
            assert model.step == step
            for name, value in point.items():
                direction = rng.random(np.shape(value)) * (value >= np.median(value))
                ends = [score(point | {name: value + s * direction})[0] for s in (1e-6, -1e-6)]
                assert_allclose(
                    np.sum(gradient[name] * direction),
                    (ends[0] - ends[1]) / 2e-6,
                    rtol=tolerance,
                    err_msg=name,
                )


@pytest.mark.slow
def test_grad_through_a_kinked_loss_follows_the_labels():
    def mean_prediction(shift, tau):
        objective = losses.quantile.with_params(tau=tau)
        return jaxobj.fit(objective, X, y + shift, rounds=10, max_depth=2).predict(X).mean()

    by_shift, by_level = jax.grad(mean_prediction, (0, 1))(0.0, 0.5)
    assert_allclose(by_shift, 1, rtol=0.01)
    assert_allclose(by_level, (mean_prediction(0, 0.6) - mean_prediction(0, 0.4)) / 0.2, rtol=0.02)
