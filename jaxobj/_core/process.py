"""What the process around a call may do to it: fork, interrupt, or watch for NaN."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax


@functools.cache
def _first_process() -> int:
    """The one that made the first call. A forked child inherits the answer."""
    return os.getpid()


def refuse_forked_child() -> None:
    """A child has none of JAX's threads, and would wait for them for ever."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "This process was forked from one that had used jaxobj, and JAX cannot run after a "
            "fork. Spawn the workers instead: `multiprocessing.get_context('spawn')`."
        )


@contextlib.contextmanager
def _unset(flag: Any) -> Iterator[None]:
    """Like `with flag(False)`, after which JAX would stop checking functions it has compiled."""
    previous = flag.swap_local(False)
    try:
        yield
    finally:
        flag(True).__enter__()  # it puts back the check, which reads the flag's value each time
        flag.set_local(previous)


def is_watched() -> bool:
    """Whether JAX raises on NaN or on infinity."""
    return bool(jax.debug_nans.value or jax.debug_infs.value)


def allows_nan[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Hide a function from `jax.debug_nans` and `debug_infs`: its results use both as markers."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        if not is_watched():
            return function(*arguments, **keywords)
        with _unset(jax.debug_nans), _unset(jax.debug_infs):
            return function(*arguments, **keywords)

    return call


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends. A package that is half imported stays broken."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # nothing will be raised in this thread
        return
    held = []
    signal.signal(signal.SIGINT, lambda *received: held.append(received))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
