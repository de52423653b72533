"""Bad values leave a compiled program as data, and become exceptions outside it."""

import enum
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.control import only_if
from jaxobj._core.placement import on_host
from jaxobj._core.pytree import is_traced, pytree
from jaxobj._core.types import PyTree


class Fault(enum.Enum):
    """Each value is the message, in which `{}` is the row or the round."""

    NONE = ""
    LABEL = "`y` is NaN or infinite in row {}. Mend the row, or give it a `sample_weight` of 0."
    LABEL_RANGE = (
        "`y` is outside this loss's range of labels in row {}. Two classes are 0 and 1, more are "
        "0, 1, 2, …, and counts cannot be negative; the loss's docstring gives its range. A warm "
        "start cannot add a class: give the first fit `with_options(outputs=…)`."
    )
    WEIGHT = "`sample_weight` is negative or not finite in row {}. Weights must be 0 or more."
    NO_WEIGHT = "`sample_weight` is 0 in every row. At least one row must count."
    OFFSET = "`offset` is NaN or infinite in row {}. The log of a zero exposure is a common cause."
    MARGIN = "The prediction (`margin`) is NaN or infinite in row {}."
    DERIVATIVES = (
        "The loss or its derivatives are not finite in row {}. `objective.check(y)` names the "
        "likely cause; a loss that is undefined at 0 needs `start=`."
    )
    NO_GRADIENT = (
        "The loss has no gradient in any row, so nothing can be learnt. Replace steps, rounding "
        "and comparisons with a smooth stand-in, such as a sigmoid. For a ranking loss, check "
        "that some query's labels differ."
    )
    DIVERGED = (
        "The loss or its derivatives stopped being finite in round {}. Lower `learning_rate`, "
        "set `max_delta_step`, or look at `objective.check(y)`."
    )
    GRADIENT = "`gradient` is NaN or infinite in row {}."
    HESSIAN = "`hessian` is NaN or infinite in row {}."
    STATS = "`stats` is NaN or infinite in row {}."
    OVERFLOW = "The gains overflow. Scale the labels or the loss down, or enable float64."
    NODE = "`node` must be below `num_nodes` (or negative, to skip a row), and is not in row {}."
    CATEGORY = (
        "A `categorical` column of `X` is not a whole number within the limit in row {}. Use "
        "codes from 0 to 65534 (under a trace, to `max_bins` − 2), or a table's category type."
    )
    REG_LAMBDA = "`reg_lambda` must be finite, and 0 or more."
    GAMMA = "`gamma` must be finite, and 0 or more."
    REG_ALPHA = "`reg_alpha` must be finite, and 0 or more."
    MAX_DELTA_STEP = "`max_delta_step` must be finite, and 0 (no limit) or more."
    MIN_CHILD_WEIGHT = "`min_child_weight` must be finite, and 0 or more."
    MIN_CHILD_ROWS = "`min_child_rows` must be a whole number of rows, and not a share."
    COLSAMPLE_NODE = "`colsample_node` must be above 0 and at most 1."
    NO_CLOSED_FORM = (
        "`reg_alpha` and `max_delta_step` have no closed form with a full Hessian. Leave them "
        "at 0, or use a diagonal Hessian."
    )
    LEARNING_RATE = "`learning_rate` must be finite and never below 0, and not 0 throughout."
    SUBSAMPLE = "`subsample` must be above 0 and at most 1."
    COLSAMPLE = "`colsample` must be above 0 and at most 1."
    METRIC = "The validation score is NaN in round {}. Check `metric` and the validation rows."
    LABEL_SIZE = (
        "The largest `y` is above 1e16 or below 1e-16, and float32 cannot hold the gains. Rescale "
        "the labels, or enable float64."
    )
    VALIDATION = (
        "`validation` has a bad label, weight or offset in row {}. Its rows follow the same "
        "rules as the training rows, and cannot have a class that those lack."
    )
    METRIC_RISES = (
        "`metric` rises as the predictions improve, but lower counts as better, so `patience` "
        "would keep the worst model. Negate it: `lambda margin, y: -score(margin, y)`."
    )
    UNWEIGHABLE = (
        "`sample_weight` has no one meaning in this loss: it sorts, slices, scans or reshapes its "
        "rows, or has another axis as long as theirs. Write it as `loss(margin, y, *, weights)`, "
        "and say there how they count."
    )
    RUNAWAY = (
        "Of the parameters in `learn`, number {} by name runs away: the loss falls as far as it "
        "goes, so the loss is no likelihood in it. Add the term that is missing, such as the log "
        "of a scale, or take it out of `learn` and choose it on held-out rows."
    )
    NO_ROOM = "There is room for only {} rounds. Pass a higher `rounds` to `init`."


