"""Twelve losses that played no part in designing the step rule, each against its best constant."""

import jax
import jax.numpy as jnp

import jaxobj
from benchmarks.datasets import real
from benchmarks.harness import row, table

TABLES = {"concrete": 500, "diamonds": 50_000}  # rows to train on; the rest are held out


def frechet(m, y):
    z = jnp.exp(m[1]) * (m[0] - jnp.log(y))
    return jnp.exp(z) - z - m[1] + jnp.log(y)


def birnbaum_saunders(m, y):
    half = (jnp.log(y) - m[0]) / 2
    z = 2 * jnp.sinh(half) * jnp.exp(-m[1])
    return z**2 / 2 + m[1] - jnp.logaddexp(half, -half) + jnp.log(y)


def burr(m, y):
    z = jnp.exp(m[1]) * (jnp.log(y) - m[0])
    return (jnp.exp(m[2]) + 1) * jax.nn.softplus(z) - z - m[1] - m[2] + jnp.log(y)


def asymmetric_laplace(m, y):
    above, below = jax.nn.relu(y - m[0]), jax.nn.relu(m[0] - y)
    return jnp.logaddexp(m[1], m[2]) + above * jnp.exp(-m[1]) + below * jnp.exp(-m[2])


def logistic_crps(m, y):
    z = (y - m[0]) * jnp.exp(-m[1])
    return jnp.exp(m[1]) * (z + 2 * jax.nn.softplus(-z) - 1)


def energy_score(m, y):
    return abs(m - y).mean() - abs(m[:, None] - m[None]).mean() / 2


def andrews_wave(m, y, *, spread=1.0):
    return 1 - jnp.cos(jnp.minimum(4 * abs(m - y) / spread, jnp.pi))


def reverse_huber(m, y, *, spread=1.0):
    error = 5 * abs(m - y) / spread
    return jnp.where(error < 1, error, (error**2 + 1) / 2)


# name: the loss and its options
LOSSES = {
    "Fréchet likelihood": (frechet, dict(outputs=2)),
    "Birnbaum-Saunders likelihood": (birnbaum_saunders, dict(outputs=2)),
    "Burr likelihood": (burr, dict(outputs=3)),
    "asymmetric Laplace likelihood": (asymmetric_laplace, dict(outputs=3)),
    "CRPS of a logistic": (logistic_crps, dict(outputs=2)),
    "energy score of three points": (energy_score, dict(outputs=3)),
    "Andrews' wave": (andrews_wave, {}),
    "reverse Huber": (reverse_huber, {}),
    "cubed error": (lambda m, y: abs(m - y) ** 3, {}),
    "squared Hellinger distance": (lambda m, y: (jnp.exp(m / 2) - jnp.sqrt(y)) ** 2, {}),
    "q-error": (lambda m, y: jnp.exp(abs(m - jnp.log(y))), {}),
    "arctangent of the relative error": (lambda m, y: jnp.arctan(abs(m / y - 1)), {}),
}


def scores(loss, options, name):
    """The held-out loss of the model, and of the constant that it started from."""
    (X, y), cut = real(name), TABLES[name]
    objective = jaxobj.objective(loss, **options)
    if "spread" in objective.params:
        objective = objective.with_params(spread=float(y[:cut].std()))
    model = jaxobj.fit(objective, X[:cut], y[:cut], progress=False)
    return [objective.loss(model.margin(X[cut:], rounds=r), y[cut:]) for r in (None, 0)]


def main():
    columns = [f"{what}, {name}" for name in TABLES for what in ("Ours", "Constant")]
    table("Unseen losses", "Loss", *columns)
    for label, (loss, options) in LOSSES.items():
        row(label, *(f"{score:.4g}" for name in TABLES for score in scores(loss, options, name)))
