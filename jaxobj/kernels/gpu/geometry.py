"""The sizes that the CUDA programs and their callers must agree on."""

from jaxobj.kernels.arrays import Block, Layout

WARP = 32
THREADS = 512  # in a block

# A block of `sum_bins` holds two channels of 16 features, which is one bank of shared memory each.
BINS = 256
FEATURES = WARP // 2
SHARED_BYTES = 8 * BINS * WARP  # 64 KiB, which every card from Turing on has
RUN = BINS * WARP // THREADS  # bins that one warp empties

ROUTED_ROWS = 2048  # by one block of `route_rows`
GROUPS = BINS * WARP // 2  # that one block of `sum_groups` holds

# The columns of `lists`, which says where in `order` the lighter of two siblings has its rows.
LIST_COLUMNS = 4
START, COUNT, SIDE, PARENT = range(LIST_COLUMNS)


def by_width(layout: Layout) -> tuple[tuple[Block, ...], tuple[Block, ...]]:
    """The narrow blocks, whose bins fit in shared memory, and the wide ones."""
    narrow = tuple(block for block in layout.blocks if block.width <= BINS)
    return narrow, tuple(block for block in layout.blocks if block.width > BINS)


def padded(narrow: tuple[Block, ...]) -> tuple[int, int]:
    """How many groups of `FEATURES` they fill, and the bins that each is given."""
    features, bins = sum(len(b.features) for b in narrow), max([0, *(b.width for b in narrow)])
    return -(-features // FEATURES), -(-bins // RUN) * RUN
