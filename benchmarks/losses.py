"""Held-out loss of plain functions, beside the best that any built-in loss of a peer reaches."""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr, xlogy

import jaxobj
from benchmarks import peers
from benchmarks.datasets import held_out, real
from benchmarks.harness import duration, optional, race, row, table
from benchmarks.peers import lightgbm, xgboost


def pinball(m, y):
    return jnp.maximum(0.9 * (y - m), -0.1 * (y - m))


def huber(m, y):
    return jnp.where(abs(m - y) < 1, (m - y) ** 2 / 2, abs(m - y) - 0.5)


def tweedie(m, y):
    return 2 * jnp.exp(m / 2) + 2 * y * jnp.exp(-m / 2) - 4 * jnp.sqrt(y)


def aft(m, y):
    z = jnp.log(y[0]) - m
    return jnp.where(y[1] == y[0], z**2 / 2, -log_ndtr(-z))


# name: the loss, the kind of labels, XGBoost's options and LightGBM's
BUILT_IN = {
    "squared": (lambda m, y: (m - y) ** 2 / 2, "real", "reg:squarederror", "l2"),
    "absolute": (lambda m, y: abs(m - y), "real", "reg:absoluteerror", "l1"),
    "quantile 0.9": (
        pinball,
        "real",
        dict(objective="reg:quantileerror", quantile_alpha=0.9),
        dict(objective="quantile", alpha=0.9),
    ),
    "Huber": (huber, "real", None, dict(objective="huber", alpha=1)),
    "pseudo-Huber": (
        lambda m, y: jnp.sqrt(1 + (m - y) ** 2) - 1,
        "real",
        "reg:pseudohubererror",
        None,
    ),
    "fair": (lambda m, y: abs(m - y) - jnp.log1p(abs(m - y)), "real", None, "fair"),
    "relative": (lambda m, y: abs(m - y) / y, "positive", None, "mape"),
    "squared log": (
        lambda m, y: (jnp.log1p(m) - jnp.log1p(y)) ** 2 / 2,
        "positive",
        "reg:squaredlogerror",
        None,
    ),
    "Poisson": (
        lambda m, y: jnp.exp(m) - y * m + xlogy(y, y) - y,
        "amount",
        "count:poisson",
        "poisson",
    ),
    "gamma": (lambda m, y: m + y * jnp.exp(-m) - jnp.log(y) - 1, "positive", "reg:gamma", "gamma"),
    "Tweedie": (tweedie, "amount", "reg:tweedie", "tweedie"),
    "logistic": (lambda m, y: jax.nn.softplus(m) - y * m, "binary", "binary:logistic", "binary"),
    "hinge": (lambda m, y: jnp.maximum(0, 1 - (2 * y - 1) * m), "binary", "binary:hinge", None),
    "softmax": (lambda m, y: jax.nn.logsumexp(m) - m[y], "classes", "multi:softprob", "multiclass"),
    "AFT": (aft, "times", "survival:aft", None),
}

CUSTOM = {
    "Cauchy": lambda m, y: jnp.log1p(((m - y) / 300) ** 2),
    "SMAPE": lambda m, y: 2 * abs(m - y) / (abs(m) + abs(y)),
    "asymmetric cost": lambda m, y: jnp.where(m < y, 9 * (y - m), (m - y) + (m - y) ** 2 / 1e4),
    "ε-insensitive": lambda m, y: jnp.maximum(0, abs(m - y) - 200),
    "capped": lambda m, y: jnp.minimum(abs(m - y), 1000),
    "Welsch": lambda m, y: 1 - jnp.exp(-(((m - y) / 500) ** 2)),
    "root error": lambda m, y: jnp.sqrt(abs(m - y) + 1),
    "power 1.5": lambda m, y: abs(m - y) ** 1.5,
    "LINEX": lambda m, y: jnp.exp((m - y) / 2000) - (m - y) / 2000 - 1,
    "lost sale": lambda m, y: 1 - m / y * jax.nn.sigmoid(30 * (1 - m / y)),
}


