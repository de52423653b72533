"""`fit` as scikit-learn estimators."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, cast

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxobj._core.arrays import require_rows
from jaxobj._core.extras import require
from jaxobj._core.types import Columns, EitherArray, Labels, Numbers, PyTree
from jaxobj.boosting.fit import fit
from jaxobj.boosting.model import Model
from jaxobj.boosting.validation import HeldOut, Metrics
from jaxobj.data.binning import DEFAULT_BINS, bin_values, read_max_bins
from jaxobj.data.features import learn_features
from jaxobj.data.schema import Schema
from jaxobj.data.tables import as_table
from jaxobj.kernels.sparse import SparseRows
from jaxobj.losses import LossLike, as_objective, logistic, softmax
from jaxobj.objectives.objective import Objective, unwrapped
from jaxobj.trees.options import Growth

require("sklearn")

from scipy.special import expit  # noqa: E402
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import Tags, check_array, check_random_state, column_or_1d  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["BoostedClassifier", "BoostedRegressor"]

# A tiny table gets spare columns, so that subsets of its features share a compiled program.
_FEW_ROWS, _PADDED_COLUMNS = 256, 8
_OWN_PARAMS = ("objective", "max_bins", "categorical", "random_state")


@dataclasses.dataclass(repr=False, eq=False)
class _Boosted(Growth, BaseEstimator):
    objective: LossLike | None = None
    _: dataclasses.KW_ONLY
    rounds: int | None = None
    learning_rate: float | None = None
    smooth: bool | None = None
    shared_trees: bool | None = None
    max_bins: int = DEFAULT_BINS
    step: str = "auto"
    reg_lambda: float | None = None
    gamma: float = 0.0
    reg_alpha: float = 0.0
    max_delta_step: float = 0.0
    min_child_weight: float | None = None
    subsample: float = 1.0
    colsample: float = 1.0
    categorical: Columns | None = None
    metric: Metrics | None = None
    patience: int | None = None
    learn: Sequence[str] | None = None
    random_state: int | np.random.RandomState | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of the gain of all splits."""
        check_is_fitted(self)
        return np.asarray(self.model_.importances(), np.float64)

    def _features(self, X: Numbers, *, reset: bool) -> Numbers:
        if as_table(X) is not None:  # text and categories stay as they are
            return validate_data(self, X, reset=reset, skip_check_array=True)
        return validate_data(
            self, X, reset=reset, ensure_all_finite=False, accept_sparse=["csr", "csc"]
        )

    def _start_fit(self, y: Labels | None) -> None:
        # If this fit fails, the last model must not answer with the new columns and classes.
        self.__dict__.pop("model_", None)
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )

    def _fit(
        self,
        objective: Objective,
        X: Numbers,
        y: Labels,
        weight: Any,
        offset: Numbers | None,
        validation: HeldOut | None,
    ) -> Model:
        max_bins = read_max_bins(self.max_bins)
        values, schema = learn_features(X, self.categorical, max_bins)
        rows, _ = unwrapped(objective).read(y, weight, offset)
        require_rows(values, "X", len(rows), "y")
        weight = jax.device_get(rows.weight)
        if weight is not None and not weight.any():
            raise ValueError("`sample_weight` is zero in every row. At least one row must count.")
        padded = schema
        draws_columns = self.colsample != 1 or self.colsample_node not in (None, 1)
        counts_columns = draws_columns or self.interactions is not None
        counts_columns |= self.monotone is not None or validation is not None
        if len(rows) <= _FEW_ROWS and not counts_columns and not isinstance(values, SparseRows):
            values, padded = _with_spare_columns(values, schema)
        options = {k: v for k, v in self.get_params(deep=False).items() if k not in _OWN_PARAMS}
        if self.subsample != 1 or draws_columns or self.random_state is not None:
            options["key"] = check_random_state(self.random_state).randint(2**31 - 1)
        data = bin_values(values, padded, max_bins, weight)
        model = fit(
            objective, data, y, sample_weight=weight, offset=offset, validation=validation,
            progress=False, **options,
        )  # fmt: skip
        return dataclasses.replace(model, trees=dataclasses.replace(model.trees, schema=schema))

    def _predict(self, X: Numbers, offset: Numbers | None) -> PyTree:
        check_is_fitted(self)
        prediction = self.model_.predict(self._features(X, reset=False), offset=offset)
        return jax.tree.map(lambda x: np.asarray(x, np.float64), prediction)


