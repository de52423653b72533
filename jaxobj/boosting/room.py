"""Refusing a fit whose trees or derivatives would not fit in memory."""

import math

from jaxobj._core.memory import require_memory
from jaxobj.boosting.rounds import Problem
from jaxobj.splits.stats import Channels


def require_room_for_trees(problem: Problem, rounds: int) -> None:
    data = problem.data
    set_bytes = -(-data.bins // 8) * bool(data.is_categorical.any())
    node_bytes = (22 + set_bytes) * problem.trees_in_a_round + 4 * math.prod(problem.shape)
    sizes = problem.limits.sizes
    require_memory(
        2 * rounds * sizes.nodes * node_bytes,
        f"{rounds} trees of {sizes.leaves} leaves",
        f"Lower `rounds` or `{'max_leaves' if sizes.is_best_first else 'max_depth'}`.",
    )


def require_room_for_rows(problem: Problem, channels: Channels) -> None:
    data, devices = problem.data, problem.data.shards.size if problem.data.shards else 1
    copies = 8 * data.shape[1] * bool(problem.to_rank)  # of each row, with ranks and as floats
    learnt = sum(x.size for x in problem.learnt.values())
    row_bytes = len(data) * (12 * (channels.size + learnt) + copies) / devices
    require_memory(
        row_bytes,
        "The derivatives",
        "Use fewer rows, outputs or learnt numbers, or a diagonal Hessian.",
    )
