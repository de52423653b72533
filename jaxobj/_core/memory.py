"""Refusing a request that cannot fit, before anything is allocated."""

import contextlib
import functools
import math
import os
from pathlib import Path

import jax

_OWN_GROUPS, _ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def require_memory(needed: float, what: str, mend: str) -> None:
    statistics = jax.local_devices()[0].memory_stats() or {}  # a CPU reports none
    available, holder = statistics.get("bytes_limit") or _main_memory(), "the device has"
    if not statistics and (limit := _container_limit(_OWN_GROUPS, _ALL_GROUPS)) < available:
        available, holder = limit, "this process's container (cgroup) allows"
    if needed > available:
        raise MemoryError(
            f"{what} would take {needed / 2**30:,.1f} GiB, and {holder} "
            f"{available / 2**30:,.1f} GiB. {mend}"
        )


def _main_memory() -> float:
    if os.name != "posix":
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def _container_limit(own_groups: Path, all_groups: Path) -> float:
    """The lowest limit of this process's control group and of those that hold it."""
    try:
        lines = own_groups.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return math.inf
    limit = math.inf
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # versions 1 and 2
        group = Path(path.lstrip("/"))
        # A container may list the host's path for its group, yet mount that group as the root.
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limit = min(limit, int((all_groups / controllers / folder / name).read_text()))
    return limit
