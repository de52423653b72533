"""A tree as arrays."""

import dataclasses
import math
import weakref
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxobj._core.arrays import member_index, require_rows
from jaxobj._core.padding import padded
from jaxobj._core.placement import is_on_host
from jaxobj._core.process import allows_nan
from jaxobj._core.pytree import is_traced, pytree, static
from jaxobj._core.status import Status, first_fault, raise_if_known
from jaxobj._core.types import EitherArray, Numbers, Selection
from jaxobj.data.binned import BinnedData
from jaxobj.data.features import as_rows
from jaxobj.data.schema import Schema
from jaxobj.kernels.arrays import Forest
from jaxobj.kernels.sharding import any_mesh, row_shards, with_rows_on
from jaxobj.splits.newton import Regularizers
from jaxobj.splits.stats import read_stats
from jaxobj.trees.predict import Batch, RowProgram
from jaxobj.trees.soundness import deepest, require_forms, require_sound
from jaxobj.trees.sums import refitted

NODE_FIELDS = (*Forest._fields, "gain", "cover")
_NODES_SHOWN, _CATEGORIES_SHOWN = 64, 6
# Checking every node takes longer than predicting a row, so it is done once.
_checked: "weakref.WeakSet[Tree]" = weakref.WeakSet()
_LEAST_TREES = 16


