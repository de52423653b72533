"""CatBoost's conventions for a custom objective.

CatBoost asks for derivatives in chunks of about a thousand rows or, with several outputs, one row
at a time. Each chunk finds its own safe curvature, but all are measured in one unit, which is
chosen at the intercept: a unit for each chunk would weigh the chunks differently.
"""

import functools
import json
import math
import pathlib
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxobj._core.arrays import float_type
from jaxobj._core.extras import require
from jaxobj._core.types import Labels, Numbers, PyTree
from jaxobj.data.columns import CATEGORY_TYPES
from jaxobj.data.rows import Rows
from jaxobj.data.tables import as_table
from jaxobj.interop import derivatives
from jaxobj.interop.adapter import Adapter, Batch
from jaxobj.interop.arguments import host_array, host_weights, merged
from jaxobj.losses import LossLike, as_objective
from jaxobj.objectives.rowwise import RowLoss

if TYPE_CHECKING:
    from catboost import CatBoost, CatBoostRegressor

_OBJECTIVE_NAMES = {"loss_function", "objective"}
_ALIASES = {
    "iterations": {"n_estimators", "num_boost_round", "num_trees"},
    "verbose": {"silent", "logging_level"},
}
_CHUNK = 1024  # chunks are padded to a multiple of this, so that they share a compiled program
_SECANT_STEPS = 3  # one falls short of a leaf's minimum, and a second can undo the first
# CatBoost calls from several threads, which would otherwise swap the GIL many times in each call.
_ONE_AT_A_TIME = threading.Lock()


class CatBoostAdapter(Adapter):
    """The `loss_function` and `eval_metric` for `CatBoostRegressor` and `catboost.train`."""

    host = "CatBoost"
    takes_full_hessian = True
    takes_coupled_rows = False

    @functools.cached_property
    def _trusts_newton(self) -> bool:
        return self._start is not None and bool(self._start.look.trusts_newton)

    @property
    def params(self) -> dict[str, object]:
        """The objective, the metric, and how many steps set a leaf."""
        kind = _several_outputs() if self.intercept.size > 1 else _OneOutput
        callbacks = kind(self)
        return {
            "loss_function": callbacks,
            "eval_metric": callbacks,
            "leaf_estimation_iterations": _SECANT_STEPS
            if self._safe and not self._trusts_newton
            else 1,
        }

    def init_model(self, grow_policy: str = "SymmetricTree") -> "CatBoost":
        """For `init_model=`: one constant tree, which holds the intercept.

        A `baseline` would do for training, but CatBoost leaves that out of its predictions. It
        cannot join trees of two shapes, so pass the `grow_policy` that it will train with.
        """
        zeros = [0.0] * self.intercept.size
        trees: dict[str, object]
        if grow_policy == "SymmetricTree":
            trees = {"oblivious_trees": [{"leaf_values": zeros, "leaf_weights": [1], "splits": []}]}
        else:
            trees = {"trees": [{"value": zeros if len(zeros) > 1 else 0.0, "weight": 1}]}
        document = {
            "model_info": {},
            "features_info": {},
            **trees,
            "scale_and_bias": [1, self.intercept.ravel().tolist()],
        }
        with tempfile.TemporaryDirectory() as folder:  # CatBoost reads JSON only from a file
            path = pathlib.Path(folder, "intercept.json")
            path.write_text(json.dumps(document))
            return require("catboost").CatBoost().load_model(str(path), format="json")

    def label(self, y: Labels) -> np.ndarray:
        label, outputs = super().label(y), self.intercept.size
        # CatBoost gives its model an output for each column of labels.
        return label if label.ndim > 1 or outputs == 1 else np.tile(label[:, None], (1, outputs))

    def _ticket_order(self, y: PyTree) -> np.ndarray:
        # CatBoost encodes categories by their labels' size, so tickets must rise as labels would.
        order = derivatives.downhill(self._known(Rows(y)), self.intercept, Rows(y))
        return np.argsort(np.asarray(order), kind="stable")

    def _chunk(self, shown: Batch, size: int, known: Callable[[Rows], RowLoss]) -> np.ndarray:
        """Each row's −gradient, then its −Hessian."""
        margin, label, weight, _ = shown
        rows, dtype = len(margin), float_type()
        y = jax.tree.map(lambda x: _padded(x, size, x.dtype), self._labels(label, rows))
        objective, start = known(Rows(y)), self._start
        margin = _padded(margin.reshape(rows, *self._shape), size, dtype)
        weight = _padded(np.ones(rows) if weight is None else weight, size, dtype)
        attempts: list[tuple[Callable[..., object], object]] = [(derivatives.chunk, start)]
        if start is not None and self._trusts_newton and size > 1:
            attempts.insert(0, (derivatives.convex_chunk, start.unit))
        for program, found in attempts:
            result = np.asarray(program(objective, found, margin, y, weight))
            result = result[:rows].copy()  # a read-only one is ignored
            if np.isfinite(result).all():
                return result
        raise ValueError(
            f"The derivatives of `{self._objective.name}` stopped being finite. Check the labels "
            "with `objective.check(y)`, or lower `learning_rate`."
        )


