"""Gradient boosting from one scalar loss, inside JAX."""

from jaxobj import losses
from jaxobj.boosting.fit import fit
from jaxobj.boosting.model import History, Model
from jaxobj.boosting.storage import load
from jaxobj.data.binning import BinnedData, bin_features
from jaxobj.kernels.dispatch import use_kernel
from jaxobj.objectives.objective import Objective, objective
from jaxobj.splits.search import Split, SplitGains, best_split, split_gains
from jaxobj.status import Status
from jaxobj.textbook import compute_gradients, compute_leaf_weight, compute_split_gain
from jaxobj.trees.grow import grow_tree
from jaxobj.trees.tree import Tree

__all__ = [
    "BinnedData",
    "History",
    "Model",
    "Objective",
    "Split",
    "SplitGains",
    "Status",
    "Tree",
    "best_split",
    "bin_features",
    "compute_gradients",
    "compute_leaf_weight",
    "compute_split_gain",
    "fit",
    "grow_tree",
    "load",
    "losses",
    "objective",
    "split_gains",
    "use_kernel",
]
