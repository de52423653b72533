"""How Numba compiles the loops, and the formulae that it shares with JAX."""

import inspect
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba.extending import register_jitable

from jaxobj.kernels import formulae
from jaxobj.kernels.cpu.loops import packs  # noqa: F401  (it teaches Numba `where` and `halved`)
from jaxobj.kernels.cpu.operands import room_for_bins, staggered

Buffer = np.ndarray[Any, Any]

# Without its runtime, Numba counts no references to a slice.
OPTIONS = dict(_nrt=False, error_model="numpy")


def inner[F: Callable[..., object]](function: F) -> F:
    """A loop, or a function for loops to call."""
    return cast(F, register_jitable(**OPTIONS)(function))


def small[F: Callable[..., object]](function: F) -> F:
    """The same, for one that must be inlined."""
    return cast(F, register_jitable(**OPTIONS, forceinline=True)(function))


@inner
def share(task: int, tasks: int, size: int) -> tuple[int, int]:
    """A task's even part of `range(size)`."""
    return size * task // tasks, size * (task + 1) // tasks


small(staggered)
small(room_for_bins)
for _, _formula in inspect.getmembers(formulae, inspect.isfunction):
    if _formula.__module__ == formulae.__name__ and _formula.__name__ not in ("where", "halved"):
        small(_formula)
