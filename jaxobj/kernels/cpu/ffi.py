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

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap
from llvmlite import binding

from jaxobj._core.process import uninterrupted
from jaxobj._core.types import PyTree
from jaxobj.kernels.arrays import Index
from jaxobj.kernels.cpu import ffi_layout, machine_code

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


def integers(*values: Array | int) -> Array:
    return jnp.stack([jnp.asarray(value, jnp.int32) for value in values])


def launch(
    loop: str,
    tasks: Index,
    inputs: Sequence[PyTree],
    *,
    updates: Sequence[PyTree] = (),
    outputs: Sequence[PyTree] = (),
    threads: int | None = None,
) -> Sequence[PyTree]:
    """Run a `module.function` of `loops` on `(*inputs, *updates, *outputs)`, for every task.

    Each is an array, None or a tuple of those. `updates` change in place, and `outputs`, given by
    `room`, start uninitialised. Both are returned. Under one `vmap`, so many `threads` share all
    the members' tasks.
    """
    key = _register_loop(loop, (*inputs, *updates, *outputs))
    results, structure = jax.tree.flatten((*updates, *outputs))
    read, changed = jax.tree.leaves(inputs), jax.tree.leaves(updates)
    count = len(read)

    def call(members: int, is_mapped: Sequence[bool], *operands: Array) -> Sequence[Array]:
        lead = (members,) if any(is_mapped) else ()
        rooms = [room((*lead, *x.shape), x.dtype) for x in results]
        arrays = zip(
            [*operands[:count], *rooms], [*is_mapped[:count], *[lead] * len(rooms)], strict=True
        )
        strides = [_bytes(x) // members if is_own else -1 for x, is_own in arrays]
        size = _bytes(rooms[0])
        is_huge = sys.platform == "linux" and not changed and size >= 2 * _HUGE_PAGE
        control = key, tasks, threads or tasks, members, count, size * is_huge, *strides
        xp = np if isinstance(tasks, int) else jnp
        aliases = {1 + count + i: i for i in range(len(changed))}
        return jax.ffi.ffi_call(_TARGET, rooms, input_output_aliases=aliases)(
            xp.array(control, np.int64), *operands
        )

    def batch(members: int, is_mapped: Sequence[bool], *operands: Array) -> tuple[PyTree, PyTree]:
        own = zip(operands[count:], is_mapped[count:], strict=True)
        each = (x if mapped else jax.lax.broadcast(x, (members,)) for x, mapped in own)
        return list(call(members, is_mapped, *operands[:count], *each)), [True] * len(results)

    def alone(*operands: Array) -> list[Array]:
        return list(call(1, [False] * len(operands), *operands))

    if threads is not None:
        alone = custom_vmap(alone)
        alone.def_vmap(batch)
    return jax.tree.unflatten(structure, alone(*read, *changed))


def _bytes(array: PyTree) -> int:
    return array.size * array.dtype.itemsize
