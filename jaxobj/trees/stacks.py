"""Joining stacks of trees that may differ in size."""

import dataclasses
import math
from collections.abc import Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj._core.status import Status, fine, raise_if_known
from jaxobj._core.types import EitherArray
from jaxobj.trees.tree import NODE_FIELDS, Tree


def _widened(
    xp: ModuleType, trees: Tree, nodes: int, category_bytes: int
) -> dict[str, EitherArray]:
    """The arrays of stacked trees, with spare nodes and with room for more categories."""
    spare, axis = nodes - trees.left.shape[-1], trees.left.ndim - 1
    fills = {"threshold": np.nan, "missing_left": True}
    arrays = {}
    for name in NODE_FIELDS:
        array = getattr(trees, name)
        padding = [(0, spare * (own == axis)) for own in range(array.ndim)]
        arrays[name] = xp.pad(array, padding, constant_values=fills.get(name, 0))
    own_ids = np.tile(np.arange(nodes - spare, nodes, dtype=np.int32), (*trees.left.shape[:-1], 1))
    arrays["left"] = xp.concatenate([trees.left, own_ids], axis=-1)
    # A new code follows the missing values.
    unseen = (255 * (arrays["missing_left"] & arrays["is_categorical"])).astype(np.uint8)[..., None]
    extra = xp.repeat(unseen, category_bytes - trees.left_categories.shape[-1], axis=-1)
    arrays["left_categories"] = xp.concatenate([arrays["left_categories"], extra], axis=-1)
    return arrays


def joined(xp: ModuleType, *stacks: Tree) -> Tree:
    nodes, category_bytes = np.max([own.left_categories.shape[-2:] for own in stacks], axis=0)
    parts = [_widened(xp, own, nodes, category_bytes) for own in stacks]
    arrays = {name: xp.concatenate([part[name] for part in parts]) for name in NODE_FIELDS}
    return dataclasses.replace(stacks[-1], **arrays, depth=max(own.depth for own in stacks))


def as_stack(trees: Tree | Sequence[Tree]) -> tuple[Tree, Status]:
    """One stack of a user's trees, and the first fault among them."""
    given = list(trees) if isinstance(trees, Sequence) else [trees]
    if not given or not all(isinstance(own, Tree) for own in given):
        raise TypeError("`trees` must be a `Tree` from `grow_tree`, a stack, or a list of them.")
    stacks: list[Tree] = []
    statuses = [jax.tree.map(jnp.ravel, fine())]
    for own in given:
        own.check()
        if len({(x.schema, x.margin_shape, x.by_output) for x in (own, given[0])}) > 1:
            raise ValueError(
                "The trees differ in their outputs, or in their columns or categories. "
                "Grow them all on one `BinnedData`, or on `binned[rows]`."
            )
        statuses.append(jax.tree.map(jnp.ravel, own.status or fine()))
        stacks.append(_with_one_axis(dataclasses.replace(own, status=None)))
    every = jax.tree.map(lambda *parts: jnp.concatenate(parts), *statuses)
    status = jax.tree.map(lambda x: x[jnp.argmin(every.ok)], every)
    raise_if_known(status)
    return joined(jnp, *stacks), status


def _with_one_axis(trees: Tree) -> Tree:
    count, axes = math.prod(trees.stack_shape), len(trees.stack_shape)
    return jax.tree.map(lambda x: x.reshape(count, *x.shape[axes:]), trees)
