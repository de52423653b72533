"""What `fit` does when it is told nothing: smooth trees, for as many rounds as a trial chooses."""

import functools

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine

import jaxobj

fit = functools.partial(jaxobj.fit, progress=False)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(4000, 5)).astype(np.float32)
SIGNAL = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2]
NOISE = RNG.normal(size=len(X))
Y = SIGNAL + NOISE
OLD, NEW = np.s_[:1000], np.s_[1000:]


def test_a_leaf_is_the_documented_blend_of_its_ancestors():
    model = fit("squared_error", X[OLD], Y[OLD], rounds=1, learning_rate=1.0, reg_lambda=0.0)
    tree, leaves = jax.device_get(model.trees[0]), np.asarray(model.leaves(X[OLD]))[:, 0]

    def members(node):
        if tree.left[node] == node:
            return leaves == node
        return members(tree.left[node]) | members(tree.left[node] + 1)

    expected = np.zeros(len(leaves))

    def descend(node, value):
        rows = members(node)
        expected[rows] = value
        for child in () if tree.left[node] == node else tree.left[node] + np.arange(2):
            trust = rows.sum() / (rows.sum() + 2.5 * np.sqrt(len(leaves)))
            descend(child, value + trust * (Y[OLD][members(child)].mean() - Y[OLD][rows].mean()))

    descend(0, Y[OLD].mean())
    assert len(set(leaves)) > 20
    assert tree.cover[0] == len(leaves)
    assert_allclose(model.predict(X[OLD]), expected, atol=1e-5)


def test_the_trial_stops_on_noise_and_goes_on_with_a_clean_signal():
    noise, clean = (fit("squared_error", X[OLD], y[OLD]) for y in (NOISE, SIGNAL))
    assert noise.rounds < 60 < 300 < clean.rounds
    assert np.mean((noise.predict(X[NEW]) - NOISE[NEW]) ** 2) < 1.01 * NOISE[NEW].var()
    pace = dict(rounds=clean.rounds, learning_rate=clean.rounds / 2500)
    assert_array_equal(
        fit("squared_error", X[OLD], SIGNAL[OLD], **pace).predict(X), clean.predict(X)
    )


def test_classes_draw_features_only_where_the_rounds_are_chosen():
    classes = np.digitize(Y[OLD], [-1, 1])
    model = fit("softmax", X[OLD], classes)
    pace = dict(rounds=model.rounds, learning_rate=model.rounds / 2500)
    drawn = fit("softmax", X[OLD], classes, colsample_node=0.5, key=0, **pace)
    assert_array_equal(model.predict(X), drawn.predict(X))
    roots = [own.trees.feature[:, 0, 0] for own in (model, fit("softmax", X[OLD], classes, **pace))]
    assert np.mean(roots[0][:20] == 0) < np.mean(roots[1][:20] == 0)


def test_a_rate_or_a_count_of_rounds_needs_no_trial_and_a_size_gives_plain_trees():
    assert fit("squared_error", X[OLD], Y[OLD], learning_rate=0.05).rounds == 100
    plain, textbook = (
        fit("squared_error", X[OLD], Y[OLD], **own).predict(X)
        for own in (dict(max_depth=6), dict(smooth=False, rounds=100, learning_rate=0.1))
    )
    assert_array_equal(plain, textbook)
    with pytest.raises(TypeError, match="`smooth` must be True, False or None"):
        fit("squared_error", X[OLD], Y[OLD], smooth=0.5)


def test_early_stopping_gets_far_on_a_clean_signal():
    model = fit("squared_error", X[OLD], SIGNAL[OLD], validation=(X[NEW], SIGNAL[NEW]), patience=30)
    peer = lightgbm.LGBMRegressor(n_estimators=1000, verbose=-1).fit(X[OLD], SIGNAL[OLD])
    errors = [np.mean((own.predict(X[NEW]) - SIGNAL[NEW]) ** 2) for own in (model, peer)]
    assert model.rounds > 100
    assert errors[0] < errors[1]


