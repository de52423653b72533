"""`Model`: an ensemble, with the ways to save it and to export it."""

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxobj import losses
from jaxobj._core.arrays import along_rows, floats
from jaxobj._core.process import refuse_forked_child
from jaxobj._core.pytree import is_traced, pytree
from jaxobj.boosting import storage
from jaxobj.boosting.ensemble import Ensemble, History
from jaxobj.losses import LossLike
from jaxobj.trees.stacks import as_stack
from jaxobj.trees.tree import Tree

if TYPE_CHECKING:
    import xgboost


@pytree
class Model(Ensemble):
    """`margin = offset + intercept + trees`. It is a pytree; `vmap` gives a batch to index."""

    __repr__ = Ensemble.__repr__

    @classmethod
    def from_trees(
        cls,
        trees: Tree | Sequence[Tree],
        *,
        scale: ArrayLike = 1.0,
        intercept: ArrayLike = 0.0,
        objective: LossLike | None = None,
    ) -> Self:
        """`intercept` plus each tree times its `scale`, which is 1 / their number for a forest.

        `trees` is a list, or a stack from `vmap` or `scan`. `objective` gives `predict` its link.
        """
        stack, status = as_stack(trees)
        count, shape = len(stack.left), stack.margin_shape
        scale, intercept = floats(scale, "scale"), floats(intercept, "intercept")
        if scale.shape not in ((), (count,)) or intercept.shape not in ((), shape):
            raise ValueError(
                f"`scale` must be a number or have shape ({count},), and `intercept` a number or "
                f"of shape {shape}. They have {scale.shape} and {intercept.shape}."
            )
        if not is_traced(scale, intercept) and not np.isfinite(scale.sum() + intercept.sum()):
            raise ValueError("`scale` and `intercept` must be finite.")
        stack = dataclasses.replace(stack, value=along_rows(scale, stack.value) * stack.value)
        history = History(jnp.full(count, jnp.nan), None, jnp.zeros(count, jnp.int8))
        own = None if objective is None else losses.as_objective(objective)
        if own is not None and isinstance(own.outputs, int) and shape != (own.outputs,):
            raise ValueError(
                f"`{own.name}` has {own.outputs} outputs, but a leaf has shape {shape}."
            )
        try:
            own and jax.eval_shape(own.prediction, jnp.zeros((1, *shape)))
        except (ValueError, IndexError) as error:
            raise ValueError(f"The link cannot take leaves of shape {shape}: {error}") from None
        has_link = own is not None and own.link is not None
        intercept = jnp.broadcast_to(intercept, shape)
        return cls(own, intercept, stack, history, jnp.int32(count), status, has_link)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, atomically. `jaxobj.load` reads it."""
        storage.write(self, path)

    def to_xgboost(
        self, *, category_codes: bool = False, sparse: bool | None = None
    ) -> "xgboost.Booster":
        """An `xgboost.Booster` with the same margins.

        With `category_codes` it takes categories as their codes, which Treelite needs.
        With `sparse`, an absent entry is 0, and so is NaN. If None, it is as training was.
        """
        from jaxobj.boosting.export.document import to_xgboost

        return to_xgboost(self, category_codes=category_codes, sparse=sparse)


def load(path: str | os.PathLike[str], *, objective: LossLike | None = None) -> Model:
    """Read a saved model. A custom objective is needed only if `predict` should apply its link."""
    refuse_forked_child()
    model = Model(**vars(storage.read(path)))
    if objective is None:
        return model
    objective = losses.as_objective(objective).with_params(**model.learnt)
    if model.has_link and objective.link is None:
        raise ValueError(
            f"The model was trained with a link, but `objective={objective.name}` has none."
        )
    return dataclasses.replace(model, objective=objective, has_link=objective.link is not None)
