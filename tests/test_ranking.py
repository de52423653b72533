import pickle

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import ndcg_score

import jaxobj
from jaxobj.losses import lambdarank, listwise_softmax, ndcg, pairwise_logistic
from jaxobj.objectives.objective import unwrapped

SIZES = [1, 2, 3, 5, 9, 20]
BUILT_IN = [pairwise_logistic, listwise_softmax, lambdarank]
optax_softmax = jaxobj.listwise(optax.losses.ranking_softmax_loss)


@jaxobj.pairwise
def hinge(lead, labels, *, gap=1.0):
    better, worse = labels
    return jax.nn.relu(gap * (better - worse) - lead)


def shuffled_queries(rng, sizes):
    group = rng.permutation(np.repeat(7 * np.arange(len(sizes)), sizes))
    y = {"label": rng.integers(0, 4, len(group)), "group": group}
    margin = rng.normal(size=len(group)).astype(np.float32)
    return margin, y, rng.integers(1, 4, len(group)).astype(float)


@pytest.fixture
def case(rng):
    return shuffled_queries(rng, SIZES)


@pytest.fixture
def ragged(rng):
    """Several blocks, lying both ways, on both sides of the change in how ranks are found."""
    return shuffled_queries(rng, [*rng.integers(1, 13, 100), 150, 400])


