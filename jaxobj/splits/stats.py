"""Per-row gradients and Hessians, as the channels that kernels add up."""

import math
from typing import NamedTuple

from jax import Array

from jaxobj._core.arrays import count_rows, floats
from jaxobj._core.status import Fault, Status, first_fault, flag_non_finite
from jaxobj._core.types import Numbers
from jaxobj.kernels.arrays import Stats
from jaxobj.splits.newton import Sums


class Channels(NamedTuple):
    """Each output's gradient comes first, then the Hessian's entries, then any count of rows."""

    outputs: int
    is_full: bool
    counts_rows: bool = False

    @classmethod
    def of(cls, g: Array, h: Array) -> "Channels":
        return cls(g.shape[1] if g.ndim == 2 else 1, h.ndim == 3)

    @property
    def size(self) -> int:
        return self.outputs + self.outputs ** (1 + self.is_full) + self.counts_rows

    def shows_sums(self, has_score: bool) -> bool:
        """Whether only JAX's scan can find the gains."""
        return self.is_full or has_score

    def unpack(self, sums: Array) -> Sums:
        g, h = sums[: self.outputs], sums[self.outputs : self.size - self.counts_rows]
        return Sums(g, h.reshape(self.outputs, *g.shape) if self.is_full else h)


def as_columns(g: Array, h: Array) -> Stats:
    return g.reshape(len(g), math.prod(g.shape[1:])), h.reshape(len(h), math.prod(h.shape[1:]))


def read_stats(gradient: Numbers, hessian: Numbers, suffix: str = "") -> tuple[Array, Array]:
    g, h = floats(gradient, f"gradient{suffix}"), floats(hessian, f"hessian{suffix}")
    if g.ndim == 0 or len(g):
        count_rows(g, f"gradient{suffix}")
    if g.ndim > 2 or h.shape not in (g.shape, g.shape + g.shape[1:]):
        raise ValueError(
            f"`gradient{suffix}` has shape {g.shape} and `hessian{suffix}` has {h.shape}. They "
            "must be [n] and [n], or [n, K] and either [n, K] or [n, K, K]."
        )
    return g, h


def stats_status(g: Array, h: Array) -> Status:
    return first_fault(flag_non_finite(Fault.GRADIENT, g), flag_non_finite(Fault.HESSIAN, h))
