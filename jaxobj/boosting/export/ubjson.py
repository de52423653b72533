"""Writing Universal Binary JSON, XGBoost's own model format.

Unlike its text JSON, this holds any name and any float, and arrays are copied as they are.
"""

from typing import Any

import numpy as np

_MARKERS = {"f4": b"d", "i1": b"i", "u1": b"U", "i4": b"l", "i8": b"L"}


def _integer(value: int) -> bytes:
    return b"L" + value.to_bytes(8, "big", signed=True)


def _text(value: str) -> bytes:
    encoded = value.encode()
    return _integer(len(encoded)) + encoded


def dumps(value: Any) -> bytes:
    """Nested dicts and lists of strings, integers and flat NumPy arrays, as bytes."""
    if isinstance(value, np.ndarray):
        kind = value.dtype.str[1:]
        header = b"[$" + _MARKERS[kind] + b"#" + _integer(len(value))
        return header + value.astype(f">{kind}").tobytes()
    if isinstance(value, dict):
        return b"{%b}" % b"".join([_text(key) + dumps(entry) for key, entry in value.items()])
    if isinstance(value, list):
        return b"[#" + _integer(len(value)) + b"".join(map(dumps, value))
    return b"S" + _text(value) if isinstance(value, str) else _integer(value)