@pytest.fixture
def search(rng):
    X = rng.normal(size=(3000, 3)).astype(np.float32)
    label = np.digitize(X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=len(X)) / 2, [0, 1, 2])
    y = pd.DataFrame({"label": label, "group": np.arange(len(X)) // 15})
    return X[:1500], y[:1500], X[1500:], y[1500:]


def queries(y):
    return [np.flatnonzero(y["group"] == group) for group in np.unique(y["group"])]


def whole_pairwise(margin, y, weight):
    is_same = y["group"][:, None] == y["group"]
    counts = is_same * (y["label"][:, None] > y["label"]) * np.outer(weight, weight)
    return (counts / (is_same @ weight) * jnp.logaddexp(0, margin - margin[:, None])).sum()


def whole_softmax(margin, y, weight):
    is_same = y["group"][:, None] == y["group"]
    has_order = (is_same & (y["label"][:, None] != y["label"])).any(1)
    log_total = jnp.log((is_same * weight / (is_same @ weight / is_same.sum(1))) @ jnp.exp(margin))
    return (has_order * weight * y["label"] * (log_total - margin)).sum()


def whole_optax(margin, y, weight):
    is_same = y["group"][:, None] == y["group"]
    return (weight * y["label"] * (jnp.log(is_same @ jnp.exp(margin)) - margin)).sum()


def in_float64(whole, margin, y, weight):
    def loss(margin):
        return whole(margin, y, weight)

    with jax.enable_x64():
        all_three = jax.jit(lambda m: (loss(m), jax.grad(loss)(m), jax.hessian(loss)(m)))
        return jax.device_get(all_three(margin.astype(float)))


@pytest.mark.parametrize(
    ("objective", "whole"),
    [
        (pairwise_logistic, whole_pairwise),
        (listwise_softmax, whole_softmax),
        (optax_softmax, whole_optax),
    ],
    ids=["pairwise", "softmax", "optax"],
)
def test_derivatives_are_those_of_the_whole_loss(case, objective, whole):
    margin, y, weight = case
    loss, slope, hessian = in_float64(whole, margin, y, weight)
    g, h = objective.derivatives(margin, y, sample_weight=weight)
    assert_allclose(objective.loss(margin, y, sample_weight=weight), loss / weight.sum(), rtol=1e-5)
    assert_allclose(g, slope, atol=1e-5)
    if objective is listwise_softmax:
        assert np.linalg.eigvalsh(np.diag(np.asarray(h)) - hessian).min() > -1e-5
        assert_allclose(h, slope + weight * y["label"] * (h > 0), atol=1e-5)
    else:
        assert_allclose(h, np.diag(hessian), atol=1e-5)


def lambdas(margin, label, k):
    rank = np.argsort(np.argsort(-margin, kind="stable"))
    discount, gain = (rank < k) / np.log2(2 + rank), 2.0**label - 1
    best = (np.sort(gain)[::-1] / np.log2(2 + np.arange(len(gain))))[:k].sum()
    lead = margin[:, None].astype(float) - margin
    swap = np.maximum(gain[:, None] - gain, 0) * abs(discount[:, None] - discount) / max(best, 1)
    weight, wrong = swap / (0.01 + abs(lead)), 1 / (1 + np.exp(lead))
    g, h = weight * wrong, weight * wrong * (1 - wrong)
    return g.sum(0) - g.sum(1), h.sum(0) + h.sum(1)


def test_lambdarank_matches_a_loop_over_ragged_queries(ragged):
    margin, y, _ = ragged
    margin = margin.round(1)  # ties, and both signs of 0
    assert {block.axis for block in unwrapped(lambdarank).read(y, None, None)[0].layout.blocks} == {
        0,
        1,
    }
    expected = np.zeros((2, len(margin)))
    for rows in queries(y):
        expected[:, rows] = lambdas(margin[rows], y["label"][rows], k=5)
    assert_allclose(lambdarank.with_params(k=5).derivatives(margin, y), expected, 1e-4, 1e-5)


def test_a_listwise_loss_sees_each_ragged_query_whole(ragged):
    @jaxobj.listwise
    def spread(margin, label, *, where):
        error = margin - label["grade"]
        return jnp.sum((error - jnp.mean(error, where=where)) ** 2, where=where) / 2

    margin, y, _ = ragged
    error = pd.Series(margin - y["label"]).groupby(y["group"])
    g, h = spread.derivatives(margin, {**y, "label": {"grade": y["label"]}})
    assert_allclose(g, error.transform(lambda e: e - e.mean()), atol=1e-5)
    assert_allclose(h, 1 - 1 / error.transform("size"), atol=1e-5)


def test_ndcg_matches_scikit_learn_with_ties_and_weights(ragged):
    margin, y, _ = ragged
    margin, weight = margin.round(0), y["group"] % 3
    scores = [
        ndcg_score([2 ** y["label"][rows] - 1], [margin[rows]], k=5)
        if len(rows) > 1 and y["label"][rows].any()
        else 1
        for rows in queries(y)
    ]
    expected = np.average(scores, weights=np.unique(y["group"]) % 3)
    score = ndcg.with_params(k=5).loss(margin, y, sample_weight=weight)
    assert_allclose(1 - score, expected, rtol=1e-5)


def test_lambdarank_reports_ndcg_and_differentiates_as_it_trains(case):
    margin, y, weight = case
    loss, slope = jax.value_and_grad(lambdarank.loss)(margin, y, sample_weight=weight)
    assert_allclose(loss, ndcg.loss(margin, y, sample_weight=weight), rtol=1e-6)
    g, _ = lambdarank.derivatives(margin, y, sample_weight=weight)
    assert_allclose(slope * weight.sum(), g, atol=1e-5)


@pytest.mark.parametrize("objective", BUILT_IN, ids=repr)
def test_queries_with_nothing_to_order_give_zeros(case, objective):
    margin, y, weight = case
    y["label"] = y["group"] % 4
    assert_array_equal(objective.derivatives(margin, y, sample_weight=weight), 0)


@pytest.mark.parametrize("objective", [*BUILT_IN, optax_softmax], ids=lambda loss: loss.name)
def test_weight_zero_removes_a_row(case, objective):
    margin, y, weight = case
    is_kept = (y["group"] != 21) & (np.arange(len(margin)) % 5 > 0)
    spoilt = {name: np.where(is_kept, column, np.nan) for name, column in y.items()}
    spoilt["group"][y["group"] == 21] = 21
    spoilt["group"][::10] = y["group"][::10]
    ours = objective.derivatives(
        np.where(is_kept, margin, np.nan), spoilt, sample_weight=weight * is_kept
    )
    expected = np.zeros((2, len(margin)))
    expected[:, is_kept] = objective.derivatives(
        margin[is_kept], pd.DataFrame(y)[is_kept], sample_weight=weight[is_kept]
    )
    assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize(
    "rename",
    [
        lambda ids: [f"query {id}" for id in ids],
        lambda ids: pd.Series(ids).astype(str).astype("category"),
        lambda ids: 2**60 - ids,
        lambda ids: ids.astype("datetime64[D]"),
        jnp.asarray,
    ],
)
def test_ids_of_any_kind_give_the_same_queries(case, rename):
    margin, y, weight = case
    ours, theirs = (
        pairwise_logistic.derivatives(margin, labels, sample_weight=weight)
        for labels in (y, {**y, "group": rename(y["group"])})
    )
    assert_allclose(ours, theirs, atol=1e-6)


def test_one_large_query_does_not_pad_the_others():
    group = np.repeat(np.arange(20_001), [5000] + [1, 9] * 10_000)
    rows, _ = unwrapped(lambdarank).read({"label": 0 * group, "group": group}, None, None)
    assert sum(block.index.size for block in rows.layout.blocks) < 1.5 * len(group)


def test_safe_derivatives_keep_a_sound_loss_and_mend_a_tiny_flat_one(case):
    margin, y, _ = case
    g, h = pairwise_logistic.safe_derivatives(margin, y)
    _, slope, hessian = in_float64(whole_pairwise, margin, y, np.ones(len(margin)))
    assert_allclose((g, h), (slope, np.diag(hessian)), atol=1e-6)
    g, h = jaxobj.pairwise(lambda lead, _: 1e-6 * jax.nn.relu(1 - lead)).safe_derivatives(margin, y)
    assert np.all((abs(g) / 2 <= h) & (h <= abs(g)))  # steps of about 1
    assert 0.3 < h.mean() < 1.01


def test_a_fit_is_as_good_as_lightgbms_and_survives_saving(search, tmp_path):
    X, y, X_test, y_test = search
    model = jaxobj.fit(
        lambdarank.with_params(k=12), X, y, rounds=40, max_depth=4,
        validation=(X_test, y_test), metric="ndcg",
    )  # fmt: skip
    options = {"objective": "lambdarank", "max_depth": 4, "num_threads": 1, "verbose": -1}
    peer = lightgbm.train(options, lightgbm.Dataset(X, y["label"], group=[15] * 100), 40)
    gains = 2 ** y_test["label"].to_numpy().reshape(100, 15) - 1
    ours, theirs = (
        ndcg_score(gains, np.reshape(each.predict(X_test), (100, 15)), k=10)
        for each in (model, peer)
    )
    assert_allclose(1 - model.history.validation[-1], ours, rtol=1e-5)
    assert ours > theirs - 0.01
    model.save(tmp_path / "model")
    for copy in (jaxobj.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert jax.tree.structure(copy.objective) == jax.tree.structure(model.objective)
        assert_array_equal(copy.predict(X_test), model.predict(X_test))


def test_a_loss_without_curvature_trains_under_jit_and_vmap(search):
    X, y, X_test, y_test = search
    binned, hinge_copy = jaxobj.bin_features(X), pickle.loads(pickle.dumps(hinge))

    def score(gap, label):
        model = jaxobj.fit(
            hinge_copy.with_params(gap=gap), binned, {"label": label, "group": y["group"]},
            rounds=30, max_depth=4, subsample=0.8, key=jax.random.key(0),
        )  # fmt: skip
        return 1 - ndcg.loss(model.margin(X_test), y_test)

    labels = jnp.stack([y["label"].to_numpy(), -y["label"].to_numpy()])
    forwards, backwards = jax.jit(jax.vmap(score))(jnp.array([0.5, 1.0]), labels)
    assert forwards > 0.85 > 0.3 > backwards


@pytest.mark.slow
def test_a_fit_differentiates(search):
    X, y, _, _ = search
    binned = jaxobj.bin_features(X[:, :1] > 0)  # so that no small change moves a split

    @jax.jit
    @jax.value_and_grad
    def final_loss(rate):
        model = jaxobj.fit(pairwise_logistic, binned, y, rounds=3, max_depth=1, learning_rate=rate)
        return model.history.train[-1]

    difference = (final_loss(0.31)[0] - final_loss(0.29)[0]) / 0.02
    assert_allclose(final_loss(0.3)[1], difference, rtol=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y["label"], "exactly the columns"),
        (lambda y: {**y, "group": SIZES}, "rows, but"),
        (lambda y: {**y, "label": y["label"][:, None]}, "one value for each row"),
        (lambda y: {**y, "label": y["label"] - 1}, "range of labels"),
        (lambda y: {**y, "group": ["a", "a", None, *"b" * 37]}, "row 2"),
        (lambda y: {**y, "group": ["a", np.nan, *"b" * 38]}, "row 1"),
    ],
)
def test_bad_labels_are_named(case, change, message):
    margin, y, _ = case
    with pytest.raises(ValueError, match=message):
        listwise_softmax.loss(margin, change(y))


def test_misuse_is_refused(case):
    margin, y, _ = case
    with pytest.raises(ValueError, match="Close over the ids"):
        jax.jit(lambdarank.loss)(margin, y)
    with pytest.raises(ValueError, match="metric="):
        jaxobj.fit("ndcg", np.zeros((len(margin), 1)), y)
    with pytest.raises(ValueError, match="`k` must be from 1"):
        ndcg.with_params(k=0).loss(margin, y)
    with pytest.raises(TypeError, match="where"):
        jaxobj.listwise(lambda margin, label: margin.sum())
    with pytest.raises(ValueError, match="scalar for one query"):
        jaxobj.listwise(lambda margin, label, *, where: margin).loss(margin, y)


def test_check_reports_on_curvature_and_on_a_loss_made_of_steps(case):
    _, y, _ = case
    report = hinge.check(y)
    assert report.ok and report.zero_curvature == 1
    assert "no gradient in any row" in repr(jaxobj.pairwise(lambda lead, _: lead <= 0).check(y))


def test_sharded_rows_are_refused(case):
    margin, y, _ = case
    mesh = jax.make_mesh((1,), ("rows",), devices=jax.devices()[:1])
    rows = jax.NamedSharding(mesh, jax.P("rows"))
    with pytest.raises(ValueError, match="cannot be sharded"):
        jaxobj.fit(lambdarank, jax.device_put(margin[:, None], rows), y)
    with pytest.raises(ValueError, match="cannot be sharded"):
        lambdarank.loss(jax.device_put(margin, rows), y)
    with pytest.raises(ValueError, match="cannot be sharded"):
        lambdarank.loss(margin, jax.device_put(y, rows))


def test_groups_of_numpys_variable_strings_are_read_twice():
    y = {"label": np.arange(4), "group": np.array([*"aabb"], np.dtypes.StringDType())}
    first, again = (jaxobj.losses.pairwise_logistic.loss(np.zeros(4), y) for _ in range(2))
    assert first == again > 0
