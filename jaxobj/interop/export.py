"""A model as an `xgboost.Booster`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._core.extras import require
from jaxobj._core.pytree import is_traced
from jaxobj._core.types import EitherArray
from jaxobj.boosting.ensemble import Ensemble
from jaxobj.data.schema import Schema
from jaxobj.interop import ubjson
from jaxobj.losses import logistic, poisson, softmax
from jaxobj.trees.tree import NODE_FIELDS, Tree

if TYPE_CHECKING:
    from xgboost import Booster

_NO_PARENT = 2**31 - 1
_INT64_CATEGORIES = 15  # XGBoost's tag for the type
_LEAST_COVER = 1e-6


def to_xgboost(model: Ensemble, *, category_codes: bool = False) -> "Booster":
    """A `Booster` with the same margins, and a tree for each round and output.

    It matches a table's categories by value. With `category_codes` it takes their positions in
    `model.trees.schema.levels` instead, which is all that Treelite can read.
    """
    xgboost = require("xgboost")
    model.require_single("to_xgboost")
    if is_traced(model):
        raise ValueError("A traced model cannot be exported. Call `to_xgboost` outside the trace.")
    model.status.check()
    trees, intercept = jax.device_get((model.trees, model.intercept))
    _require_float32(trees)
    schema, outputs = trees.schema, intercept.size
    forest = _forest(trees, intercept)
    if any(schema.levels) and not category_codes:
        forest["cats"] = _category_names(schema, xgboost.__version__)
    objective, base_score = _objective(model)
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
    document = ubjson.dumps({"learner": learner, "version": [3, 2, 0]})
    return xgboost.Booster(model_file=bytearray(document))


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


def _objective(model: Ensemble) -> tuple[dict[str, object], float]:
    """An objective with the model's link, if XGBoost has one, and its prediction at margin 0."""
    link = model.objective and model.objective.link
    if link in (jax.nn.sigmoid, logistic.link):
        return {"name": "binary:logistic"}, 0.5
    if link in (jnp.exp, poisson.link) and model.intercept.size == 1:
        return {"name": "reg:gamma"}, 1.0
    if link in (jax.nn.softmax, softmax.link) and model.intercept.size > 1:
        classes = {"num_class": str(model.intercept.size)}
        return {"name": "multi:softprob", "softmax_multiclass_param": classes}, 0.0
    return {"name": "reg:squarederror"}, 0.0


def _forest(trees: Tree, intercept: np.ndarray) -> dict[str, object]:
    outputs = intercept.size
    if len(trees.left) == 0:  # one bare leaf, to hold the intercept
        arrays = {name: getattr(trees, name) for name in NODE_FIELDS}
        bare: Any = {k: np.zeros((1, 1, *x.shape[2:]), x.dtype) for k, x in arrays.items()}
        trees = dataclasses.replace(trees, **bare)
    # In `base_score`, the link would round the intercept and an offset would replace it.
    value = np.array(trees.value).reshape(*trees.left.shape, outputs)
    value[0] += intercept.ravel()
    nodes = _nodes(dataclasses.replace(trees, value=value))  # type: ignore[arg-type]
    entries: list[dict[str, object]] = []
    for index, size in enumerate(1 + 2 * (nodes["left_children"] > 0).sum(1)):
        own: dict[str, Any] = {name: array[index, :size] for name, array in nodes.items()}
        values, bits = own.pop("value"), own.pop("goes_right")
        own |= _category_sets(own["split_type"], bits)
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


def _nodes(trees: Tree) -> dict[str, EitherArray]:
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
        "default_left": (trees.missing_left | is_swapped)[at].astype(np.uint8),
        "loss_changes": 2 * trees.gain[at] / trees.value.shape[2],
        "sum_hessian": _covers(trees)[at],
        "value": trees.value[at],
        "goes_right": goes_right[at],
    }


def _covers(trees: Tree) -> np.ndarray:
    """TreeSHAP needs covers that are positive, and that add up from the leaves."""
    covers = np.maximum(trees.cover, np.maximum(_LEAST_COVER * trees.cover[:, :1], 1e-30))
    is_leaf, rounds = trees.is_leaf, np.arange(len(covers))[:, None]
    for _ in range(trees.depth):
        below = covers[rounds, trees.left] + covers[rounds, trees.left + ~is_leaf]
        covers = np.where(is_leaf, covers, below)
    return covers


def _category_sets(split_type: np.ndarray, goes_right: np.ndarray) -> dict[str, np.ndarray]:
    nodes = np.flatnonzero(split_type)
    bits = np.unpackbits(goes_right[nodes], axis=1, bitorder="little")[:, 1:]
    sizes = bits.sum(1, dtype=np.int64)
    return {
        "categories_nodes": nodes.astype(np.int32),
        "categories_segments": np.cumsum(sizes) - sizes,
        "categories_sizes": sizes,
        "categories": np.nonzero(bits)[1].astype(np.int32),
    }


def _category_names(schema: Schema, version: str) -> dict[str, object]:
    """What XGBoost needs to recode a table's categories."""
    columns, orders = [], []
    for feature, levels in enumerate(levels or () for levels in schema.levels):
        keys = _comparable(levels, schema.label(feature), version)
        orders.append(sorted(range(len(keys)), key=keys.__getitem__))
        if keys and isinstance(keys[0], int):
            columns.append({"type": _INT64_CATEGORIES, "values": np.array(keys, np.int64)})
        else:
            offsets = np.cumsum([0, *map(len, keys)] if keys else [], dtype=np.int32)
            text = np.array([byte for key in keys for byte in key], np.int8)
            columns.append({"offsets": offsets, "values": text})
    return {
        "enc": columns,
        "feature_segments": np.cumsum([0, *map(len, orders)], dtype=np.int32),
        "sorted_idx": np.array([code for order in orders for code in order], np.int32),
    }


def _comparable(levels: tuple[Any, ...], name: str, version: str) -> list[Any]:
    """Categories as XGBoost holds and sorts them: integers, or signed bytes."""
    kinds = set(map(type, levels))
    if kinds == {int}:
        return list(levels)
    if kinds - {str}:
        problem = "XGBoost's categories are all text or all integers"
    elif version.startswith(("3.2.", "3.3.")) and not "".join(levels).isascii():
        problem = "XGBoost before 3.4 misreads categories that are not ASCII"
    else:
        return [np.frombuffer(level.encode(), np.int8).tolist() for level in levels]
    raise ValueError(
        f"Column {name!r} cannot be matched by value: {problem}. Rename its categories, or pass "
        "`category_codes=True` and give XGBoost their positions in `model.trees.schema.levels`."
    )
