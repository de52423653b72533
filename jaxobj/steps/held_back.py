"""Rows that shape no tree, for a loss in which an output or a parameter sets a scale.

A scale that is learnt from the residuals of an overfitted mean is too small. That gives those rows
more weight, which overfits them further, and the loss has no floor to end it.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxobj.data.rows import Rows
from jaxobj.splits.newton import Sums, leaf_weight
from jaxobj.steps.curvature import Shape
from jaxobj.steps.leaves import Leaves, Position
from jaxobj.steps.look import diagonal

EVIDENCE = 4  # typical rows' changes that a gain must exceed, so that a few rows cannot mislead


def confirmed(
    leaves: Leaves, weight: Array, shape: Shape, is_held: Array
) -> tuple[Array, Position]:
    """What the held-back rows make of the leaves' weights, one output at a time.

    They set the level that all leaves share. The tree's departures from it are taken only if they
    lower those rows' loss.
    """
    held, rules = Rows(None, is_held.astype(weight.dtype)), leaves.rules
    g, h = (leaves.rows.total(held.weighted(x)).ravel() for x in (shape.g, diagonal(shape.h)))
    level = jnp.broadcast_to(leaf_weight(Sums(g, h), rules), weight.shape)
    mass = leaves.sums(leaves.rows.only(leaves.drawn).weighted(jnp.ones_like(leaves.start.losses)))
    departure = weight - ((mass * weight).sum(0) / jnp.where(mass.any(0), mass.sum(0), 1))[None]
    moves, outputs = jnp.stack([level, departure]), weight.shape[1]
    frozen, held, fixed = lax.stop_gradient((leaves, held, moves))

    count = frozen.rows.total(
        held.weighted(frozen.rows.weighted(jnp.ones_like(g, shape=len(is_held))) > 0)
    )

    def consider(move: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        taken, before = state
        trial = taken.at[move // outputs, 0, move % outputs].set(True)
        after = frozen.after(frozen.rules.limit((trial * fixed).sum(0))).losses
        change = held.weighted(after - before)
        size = frozen.rows.total(abs(change)) / count
        is_better = frozen.rows.total(change) < -EVIDENCE * size
        return jnp.where(is_better, trial, taken), jnp.where(is_better, after, before)

    start = jnp.zeros((2, 1, outputs), bool), frozen.start.losses
    taken, _ = lax.fori_loop(0, 2 * outputs, consider, start)
    weight = rules.limit((taken * moves).sum(0))
    return weight, leaves.after(weight)