@functools.cache
def data_sets(kind):
    """Three real data sets whose labels are of one kind."""
    diamonds, visits, credit = real("diamonds"), real("visits"), real("credit")
    flights = tuple(part[:60_000] for part in real("flights"))
    flights = flights[0].drop(columns="tailnum"), flights[1]
    if kind == "real":
        return {"diamonds": diamonds, "flights": flights, "visits": visits}
    if kind in ("positive", "amount"):
        return {
            "diamonds": diamonds,
            "ames": real("ames"),
            "visits": (visits[0], visits[1] + (kind == "positive")),
        }
    if kind == "binary":
        return {
            "credit": credit,
            "flights": (flights[0], (flights[1] > 15) * 1.0),
            "visits": (visits[0], (visits[1] > 0) * 1.0),
        }
    if kind == "classes":
        cut = diamonds[0].drop(columns="cut"), diamonds[0].cut.cat.codes.to_numpy(int)
        letter = real("letter")
        return {
            "diamonds": cut,
            "letter": (letter[0], letter[1].astype(int)),
            "visits": (visits[0], np.minimum(visits[1], 3).astype(int)),
        }
    patients, days = real("flchain")
    times = {"flchain": (patients.drop(columns="death"), days + 1, patients.death == 0)}
    for name, (X, y) in (
        ("diamonds", diamonds),
        ("ames", real("ames")),
    ):  # the dearest are censored
        times[name] = X, np.minimum(y, np.quantile(y, 0.8)), y > np.quantile(y, 0.8)
    return {
        name: (X, np.c_[t, np.where(is_open, np.inf, t)]) for name, (X, t, is_open) in times.items()
    }


def as_options(options, y, kind):
    options = {"objective": options} if isinstance(options, str) else options
    return options | {"num_class": int(y.max()) + 1} if kind == "classes" else options


# The losses whose margin is the log of a prediction. Another loss's prediction can stand in for it.
_IN_LOGS = ("Poisson", "gamma", "Tweedie", "AFT")


@functools.cache
def peer_margins(name, kind, data_name):
    """From each peer that has the built-in `name`, on data whose labels are of a `kind`."""
    X, y, X_test, _ = held_out(*data_sets(kind)[data_name])
    *_, for_xgboost, for_lightgbm = BUILT_IN[name]
    found = {}
    if xgboost and for_xgboost:
        bounds = kind == "times" and dict(label_lower_bound=y[:, 0], label_upper_bound=y[:, 1])
        params = peers.xgboost_params(**as_options(for_xgboost, y, kind))
        booster = xgboost.train(params, peers.xgboost_data(X, **(bounds or dict(y=y))), 100)
        found["XGBoost"] = booster.inplace_predict(X_test, predict_type="margin")
    if lightgbm and for_lightgbm:
        # LightGBM's own limits on a leaf serve it better here than XGBoost's do.
        params = dict(max_depth=6, num_leaves=64, learning_rate=0.1, verbose=-1)
        params |= as_options(for_lightgbm, y, kind)
        booster = lightgbm.train(params, lightgbm.Dataset(X, y), 100)
        found["LightGBM"] = booster.predict(X_test, raw_score=True)
    return found


def rival_margins(name, kind, data_name):
    """Those of every built-in that takes these labels, as margins of the loss `name`."""
    least = data_sets(kind)[data_name][1].min()
    takes = {"real": True, "amount": least >= 0, "positive": least > 0}
    for other, (_, needs, *_) in BUILT_IN.items():
        if takes.get(needs) if kind in takes else needs == kind:
            for peer, margin in peer_margins(other, kind, data_name).items():
                with np.errstate(all="ignore"):
                    predicted = np.exp(margin) if other in _IN_LOGS else margin
                    yield f"{peer}'s {other}", np.log(predicted) if name in _IN_LOGS else predicted


def mean_loss(loss, margin, y):
    return float(jnp.mean(jax.vmap(loss)(jnp.asarray(margin), jnp.asarray(y))))


def objective_for(loss, kind, y):
    if kind == "times":  # an open interval is a valid label
        return jaxobj.objective(loss, labels=lambda y: y[0] > 0)
    return jaxobj.objective(loss, outputs=int(y.max()) + 1 if kind == "classes" else None)


def compare(label, loss, kind, data_name):
    X, y, X_test, y_test = held_out(*data_sets(kind)[data_name])
    objective = objective_for(loss, kind, y)

    def score(**options):
        model = jaxobj.fit(objective, X, y, progress=False, **options)
        return mean_loss(loss, model.margin(X_test), y_test)

    ours = score(rounds=100, max_depth=6)
    best, rival = min(
        (np.nan_to_num(mean_loss(loss, margin, y_test), nan=np.inf), rival)
        for rival, margin in rival_margins(label, kind, data_name)
    )
    gaps = (f"{own / best - 1:+.1%}" for own in (ours, score()))
    row(label, data_name, f"{best:.4g} ({rival})", *gaps)


COLUMNS = ("Loss", "Data", "The best built-in", "Ours, with the same trees", "Ours, by default")


