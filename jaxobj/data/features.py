"""Reading `X`, whatever form it comes in, as a matrix with a schema."""

import dataclasses
import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import jax
import numpy as np

from jaxobj._core.arrays import count_rows, float_type, numbers
from jaxobj._core.process import uninterrupted
from jaxobj._core.pytree import is_traced
from jaxobj._core.types import Columns, EitherArray, Numbers
from jaxobj.data import sparse
from jaxobj.data.kinds import Kind, differ, in_words, mismatch
from jaxobj.data.schema import Schema, declared_categorical
from jaxobj.kernels.sparse import SparseRows, Values

if TYPE_CHECKING:
    from jaxobj.data.tables import Table

type Matrix = EitherArray | SparseRows
_SAMPLE_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class _PandasRow:
    series: Any


def _table(X: object) -> "Table | None":
    if isinstance(X, np.ndarray | jax.Array | list | tuple) or hasattr(X, "tocsr"):
        return None
    return _reader("tables").as_table(X)


@functools.cache
def _reader(name: str) -> Any:
    """A module that reads tables. It is imported on first use, since narwhals is slow to."""
    with uninterrupted():
        return importlib.import_module(f"jaxobj.data.{name}")


def _array_kind(X: object) -> Kind:
    if isinstance(X, np.ndarray) and X.dtype.kind in "mM":
        return "duration" if X.dtype.kind == "m" else "datetime"
    return "number"


def _matrix(X: object) -> Matrix:
    if hasattr(X, "tocsr"):
        return sparse.from_scipy(X)
    if isinstance(X, np.ndarray) and X.dtype.kind in "mM":
        X = np.where(np.isnat(X), np.nan, X.astype(f"{X.dtype.kind}8[us]").astype(np.int64))
    values = numbers(X, "X")
    if values.ndim != 2 or values.shape[1] == 0:
        raise ValueError(
            f"`X` must have shape (rows, features), not {values.shape}. For one feature use "
            "`X[:, None]` or a series' `to_frame()`, and for one row `X[None]`."
        )
    return values


def _origin(sample: np.ndarray, steps: int) -> float:
    """A value to measure a column from, if float32 has fewer than `steps` steps across its bulk."""
    distinct = np.unique(sample[np.isfinite(sample)])
    if len(distinct) < 2 or np.array_equal(distinct.astype(np.float32), distinct):
        return 0
    quarter, middle = len(distinct) // 4, distinct[len(distinct) // 2]
    bulk = distinct[quarter : len(distinct) - quarter]
    step = float(np.spacing(np.float32(abs(middle))))
    is_crowded = bulk[-1] - bulk[0] < steps * step and np.diff(bulk).min() < 64 * step
    is_rounding_noise = sample.dtype.kind == "f" and bulk[-1] - bulk[0] < 4 * np.spacing(
        abs(middle)
    )
    return middle.item() if is_crowded and not is_rounding_noise else 0


