"""A model as an `xgboost.Booster`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxobj._core.extras import require
from jaxobj._core.pytree import is_traced
from jaxobj._core.types import EitherArray
from jaxobj.boosting.ensemble import Ensemble
from jaxobj.boosting.export import categories, ubjson
from jaxobj.boosting.export.counterparts import xgboost_objective
from jaxobj.trees.paths import positive_covers
from jaxobj.trees.tree import NODE_FIELDS, Tree

if TYPE_CHECKING:
    from xgboost import Booster

_NO_PARENT = 2**31 - 1


def to_xgboost(
    model: Ensemble, *, category_codes: bool = False, sparse: bool | None = None
) -> "Booster":
    """A `Booster` with the same margins, and a tree for each round and output.

    It matches a table's categories by value. With `category_codes` it takes their positions in
    `model.trees.schema.levels` instead, which is all that Treelite can read.

    XGBoost cannot tell a sparse matrix's absent entry from NaN. With `sparse` both are 0, and
    otherwise both are missing. If None, it is whether the model was trained on such a matrix.
    """
    xgboost = require("xgboost")
    model.require_single("to_xgboost")
    if is_traced(model):
        raise ValueError("A traced model cannot be exported. Call `to_xgboost` outside the trace.")
    model.status.check()
    if sparse is None and model.trained_on == "sparse with gaps":
        raise ValueError(
            "The model was trained on a sparse matrix with missing values, and XGBoost cannot tell "
            "those from absent entries. Pass `sparse=False`, and give it dense rows; or "
            "`sparse=True`, to read both as 0."
        )
    trees, intercept = jax.device_get((model.trees, model.intercept))
    _require_float32(trees)
    schema, outputs = trees.schema, intercept.size
    by_value = any(schema.levels) and not category_codes
    codes = {f: categories.codes(x) for f, x in enumerate(schema.levels) if x and by_value}
    forest = _forest(
        trees, intercept, codes, model.trained_on == "sparse" if sparse is None else sparse
    )
    if by_value:
        forest["cats"] = categories.names(schema, xgboost.__version__)
    objective, base_score = xgboost_objective(model)
    is_multiclass = objective["name"] == "multi:softprob"
    learner = {
        "attributes": {},
        "feature_names": list(schema.names or ()),
        "feature_types": ["c" if flag else "float" for flag in schema.categorical],
        "objective": objective,
        "learner_model_param": {
            "base_score": str([base_score] * outputs),
            "num_feature": str(len(schema)),
            "num_class": str(outputs if is_multiclass else 0),
            "num_target": str(1 if is_multiclass else outputs),
        },
        "gradient_booster": {"name": "gbtree", "model": forest},
    }
    document = bytearray(ubjson.dumps({"learner": learner, "version": [3, 2, 0]}))
    if category_codes or (not schema.names and not by_value):
        return xgboost.Booster(model_file=document)
    categories.warn_of_plain_integers(schema)
    from jaxobj.boosting.export import booster  # it imports XGBoost

    exported = booster.Booster(model_file=document)
    exported.schema = schema
    return exported


def _require_float32(trees: Tree) -> None:
    if trees.threshold.dtype != np.float32:
        raise ValueError(
            "This model is in float64, and XGBoost rounds features and thresholds to float32, "
            "which would send some rows the other way. Fit it with `jax_enable_x64` off."
        )
    for feature in np.flatnonzero(trees.schema.origins).tolist():
        if np.any((trees.feature == feature) & np.isfinite(trees.threshold)):
            name, origin = trees.schema.label(feature), trees.schema.origins[feature]
            raise ValueError(
                f"Column {name!r} is split more finely than XGBoost's float32 features can be. "
                f"Subtract a constant near {origin} from it, and fit again."
            )


def _forest(
    trees: Tree, intercept: np.ndarray, codes: dict[int, np.ndarray], is_sparse: bool
) -> dict[str, object]:
    outputs = intercept.size
    if len(trees.left) == 0:  # one bare leaf, to hold the intercept
        arrays = {name: getattr(trees, name) for name in NODE_FIELDS}
        axis = trees.left.ndim - 1
        shapes = {k: (1, *x.shape[1:axis], 1, *x.shape[axis + 1 :]) for k, x in arrays.items()}
        bare: Any = {k: np.zeros(shapes[k], x.dtype) for k, x in arrays.items()}
        trees = dataclasses.replace(trees, **bare)
    # In `base_score`, the link would round the intercept and an offset would replace it.
    value = np.array(trees.value).reshape(*trees.left.shape, -1)
    value[0] += intercept.reshape(-1, 1, 1) if trees.by_output else intercept.ravel()
    trees = dataclasses.replace(trees, value=value)  # type: ignore[arg-type]
    nodes = _nodes(jax.tree.map(trees.in_one_stack, trees), is_sparse)
    entries: list[dict[str, object]] = []
    for index, size in enumerate(1 + 2 * (nodes["left_children"] > 0).sum(1)):
        own: dict[str, Any] = {name: array[index, :size] for name, array in nodes.items()}
        values, bits = own.pop("value"), own.pop("goes_right")
        own |= _category_sets(own["split_type"], own["split_indices"], bits, codes)
        own["tree_param"] = {
            "num_nodes": str(size),
            "num_feature": str(len(trees.schema)),
            "size_leaf_vector": "1",
        }
        for weights in values.T:
            conditions = np.where(own["left_children"] < 0, weights, own["split_conditions"])
            entries.append(
                {**own, "id": len(entries), "base_weights": weights, "split_conditions": conditions}
            )
    return {
        "gbtree_model_param": {"num_trees": str(len(entries)), "num_parallel_tree": "1"},
        "tree_info": list(range(outputs)) * len(value),
        "iteration_indptr": list(range(0, len(entries) + 1, outputs)),
        "trees": entries,
    }


def _nodes(trees: Tree, is_sparse: bool) -> dict[str, EitherArray]:
    """XGBoost's `[rounds, nodes]` arrays. The nodes in use come first, as they do here."""
    ids = np.broadcast_to(np.arange(trees.left.shape[1], dtype=np.int32), trees.left.shape)
    # An unseen code goes left in XGBoost and with the missing values here, so at a categorical
    # node whose missing values go right, the children change places.
    is_swapped = trees.is_categorical & ~trees.missing_left
    rounds, lefts = np.nonzero(is_swapped)[0], trees.left[is_swapped]
    order = ids.copy()
    order[rounds, lefts], order[rounds, lefts + 1] = lefts + 1, lefts
    at = np.arange(len(ids))[:, None], order
    is_leaf, left = trees.is_leaf[at], trees.left[at]
    rounds, splits = np.nonzero(~is_leaf)
    parents = np.full_like(ids, _NO_PARENT)
    parents[rounds, left[~is_leaf]] = parents[rounds, left[~is_leaf] + 1] = splits
    goes_right = np.where(is_swapped[..., None], trees.left_categories, ~trees.left_categories)
    return {
        "left_children": np.where(is_leaf, -1, left),
        "right_children": np.where(is_leaf, -1, left + 1),
        "parents": parents,
        "split_indices": trees.feature[at],
        "split_conditions": np.where(trees.is_categorical, 0, trees.threshold)[at],
        "split_type": trees.is_categorical[at].astype(np.uint8),
        "default_left": (
            (_zero_goes_left(trees) if is_sparse else trees.missing_left) ^ is_swapped
        )[at].astype(np.uint8),
        "loss_changes": 2 * trees.gain[at] / trees.value.shape[2],
        "sum_hessian": _covers(trees)[at],
        "value": trees.value[at],
        "goes_right": goes_right[at],
    }


