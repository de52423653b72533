"""Learning curves and importances."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxobj._core.arrays import whole_number
from jaxobj.boosting.model import Model
from jaxobj.plots.axes import new_axes, plain_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def learning_curves(model: Model, *, ax: "Axes | None" = None) -> "Axes":
    """The training loss and the validation score after each round, and the best round."""
    model.require_single("learning_curves")
    history = jax.device_get(model.history)
    rounds = 1 + np.arange(len(history.train))
    ax = new_axes() if ax is None else ax
    ax.plot(rounds, history.train, label="training")
    if history.validation is not None:
        best = int(model.best_round)
        for name, scores in (history.metrics or {"validation": history.validation}).items():
            ax.plot(rounds, scores, label=plain_text(name))
        ax.axvline(best, color="0.5", linestyle=":", label=f"best round: {best}")
    ax.set(xlabel="round", ylabel="loss")
    locator: Any = ax.xaxis.get_major_locator()  # only some kinds of locator take `integer`
    locator.set_params(integer=True)
    ax.legend(handles=list(ax.lines))
    return ax


def importances(model: Model, *, top: int = 20, ax: "Axes | None" = None) -> "Axes":
    """The `top` features by their share of the gain, the largest first."""
    shares, names = np.asarray(model.importances()), model.feature_names
    order = np.argsort(-shares, kind="stable")[: whole_number(top, "top", 1, 1000)]
    ax = new_axes(size=(6.4, 1 + 0.25 * len(order))) if ax is None else ax
    ax.barh(range(len(order)), shares[order])
    ax.set_yticks(range(len(order)), [plain_text(names[feature]) for feature in order])
    ax.set(xlabel="share of the gain", ylim=(len(order) - 0.4, -0.6))
    return ax
