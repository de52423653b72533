"""Monotone constraints. Each node's weight stays in an interval that its ancestors have left it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.types import Monotone
from jaxobj.data.schema import Schema, column_position
from jaxobj.splits.newton import Bounds
from jaxobj.trees.tree import Tree, children


def read_monotone(monotone: Monotone | None, schema: Schema, is_full: bool) -> Array | None:
    """−1, 0 or 1 for each feature, from a sequence of those or from a dict by name or position."""
    if monotone is None:
        return None
    if hasattr(monotone, "items"):
        given = {
            column_position(k, schema.names, len(schema), "monotone"): v
            for k, v in monotone.items()
        }
        monotone = [given.get(feature, 0) for feature in range(len(schema))]
    signs = np.asarray(monotone)
    if signs.shape != (len(schema),) or not np.isin(signs, (-1, 0, 1)).all():
        raise ValueError(
            f"`monotone` must give −1, 0 or 1 for each of the {len(schema)} features, or be a "
            f"dict of those by column; got {monotone!r}."
        )
    for feature in np.flatnonzero((signs != 0) & schema.categorical):
        raise ValueError(
            f"`monotone` constrains {schema.label(int(feature))!r}, whose categories have no "
            "order. Encode it as numbers."
        )
    if is_full and signs.any():
        raise ValueError("`monotone` has no closed form with a full Hessian. Use a diagonal one.")
    return jax.device_put(signs.astype(np.int8)) if signs.any() else None


def unbounded(like: Array) -> Bounds:
    return Bounds(jnp.full_like(like, -jnp.inf), jnp.full_like(like, jnp.inf))


def child_bounds(
    bounds: Bounds, sign: Array, threshold: Array, left: Array, right: Array
) -> Bounds:
    """`[nodes, 2, outputs]` bounds: the children's mean weight separates them from then on."""
    as_found = abs(sign)[:, None] * jnp.sign(right - left)
    sign = jnp.where(threshold[:, None] == -jnp.inf, as_found, sign[:, None])
    middle, sign = ((left + right) / 2)[:, None], sign[:, None] * np.array([[[1], [-1]]], np.int8)
    return Bounds(
        jnp.where(sign < 0, middle, bounds.lower[:, None]),
        jnp.where(sign > 0, middle, bounds.upper[:, None]),
    )


def constrain(tree: Tree, weight: Array, monotone: Array) -> Array:
    """`[nodes, outputs]` weights, clipped from the root down so that the constraints hold."""
    at = children(tree.left, ~tree.is_leaf)

    def down(_: Array, bounds: Bounds) -> Bounds:
        left, right = (jnp.clip(weight[tree.left + side], *bounds) for side in range(2))
        below = child_bounds(bounds, monotone[tree.feature], tree.threshold, left, right)
        return jax.tree.map(lambda old, new: old.at[at].set(new, mode="drop"), bounds, below)

    return jnp.clip(weight, *lax.fori_loop(0, tree.depth, down, unbounded(weight)))
