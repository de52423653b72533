"""Living in a process: `debug_nans`, Ctrl-C, forks, containers, the clock and other jaxlibs."""

import contextlib
import io
import os
import re
import shutil
import signal
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import tqdm
from numpy.testing import assert_allclose

import jaxobj
from jaxobj._core import memory
from jaxobj._core.process import uninterrupted
from jaxobj.boosting import loop
from jaxobj.kernels import dispatch
from jaxobj.kernels.cpu import ffi, ffi_layout, machine_code
from jaxobj.kernels.cpu.native import NativeKernel
from jaxobj.kernels.cpu.plain import CpuKernel

X, y = reference.table(60, 3, missing=0)
ONES, GIB = np.ones(60, np.float32), 2**30
OPTIONS = dict(rounds=4, max_depth=2, step="newton")


@pytest.fixture
def debugging():
    """As a user turns it on: for the whole process."""
    for flag in ("jax_debug_nans", "jax_debug_infs"):
        jax.config.update(flag, True)
    yield
    for flag in ("jax_debug_nans", "jax_debug_infs"):
        jax.config.update(flag, False)


def test_clean_data_runs_under_debug_nans_and_leaves_it_on(debugging):
    log = jax.jit(jnp.log)
    log(1.0), log(1.0)
    model = jaxobj.fit("squared_error", X, y, **OPTIONS)
    state = jaxobj.step(jaxobj.init("squared_error", X, y, **OPTIONS))
    assert_allclose(state.model().predict(X), model.predict(X, rounds=1), rtol=1e-5)
    assert_allclose(model.intercept + model.trees.predict(X).sum(0), model.predict(X), atol=1e-5)
    assert "yes" in repr(model.trees[0])
    assert jaxobj.grow_tree(X, y, ONES, max_depth=2).predict(X).shape == y.shape
    assert jaxobj.best_split(X, y, ONES).gain > 0
    with pytest.raises(FloatingPointError, match="log"):
        log(-1.0)


def test_debug_nans_finds_the_line_in_a_loss(debugging):
    def faulty(margin, y):
        return jnp.sqrt(margin - y - 100)

    with pytest.raises(FloatingPointError, match="sqrt") as caught:
        jaxobj.objective(faulty).loss(0 * y, y)
    assert "faulty" in [entry.name for entry in caught.traceback]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows only spawns")
def test_a_first_call_survives_ctrl_c_and_a_later_fork_is_refused():
    printed = reference.run_script("""
        import os, signal, sys, jaxobj

        def in_child(*calls):
            if os.fork() == 0:
                signal.alarm(100)
                for call in calls:
                    try:
                        print(call(), flush=True)
                    except RuntimeError as error:
                        print("spawn" in str(error) and "spawn", flush=True)
                os._exit(0)
            os.wait()

        def weight():
            return jaxobj.compute_leaf_weight([2.0], [1.0])

        def press_ctrl_c(event, arguments):
            if event == "import" and arguments[0] in pending:
                pending.remove(arguments[0])
                signal.raise_signal(signal.SIGINT)

        def gain():
            return jaxobj.best_split([[0], [1]], [1, -1], [1, 1]).gain

        in_child(lambda: jaxobj.losses.squared_error.loss([0.0], [0.0]))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pending = {"llvmlite.binding.targets", "platformdirs.api"}  # the first kernel imports them
        sys.addaudithook(press_ctrl_c)
        for _ in range(3):
            try:
                print(gain(), pending, flush=True)
                break
            except KeyboardInterrupt:
                pass
        in_child(gain, weight, lambda: jaxobj.fit("squared_error", [[0]], [0]))
    """)
    assert printed.split() == ["0.0", "0.5", "set()", "spawn", "spawn", "spawn"]


