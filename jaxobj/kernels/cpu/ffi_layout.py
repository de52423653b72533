"""Where `ffi.py` finds things in XLA's C structs, and whether this jaxlib still agrees."""

import re
from pathlib import Path

import jax
import jaxlib.version

# Positions of fields, in 8-byte words, in the structs of `xla/ffi/api/c_api.h`.
FRAME_EXTENSION, FRAME_API, FRAME_CONTEXT = 1, 2, 3
FRAME_ARGUMENTS, FRAME_RESULT_COUNT, FRAME_RESULTS = 9, 12, 14
BUFFER_DATA, BUFFER_DIMS = 3, 5
API_ERROR_DESTROY, API_SCHEDULE, API_THREAD_COUNT = 8, 17, 18
EXTENSION_METADATA, METADATA_VERSION, METADATA_TRAITS = 3, 3, 4
API_VERSION = 3 << 32  # 0.3, as two little-endian ints

# The fields that give those positions, in order. Any may follow a `...`.
_BASE = "struct_size extension_start"
_FIELDS = {
    "CallFrame": f"{_BASE} api ctx stage args rets ...",
    "Args": f"{_BASE} size types args",
    "Rets": f"{_BASE} size types rets ...",
    "Buffer": f"{_BASE} dtype data rank dims ...",
    "Api_Version": f"{_BASE} major_version minor_version",
    "Api": f"{_BASE} api_version internal_api _ _ XLA_FFI_Error_Destroy {'_ ' * 8}"
    "XLA_FFI_ThreadPool_Schedule XLA_FFI_ThreadPool_NumThreads ...",
    "(?:InternalExtension|Extension_Base)": "struct_size type next",
    "Metadata_Extension": "extension_base metadata ...",
    "Metadata": "struct_size api_version traits ...",
    "Error_Destroy_Args": f"{_BASE} error ...",
    "ThreadPool_Schedule_Args": f"{_BASE} ctx task data ...",
    "ThreadPool_NumThreads_Args": f"{_BASE} ctx num_threads ...",
}
_TESTED_RELEASES = ("0.10.", "0.11.", "0.12.")


def _has_fields(header: str, struct: str, expected: str) -> bool:
    body = re.search(rf"struct XLA_FFI_{struct} \{{(.*?)\}}", header, re.DOTALL)
    found = re.findall(r"(\w+)\W*;", body[1]) if body else []
    names = expected.removesuffix("...").split()
    found = found[: len(names)] if expected.endswith("...") else found
    return len(found) == len(names) and all(
        name in ("_", own) for name, own in zip(names, found, strict=True)
    )


def is_known() -> bool:
    """Whether the header that jaxlib ships has this major version, and these structs.

    The minor version cannot tell, since it rises with every addition.
    """
    try:
        text = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    except OSError:  # a bundled application may leave headers out
        return jaxlib.version.__version__.startswith(_TESTED_RELEASES)
    header = re.sub(r"//.*", "", text)
    return "#define XLA_FFI_API_MAJOR 0\n" in header and all(
        _has_fields(header, struct, expected) for struct, expected in _FIELDS.items()
    )
