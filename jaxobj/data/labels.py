"""Reading `y` and the offset."""

import collections
from collections.abc import Mapping

import jax
import numpy as np
from jax import Array

from jaxobj._core.arrays import (
    count_rows,
    floats,
    numbers,
    require_rows,
    row_weights,
)
from jaxobj._core.types import EitherArray, Numbers, PyTree
from jaxobj.data.keys import KeyBits, as_bits, is_key
from jaxobj.data.rows import Rows

_SPREAD_ROWS = 2**14


def _label_array(value: PyTree, name: str) -> EitherArray:
    array = numbers(value, name)
    if array.dtype.kind not in "biu":
        return floats(array, name)
    # Narrow and unsigned integers would wrap around in expressions such as `2 * y - 1`.
    wanted = jax.dtypes.canonicalize_dtype(np.int64)
    if isinstance(array, np.ndarray) and not np.can_cast(array.dtype, wanted):
        limits = np.iinfo(wanted)
        if array.min(initial=0) < limits.min or array.max(initial=0) > limits.max:
            return floats(array, name)
    return array if array.dtype == wanted else array.astype(wanted)


def require_spread(y: PyTree, weight: Array | None, name: str = "y") -> None:
    """Refuse labels that differ by little more than the working precision would move them."""
    if isinstance(y := as_named_columns(y), Mapping) or _is_nested(y):
        for key, part in y.items() if isinstance(y, Mapping) else enumerate(y):
            if getattr(getattr(part, "dtype", None), "kind", "") not in ("i", "u"):  # not an id
                require_spread(part, weight, f"{name}[{key!r}]")
        return
    if is_key(y):
        return
    values = numbers(y, name)
    if isinstance(values, jax.Array):  # it was rounded before it came here
        return
    stride = np.s_[:: -(-len(values) // _SPREAD_ROWS)]
    values = values[stride].reshape(-1, values[0].size).astype(np.float64)
    if isinstance(weight, np.ndarray):
        values = values[weight[stride] > 0]
    for column in values.T:
        own = column[abs(column) < np.finfo(np.float32).max]
        if len(own) and 1e-13 * abs(own).max() < own.std() < 20 * (own - floats(own, name)).std():
            raise ValueError(
                f"`{name}` varies by {own.std():.2g} around {own.mean():.6g}, which float32 cannot "
                "hold. Subtract a constant from the labels, or enable float64."
            )


def as_named_columns(y: PyTree) -> PyTree:
    """A table as an ordered dict of its columns, and anything else as it is."""
    if not hasattr(y, "columns") or isinstance(y, Mapping):
        return y
    from jaxobj.data.tables import as_table

    if (table := as_table(y, "y")) is None:
        return y
    return collections.OrderedDict((str(c.name), c.to_numpy()) for c in table.iter_columns())


def _is_nested(y: PyTree) -> bool:
    return isinstance(y, tuple) and bool(y) and not np.isscalar(y[0])


def read_labels(y: PyTree, name: str = "y") -> PyTree:
    """`y` as a pytree of arrays."""
    if isinstance(y := as_named_columns(y), Mapping):
        kind = collections.OrderedDict if isinstance(y, collections.OrderedDict) else dict
        return kind((key, read_labels(value, f"{name}[{key!r}]")) for key, value in y.items())
    if _is_nested(y):
        parts = [read_labels(value, f"{name}[{index}]") for index, value in enumerate(y)]
        return type(y)(*parts) if hasattr(y, "_fields") else tuple(parts)
    if isinstance(y, KeyBits):
        return y
    if is_key(y) and not y.ndim:
        raise ValueError(
            f"`{name}` is one key. Give each row its own: `jax.random.split(key, rows)`."
        )
    return as_bits(y) if is_key(y) else _label_array(y, name)


def read_offset(
    given: Numbers | None, rows: int, reference: str, shape: tuple[int, ...]
) -> Array | None:
    if given is None:
        return None
    offset = floats(given, "offset")
    require_rows(offset, "offset", rows, reference)
    if offset.shape[1:] != shape:
        raise ValueError(
            f"`offset` must have the margin's shape {(rows, *shape)}, not {offset.shape}. With "
            "several outputs give each its own column, of zeros for one that should not move."
        )
    return offset


def read_rows(y: PyTree, sample_weight: Numbers | None) -> Rows:
    y = read_labels(y)
    leaves = jax.tree.leaves_with_path(y)
    if not leaves:
        raise ValueError("`y` holds no labels.")
    names = [f"y{jax.tree_util.keystr(path)}" for path, _ in leaves]
    rows = count_rows(leaves[0][1], names[0])
    for name, (_, leaf) in zip(names, leaves, strict=True):
        require_rows(leaf, name, rows, names[0])
    return Rows(y, row_weights(sample_weight, rows, "y"))