@pytest.mark.parametrize(
    ("load", "loss"),
    [(load_diabetes, "squared_error"), (load_breast_cancer, "logistic"), (load_wine, "softmax")],
)
def test_small_real_tables_beat_lightgbms_defaults(load, loss):
    (features, y), scores = load(return_X_y=True), np.zeros(2)
    kind = lightgbm.LGBMRegressor if loss == "squared_error" else lightgbm.LGBMClassifier
    for fold in range(4):
        is_new = np.arange(len(y)) % 4 == fold
        old, new = (features[~is_new], y[~is_new]), features[is_new]
        margins = (
            fit(loss, *old).margin(new),
            kind(verbose=-1).fit(*old).predict(new, raw_score=True),
        )
        scores += [getattr(jaxobj.losses, loss).loss(margin, y[is_new]) for margin in margins]
    assert scores[0] < scores[1]


@pytest.mark.parametrize("positives", [3, 5])
def test_a_handful_of_positives_is_found(positives):
    y = np.arange(1000) < positives
    model = fit("logistic", X[OLD] + 10 * np.outer(y, np.eye(5)[0]), y)
    found, others = (model.margin(X[NEW] + np.eye(5)[0] * shift) for shift in (10, 0))
    assert np.min(found) > np.quantile(others, 0.99)


def test_a_few_heavy_rows_do_not_end_the_trial():
    truth = 2 * X[:, 3] + SIGNAL
    for seed in range(12):
        weight = np.exp(3 * np.random.default_rng(seed).normal(size=1000))
        ours, peer = (
            train(X[OLD], (truth + NOISE)[OLD], sample_weight=weight).predict(X[NEW]) - truth[NEW]
            for train in (
                functools.partial(fit, "squared_error"),
                lightgbm.LGBMRegressor(verbose=-1, n_jobs=1).fit,
            )
        )
        assert np.mean(ours**2) < np.mean(peer**2)


def test_a_scale_is_not_sharpened_beyond_what_few_rows_can_judge():
    @jaxobj.objective(outputs=2)
    def gumbel(margin, y):
        z = jnp.exp(margin[1]) * (margin[0] - y)
        return jnp.exp(z) - z - margin[1]

    y = 2 * X[:, 3] + SIGNAL + NOISE / 10
    model, new = fit(gumbel, X[:500], y[:500]), (y - 4 * (np.arange(len(y)) % 200 == 0))[NEW]
    longest = fit(gumbel, X[:500], y[:500], rounds=490, learning_rate=490 / 2500)
    ours, unchecked = (gumbel.loss(own.margin(X[NEW]), new) for own in (model, longest))
    assert model.rounds < 200
    assert ours < unchecked / 2


def test_quantiles_cover_their_shares_of_new_rows():
    y, levels, shares = SIGNAL + NOISE / 4, np.array([0.1, 0.9]), []
    loss = jaxobj.losses.quantile.with_params(tau=levels)
    for seed in range(6):  # one split's share has a standard error of 0.017
        old, new = np.split(np.random.default_rng(seed).permutation(len(y)), 2)
        train = functools.partial(fit, loss, X[old], y[old], validation=(X[new], y[new]))
        model = train()
        unlifted = train(rounds=model.rounds, learning_rate=model.rounds / 2500)
        assert model.history.validation[-1] < unlifted.history.validation[-1]
        for rows, history in ((old, model.history.train), (new, model.history.validation)):
            assert_allclose(history[-1], loss.loss(model.margin(X[rows]), y[rows]), rtol=1e-5)
        shares.append((y[new, None] <= model.predict(X[new])).mean(0))
    assert_allclose(np.mean(shares, 0), levels, atol=0.025)  # unlifted, they are 0.08 out


def test_a_lift_keeps_within_the_losss_domain():
    @jaxobj.objective(start=1.0)
    def pinball_of_logs(margin, y):
        error = jnp.log(y) - jnp.log(margin)
        return jnp.maximum(0.1 * error, -0.9 * error)

    model = fit(pinball_of_logs, X[OLD], np.exp(1.4 * X[:, 3] + 0.7 * SIGNAL + NOISE / 2)[OLD])
    assert np.isfinite(model.history.train).all()
    assert model.predict(X[OLD]).min() > 0


def test_judges_without_a_rare_row_do_not_lower_an_extreme_quantile():
    loss = jaxobj.losses.quantile.with_params(tau=0.999)
    for rows in np.split(np.arange(2400), 4):
        assert np.mean(fit(loss, X[rows], Y[rows]).predict(X[rows]) >= Y[rows]) > 0.99


