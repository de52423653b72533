"""What can go wrong when native code runs inside a compiled program."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import run_script

import jaxobj
from jaxobj.kernels.cpu import machine_code, native

LONG_FIT = """
import os, signal, threading, time, jax, numpy as np, jaxobj
X = np.random.default_rng(0).random((200_000, 8), np.float32)
binned, y = jaxobj.bin_features(X), X[:, 0]
def fit(rounds):
    return jaxobj.fit("squared_error", binned, y, rounds=rounds, step="newton")
"""


def test_ctrl_c_while_workers_write_stops_a_fit_and_leaves_the_library_usable():
    printed = run_script(
        LONG_FIT
        + """
before = fit(2).history.train
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    fit(10**5)
except KeyboardInterrupt:
    print(np.array_equal(before, fit(2).history.train))
""",
        timeout=120,
    )
    assert printed == "True\n"


def test_exit_with_a_computation_in_flight_is_clean():
    assert run_script(LONG_FIT + "jax.jit(lambda: fit(100))()\nprint('leaving')") == "leaving\n"


def test_the_loops_are_shipped_compiled_and_need_no_cache_folder():
    """If this fails after a change to the loops, run `make loops`."""
    code = """
        import sys, numpy as np, jaxobj
        x = np.arange(9.0)
        print(jaxobj.grow_tree(x[:, None], x - 4, np.ones(9)).predict([[0]]) > 0)
        print("numba" in sys.modules)
    """
    assert run_script(code, XDG_CACHE_HOME=os.devnull) == "[ True]\nFalse\n"


def test_a_loop_whose_source_has_changed_is_compiled_once(tmp_path):
    code = """
        import sys, jaxobj
        from jaxobj.kernels.cpu import machine_code
        machine_code._source_hash = lambda: "edited"
        print(jaxobj.bin_features([[1], [2]]).codes.ravel(), "numba" in sys.modules)
    """
    printed = [run_script(code, XDG_CACHE_HOME=str(tmp_path)) for _ in range(2)]
    assert printed == ["[1 2] True\n", "[1 2] False\n"]


def test_float64_is_summed_as_float64(kernel):
    X, g = reference.table()
    with jax.enable_x64():
        g, h = g + np.float64(1e-9), np.ones(600)
        for max_bins in (None, 256):
            split = jaxobj.best_split(X, g, h, max_bins=max_bins)
            assert split.gain.dtype == np.float64
            assert_allclose(split.gain, reference.best_gain(X, g, h), rtol=1e-11)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, jnp.bfloat16, np.int8])
def test_other_dtypes_are_converted_before_native_code(dtype):
    X, g = np.array([[0], [1], [2]], dtype), np.array([2, 2, -2], dtype)
    assert jaxobj.best_split(X, g, np.ones(3, dtype), max_bins=4).threshold == 1.5


def test_a_traced_node_out_of_range_touches_no_memory(kernel):
    binned = jaxobj.bin_features([[0], [1], [2]])
    search = jax.jit(
        lambda node: jaxobj.best_split(binned, [1, 2, 3], [1, 1, 1], node=node, num_nodes=2)
    )
    with pytest.raises(ValueError, match=r"`node` .* row 1"):
        search(jnp.array([0, 2**30, -(2**30)])).status.check()


def test_vmap_does_not_copy_the_bins(kernel):
    binned = jaxobj.bin_features(reference.table(601, 7)[0])
    search = jax.jit(jax.vmap(jaxobj.best_split, (None, 0, None)))
    program = search.lower(binned, jnp.ones((13, 601)), jnp.ones(601)).as_text()
    assert "601x7xui8" in program
    assert "13x601x7" not in program


def test_an_exported_program_is_plain_xla():
    X, g = reference.table()
    search = jax.jit(lambda X, g: jaxobj.best_split(X, g, jnp.ones_like(g), max_bins=64).gain)
    assert "jaxobj_loop" in search.lower(X, g).as_text()
    assert "custom_call" not in jax.export.export(search, platforms=["cuda"])(X, g).mlir_module()
    expected = reference.best_gain(X, g, np.ones(600))
    assert_allclose(jax.export.export(search)(X, g).call(X, g), expected, rtol=1e-5)


@pytest.mark.parametrize(("tasks", "features", "outputs"), [(3, 1, 1), (7, 131, 1), (16, 6, 3)])
def test_any_number_of_cores_features_and_outputs(monkeypatch, rng, tasks, features, outputs):
    monkeypatch.setattr(native, "tasks_for", lambda steps: tasks)
    X, g = rng.normal(size=(2003 + tasks, features)), rng.normal(size=(2003 + tasks, outputs))
    trees = []
    for name in ("numba", "xla"):
        with jaxobj.use_kernel(name):
            tree = jaxobj.grow_tree(X, g, np.ones_like(g), max_depth=5, min_child_weight=20)
            trees.append((tree.threshold, tree.predict(X)))
    assert_array_equal(trees[0][0], trees[1][0])
    assert_allclose(trees[0][1], trees[1][1], atol=1e-6)


MIXED_TABLE = """
import jax, numpy as np, jaxobj
from jaxobj.kernels.cpu import native
rng = np.random.default_rng(0)
levels = [2, 2, 2, 2, 2, 2, 3, 5, 7, 1, 12, 40, 200, 2, 9]
X = np.c_[rng.normal(size=70_000), rng.integers(0, levels, (70_000, 15))].astype(np.float32)
X[:, 1], X[:, 11] = X[:, 14], X[:, 11] + 40 * X[:, 3]  # a tie, and categories that a node lacks
signal = np.sin(X @ rng.normal(size=(16, 3)) / 9) + X[:, 1:2] * X[:, 8:9] / 3 + 3 * X[:, 3:4]
X[rng.random(X.shape) < 0.03] = np.nan
binned = jaxobj.bin_features(X, categorical=[8, 11])
assert binned.stored.bundles is not None

def grow(kernel, tasks, g, **options):
    native.tasks_for = lambda steps: tasks
    jax.clear_caches()
    with jaxobj.use_kernel(kernel):
        return jaxobj.grow_tree(binned, g, np.ones_like(g), **options)

for g, options in ((signal, {}), (signal[:, 0], dict(max_leaves=40, min_child_rows=9))):
    many, one, plain = (grow(*x, g, **options) for x in (("numba", 7), ("numba", 1), ("xla", 1)))
    jax.tree.map(np.testing.assert_array_equal, many, one)
    for field in ("feature", "threshold", "missing_left", "left_categories"):
        np.testing.assert_array_equal(getattr(many, field), getattr(plain, field))
    np.testing.assert_allclose(many.value, plain.value, atol=1e-6)
    print(many.is_categorical.any())
"""


def test_threads_bundles_and_dirty_memory_leave_no_trace():
    assert run_script(MIXED_TABLE, MALLOC_PERTURB_="165") == "True\nTrue\n"


def test_the_library_changes_no_global_setting():
    jaxobj.best_split([[0], [1]], [1, -1], [1, 1])
    assert jnp.zeros(1).dtype == np.float32


def test_a_damaged_cache_file_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr(machine_code.platformdirs, "user_cache_path", lambda name: tmp_path)
    code = machine_code._object_file("calls.handle", None)
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    for damaged in (b"", whole[:1000]):
        file.write_bytes(damaged)
        assert machine_code._object_file("calls.handle", None) == code
        assert file.read_bytes() == whole