def built_in():
    table("Losses that a peer has", *COLUMNS)
    for name, (loss, kind, *_) in BUILT_IN.items():
        for data_name in data_sets(kind):
            compare(name, loss, kind, data_name)


def custom():
    table("Losses that no peer has", *COLUMNS)
    for name, loss in CUSTOM.items():
        compare(name, loss, "real", "diamonds")


def scales():
    table(
        "Change in the held-out loss, in its original units",
        "Loss",
        "Loss × 10⁻⁶",
        "Loss × 10⁶",
        "Labels × 10⁴",
    )
    for name, undo in (
        ("squared", np.divide),
        ("absolute", np.divide),
        ("quantile 0.9", np.divide),
        ("Poisson", None),
        ("gamma", None),
        ("logistic", False),
    ):
        loss, kind = BUILT_IN[name][:2]
        X, y, X_test, y_test = held_out(*next(iter(data_sets(kind).values())))
        scaled = jaxobj.objective(lambda m, y, factor=1.0, loss=loss: factor * loss(m, y))

        def score(
            factor,
            stretch,
            scaled=scaled,
            X=X,
            y=y,
            X_test=X_test,
            y_test=y_test,
            undo=undo,
            loss=loss,
        ):
            margin = jaxobj.fit(
                scaled.with_params(factor=factor), X, y * stretch, progress=False
            ).margin(X_test)
            return mean_loss(
                loss, undo(margin, stretch) if undo else margin - np.log(stretch), y_test
            )

        cases = [(1e-6, 1), (1e6, 1), (1, 1e4)][: 2 if undo is False else 3]
        base = score(1, 1)
        row(name, *[f"{score(*case) / base - 1:+.1%}" for case in cases], *["–"] * (undo is False))


def quantiles():
    table(
        "The 0.9 quantile: held-out coverage, and the loss relative to LightGBM's",
        *("Rows", "jaxobj", "Without the level", "LightGBM", "Loss", "Without the level"),
    )
    peer = optional("lightgbm").LGBMRegressor(objective="quantile", alpha=0.9, verbose=-1)
    fit = functools.partial(jaxobj.fit, pinball, progress=False)
    for rows in (300, 2000, 12_000):
        results = []
        for name, turn in itertools.product(("diamonds", "flights", "visits"), range(3)):
            X, y = real(name)
            old, new = np.split(np.random.default_rng(turn).permutation(len(y))[:19_000], [rows])
            model = fit(X.iloc[old], y[old])
            pace = {"rounds": model.rounds, "learning_rate": model.rounds / 2500}
            models = model, fit(X.iloc[old], y[old], **pace), peer.fit(X.iloc[old], y[old])
            bounds = [own.predict(X.iloc[new]) for own in models]
            *ours, theirs = (mean_loss(pinball, bound, y[new]) for bound in bounds)
            results.append([*(np.mean(y[new] <= b) for b in bounds), *np.divide(ours, theirs) - 1])
        means = np.mean(results, 0)
        row(f"{rows:,}", *(f"{x:.1%}" for x in means[:3]), *(f"{x:+.1%}" for x in means[3:]))


def distributions():
    table("The normal likelihood on diamond prices", "Library", "Held-out loss", "Time")
    X, y, X_test, y_test = held_out(*real("diamonds"))
    X, X_test = (
        frame.apply(lambda c: c.cat.codes if c.dtype == "category" else c).to_numpy(float)
        for frame in (X, X_test)
    )
    fit = functools.partial(jaxobj.fit, "normal", X, y, progress=False)
    times = race({"ours": fit}, repeats=1)["ours"]
    score = jaxobj.losses.normal.loss(fit().margin(X_test), y_test)
    row(
        "jaxobj, defaults",
        f"{score:.3f}",
        f"{duration(times.later)} ({duration(times.first)} with compilation)",
    )
    if ngboost := optional("ngboost"):
        started = time.perf_counter()
        model = ngboost.NGBRegressor(verbose=False, random_state=0).fit(X, y)
        elapsed = time.perf_counter() - started
        row(
            "NGBoost, defaults",
            f"{-model.pred_dist(X_test).logpdf(y_test).mean():.3f}",
            duration(elapsed),
        )
    upper = jaxobj.fit(pinball, X, y, progress=False).predict(X_test)
    print(f"\nThe 0.9 quantile covers {np.mean(y_test <= upper):.1%} of the held-out prices.")


def main():
    built_in()
    custom()
    scales()
    quantiles()
    distributions()
