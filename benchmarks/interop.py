"""The adapters, the export and the estimators, each beside what a user would do without them."""

import functools

import jax.numpy as jnp
import numpy as np

from benchmarks import datasets, harness
from jaxobj import interop

SIZES = (200, 1_000_000)
FEATURES = 28
ROUNDS = 20
QUIET_CATBOOST = {"learning_rate": 0.1, "allow_writing_files": False}


def logistic(margin, y):
    return jnp.logaddexp(0, margin) - y * margin


def by_hand(margin, y):
    p = 1 / (1 + np.exp(-margin))
    return p - y, p * (1 - p)


class ByHandForCatBoost:
    no_jit = True

    def calc_ders_range(self, margin, y, weight):
        return -np.stack(by_hand(margin, y), axis=1)


def native_by_hand(margin, data):
    return by_hand(margin, data.get_label())


def xgboost_runs(xgboost, X, y):
    data = xgboost.QuantileDMatrix(X, y)

    def adapted():
        adapter = interop.XGBoostAdapter(logistic, y)
        xgboost.train(adapter.params, data, ROUNDS, obj=adapter.objective)

    return adapted, lambda: xgboost.train({"base_score": 0}, data, ROUNDS, obj=native_by_hand)


def lightgbm_runs(lightgbm, X, y):
    settings = {"verbosity": -1, "feature_pre_filter": False}

    def train(params, **options):
        lightgbm.train(settings | params, lightgbm.Dataset(X, y), ROUNDS, **options)

    def adapted():
        adapter = interop.LightGBMAdapter(logistic, y)
        train(adapter.params, init_model=adapter.init_model())

    return adapted, lambda: train({"objective": native_by_hand})


def catboost_runs(catboost, X, y):
    def train(params, **options):
        model = catboost.CatBoostRegressor(ROUNDS, **QUIET_CATBOOST, **params)
        model.fit(X, y, verbose=False, **options)

    def adapted():
        adapter = interop.CatBoostAdapter(logistic, y)
        train(adapter.params, init_model=adapter.init_model())

    return adapted, lambda: train({"loss_function": ByHandForCatBoost(), "eval_metric": "RMSE"})


def compare(label, rows, ours, theirs):
    times = harness.race({"ours": ours, "theirs": theirs}, repeats=3)
    ours, theirs = times["ours"], times["theirs"]
    durations = map(harness.duration, (ours.first, ours.later, theirs.later))
    harness.row(label, f"{rows:,}", *durations, f"{ours.later / theirs.later:.2f}")


def adapter_cost(hosts=("xgboost", "lightgbm", "catboost"), sizes=SIZES):
    harness.table(
        f"Logistic loss, {ROUNDS} rounds, {FEATURES} features",
        *("Host", "Rows", "Adapter, first call", "Adapter", "NumPy objective", "Ratio"),
    )
    runs = {"xgboost": xgboost_runs, "lightgbm": lightgbm_runs, "catboost": catboost_runs}
    for name in filter(harness.optional, hosts):
        for rows in sizes:
            X, y = datasets.synthetic(rows, FEATURES)
            compare(name, rows, *runs[name](harness.optional(name), X, (y > 0).astype(np.float32)))


def pinball(margin, y, *, tau):
    return jnp.maximum(tau * (y - margin), (tau - 1) * (y - margin))


def absolute(margin, y):
    return abs(margin - y)


def xgboost_predictions(xgboost, loss, tau, X, y, X_test):
    kinked = {"objective": "reg:quantileerror", "quantile_alpha": tau}
    params = {"eta": 0.1} | (kinked if tau else {"objective": "reg:absoluteerror"})
    builtin = xgboost.train(params, xgboost.DMatrix(X, y), 100)
    adapted = interop.train_xgboost(loss, X, y, params={"eta": 0.1})
    return adapted.inplace_predict(X_test), builtin.inplace_predict(X_test)


def lightgbm_predictions(lightgbm, loss, tau, X, y, X_test):
    params = {"objective": "quantile", "alpha": tau} if tau else {"objective": "l1"}
    builtin = lightgbm.train(params | {"verbosity": -1}, lightgbm.Dataset(X, y), 100)
    return interop.train_lightgbm(loss, X, y).predict(X_test), builtin.predict(X_test)


def catboost_predictions(catboost, loss, tau, X, y, X_test):
    name = f"Quantile:alpha={tau}" if tau else "MAE"
    builtin = catboost.CatBoostRegressor(100, loss_function=name, **QUIET_CATBOOST)
    adapted = interop.train_catboost(loss, X, y, params=QUIET_CATBOOST)
    return adapted.predict(X_test), builtin.fit(X, y, verbose=False).predict(X_test)


def adapter_quality():
    harness.table(
        "Held-out loss on diamonds, 100 rounds at rate 0.1", "Host", "Loss", "Adapter", "Built-in"
    )
    frame, price = datasets.real("diamonds")
    X = frame.apply(lambda c: c.cat.codes if c.dtype == "category" else c).to_numpy(np.float32)
    X, y, X_test, y_test = datasets.held_out(X, price)
    hosts = {
        "xgboost": xgboost_predictions,
        "lightgbm": lightgbm_predictions,
        "catboost": catboost_predictions,
    }
    losses = {
        "absolute": (absolute, None),
        "pinball 0.9": (functools.partial(pinball, tau=0.9), 0.9),
    }
    for name in filter(harness.optional, hosts):
        for title, (loss, tau) in losses.items():
            both = hosts[name](harness.optional(name), loss, tau, X, y, X_test)
            harness.row(name, title, *(f"{loss(margin, y_test).mean():.1f}" for margin in both))


def interfaces(sizes=SIZES):
    from jaxobj.sklearn import BoostedClassifier

    harness.table(
        f"100 trees of depth 6, {FEATURES} features",
        *("Call", "Rows", "jaxobj, first call", "jaxobj", "XGBoost", "Ratio"),
    )
    xgboost = harness.optional("xgboost")
    for rows in sizes if xgboost else ():
        X, y = datasets.synthetic(rows, FEATURES)
        ours = BoostedClassifier(rounds=100, max_depth=6)
        theirs = xgboost.XGBClassifier(learning_rate=0.1, max_depth=6)
        for method, arguments in (("fit", (X, y > 0)), ("predict_proba", (X,))):
            calls = (functools.partial(getattr(m, method), *arguments) for m in (ours, theirs))
            compare(f"classifier `{method}`", rows, *calls)
        reload = functools.partial(
            lambda b: xgboost.Booster(model_file=b.save_raw()), theirs.get_booster()
        )
        compare("`to_xgboost`, against saving and loading", rows, ours.model_.to_xgboost, reload)


def main():
    adapter_cost()
    adapter_quality()
    interfaces()


if __name__ == "__main__":
    main()
