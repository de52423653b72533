"""Compile the CPU's loops into the archive that is shipped. `make loops` runs this.

It runs on the oldest Numba, since LLVM reads old bitcode but not new, and for a plain AVX2 machine.
"""

import itertools
import os
import re
import zipfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

os.environ |= dict(NUMBA_CPU_NAME="x86-64-v3", NUMBA_CPU_FEATURES="")

import jax
import numpy as np
import scipy.sparse
from llvmlite import binding

import jaxobj
from jaxobj.kernels.cpu import ffi, machine_code, plug
from jaxobj.kernels.cpu.loops.bitcode import bitcode

_EVERYWHERE = {"malloc", "free", "madvise", "sched_yield", "jaxobj_loops"}


def everything(X, y, max_bins):
    binned = jaxobj.bin_features(X, max_bins=max_bins)
    model = jaxobj.fit("squared_error", binned, y, rounds=1)
    splits = jaxobj.split_gains(binned, y, y), jaxobj.best_split(X, y, y)
    return model.predict(X), model.contributions(X), splits


def sparse(binned, y):
    return jaxobj.fit("squared_error", binned, y, rounds=1).predict(binned)


def plugged(y):
    return plug.call(np.zeros((1, 2), np.uint32), y, y, y, index=0)


def launched():
    """Each loop with its operands, by file name, for both precisions and both sizes of code."""
    found = {}

    def record(loop, operands):
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), operands)
        found[f"{loop}.{machine_code.key_of(loop, operands)}.bc"] = loop, shapes
        return 0

    record("calls.handle", None)
    with mock.patch.multiple(ffi, _register_loop=record, can_run=lambda: True):
        for is_wide, max_bins in itertools.product((False, True), (256, 512)):
            with jax.enable_x64(is_wide):
                jax.jit(everything, static_argnums=2).lower(np.ones((9, 2)), np.ones(9), max_bins)
                columns = scipy.sparse.csr_array(np.arange(max_bins)[:, None])
                binned = jaxobj.bin_features(columns, max_bins=max_bins)
                jax.jit(sparse).lower(binned, np.ones(max_bins))
                jax.jit(plugged).lower(np.ones(9))
    return found


def portable(loop, operands):
    """Its bitcode, which may call only what every machine has."""
    binding.add_symbol("jaxobj_loops", 1)  # Numba links what it compiles, though nothing runs
    code = bitcode(loop, operands)
    module = binding.parse_bitcode(code)
    needed = {x.name for x in (*module.functions, *module.global_variables) if x.is_declaration}
    if foreign := {name for name in needed if not re.match(r"llvm\.(?!x86)", name)} - _EVERYWHERE:
        raise RuntimeError(f"{loop} calls {sorted(foreign)}, which may be absent where it runs.")
    return code


if __name__ == "__main__":
    loops = launched()
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        codes = list(pool.map(portable, *zip(*loops.values(), strict=True)))
    with zipfile.ZipFile(machine_code.ARCHIVE, "w") as archive:
        for name, code in sorted(zip(loops, codes, strict=True)):
            archive.writestr(zipfile.ZipInfo(name), code, zipfile.ZIP_DEFLATED, 9)
