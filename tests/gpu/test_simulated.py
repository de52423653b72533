"""The CUDA kernel's logic, in the simulator, against float64 brute force and the CPU's kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import simulator
from numpy.testing import assert_allclose, assert_array_equal
from test_trees import assert_greedy

import jaxobj
from jaxobj.kernels import xla
from jaxobj.kernels.arrays import Codes, Level
from jaxobj.kernels.gpu.cuda import CudaKernel

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")  # words wrap by design


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    simulator.install(monkeypatch)


def on_cuda(function, *arguments, **options):
    with jaxobj.use_kernel("cuda"):
        return jax.block_until_ready(function(*arguments, **options))


def assert_same_trees(found, expected):
    for name in ("feature", "threshold", "missing_left", "left", "left_categories"):
        assert_array_equal(getattr(found, name), getattr(expected, name))
    assert_allclose(found.value, expected.value, rtol=1e-5, atol=1e-7)


def test_gains_by_node_in_two_groups_of_features(rng):
    X, g = reference.table(150, 18)
    h, node = rng.random(150), np.arange(150) % 3 - 1
    gains = on_cuda(jaxobj.split_gains, jaxobj.bin_features(X), g, h, node=node, num_nodes=2)
    for index, own in enumerate((node == 0, node == 1)):
        expected = reference.gains(X[own], g[own], h[own], np.asarray(gains.threshold[index]))
        assert_allclose(gains.gain[index], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_every_node_is_the_greedy_choice_with_all_256_bins(rng):
    X = rng.integers(0, 200, (400, 3)).astype(np.float32)
    g, h = np.sin(X[:, 0] / 30) + rng.normal(size=400), rng.random(400)
    tree = on_cuda(jaxobj.grow_tree, jaxobj.bin_features(X), g, h, max_depth=3)
    assert tree.is_leaf[:7].sum() == 0
    assert_greedy(tree, X, g, h, reg_lambda=1.0, min_child_weight=1.0)


def test_a_tree_deeper_than_its_rows_can_fill():
    X, g = np.arange(4.0)[:, None], np.array([1.0, 10, 100, 1000])
    options = dict(max_depth=4, reg_lambda=0)
    tree = on_cuda(jaxobj.grow_tree, jaxobj.bin_features(X), g, np.ones(4), **options)
    assert_allclose(tree.predict(X), -g, rtol=1e-6)


def test_small_gradients_survive_beside_huge_ones_in_any_order_of_rows(rng):
    X, g = rng.integers(0, 2, (200, 1)).astype(float), rng.normal(size=200).astype(np.float32)
    g[X[:, 0] == 1] *= 1e10
    splits = [
        on_cuda(jaxobj.best_split, jaxobj.bin_features(X[order]), g[order], np.ones(200))
        for order in (np.arange(200), rng.permutation(200))
    ]
    small = X[:, 0] == 0
    expected = reference.weight(g[small], np.ones(small.sum()))
    assert_allclose(splits[0].left_weight, expected, rtol=1e-4)
    jax.tree.map(assert_array_equal, *splits)


@pytest.mark.slow
def test_a_fit_with_weights_and_narrow_and_wide_categories(rng):
    X, y = reference.table(200, 3)
    X[:, 1], X[:, 2] = rng.integers(0, 5, 200), 50 * rng.integers(0, 8, 200)
    y = y + 2 * (X[:, 1] == 3) + 2 * (X[:, 2] % 100 == 0)
    binned = jaxobj.bin_features(X, categorical=[1, 2])
    options = dict(rounds=1, max_depth=3, sample_weight=np.arange(200) % 3)
    model = on_cuda(jaxobj.fit, "squared_error", binned, y, **options)
    assert binned.codes.dtype == np.uint16
    assert set(model.trees.feature[0, :7].tolist()) == {0, 1, 2}
    assert_same_trees(model.trees, jaxobj.fit("squared_error", binned, y, **options).trees)


@pytest.mark.parametrize("categorical", [None, [1]])
def test_predictions_equal_the_cpus(rng, categorical):
    X, y = reference.table(300, 4)
    options = dict(rounds=5, max_depth=3, categorical=categorical, step="newton")
    model = jaxobj.fit("squared_error", X, np.c_[y, y**2, -y], **options)
    rows = np.r_[X[:135], np.full((5, 4), [[-1], [0.5], [99], [np.inf], [-np.inf]])]
    for rounds in (3, 5):
        found = on_cuda(model.predict, rows, rounds=rounds)
        assert_allclose(found, model.predict(rows, rounds=rounds), rtol=1e-6)


def test_a_batch_of_models_predicts():
    X, y = reference.table(40, 3)
    options = dict(rounds=5, max_depth=1, step="newton")
    models = jax.vmap(lambda y: jaxobj.fit("squared_error", X, y, **options))(np.stack([y, y**2]))
    predict = jax.vmap(lambda model: model.predict(X))
    assert_allclose(on_cuda(predict, models), predict(models), rtol=1e-6)


def test_predicting_no_rows_or_in_another_precision():
    X, y = reference.table(50, 3)
    model = jaxobj.fit("squared_error", X, y, rounds=5, max_depth=1, step="newton")
    assert on_cuda(model.predict, X[:0]).shape == (0,)
    with jax.enable_x64():
        assert_allclose(on_cuda(model.predict, X), model.predict(X), rtol=1e-6)


def test_nested_batches_in_float64():
    X, g = reference.table(60, 3)
    with jax.enable_x64():
        binned, g = jaxobj.bin_features(X), jnp.stack([g, g**2]).astype(float)

        def grow(g, reg_lambda):
            return jaxobj.grow_tree(binned, g, jnp.ones(60), max_depth=2, reg_lambda=reg_lambda)

        batch = jax.vmap(jax.vmap(grow, (None, 0)), (0, None))
        lambdas = jnp.array([0.1, 30.0])
        found, expected = on_cuda(batch, g, lambdas), batch(g, lambdas)
    assert_same_trees(found, expected)
    assert_allclose(found.gain, expected.gain, rtol=1e-12)


def test_more_nodes_than_a_block_counts_by_itself(rng):
    rows, width = 300, 128
    binned = jaxobj.bin_features(rng.integers(0, 3, (rows, 2)))
    codes, node = Codes(*binned.stored), rng.integers(width - 1, 2 * width - 1, rows, np.int32)
    first, stop, place = width - 1, 2 * width - 1, np.arange(width, dtype=np.int32)
    left = np.where(place % 5 > 0, stop + 2 * place, first + place)
    arrays = place % 2, left, rng.random((width, 4)) < 0.5, rng.random(width) < 0.5
    level = Level(first, stop, *map(jnp.asarray, arrays))
    # Each node's list starts where the rows of the nodes before it end.
    counts = np.bincount(node - first, minlength=width)
    lists = np.zeros((2 * width, 4), np.int32)
    lists[width // 2 : width, :2] = np.c_[(counts.cumsum() - counts)[::2], counts[::2]]
    with jax.enable_x64():
        moved, order, lists, _ = CudaKernel().route(level, codes, [True], node, lists, 1)
    expected, pair = map(np.asarray, xla.route(level, codes, jnp.asarray(node)))
    assert_array_equal(moved, expected)
    for index, (start, count) in enumerate(np.asarray(lists)[width:, :2]):
        assert_array_equal(np.sort(order[start : start + count]), np.flatnonzero(pair == index))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_groups_overflow_does_not_spoil_the_others_sums(rng, dtype):
    group = np.r_[rng.integers(0, 6, 599), 4100].astype(np.int32)
    values = rng.normal(size=(600, 2)) * 10.0 ** (12 * (group[:, None] % 6) - 30)
    values[np.flatnonzero(group == 1)[0]] = np.inf, np.nan
    values[np.flatnonzero(group == 2)[:2]] = [-np.inf, -np.inf], [np.inf, 0]
    values, expected = values.astype(dtype), np.zeros((4101, 2))
    with np.errstate(invalid="ignore"):
        np.add.at(expected, group, values.astype(float))
    with jax.enable_x64():
        assert_allclose(CudaKernel().group_sums(values, group, 4101), expected, rtol=1e-13)
