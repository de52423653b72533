"""Call Numba loops from a compiled JAX program, on XLA's own threads.

One handler is registered with XLA's foreign function interface. It shares a loop's tasks between
the calling thread and XLA's pool, and returns when all are done. No Python runs in a call, so
there is no lock to wait for, and neither an exception nor the interpreter's exit can cut in.
"""

import ctypes
import functools
import hashlib
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numba
import numpy as np
from llvmlite import binding
from numba import carray
from numba.extending import register_jitable

from jaxobj._core.process import uninterrupted
from jaxobj._core.types import PyTree
from jaxobj.kernels.cpu import ffi_layout as xla
from jaxobj.kernels.cpu.intrinsics import (
    as_operands,
    atomic_add,
    call_address,
    operand_types,
    pointer,
    symbol_address,
    type_of,
    wait_for,
)

# A call's first argument controls it.
_KEY, _TASK_COUNT, _INPUTS, _FIRST_OUTPUT_BYTES = range(4)
# A job is shared by the threads of one call. The last thread to let go of it frees it.
_TASKS, _CLAIMED, _DONE, _HOLDERS, _OPERANDS = range(5)

_TARGET = "jaxobj_loop"
_IS_LINUX, _HUGE_PAGE, _MADV_HUGEPAGE = sys.platform == "linux", 2**21, 14
# A program names its loop by a stable key, so that JAX's compilation cache can keep it.
_LOOP_SLOTS = 4096
_loops = np.zeros((_LOOP_SLOTS, 2), np.int64)  # key, address
_lock = threading.Lock()

room = jax.ShapeDtypeStruct


@register_jitable
def _words(address: int) -> Any:
    return carray(pointer(address), 64, np.int64)


@register_jitable
def _ask_pool(frame: Any, function: int, first: int, second: int, size: int) -> bool:
    """Call one of the thread pool's functions, and say whether it succeeded."""
    request = np.zeros(5, np.int64)
    request[0], request[2], request[3], request[4] = size, frame[xla.FRAME_CONTEXT], first, second
    api = _words(frame[xla.FRAME_API])
    error = call_address(api[function], request.ctypes.data)
    request[0], request[2] = 24, error
    if error:
        call_address(api[xla.API_ERROR_DESTROY], request.ctypes.data)
    return request[2] == 0


@register_jitable
def _ask_for_huge_pages(address: int, size: int) -> None:
    """XLA's memory is new on each run, and faulting it in 4 KiB at a time is slow."""
    if _IS_LINUX:
        call_address(symbol_address("madvise"), (address & -4096, size, _MADV_HUGEPAGE))


@register_jitable
def _new_job(frame: Any, control: Any, holders: int) -> int:
    inputs, operands = control[_INPUTS], control[_INPUTS] + frame[xla.FRAME_RESULT_COUNT]
    address = call_address(symbol_address("malloc"), 8 * (_OPERANDS + 2 * operands))
    job = _words(address)
    job[_TASKS], job[_CLAIMED], job[_DONE], job[_HOLDERS] = control[_TASK_COUNT], 0, 0, holders
    arguments, results = _words(frame[xla.FRAME_ARGUMENTS]), _words(frame[xla.FRAME_RESULTS])
    for index in range(operands):
        buffer = _words(arguments[1 + index] if index < inputs else results[index - inputs])
        job[_OPERANDS + 2 * index] = buffer[xla.BUFFER_DATA]
        job[_OPERANDS + 2 * index + 1] = buffer[xla.BUFFER_DIMS]
    if control[_FIRST_OUTPUT_BYTES] >= 2 * _HUGE_PAGE:
        _ask_for_huge_pages(job[_OPERANDS + 2 * inputs], control[_FIRST_OUTPUT_BYTES])
    return address


@register_jitable
def _let_go(address: int) -> None:
    if atomic_add(_words(address), _HOLDERS, -1) == 1:
        call_address(symbol_address("free"), address)


