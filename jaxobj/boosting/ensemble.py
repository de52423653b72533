"""Trees that add up to a margin: all of a model but its file and its export."""

import dataclasses
import weakref
from collections import OrderedDict
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import member_index
from jaxobj._core.process import allows_nan, refuse_forked_child
from jaxobj._core.pytree import is_traced, pytree, static
from jaxobj._core.status import Status
from jaxobj._core.types import Numbers, PyTree, Selection
from jaxobj.boosting.predictor import Output, Predictor
from jaxobj.data.binned import BinnedData
from jaxobj.kernels.sharding import any_mesh
from jaxobj.objectives.objective import Objective
from jaxobj.steps.rule import STEPS
from jaxobj.trees.tree import Tree

_predictors: "weakref.WeakKeyDictionary[Ensemble, dict[Output, Predictor]]"
_predictors = weakref.WeakKeyDictionary()


type Input = Literal["dense", "sparse", "sparse with gaps"]


@pytree
class History:
    """`[rounds]` arrays, taken after each round. Under a trace, stopped rounds are NaN."""

    train: Array  # the mean loss
    validation: Array | None  # the metric, or the mean loss
    step: Array  # 0: Newton's; 1: the true curvature, with leaves searched; 2: a secant
    metrics: dict[str, Array] = dataclasses.field(default_factory=OrderedDict)  # if several


@pytree
class Ensemble:
    """Users meet it as a `Model`."""

    objective: Objective | None  # None if it was loaded without its custom objective
    intercept: Array
    trees: Tree  # stacked, with the learning rate in their values
    history: History
    best_round: Array  # how many trees scored best on the validation rows; else how many there are
    status: Status
    has_link: bool = static()
    learnt: dict[str, Array] = dataclasses.field(default_factory=dict)  # the parameters in `learn`
    trained_on: Input = static(default="dense")  # which tells an export what a gap will mean

    @property
    def rounds(self) -> int:
        return self.trees.stack_shape[-1]

    @property
    def step(self) -> str:
        """The strongest measure that any round took: `"newton"`, `"guarded"` or `"search"`."""
        return STEPS[int(np.max(jax.device_get(self.history.step), initial=0))]

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(map(self.trees.schema.label, range(len(self.trees.schema))))

    def margin(
        self,
        X: Numbers | BinnedData,
        *,
        offset: Numbers | None = None,
        rounds: ArrayLike | None = None,
    ) -> Array:
        """The prediction before the link, from the first `rounds` trees (by default all)."""
        return self._predict("margin", X, offset, rounds)

    def predict(
        self,
        X: Numbers | BinnedData,
        *,
        offset: Numbers | None = None,
        rounds: ArrayLike | None = None,
    ) -> PyTree:
        """The prediction after the objective's link."""
        if self.has_link and self.objective is None:
            raise ValueError(
                "This model has a custom link, which a file cannot hold. Pass `objective=` to "
                "`load`, or call `margin`."
            )
        return self._predict("prediction" if self.has_link else "margin", X, offset, rounds)

    def contributions(
        self,
        X: Numbers | BinnedData,
        *,
        offset: Numbers | None = None,
        rounds: ArrayLike | None = None,
    ) -> Array:
        """Each feature's exact TreeSHAP value, and then the bias. They add up to the `margin`.

        The shape is `[rows, features + 1]`, or `[rows, outputs, features + 1]`. The bias is the
        mean margin, weighted by the trees' `cover`, plus the row's `offset`.
        """
        return self._predict("contributions", X, offset, rounds)

    def leaves(self, X: Numbers | BinnedData) -> Array:
        """`[rows, trees]`: the leaf that each row reaches, as an index into each tree's nodes.

        With a tree for each output, a round's trees are side by side.
        """
        self.require_single("leaves")
        return self.trees.in_one_stack(self.trees.leaves(X)).T

    def importances(self) -> Array:
        """Each feature's share of the gain of all splits."""
        refuse_forked_child()
        self.require_single("importances")
        total = jnp.zeros(len(self.trees.schema), self.trees.gain.dtype)
        total = total.at[self.trees.feature].add(self.trees.gain)
        return self.status.poison(total / jnp.where(total.sum() > 0, total.sum(), 1))

    @allows_nan
    def __getitem__(self, index: Selection) -> Self:
        """One model of a batch."""
        if np.ndim(self.best_round) == 0:
            raise TypeError("Only a batch of models can be indexed. For a tree, use `trees[i]`.")
        index = member_index(index, len(self.best_round))
        return jax.tree.map(lambda x: x[index], self)

    @allows_nan
    def __repr__(self) -> str:
        each = f" × {self.trees.left.shape[-2]}" if self.trees.by_output else ""
        parts = [
            f"{self.rounds}{each} trees of depth ≤ {self.trees.depth}",
            f"{len(self.trees.schema)} features",
        ]
        if np.ndim(self.best_round):
            parts.insert(0, f"a batch of {np.shape(self.best_round)}")
        elif not is_traced(self) and self.rounds and not np.isnan(self.history.train[-1]):
            parts += [
                f"step={self.step!r}",
                f"training loss {self.history.train[self.rounds - 1]:.6g}",
            ]
            if self.history.validation is not None and (best := int(self.best_round)):
                parts.append(
                    f"best validation {self.history.validation[best - 1]:.6g} after {best}"
                )
        name = "custom loss" if self.objective is None else self.objective.name
        return f"Model({name}: {', '.join(parts)})"

    def require_single(self, action: str) -> None:
        """Raise unless this is one sound model, which `action` can use."""
        if np.ndim(self.best_round):
            raise ValueError(
                f"This is a batch of models, and `{action}` takes one. Index it, or use `vmap`."
            )
        self.trees.check()
        if len(self.trees.stack_shape) != 1 or self.trees.margin_shape != np.shape(self.intercept):
            raise ValueError(
                "A model's `trees.value` must be [trees, nodes] followed by the shape of its "
                f"`intercept`, {np.shape(self.intercept)}, or [rounds, outputs, nodes] if "
                f"`trees.by_output`; and not {self.trees.value.shape}."
            )

    def _predict(self, output: Output, *arguments: Any) -> Any:
        """Preparing takes longer than predicting a row, so it is done once where it can be."""
        if predictor := _predictors.get(self, {}).get(output):
            return predictor(*arguments)
        return self._prepare_and_predict(output, *arguments)

    @any_mesh
    def _prepare_and_predict(self, output: Output, *arguments: Any) -> Any:
        self.require_single("contributions" if output == "contributions" else "predict")
        parts = self.objective, self.intercept, self.trees, self.status, len(self.history.train)
        predictor = Predictor(output, *parts)
        if predictor.can_be_kept:
            _predictors.setdefault(self, {})[output] = predictor
        return predictor(*arguments)
