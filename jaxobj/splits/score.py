"""`score=`: a user's own function of a node's sums, in place of the Newton score."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxobj._core.arrays import count_rows, float_type, floats, require_rows
from jaxobj._core.control import with_tangent_of
from jaxobj._core.identity import identified
from jaxobj._core.jaxprs import run
from jaxobj._core.pytree import is_traced, pytree, static
from jaxobj._core.types import Numbers, PyTree
from jaxobj.kernels.base import Kernel
from jaxobj.kernels.dispatch import on_kernel
from jaxobj.splits.newton import Sums
from jaxobj.splits.stats import read_stats

type ScoreFunction = Callable[[Array, Array], ArrayLike]

_ROUNDING = 2.0**-40  # of the scores: what float64 sums, and their differences, may be off by


def leading(columns: Array, shape: tuple[int, ...]) -> Array:
    """The last axis in the given shape, without any columns that `read_score` added."""
    return columns[..., : math.prod(shape)].reshape(*columns.shape[:-1], *shape)


@pytree
class Score:
    function: ScoreFunction = static()
    shapes: tuple[tuple[int, ...], ...] = static()  # of one row's `g` and `h`, as they were given

    def __call__(self, g: Array, h: Array) -> Array:
        score = self.function(*map(leading, (g.ravel(), h.ravel()), self.shapes))
        if score is None or isinstance(score, tuple | list | dict) or jnp.shape(score) != ():
            raise ValueError(
                f"`score(G, H)` must return a scalar for sums of shapes {self.shapes}, but gave "
                f"shape {jax.tree.map(jnp.shape, score)}. Sum over the columns."
            )
        return jnp.asarray(score, g.dtype)

    def traced(self, g: Array, h: Array) -> "TracedScore":
        """For a kernel, which must be handed any traced value that the function reads."""
        programs, constants = [], []
        for dtype in dict.fromkeys([np.dtype(np.float64), float_type()]):
            with jax.enable_x64(dtype == np.float64):
                sums = (jax.ShapeDtypeStruct(x.shape[1:] or (1,), dtype) for x in (g, h))
                closed = jax.make_jaxpr(functools.partial(self))(*sums)
            known = [None if is_traced(x) else x for x in closed.consts]
            programs.append(_Program(dtype, closed.jaxpr, known))
            constants.append([x for x in closed.consts if is_traced(x)])
        return TracedScore(tuple(programs), constants)


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    dtype: np.dtype
    jaxpr: Any
    constants: list[Any]  # None for those that are traced


@pytree
class TracedScore:
    programs: tuple[_Program, ...] = static()  # for a kernel's float64, and for its tangents
    constants: list[list[Array]]

    def _of(self, sums: Sums) -> Array:
        index = [own.dtype for own in self.programs].index(sums.g.dtype)
        jaxpr, traced = self.programs[index].jaxpr, iter(self.constants[index])
        constants = [
            next(traced).astype(variable.aval.dtype) if known is None else known
            for variable, known in zip(jaxpr.constvars, self.programs[index].constants, strict=True)
        ]

        def score(g: Array, h: Array) -> Array:
            return jnp.asarray(run(jaxpr, [g, h], constants=constants)[0])

        for _ in sums.g.shape[1:]:
            score = jax.vmap(score, -1, -1)
        return score(*sums)

    def _where_finite(self, sums: Sums, whole: Sums, score: Array) -> Array:
        is_finite = jnp.isfinite(score)
        pairs = zip(sums, whole, strict=True)
        return self._of(
            Sums(*(jnp.where(jnp.broadcast_to(is_finite, a.shape), a, b) for a, b in pairs))
        )

    def _of_side(self, sums: Sums, whole: Sums) -> Array:
        """An empty side's 0 / 0 must not reach a derivative."""
        score = TracedScore._of(*jax.lax.stop_gradient((self, sums)))
        return with_tangent_of(TracedScore._where_finite, score, self, sums, whole, score)

    def gain(self, left: Sums, right: Sums) -> Array:
        """For candidates of one node. A score of NaN or −inf forbids a split."""
        candidates = left.g.ndim - 1
        parent = (Sums(*(x[..., *[slice(1)] * candidates] for x in own)) for own in (left, right))
        whole = Sums(*map(jnp.add, *parent))
        scores = self._of_side(left, whole), self._of_side(right, whole), self._of(whole)
        gain = (scores[0] + scores[1] - scores[2]) / 2
        is_rounding = abs(gain) < _ROUNDING * sum(map(abs, scores))
        return jnp.where(jnp.isfinite(gain), jnp.where(is_rounding, 0, gain), -jnp.inf)


def _use(score: Score, g: Array, h: Array) -> PyTree:
    return jax.vmap(score)(g, h)


def read_score(
    function: ScoreFunction | None, gradient: Numbers, hessian: Numbers
) -> tuple[Score | None, Array, Array]:
    """With a score, the two arrays may have any shapes. Kernels get them equally wide."""
    if function is None:
        return None, *read_stats(gradient, hessian)
    if not callable(function):
        raise TypeError(f"`score` must be a function of a node's sums `(G, H)`, not {function!r}.")
    g, h = floats(gradient, "gradient"), floats(hessian, "hessian")
    require_rows(h, "hessian", rows := count_rows(g, "gradient"), "gradient")
    score = Score(function, (g.shape[1:], h.shape[1:]))
    if g.ndim > 2 or h.shape not in (g.shape, g.shape + g.shape[1:]):
        g, h = g.reshape(rows, -1), h.reshape(rows, -1)
        width = max(g.shape[1], h.shape[1])
        g = jnp.pad(g, ((0, 0), (0, width - g.shape[1])))
        h = jnp.pad(h, ((0, 0), (0, width - h.shape[1])), mode="wrap")
    return identified(score, _use, g[:1], h[:1]), g, h


def _in_float64(
    kernel: Kernel, *arguments: PyTree, search: Callable[..., PyTree], **options: Hashable
) -> PyTree:
    """A `search` with a score, whose differences would cancel in float32."""

    def is_float(x: Array) -> bool:
        return jnp.issubdtype(x.dtype, jnp.floating)

    def narrow(x: Array) -> Array:  # upwards, so that a threshold stays above the value below it
        if not is_float(x) or x.dtype == dtype:
            return x
        near = x.astype(dtype)
        return jnp.where(near < x, jnp.nextafter(near, jnp.inf), near)

    dtype = next(filter(is_float, jax.tree.leaves(arguments))).dtype
    wide = jax.tree.map(lambda x: x.astype(kernel.wide) if is_float(x) else x, arguments)
    return jax.tree.map(narrow, search(kernel, *wide, **options))


def on_kernel_for(score: Score | None) -> Callable[..., Any]:
    if score is None:
        return on_kernel
    return lambda search, *given, **more: on_kernel(_in_float64, *given, search=search, **more)
