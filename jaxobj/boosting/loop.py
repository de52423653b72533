"""Running many rounds: in one scan under a trace, and in short stretches otherwise."""

import dataclasses
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxobj._core.arrays import constant
from jaxobj._core.control import only_if
from jaxobj._core.programs import program
from jaxobj.boosting.bar import Bar
from jaxobj.boosting.ensemble import History
from jaxobj.boosting.rounds import Problem, Progress, one_round
from jaxobj.trees.tree import Tree

_STRETCH_SECONDS = 0.5  # Ctrl-C and the progress bar wait for a stretch to end
_STRETCH_ROUNDS = 256
_STRETCH_NODES = 2**15

traced_round = program(one_round, inline=True)  # so that finding its shapes does not trace it twice

Records = tuple[Tree, History]  # of one round, or stacked


def _record_shapes(problem: Problem, progress: Progress) -> Records:
    return jax.eval_shape(lambda *own: traced_round(*own)[1], problem, progress)


def no_records(problem: Problem, progress: Progress, *lead: int) -> Records:
    """For rounds that have not run: trees that are a leaf of 0, and a history of NaN."""
    shapes = _record_shapes(problem, progress)
    tree, history = jax.tree.map(lambda x: jnp.zeros((*lead, *x.shape), x.dtype), shapes)
    tree = dataclasses.replace(
        tree,
        left=lax.broadcasted_iota(jnp.int32, tree.left.shape, tree.left.ndim - 1),
        threshold=tree.threshold + jnp.nan,
        missing_left=~tree.missing_left,
    )
    unknown = jax.tree.map(lambda x: x + jnp.nan, history)
    return tree, dataclasses.replace(unknown, step=history.step)


def advance(problem: Problem, progress: Progress) -> tuple[Progress, Records]:
    """One round under a trace, which is skipped if training has stopped early."""

    # Under `grad`, only each round's start is kept; the rest of the round is computed again.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def take(progress: Progress) -> tuple[Progress, Records]:
        # A branch would make a GPU wait for the host.
        if problem.patience is None and problem.last_round is None:
            return traced_round(problem, progress)
        skipped = progress, no_records(problem, progress)
        return only_if(~progress.is_stopped, lambda: traced_round(problem, progress), skipped)

    return take(progress)


@program(static_argnames="rounds")
def scan_rounds(problem: Problem, progress: Progress, rounds: int) -> tuple[Progress, Records]:
    return lax.scan(lambda progress, _: advance(problem, progress), progress, length=rounds)


def _capacity(problem: Problem) -> int:
    nodes = 2 * problem.limits.sizes.leaves * problem.trees_in_a_round
    return max(1, min(_STRETCH_ROUNDS, _STRETCH_NODES // nodes))


_COMPILER_OPTIONS = {
    # The scan of the candidates is twice as fast on CPUs that have 512-bit vectors.
    "xla_cpu_prefer_vector_width": 512,
    # The whole stretch is one CUDA graph, so no loop or branch waits for the host.
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,CONDITIONAL,WHILE",
}


@program(compiler_options=_COMPILER_OPTIONS)
def _stretch(problem: Problem, progress: Progress, rounds: Array) -> tuple[Progress, Records]:
    def add_round(carry: tuple[Array, Progress, Records]) -> tuple[Array, Progress, Records]:
        index, progress, records = carry
        progress, record = traced_round(problem, progress)
        put = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return index + 1, progress, jax.tree.map(put, records, record)

    shapes = _record_shapes(problem, progress)
    empty = jax.tree.map(lambda x: jnp.zeros((_capacity(problem), *x.shape), x.dtype), shapes)
    carry = (jnp.int32(0), progress, empty)

    def goes_on(carry: tuple[Array, Progress, Records]) -> Array:
        index, progress, (_, history) = carry
        return (index < rounds) & ~progress.is_stopped & ~(problem.is_plain & history.step.any())

    return lax.while_loop(goes_on, add_round, carry)[1:]


class Runner:
    """Runs known rounds in stretches, and keeps its pace from one call to the next."""

    def __init__(self, problem: Problem, progress: Progress, bar: Bar) -> None:
        is_simple = progress.together is None and not problem.learnt
        is_plain = is_simple and problem.plan and jax.device_get(problem.plan.look.trusts_newton)
        self.problem, self.bar = dataclasses.replace(problem, is_plain=bool(is_plain)), bar
        # Each program's first stretch is one round, and may be all compilation.
        self.length = 1
        self.was_plain: bool | None = None

    def run(self, progress: Progress, rounds: int) -> tuple[Progress, list[Records]]:
        """Where it ended, and the trees and history of each stretch, on the host."""
        reached, parts = int(jax.device_get(progress.rounds)), []
        last = reached + rounds
        while True:
            problem, started = self.problem, time.perf_counter()
            length = constant(min(self.length, last - reached), np.int32)
            end, records = _stretch(problem, progress, length)
            total, is_stopped, records = jax.device_get((end.rounds, end.is_stopped, records))
            count, seconds = int(total) - reached, time.perf_counter() - started
            has_compiled, self.was_plain = problem.is_plain != self.was_plain, problem.is_plain
            if problem.is_plain and records[1].step.any():
                # The last round needs a search. Change programs just there, whatever the clock did.
                self.problem = dataclasses.replace(problem, is_plain=count > 1)
                self.length = max(1, count - 1)
                continue
            progress, reached = end, int(total)
            parts.append(jax.tree.map(lambda x, count=count: x[:count].copy(), records))
            # Processes must all run the same stretches, so they cannot go by their clocks.
            pace = count / seconds if jax.process_count() == 1 else 32
            self.length = int(np.clip(_STRETCH_SECONDS * pace, 1, _capacity(problem)))
            self.bar.report(count, seconds, has_compiled)
            if is_stopped or reached == last:
                return progress, parts
