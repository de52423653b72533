"""Losses that researchers bring, with default options, judged on held-out rows."""

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import pytest
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_diabetes

import jaxobj
from jaxobj import losses

ROWS = 4000
X = np.random.default_rng(0).normal(size=(2 * ROWS, 6)).astype(np.float32)
NOISE = np.random.default_rng(1).normal(size=2 * ROWS).astype(np.float32)
OLD, NEW = np.s_[:ROWS], np.s_[ROWS:]
BINNED = jaxobj.bin_features(X[OLD])


def part(y, rows):
    return jax.tree.map(lambda column: column[rows], y)


def fit(objective, y, **options):
    return jaxobj.fit(objective, BINNED, part(y, OLD), **options)


def held_out(model, y, **options):
    return float(model.objective.loss(model.margin(X[NEW], **options), part(y, NEW)))


def cover(prediction, y):
    return np.mean(abs(y - prediction["loc"]) < 1.645 * prediction["scale"])


def test_a_normal_likelihood_keeps_its_scale():
    y = X[:, 0] + NOISE
    model = fit("normal", y)
    assert held_out(model, y) < 1.47
    assert 0.85 < cover(model.predict(X[NEW]), y[NEW]) < 0.94
    assert "a fifth of the rows" in str(losses.normal.check(y))


def test_copies_of_a_row_are_held_back_together_but_a_cell_of_a_table_is_not():
    def trained(table, y):
        return jaxobj.fit("normal", table[OLD], y[OLD])

    y, copies = X[:, 0] + NOISE, np.arange(ROWS) % 1000
    assert held_out(trained(X[copies], y[copies]), y) < 1.53
    cells = 1.0 * (X > 0) * (np.arange(6) < 3)
    mean = cells[:, :3] @ [1, 2, 4]
    predicted = trained(cells, np.round(mean + NOISE)).predict(cells)["loc"]
    assert abs(predicted - mean).max() < 0.2


def test_a_normal_likelihood_beats_a_constant_on_a_small_real_table():
    table, y = load_diabetes(return_X_y=True)
    scores = []
    for fold in range(4):
        is_new = np.arange(len(y)) % 4 == fold
        model = jaxobj.fit("normal", table, y, sample_weight=~is_new)
        margins = (model.margin(table, rounds=rounds) for rounds in (0, None))
        constant, ours = (losses.normal.loss(m, y, sample_weight=is_new) for m in margins)
        assert ours < constant
        scores.append(cover(model.predict(table[is_new]), y[is_new]))
    assert 0.85 < np.mean(scores) < 0.94


def test_a_users_own_likelihood_keeps_its_scale_wherever_that_sits(rng):
    @jaxobj.objective(outputs=2)
    def laplace(margin, y):
        scale = jax.nn.softplus(margin[0])
        return jnp.log(2 * scale) + abs(y - margin[1]) / scale

    y = X[:, 0] + rng.laplace(size=len(X))
    assert held_out(fit(laplace, y), y) < 1.02 * np.mean(np.log(2) + abs(y - X[:, 0])[NEW])


@pytest.mark.slow
def test_a_likelihood_with_a_thin_tail_beats_a_constant_on_few_rows(rng):
    @jaxobj.objective(outputs=2)
    def weibull(margin, y):
        z = jnp.exp(margin[1]) * (jnp.log(y) - margin[0])
        return jnp.exp(z) - z - margin[1]

    y = np.exp(X[:, 0] + X[:, 1] * X[:, 2] / 3 + NOISE / 3)
    for part in np.arange(ROWS).reshape(8, -1):
        model = jaxobj.fit(weibull, X[part], y[part])
        assert held_out(model, y) < held_out(model, y, rounds=0)


def test_mostly_zero_amounts_are_fitted_better_than_by_lightgbm_in_any_currency(rng):
    claims = rng.poisson(0.2 * np.exp(X[:, 0]))
    y = 1e3 * rng.gamma(claims + 1e-9) * (claims > 0)
    params = dict(objective="tweedie", verbose=-1, num_threads=1)
    peer = lightgbm.train(params, lightgbm.Dataset(X[OLD], y[OLD]))
    ours = held_out(fit("tweedie", y), y)
    assert ours < losses.tweedie.loss(peer.predict(X[NEW], raw_score=True), y[NEW])
    assert_allclose(held_out(fit("tweedie", 1e4 * y), 1e4 * y), 100 * ours, rtol=0.02)


@pytest.mark.slow
def test_a_mixture_leaves_its_saddle(rng):
    @jaxobj.objective(outputs=5)
    def mixture(margin, y):
        shares = jax.nn.log_softmax(jnp.append(margin[4], 0))
        return -jax.nn.logsumexp(shares + norm.logpdf(y, margin[:2], jnp.exp(margin[2:4])))

    y = np.where(rng.random(len(X)) < 0.5, 2 + X[:, 0], X[:, 1] - 2) + NOISE / 2
    ours, picked = (
        fit(mixture.with_options(start=at), y, rounds=100) for at in (0, [-2, 2, 0, 0, 0])
    )
    assert held_out(ours, y) < 1.02 * held_out(picked, y)
    assert held_out(ours, y) < held_out(fit("normal", y), y) - 0.25
    for unit in (1e-4, 5e4):
        rescaled = held_out(fit(mixture, unit * y, rounds=100), unit * y) - np.log(unit)
        assert_allclose(rescaled, held_out(ours, y), rtol=0.02)


