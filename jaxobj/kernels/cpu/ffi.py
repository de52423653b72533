"""Call the loops from a compiled JAX program, on XLA's own threads.

One handler is registered with XLA's foreign function interface. No Python runs in a call, so
there is no lock to wait for, and neither an exception nor the interpreter's exit can cut in.
"""

import ctypes
import functools
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import binding

from jaxobj._core.process import uninterrupted
from jaxobj._core.types import PyTree
from jaxobj.kernels.base import Index
from jaxobj.kernels.cpu import ffi_layout, machine_code
from jaxobj.kernels.cpu.operands import CONTROL_TASKS

_TARGET = "jaxobj_loop"
_HUGE_PAGE = 2**21
# A program names its loop by a stable key, so that JAX's compilation cache can keep it.
_loops = np.zeros((4096, 2), np.int64)  # key, address
_lock = threading.Lock()

room = jax.ShapeDtypeStruct


@functools.cache
def _register_handler() -> None:
    binding.add_symbol("jaxobj_loops", _loops.ctypes.data)
    capsule = jax.ffi.pycapsule(ctypes.c_void_p(machine_code.load("calls.handle", None)))
    jax.ffi.register_ffi_target(_TARGET, capsule, platform="cpu")


@functools.cache
def can_run() -> bool:
    """Whether this XLA takes the handler. If its structs had moved, a call would crash."""
    reason = "its foreign function interface has an unknown layout"
    if ffi_layout.is_known():
        try:
            with _lock:
                _register_handler()
            return True
        except jax.errors.JaxRuntimeError as error:  # XLA drops old versions of the interface
            reason = f"{error!s:.200}"
    warnings.warn(
        f"jaxobj's Numba kernel cannot run on JAX {jax.__version__} ({reason}), so the slower XLA "
        "kernel is used. Upgrade jaxobj, or install `jax<0.13`.",
        stacklevel=1,
    )
    return False


def _register_loop(loop: str, operands: PyTree) -> int:
    key = int(machine_code.key_of(loop, operands), 16)
    with uninterrupted(), _lock:  # Numba, if it is needed, must not be left half imported
        _register_handler()
        if key not in _loops[:, 0]:
            _loops[np.count_nonzero(_loops[:, 0])] = key, machine_code.load(loop, operands)
    return key


def launch(
    loop: str,
    tasks: Index,
    inputs: Sequence[PyTree],
    *,
    updates: Sequence[PyTree] = (),
    outputs: Sequence[PyTree] = (),
) -> Sequence[PyTree]:
    """Run a `module.function` of `loops` on `(*inputs, *updates, *outputs)`, for every task.

    Each is an array, None or a tuple of those. `updates` change in place, and `outputs`, given by
    `room`, start uninitialised. Both are returned.
    """
    key = _register_loop(loop, (*inputs, *updates, *outputs))
    results, structure = jax.tree.flatten((*updates, *outputs))
    results = [room(x.shape, x.dtype) for x in results]
    read, changed = jax.tree.leaves(inputs), jax.tree.leaves(updates)
    aliases = {1 + len(read) + i: i for i in range(len(changed))}
    size = results[0].size * results[0].dtype.itemsize
    is_huge = sys.platform == "linux" and not changed and size >= 2 * _HUGE_PAGE
    control: Any = np.array([key, 0, len(read), size * is_huge], np.int64)
    place = np.arange(len(control)) == CONTROL_TASKS
    control = (np if isinstance(tasks, int) else jnp).where(place, tasks, control)
    call = jax.ffi.ffi_call(_TARGET, results, input_output_aliases=aliases)
    return jax.tree.unflatten(structure, call(control, *read, *changed))
