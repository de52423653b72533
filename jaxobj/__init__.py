"""Gradient boosting from one scalar loss, inside JAX."""

import importlib
from types import ModuleType

from jaxobj import losses
from jaxobj._core.status import Status
from jaxobj.boosting.ensemble import History
from jaxobj.boosting.fit import fit, init
from jaxobj.boosting.model import Model, load
from jaxobj.boosting.state import State, step
from jaxobj.data.binned import BinnedData
from jaxobj.data.binning import bin_features
from jaxobj.kernels.dispatch import use_kernel
from jaxobj.objectives.coupled.batch import batchwise
from jaxobj.objectives.coupled.lists import listwise
from jaxobj.objectives.coupled.pairs import pairwise
from jaxobj.objectives.objective import Objective, objective
from jaxobj.splits.histograms import histograms
from jaxobj.splits.search import Split, SplitGains, best_split, split_gains
from jaxobj.textbook import compute_gradients, compute_leaf_weight, compute_split_gain
from jaxobj.trees.grow import grow_tree
from jaxobj.trees.tree import Tree

__version__ = "0.2.0"
__all__ = [
    "BinnedData",
    "History",
    "Model",
    "Objective",
    "Split",
    "SplitGains",
    "State",
    "Status",
    "Tree",
    "batchwise",
    "best_split",
    "bin_features",
    "compute_gradients",
    "compute_leaf_weight",
    "compute_split_gain",
    "fit",
    "grow_tree",
    "histograms",
    "init",
    "listwise",
    "load",
    "losses",
    "objective",
    "pairwise",
    "split_gains",
    "step",
    "use_kernel",
]


def __getattr__(name: str) -> ModuleType:
    """The modules that need an extra are imported on first use."""
    if name not in ("interop", "plots", "sklearn"):
        raise AttributeError(f"module 'jaxobj' has no attribute {name!r}")
    return importlib.import_module(f"jaxobj.{name}")
