"""A tree for each output."""

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import optax
import pandas as pd
import pytest
import reference
import xgboost
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj
from jaxobj import losses
from jaxobj.objectives.objective import unwrapped
from jaxobj.objectives.outputs import Outputs, kind_of_outputs

X, Y = reference.table(600, 4)
COLUMNS = np.stack([Y, np.nan_to_num(X[:, 3]) / 10, Y**2], axis=1)
CLASSES = np.digitize(Y, [0.3, 1.5])
SMALL = dict(rounds=5, max_depth=3, progress=False)


@pytest.fixture(scope="module")
def model():
    return jaxobj.fit("softmax", X, CLASSES, **SMALL)


@pytest.mark.parametrize("options", [{}, dict(monotone=[1, 0, -1, 0], max_leaves=5)], ids=str)
def test_columns_of_labels_get_the_models_that_each_would_alone(options, kernel):
    options = SMALL | options | dict(step="newton")
    together = jaxobj.fit("squared_error", X, COLUMNS, **options).predict(X)
    for output, y in enumerate(COLUMNS.T):
        alone = jaxobj.fit("squared_error", X, y, **options).predict(X)
        assert_allclose(together[:, output], alone, atol=1e-4)


def test_searched_leaves_are_each_outputs_own():
    together = jaxobj.fit("absolute", X, COLUMNS, **SMALL)
    assert together.step == "search"
    for output, y in enumerate(COLUMNS.T):
        alone = jaxobj.fit("absolute", X, y, **SMALL).history.train[-1]
        assert_allclose(abs(together.predict(X)[:, output] - y).mean(), alone, rtol=0.01)


def test_the_default_follows_what_the_outputs_stand_for():
    def has_own_trees(loss, y, **options):
        state = jax.eval_shape(lambda: jaxobj.init(loss, X, y, rounds=1, **options).model())
        return state.trees.by_output

    indexed = jaxobj.objective(lambda m, y: jax.nn.logsumexp(m) - m[y], outputs=3)
    assert has_own_trees(indexed, CLASSES)
    from_optax = jaxobj.objective(optax.softmax_cross_entropy_with_integer_labels, outputs=3)
    assert has_own_trees(from_optax, CLASSES)
    assert not has_own_trees("softmax", CLASSES, shared_trees=True)
    assert not has_own_trees(losses.softmax.with_options(hessian="full"), CLASSES)
    assert not has_own_trees(losses.quantile.with_params(tau=np.array([0.1, 0.9])), Y)


def test_a_likelihood_can_have_a_tree_for_each_parameter(rng):
    features = rng.normal(size=(4000, 3))
    mean, scale = features[:, 0], np.exp(features[:, 1] / 2)
    y = rng.normal(mean, scale)
    own = jaxobj.fit("normal", features[:3000], y[:3000], max_depth=3, shared_trees=False)
    truth = np.mean(np.log(2 * np.pi * scale**2) / 2 + ((y - mean) / scale) ** 2 / 2)
    assert own.trees.by_output
    assert losses.normal.loss(own.margin(features[3000:]), y[3000:]) < truth + 0.1


def test_many_classes_do_as_well_as_lightgbm(rng):
    centres = rng.normal(size=(12, 3, 8))
    y = rng.integers(0, 12, 20_000)
    features = rng.normal(centres[y, rng.integers(0, 3, len(y))], 0.6).round(1)
    ours = jaxobj.fit("softmax", features[:16_000], y[:16_000], rounds=40).margin(features[16_000:])
    params = dict(objective="multiclass", num_class=12, verbose=-1, num_threads=1)
    peer = lightgbm.train(params, lightgbm.Dataset(features[:16_000], y[:16_000]), 40)
    theirs = peer.predict(features[16_000:], raw_score=True)
    assert losses.softmax.loss(ours, y[16_000:]) < 1.02 * losses.softmax.loss(theirs, y[16_000:])


def test_a_model_is_the_sum_of_its_trees(model):
    assert model.rounds == 5
    assert "5 × 3 trees" in repr(model)
    by_tree = model.trees.predict(X)
    assert_allclose(model.margin(X, rounds=4), by_tree[:4].sum(0).T + model.intercept, atol=1e-5)
    assert_allclose(model.history.train[-1], losses.softmax.loss(model.margin(X), CLASSES), 1e-5)
    tree = model.trees[2][1]
    assert_array_equal(tree.value[model.leaves(X)[:, 2 * 3 + 1]], by_tree[2, 1])
    again = jaxobj.Model.from_trees([model.trees[i] for i in range(5)], intercept=model.intercept)
    assert_array_equal(again.margin(X), model.margin(X))


def test_it_saves_and_exports(model, tmp_path):
    model.save(tmp_path / "model.npz")
    assert_array_equal(jaxobj.load(tmp_path / "model.npz").predict(X), model.predict(X))
    assert_allclose(model.to_xgboost().predict(xgboost.DMatrix(X)), model.predict(X), atol=1e-5)
    bare = jaxobj.fit("softmax", X, CLASSES, **SMALL | dict(rounds=0))
    assert_allclose(bare.to_xgboost().predict(xgboost.DMatrix(X)), bare.predict(X), atol=1e-5)