def _padded(array: np.ndarray, size: int, dtype: DTypeLike) -> np.ndarray:
    padded = np.zeros((size, *array.shape[1:]), dtype)
    padded[: len(array)] = array
    return padded


class _OneOutput:
    """The methods that CatBoost calls. It finds them by name."""

    no_jit = True  # or CatBoost tries Numba on them, and warns

    def __init__(self, adapter: CatBoostAdapter) -> None:
        self.adapter = adapter
        self._calls: list[None] = []  # that have begun and not ended
        self._objective: RowLoss | None = None

    def _known(self, rows: Rows) -> RowLoss:
        self._objective = known = self._objective or self.adapter._known(rows)
        return known

    def _in_turn(self, shown: Batch, size: int) -> np.ndarray:
        """Calls that overlap are of one round, so the user cannot change the loss between them."""
        self._calls.append(None)
        try:
            with _ONE_AT_A_TIME:
                return self.adapter._chunk(shown, size, self._known)
        finally:
            self._calls.pop()
            if not self._calls:
                self._objective = None

    def __deepcopy__(self, memo: object) -> "_OneOutput":
        return self  # or scikit-learn's `clone` refuses the estimator

    def __reduce__(self) -> tuple[object, ...]:
        return _callbacks, (self.adapter,)

    def calc_ders_range(
        self, margin: np.ndarray, label: np.ndarray, weight: np.ndarray | None
    ) -> np.ndarray:
        return self._in_turn(Batch(margin, label, weight), -(-len(margin) // _CHUNK) * _CHUNK)

    def evaluate(
        self, margins: Sequence[np.ndarray], label: np.ndarray, weight: np.ndarray | None
    ) -> tuple[float, float]:
        total = len(margins[0]) if weight is None else float(weight.sum())
        margin = np.stack(margins, axis=1)
        return total * self.adapter._loss(Batch(margin, np.transpose(label), weight)), total

    def get_final_error(self, error: float, weight: float) -> float:
        return error / weight

    def is_max_optimal(self) -> bool:
        return False


@functools.cache
def _several_outputs() -> type:
    catboost = require("catboost")
    markers = catboost.MultiTargetCustomObjective, catboost.MultiTargetCustomMetric

    class SeveralOutputs(_OneOutput, *markers):  # type: ignore[misc]
        def calc_ders_multi(
            self, margin: np.ndarray, label: np.ndarray, weight: float
        ) -> tuple[list[float], list[list[float]]]:
            result = self._in_turn(Batch(margin[None], label, np.array([weight])), 1)
            gradient, *hessian = result.reshape(-1, len(margin)).tolist()
            return gradient, hessian

    return SeveralOutputs


def _callbacks(adapter: CatBoostAdapter) -> object:
    return adapter.params["loss_function"]


def train_catboost(
    objective: LossLike,
    X: Numbers,
    y: Labels,
    *,
    sample_weight: Numbers | None = None,
    rounds: int = 100,
    params: Mapping[str, object] | None = None,
) -> "CatBoostRegressor":
    """A `CatBoostRegressor` trained on `objective`, with CatBoost's `params`. It predicts margins.

    Its first tree holds the intercept, and `rounds` more follow.
    """
    catboost = require("catboost")
    adapter = CatBoostAdapter(objective, y, sample_weight=sample_weight)
    own = {**adapter.params, "iterations": rounds, "verbose": False, "allow_writing_files": False}
    if columns := _category_columns(X):
        own["cat_features"] = columns
    settings = merged(own, params, _OBJECTIVE_NAMES, _ALIASES)
    label, weight = adapter.label(y), host_weights(sample_weight)
    if not settings.keys() & {"learning_rate", "eta"}:
        names = settings.keys() & {"iterations", *_ALIASES["iterations"]}
        rows = len(label) if weight is None else int(np.count_nonzero(weight))
        settings["learning_rate"] = _learning_rate(objective, rows, settings[names.pop()])
    start = adapter.init_model(settings.get("grow_policy", "SymmetricTree"))
    model = catboost.CatBoostRegressor(**settings)
    return model.fit(host_array(X), label, sample_weight=weight, init_model=start)


def _category_columns(X: Numbers) -> list[int]:
    """CatBoost refuses a column of the `category` type unless `cat_features` lists it too."""
    if (table := as_table(X)) is None:
        return []
    types = enumerate(table.schema.dtypes())
    return [index for index, dtype in types if dtype in CATEGORY_TYPES]


def _learning_rate(objective: LossLike, rows: int, rounds: int) -> float:
    """The rate that CatBoost picks for `Logloss` or `RMSE`. For a custom loss it takes 0.03."""
    is_binary = as_objective(objective).link is jax.nn.sigmoid
    level, for_rows, for_rounds = (-7.525, 0.427, 0.917) if is_binary else (-4.287, 0.158, 0.813)
    return min(0.5, math.exp(level) * rows**for_rows * (1000 / max(rounds, 1)) ** for_rounds)
