"""From a loop's name to machine code for this CPU.

Numba takes half a minute to compile the loops, so its LLVM bitcode is shipped in `loops.zip`.
Only the last step, from bitcode to instructions, is taken here, once, and kept in a cache folder.
A loop that is not in the archive, or whose source has changed, goes through Numba first.
"""

import contextlib
import functools
import hashlib
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import jax
import llvmlite
import platformdirs
from llvmlite import binding

from jaxobj.kernels.cpu.operands import ENTRY

ARCHIVE = Path(__file__).with_name("loops.zip")
_SOURCES = (
    "arrays.py",
    "formulae.py",
    "sparse.py",
    "walking.py",
    "cpu/ffi_layout.py",
    "cpu/operands.py",
    "cpu/loops/*.py",
)


@functools.cache
def _source_hash(folder: Path = Path(__file__).parents[1]) -> str:
    files = sorted(file for pattern in _SOURCES for file in folder.glob(pattern))
    return _hash(*(file.read_text("utf-8") for file in files))


def _hash(*parts: object) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:14]


def key_of(loop: str, operands: Any) -> str:
    """It changes with the source and the arrays' types, so that no buffer is ever misread."""
    kinds = jax.tree.map(lambda x: f"{x.dtype}:{x.ndim}", operands)
    return _hash(loop, kinds, _source_hash(), sys.platform == "win32")


def _shipped(loop: str, operands: Any) -> bytes | None:
    with contextlib.suppress(OSError):
        return zipfile.Path(ARCHIVE, f"{loop}.{key_of(loop, operands)}.bc").read_bytes()
    return None


def _through_numba(loop: str, operands: Any) -> bytes:
    from jaxobj.kernels.cpu.loops.bitcode import bitcode

    return bitcode(loop, operands)


@functools.cache
def _host() -> tuple[str, str, str]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features().flatten()
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def _machine() -> Any:
    triple, cpu, features = _host()
    reloc = "static" if triple.startswith("x86") else "default"  # as LLVM's JIT linker needs
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=3, reloc=reloc, jit=True)


def _seal(code: bytes) -> bytes:
    """It leads a cached file, since loading a damaged one would crash the process."""
    return hashlib.sha256(code).digest()


def _object_file(loop: str, operands: Any) -> bytes:
    shipped = _shipped(loop, operands)
    source = key_of(loop, operands), shipped and _seal(shipped)
    name = f"{loop}.{_hash(source, _host(), llvmlite.__version__)}.o"
    kept = platformdirs.user_cache_path("jaxobj") / name
    with contextlib.suppress(OSError):
        found = kept.read_bytes()
        if found.startswith(_seal(code := found[len(_seal(b"")) :])):
            return code
    module, machine = binding.parse_bitcode(shipped or _through_numba(loop, operands)), _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    code = machine.emit_object(module)
    with contextlib.suppress(OSError):
        kept.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as folder:  # no reader sees half a file
            Path(folder, name).write_bytes(_seal(code) + code)
            Path(folder, name).replace(kept)
    return code


def load(loop: str, operands: Any) -> int:
    """The address of its entry, which stays valid for as long as the process lives."""
    machine = _machine()
    nothing = binding.parse_assembly(f'target triple = "{machine.triple}"')
    engine = binding.create_mcjit_compiler(nothing, machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(_object_file(loop, operands)))
    engine.finalize_object()
    address = engine.get_function_address(ENTRY)
    engine.detach()  # or it would be freed at exit, perhaps under a computation in flight
    return address


def engine_for(module: Any) -> Any:
    """It holds a module's machine code, which is freed with it."""
    machine = _machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