_FAULTS = list(Fault)


@pytree
class Status:
    """The first thing that went wrong in a call, if anything did."""

    code: Array
    where: Array

    @property
    def ok(self) -> Array:
        return self.code == 0

    def has(self, fault: Fault) -> Array:
        return self.code == _FAULTS.index(fault)

    def check(self) -> None:
        """Raise the error that the same call would have raised outside a trace."""
        codes = on_host(self.code).ravel()
        for member in codes.nonzero()[0]:
            fault = _FAULTS[codes[member]]
            message = fault.value.format(np.ravel(jax.device_get(self.where))[member])
            if np.ndim(self.code):
                message = f"Member {member} of the batch: {message}"
            raise (FloatingPointError if fault is Fault.DIVERGED else ValueError)(message)

    def poison[T](self, result: T) -> T:
        """`result`, with NaN for every float if there was a fault."""

        def spoil(leaf: Array) -> Array:
            is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
            return jnp.where(self.ok, leaf, jnp.nan) if is_float else leaf

        return jax.tree.map(spoil, result)


def fine() -> Status:
    return Status(np.int32(0), np.int32(0))  # type: ignore[arg-type]


def flag(fault: Fault, failed: ArrayLike, where: ArrayLike = 0) -> Status:
    """`fault` if the scalar `failed` is true."""
    return Status(
        *(jnp.where(failed, x, 0).astype(jnp.int32) for x in (_FAULTS.index(fault), where))
    )


def flag_rows(fault: Fault, bad: Array) -> Status:
    """`fault` at the first row that has a true entry in `bad`."""
    rows = len(bad)
    index = jax.lax.broadcasted_iota(jnp.int32, bad.shape, 0)
    first = jnp.min(jnp.where(bad, index, rows), initial=rows)
    return flag(fault, first < rows, first)


def finite_rows(tree: PyTree) -> Array:
    flags = [jnp.isfinite(x).all(tuple(range(1, x.ndim))) for x in jax.tree.leaves(tree)]
    return functools.reduce(jnp.logical_and, flags)


def flag_non_finite(fault: Fault, *arrays: Array) -> Status:
    """`fault` at the first row that is not finite. A plain sum usually shows that none is."""
    arrays = jax.lax.stop_gradient(arrays)
    is_suspect = ~jnp.isfinite(sum(array.sum() for array in arrays))
    return only_if(is_suspect, lambda: flag_rows(fault, ~finite_rows(arrays)), fine())


def first_fault(*statuses: Status) -> Status:
    def earlier(a: Status, b: Status) -> Status:
        return jax.tree.map(functools.partial(jnp.where, a.ok), b, a)

    return functools.reduce(earlier, statuses)


def raise_if_known(status: Status) -> None:
    """Raise in an eager call. Under a trace the status travels on with the result."""
    if not is_traced(status):
        status.check()


def settle[T](result: T, status: Status) -> T:
    """For a result that has no room for a status: raise in an eager call, and else poison it."""
    raise_if_known(status)
    return status.poison(result) if is_traced(status) else result


def weight_status(weight: Array | None) -> Status:
    if weight is None:
        return fine()
    bad = flag_rows(Fault.WEIGHT, ~((weight >= 0) & (weight < jnp.inf)))
    return first_fault(bad, flag(Fault.NO_WEIGHT, ~jnp.any(weight > 0)))
