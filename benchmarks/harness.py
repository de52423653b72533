"""Timing side by side, and printing Markdown tables."""

import functools
import importlib
import os
import statistics
import time
from typing import NamedTuple

import jax

import jaxobj

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class Timing(NamedTuple):
    first: float  # with compilation
    later: float  # the median of the other calls


def optional(name):
    """A peer's module, or None if it is not installed."""
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def seconds(function):
    started = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - started


def race(contenders, repeats=5):
    """Time each of a dict of functions, taking turns. An absent contender is None."""
    times = {name: [] for name, function in contenders.items() if function}
    for _ in range(repeats + 1):
        for name, own in times.items():
            time.sleep(0.02)  # the last contender's threads spin for a while
            first = seconds(contenders[name])
            # A short call is timed again once its threads are awake and its data is in the cache.
            again = [seconds(contenders[name]) for _ in range(9 if own and first < 0.02 else 0)]
            own.append(statistics.median(again or [first]))
    return {name: Timing(own[0], statistics.median(own[1:])) for name, own in times.items()}


def duration(value):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if abs(value) >= size or unit == "µs":
            return f"{value / size:.3g} {unit}"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def with_kernel(name, function):
    def call(*arguments):
        with jaxobj.use_kernel(name):
            return function(*arguments)

    return call


def race_rounds(trainers, rounds, repeats=3):
    """Time `train(rounds)` functions. `later` is one round, less what a fit pays only once."""
    both = {
        (name, count): functools.partial(train, count)
        for name, train in trainers.items()
        for count in (1, rounds + 1)
    }
    times = race(both, repeats)
    return {
        name: Timing(
            times[name, 1].first, (times[name, rounds + 1].later - times[name, 1].later) / rounds
        )
        for name in trainers
    }


def versus(times):
    """Cells for a table: our time, the fastest peer's, and how many times faster we are."""
    peers = {name: timing.later for name, timing in times.items() if not name.startswith("ours")}
    ours = times["ours"].later
    if not peers:
        return duration(ours), "absent", "–"
    fastest = min(peers, key=peers.get)
    return (
        duration(ours),
        f"{duration(peers[fastest])} ({fastest})",
        f"{peers[fastest] / ours:.2f}×",
    )
