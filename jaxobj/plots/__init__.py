"""Matplotlib plots. Each draws on the axes that it is given, or on new ones, and returns them."""

from jaxobj.plots.explanations import contributions, partial_dependence
from jaxobj.plots.losses import loss
from jaxobj.plots.training import importances, learning_curves
from jaxobj.plots.trees import gains, tree

__all__ = [
    "contributions",
    "gains",
    "importances",
    "learning_curves",
    "loss",
    "partial_dependence",
    "tree",
]
