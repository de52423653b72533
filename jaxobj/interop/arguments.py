"""The arguments of a `train_…` function, in the forms that hosts take."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxobj._core.arrays import floats
from jaxobj._core.types import Numbers


def host_array[T](value: T) -> T | np.ndarray:
    """Hosts read NumPy arrays and tables, but not JAX arrays or lists."""
    return np.asarray(value) if isinstance(value, jax.Array | list | tuple) else value


def host_weights(sample_weight: Numbers | None) -> np.ndarray | None:
    """A writable array of floats, which is the one form that every host reads."""
    return None if sample_weight is None else np.array(floats(sample_weight, "sample_weight"))


def merged(
    own: Mapping[str, object],
    params: Mapping[str, object] | None,
    objective_names: Collection[str],
    aliases: Mapping[str, Collection[str]],
) -> dict[str, Any]:
    """The user's settings, and our own wherever the user sets neither the name nor an alias."""
    params = params or {}
    for name in params.keys() & objective_names:
        raise ValueError(f"Remove {name!r} from `params`: the first argument is the objective.")
    replaced = {name for name, others in aliases.items() if params.keys() & others}
    return {name: value for name, value in own.items() if name not in replaced} | dict(params)
