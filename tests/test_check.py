import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxobj

y = np.r_[np.random.default_rng(0).lognormal(size=99), 0]


def test_a_sound_loss_is_cleared():
    report = jaxobj.losses.poisson.check(y)
    assert report.ok
    assert (report.step, report.zero_curvature, report.negative_curvature) == ("newton", 0, 0)
    assert "poisson() on 100 rows" in str(report)


def test_kinks_and_concavity_are_measured_and_are_no_problem():
    kinked = jaxobj.objective(lambda m, y: abs(m - y)).check(y)
    assert (kinked.ok, kinked.step, kinked.zero_curvature) == (True, "search", 1)
    cauchy = jaxobj.objective(lambda m, y: jnp.log1p((m - y) ** 2)).check(y, margin=np.zeros(100))
    assert cauchy.ok
    assert cauchy.negative_curvature == pytest.approx(np.mean(y > 1))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (
            lambda m, y: jnp.where(y > 0, (m - jnp.log(y)) ** 2, 0),
            r"gradient is not finite.* row 99.*`where`",
        ),
        (lambda m, y: (m - jnp.log(y)) ** 2, "loss is not finite.* row 99"),
        (lambda m, y: 1.0 * (m > y), "no gradient"),
        (lambda m, y: (m - y) * jax.lax.stop_gradient(m - y), "disagrees with finite differences"),
    ],
)
def test_problems_are_named(loss, message):
    report = jaxobj.objective(loss).check(y)
    assert not report.ok
    assert re.search(message, str(report))