def _covers(trees: Tree) -> np.ndarray:
    """TreeSHAP needs covers that are positive, and that add up from the leaves."""
    covers = np.asarray(positive_covers(trees.cover))
    is_leaf, rounds = trees.is_leaf, np.arange(len(covers))[:, None]
    for _ in range(trees.depth):
        below = covers[rounds, trees.left] + covers[rounds, trees.left + ~is_leaf]
        covers = np.where(is_leaf, covers, below)
    return covers


def _zero_goes_left(trees: Tree) -> np.ndarray:
    zero = -np.asarray(trees.schema.origins, float)[trees.feature]
    in_set = (trees.left_categories[..., :1] & 2).any(-1)
    return np.where(trees.is_categorical, in_set, ~(zero >= trees.threshold))


def _category_sets(
    split_type: np.ndarray,
    features: np.ndarray,
    goes_right: np.ndarray,
    codes: dict[int, np.ndarray],
) -> dict[str, np.ndarray]:
    """`codes` has XGBoost's code for each of ours, for the features where they may differ."""
    nodes = np.flatnonzero(split_type)
    bits = np.unpackbits(goes_right[nodes], axis=1, bitorder="little")[:, 1:]
    sets = []
    for feature, row in zip(features[nodes].tolist(), bits, strict=True):
        own = codes.get(feature, np.arange(len(row)))
        sets.append(own[np.flatnonzero(row[: len(own)])])
    sizes = np.array([len(members) for members in sets], np.int64)
    return {
        "categories_nodes": nodes.astype(np.int32),
        "categories_segments": np.cumsum(sizes) - sizes,
        "categories_sizes": sizes,
        "categories": np.concatenate([nodes[:0], *sets]).astype(np.int32),
    }
