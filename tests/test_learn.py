"""A loss's own parameters, fitted along with the trees."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj

ROWS = 10_000
_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROWS, 4)).astype(np.float32)
SIGNAL = np.sin(X[:, 0]) + X[:, 1] / 2
fit = functools.partial(jaxobj.fit, progress=False)


@jaxobj.objective(link=lambda margin, *, log_size: jnp.exp(margin) / jnp.exp(log_size))
def counts(margin, y, *, log_size=0.0):
    size, lgamma = jnp.exp(log_size), jax.scipy.special.gammaln
    total = (size + y) * jnp.logaddexp(log_size, margin)
    return lgamma(size) - lgamma(y + size) - size * log_size - y * margin + total


def linear(margin, y, *, weights=(0.0, 0.0)):
    return (y["target"] - margin - y["z"] @ weights) ** 2 / 2


# Each tolerance below is three standard deviations of the estimate, over simulated tables.
def test_a_size_is_recovered_kept_at_the_best_round_and_saved(rng, tmp_path):
    y = rng.negative_binomial(3, 3 / (3 + np.exp(SIGNAL + 1)))
    held_out = X[8000:], y[8000:]
    model = fit(counts, X[:8000], y[:8000], learn="log_size", validation=held_out, patience=20)
    log_size = model.objective.params["log_size"]
    assert abs(log_size - np.log(3)) < 0.15
    best = model.objective.loss(model.margin(held_out[0]), held_out[1])
    assert_allclose(model.history.validation[model.best_round - 1], best, rtol=1e-5)
    assert_allclose(model.predict(X), np.exp(model.margin(X) - log_size), rtol=1e-5)

    model.save(tmp_path / "first")
    jaxobj.load(tmp_path / "first").save(tmp_path / "second")
    loaded = jaxobj.load(tmp_path / "second", objective=counts)
    assert_array_equal(loaded.predict(X), model.predict(X))


@pytest.mark.slow
def test_degrees_of_freedom_are_recovered(rng):
    def student(margin, y, *, df=10):
        return jaxobj.losses.student_t.with_params(df=df)(jnp.stack([margin, 0.0]), y)

    model = fit(jaxobj.objective(student), X, SIGNAL + rng.standard_t(4, ROWS), learn=["df"])
    assert abs(model.objective.params["df"] - 4) < 0.5


def test_cut_points_are_recovered(rng):
    def ordinal(margin, y, *, cuts=(-1.0, 0.0, 1.0)):
        below = jnp.concatenate([jnp.zeros(1), jax.nn.sigmoid(cuts - margin), jnp.ones(1)])
        return -jnp.log(below[y + 1] - below[y])

    y = np.digitize(SIGNAL + rng.logistic(size=ROWS), [-1.5, 0.3, 2])
    model = fit(ordinal, X, y, learn=["cuts"])
    cuts = model.objective.params["cuts"] - model.margin(X).mean() + SIGNAL.mean()
    assert_allclose(cuts, [-1.5, 0.3, 2], atol=0.12)  # sampling alone gives about 0.05


@pytest.mark.slow
def test_a_parameter_that_rescales_the_labels_is_recovered(rng):
    def box_cox(margin, y, *, power=1.0, log_scale=0.0):
        error = ((y**power - 1) / power - margin) * jnp.exp(-log_scale)
        return error**2 / 2 + log_scale - (power - 1) * jnp.log(y)

    # One estimate has a standard error of 0.06, since only a fifth of the rows judge it.
    labels = (1 + 0.5 * (4 + SIGNAL + rng.normal(0, 0.4, (9, ROWS)))) ** 2
    powers = [fit(box_cox, X, y, learn=["power", "log_scale"]).learnt["power"] for y in labels]
    assert abs(np.mean(powers) - 0.5) < 0.06
    y = labels[0]
    with pytest.raises(ValueError, match="no likelihood in `power`"):
        fit("tweedie", X, y, learn=["power"])


def test_a_linear_term_that_overlaps_the_features_is_recovered_under_vmap(rng):
    z = np.c_[X[:, 1] + rng.normal(size=ROWS), rng.normal(4, 1, ROWS)]
    truths = np.array([[2, -1], [0, 30]])
    targets = SIGNAL + truths @ z.T + rng.normal(size=(2, ROWS))
    models = jax.vmap(lambda y: fit(linear, X, dict(target=y, z=z), learn=["weights"]))(targets)
    assert_allclose(models.objective.params["weights"], truths, atol=0.045)  # three standard errors
    assert np.mean((models[1].margin(X) - SIGNAL).var()) < 0.05


def test_a_warm_start_keeps_what_was_learnt(rng):
    z = rng.normal(size=(500, 2))
    y = dict(target=SIGNAL[:500] + z @ [2, -1], z=z)
    model = fit(linear, X[:500], y, learn=["weights"], rounds=5)
    later = fit(linear, X[:500], y, init=model, rounds=5)
    assert_array_equal(later.learnt["weights"], model.objective.params["weights"])
    assert np.all(np.diff(later.history.train) < 0)


@pytest.mark.slow
def test_grad_goes_through_what_is_learnt(rng):
    z, noise = rng.normal(size=(300, 2)), rng.normal(size=300)

    def learnt(effect):
        y = dict(target=SIGNAL[:300] + effect * z[:, 0] ** 3 + noise, z=z)
        model = fit(linear, X[:300], y, learn=["weights"], rounds=3, max_depth=1)
        return model.objective.params["weights"][0]

    with jax.enable_x64():
        both = jax.jit(jax.value_and_grad(learnt))
        assert_allclose(both(1.0)[1], (both(1.0001)[0] - both(0.9999)[0]) / 2e-4, rtol=0.02)


def test_a_parameter_that_runs_away_is_named():
    def scaled(margin, y, *, shift=0.0, log_scale=0.0, tau=0.5):
        error = (y - margin) * jnp.exp(-log_scale)
        return jnp.maximum(tau * error, (tau - 1) * error) + shift**2

    for name in ("log_scale", "tau"):
        with pytest.raises(ValueError, match=f"`{name}` runs away"):
            fit(scaled, X[:500], np.exp(SIGNAL[:500]), learn=["shift", name])


@pytest.mark.parametrize(
    ("learn", "message"), [(["size"], "has values only for"), (["noise"], "a number"), (3, "list")]
)
def test_bad_names_are_refused(learn, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit("aft", X, (SIGNAL**2, SIGNAL**2), learn=learn)
