import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

from jaxobj import compute_gradients, compute_leaf_weight, compute_split_gain


@pytest.mark.parametrize("kind", [list, np.array, jnp.array])
def test_worked_example(kind):
    squared = compute_gradients(kind([1, 2]), kind([3, 1]))
    assert_array_equal([squared["gradient"], squared["hessian"]], [[2, -1], [1, 1]])
    logistic = compute_gradients(kind([1, 0]), kind([0, 0]), "logistic")
    assert_array_equal([logistic["gradient"], logistic["hessian"]], [[-0.5, 0.5], [0.25, 0.25]])
    assert compute_leaf_weight(kind([1, 2, 3]), kind([1, 1, 1])) == -1.5
    gain = compute_split_gain(kind([-2, -4]), kind([1, 1]), kind([2]), kind([1]), 1.0, 0.5)
    assert_allclose(gain, (36 / 3 + 4 / 2 - 16 / 4) / 2 - 0.5)


@pytest.mark.parametrize(
    "rules",
    [dict(reg_alpha=2.0), dict(max_delta_step=0.1), dict(reg_alpha=0.5, max_delta_step=0.3)],
)
def test_l1_and_limits_match_the_reference(rng, rules):
    g, h, left = rng.normal(0.3, 1, 20), rng.random(20), np.arange(20) < 8
    assert_allclose(compute_leaf_weight(g, h, **rules), reference.weight(g, h, **rules), rtol=1e-5)
    gain = compute_split_gain(g[left], h[left], g[~left], h[~left], **rules)
    assert_allclose(gain, reference.gain(left, g, h, **rules), atol=1e-5)


@pytest.mark.parametrize("outputs", [2, 7])
def test_full_hessian_weights_match_a_float64_solve(rng, outputs):
    g, root = rng.normal(size=(30, outputs)), rng.normal(size=(30, outputs, outputs))
    h = root @ root.swapaxes(1, 2)
    assert_allclose(compute_leaf_weight(g, h), reference.weight(g, h), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    "h", [np.eye(3) - 1 / 3, np.diag([2.0, -1, 1]), [[1, 3, 0], [3, 1, 0], [0, 0, 0]]]
)
def test_singular_and_indefinite_hessians_give_finite_downhill_steps(h):
    g = np.array([1.0, -0.25, -0.75])
    weight = compute_leaf_weight(g[None], np.array(h)[None], 0.0)
    assert abs(weight).max() < 10
    assert g @ weight < 0


def test_empty_sides_and_no_curvature_are_defined():
    assert compute_leaf_weight([], []) == 0
    assert compute_leaf_weight([1.0], [0.0], 0.0) == 0
    assert compute_split_gain([], [], [1.0], [1.0], 0.0, 0.25) == -0.25
    assert compute_split_gain([1.0], [0.0], [2.0], [0.0], 0.0) == 0
    assert jax.grad(lambda g: compute_leaf_weight(g, jnp.zeros(1), 0.0))(jnp.ones(1)) == 0


def test_transformations():
    g, h, lambdas = jnp.array([1.0, 3.0]), jnp.ones(2), jnp.array([0.0, 2.0])
    assert_array_equal(jax.jit(jax.vmap(lambda x: compute_leaf_weight(g, h, x)))(lambdas), [-2, -1])
    assert_allclose(jax.grad(compute_leaf_weight, 2)(g, h, 2.0), 4 / 16)
    assert_allclose(jax.grad(compute_split_gain)(g, h, -g, h), [4 / 3, 4 / 3], rtol=1e-6)
    assert jax.grad(compute_leaf_weight)(jnp.zeros(1), jnp.ones(1)) == -0.5
    assert np.isnan(jax.jit(compute_leaf_weight)(g, h, -1.0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [1]), "`gradient` has shape"),
        (([[1], [2]], [1, 1]), "`gradient` has shape"),
        (([1, np.nan], [1, 1]), "`gradient` is NaN or infinite in row 1"),
        (([1, 1], [np.inf, 1]), "`hessian` is NaN or infinite in row 0"),
        (([1], [1], -1), "`reg_lambda`"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        compute_leaf_weight(*arguments)
