"""What all objectives that couple rows share."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.data.rows import Rows
from jaxobj.objectives.rowwise import RowLoss


class Coupled(RowLoss):
    """A subclass gives `row_losses` and `evaluate`.

    The row losses add up to the whole loss, and the gradients are those of that sum.
    """

    is_rowwise = False

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(cls)

    def require_form(self, rows: Rows, shape: tuple[int, ...]) -> None:
        """It may use its rows together."""

    def by_leaf(self, sums: Array) -> Array:
        return jnp.broadcast_to(sums.sum(0), sums.shape)
