"""What the step rule asks of an objective, whether it is of a row, a pair, a list or a risk set."""

from typing import ClassVar, Protocol

from jax import Array

from jaxobj.data.rows import Rows
from jaxobj.steps.apart import Apart


class Loss(Protocol):
    """Margins include the offset, results are weighted, and nothing is checked."""

    is_rowwise: ClassVar[bool]  # so that a sample of the rows can stand for all

    def row_losses(self, margin: Array, rows: Rows) -> Array:
        """`[rows]` parts that add up to the loss of the batch."""

    def evaluate(self, margin: Array, rows: Rows) -> tuple[Array, Array, Array]:
        """Those parts, and the batch's gradient and curvature in each row's margin."""

    def slopes(self, margin: Array, rows: Rows, home: Array | None = None) -> Array:
        """The gradient alone, for a search, to which NaN means too far. See `Apart.slopes`."""

    def by_leaf(self, sums: Array) -> Array:
        """What each leaf's value answers for, given the sums of the loss or a slope in each leaf.

        That is its own sum if its value affects no other leaf's rows, and else the total.
        """

    def leaf_losses(self, sums: Array) -> Array:
        """The loss that each leaf's value is judged by, given the sums of `row_losses`."""

    def apart(self, margin: Array, rows: Rows, g: Array, h: Array) -> Apart:
        """Each row as a problem of its own, given what `evaluate` found at `margin`."""

    def with_learnt(self, params: dict[str, Array]) -> "Loss":
        """With other values for some of its traced parameters."""

    def separated(self, margin: Array, rows: Rows) -> tuple["Loss", Rows]:
        """What the rule works on: itself or, for a whole batch, a loss for each of these rows.

        That is linear in their `y.prices`.
        """

    def is_shapeless(self, margin: Array, rows: Rows) -> Array | None:
        """For a whole batch, whether it has no usable slope there; see `anchor`."""