def test_ctrl_c_is_put_off_and_not_lost():
    events = []
    usual = signal.signal(signal.SIGINT, lambda *_: events.append("handled"))
    try:
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
            events.append("finished")
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert events == ["finished", "handled", "handled"]


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": GIB}),
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": GIB}),
        ("0::/pod/app", {"pod/app/memory.max": GIB, "pod/memory.max": 2 * GIB}),
        ("5:cpu:/b\n4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": GIB}),
        ("4:memory:/docker/on/the/host", {"memory/memory.limit_in_bytes": GIB}),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}),
        ("0::/", {"memory.max": "max"}),
        (None, {}),
    ],
)
def test_the_memory_refusal_respects_a_container(own, files, tmp_path, monkeypatch):
    for name, text in (files | ({"own": own} if own else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_ALL_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_main_memory", lambda: 4 * GIB)
    expected = r"\(cgroup\) allows 1.0 GiB" if GIB in files.values() else "device has 4.0 GiB"
    with pytest.raises(MemoryError, match=f"{expected}. Lower `rounds`"):
        jaxobj.fit("squared_error", X, y, rounds=10**7)


def drawn_bars(monkeypatch, seconds_a_round, first_search):
    """What 100 rounds print, on a clock by which each program takes ten minutes to compile."""
    now, programs, screen = [0.0], set(), io.StringIO()

    def stretch(problem, progress, rounds):
        start, rounds = progress.rounds, int(rounds)
        if problem.is_plain:
            rounds = min(rounds, first_search + 1 - start)
        now[0] += seconds_a_round * rounds + 600 * (problem.is_plain not in programs)
        programs.add(problem.is_plain)
        steps = np.arange(start, start + rounds) >= first_search
        end = types.SimpleNamespace(rounds=start + rounds, is_stopped=False)
        return end, (None, jaxobj.History(steps, None, steps))

    plan = types.SimpleNamespace(look=types.SimpleNamespace(trusts_newton=True))
    problem = loop.Problem(*[None] * 11, shape=(), is_auto=True, learnt={}, plan=plan)
    monkeypatch.setattr(loop, "_stretch", stretch)
    monkeypatch.setattr(loop, "_capacity", lambda _: 256)
    monkeypatch.setattr(loop, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(tqdm.std, "time", lambda: now[0])
    monkeypatch.setattr(sys, "stderr", screen)
    progress = types.SimpleNamespace(rounds=0, together=None)
    with contextlib.closing(loop.Bar(True)) as bar:
        bar.expect(100)
        loop.Runner(problem, progress, bar).run(progress, 100)
    return screen.getvalue()


@pytest.mark.parametrize("first_search", [0, 2, 50, 100])
def test_the_progress_bar_leaves_compilation_out(monkeypatch, first_search):
    assert drawn_bars(monkeypatch, 0.01, first_search) == ""
    bars = drawn_bars(monkeypatch, 1.0, first_search).split("\r")
    assert re.search("<00:(39|40),", next(bar for bar in bars if " 60/100" in bar))


@pytest.mark.parametrize("name", ["cpu/loops/intrinsics.py", "cpu/operands.py", "formulae.py"])
def test_a_change_to_any_compiled_source_is_a_new_cache_key(name, tmp_path):
    shutil.copytree(Path(ffi.__file__).parents[1], tmp_path, dirs_exist_ok=True)
    assert machine_code._source_hash.__wrapped__(tmp_path) == machine_code._source_hash()
    (tmp_path / name).write_text("")
    assert machine_code._source_hash.__wrapped__(tmp_path) != machine_code._source_hash()


@pytest.mark.parametrize(
    ("old", "new", "is_known"),
    [
        ("#define XLA_FFI_API_MINOR ", "#define XLA_FFI_API_MINOR 9", True),
        ("XLA_FFI_Future* future;", "XLA_FFI_Future* future; int added;", True),
        ("#define XLA_FFI_API_MAJOR 0", "#define XLA_FFI_API_MAJOR 1", False),
        ("XLA_FFI_ExecutionStage stage;", "", False),
        ("void** args;", "void** args; int added;", False),
        ("_XLA_FFI_API_STRUCT_FIELD(XLA_FFI_Stream_Get);", "", False),
    ],
)
def test_an_unknown_ffi_layout_gets_a_warning_and_xla(old, new, is_known, tmp_path, monkeypatch):
    name = "xla/ffi/api/c_api.h"
    header = Path(jax.ffi.include_dir(), name).read_text()
    assert old in header
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text(header.replace(old, new))
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    monkeypatch.setattr(ffi, "can_run", ffi.can_run.__wrapped__)
    if is_known:
        assert dispatch._kernel_type("cpu", "auto") is NativeKernel
    else:
        with pytest.warns(UserWarning, match="unknown layout.*XLA kernel is used"):
            assert dispatch._kernel_type("cpu", "auto") is CpuKernel


@pytest.mark.parametrize(("release", "is_known"), [("0.10.0", True), ("1.0.0", False)])
def test_without_a_header_the_release_decides(release, is_known, tmp_path, monkeypatch):
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    monkeypatch.setattr("jaxlib.version.__version__", release)
    assert ffi_layout.is_known() == is_known