def _with_origins(values: Matrix, schema: Schema, steps: int) -> Schema:
    is_lossless = np.can_cast(values.dtype, float_type()) and values.dtype.kind == "f"
    if isinstance(values, jax.Array) or is_lossless or values.dtype.itemsize < 4:
        return schema
    every, origins = -(-len(values) // _SAMPLE_ROWS), list(schema.origins)
    columns = (
        sparse.finest_columns(values, every)
        if isinstance(values, SparseRows)
        else enumerate(values[::every].T)
    )
    for feature, sample in columns:
        size = np.where(np.isfinite(sample), abs(sample), 0).max()
        if size > 3e38 or 0 < size < 1e-30:
            raise ValueError(
                f"Column {schema.label(feature)!r} of `X` has values of size "
                f"{size:.0e}, which float32 cannot hold. Rescale it, or enable float64."
            )
        origins[feature] = 0 if schema.categorical[feature] else _origin(sample, steps)
    return dataclasses.replace(schema, origins=tuple(origins))


def learn_features(
    X: Numbers, categorical: Columns | None, max_bins: int | None
) -> tuple[Matrix, Schema]:
    """Training values, not yet passed through `schema.to_working`, and their schema."""
    values: Matrix
    if sparse.has_sparse_columns(X):
        values, schema = _reader("sparse_frames").learn_frame(X, categorical)
    elif (table := _table(X)) is not None:
        values, schema = _reader("tables").learn_table(table, categorical)
    else:
        values = _matrix(X)
        count = values.shape[1]
        declared = declared_categorical(categorical, None, count)
        flags = tuple(feature in declared for feature in range(count))
        schema = Schema(None, flags, (None,) * count, (0,) * count, (_array_kind(X),) * count)
    rows = count_rows(values, "X")
    return values, _with_origins(values, schema, max(4096, 16 * (max_bins or rows)))


def with_new_categories(X: Numbers, schema: Schema) -> Schema:
    """`schema`, with codes for the categories that only `X` has."""
    if sparse.has_sparse_columns(X):
        return _reader("sparse_frames").extend_frame_schema(X, schema)
    if (table := _table(X)) is None:
        return schema
    return _reader("tables").extend_schema(table, schema)


def _require_kind(values: Matrix, found: Kind, schema: Schema) -> None:
    if schema.kinds.count(found) == len(schema):
        return
    for feature, trained in enumerate(schema.kinds):
        if differ(trained, found) and (
            isinstance(values, SparseRows)
            or is_traced(values)
            or not np.isnan(values[:, feature]).all()
        ):
            error = mismatch(schema.label(feature), trained, in_words(found))
            raise TypeError(
                f"{error} An array has one type, so mixed columns need a table; under a trace, "
                "pass `binned.transform(rows)`."
            )


def as_values(values: Matrix, schema: Schema) -> Values:
    """All the rows, for one program."""
    if isinstance(values, SparseRows):
        return schema.to_working(sparse.some_rows(values, 0, len(values), len(values)))
    return schema.to_working(values)


def as_rows(X: Any, schema: Schema) -> tuple[Any, bool]:
    """`X`, with an axis of rows added if it is a single row; and whether it was."""
    if hasattr(X, "tocsr"):
        return (X.reshape(1, -1), True) if X.ndim == 1 else (X, False)
    is_flat_list = isinstance(X, list | tuple) and len(X) > 0 and np.ndim(X[0]) == 0
    if not (is_flat_list or getattr(X, "ndim", None) == 1) or len(X) != len(schema):
        return X, False
    if schema.names and hasattr(X, "infer_objects"):  # a pandas row, whose index names the columns
        return _PandasRow(X), True
    return (X if isinstance(X, np.ndarray) else numbers(X, "X"))[None], True


def is_ready(X: object, schema: Schema) -> TypeGuard[np.ndarray]:
    """Whether it is one or more rows in NumPy that `match_features` would leave as they are."""
    if type(X) is not np.ndarray or X.dtype.kind != "f":
        return False
    return X.shape[1:] == (len(schema),) and len(X) > 0 and schema.holds_only_numbers


def match_features(X: Numbers, schema: Schema) -> Matrix:
    """New values, in the training data's column order."""
    is_one_row = getattr(X, "shape", ())[:1] == (1,)  # which is quicker to read than its types
    if not is_one_row and sparse.has_sparse_columns(X):
        return _reader("sparse_frames").match_frame(X, schema)
    if isinstance(X, _PandasRow) or type(X) is getattr(
        sys.modules.get("pandas"), "DataFrame", None
    ):
        return _reader("frames").match_pandas(X.series if isinstance(X, _PandasRow) else X, schema)
    if (table := _table(X)) is not None:
        return _reader("frames").match_table(table, schema)
    if isinstance(X, dict) and not hasattr(X, "tocsr"):
        raise TypeError("`X` is a dict. Make a table of it, or for one row a pandas `Series`.")
    if len(shape := getattr(X, "shape", ())) == 1 and len(schema) > 1:
        raise ValueError(f"`X` has shape {shape}, but one row has {len(schema)} features.")
    values = _matrix(X)
    if values.shape[1] != len(schema):
        raise ValueError(f"`X` has {values.shape[1]} columns, but training had {len(schema)}.")
    if any(schema.levels):
        raise TypeError(
            "Training used a table with categories, which are matched by value. Pass a table "
            "here too (or, under a trace, `binned.transform(table)`)."
        )
    _require_kind(values, _array_kind(X), schema)
    return values
