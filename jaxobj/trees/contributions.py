"""Each feature's part in each row's margin."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj._core.programs import MOST_SMALL, program
from jaxobj._core.pytree import is_traced, pytree, static
from jaxobj.kernels.arrays import Forest, Paths
from jaxobj.kernels.base import Kernel
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.kernels.gpu import footprints
from jaxobj.kernels.sparse import SparseRows
from jaxobj.trees.paths import Survey, survey_forest
from jaxobj.trees.predict import Batch, safe_forest
from jaxobj.trees.tree import Tree, once_for_each, to_walk


def _shapley_values(
    kernel: Kernel, values: Array, forest: Forest, paths: Paths, rows: Array, trees: Array,
    depth: int, turns: int,
) -> Array:  # fmt: skip
    return kernel.contributions(forest, paths, values, rows, trees, depth, turns)


@pytree
class Explainer:
    """A model's trees, with all that can be worked out before the rows are known."""

    survey: Survey
    depth: int = static()
    turns: int = static()  # trees in a round
    margin_shape: tuple[int, ...] = static()

    def mean(self, rounds: Array) -> Array:
        """What the first `rounds` add to the margin, on average."""
        means = self.survey.means.reshape(
            len(self.survey.means) // self.turns, math.prod(self.margin_shape)
        )
        is_used = jnp.arange(len(means))[:, None] < rounds
        return jnp.where(is_used, means, 0).sum(0).reshape(self.margin_shape)

    def contributions(self, batch: Batch, rounds: Array, bias: Array) -> Array:
        """With the `bias` last. Where that is NaN, so is the rest."""
        forest, (rows, features) = self.survey.forest, batch.values.shape
        shape = (rows, *self.margin_shape, features + 1)
        found = jnp.zeros(shape, forest.value.dtype)
        if len(forest.left) and rows:
            values = batch.values.dense() if isinstance(batch.values, SparseRows) else batch.values
            found = on_kernel(
                _shapley_values, jax.lax.stop_gradient(values), forest, self.survey.paths,
                batch.rows, rounds * self.turns, depth=self.depth, turns=self.turns,
                shards=batch.shards, in_rows=(0, None, None, None, None), out_rows=0,
                footprint=footprints.of_explaining(math.prod(shape)),
            ).reshape(shape)  # fmt: skip
        is_last = jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) == features
        return jnp.where(is_last | jnp.isnan(bias)[..., None], bias[..., None], found)


@program(static_argnums=(1, 2), most=MOST_SMALL)
def _explainer(trees: Tree, features: int, is_sound: bool) -> Explainer:
    forest, turns = safe_forest(trees, features, is_sound)
    survey = survey_forest(forest, trees.in_one_stack(trees.cover), trees.depth)
    return Explainer(survey, trees.depth, turns, trees.margin_shape)


@once_for_each
def to_explain(trees: Tree) -> Explainer:
    """Known `trees` must have been checked."""
    explainer: Explainer = _explainer(to_walk(trees), len(trees.schema), not is_traced(trees))
    if not is_traced(explainer):
        for tree in np.flatnonzero(~jax.device_get(explainer.survey.is_tree)):
            raise ValueError(
                f"Two splits of tree {tree} share a child, so its `cover` does not say where rows "
                "go. Give each split its own two children."
            )
    return explainer
