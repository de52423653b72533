"""All that a function can read, as bytes. While they stay the same, so does what it traces to."""

import dataclasses
import dis
import functools
import gc
import hashlib
import pickle
import sys
import sysconfig
import weakref
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

_LIBRARIES = {"builtins", "functools", "jax", "jaxlib", "jaxobj", "math", "numpy", "optax"}
_READS_ELSEWHERE = {
    "__dict__", "__import__", "attrgetter", "eval", "exec", "getattr", "globals", "load", "loadtxt",
    "open", "random", "vars",
}  # fmt: skip
_BRANCHES = {"cond", "piecewise", "switch"}
_PLAIN = {bool, bytes, dict, float, int, list, str, tuple, type(None)}
_MOST_BYTES = 2**16  # arrays apart; with more, tracing is quicker
_INSTALLED = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
_contents: dict[int, bytes] = {}  # of each array that has been seen, by its address


class Snapshot(NamedTuple):
    state: bytes | None  # None if there is no telling
    named: object  # what to keep for as long as `state` is
    has_edited_array: bool  # whether one has changed in place since it was last seen
    has_branches: bool  # JAX keeps their traces, and `vmap` leaves no sign of that


def is_from_a_library(value: object) -> bool:
    """Whether it is a module, class or function that never changes and wraps no user's code."""
    if not isinstance(name := getattr(value, "__name__", None), str):
        return False
    if dataclasses.is_dataclass(value) and not isinstance(value, type):  # such as an objective
        return False
    module = name if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    # `functools.wraps` gives a user's function a library's names.
    modules = module, value.__globals__.get("__name__") if type(value) is FunctionType else module
    return (
        all(str(own).partition(".")[0] in _LIBRARIES for own in modules)
        and "<locals>" not in getattr(value, "__qualname__", "")
        and (not hasattr(value, "__wrapped__") or is_from_a_library(value.__wrapped__))
    )


def _is_installed(code: FunctionType | ModuleType | type) -> bool:
    module = code if isinstance(code, ModuleType) else sys.modules.get(code.__module__)
    return str(getattr(module, "__file__", "")).startswith(_INSTALLED)


@functools.lru_cache(maxsize=256)
def _names(code: CodeType) -> tuple[str, ...]:
    inner = [name for own in code.co_consts if type(own) is CodeType for name in _names(own)]
    imports = any(step.opname == "IMPORT_NAME" for step in dis.get_instructions(code))
    return *code.co_names, *inner, *["__import__"] * imports


class _Bytes(bytearray):
    is_whole = True  # the walk goes on without that, since it must still meet every array

    def write(self, data: bytes) -> None:
        self.is_whole &= len(self) + memoryview(data).nbytes <= _MOST_BYTES
        if self.is_whole:
            self += data


class _Pickler(pickle.Pickler):
    """It follows functions and classes into what they refer to, where pickle gives only a name."""

    def __init__(self, file: _Bytes) -> None:
        super().__init__(file, 5)
        self.file = file
        self.named: dict[int, object] = {}  # by their addresses, which must stay taken
        self.names: dict[str, None] = {}  # that any of the functions uses
        self.modules: list[ModuleType] = []
        self.has_edited_array = False

    def digest(self, array: np.ndarray) -> bytes:
        digest, address = hashlib.sha256(array.tobytes("A")).digest(), id(array)
        if address not in _contents:
            weakref.finalize(array, _contents.pop, address, None)
        self.has_edited_array |= _contents.get(address, digest) != digest
        _contents[address] = digest
        return digest

    def dump_modules(self) -> None:
        """Of a module, only what some function names. That may be a function with more names."""
        done = 0
        while done < (done := len(self.modules) * len(self.names)):
            self.dump([vars(module).get(name) for module in self.modules for name in self.names])

    def persistent_id(self, value: object) -> object:
        try:
            return self.stand_in(value)
        except Exception:  # looking at an object may run any code, and the walk must go on
            self.file.is_whole = False
            return id(value)

    def stand_in(self, value: object) -> object:
        if type(value) in _PLAIN:
            return None
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return value.dtype.str, value.shape, value.strides, self.digest(value)
        if id(value) in self.named or is_from_a_library(value) or isinstance(value, jax.Array):
            self.named[id(value)] = value
            return id(value)
        is_code = isinstance(value, FunctionType | ModuleType | type)
        if is_code and not self.file.is_whole and _is_installed(value):  # type: ignore[arg-type]
            return id(value)
        if isinstance(value, FunctionType):
            code, scope = value.__code__, value.__globals__
            self.named |= {id(value): value, id(code): code}
            self.names |= dict.fromkeys(_names(code))
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            found = {name: scope[name] for name in _names(code) if name in scope}
            return id(code), found, cells, value.__defaults__, value.__kwdefaults__, vars(value)
        if isinstance(value, ModuleType):
            self.named[id(value)] = value
            self.modules.append(value)
            return id(value)
        if isinstance(value, type):
            self.named[id(value)] = value
            self.names[value.__name__] = None
            own = vars(value).items()
            return value.__bases__, {k: v for k, v in own if callable(v) or not k.startswith("__")}
        return None

    def reducer_override(self, value: Any) -> Any:
        """An object's own recipe may leave attributes out, or be only its name."""
        try:
            recipe = value.__reduce_ex__(5)
        except Exception:  # an object may refuse to be pickled with any error
            recipe = None
        if not isinstance(recipe, tuple):
            self.file.is_whole, recipe = False, gc.get_referents(value)
        return tuple, (), (recipe, getattr(value, "__dict__", None))


def snapshot(value: object) -> Snapshot:
    pickler = _Pickler(file := _Bytes())
    try:
        pickler.dump(value)
        pickler.dump_modules()
    except Exception:  # looking at an object may run any code
        file.is_whole = False
    is_whole = file.is_whole and _READS_ELSEWHERE.isdisjoint(pickler.names)
    state, has_branches = bytes(file) if is_whole else None, not _BRANCHES.isdisjoint(pickler.names)
    return Snapshot(state, pickler.named, pickler.has_edited_array, has_branches)
