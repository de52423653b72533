"""Queries of any size, as a few rectangular blocks of row numbers."""

from typing import Any, NamedTuple

import numpy as np

from jaxobj.objectives.coupled.base import remembered, require_flat
from jaxobj.pytree import is_traced

# Each block is compiled apart, so a new one must save this share of all the work.
_WORTH_A_BLOCK = 1 / 12
_FREE_CELLS, _FREE_PAIRS = 2**13, 2**20


class Block(NamedTuple):
    """Queries of similar size. A query's last row is repeated to fill its line."""

    index: Any  # [queries, width]
    size: Any  # [queries]


class Groups(NamedTuple):
    blocks: tuple[Block, ...]
    cell: Any  # [rows]: where each row is, with the blocks flattened and joined
    code: Any  # [rows]: a number for each id, and −1 for a missing one


def read_groups(ids: Any) -> Groups:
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


@remembered
def _arrange(ids: np.ndarray) -> Groups:
    code = _codes(ids)
    order = np.argsort(code, kind="stable")
    starts = np.flatnonzero(np.diff(code[order], prepend=-2))
    sizes = np.diff(starts, append=len(ids))
    widths = _widths(sizes)
    block_of = np.searchsorted(widths, sizes)
    blocks, cell, filled = [], np.empty(len(ids), np.int32), 0
    for number, width in enumerate(widths):
        start, size = starts[block_of == number, None], sizes[block_of == number, None]
        place = np.arange(width)
        index = order[start + np.minimum(place, size - 1)]
        cell[index[place < size]] = filled + np.flatnonzero(place < size)
        blocks.append(Block(index.astype(np.int32), size.ravel().astype(np.int32)))
        filled += index.size
    return Groups(tuple(blocks), cell, code.astype(np.int32))