def _with_spare_columns(values: EitherArray, schema: Schema) -> tuple[np.ndarray, Schema]:
    """Constant columns, which are never split, after the real ones."""
    spare = -len(schema) % _PADDED_COLUMNS
    flags, origins = schema.categorical + (False,) * spare, schema.origins + (0,) * spare
    wider = dataclasses.replace(Schema.of_numbers(len(flags)), categorical=flags, origins=origins)
    return np.pad(values, ((0, 0), (0, spare))), wider


class BoostedRegressor(RegressorMixin, _Boosted):
    """Gradient boosting on any loss; by default, squared error.

    The options are `jaxobj.fit`'s, but for `init` and `progress`, with `random_state` for `key`.
    `model_` is the fitted `jaxobj.Model`. `y` may be a table of named columns, which folds are
    cut from along with `X`.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(
        self,
        X: Numbers,
        y: Labels,
        sample_weight: Numbers | None = None,
        *,
        offset: Numbers | None = None,
        validation: HeldOut | None = None,
    ) -> Self:
        self._start_fit(y)
        objective = as_objective("squared_error" if self.objective is None else self.objective)
        X, y = self._features(X, reset=True), _targets(y)
        if isinstance(validation, tuple | list) and len(validation) > 1:
            validation = cast(HeldOut, (validation[0], _targets(validation[1]), *validation[2:]))
        self.model_ = self._fit(objective, X, y, sample_weight, offset, validation)
        return self

    def predict(self, X: Numbers, *, offset: Numbers | None = None) -> PyTree:
        """The prediction after the objective's link."""
        return self._predict(X, offset)


def _targets(y: Any) -> Labels:
    """Named columns as they are, and anything else as an array. A single column is flattened."""
    table = as_table(y)
    if isinstance(y, dict | tuple) or (table is not None and len(table.columns) > 1):
        return y
    y = check_array(y, ensure_2d=False, dtype=np.float64, ensure_all_finite=False, input_name="y")
    return y[:, 0] if y.shape[1:] == (1,) else y