def test_a_kinked_loss_trains_on_any_size_of_float64_label():
    with jax.enable_x64():
        errors = [
            abs(
                fit("absolute", X[OLD], size * Y[OLD], rounds=30).predict(X[NEW]) / size - Y[NEW]
            ).mean()
            for size in (1.0, 1e-30, 1e30)
        ]
    assert_allclose(errors, errors[0], rtol=0.02)


def test_a_trace_lifts_a_quantile_as_a_known_fit_does():
    def margins(y):
        loss = jaxobj.losses.quantile.with_params(tau=0.9)
        return fit(loss, X[OLD], y, smooth=True, max_depth=4).margin(X[NEW])

    y = (SIGNAL + NOISE / 4)[OLD]
    assert_allclose(jax.jit(margins)(y), margins(y), atol=1e-4)


def test_rare_claims_are_not_overfitted():
    claims = RNG.gamma(2, 500, len(X)) * (RNG.random(len(X)) < 0.05)
    model, loss = fit("tweedie", X[OLD], claims[OLD]), jaxobj.losses.tweedie.loss
    ours, constant = (loss(model.margin(X[NEW], rounds=r), claims[NEW]) for r in (None, 0))
    assert ours < 1.02 * constant


@pytest.mark.parametrize("loss", ["squared_error", "absolute"])
def test_no_round_goes_uphill_and_a_constraint_holds(loss):
    model = fit(loss, X[OLD], Y[OLD], monotone={0: 1})
    grid = np.repeat(X[:40], 25, axis=0)
    grid[:, 0] = np.tile(np.linspace(-3, 3, 25), 40)
    slopes = np.diff(np.reshape(model.predict(grid), (40, 25)))
    assert slopes.min() >= -1e-6
    assert slopes.sum(1).min() > 0.3
    assert (np.diff(model.history.train) <= 1e-6).all()


def test_the_order_of_rows_and_categories_plays_no_part():
    table = pd.DataFrame(X[OLD]).rename(columns=str).assign(kind=np.where(X[OLD, 0] > 0, "a", "b"))
    y, order = Y[OLD] + (table.kind == "a"), RNG.permutation(len(table))
    other = table.iloc[order].astype({"kind": pd.CategoricalDtype(["z", "b", "a"])})
    a, b = fit("squared_error", table, y), fit("squared_error", other, y.iloc[order])
    assert_allclose(a.predict(table), b.predict(table), atol=1e-4)


def test_a_table_of_a_few_cells_is_learnt_in_a_few_rounds():
    cells = (X[OLD, :2] > 0).astype(np.float32)
    y = cells @ [3, 1]
    model = fit("squared_error", cells, y, rounds=10, learning_rate=0.5)
    assert_allclose(model.predict(cells), y, atol=0.01)


def test_a_batch_gives_each_members_own_model():
    binned, labels = jaxobj.bin_features(X[OLD]), jnp.stack([NOISE[OLD], Y[OLD]])

    def train(y):  # its own rows score best in the last round
        return fit("squared_error", binned, y, validation=(binned, y))

    models = jax.vmap(train)(labels)
    for member, y in enumerate(labels):
        alone = train(y)
        assert models.best_round[member] == alone.rounds
        assert_allclose(models[member].predict(X[OLD]), alone.predict(X[OLD]), atol=1e-4)
    assert models.best_round[0] < models.best_round[1]


def test_grad_goes_through_the_blend_and_past_the_trial():
    with jax.enable_x64():
        binned, y = jaxobj.bin_features(X[:300].astype(float)), 1.0 * (Y[:300] > 0)

        def score(ridge):
            model = fit("logistic", binned, y, reg_lambda=ridge, smooth=True, max_depth=2)
            return jnp.mean(model.margin(X[NEW].astype(float)) * SIGNAL[NEW])

        expected = (score(2 + 1e-6) - score(2 - 1e-6)) / 2e-6
        assert_allclose(jax.grad(score)(2.0), expected, rtol=1e-4)


def test_the_trial_hides_no_cell_of_a_table_and_splits_no_copies():
    cell = RNG.integers(0, 7, 1000)
    labels = (cell % 2 == 1) ^ (RNG.random(1000) < 0.05)
    model = fit("logistic", cell[:, None], labels)
    assert_allclose(model.predict(np.arange(7)[:, None]), np.arange(7) % 2, atol=0.1)
    flags, copies = RNG.random((250, 30)) < 0.5, np.repeat(np.arange(250), 4)
    assert fit("squared_error", flags[copies], NOISE[copies]).rounds < 100