@pytree
class Tree:
    """Arrays with one entry for each node, level by level; stacked trees add leading axes.

    A node's children are `left` and `left + 1`, and a leaf's `left` is itself. `x < threshold`
    goes left, with `x` measured from `schema.origins` (nearly always 0). At a categorical node,
    code `c` goes left if bit `c + 1` of `left_categories` is set. Spare nodes are unreachable.

    With `by_output`, the last stacked axis is the outputs of a margin, each with its own trees.
    """

    feature: Array
    threshold: Array
    missing_left: Array
    left: Array
    is_categorical: Array
    left_categories: Array
    value: Array  # [nodes] or [nodes, outputs]; it is used only at leaves
    gain: Array
    cover: Array  # the sum of the Hessians that the tree was grown on
    depth: int = static()
    schema: Schema = static()
    status: Status | None = None
    by_output: bool = static(default=False)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The stacked axes, but for any of outputs."""
        return self.left.shape[: -1 - self.by_output]

    @property
    def margin_shape(self) -> tuple[int, ...]:
        """Of what they add to one row's margin."""
        return self.left.shape[-2:-1] * self.by_output + self.value.shape[self.left.ndim :]

    @property
    def is_leaf(self) -> Array:
        return self.left == np.arange(self.left.shape[-1]).reshape(*[1] * (self.left.ndim - 1), -1)

    @allows_nan
    def __getitem__(self, index: Selection) -> "Tree":
        """One of several stacked trees."""
        if self.left.ndim == 1:
            raise TypeError("Only stacked trees can be indexed. For a node, index a field.")
        index = member_index(index, len(self.left))
        found = jax.tree.map(lambda x: x[index], self)
        return dataclasses.replace(found, by_output=self.by_output and found.left.ndim > 1)

    @any_mesh
    def predict(self, X: Numbers | BinnedData) -> Array:
        """The value of each row's leaf. Stacked trees put their own axes before the rows'."""
        return self._for_rows(_leaf_values, X)

    @any_mesh
    def leaves(self, X: Numbers | BinnedData) -> Array:
        """The node that each row ends in. Stacked trees put their own axes before the rows'."""
        return self._for_rows(_leaf_indices, X)

    def _for_rows(self, function: Callable[..., Array], X: Numbers | BinnedData) -> Array:
        self.check()
        stack, (X, is_one_row) = self.left.shape[:-1], as_rows(X, self.schema)
        apart = dataclasses.replace(self.anonymous(), by_output=False)
        found = RowProgram(function, apart, self, stack)(X, None)
        if is_one_row:
            return found[0]
        return jnp.moveaxis(found, 0, len(stack)) if stack else found

    @any_mesh
    def refit(
        self,
        X: Numbers | BinnedData,
        gradient: Numbers,
        hessian: Numbers,
        *,
        reg_lambda: ArrayLike = 1.0,
        reg_alpha: ArrayLike = 0.0,
        max_delta_step: ArrayLike = 0.0,
    ) -> "Tree":
        """The same splits, with the Newton weights and the cover of these rows.

        A node that none of them reaches takes its parent's value.
        """
        if self.left.ndim > 1:
            raise ValueError("These are stacked trees, and `refit` takes one. Use `vmap`.")
        leaf, (g, h) = self.leaves(X), read_stats(gradient, hessian)
        require_rows(g, "gradient", leaf.size, "X")
        rules, shards = (
            Regularizers.of(reg_lambda, 0, reg_alpha, max_delta_step, 0),
            row_shards(leaf),
        )
        g, h = with_rows_on(shards, (g, h))
        value, cover, status = refitted(self.anonymous(), leaf.ravel(), g, h, rules, shards)
        raise_if_known(status)
        status = status if self.status is None else first_fault(self.status, status)
        return dataclasses.replace(self, value=value, cover=cover, status=status)

    def check(self) -> None:
        """Raise if the arrays do not make a tree, as after a wrong edit.

        Indices that are traced cannot be looked at. Predictions from bad ones are NaN.
        """
        if self in _checked:
            return
        require_forms(vars(self))
        forest = Forest(*(getattr(self, name) for name in Forest._fields))
        if not is_traced(self):
            require_sound(forest, len(self.schema), self.depth)
            if all(isinstance(x, jax.Array) for x in (*forest, self.cover)):  # NumPy's can change
                _checked.add(self)

    def anonymous(self) -> "Tree":
        """Without names and categories, so that other trees can share a compiled program."""
        return dataclasses.replace(self, schema=None)  # type: ignore[arg-type]

    def forest(self) -> Forest:
        """One tree or a stack of them, as kernels walk them."""
        forest = Forest(*(self.in_one_stack(getattr(self, name)) for name in Forest._fields))
        outputs = math.prod(forest.value.shape[2:])  # XLA would copy for `atleast_3d`
        return forest._replace(value=forest.value.reshape(*forest.left.shape, outputs))

    def in_one_stack(self, field: Array) -> Array:
        """A field as `[trees, nodes, ...]`, whatever the stacked axes."""
        stacked = self.left.shape[:-1]
        return field.reshape(math.prod(stacked), *field.shape[len(stacked) :])

    def each_output[T](self, function: Callable[["Tree"], T], axis: int = 0) -> T:
        """`function` of each output's own trees, stacked along `axis`."""
        apart = dataclasses.replace(self, by_output=False)
        return jax.vmap(function, len(self.stack_shape), axis)(apart)

    @allows_nan
    def condition(self, node: int) -> str:
        """What sends a row left at a node, in words."""
        threshold: EitherArray
        feature, threshold = int(self.feature[node]), self.threshold[node]
        name, missing = self.schema.label(feature), bool(self.missing_left[node])
        if self.is_categorical[node]:
            # Unseen codes follow the missing values, so the other side is the one to list.
            bits = np.unpackbits(np.asarray(self.left_categories)[node], bitorder="little")
            codes, levels = np.flatnonzero(bits[1:] != missing), self.schema.levels[feature]
            shown = [repr(levels[c] if levels else int(c)) for c in codes[:_CATEGORIES_SHOWN]]
            shown += [f"… {len(codes)} in all"] * (len(codes) > _CATEGORIES_SHOWN)
            return f"{name} {'not in' if missing else 'in'} {{{', '.join(shown)}}}"
        if threshold == -np.inf:
            return f"{name} is missing"
        digits = 15 if self.schema.origins[feature] else 6
        threshold = self.schema.to_user_units(threshold, feature)
        return f"{name} < {threshold:.{digits}g}{' or missing' if missing else ''}"

    def __repr__(self) -> str:
        summary = f"Tree(shape={np.shape(self.left)}, depth={self.depth})"
        if self.schema is None or is_traced(self) or np.ndim(self.left) != 1:
            return summary
        try:
            self.check()
        except (TypeError, ValueError) as error:
            return f"{summary}, which is unsound: {error}"
        tree, pending = jax.device_get(self), [(0, "", "")]
        lines: list[str] = []
        while pending and len(lines) < _NODES_SHOWN:
            node, indent, answer = pending.pop()
            if (left := tree.left[node]) == node:
                lines.append(f"{indent}{answer}{np.array2string(tree.value[node], precision=4)}")
            else:
                lines.append(
                    f"{indent}{answer}{tree.condition(node)}  (gain {tree.gain[node]:.4g})"
                )
                pending += [(left + 1, indent + "  ", "no: "), (left, indent + "  ", "yes: ")]
        return "\n".join(lines + ["…"] * bool(pending))

    def parents(self) -> Array:
        """Each node's. The root is its own."""
        node = jnp.arange(len(self.left))
        return node.at[children(self.left, ~self.is_leaf)].set(node[:, None], mode="drop")

    def subtree_sums(self, at_leaves: Array) -> Array:
        """For each node, the sum of `[nodes, channels]` values over the leaves below it."""

        def up(_: Array, sums: Array) -> Array:
            return jnp.where(
                self.is_leaf[:, None], at_leaves, sums[self.left] + sums[self.left + 1]
            )

        return lax.fori_loop(0, self.depth, up, at_leaves)


