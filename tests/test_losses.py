import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from jaxobj import losses
from jaxobj.objectives.metric import Metric
from jaxobj.objectives.objective import unwrapped

rng = np.random.default_rng(0)
N = 24
REAL, AMOUNT = rng.normal(0, 2, N), rng.poisson(2, N).astype(float)
BIT, CLASS = rng.integers(0, 2, N), np.arange(N) % 3
LOWER = rng.lognormal(size=N) * (np.arange(N) % 4 != 1)
UPPER = np.choose(np.arange(N) % 4, [LOWER, LOWER + 1, LOWER + 2, np.inf])
GAPPY = np.where(rng.random((N, 3)) < 0.3, np.nan, rng.normal(size=(N, 3)))
LEVELS = np.array([0.2, 0.5, 0.7])


def censored(distribution):
    def loss(m, y):
        time = distribution(np.exp(m))
        with np.errstate(divide="ignore"):
            return -np.where(y[0] == y[1], time.logpdf(y[0]), np.log(time.sf(y[0]) - time.sf(y[1])))

    return loss


def ordinal(m, y):
    passes = special.expit(m)
    p = [1 - passes[:, 0], passes[:, 0] * (1 - passes[:, 1]), passes.prod(1)]
    return -np.log(np.choose(y, p))


def focal(m, y):
    p = special.expit((2 * y - 1) * m)
    return -((1 - p) ** 2) * np.log(p)


def negative_binomial(m, y):
    return -stats.nbinom.logpmf(y, np.exp(-m[:, 1]), special.expit(-m.sum(1)))


# The objective, its labels, a row's margin shape, and an independent float64 form.
CASES = [
    (losses.squared_error, REAL, (), lambda m, y: (m - y) ** 2 / 2),
    (losses.absolute, REAL, (), lambda m, y: abs(m - y)),
    (losses.huber.with_params(delta=2), REAL, (), lambda m, y: special.huber(2, m - y)),
    (
        losses.pseudo_huber.with_params(delta=2),
        REAL,
        (),
        lambda m, y: special.pseudo_huber(2, m - y),
    ),
    (losses.log_cosh, REAL, (), lambda m, y: np.log(np.cosh(m - y))),
    (
        losses.quantile.with_params(tau=0.9),
        REAL,
        (),
        lambda m, y: np.maximum(0.9 * (y - m), 0.1 * (m - y)),
    ),
    (
        losses.expectile.with_params(tau=LEVELS),
        REAL,
        (3,),
        lambda m, y: (abs(LEVELS - (m > y[:, None])) * (m - y[:, None]) ** 2).sum(1),
    ),
    (losses.squared_log, AMOUNT, (), lambda m, y: (m - np.log1p(y)) ** 2 / 2),
    (losses.masked_squared_error, GAPPY, (3,), lambda m, y: np.nansum((m - y) ** 2, 1) / 2),
    (losses.poisson, AMOUNT, (), lambda m, y: special.kl_div(y, np.exp(m))),
    (losses.gamma, AMOUNT + 1, (), lambda m, y: m - np.log(y) + y * np.exp(-m) - 1),
    (losses.tweedie, AMOUNT, (), lambda m, y: 2 * (np.exp(m / 4) - y**0.5 * np.exp(-m / 4)) ** 2),
    (losses.logistic, BIT, (), lambda m, y: np.logaddexp(0, m) - y * m),
    (
        losses.multilabel,
        np.c_[BIT, 1 - BIT],
        (2,),
        lambda m, y: (np.logaddexp(0, m) - y * m).sum(1),
    ),
    (losses.focal, BIT, (), focal),
    (losses.hinge, BIT, (), lambda m, y: np.maximum(0, 1 - (2 * y - 1) * m)),
    (losses.softmax, CLASS, (3,), lambda m, y: -special.log_softmax(m, 1)[np.arange(N), y]),
    (losses.ordinal, CLASS, (2,), ordinal),
    (losses.normal, REAL, (2,), lambda m, y: -stats.norm.logpdf(y, m[:, 0], np.exp(m[:, 1]))),
    (losses.student_t, REAL, (2,), lambda m, y: -stats.t.logpdf(y, 4, m[:, 0], np.exp(m[:, 1]))),
    (losses.negative_binomial, AMOUNT**2, (2,), negative_binomial),
    (losses.aft, (LOWER, UPPER), (), censored(lambda s: stats.lognorm(1, scale=s))),
    (
        losses.aft.with_params(noise="logistic", scale=0.5),
        (LOWER, UPPER),
        (),
        censored(lambda s: stats.fisk(2, scale=s)),
    ),
    (
        losses.aft.with_params(noise="extreme"),
        (LOWER, UPPER),
        (),
        censored(lambda s: stats.weibull_min(1, scale=s)),
    ),
]


