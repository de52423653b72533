import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xgboost
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj
from jaxobj.losses import cox

ROWS = 60


def partial_likelihood(margin, y, weight):
    """Breslow's, from the table of who is at risk when."""
    at_risk = y["time"][None] >= y["time"][:, None]
    log_risk = jax.nn.logsumexp(margin[None], axis=1, b=at_risk * weight[None])
    return (weight * y["event"] * (log_risk - margin)).sum()


@pytest.fixture
def case(rng):
    y = {"time": rng.integers(0, 15, ROWS).astype(float), "event": rng.random(ROWS) < 0.6}
    return rng.normal(size=ROWS).astype(np.float32), y, rng.integers(1, 4, ROWS).astype(float)


@pytest.fixture
def patients(rng):
    X = rng.normal(size=(500, 3)).astype(np.float32)
    failure, censoring = rng.exponential(np.exp(-X[:, 0] * X[:, 1])), rng.exponential(2, len(X))
    return X, {"time": np.minimum(failure, censoring), "event": failure < censoring}


@pytest.mark.parametrize("program", ["auto", "gpu"])
def test_derivatives_follow_the_partial_likelihood_with_ties_and_weights(case, program):
    margin, y, weight = case
    with jax.enable_x64():
        whole = partial_likelihood
        loss, slope, hessian = (
            np.asarray(jax.jit(function)(margin.astype(float), y, weight))
            for function in (whole, jax.grad(whole), jax.hessian(whole))
        )
    with jaxobj.use_kernel(program):
        g, h = cox.derivatives(margin, y, sample_weight=weight)
        assert_allclose(cox.loss(margin, y, sample_weight=weight), loss / weight.sum(), rtol=1e-5)
    assert_allclose(g, slope, atol=1e-5)
    assert np.linalg.eigvalsh(np.diag(np.asarray(h)) - hessian).min() > -1e-5
    assert h.sum() < 1.15 * np.trace(hessian)  # it is a bound, and not a loose one


def test_the_loss_differentiates_with_traced_times(case):
    margin, y, weight = case
    slope = jax.jit(jax.grad(lambda m, y: cox.loss(m, y, sample_weight=weight)))(margin, y)
    g, _ = cox.derivatives(margin, y, sample_weight=weight)
    assert_allclose(slope * weight.sum(), g, atol=1e-5)


def test_a_weight_counts_copies_of_a_row(case):
    margin, y, weight = case
    weight[:5], y["time"][0], margin[1], margin[2] = 0, np.nan, np.nan, 1e30
    copies = np.repeat(np.arange(ROWS), weight.astype(int))
    repeated = cox.derivatives(margin[copies], pd.DataFrame(y).iloc[copies])
    for ours, theirs in zip(
        cox.derivatives(margin, y, sample_weight=weight), repeated, strict=True
    ):
        assert_allclose(ours, np.bincount(copies, theirs), atol=1e-5)


def test_no_events_give_zeros(case):
    margin, y, weight = case
    y["event"][:] = False
    assert_array_equal(cox.derivatives(margin, y, sample_weight=weight), 0)
    assert cox.loss(margin, y, sample_weight=weight) == 0
    assert not cox.check(y).ok


def test_margins_far_from_zero_and_from_each_other_stay_accurate(case):
    _, y, weight = case
    margin = (1000 - 20 * y["time"]).astype(np.float32)
    with jax.enable_x64():
        slope = np.asarray(jax.jit(jax.grad(partial_likelihood))(margin.astype(float), y, weight))
    assert_allclose(cox.derivatives(margin, y, sample_weight=weight)[0], slope, atol=2e-4)


def test_a_million_timestamps_stay_apart_and_their_sums_exact(rng):
    order = rng.permutation(10**6)
    _, h = cox.derivatives(np.zeros(10**6), {"time": 1.7e9 + order, "event": np.ones(10**6)})
    assert_allclose(h, np.cumsum(1 / np.arange(10**6, 0, -1))[order], rtol=1e-5)


def test_times_changed_in_place_are_sorted_again(case):
    margin, y, weight = case
    cox.loss(margin, y, sample_weight=weight)
    y["time"][:] = 14 - y["time"]
    expected = jax.jit(partial_likelihood)(margin, y, weight) / weight.sum()
    assert_allclose(cox.loss(margin, y, sample_weight=weight), expected, rtol=1e-5)


def test_a_fit_is_as_good_as_xgboosts_and_survives_saving(patients, tmp_path):
    X, y = patients
    model = jaxobj.fit("cox", X, y, rounds=30, max_depth=3)
    data = xgboost.DMatrix(X, np.where(y["event"], y["time"], -y["time"]))
    options = {"objective": "survival:cox", "eta": 0.1, "max_depth": 3, "nthread": 1}
    theirs = xgboost.train(options, data, 30).predict(data, output_margin=True)
    likelihood = jax.jit(partial_likelihood)
    ours = likelihood(model.margin(X), y, np.ones(len(X))) / len(X)
    assert_allclose(model.history.train[-1], ours, rtol=1e-5)
    assert ours < likelihood(theirs, y, np.ones(len(X))) / len(X) + 0.01
    model.save(tmp_path / "model")
    for copy in (jaxobj.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_allclose(copy.predict(X), np.exp(model.margin(X)), rtol=1e-6)


def test_a_fit_differentiates_through_the_baseline(patients):
    X, y = patients
    binned = jaxobj.bin_features(X[:, :2] > 0)  # so that no small change moves a split

    @jax.jit
    @jax.value_and_grad
    def final_loss(rate):
        model = jaxobj.fit(cox, binned, y, rounds=3, max_depth=2, learning_rate=rate)
        return model.history.train[-1]

    difference = (final_loss(0.31)[0] - final_loss(0.29)[0]) / 0.02
    assert_allclose(final_loss(0.3)[1], difference, rtol=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y["time"], "exactly the columns"),
        (lambda y: {**y, "stratum": y["event"]}, "exactly the columns"),
        (lambda y: {**y, "time": y["time"][:, None]}, "one value for each row"),
        (lambda y: {**y, "time": y["time"][1:]}, "rows, but"),
        (lambda y: {**y, "time": np.where(np.arange(ROWS) == 7, np.nan, y["time"])}, "NaN.*row 7"),
        (lambda y: {**y, "event": y["event"] + 1}, "range of labels"),
    ],
)
def test_bad_labels_are_named(case, change, message):
    margin, y, weight = case
    with pytest.raises(ValueError, match=message):
        cox.loss(margin, change(y), sample_weight=weight)


def test_the_intercept_is_zero_and_there_is_one_output(case):
    margin, y, _ = case
    assert cox.intercept(y) == 0
    with pytest.raises(ValueError, match="one output"):
        cox.derivatives(jnp.stack([margin, margin], 1), y)
    with pytest.raises(ValueError, match="one output"):
        cox.with_options(outputs=2)
