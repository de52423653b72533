import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

import jaxobj
from jaxobj import losses


@jaxobj.objective(link=lambda margin: jnp.exp(margin))
def scaled_poisson(margin, y, *, scale=1.0):
    return scale * (jnp.exp(margin) - y * margin)


def test_derivatives_match_the_closed_form_with_weights_and_offsets(rng):
    margin, y, weight, offset = rng.random((4, 50))
    g, h = scaled_poisson.with_params(scale=3).derivatives(
        margin, y, sample_weight=weight, offset=offset
    )
    assert g.dtype == h.dtype == np.float32
    assert_allclose(g, 3 * weight * (np.exp(margin + offset) - y), rtol=1e-5)
    assert_allclose(h, 3 * weight * np.exp(margin + offset), rtol=1e-5)


def test_loss_is_the_weighted_mean(rng):
    margin, y, weight = rng.random((3, 50))
    expected = np.average(np.exp(margin) - y * margin, weights=weight)
    assert_allclose(scaled_poisson.loss(margin, y, sample_weight=weight), expected, rtol=1e-6)


@pytest.mark.parametrize("y", [0, 1])
def test_logistic_keeps_both_tails_and_its_slope_at_zero(y):
    margin = np.array([-60, -15, -1e-3, 0, 1e-3, 15, 60])
    g, h = losses.logistic.derivatives(margin, np.full(7, y))
    assert_allclose(g, -expit(-margin) if y else expit(margin), rtol=1e-5)
    assert_allclose(h, expit(margin) * expit(-margin), rtol=1e-5)


def test_several_outputs_give_diagonal_or_full_hessians(rng):
    margin, y = rng.normal(size=(20, 3)), rng.integers(0, 3, 20)
    p = softmax(margin, axis=1)
    plain = jaxobj.objective(optax.softmax_cross_entropy_with_integer_labels, outputs=3)
    g, diagonal = plain.derivatives(margin, y)
    _, full = plain.with_options(hessian="full").derivatives(margin, y)
    assert_allclose(g, p - np.eye(3)[y], atol=1e-6)
    assert_allclose(diagonal, p * (1 - p), atol=1e-6)
    assert_allclose(full, p[:, :, None] * (np.eye(3) - p[:, None, :]), atol=1e-6)


def test_labels_may_be_a_pytree_whose_integers_stay_integers():
    costs = jnp.array([1.0, 10.0])
    loss = jaxobj.objective(
        lambda m, y: costs[y["kind"]] * (m - y["pair"][0] * y["pair"][1]) ** 2 / 2
    )
    g, h = loss.derivatives([0, 0], {"kind": [0, 1], "pair": ([1.0, 2.0], np.array([3, 4]))})
    assert_array_equal([g, h], [[-3, -80], [1, 10]])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, object])
def test_label_dtypes_give_the_same_derivatives(dtype):
    loss = jaxobj.objective(lambda m, y: jnp.exp(-(2 * y - 1) * m))
    assert_array_equal(loss.derivatives([0, 0], np.array([0, 1]).astype(dtype))[0], [1, -1])


def test_integers_too_large_for_int32_do_not_wrap():
    assert_allclose(losses.squared_error.derivatives([0.0], [2**40])[0], [-(2.0**40)])


def test_parameters_and_fresh_partials_compile_nothing(compilations):
    margin, y = np.float32([0.5, 4]), np.float32([0, 0])
    jaxobj.objective(optax.huber_loss).derivatives(margin, y)
    compilations.clear()
    by_partial = jaxobj.objective(functools.partial(optax.huber_loss, delta=2.0))
    by_integer = jaxobj.objective(optax.huber_loss).with_params(delta=3)
    results = [np.asarray(loss.derivatives(margin, y)[0]) for loss in (by_partial, by_integer)]
    assert not compilations
    assert_array_equal(results, [[0.5, 2], [0.5, 3]])


def test_an_objective_is_a_pytree_of_its_parameters():
    def mean_loss(objective):
        return objective.loss(jnp.zeros(2), jnp.ones(2))

    assert jax.grad(mean_loss)(scaled_poisson).params["scale"] == 1
    batch = jax.vmap(lambda s: mean_loss(scaled_poisson.with_params(scale=s)))(
        jnp.array([2.0, 5.0])
    )
    assert_array_equal(batch, [2, 5])


@pytest.mark.parametrize(
    "original", [scaled_poisson.with_params(scale=2.0), losses.gamma, losses.huber]
)
def test_objectives_pickle(original):
    copy = pickle.loads(pickle.dumps(original))
    assert jax.tree.structure(copy) == jax.tree.structure(original)
    assert copy.loss([0.5], [3.0]) == original.loss([0.5], [3.0])