def test_every_row_wise_loss_is_covered():
    row_wise = {
        name
        for name in losses.__all__
        if not isinstance(own := getattr(losses, name), Metric) and unwrapped(own).is_rowwise
    }
    assert {case[0].name for case in CASES} == row_wise


@pytest.mark.parametrize(
    ("objective", "y", "shape", "expected"), CASES, ids=[case[0].name for case in CASES]
)
def test_losses_and_derivatives_match_finite_differences(objective, y, shape, expected):
    margin = np.random.default_rng(1).normal(size=(N, *shape))
    margin[0] = 0  # where boosting often starts, and where `abs` and `maximum` go wrong
    assert_allclose(objective.loss(margin, y), expected(margin, y).mean(), rtol=1e-5)
    g, h = (x.reshape(N, -1) for x in objective.derivatives(margin, y))
    for output in range(g.shape[1]):
        step = 1e-4 * (np.arange(g.shape[1]) == output).reshape(shape)
        low, middle, high = (expected(margin + s * step, y) for s in (-1, 0, 1))
        assert_allclose(g[:, output], (high - low) / 2e-4, rtol=1e-3, atol=1e-4)
        assert_allclose(h[:, output], (high - 2 * middle + low) / 1e-8, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "curvature"),
    [
        ("absolute", 0),
        ("quantile", 0),
        ("huber", 1),
        ("pseudo_huber", 1),
        ("log_cosh", 1),
        ("expectile", 1),
    ],
)
def test_a_perfect_fit_has_no_slope_and_a_distant_one_is_finite(name, curvature):
    g, h = getattr(losses, name).derivatives([3.0, 1e9], [3.0, 0.0])
    assert (g[0], h[0]) == (0, curvature)
    assert g[1] > 0
    assert h[1] >= 0


@pytest.mark.parametrize("noise", ["normal", "logistic", "extreme"])
def test_censored_times_far_from_the_margin_have_finite_derivatives(noise):
    for margin in (-15.0, 15.0):
        g, h = losses.aft.with_params(noise=noise).derivatives(np.full(N, margin), (LOWER, UPPER))
        assert np.isfinite([g, h]).all()
        assert np.all((g * margin > 0)[(LOWER > 0) & (np.inf > UPPER)])


def test_missing_targets_have_exactly_zero_derivatives():
    for derivative in losses.masked_squared_error.derivatives(np.ones((N, 3)), GAPPY):
        assert_array_equal(derivative == 0, np.isnan(GAPPY))


def test_class_probabilities_agree_with_the_loss():
    for objective, outputs in ((losses.softmax, 3), (losses.ordinal, 2)):
        margin = jax.numpy.asarray(rng.normal(size=(N, outputs)))
        p = objective.prediction(margin)
        assert_allclose(p.sum(1), 1, rtol=1e-6)
        assert_allclose(
            -np.log(p[np.arange(N), CLASS]).mean(), objective.loss(margin, CLASS), rtol=1e-5
        )


@pytest.mark.parametrize(
    ("name", "y"),
    [
        ("logistic", [1, 2]),
        ("hinge", [1, -1]),
        ("focal", [1, 0.5]),
        ("poisson", [1, -1]),
        ("gamma", [1, 0]),
        ("tweedie", [1, -1]),
        ("squared_log", [1, -1]),
        ("softmax", [1, -1]),
        ("ordinal", [1, 0.5]),
        ("negative_binomial", [1, -1]),
        ("aft", ([1, 2], [1, 1])),
    ],
)
def test_labels_out_of_range_name_the_row(name, y):
    with pytest.raises(ValueError, match="range of labels in row 1"):
        getattr(losses, name).intercept(y)