def test_a_cost_that_levels_off_is_as_good_as_a_thresholded_logistic_model(rng):
    @jaxobj.objective
    def cost(margin, y, *, miss=1.0):
        p = jax.nn.sigmoid(margin)
        return miss * y * (1 - p) + (1 - y) * p

    y = 1.0 * (rng.logistic(size=len(X)) < 2 * X[:, 0] + X[:, 1] * X[:, 2] - 1)
    probability = fit("logistic", y).predict(X[NEW])
    for miss in (1.0, 5.0):
        objective = cost.with_params(miss=miss)
        decisions = np.where(probability > 1 / (1 + miss), 99, -99)
        # The rival knows the probabilities' true form, and its decisions are not smoothed.
        assert held_out(fit(objective, y, rounds=100), y) < 1.15 * objective.loss(decisions, y[NEW])


@pytest.mark.slow
def test_an_expected_cost_over_actions_starts_where_each_has_a_slope(rng):
    objective = jaxobj.objective(lambda m, y: jax.nn.softmax(m) @ y, outputs=3)
    classes = (2 * (X[:, :3] - [0, 0, 1]) + rng.gumbel(size=(len(X), 3))).argmax(1)
    for costs in ([[0, 1, 1], [2, 0, 1], [5, 3, 0]], [[0, 1, 4], [1, 0, 1], [10, 3, 0]]):
        y = np.array(costs, float)[classes]
        assert held_out(fit(objective, y), y) < 0.75 * y[NEW].mean(0).min()


@pytest.mark.slow
def test_a_scale_that_lies_along_two_outputs(rng):
    @jaxobj.objective(outputs=2)
    def beta(margin, y):
        a, b = jnp.exp(margin)
        constant = gammaln(a) + gammaln(b) - gammaln(a + b)
        return constant - (a - 1) * jnp.log(y) - (b - 1) * jnp.log1p(-y)

    shapes = 5 * jax.nn.sigmoid(np.c_[X[:, 0], -X[:, 0]])
    y = rng.beta(*shapes.T).clip(1e-5, 1 - 1e-5)
    assert held_out(fit(beta, y), y) < beta.loss(np.log(shapes[NEW]), y[NEW]) + 0.1


def test_a_best_constant_at_infinity_trains():
    is_high = X[:, 0] > 0
    labels = fit("logistic", np.c_[is_high, np.zeros(len(X))]).predict(X[NEW])
    assert np.mean((labels[:, 0] > 0.5) == is_high[NEW]) > 0.99
    assert 0 < labels[:, 1].max() < 1e-5
    classes = fit("softmax", 2 * is_high)
    assert abs(classes.intercept).max() < 30
    assert held_out(classes, 2 * is_high) < 0.02
    counts = fit("poisson", np.zeros(len(X)), learning_rate=2.0)  # far enough to underflow
    assert 0 < counts.predict(X[NEW]).max() < 1e-5


