"""Run by `test_devices.py`, with four CPU devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj

ROWS = 4 * 1303
X, y = reference.table(ROWS)
X[:, 3] = np.random.default_rng(0).normal(size=ROWS)
MESH = jax.make_mesh((4,), ("rows",))
AUTOMATIC = jax.make_mesh((4,), ("rows",), (AxisType.Auto,))


def shard(arrays, mesh=MESH):
    return jax.device_put(arrays, NamedSharding(mesh, P("rows")))


def test_shards_agree_on_cuts_gains_and_the_best_split(kernel):
    whole, parts = (jaxobj.bin_features(x, categorical=[4]) for x in (X, shard(X)))
    assert_array_equal(parts.thresholds, whole.thresholds)
    assert_array_equal(parts.codes, whole.codes)
    assert parts.codes.addressable_shards[0].data.shape == (ROWS // 4, 5)
    for search in (jaxobj.split_gains, jaxobj.best_split):
        expected = search(whole, y, y**2).gain
        assert_allclose(search(parts, *shard((y, y**2))).gain, expected, rtol=1e-5, atol=1e-5)


def test_shards_with_many_distinct_values_agree_on_nearly_equal_bins(rng):
    binned = jaxobj.bin_features(shard(np.sort(rng.lognormal(size=(200_000, 1)), axis=0)))
    assert_allclose(np.bincount(np.asarray(binned.codes)[:, 0])[1:], 200_000 / 255, rtol=0.02)


@pytest.mark.parametrize(
    ("loss", "name"), [("squared_error", "numba"), ("absolute", "numba"), ("absolute", "gpu")]
)
def test_the_model_equals_the_one_device_model(loss, name):
    weight = np.arange(ROWS, dtype=np.float32) % 3

    def fit(X, y, weight):
        return jaxobj.fit(
            loss, X, y, sample_weight=weight, rounds=4, max_depth=3, validation=(X, y)
        )

    with jaxobj.use_kernel(name):
        model = fit(*shard((X, y, weight)))
        predicted = model.predict(shard(X))
    expected = fit(X, y, weight)
    assert predicted.addressable_shards[0].data.shape == (ROWS // 4,)
    assert_allclose(predicted, expected.predict(X), atol=1e-4)
    assert_allclose(model.predict(X[:7]), expected.predict(X[:7]), atol=1e-4)
    assert_allclose(model.history.validation, expected.history.validation, rtol=1e-5)


def test_results_mix_with_a_users_arrays_inside_a_mesh_context():
    options = dict(rounds=4, max_depth=3, step="newton")
    with jax.set_mesh(MESH):
        features, labels = shard((X, y))
        model = jaxobj.fit("squared_error", features, labels, **options)
        error = jnp.mean((model.predict(features) - labels) ** 2) / 2
    assert_allclose(error, model.history.train[-1], rtol=1e-5)


def test_padding_with_weight_zero_serves_any_number_of_rows():
    padded = shard(
        [np.pad(a[:-3], [(0, 3)] + [(0, 0)] * (a.ndim - 1)) for a in (X, y, np.ones_like(y))]
    )
    options = dict(rounds=4, max_depth=3, step="newton")
    model = jaxobj.fit("squared_error", *padded[:2], sample_weight=padded[2], **options)
    assert_allclose(
        model.predict(X),
        jaxobj.fit("squared_error", X[:-3], y[:-3], **options).predict(X),
        atol=1e-5,
    )


@pytest.mark.parametrize("is_binned", [True, False])
def test_no_device_gathers_the_rows(is_binned):
    def train(data, y, weight):
        options = dict(sample_weight=weight, max_depth=2, subsample=0.5, key=jax.random.key(0))
        return jaxobj.fit("absolute", data, y, **options).predict(data)

    data = jaxobj.bin_features(shard(X)) if is_binned else shard(X)
    program = jax.jit(train).lower(data, *shard((y, y**2))).compile().as_text()
    assert "all-reduce" in program
    whole = [
        line
        for line in program.splitlines()
        if re.search(rf"[\[,]{ROWS}[\],]", line.split("metadata")[0])
    ]
    # Binning exchanges a summary of each column, which for so few rows has an entry for each.
    assert [line for line in whole if is_binned or f"[{ROWS},5]" in line or "u8[" in line] == []


def test_a_batch_of_models_can_be_sharded():
    binned, lambdas = jaxobj.bin_features(X), jnp.array([0.1, 1, 10, 100])

    def loss(reg_lambda):
        return jaxobj.fit(
            "squared_error", binned, y, rounds=3, max_depth=2, reg_lambda=reg_lambda
        ).history.train

    spread = jax.shard_map(
        jax.vmap(loss), mesh=AUTOMATIC, in_specs=P("rows"), out_specs=P("rows"), check_vma=False
    )
    assert_allclose(jax.jit(spread)(lambdas), jax.vmap(loss)(lambdas), rtol=1e-6)


def test_in_a_users_shard_map_results_are_typed_as_varying():
    def gain(X, y):
        return jaxobj.best_split(X, y, y**2, max_bins=16).gain[None]

    with pytest.raises(ValueError, match="replicat"):
        jax.shard_map(gain, mesh=AUTOMATIC, in_specs=P("rows"), out_specs=P())(X, y)
    gains = jax.jit(jax.shard_map(gain, mesh=AUTOMATIC, in_specs=P("rows"), out_specs=P("rows")))(
        X, y
    )
    assert_allclose(gains[0], gain(X[: ROWS // 4], y[: ROWS // 4])[0], rtol=1e-6)
