"""What the adapters share: labels in and out of a host, the intercept, and the derivatives."""

from typing import NamedTuple, Protocol, Self, runtime_checkable

import jax
import numpy as np
from jax import Array

from jaxobj._core.arrays import floats
from jaxobj._core.types import Labels, Numbers, PyTree
from jaxobj.data.rows import Rows
from jaxobj.interop.derivatives import Start, batch, start_at
from jaxobj.interop.tickets import Tickets
from jaxobj.losses import LossLike, as_objective
from jaxobj.objectives.coupled.queries import Ranking
from jaxobj.objectives.objective import unwrapped
from jaxobj.objectives.rowwise import RowLoss

_EXACT_INTEGERS = 2**24  # in a host's float32 labels


@runtime_checkable
class HostData(Protocol):
    """XGBoost's `DMatrix`, or LightGBM's `Dataset`."""

    def get_label(self) -> np.ndarray: ...
    def get_weight(self) -> np.ndarray: ...
    def get_group(self) -> np.ndarray: ...


class Batch(NamedTuple):
    """The rows, as a host shows them to a callback."""

    margin: np.ndarray
    label: np.ndarray
    weight: np.ndarray | None
    group_sizes: np.ndarray | None = None


class Adapter:
    """An objective, in the conventions of another library: the host."""

    host = ""
    takes_label_columns = True  # whether labels may have a column for each output
    takes_full_hessian = False
    takes_coupled_rows = True

    def __init__(
        self,
        objective: LossLike,
        y: Labels | None = None,
        *,
        sample_weight: Numbers | None = None,
        safe: bool = True,
    ) -> None:
        """`y` and `sample_weight` are the training rows', and serve to fit the intercept.

        A ranking objective needs no `y` if the host's data carries the groups. With `safe=False`
        the host gets the true Hessian, whatever it is.
        """
        self._objective, self._safe = as_objective(objective), safe
        self._core = unwrapped(self._objective)
        if not (self._core.is_rowwise or self.takes_coupled_rows):
            raise ValueError(
                f"`{self._core.name}` couples rows, and {self.host} shows an objective only "
                "arbitrary chunks of them. Use `train_xgboost`, `train_lightgbm` or `jaxobj.fit`."
            )
        self._tickets, self._shape = Tickets(), tuple[int, ...]()
        self._structure: PyTree = None
        self._dtype: np.dtype | None = None  # of the labels; None if the host holds tickets
        self._start: Start | None = None
        self.intercept = np.zeros(())
        if y is None and isinstance(self._core, Ranking):
            return
        if y is None:
            raise TypeError("Pass the training labels as `y`, so that the intercept can be fitted.")
        rows, self._shape = self._core.read(y, sample_weight, None)
        if self._objective.hessian == "full" and self._shape and not self.takes_full_hessian:
            raise ValueError(
                f"{self.host} takes only a diagonal Hessian. Use "
                "`objective.with_options(hessian='diagonal')`, or train with `jaxobj.fit`."
            )
        self.intercept = np.asarray(self._objective.intercept(rows.y, sample_weight=rows.weight))
        self._structure = _structure(rows.y)
        if self._host_can_hold(jax.device_get(rows.y)):
            self._dtype = rows.y.dtype
        if safe:
            self._start = start_at(self._known(rows), self.intercept, rows)

    def label(self, y: Labels) -> np.ndarray:
        """What to give the host as the labels of any rows, for training or for validation.

        That is `y` itself if the host can hold it. Otherwise the adapter keeps `y`, and this is a
        ticket for each row, which only the adapter's own callbacks can read.
        """
        own = jax.device_get(self._core.read(y, None, None, self._shape)[0].y)
        if self._structure not in (None, _structure(own)):
            raise ValueError(
                f"A row of `y` is {_structure(own)}, but the adapter was made for "
                f"{self._structure}."
            )
        if self._dtype is not None:
            return own.astype(np.float32)
        return self._tickets.issue(own, self._ticket_order(own))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._objective!r})"

    def __deepcopy__(self, memo: object) -> Self:
        # Hosts copy their parameters; a copy would not know the tickets issued after it.
        return self

    def _known(self, rows: Rows) -> RowLoss:
        return self._core.identified(rows, self._shape)

    def _host_can_hold(self, y: PyTree) -> bool:
        if not isinstance(y, np.ndarray) or not np.isfinite(y).all():
            return False
        has_a_column_each = self.takes_label_columns and y.shape[1:] == self._shape != (1,)
        is_exact = y.dtype.kind == "f" or int(abs(y).max()) <= _EXACT_INTEGERS
        return (y.ndim == 1 or has_a_column_each) and is_exact

    def _ticket_order(self, y: PyTree) -> np.ndarray | None:
        return None

    def _labels(
        self, label: np.ndarray, rows: int, group_sizes: np.ndarray | None = None
    ) -> PyTree:
        """`y`, from the labels that the host holds."""
        label = np.asarray(label, np.float32).reshape(rows, -1)
        if self._dtype is not None:
            return _as_given(label if self._structure else label[:, 0], self._dtype)
        if (y := self._tickets.redeem(label[:, 0])) is not None:
            return y
        if isinstance(self._core, Ranking) and group_sizes is not None and len(group_sizes):
            group = np.repeat(np.arange(len(group_sizes), dtype=np.int32), group_sizes)
            return {"label": label[:, 0], "group": group}
        raise ValueError(
            f"{self.host} cannot hold all that `{self._objective.name}` needs of each row. Give it "
            "`adapter.label(y)` as the labels, for training and for validation."
        )

    def _read(self, shown: Batch) -> tuple[Array, PyTree]:
        """The margins and `y`, as an objective takes them."""
        margin, rows = shown.margin, len(shown.margin)
        if np.size(margin) != rows * self.intercept.size:
            raise ValueError(
                f"`{self._objective.name}` has {self.intercept.size} outputs, but {self.host} gave "
                f"margins of shape {np.shape(margin)}. Pass it `adapter.params`."
            )
        y = self._labels(shown.label, rows, shown.group_sizes)
        return floats(margin, "margin").reshape(rows, *self._shape), y

    def _derivatives(self, shown: Batch) -> tuple[np.ndarray, ...]:
        objective, (margin, y), weight = self._objective, self._read(shown), shown.weight
        if self._start is not None:
            rows, _ = self._core.read(y, weight, None, self._shape)
            *derivatives, are_finite = batch(self._known(rows), self._start.look, margin, rows)
            if np.asarray(are_finite):  # otherwise the checked method names the cause
                return tuple(map(np.asarray, derivatives))
        method = objective.safe_derivatives if self._safe else objective.derivatives
        return tuple(map(np.asarray, method(margin, y, sample_weight=weight)))

    def _loss(self, shown: Batch) -> float:
        return float(self._objective.loss(*self._read(shown), sample_weight=shown.weight))


def _structure(y: PyTree) -> PyTree:
    """The shape of one row of `y`."""
    return jax.tree.map(lambda column: column.shape[1:], y)


def _as_given(label: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A host's float32 labels in the training labels' type, unless that would change them."""
    with np.errstate(invalid="ignore"):
        cast = label.astype(dtype, copy=False)
    return cast if dtype.kind == "f" or np.array_equal(cast, label) else label
