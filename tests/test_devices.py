"""Sharded rows, on four CPU devices and in two processes, and the program that a GPU runs."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import jaxobj
from jaxobj.data import codes as encoding
from jaxobj.kernels import dispatch
from jaxobj.kernels.gpu import cuda, plain
from jaxobj.splits.binned import footprint
from jaxobj.splits.stats import Channels

HERE = Path(__file__).parent
X, y = reference.table(1200)


def test_four_devices():
    """The number of devices is fixed when JAX starts, so these checks need their own process."""
    arguments = ["-q", "-x", "-p", "no:cacheprovider", str(HERE / "on_four_devices.py")]
    code = f"import pytest; raise SystemExit(pytest.main({arguments}))"
    assert "passed" in reference.run_script(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")


@pytest.mark.slow
def test_two_processes_agree_with_one_and_a_survivor_gets_an_error():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, str(HERE / "in_two_processes.py"), f"127.0.0.1:{port}"]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    survivor, victim = (subprocess.Popen([*command, str(rank)], **pipes) for rank in range(2))
    try:
        printed, errors = survivor.communicate(timeout=180)
    finally:
        for process in (survivor, victim):
            process.kill()
            process.communicate()
    assert printed.splitlines()[-2:] == ["same model", "error"], errors


STAGES = {
    "derivatives": lambda X, y: jaxobj.losses.huber.derivatives(0 * y, y),
    "safe_derivatives": lambda X, y: jaxobj.losses.huber.safe_derivatives(0 * y, y),
    "intercept": lambda X, y: jaxobj.losses.normal.intercept(y),
    "textbook": lambda X, y: jaxobj.compute_split_gain(y, y**2, -y, y**2),
    "split_gains": lambda X, y: jaxobj.split_gains(X, y, y**2).gain,
    "best_split": lambda X, y: jaxobj.best_split(X, y, y**2, max_bins=64).gain,
    "grow_tree": lambda X, y: jaxobj.grow_tree(X, y, y**2, max_depth=2, categorical=[1]).predict(X),
    "fit": lambda X, y: jaxobj.fit("absolute", X, y, max_depth=2, validation=(X, y)).predict(X),
}


@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_lowers_for_cuda_without_the_host(stage):
    program = jax.export.export(jax.jit(STAGES[stage]), platforms=["cuda"])(X, y).mlir_module()
    assert "stablehlo" in program
    assert "callback" not in program
    assert "jaxobj_loop" not in program


def test_the_gpu_program_in_small_chunks_gives_the_cpu_model(monkeypatch):
    monkeypatch.setattr(plain, "_CHUNK", 2500)
    options = dict(rounds=3, max_depth=3, categorical=[4], sample_weight=np.arange(1200) % 3)
    with jaxobj.use_kernel("gpu"):
        margin = jaxobj.fit("squared_error", X, y, **options).margin(X)
    assert_allclose(margin, jaxobj.fit("squared_error", X, y, **options).margin(X), atol=1e-6)


def test_nested_batches_in_overlapping_groups_equal_their_members(monkeypatch):
    binned, g, lambdas = jaxobj.bin_features(X), np.stack([y, y**2]), np.geomspace(1, 1000, 7)

    def gain(g, reg_lambda):
        return jaxobj.best_split(binned, g, np.ones(1200), reg_lambda=reg_lambda).gain

    member = footprint(binned, 1, Channels(1, False))
    monkeypatch.setattr(dispatch, "_BATCH_BYTES", 6 * member)
    most, usual = [], plain.in_groups
    monkeypatch.setattr(plain, "in_groups", lambda *own: most.append(own[2]) or usual(*own))
    with jaxobj.use_kernel("gpu"):
        batch = jax.jit(jax.vmap(jax.vmap(gain, (None, 0)), (0, None)))
        found = batch(g, lambdas)
    assert set(most) == {6, 3}  # both gradients together, and their seven in threes
    assert_allclose(found, [[gain(own, x) for x in lambdas] for own in g], rtol=1e-5)


def test_an_empty_batch_gives_empty_results():
    with jaxobj.use_kernel("gpu"):
        splits = jax.vmap(lambda g: jaxobj.best_split(X, g, g, max_bins=8))(jnp.zeros((0, 1200)))
    assert splits.gain.shape == (0,)


def test_numpy_rows_go_to_an_accelerator_in_parts_and_stay_there(monkeypatch):
    expected, fetched = jaxobj.bin_features(X, categorical=[4]), []
    monkeypatch.setattr(encoding, "_CELLS_AT_A_TIME", 2500)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(
        jax, "device_get", lambda x, get=jax.device_get: fetched.append(x) or get(x)
    )
    jax.tree.map(assert_array_equal, jaxobj.bin_features(X, categorical=[4]), expected)
    assert max(x.size for x in jax.tree.leaves(fetched)) == 1


def test_a_jax_that_lacks_the_ptx_call_gets_a_warning_and_plain_xla(monkeypatch):
    monkeypatch.setattr(cuda, "has_card", lambda: True)  # and a CPU does lack it
    monkeypatch.setattr(dispatch, "can_run", cuda.can_run.__wrapped__)
    with pytest.warns(UserWarning, match="CUDA kernel cannot run"):
        assert dispatch._kernel_type("cuda", "auto") is plain.GpuKernel


def test_asking_a_cpu_for_the_cuda_kernel_is_an_error():
    with jaxobj.use_kernel("cuda"), pytest.raises(ValueError, match="NVIDIA card"):
        jaxobj.best_split(X, y, y**2)


@pytest.mark.parametrize("loss", ["squared_error", "absolute"])
def test_arrays_on_the_device_stay_there(loss):
    features, labels = jnp.asarray(X), jnp.asarray(y)
    with jax.transfer_guard("disallow"):
        binned = jaxobj.bin_features(features)
        g, h = getattr(jaxobj.losses, loss).safe_derivatives(labels, labels)
        jaxobj.best_split(binned, g, h)
        model = jaxobj.fit(
            loss, binned, labels, rounds=3, max_depth=3, validation=(features, labels)
        )
        predicted = model.predict(features)
    assert_allclose(model.objective.loss(predicted, y), model.history.validation[-1], rtol=1e-5)
