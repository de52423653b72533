"""`learn=`: which of a loss's parameters are fitted along with the trees."""

from collections.abc import Iterable

import jax
import numpy as np
from jax import Array

from jaxobj import losses
from jaxobj._core.arrays import floats
from jaxobj._core.pytree import is_traced
from jaxobj._core.status import Fault, Status
from jaxobj.objectives.rowwise import RowLoss

MAX_LEARNT = 1000  # numbers in all, since each round solves for them together


def read_learnt(learn: str | Iterable[str] | None, objective: RowLoss) -> dict[str, Array]:
    """Where each of them starts."""
    if not isinstance(learn, Iterable | None):
        raise TypeError(f"`learn` must be a list of the loss's parameters' names, not {learn!r}.")
    starts, params = {}, objective.params
    for name in [learn] if isinstance(learn, str) else () if learn is None else learn:
        if name not in params:
            raise ValueError(
                f"`learn` names {name!r}, but `{objective.name}` has values only for "
                f"{list(params)}. Give it a default, or a start with `with_params`."
            )
        value = params[name]
        is_number = isinstance(value, int | float | np.ndarray | jax.Array)
        if not is_number or isinstance(value, bool) or not np.size(value):
            raise TypeError(f"`learn` needs a number or an array, and `{name}` is {value!r}.")
        if losses.original_of(objective) and (objective.name, name) not in losses.LEARNABLE:
            raise ValueError(
                f"`{objective.name}` is no likelihood in `{name}`, which would run away or settle "
                "wrongly. Take it out of `learn`, and choose it on held-out rows."
            )
        starts[name] = floats(value, name)
    if (size := sum(x.size for x in starts.values())) > MAX_LEARNT:
        raise ValueError(
            f"`learn` takes up to {MAX_LEARNT} numbers, not {size}. Train more with Optax, in "
            "turn with `jaxobj.step`."
        )
    return starts


def name_any_runaway(status: Status, learnt: dict[str, Array]) -> None:
    if learnt and not is_traced(status) and jax.device_get(status).has(Fault.RUNAWAY):
        name = sorted(learnt)[jax.device_get(status.where)]
        raise ValueError(Fault.RUNAWAY.value.replace("number {} by name", f"`{name}`"))