class BoostedClassifier(ClassifierMixin, _Boosted):
    """Gradient boosting on any loss for classes; by default, logistic loss or softmax.

    The loss sees a class's position in `order_`, and one margin for two classes or else one for
    each. Its link must give probabilities; without a link, the margins are taken to be logits.
    The options are `jaxobj.fit`'s, but for `init` and `progress`, with `random_state` for `key`.

    `classes_` is sorted, as scikit-learn's scores assume. So is `order_`, except that it follows an
    ordered categorical of three or more classes when the loss is not softmax.
    """

    def fit(
        self,
        X: Numbers,
        y: Labels,
        sample_weight: Numbers | None = None,
        *,
        offset: Numbers | None = None,
        validation: HeldOut | None = None,
    ) -> Self:
        self._start_fit(y)
        X = self._features(X, reset=True)
        self.classes_ = np.unique(_class_labels(y))
        if len(self.classes_) < 2:
            raise ValueError(f"`y` has only one class, {self.classes_[0]}. It needs at least two.")
        self.order_ = self._order(y)
        codes = self._codes(y)
        if isinstance(validation, tuple | list) and len(validation) > 1:
            validation = cast(HeldOut, (validation[0], self._codes(validation[1]), *validation[2:]))
        loss = self._loss(codes, sample_weight is not None)
        self.model_ = self._fit(loss, X, codes, sample_weight, offset, validation)
        return self

    def predict_proba(self, X: Numbers, *, offset: Numbers | None = None) -> np.ndarray:
        """A column for each of `classes_`."""
        check_is_fitted(self)
        objective = self.model_.objective
        if objective and objective.link is logistic.link and not self.model_.intercept.shape:
            # Each tail comes from the margin, since 1 − p would round to 0.
            margin = self.model_.margin(self._features(X, reset=False), offset=offset)
            return expit(np.outer(np.asarray(margin, np.float64), [-1, 1]))
        p = self._predict(X, offset)
        p = np.stack([1 - p, p], axis=1) if p.ndim == 1 else p / p.sum(1, keepdims=True)
        return p[:, np.argsort(self.order_)]

    def predict(self, X: Numbers, *, offset: Numbers | None = None) -> np.ndarray:
        """The most probable class."""
        best = self.predict_proba(X, offset=offset).argmax(1)
        return self.classes_[best]

    def _order(self, y: Labels) -> np.ndarray:
        loss = softmax if self.objective is None else as_objective(self.objective)
        declared = _declared_order(y)
        if declared is None or len(self.classes_) == 2 or loss.function is softmax.function:
            return self.classes_
        return np.array(sorted(self.classes_.tolist(), key=declared.index), self.classes_.dtype)

    def _codes(self, y: Labels) -> np.ndarray:
        y = _class_labels(y)
        if unknown := set(y.tolist()) - set(self.classes_.tolist()):
            raise ValueError(f"`validation` has classes that `y` lacks: {sorted(unknown)}.")
        return np.argsort(self.order_)[np.searchsorted(self.classes_, y)]

    def _loss(self, codes: np.ndarray, has_weights: bool) -> Objective:
        classes = len(self.classes_)
        standard = logistic if classes == 2 else softmax
        objective = standard if self.objective is None else as_objective(self.objective)
        if objective.outputs is None and classes > 2:
            objective = objective.with_options(outputs=classes)
        _, shape = unwrapped(objective).read(codes, None, None)
        if shape and has_weights:  # a class stays, even if all of its rows have weight 0
            objective = objective.with_options(outputs=shape[0])
        if objective.link is None:
            objective = objective.with_options(link=(softmax if shape else logistic).link)
        predicted = jax.eval_shape(objective.prediction, np.zeros((1, *shape), np.float32))
        if getattr(predicted, "shape", None) not in ((1, classes), (1,) * (classes == 2)):
            raise ValueError(
                f"`y` has {classes} classes, but `{objective.name}` does not predict a probability "
                "for each. Use 'softmax', or set the loss's `outputs` and `link`."
            )
        return objective


def _declared_order(y: Any) -> list[object] | None:
    """The categories of an ordered categorical, lowest first."""
    if (table := as_table(y, "y")) is not None:
        y = table[:, 0].to_native()
    if getattr(getattr(y, "dtype", None), "ordered", False):  # pandas, in a series or not
        return y.dtype.categories.tolist()
    if getattr(getattr(y, "type", None), "ordered", False) and hasattr(y, "dictionary"):  # Arrow
        return y.dictionary.to_pylist()
    column = nw.from_native(y, series_only=True, pass_through=True)
    if isinstance(column, nw.Series) and nw.is_ordered_categorical(column):
        if isinstance(column.dtype, nw.Enum):
            return list(column.dtype.categories)
        return column.cat.get_categories().to_list()
    return None


def _class_labels(y: Any) -> np.ndarray:
    y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
    if y.ndim == 2 and y.shape[1] > 1:
        raise ValueError(
            f"`y` should be a 1d array of classes, not of shape {y.shape}. For one-hot rows pass "
            "`y.argmax(1)`, and for several labels in a row use `BoostedRegressor('multilabel')`."
        )
    y = column_or_1d(y, warn=True)
    check_classification_targets(y)
    return y
