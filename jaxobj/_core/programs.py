"""`jax.jit`, with a bound on the programs that it keeps."""

import functools
import gc
import itertools
from collections.abc import Callable
from typing import Any

import jax

# A large program maps memory some hundred times, and Linux lets a process do so 65,530 times.
LARGE, SMALL = 32, 256
_functions: list[Any] = []


def program(
    function: Callable[..., object] | None = None, /, *, most: int = LARGE, **options: Any
) -> Any:
    """Once there are `most`, all are dropped. So a call that finds its program pays nothing."""
    if function is None:
        return functools.partial(program, most=most, **options)
    traces = itertools.count(1)

    @functools.wraps(function)
    def counted(*arguments: object, **keywords: object) -> object:
        if next(traces) % most == 0:
            compiled.clear_cache()
        return function(*arguments, **keywords)

    compiled: Any = jax.jit(counted, **options)
    _functions.append(compiled)
    return compiled


def drop_programs() -> None:
    for function in _functions:
        function.clear_cache()
    gc.collect()
