"""Queries of any size, as a few rectangular blocks of row numbers."""

from typing import NamedTuple

import numpy as np

from jaxobj._core.pytree import is_traced, pytree, static
from jaxobj._core.types import EitherArray, Labels
from jaxobj.objectives.coupled.layout import remembered, require_flat

# Each block is compiled apart, so a new one must save this share of all the work.
_WORTH_A_BLOCK = 1 / 5
_FREE_CELLS, _FREE_PAIRS = 2**13, 2**20


@pytree
class Block:
    """Queries of similar size, whose rows lie along `axis`. The last row is repeated as padding."""

    index: EitherArray
    size: EitherArray  # of each query
    axis: int = static()


class Groups(NamedTuple):
    blocks: tuple[Block, ...]
    cell: EitherArray  # [rows]: where each row is, with the blocks flattened and joined


def read_groups(ids: Labels) -> tuple[EitherArray, Groups]:
    """A number for each row's id, which is −1 if it is missing, and the blocks."""
    if is_traced(ids[:1] if isinstance(ids, list | tuple) else ids):
        raise ValueError(
            "`y['group']` is traced, but the groups fix the program's shapes. Close over the ids "
            "instead of passing them through `jit` or `vmap`; the labels may be traced."
        )
    # NumPy would turn a NaN in a list of text into the id "nan".
    is_text = isinstance(ids, list | tuple) and str in map(type, ids)
    ids = np.asarray(ids, object if is_text else None)
    require_flat(ids, "group")
    if not len(ids):
        raise ValueError("`y['group']` has no rows.")
    return _arrange(ids)


def _codes(ids: np.ndarray) -> np.ndarray:
    if ids.dtype != object:
        return np.where(ids != ids, -1, np.unique(ids, return_inverse=True)[1])
    # Objects may be of mixed kinds, which have no order.
    cells = ids.tolist()
    code_of = {
        cell: -1 if type(cell).__name__ in ("NoneType", "NAType") or cell != cell else code
        for code, cell in enumerate(dict.fromkeys(cells))
    }
    return np.fromiter(map(code_of.__getitem__, cells), np.int64, len(cells))


def _widths(sizes: np.ndarray) -> list[int]:
    """The blocks' widths, in rising order. Work grows with the width, or with its square."""
    cells = max(_FREE_CELLS, _WORTH_A_BLOCK * sizes.sum())
    pairs = max(_FREE_PAIRS, _WORTH_A_BLOCK * (sizes**2.0).sum())

    def divide(size: np.ndarray, count: np.ndarray) -> list[int]:
        width = size[-1]
        saving = np.cumsum(count) * (width - size) * np.maximum(1 / cells, (width + size) / pairs)
        cut = np.argmax(saving) + 1
        if saving[cut - 1] < 1:
            return [int(width)]
        return divide(size[:cut], count[:cut]) + divide(size[cut:], count[cut:])

    return divide(*np.unique(sizes, return_counts=True))


def _block(order: np.ndarray, start: np.ndarray, size: np.ndarray, width: int) -> Block:
    index = order[start[:, None] + np.minimum(np.arange(width), size[:, None] - 1)].astype(np.int32)
    size = size[:, None].astype(np.int32)
    # Compiled loops are quick along the last axis, so that should be the longer one.
    return Block(index, size, 1) if width > len(size) else Block(index.T.copy(), size.T, 0)


@remembered
def _arrange(ids: np.ndarray) -> tuple[EitherArray, Groups]:
    code = _codes(ids)
    order = np.argsort(code, kind="stable")
    starts = np.flatnonzero(np.diff(code[order], prepend=-2))
    sizes = np.diff(starts, append=len(ids))
    widths = _widths(sizes)
    block_of = np.searchsorted(widths, sizes)
    blocks, cell, filled = [], np.empty(len(ids), np.int32), 0
    for number, width in enumerate(widths):
        block = _block(order, starts[block_of == number], sizes[block_of == number], width)
        is_row = np.expand_dims(np.arange(width), 1 - block.axis) < block.size
        cell[block.index[is_row]] = filled + np.flatnonzero(is_row)
        blocks.append(block)
        filled += is_row.size
    return code.astype(np.int32), Groups(tuple(blocks), cell)
