"""`jax.jit`, with a bound on the programs that it keeps."""

import contextlib
import functools
import gc
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax

MOST_LARGE, MOST_SMALL = 32, 128
_MAPS, _MOST_MAPS = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_maps_of_others = 0
_caches: list[Any] = []


def program(
    function: Callable[..., object] | None = None, /, *, most: int = MOST_LARGE, **options: Any
) -> Any:
    """Each shape of the arguments gets its own `jit`, and only the `most` used last are kept.

    Programs that are kept by the `MOST_SMALL` are too small to need `_keep_within_maps`.
    `chosen_for(*arguments)` gives that `jit`. Hold it only by a weak reference.
    """
    if function is None:
        return functools.partial(program, most=most, **options)

    @functools.lru_cache(most)
    def compiled(*key: Hashable) -> Any:
        if most < MOST_SMALL:
            _keep_within_maps()

        @functools.wraps(function)
        def own(*arguments: object, **keywords: object) -> object:  # JAX's caches die with it
            return function(*arguments, **keywords)

        return jax.jit(own, **options)

    def chosen_for(*arguments: object, **keywords: object) -> Any:
        leaves, structure = jax.tree_util.tree_flatten((arguments, keywords))
        return compiled(structure, *[x.shape if hasattr(x, "dtype") else _kind(x) for x in leaves])

    @functools.wraps(function)
    def call(*arguments: object, **keywords: object) -> object:
        return chosen_for(*arguments, **keywords)(*arguments, **keywords)

    _caches.append(compiled)
    vars(call)["chosen_for"] = chosen_for
    return call


def _kind(leaf: Hashable) -> Hashable:
    """A float is a traced parameter. Any other leaf that is no array is static."""
    return float if isinstance(leaf, float) else leaf


def _keep_within_maps() -> None:
    """A large program maps memory some hundred times, and XLA aborts when Linux allows no more.

    So all are dropped once they have taken half of the room that the rest of the process leaves.
    """
    global _maps_of_others
    with contextlib.suppress(OSError):
        if 2 * _MAPS.read_bytes().count(b"\n") > int(_MOST_MAPS.read_text()) + _maps_of_others:
            drop_programs()
            _maps_of_others = _MAPS.read_bytes().count(b"\n")


def drop_programs() -> None:
    for cache in _caches:
        cache.cache_clear()
    gc.collect()