def test_outliers_change_nothing_under_absolute_error():
    y = X[:, 0] + NOISE / 10
    expected = held_out(fit("absolute", y), y)
    for rows in (np.s_[4], np.s_[ROWS // 2], np.s_[:40]):
        spoilt = y.copy()
        spoilt[rows] = 1e11
        assert_allclose(held_out(fit("absolute", spoilt), y), expected, rtol=0.02)


@pytest.mark.parametrize("level", [1, 3])
def test_narrow_extreme_noise_on_monthly_intervals(rng, level):
    truth = level + X[:, 0]
    months = np.floor(np.exp(truth + 0.1 * np.log(rng.exponential(size=len(X)))))
    y, objective = np.c_[months, months + 1], losses.aft.with_params(noise="extreme", scale=0.1)
    # The trees' steps cost a little beside so narrow a noise, and overfitting gains a little.
    assert_allclose(
        fit(objective, y, rounds=100).history.train[-1], objective.loss(truth, y), atol=0.15
    )


def test_extreme_quantiles_cover_better_than_lightgbms():
    y = X[:, 0] + NOISE
    for tau in (0.01, 0.99):
        params = dict(objective="quantile", alpha=tau, max_depth=6, verbose=-1, num_threads=1)
        peer = lightgbm.train(params, lightgbm.Dataset(X[OLD], y[OLD]))
        ours = fit(losses.quantile.with_params(tau=tau), y)
        miss, their_miss = (abs(np.mean(y[NEW] < m.predict(X[NEW])) - tau) for m in (ours, peer))
        assert miss < min(their_miss, 0.016)


def test_the_unit_has_no_jump_in_the_loss_or_in_the_weights():
    scaled = jaxobj.objective(lambda m, y, factor=1.0: factor * (m - y) ** 2 / 2)
    y, sizes = X[:, 0] + NOISE, np.geomspace(1e-3, 1e3, 140)

    def root_cover(factor, weight):
        options = dict(rounds=1, max_depth=1, sample_weight=jnp.full(ROWS, weight))
        return fit(scaled.with_params(factor=factor), y, **options).trees.cover[0, 0]

    covers = jax.vmap(root_cover)(np.r_[sizes, 0 * sizes + 1], np.r_[0 * sizes + 1, sizes])
    by_loss, by_weight = np.log(covers / ROWS).reshape(2, -1)
    assert abs(np.diff([by_loss, by_weight])).max() < 0.17  # a size differs from the last by 0.1
    assert_allclose([by_loss[0], by_loss[-1], by_weight[0]], 0, atol=1e-4)
    for pair in ((0.051, 0.049), (1e-5, 1)):
        a, b = (fit(scaled.with_params(factor=factor), y, max_depth=3) for factor in pair)
        assert_allclose(a.margin(X), b.margin(X), atol=1e-3)


def test_cox_trains_with_weights_that_sum_to_one(rng):
    y = {"time": rng.exponential(np.exp(-X[:, 0])), "event": rng.random(len(X)) < 0.7}
    shares, counts = (fit("cox", y, sample_weight=np.full(ROWS, w)) for w in (1 / ROWS, 1))
    assert np.corrcoef(shares.margin(X[NEW]), X[NEW, 0])[0, 1] > 0.9
    assert_allclose(held_out(shares, y), held_out(counts, y), rtol=2e-3)


@pytest.mark.parametrize("name", ["huber", "absolute"])
def test_a_searched_model_is_the_same_resumed_and_without_its_rows_of_weight_zero(rng, name):
    y, is_kept = 3 * X[:, 0] + NOISE, rng.random(ROWS) < 0.7
    resumed = fit(name, y, rounds=20, init=fit(name, y, rounds=10))
    assert_array_equal(resumed.margin(X), fit(name, y, rounds=30).margin(X))
    weighted = jaxobj.fit(name, X[OLD], y[OLD], sample_weight=is_kept, rounds=30)
    removed = jaxobj.fit(name, X[OLD][is_kept], y[OLD][is_kept], rounds=30)
    assert_allclose(weighted.margin(X), removed.margin(X), atol=1e-5)


def test_a_capped_loss_finds_its_label_however_that_is_held():
    y = 10 * X[:, 0] + NOISE / 2
    bare = held_out(fit(lambda m, y: jnp.minimum(abs(m - y), 1), y), y)
    assert bare < 0.5
    nested = {"cap": np.ones(len(X)), "seen": np.c_[X[:, 1], np.exp(y)]}
    model = fit(lambda m, y: jnp.minimum(abs(m - jnp.log(y["seen"][1])), y["cap"]), nested)
    assert_allclose(held_out(model, nested), bare, rtol=0.02)


def test_a_list_gets_an_intercept_only_if_that_lowers_its_loss():
    @jaxobj.listwise
    def absolute(margin, label, *, where, centring=0.0):
        error = margin - label
        return jnp.sum(abs(error - centring * jnp.mean(error, where=where)), where=where)

    y = {"label": 1e4 + 1e3 * (X[:, 0] + NOISE / 3), "group": np.arange(len(X)) // 8}
    model = fit(absolute, y, max_depth=4)
    assert_allclose(model.intercept, np.median(y["label"][OLD]), rtol=1e-3)
    assert held_out(model, y) < 1.02 * held_out(
        fit("absolute", y["label"], rounds=100, max_depth=4), y["label"]
    )
    assert absolute.with_params(centring=1.0).intercept(y) == 0


def test_a_pair_loss_without_curvature_never_goes_uphill():
    y = {"label": np.digitize(X[:, 0] + NOISE / 2, [-1, 0, 1]), "group": np.arange(len(X)) // 8}
    model = fit(jaxobj.pairwise(lambda lead, _: jax.nn.relu(1 - lead)), y, max_depth=3, rounds=40)
    assert model.step == "search"
    assert np.all(np.diff(model.history.train) <= 1e-6)
    assert np.corrcoef(model.margin(X[NEW]), X[NEW, 0])[0, 1] > 0.97


def test_an_intercept_near_the_edge_of_the_losss_domain(rng):
    y = rng.poisson(0.3, 500)
    identity_link = jaxobj.objective(lambda m, y: m - y * jnp.log(m), start=1.0)
    assert_allclose(identity_link.intercept(y), y.mean(), rtol=1e-4)


def test_a_common_class_is_not_taken_for_a_scale(rng):
    report = losses.softmax.check(rng.choice(3, ROWS, p=[0.98, 0.01, 0.01]))
    assert (report.step, report.holds_back) == ("newton", False)


def test_labels_that_float32_cannot_hold_are_refused_however_they_are_nested():
    y, weight = 1e9 + X[:, 0].astype(float), np.arange(ROWS) > 0
    y[0] = 0
    with pytest.raises(ValueError, match=r"y\['price'\]` varies by"):
        fit(lambda m, y: (m - y["price"]) ** 2, {"price": y}, sample_weight=weight)
