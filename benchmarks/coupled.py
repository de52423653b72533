"""Ranking and Cox against the peers' built-in objectives: held-out quality, and time per round."""

import functools

import numpy as np

import jaxobj
from benchmarks.datasets import real, synthetic
from benchmarks.harness import CORES, duration, optional, race, row, table
from jaxobj import losses

xgboost, lightgbm = optional("xgboost"), optional("lightgbm")
fit = functools.partial(jaxobj.fit, progress=False)
RANKERS = ("lambdarank", "pairwise_logistic", "listwise_softmax")
# The same trees everywhere: depth 6, 256 bins and a learning rate of 0.1.
XGBOOST = {"max_depth": 6, "eta": 0.1, "nthread": CORES}
PAIRS_TO_RANK = 30  # LightGBM's default; XGBoost's is 32, and ours is 10
LIGHTGBM = {"max_depth": 6, "num_leaves": 64, "num_threads": CORES, "verbose": -1}


def xgboost_ranker(X, y, **options):
    data = xgboost.QuantileDMatrix(X, y["label"], qid=y["group"])
    return functools.partial(xgboost.train, {**XGBOOST, "objective": "rank:ndcg", **options}, data)


def lightgbm_ranker(X, y):
    sizes = np.unique(y["group"], return_counts=True)[1]
    data = lightgbm.Dataset(X, y["label"], group=sizes, params=LIGHTGBM)
    return functools.partial(lightgbm.train, {**LIGHTGBM, "objective": "lambdarank"}, data)


def xgboost_cox(X, y):
    # A negative label means censored, so no time may be 0.
    data = xgboost.QuantileDMatrix(X, np.where(y["event"], 1, -1) * (y["time"] + 1))
    return functools.partial(xgboost.train, {**XGBOOST, "objective": "survival:cox"}, data)


def trainer(loss, X, y):
    binned = jaxobj.bin_features(X)
    return lambda rounds: fit(loss, binned, y, rounds=rounds, max_depth=6)


def as_numbers(frame):
    codes = {name: frame[name].cat.codes for name in frame.select_dtypes("category")}
    return frame.assign(**codes).to_numpy(np.float32)


def select(y, rows):
    return {name: column[rows] for name, column in y.items()}


def ranking_scores(fold, rounds):
    frame, rating = real("insteval")
    order = np.argsort(frame["s"].to_numpy(), kind="stable")  # the peers need each query in a run
    X = as_numbers(frame.drop(columns="s"))[order]
    y = select({"label": rating - 1, "group": frame["s"].to_numpy()}, order)
    is_test = y["group"] % 4 == fold
    train, X_test = (X[~is_test], select(y, ~is_test)), X[is_test]
    margins = {f"jaxobj `{name}`": trainer(name, *train)(rounds).margin(X_test) for name in RANKERS}
    margins["jaxobj `lambdarank`, defaults"] = fit("lambdarank", *train).margin(X_test)
    if lightgbm:
        margins["LightGBM `lambdarank`"] = lightgbm_ranker(*train)(rounds).predict(X_test)
    if xgboost:
        margins["XGBoost `rank:ndcg`"] = xgboost_ranker(*train)(rounds).inplace_predict(X_test)
    return {name: 1 - losses.ndcg.loss(m, select(y, is_test)) for name, m in margins.items()}


def concordance(risk, y):
    """Harrell's C: of the pairs with a known order, the share whose riskier row fails first."""
    time, event = y["time"], y["event"] > 0
    is_known = event[:, None] & ((time[:, None] < time) | (time[:, None] == time) & ~event)
    return (1 + np.sign(risk[:, None] - risk)[is_known].mean()) / 2


def cox_scores(fold, rounds):
    frame, time = real("flchain")
    X, y = as_numbers(frame.drop(columns="death")), {"time": time, "event": frame["death"].values}
    is_test = np.arange(len(X)) % 4 == fold
    train, X_test = (X[~is_test], select(y, ~is_test)), X[is_test]
    risks = {"jaxobj `cox`": np.asarray(trainer("cox", *train)(rounds).margin(X_test))}
    risks["jaxobj `cox`, defaults"] = np.asarray(fit("cox", *train).margin(X_test))
    if xgboost:
        risks["XGBoost `survival:cox`"] = xgboost_cox(*train)(rounds).inplace_predict(X_test)
    return {name: concordance(risk, select(y, is_test)) for name, risk in risks.items()}


def quality(title, scores, rounds=100):
    folds = [scores(fold, rounds) for fold in range(4)]
    table(title, "Objective", "Mean of 4 folds", "Each fold")
    for name in folds[0]:
        own = [float(fold[name]) for fold in folds]
        row(name, f"{np.mean(own):.4f}", ", ".join(f"{score:.4f}" for score in own))


def query_ids(rows, sizes):
    return np.repeat(np.arange(len(sizes)), sizes)[:rows]


def speed_cases(rows):
    X, target = synthetic(rows, 28)
    rng = np.random.default_rng(0)
    label = np.digitize(target, [0, 1, 2, 3]).astype(np.float32)
    sizes = {
        "queries of 20": np.full(rows // 20 + 1, 20),
        "queries of 100": np.full(rows // 100 + 1, 100),
        "queries of 1 to 5,000": np.clip(rng.lognormal(3.5, 1.5, rows // 10), 1, 5000).astype(int),
    }
    for name, own in sizes.items():
        yield name, "lambdarank", X, {"label": label, "group": query_ids(rows, own)}
    failure, censoring = rng.exponential(np.exp(-target / 2)), rng.exponential(2, rows)
    y = {"time": np.minimum(failure, censoring).astype(np.float32), "event": failure < censoring}
    yield "half censored", "cox", X, y


def speed(name, loss, X, y, rounds=20, repeats=3):
    ranker = functools.partial(xgboost_ranker, lambdarank_num_pair_per_sample=PAIRS_TO_RANK)
    peers = {"XGBoost": xgboost and (xgboost_cox if loss == "cox" else ranker)}
    peers["LightGBM"] = lightgbm and loss != "cox" and lightgbm_ranker
    trainers = {peer: make(X, y) for peer, make in peers.items() if make}
    own = loss if loss == "cox" else losses.lambdarank.with_params(k=PAIRS_TO_RANK)
    trainers["jaxobj"] = trainer(own, X, y)
    times = race(
        {who: functools.partial(train, rounds) for who, train in trainers.items()}, repeats
    )
    cells = [
        duration(times[who].later / rounds) if who in times else "–" for who in ("jaxobj", *peers)
    ]
    row(f"`{loss}`, {name}", *cells, duration(times["jaxobj"].first - times["jaxobj"].later))


def main(rows=10**6):
    quality("Held-out NDCG@10 on InstEval", ranking_scores)
    quality("Held-out concordance on flchain", cox_scores)
    title = f"A round on {rows:,} rows and 28 features"
    table(title, "Objective", "jaxobj", "XGBoost", "LightGBM", "Compiling")
    for case in speed_cases(rows):
        speed(*case)