def _handle(frame_address: int) -> int:
    frame = _words(frame_address)
    if frame[xla.FRAME_EXTENSION] and _words(frame[xla.FRAME_EXTENSION])[1] & 0xFFFFFFFF == 1:
        metadata = _words(_words(frame[xla.FRAME_EXTENSION])[xla.EXTENSION_METADATA])
        metadata[xla.METADATA_VERSION], metadata[xla.METADATA_TRAITS] = xla.API_VERSION, 0
        return 0
    control = _words(_words(_words(frame[xla.FRAME_ARGUMENTS])[0])[xla.BUFFER_DATA])
    loops, slot = carray(pointer(symbol_address("jaxobj_loops")), (_LOOP_SLOTS, 2), np.int64), 0
    while loops[slot, 0] != control[_KEY]:
        slot += 1
    work, tasks, threads = loops[slot, 1], control[_TASK_COUNT], np.zeros(1, np.int64)
    if tasks > 1:
        _ask_pool(frame, xla.API_THREAD_COUNT, threads.ctypes.data, 0, 32)
    helpers = max(0, min(threads[0], tasks) - 1)

    address = _new_job(frame, control, helpers + 2)
    for _ in range(helpers):
        if not _ask_pool(frame, xla.API_SCHEDULE, work, address, 40):
            _let_go(address)
    # This thread works too, and waits only for tasks under way: a busy pool cannot block it.
    call_address(work, address)
    wait_for(_words(address), _DONE, tasks)
    _let_go(address)
    return 0


def _compile(function: Callable[[int], int], name: str) -> Any:
    function.__qualname__ = name  # a cache file and a symbol of its own
    compiler = functools.partial(numba.cfunc, "int64(int64)", error_model="numpy")
    try:
        return compiler(cache=True)(function)
    except RuntimeError:  # no cache folder is writable
        return compiler(cache=False)(function)


@functools.cache
def _register_handler() -> Any:
    binding.add_symbol("jaxobj_loops", _loops.ctypes.data)
    handler = _compile(_handle, f"handle_{_source_hash()[:14]}")
    capsule = jax.ffi.pycapsule(ctypes.cast(handler.address, ctypes.c_void_p))
    jax.ffi.register_ffi_target(_TARGET, capsule, platform="cpu")
    return handler


@functools.cache
def can_run() -> bool:
    """Whether this XLA takes the handler. If its structs had moved, a call would crash."""
    reason = "its foreign function interface has an unknown layout"
    if xla.is_known():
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


@functools.cache
def _source_hash(folder: Path = Path(__file__).parents[1]) -> str:
    """Numba's cache sees changes only to this file, and not to the code that it calls."""
    files = sorted([*folder.glob("*.py"), *folder.glob("cpu/*.py")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


@functools.cache
def _register_loop(loop: Callable[..., None], kinds: Any) -> tuple[int, Any]:
    """Compile `loop` for one list of array types. Returns its key, and the code to keep alive."""
    key = int.from_bytes(
        hashlib.sha256(f"{loop.__name__} {kinds} {_source_hash()}".encode()).digest()[:7]
    )
    operand_types[key] = kinds

    def work(address: int) -> int:
        job = _words(address)
        task = atomic_add(job, _CLAIMED, 1)
        while task < job[_TASKS]:
            loop(task, job[_TASKS], as_operands(key, job[_OPERANDS:]))
            atomic_add(job, _DONE, 1)
            task = atomic_add(job, _CLAIMED, 1)
        _let_go(address)
        return 0

    compiled = _compile(work, f"{loop.__name__}_{key:x}")
    _loops[np.count_nonzero(_loops[:, 0])] = key, compiled.address
    return key, compiled


def launch(
    loop: Callable[..., None],
    tasks: int,
    inputs: Sequence[PyTree],
    *,
    updates: Sequence[PyTree] = (),
    outputs: Sequence[PyTree] = (),
) -> Sequence[PyTree]:
    """Run `loop(task, tasks, (*inputs, *updates, *outputs))` for every task, in parallel.

    Each is an array, None or a tuple of those. `updates` change in place, and `outputs`, given by
    `room`, start uninitialised. Both are returned. The loop is compiled for these dtypes, so it
    never misreads a buffer.
    """
    with uninterrupted(), _lock:  # Numba imports much of itself only when it first compiles
        _register_handler()
        key, _ = _register_loop(loop, type_of((*inputs, *updates, *outputs)))
    results, structure = jax.tree.flatten((*updates, *outputs))
    results = [room(x.shape, x.dtype) for x in results]
    read, changed = jax.tree.leaves(inputs), jax.tree.leaves(updates)
    aliases = {1 + len(read) + i: i for i in range(len(changed))}
    size = results[0].size * results[0].dtype.itemsize if not changed else 0
    control = np.array([key, tasks, len(read), size], np.int64)
    call = jax.ffi.ffi_call(_TARGET, results, input_output_aliases=aliases)
    return jax.tree.unflatten(structure, call(control, *read, *changed))
