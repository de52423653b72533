"""The working memory of one member of a batch on a GPU, in bytes, for either kernel.

The factors are upper bounds read off programs compiled for an H100, and tests hold them there.
"""

import math

from jaxobj._core.arrays import float_type
from jaxobj.kernels.arrays import Layout
from jaxobj.kernels.gpu.geometry import FEATURES, by_width, padded

WALKED_TOGETHER = 2**25  # leaves that `forest_sum` finds at a time
EXPLAINED_TOGETHER = 2**27  # numbers that `contributions` holds at a time, for a whole batch


def _in_precision(in_float32: int) -> int:
    return in_float32 * float_type().itemsize // 4


def of_histograms(layout: Layout, rows: int, nodes: int, channels: int, is_full: bool) -> int:
    """For summing and scanning a level of `nodes` nodes."""
    narrow, wide = by_width(layout)
    bins = FEATURES * math.prod(padded(narrow)) + Layout(wide).size
    # XLA fuses the scan of one output's thresholds, and keeps more of any other scan.
    is_fused = channels == 2 and not any(block.is_categorical for block in layout.blocks)
    per_sum = 50 if is_full else 18 if is_fused else 36
    return _in_precision(nodes * bins * channels * per_sum + rows * (8 + 12 * channels))


def of_sorting(cells: int, channels: int) -> int:
    return _in_precision(cells * (32 + 48 * channels))


def of_walking(rows: int, trees: int, outputs: int) -> int:
    return _in_precision(16 * min(rows * trees * outputs, WALKED_TOGETHER) + 8 * rows * outputs)


def of_explaining(cells: int) -> int:
    """For a result with so many. The members of a batch share `EXPLAINED_TOGETHER` as well."""
    return _in_precision(12 * cells + EXPLAINED_TOGETHER)