def children(left: Array, is_split: Array) -> Array:
    """`[nodes, 2]` positions, which are past the end for a leaf."""
    return jnp.where(is_split, left, len(left))[:, None] + jnp.arange(2)[None]


def with_spare_trees(trees: Tree, least_bytes: int = 0) -> Tree:
    """An anonymous stack, with spare trees if it is known, so that few lengths are compiled."""
    arrays, count = jax.tree.leaves(trees), len(trees.left)
    if is_traced(arrays) or not count or not all(map(is_on_host, arrays)):
        return trees.anonymous()
    least = max(_LEAST_TREES, count * least_bytes // sum(x.nbytes for x in arrays))
    return padded(trees.anonymous(), 2 ** (max(count, least) - 1).bit_length())


def is_settled(trees: Tree) -> bool:
    """Whether they are checked, and cannot change."""
    return trees in _checked


def once_for_each[T](function: Callable[[Tree], T]) -> Callable[[Tree], T]:
    """Keep its result for as long as the trees live, if they are settled."""
    kept = weakref.WeakKeyDictionary[Tree, T]()

    def call(trees: Tree) -> T:
        if not is_settled(trees):
            return function(trees)
        if trees not in kept:
            with jax.core.eval_context():
                kept[trees] = function(trees)
        return kept[trees]

    return call


to_walk = once_for_each(with_spare_trees)


def with_true_depth(trees: Tree) -> Tree:
    """With the `depth` that known trees reach, which may be far below the most that they could."""
    if is_traced(trees.left):
        return trees
    return dataclasses.replace(trees, depth=max(1, deepest(jax.device_get(trees.left))))


def packed_sets(goes_left: Array) -> Array:
    """`[nodes, bins]` flags as `left_categories`. Spare bits follow the missing values."""
    spare = jnp.repeat(goes_left[:, :1], -goes_left.shape[1] % 8, axis=1)
    return jnp.packbits(jnp.hstack([goes_left, spare]), axis=1, bitorder="little")


def _leaf_indices(tree: Tree, batch: Batch) -> Array:
    """They are walked to as values, measured from the middle of float32's whole numbers."""
    index = lax.broadcasted_iota(jnp.int32, tree.left.shape, tree.left.ndim - 1) - 2**24
    tree = dataclasses.replace(tree, value=index.astype(tree.threshold.dtype), status=None)
    return _leaf_values(tree, batch).astype(jnp.int32) + 2**24


def _leaf_values(tree: Tree, batch: Batch) -> Array:
    if tree.left.ndim > 1:  # the rows stay first, since they come in batches
        return jax.vmap(lambda one: _leaf_values(one, batch), out_axes=1)(tree)
    total = batch.walk(tree, 1)
    return total if tree.status is None else tree.status.poison(total)
