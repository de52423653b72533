"""Putting the rounds of a fit, and of the model it continued, together."""

import dataclasses
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import along_rows
from jaxobj._core.pytree import is_traced, pytree, static
from jaxobj._core.status import first_fault, raise_if_known
from jaxobj._core.types import EitherArray
from jaxobj.boosting.ensemble import Ensemble, History
from jaxobj.boosting.loop import Records
from jaxobj.boosting.model import Model
from jaxobj.boosting.rounds import Problem, Progress
from jaxobj.boosting.validation import direction_status
from jaxobj.data.schema import Schema
from jaxobj.trees.tree import NODE_FIELDS, Tree, with_true_depth


@pytree
class Run:
    """A fit, but for the trees that it has grown."""

    problem: Problem
    progress: Progress
    earlier: Ensemble | None  # the model that it continues
    schema: Schema = static()
    first: int = static()  # how many rounds that has
    rounds: int = static()  # the most that may be added


def on_device(leaf: ArrayLike | None) -> Array:
    return leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf)


def _widened(
    xp: ModuleType, trees: Tree, nodes: int, category_bytes: int
) -> dict[str, EitherArray]:
    """The arrays of stacked trees, with spare nodes and with room for more categories."""
    spare, rounds = nodes - trees.left.shape[1], len(trees.left)
    fills = {"threshold": np.nan, "missing_left": True}
    arrays = {}
    for name in NODE_FIELDS:
        array = getattr(trees, name)
        padding = [(0, 0), (0, spare), (0, 0)][: array.ndim]
        arrays[name] = xp.pad(array, padding, constant_values=fills.get(name, 0))
    own_ids = np.tile(np.arange(nodes - spare, nodes, dtype=np.int32), (rounds, 1))
    arrays["left"] = xp.concatenate([trees.left, own_ids], axis=1)
    # A new code follows the missing values.
    unseen = (255 * (arrays["missing_left"] & arrays["is_categorical"])).astype(np.uint8)[..., None]
    extra = xp.repeat(unseen, category_bytes - trees.left_categories.shape[2], axis=2)
    arrays["left_categories"] = xp.concatenate([arrays["left_categories"], extra], axis=2)
    return arrays


def _join_trees(xp: ModuleType, earlier: Tree, later: Tree) -> Tree:
    nodes, category_bytes = np.max([t.left_categories.shape[1:] for t in (earlier, later)], axis=0)
    a, b = (_widened(xp, trees, nodes, category_bytes) for trees in (earlier, later))
    joined = {name: xp.concatenate([a[name], b[name]]) for name in NODE_FIELDS}
    return dataclasses.replace(later, **joined, depth=max(earlier.depth, later.depth))


def _join_history(xp: ModuleType, earlier: History, kept: int, later: History) -> History:
    """The first `kept` rounds of `earlier`, then `later`. Rounds without a score get NaN."""
    validation = None
    if later.validation is not None:
        before = earlier.train * np.nan if earlier.validation is None else earlier.validation
        validation = xp.concatenate([before[:kept], later.validation])
    return History(
        xp.concatenate([earlier.train[:kept], later.train]),
        validation,
        xp.concatenate([earlier.step[:kept], later.step]),
    )


def _up_to_best(xp: ModuleType, trees: Tree, best_round: Array) -> Tree:
    """Drop the trees after the best round or, since a trace's shapes are fixed, zero them."""
    if xp is np:
        return jax.tree.map(lambda x: x[: int(jax.device_get(best_round))], trees)
    is_kept = jnp.arange(len(trees.left)) < best_round
    value, gain = (jnp.where(along_rows(is_kept, x), x, 0) for x in (trees.value, trees.gain))
    return dataclasses.replace(trees, value=value, gain=gain)


def finish(run: Run, records: Records) -> Model:
    """The model, given the records of the run's own rounds. Known ones are joined on the host."""
    problem, progress, intercept = run.problem, run.progress, run.progress.position.intercept
    trees, history = records
    status, validation = progress.status, problem.validation
    if (
        problem.patience is not None
        and validation
        and validation.metric.function
        and len(history.train)
    ):
        scores = on_device(history.validation), progress.best_score
        own = direction_status(
            validation.identified(problem.shape), intercept, progress.validation_trees, *scores
        )
        status = first_fault(status, own)
    raise_if_known(status)
    xp: ModuleType = jnp if is_traced(run, records) else np
    if run.earlier is not None:
        earlier = run.earlier if xp is jnp else jax.device_get(run.earlier)
        trees = _join_trees(xp, earlier.trees, trees)
        history = _join_history(xp, earlier.history, earlier.rounds, history)
    if problem.patience is not None:
        trees = _up_to_best(xp, trees, progress.best_round)
    trees = with_true_depth(trees) if problem.limits.sizes.is_best_first else trees
    trees = dataclasses.replace(trees, schema=run.schema)
    if xp is jnp:
        intercept, history = status.poison((intercept, history))
        trees = dataclasses.replace(trees, value=status.poison(trees.value))
    trees, history = jax.tree.map(on_device, (trees, history))
    objective, has_link = problem.objective, problem.objective.link is not None
    return Model(objective, intercept, trees, history, progress.best_round, status, has_link)