def test_a_warm_start_keeps_the_kind_of_trees(model):
    first = jaxobj.fit("softmax", X, CLASSES, **SMALL | dict(rounds=2))
    whole = jaxobj.fit("softmax", X, CLASSES, init=first, **SMALL | dict(rounds=3))
    assert_allclose(whole.margin(X), model.margin(X), atol=1e-5)
    with pytest.raises(ValueError, match="`init` was trained with `shared_trees=False`"):
        jaxobj.fit("softmax", X, CLASSES, init=first, shared_trees=True)
    with pytest.raises(ValueError, match="full Hessian needs shared trees"):
        jaxobj.fit(losses.softmax.with_options(hessian="full"), X, CLASSES, shared_trees=False)


def test_ranked_categories_validation_and_a_warm_start_agree_with_predict(rng):
    ids = rng.integers(0, 60, len(X))
    table = pd.DataFrame({"id": pd.Categorical(ids), "x": X[:, 0]})
    y = np.where(rng.random(len(X)) < 0.7, ids % 3, CLASSES)
    options = SMALL | dict(validation=(table[:200], y[:200]))
    own = jaxobj.fit(
        "softmax", table, y, init=jaxobj.fit("softmax", table, y, **options), **options
    )
    margin = own.margin(table)
    assert_allclose(own.history.train[-1], losses.softmax.loss(margin, y), rtol=1e-5)
    assert_allclose(own.history.validation[-1], losses.softmax.loss(margin[:200], y[:200]), 1e-5)


def test_a_traced_fit_equals_an_eager_one():
    options = dict(rounds=100, max_depth=4, progress=False)
    eager = jaxobj.fit("softmax", X, CLASSES, **options)
    traced = jax.jit(lambda rate: jaxobj.fit("softmax", X, CLASSES, learning_rate=rate, **options))(
        0.1
    )
    assert_array_equal(traced.history.step, eager.history.step)
    assert_allclose(traced.margin(X), eager.margin(X), atol=1e-4)


def test_a_count_of_rounds_in_jax_is_kept_within_the_model(model):
    assert_array_equal(model.margin(X, rounds=jnp.float32(1.5)), model.margin(X, rounds=1))
    assert not model.contributions(X, rounds=jnp.int32(-1))[..., :-1].any()


def test_a_whole_batchs_loss_may_know_its_rows():
    share = np.linspace(0, 1, len(X))

    @jaxobj.batchwise(outputs=3)
    def loss(margin, y):
        return (share * optax.softmax_cross_entropy_with_integer_labels(margin, y)).mean()

    rows, shape = unwrapped(loss).read(CLASSES, None, None)
    assert kind_of_outputs(unwrapped(loss), rows, shape) is Outputs.CLASSES


def test_vmap_and_grad(model):
    def error(rate):
        own = jaxobj.fit("softmax", X, CLASSES, learning_rate=rate, step="newton", **SMALL)
        return losses.softmax.loss(own.margin(X), CLASSES)

    values, slopes = jax.vmap(jax.value_and_grad(error))(jnp.array([0.0999, 0.1, 0.1001]))
    assert_allclose(values[1], model.history.train[-1], rtol=1e-4)
    assert_allclose(slopes[1], (values[2] - values[0]) / 0.0002, rtol=0.01)


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, y: jax.nn.logsumexp(m) - m[y],
        lambda m, y: -jnp.log(jax.nn.softmax(m)[y]) * (1 - jax.nn.softmax(m)[y]) ** 2,
        lambda m, y: jnp.where(m > 0, m**3, jnp.sin(m)).sum() * jnp.exp(m[0] * m[y]),
        lambda m, y: (jnp.cumsum(m) ** 4).sum(),
        lambda m, y: jnp.linalg.norm(m[::-1] * m - y),
        lambda m, y: (m * y).sum(),
    ],
)
def test_the_hessians_diagonal_is_that_of_the_whole(loss, rng):
    margin, y = rng.normal(size=(6, 4)).astype(np.float32), rng.integers(0, 4, 6)
    _, h = jaxobj.objective(loss, outputs=4).derivatives(margin, y)
    whole = jax.jit(jax.vmap(jax.hessian(loss)))(margin, y)
    assert_allclose(h, np.einsum("nkk->nk", whole), rtol=1e-4, atol=1e-5)


def test_a_table_of_labels_gets_a_tree_each_as_a_matrix_does(rng):
    features, y = rng.normal(size=(2, 60, 2))
    a, b = (jaxobj.fit("squared_error", features, own, rounds=2) for own in (y, (y[:, 0], y[:, 1])))
    np.testing.assert_array_equal(a.predict(features), b.predict(features))