def test_weight_zero_removes_a_row_whose_label_is_nan():
    def loss(scale):
        objective = scaled_poisson.with_params(scale=scale)
        return objective.loss([0.0, 0.0], [np.nan, 2.0], sample_weight=[0, 1], offset=[np.inf, 0])

    assert jax.value_and_grad(loss)(2.0) == (2, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(margin=[0, 0, 0]), "`margin` has 3 rows, but `y` has 2"),
        (dict(margin=[[0], [0]]), r"`margin` has shape \(2, 1\)"),
        (dict(y=[[0], [0]]), r"`y` has \(2, 1\)"),
        (dict(margin=[], y=[]), "`y` has no rows"),
        (dict(y=[0, np.nan]), "`y` is NaN or infinite in row 1"),
        (dict(margin=[0, np.inf]), "`margin`.* row 1"),
        (dict(margin=[0, 100]), "derivatives are not finite in row 1"),
        (dict(sample_weight=[1, -1]), "`sample_weight` is negative.* row 1"),
        (dict(sample_weight=[0, 0]), "`sample_weight` is 0 in every row"),
        (dict(sample_weight=[1]), "`sample_weight` has 1 rows"),
        (dict(offset=[-np.inf, 0]), "`offset` .* row 0"),
        (dict(y={"a": [1, 2], "b": [1]}), r"`y\['b'\]` has 1 rows"),
        (dict(y=["a", "b"]), "`y` must hold real numbers"),
        (dict(y=np.ones((2, 3))), "must return a scalar"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        scaled_poisson.derivatives(**dict(margin=[0, 0], y=[1, 2]) | arguments)


def test_bad_values_under_a_trace_give_nan():
    g, h = jax.jit(scaled_poisson.derivatives)(
        jnp.zeros(2), jnp.ones(2), sample_weight=jnp.array([1, -1])
    )
    assert np.isnan([g, h]).all()


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match=r"Unknown objective: 'l2'.*squared_error"):
        jaxobj.compute_gradients([1], [1], "l2")
    with pytest.raises(TypeError, match=r"no parameter.*sclae"):
        scaled_poisson.with_params(sclae=1.0)


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e12])
def test_intercepts_are_minimisers_at_any_scale(rng, scale):
    y = (scale * rng.lognormal(size=2001)).astype(np.float32)
    assert_allclose(losses.squared_error.intercept(y), y.mean(dtype=float), rtol=1e-5)
    assert_allclose(losses.absolute.intercept(y), np.median(y), rtol=1e-5)
    assert_allclose(losses.gamma.intercept(y), np.log(y.mean(dtype=float)), atol=1e-5)
    assert_allclose(scaled_poisson.intercept(y), np.log(y.mean(dtype=float)), atol=1e-5)
    levels = [0.1, 0.9]
    quantiles = np.quantile(y, levels, method="inverted_cdf")
    assert_allclose(losses.quantile.with_params(tau=levels).intercept(y), quantiles, rtol=1e-4)
    location, log_scale = losses.normal.intercept(y)
    assert_allclose(
        [location, np.exp(log_scale)], [y.mean(dtype=float), y.std(dtype=float)], rtol=1e-3
    )


def test_intercept_finds_the_deepest_valley(rng):
    y = np.concatenate([rng.normal(5, 1, 300), rng.normal(9000, 1, 700)])
    capped = jaxobj.objective(lambda m, y: jnp.minimum((m - y) ** 2, 25.0))
    assert_allclose(capped.intercept(y), y[300:].mean(), atol=0.01)


def test_intercept_of_classes_is_their_share(rng):
    y = rng.choice(3, 3000, p=[0.9, 0.09, 0.01])
    assert_allclose(softmax(losses.softmax.intercept(y)), np.bincount(y) / 3000, rtol=1e-3)


def test_start_serves_a_loss_that_is_undefined_at_zero():
    identity_link = jaxobj.objective(lambda m, y: m - y["count"] * jnp.log(m), start=1.0)
    assert_allclose(identity_link.intercept({"count": [2.0, 6.0]}), 4, rtol=1e-5)


def test_intercepts_differentiate_implicitly(rng):
    y = rng.lognormal(size=500).astype(np.float32)
    assert_allclose(jax.grad(scaled_poisson.intercept)(y), 1 / y.sum(), rtol=1e-3)
    # Moving every label moves the median as far; plain bisection would say 0.
    assert_allclose(jax.grad(losses.absolute.intercept)(y).sum(), 1, rtol=1e-3)


@pytest.mark.parametrize(
    "names", ["y_true, y_pred", "y, p", "labels, logits", "ytrue, z", "y, y_hat", "target, x"]
)
def test_labels_before_the_margin_are_refused(names):
    loss = eval(f"lambda {names}: 0.0")
    with pytest.raises(TypeError, match="prediction comes first"):
        jaxobj.objective(loss)
    with pytest.raises(TypeError, match=r"`metric` takes .* prediction comes first"):
        jaxobj.fit("absolute", [[0]], [0], validation=([[0]], [0]), metric=loss)


@pytest.mark.parametrize(
    "names", ["y_pred, y_true", "y, t", "x, p", "a, b", "y_hat, y", "m, score"]
)
def test_other_names_are_taken_in_order(names):
    first, second = names.split(", ")
    assert jaxobj.objective(eval(f"lambda {names}: {first} - {second}"))(3.0, 1.0) == 2


def test_an_objective_takes_its_parameters_in_a_call_and_in_a_partial():
    assert jaxobj.losses.huber(0.0, 5.0, delta=2.0) == 8
    own = jaxobj.objective(functools.partial(jaxobj.losses.tweedie, power=1.25))
    assert (own.params, own.link) == ({"power": 1.25}, jnp.exp)


def test_parameters_may_be_positions_or_a_column_of_a_table():
    picked = jaxobj.objective(lambda m, y, at=None: (m - y[at].sum()) ** 2).with_params(at=[0, 2])
    assert picked.loss(np.zeros(1), np.array([[1.0, 10, 2]])) == 9
    levels = jaxobj.losses.quantile.with_params(tau=pd.Series([0.1, 0.9]))
    assert_allclose(
        levels.loss(np.zeros((1, 2)), np.ones(1)),
        jaxobj.losses.quantile.with_params(tau=[0.1, 0.9]).loss(np.zeros((1, 2)), np.ones(1)),
    )
    with pytest.raises(TypeError, match="`link` must be a function"):
        levels.with_options(link="sigmoid")
