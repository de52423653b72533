"""Users' functions, known by what they trace to.

`jit` knows a function by its address. It would miss a global that has changed since the last call,
and would compile again for the same `lambda` typed twice.
"""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from jaxobj._core.programs import drop_programs
from jaxobj._core.snapshot import is_from_a_library, snapshot
from jaxobj._core.types import PyTree

_MOST_REMEMBERED = 64
# JAX keeps traces of what a loss gives to `cond`, `scan` or `jit`, but only for the same era.
_era, _eras = jax.make_user_context(), itertools.count(1)
_MOST_ERAS = 256  # each leaves a fraction of a megabyte in those caches


@dataclasses.dataclass(frozen=True)
class _Trace:
    digest: str
    # The digest may name addresses in these.
    steps: object = dataclasses.field(compare=False, repr=False)
    era: object = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class _Known:
    trace: _Trace
    __wrapped__: Callable[..., object] = dataclasses.field(compare=False)

    @property
    def __name__(self) -> str:
        return getattr(self.__wrapped__, "__name__", type(self.__wrapped__).__name__)

    def __call__(self, *arguments: object, **keywords: object) -> object:
        with _era(self.trace.era):
            return self.__wrapped__(*arguments, **keywords)


_remembered: dict[Hashable, tuple[_Trace, object]] = {}


def _constant(value: Any) -> object:
    if isinstance(value, jax.core.Tracer):
        return id(value), value
    if jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(jax.device_get(value))
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def _parameter(value: Any) -> object:
    if hasattr(value, "eqns"):
        return list(_steps(value))
    if isinstance(value, tuple | list):
        return list(map(_parameter, value))
    return _constant(value) if isinstance(value, np.ndarray) else value


def _steps(closed: Any) -> Iterator[object]:
    """A jaxpr without its names, but with the constants that printing it would leave out."""
    jaxpr, numbers = getattr(closed, "jaxpr", closed), dict[object, int]()

    def operands(variables: Any) -> list[object]:
        return [
            _constant(x.val) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers))
            for x in variables
        ]

    yield list(map(_constant, getattr(closed, "consts", ())))
    yield operands([*jaxpr.constvars, *jaxpr.invars])
    for step in jaxpr.eqns:
        name, params = step.primitive.name, step.params | {"name": None}
        if name in ("custom_jvp_call", "custom_vjp_call"):  # their rules show in the derivatives
            params = {"call": params["call_jaxpr"]}
        params = {key: _parameter(value) for key, value in params.items()}
        yield name, params, operands(step.invars), operands(step.outvars)
    yield operands(jaxpr.outvars)


def _may_be_old(jaxpr: Any) -> bool:
    """Whether JAX may have taken the trace of some of the user's code from its caches."""

    def is_fresh(name: str, inner: Any) -> bool:
        is_jaxs = name == "jit" and str(inner.debug_info.func_filename).startswith(jax.__path__[0])
        return is_jaxs or (name.startswith("custom_") and not _may_be_old(inner))

    steps = jaxpr.eqns
    return not all(
        is_fresh(x.primitive.name, own) for x in steps for own in jaxprs_in_params(x.params)
    )


def _trace(has_branches: bool, probe: Callable[..., object], *arguments: PyTree) -> _Trace:
    def in_era(era: int | None) -> Any:
        with _era(era):
            return jax.make_jaxpr(lambda *own: (probe(*own), None))(*arguments)  # a new function

    era = None
    if has_branches or _may_be_old(jaxpr := in_era(era)):
        if (era := next(_eras)) % _MOST_ERAS == 0:
            jax.clear_caches()
        jaxpr = in_era(era)
    steps = [[(x.shape, x.dtype) for x in jaxpr.out_avals], *_steps(jaxpr)]
    return _Trace(hashlib.sha256(repr(steps).encode()).hexdigest(), steps, era)


def identified[T](
    owner: T, probe: Callable[..., object], *arguments: PyTree, **options: Hashable
) -> T:
    """A copy of a dataclass, for one call of a program that uses its functions as `probe` does.

    The copy must not be kept, nor come back out of the program. `probe` gets the rest, and is
    traced only if something that the functions can read has changed.
    """
    kind: Any = type(owner)
    fields = vars(owner)
    functions = {name: fields[name] for name in _static(kind) if callable(fields[name])}
    if all(map(is_from_a_library, functions.values())):
        return owner
    use = functools.partial(probe, **options)
    leaves, structure = jax.tree.flatten((owner, arguments))
    seen = snapshot((functions, fields.get("static_params")))
    if seen.has_edited_array:  # JAX reuses its copy of an array for as long as any trace holds it
        _remembered.clear()
        drop_programs()
    if seen.state is None:
        trace = _trace(seen.has_branches, use, owner, *arguments)
    else:
        kinds = [(getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in leaves]
        key: Any = probe, seen.state, structure, *kinds, *options.values()
        if (found := _remembered.get(key)) is None:
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            found = _remembered[key] = _trace(seen.has_branches, use, owner, *arguments), seen.named
        trace = found[0]
    known = {name: _Known(trace, function) for name, function in functions.items()}
    return kind(**fields | known)


@functools.cache
def _static(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.metadata.get("static")]
