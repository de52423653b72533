"""Labels that a host cannot hold stay here, and the host holds a ticket for each row.

A ticket is a row number written in the bits of a float32, so it follows its row through the
host's own folds and shuffles. Tickets lie between 10⁻²⁹ and 10⁻⁹, where they are not mistaken
for labels that were passed by accident.
"""

import jax
import numpy as np

from jaxobj._core.types import PyTree

_FIRST, _MOST = 2**28, 2**29


class Tickets:
    def __init__(self) -> None:
        self.y: PyTree = None
        self.count = 0

    def issue(self, y: PyTree, order: np.ndarray | None) -> np.ndarray:
        """Keep the rows of `y`, and give a ticket for each. Tickets ascend along `order`."""
        rows = len(jax.tree.leaves(y)[0])
        if self.count + rows > _MOST:
            raise ValueError(f"An adapter keeps the labels of at most {_MOST:,} rows.")
        order = np.arange(rows) if order is None else order
        tickets = np.empty(rows, np.int32)
        tickets[order] = _FIRST + self.count + np.arange(rows)
        y = jax.tree.map(lambda column: np.asarray(column)[order], y)
        self.y = jax.tree.map(lambda *parts: np.concatenate(parts), self.y, y) if self.count else y
        self.count += rows
        return tickets.view(np.float32)

    def redeem(self, tickets: np.ndarray) -> PyTree | None:
        """The rows that the tickets stand for, or None if they are not tickets."""
        index = tickets.view(np.uint32) - np.uint32(_FIRST)  # lower values wrap around
        if index.max() >= self.count:
            return None
        return jax.tree.map(lambda column: column.take(index, axis=0), self.y)
