"""What XLA's GPU compiler makes of each stage, for an H100."""

import dataclasses
import re

import h100
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxobj

MIB, GIB = 2**20, 2**30


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def binned(rows, features, categorical=None):
    """The shapes of so many rows, with all 256 bins in use."""
    X = np.random.default_rng(0).integers(0, 255, (600, features))
    small = jaxobj.bin_features(X, categorical=categorical)
    shapes = (jax.ShapeDtypeStruct(s, np.uint8) for s in ((rows, features), (features, rows)))
    return dataclasses.replace(small, stored=type(small.stored)(*shapes))


def temporary(program):
    return program.memory_analysis().temp_size_in_bytes


def launches(program):
    """In all, counting a loop's or a branch's once."""
    own = h100.computations(program).values()
    return sum(op in ("fusion", "custom-call", "copy") for ops in own for op, _ in ops)


def test_split_gains():
    program = h100.compiled(jaxobj.split_gains, binned(10**6, 100), floats(10**6), floats(10**6))
    assert "sum_bins" in program.as_text()
    assert "scatter(" not in program.as_text()
    assert launches(program) <= 50
    assert temporary(program) <= 64 * MIB


@pytest.mark.slow
def test_a_newton_round_at_depth_8_never_waits_for_the_host():
    def fit(X, y):
        return jaxobj.fit("logistic", X, y, max_depth=8, step="newton")

    program = h100.compiled(fit, binned(10**6, 100), floats(10**6))
    operations = [op for op, _ in h100.loop_body(program)]
    assert not {"while", "conditional"} & set(operations)
    assert '"known_trip_count":{"n":"100"}' in program.as_text()
    assert len(operations) <= 130
    assert temporary(program) <= 128 * MIB


def grown_together(members, rows, features, depth, outputs=(), categorical=None, **options):
    def grow(X, g):
        return jaxobj.grow_tree(X, g, jnp.ones_like(g), max_depth=depth, **options)

    X, g = binned(rows, features, categorical), floats(members, rows, *outputs)
    return h100.compiled(jax.vmap(grow, (None, 0)), X, g)


@pytest.mark.parametrize("batch", [(400, 10**4, 20, 6), (5, 10**6, 100, 2)], ids=str)
def test_a_batch_that_fits_in_4_gib_is_one_grid(batch):
    program = grown_together(*batch)
    assert " while(" not in program.as_text()
    assert f"grid_z = {batch[0]} " in program.as_text()
    assert temporary(program) <= 4 * GIB


@pytest.mark.parametrize(
    ("name", "batch", "options", "least"),
    [
        ("auto", (11, 10**5, 100, 2, (100,)), {}, 2),
        ("xla", (11, 10**5, 100, 2, (100,)), {}, 1),
        ("auto", (10_007, 1000, 30, 2, (), [0]), {}, 2),
        ("auto", (10_007, 1000, 32, 3), {"monotone": {0: 1}}, 2),
    ],
    ids=str,
)
def test_a_larger_batch_fills_4_gib_and_no_more(name, batch, options, least):
    with jaxobj.use_kernel(name):
        program = grown_together(*batch, **options)
    assert least * GIB <= temporary(program) <= 4 * GIB


@pytest.mark.slow
def test_grad_of_a_batch_of_fits():
    def loss(reg_lambda, X, y):
        options = dict(rounds=100, max_depth=1, reg_lambda=reg_lambda)
        return jaxobj.fit("squared_error", X, y, **options).history.train[-1]

    slopes = jax.vmap(jax.grad(loss), (0, None, None))
    program = h100.compiled(slopes, floats(3), binned(10**5, 20), floats(10**5))
    assert "sum_bins" in program.as_text()
    assert launches(program) <= 660  # with the searches, and their derivatives, which seldom run
    assert temporary(program) <= 340 * MIB


@pytest.mark.parametrize(("name", "kernels", "memory"), [("auto", 6, 8), ("xla", 25, 512)])
def test_predict_takes_a_few_kernels_for_a_thousand_trees(name, kernels, memory):
    X = np.random.default_rng(0).normal(size=(50, 100))
    model = jaxobj.fit("squared_error", X, X[:, 0], rounds=1000, step="newton")
    with jaxobj.use_kernel(name):
        program = h100.compiled(lambda model, X: model.predict(X), model, floats(10**6, 100))
    assert launches(program) <= kernels
    assert temporary(program) <= memory * MIB


@pytest.mark.slow
def test_sparse_rows_train_and_predict_without_being_made_dense():
    X = jaxobj.bin_features(sparse.random_array((20_000, 5000), density=0.002, rng=0).ceil())

    def margins(X, y):
        return jaxobj.fit("logistic", X, y, rounds=2, max_leaves=4, step="newton").margin(X)

    program = h100.compiled(margins, X, floats(20_000))
    assert temporary(program) < X.shape[0] * X.shape[1] / 4


@pytest.mark.slow
def test_the_default_fit_with_its_trial():
    program = h100.compiled(
        lambda X, y: jaxobj.fit("squared_error", X, y), binned(10**6, 28), floats(10**6)
    )
    assert "sum_bins" in program.as_text()
    assert temporary(program) <= 256 * MIB


def test_sharded_rows_exchange_whole_numbers():
    mesh = jax.sharding.Mesh(h100.devices(2), ("rows",), (jax.sharding.AxisType.Explicit,))
    X, g = (
        jax.ShapeDtypeStruct(shape, np.float32, sharding=jax.NamedSharding(mesh, jax.P("rows")))
        for shape in ((10**4, 4), (10**4,))
    )
    text = jax.jit(lambda X, g: jaxobj.grow_tree(X, g, g, max_depth=2)).lower(X, g).as_text()
    assert "sum_bins" in text
    assert (
        re.findall(r"stablehlo.all_reduce.*?-> tensor<\S*x(\w\d+)>", text, re.S).count("i64") == 2
    )
