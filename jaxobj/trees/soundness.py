"""Whether arrays make a tree. Users can edit one, and kernels follow its indices."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._core.types import EitherArray
from jaxobj.kernels.arrays import Forest

# Each field's type, and how many axes it may have after those of `left`.
_FORMS: dict[str, tuple[type, tuple[int, ...]]] = {
    "left": (np.int32, (0,)),
    "feature": (np.int32, (0,)),
    "threshold": (np.floating, (0,)),
    "missing_left": (np.bool_, (0,)),
    "is_categorical": (np.bool_, (0,)),
    "left_categories": (np.uint8, (1,)),
    "value": (np.floating, (0, 1)),
    "gain": (np.floating, (0,)),
    "cover": (np.floating, (0,)),
}


def require_forms(fields: Mapping[str, Any]) -> None:
    """Check the types and shapes, which are known even under a trace."""
    nodes = np.shape(fields["left"])
    for name, (kind, extra_axes) in _FORMS.items():
        array = fields[name]
        is_array = isinstance(array, np.ndarray | jax.Array)
        if not (is_array and jnp.issubdtype(jax.dtypes.canonicalize_dtype(array.dtype), kind)):
            found = array.dtype if is_array else type(array).__name__
            raise TypeError(f"A tree's `{name}` must be an array of {kind.__name__}, not {found}.")
        if not nodes or not nodes[-1]:
            raise ValueError(f"A tree's `left` needs an entry for each node, not shape {nodes}.")
        if array.shape[: len(nodes)] != nodes or array.ndim - len(nodes) not in extra_axes:
            raise ValueError(
                f"A tree's `{name}` has shape {array.shape}, but its `left` has {nodes}. "
                "Every field needs one entry for each node."
            )


def _is_leaf(left: EitherArray) -> tuple[np.ndarray, EitherArray]:
    node = np.arange(left.shape[-1], dtype=np.int32).reshape(*[1] * (left.ndim - 1), -1)
    return node, left == node


def _faults(forest: Forest, features: int) -> dict[str, EitherArray]:
    """The nodes that break each rule, in NumPy or in JAX."""
    feature, threshold, missing_left, left, is_categorical, *_ = forest
    (node, is_leaf), last = _is_leaf(left), left.shape[-1] - 1
    is_lost = ~is_leaf & ((left < node) | (left >= last))
    leaks = is_leaf & ((threshold == threshold) | ~missing_left | is_categorical)
    is_foreign = (feature < 0) | (feature >= features)
    return {
        f"`feature` must be from 0 to {features - 1}, even at a leaf": is_foreign,
        f"`left` must be the node itself, or a later one below {last}": is_lost,
        "A leaf needs a `threshold` of NaN, `missing_left` set and `is_categorical` clear": leaks,
    }


def require_sound(forest: Forest, features: int, depth: int) -> None:
    """Check known indices, with any leading axes."""
    forest = jax.device_get(forest)
    for rule, is_broken in _faults(forest, features).items():
        if is_broken.any():
            at = tuple(np.argwhere(is_broken)[0].tolist())
            tree = f" of tree {', '.join(map(str, at[:-1]))}" * (len(at) > 1)
            raise ValueError(
                f"Node {at[-1]}{tree} has feature={forest.feature[at]}, left={forest.left[at]} "
                f"and threshold={forest.threshold[at]}. {rule}."
            )
    if deepest(forest.left) > depth:
        raise ValueError(f"A tree is deeper than its `depth` of {depth}. Raise that, or prune it.")


def deepest(left: EitherArray) -> int:
    """The most splits on any path, in trees whose children come after their parents."""
    left = np.asarray(left).reshape(-1, left.shape[-1])
    tree_ids, nodes, depth = np.arange(len(left)), np.zeros(len(left), int), 0
    while np.any(splits := (children := left[tree_ids, nodes]) != nodes):
        lefts = np.unique((tree_ids * left.shape[1] + children)[splits])
        tree_ids, nodes = np.divmod(np.concatenate([lefts, lefts + 1]), left.shape[1])
        depth += 1
    return depth


def poisoned(forest: Forest, features: int) -> Forest:
    """For traced indices. An unsound tree becomes a leaf of NaN, as does any node but a leaf."""
    is_sound = ~jnp.any(jnp.stack(list(_faults(forest, features).values())).any(0), 1)[:, None]
    node, is_leaf = _is_leaf(forest.left)
    return forest._replace(
        feature=jnp.where(is_sound, forest.feature, 0),
        threshold=jnp.where(is_sound, forest.threshold, jnp.nan),
        missing_left=forest.missing_left | ~is_sound,
        left=jnp.where(is_sound, forest.left, node),
        is_categorical=forest.is_categorical & is_sound,
        value=jnp.where((is_leaf & is_sound)[..., None], forest.value, jnp.nan),
    )
