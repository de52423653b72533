"""What a loss's linear term shares with the features.

Trees learn slowly, so a learnt weight would keep the credit for whatever they have not got to. So
the same trees also learn the term's own columns, and a weight is judged by the rest of its column.
The two errors then multiply, as in double machine learning.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxobj.data.rows import Rows
from jaxobj.kernels.sharding import with_rows_on
from jaxobj.steps.leaves import Leaves
from jaxobj.steps.loss import Loss

_ALIKE = 1e-3


def _slopes(
    objective: Loss, params: dict[str, Array], margin: Array, rows: Rows
) -> tuple[Array, Array]:
    """Each row's in the parameters, and in its margin. Their ratio is a linear term's column."""
    value, unravel = ravel_pytree(params)
    own = jax.jacfwd(lambda x: objective.with_learnt(unravel(x)).row_losses(margin, rows))(value)
    return own, objective.slopes(margin, rows)[:, None]


class Overlap(NamedTuple):
    is_linear: Array  # [parameters]: whether one acts on a row's loss only as a move of its margin
    is_rescaling: Array  # whether one moves where the margins should be in some other way
    fitted: Array  # [rows, parameters]: their columns, as the trees so far would predict them

    @classmethod
    def of(
        cls, objective: Loss, params: dict[str, Array], margin: Array, rows: Rows
    ) -> "Overlap | None":
        if not params or not objective.is_rowwise or margin.ndim > 1:
            return None
        objective, params, margin, rows = lax.stop_gradient((objective, params, margin, rows))
        few, margin = rows.sample(), margin[rows.sample_index()]
        apart = objective.apart(margin, few, *objective.evaluate(margin, few)[1:])
        (a, g), (b, other_g) = (
            _slopes(objective, params, margin + shift, few)
            for shift in (0, apart.typical_distance())
        )
        is_linear = abs(a * other_g - b * g).sum(0) <= _ALIKE * abs(a * other_g).sum(0)
        fitted = jnp.zeros((len(rows), len(is_linear)), margin.dtype)
        value, unravel = ravel_pytree(params)
        pulls = jax.jacfwd(lambda x: objective.with_learnt(unravel(x)).slopes(margin, few))(value)
        is_rescaling = ~is_linear & (abs(pulls.sum(0)) > abs(pulls).sum(0) / 2)
        return cls(is_linear, is_rescaling, with_rows_on(rows.shards, fitted))

    def after(self, leaves: Leaves, h: Array, params: dict[str, Array], margin: Array) -> "Overlap":
        """One more tree, which was grown on the curvature `h`."""
        own, g = _slopes(leaves.objective, params, margin, leaves.rows)
        is_known = self.is_linear[None] & (g != 0)
        rest = jnp.where(is_known, own / jnp.where(g != 0, g, 1) - self.fitted, 0)
        curvature = leaves.sums(h) + leaves.rules.ridge[None]
        step = leaves.sums(h[:, None] * rest) / jnp.where(curvature > 0, curvature, jnp.inf)
        return self._replace(fitted=self.fitted + (leaves.learning_rate * step)[leaves.leaf])

    def credit(self, g: Array, rows: Rows) -> Array:
        """What to add to the loss's slope in each parameter, given the rows' in their margins."""
        return -rows.total(self.fitted * g[:, None])
