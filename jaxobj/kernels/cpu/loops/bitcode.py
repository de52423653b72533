"""Numba's LLVM bitcode for a loop, with a C entry."""

import importlib
from typing import Any

import numba
from llvmlite import binding

from jaxobj.kernels.cpu.loops import calls
from jaxobj.kernels.cpu.loops.compiling import OPTIONS
from jaxobj.kernels.cpu.operands import ENTRY

# Numba's functions take places for a result and for an exception, which no loop raises.
_ENTRY = """
declare i32 @"{inner}"(i64*, i8**, i64)
define i64 @{entry}(i64 %word) {{
    %result = alloca i64
    %exception = alloca i8*
    call i32 @"{inner}"(i64* %result, i8** %exception, i64 %word)
    ret i64 0
}}
"""


def bitcode(loop: str, operands: Any) -> bytes:
    """`loop` is `module.function`. With no `operands`, that is compiled as it is."""
    module, name = loop.split(".")
    function = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    function = function if operands is None else calls.worker(function, operands)
    options: Any = OPTIONS | dict(no_cpython_wrapper=True, no_cfunc_wrapper=True)
    compiled: Any = numba.njit("int64(int64)", **options)(function)
    ((signature, result),) = compiled.overloads.items()
    code = binding.parse_assembly(compiled.inspect_llvm(signature))
    entry = _ENTRY.format(entry=ENTRY, inner=result.fndesc.mangled_name)
    code.link_in(binding.parse_assembly(entry))
    return code.as_bitcode()
