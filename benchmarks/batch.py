"""Losses of the whole batch, and learnt parameters, beside the plain losses that they replace."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxobj
from benchmarks.boosting import classes, ours
from benchmarks.datasets import held_out, real, synthetic
from benchmarks.harness import duration, race_rounds, row, table, versus

fit = functools.partial(jaxobj.fit, progress=False)


@jaxobj.batchwise
def correlation(margin, y):
    return -jnp.corrcoef(margin, y)[0, 1]


@jaxobj.batchwise
def soft_f1(margin, y):
    p = jax.nn.sigmoid(margin)
    return 1 - 2 * (p * y).sum() / (p.sum() + y.sum())


def mean_of(loss):
    return jaxobj.batchwise(lambda margin, y: loss(margin, y).mean())


def absolute(margin, y):
    return abs(margin - y)


def normal(margin, y, *, log_scale=0.0):
    return log_scale + ((y - margin) * jnp.exp(-log_scale)) ** 2 / 2


def quality():
    columns = "Correlation", "Squared error's", "F1", "Logistic loss's"
    table("Held-out scores; F1 is for the top 15% of labels", "Data", *columns)
    tables = {name: real(name) for name in ("concrete", "ames", "visits", "diamonds")}
    for name, data in {"synthetic": synthetic(6000, 8), **tables}.items():
        X, y, X_new, y_new = held_out(*data)
        margins = [
            fit(loss, X, y, rounds=100).margin(X_new) for loss in (correlation, "squared_error")
        ]
        scores = [np.corrcoef(margin, y_new)[0, 1] for margin in margins]
        top, is_top = (labels > np.quantile(y, 0.85) for labels in (y, y_new))
        for loss in (soft_f1, "logistic"):
            said = np.asarray(fit(loss, X, top, rounds=100).margin(X_new)) > 0
            scores.append(2 * (said & is_top).sum() / (said.sum() + is_top.sum()))
        row(name, *(f"{score:.3f}" for score in scores))


def rounds():
    table("One round", "Work", "Ours", "The plain loss", "Ratio", "First call")
    logistic = optax.sigmoid_binary_cross_entropy
    for rows in (32_000, 500_000):
        numbers, labels = synthetic(rows, 20), classes(rows, 20)
        for work, loss, plain, data, options in (
            ("a mean of logistic losses", mean_of(logistic), logistic, labels, {}),
            ("a mean of absolute errors", mean_of(absolute), absolute, numbers, {}),
            ("correlation", correlation, "squared_error", numbers, {}),
            ("a learnt scale", normal, normal, numbers, dict(learn=["log_scale"])),
        ):
            trainers = {"ours": ours(loss, *data, **options), "plain": ours(plain, *data)}
            times = race_rounds(trainers, 20)
            row(f"{rows:,} × 20, {work}", *versus(times), duration(times["ours"].first))


def main():
    quality()
    rounds()
