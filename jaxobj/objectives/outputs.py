"""What a loss's outputs stand for, judged from its labels and from how it uses them."""

import enum
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxobj._core.arrays import float_type
from jaxobj._core.jaxprs import kind_of, run
from jaxobj.data.rows import Rows
from jaxobj.objectives.rowwise import RowLoss


class Outputs(enum.Enum):
    ONE_THING = enum.auto()  # such as the quantiles or the parameters of one label's distribution
    COLUMNS = enum.auto()  # each has a label of its own
    CLASSES = enum.auto()  # the label picks one


class _From(enum.Flag):
    LABEL = enum.auto()
    MARGIN = enum.auto()
    CHOICE = enum.auto()  # of an output, by the label


def _picks_an_output(objective: RowLoss, rows: Rows, outputs: int) -> bool:
    def follow(step: JaxprEqn, operands: list[Any]) -> Sequence[_From]:
        first, *others = [x if isinstance(x, _From) else _From(0) for x in operands] or [_From(0)]
        rest, name = _From(0), step.primitive.name
        for own in others:
            rest |= own
        is_indexed = name in ("gather", "dynamic_slice") and rest == _From.LABEL
        is_matched = name == "eq" and first | rest == _From.LABEL
        has_outputs = (is_indexed and outputs in kind_of(step.invars[0]).shape) or (
            is_matched and outputs in kind_of(step.outvars[0]).shape
        )
        return [first | rest | (_From.CHOICE if has_outputs else _From(0))] * len(step.outvars)

    # No other axis may be taken for the outputs', but a whole batch's loss may know its length.
    count = outputs + 1 if objective.is_rowwise else len(rows)
    y = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype), rows.y)
    margin = jax.ShapeDtypeStruct((count, outputs), float_type())
    traced = jax.make_jaxpr(lambda margin, y: objective.row_losses(margin, Rows(y)))(margin, y)
    (found,) = run(traced, [_From.MARGIN, *[_From.LABEL] * len(jax.tree.leaves(y))], follow)
    return isinstance(found, _From) and _From.CHOICE in found


def kind_of_outputs(objective: RowLoss, rows: Rows, shape: tuple[int, ...]) -> Outputs:
    """For a margin of two or more."""
    labels = jax.tree.leaves(rows.y)
    is_table = callable(objective.outputs) and (len(labels),) == shape  # whose columns it counts
    if is_table or any(x.shape[1:] == shape for x in labels):
        return Outputs.COLUMNS
    return Outputs.CLASSES if _picks_an_output(objective, rows, *shape) else Outputs.ONE_THING
