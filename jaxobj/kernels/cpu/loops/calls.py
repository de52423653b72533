"""One call from XLA. Its tasks are shared between the calling thread and XLA's pool."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxobj.kernels.cpu import ffi_layout as xla
from jaxobj.kernels.cpu.loops.compiling import inner
from jaxobj.kernels.cpu.loops.intrinsics import (
    address_of,
    atomic_add,
    call_address,
    symbol_address,
    wait_for,
    words_at,
)
from jaxobj.kernels.cpu.loops.memory import empty, free_all, new_heap, operand_reader
from jaxobj.kernels.cpu.operands import (
    CONTROL_HUGE_BYTES,
    CONTROL_INPUTS,
    CONTROL_KEY,
    CONTROL_MEMBERS,
    CONTROL_STRIDES,
    CONTROL_TASKS,
    CONTROL_THREADS,
)

# A job is shared by the threads of one call. The last thread to let go of it frees it. It ends
# with the addresses of each operand's data and shape, for each member of a batch.
_TASKS, _MEMBERS, _WORDS, _CLAIMED, _DONE, _HOLDERS, _OPERANDS = range(7)
_HAS_MADVISE, _MADV_HUGEPAGE = sys.platform != "win32", 14


@inner
def _ask_pool(frame: Any, request: Any, function: int, first: int, second: int, size: int) -> bool:
    """Call one of the thread pool's functions, and say whether it succeeded."""
    request[0], request[1], request[2] = size, 0, frame[xla.FRAME_CONTEXT]
    request[3], request[4] = first, second
    api = words_at(frame[xla.FRAME_API])
    error = call_address(api[function], address_of(request))
    request[0], request[2] = 24, error
    if error:
        call_address(api[xla.API_ERROR_DESTROY], address_of(request))
    return error == 0


@inner
def _new_job(frame: Any, control: Any, holders: int) -> int:
    inputs = control[CONTROL_INPUTS]
    operands = inputs + frame[xla.FRAME_RESULT_COUNT]
    members, words = control[CONTROL_MEMBERS], 2 * operands
    address = call_address(symbol_address("malloc"), 8 * (_OPERANDS + members * words))
    job = words_at(address)
    job[_TASKS], job[_MEMBERS], job[_WORDS] = control[CONTROL_TASKS], members, words
    job[_CLAIMED], job[_DONE], job[_HOLDERS] = 0, 0, holders
    arguments, results = words_at(frame[xla.FRAME_ARGUMENTS]), words_at(frame[xla.FRAME_RESULTS])
    for index in range(operands):
        buffer = words_at(arguments[1 + index] if index < inputs else results[index - inputs])
        stride = control[CONTROL_STRIDES + index]
        for member in range(members):
            at = _OPERANDS + member * words + 2 * index
            job[at] = buffer[xla.BUFFER_DATA] + member * max(stride, 0)
            job[at + 1] = buffer[xla.BUFFER_DIMS] + 8 * (stride >= 0)
    # XLA's memory is new on each run, and faulting it in 4 KiB at a time is slow.
    if _HAS_MADVISE and control[CONTROL_HUGE_BYTES]:
        advice = job[_OPERANDS + 2 * inputs] & -4096, control[CONTROL_HUGE_BYTES], _MADV_HUGEPAGE
        call_address(symbol_address("madvise"), advice)
    return address


@inner
def _let_go(address: int) -> None:
    if atomic_add(words_at(address), _HOLDERS, -1) == 1:
        call_address(symbol_address("free"), address)


def handle(frame_address: int) -> int:
    """What XLA calls. It returns when all the tasks are done."""
    frame = words_at(frame_address)
    if frame[xla.FRAME_EXTENSION] and words_at(frame[xla.FRAME_EXTENSION])[1] & 0xFFFFFFFF == 1:
        metadata = words_at(words_at(frame[xla.FRAME_EXTENSION])[xla.EXTENSION_METADATA])
        metadata[xla.METADATA_VERSION], metadata[xla.METADATA_TRAITS] = xla.API_VERSION, 0
        return 0
    control = words_at(words_at(words_at(frame[xla.FRAME_ARGUMENTS])[0])[xla.BUFFER_DATA])
    loops, slot, heap = words_at(symbol_address("jaxobj_loops")), 0, new_heap()
    while loops[slot] != control[CONTROL_KEY]:
        slot += 2
    work, threads, request = loops[slot + 1], control[CONTROL_THREADS], empty(heap, (6,), np.int64)
    request[5] = 0  # the number of threads
    if threads > 1:
        _ask_pool(frame, request, xla.API_THREAD_COUNT, address_of(request[5:]), 0, 32)
    helpers = max(0, min(request[5], threads) - 1)

    address = _new_job(frame, control, helpers + 2)
    for _ in range(helpers):
        if not _ask_pool(frame, request, xla.API_SCHEDULE, work, address, 40):
            _let_go(address)
    free_all(heap)
    # This thread works too, and waits only for tasks under way: a busy pool cannot block it.
    call_address(work, address)
    wait_for(words_at(address), _DONE, control[CONTROL_MEMBERS] * control[CONTROL_TASKS])
    _let_go(address)
    return 0


def worker(loop: Callable[..., None], operands: Any) -> Callable[[int], int]:
    """What each thread runs, given a job's address, for arrays like these `operands`."""
    read = operand_reader(operands)

    def work(address: int) -> int:
        job, heap = words_at(address), new_heap()
        task = atomic_add(job, _CLAIMED, 1)
        while task < job[_MEMBERS] * job[_TASKS]:
            own = words_at(address + 8 * (_OPERANDS + task // job[_TASKS] * job[_WORDS]))
            loop(task % job[_TASKS], job[_TASKS], heap, read(own))
            free_all(heap)
            atomic_add(job, _DONE, 1)
            task = atomic_add(job, _CLAIMED, 1)
        _let_go(address)
        return 0

    return work
