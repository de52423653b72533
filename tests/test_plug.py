"""A loss as machine code gives what XLA gives, and what float64 gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.scipy import special
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj
from jaxobj import losses
from jaxobj.data.rows import Rows
from jaxobj.objectives.objective import unwrapped
from jaxobj.objectives.plugged import plugged
from jaxobj.objectives.rowwise import RowLoss

X, y = reference.table()
EDGES = np.float32([0, -0.0, 1, -1, 1e-30, 88.7, 89, -87, -200, 3e38, np.inf, -np.inf, np.nan])


def both_ways(loss, margin, labels):
    objective, rows = jaxobj.objective(loss), Rows(labels)
    own = plugged(unwrapped(objective).identified(rows, ()), rows)
    assert own.function is plugged
    evaluate = jax.jit(RowLoss.evaluate)
    return [np.stack(evaluate(x, margin, rows)) for x in (own, unwrapped(objective))]


@pytest.mark.parametrize("name", ["exp", "log", "log1p"])
def test_elementary_functions_are_within_three_units_of_rounding(name, rng):
    sizes = np.r_[np.exp(rng.uniform(-80, 80, 10**4)), rng.uniform(0, 88, 10**4), rng.random(10**4)]
    x = np.r_[sizes, -sizes, EDGES].astype(np.float32)
    found, _ = both_ways(lambda m, y: getattr(jnp, name)(m), x, x)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(float)).astype(np.float32)
    assert_allclose(found[0], expected, rtol=3 * 2.0**-23, atol=2e-38)


ARITHMETIC = {
    "order": lambda m, y: jnp.maximum(m, y) - 2 * jnp.minimum(y, m) + jnp.clip(m, -1, 1),
    "signs": lambda m, y: jnp.sign(y) * abs(m) + (m != y) + jnp.isfinite(m) * jnp.ceil(y),
    "logic": lambda m, y: jnp.where((m > 0) & ~(y <= 0) | ((m >= y) ^ (y == 0)), m**3, m**-2),
    "integers": lambda m, y: m * (1 - 2 * y.astype(int) + jnp.maximum(-(y > 0).astype(int), -3)),
    "masks": lambda m, y: m * (y > 0) + m * ((y > 0) * 1.0 * jnp.log(y)),
    "roots": lambda m, y: jnp.sqrt(abs(m)) + jax.lax.rsqrt(1 + jnp.square(y)) + abs(m) ** 1.5,
    "rounding": lambda m, y: m * (jnp.round(y + 1.5) + 3 * jax.lax.round(y + 1.5)) + jnp.exp2(m),
    "links": lambda m, y: jax.nn.sigmoid(m) + jnp.tanh(m) * jnp.arctan(y) + special.erf(m),
}


@pytest.mark.parametrize("is_wide", [False, True])
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_equals_xlas(name, is_wide, rng):
    points = np.r_[rng.normal(size=20), 0, 1, -1, np.inf, np.nan]
    with jax.enable_x64(is_wide):
        margin, labels = (
            x.ravel().astype(jnp.result_type(float)) for x in np.meshgrid(points, points)
        )
        found, expected = both_ways(ARITHMETIC[name], margin, labels)
    tolerance = 1e-12 if is_wide else 1e-5
    assert_allclose(found[0], expected[0], rtol=tolerance, atol=tolerance)
    is_finite = np.isfinite(margin + labels) & (margin != 0)
    assert_allclose(*(x[:, is_finite] for x in (found, expected)), tolerance, tolerance)


CATALOGUE = """absolute expectile focal gamma hinge huber log_cosh logistic poisson pseudo_huber
quantile squared_error squared_log tweedie"""


@pytest.mark.parametrize("name", CATALOGUE.split())
def test_the_catalogue_equals_xlas(name, rng):
    labels = rng.integers(0, 2, 100, np.int32) + (name == "gamma")
    found, expected = both_ways(getattr(losses, name), jnp.linspace(-0.9, 9, 100), labels)
    assert_allclose(found, expected, rtol=2e-5, atol=2e-6)


def test_a_new_loss_or_depth_compiles_no_program(compilations):
    def fit(loss, **options):
        return jaxobj.fit(loss, X, y, rounds=5, validation=(X[:100], y[:100]), **options)

    fit("absolute", max_depth=6)
    compilations.clear()
    model = fit(lambda m, y: jnp.log1p((m - y) ** 2), max_depth=3)
    assert not compilations
    with jaxobj.use_kernel("xla"):
        expected = fit(model.objective, max_depth=3)
    assert_array_equal(model.trees.threshold, expected.trees.threshold)
    assert_allclose(model.trees.value, expected.trees.value, atol=1e-4)
    assert model.trees.depth == 3


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, y: jax.nn.logsumexp(jnp.stack([m - y, y - m])),
        lambda m, y: jax.lax.cond(m > y, jnp.square, jnp.abs, m - y),
        lambda m, y: m**2 + jax.lax.mul(y.astype(int), y.astype(int), out_dtype=jnp.float32),
        lambda m, y: (m - jnp.arange(3.0)[y.astype(int)]) ** 2,
    ],
)
def test_more_than_arithmetic_is_left_to_xla(loss):
    objective = unwrapped(jaxobj.objective(loss)).identified(Rows(y), ())
    assert plugged(objective, Rows(y)) is objective
