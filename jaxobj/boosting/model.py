"""`Model`: an ensemble, with the ways to save it and to export it."""

import dataclasses
import os
from typing import TYPE_CHECKING

from jaxobj import losses
from jaxobj._core.process import refuse_forked_child
from jaxobj._core.pytree import pytree
from jaxobj.boosting import storage
from jaxobj.boosting.ensemble import Ensemble
from jaxobj.losses import LossLike

if TYPE_CHECKING:
    import xgboost


@pytree
class Model(Ensemble):
    """`margin = offset + intercept + trees`. It is a pytree; `vmap` gives a batch to index."""

    __repr__ = Ensemble.__repr__

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, atomically. `jaxobj.load` reads it."""
        storage.write(self, path)

    def to_xgboost(self, *, category_codes: bool = False) -> "xgboost.Booster":
        """An `xgboost.Booster` with the same margins.

        With `category_codes` it takes categories as their codes, which Treelite needs.
        """
        from jaxobj.interop.export import to_xgboost

        return to_xgboost(self, category_codes=category_codes)


def load(path: str | os.PathLike[str], *, objective: LossLike | None = None) -> Model:
    """Read a saved model. A custom objective is needed only if `predict` should apply its link."""
    refuse_forked_child()
    model = Model(**vars(storage.read(path)))
    if objective is None:
        return model
    objective = losses.as_objective(objective)
    if model.has_link and objective.link is None:
        raise ValueError(
            f"The model was trained with a link, but `objective={objective.name}` has none."
        )
    return dataclasses.replace(model, objective=objective, has_link=objective.link is not None)
