"""What compilation adds, each time something about a fit is new."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from sklearn.model_selection import cross_val_score

import jaxobj
from benchmarks.datasets import synthetic
from benchmarks.harness import CORES, duration, race, row, seconds, table
from benchmarks.peers import AS_LIGHTGBM, lightgbm
from jaxobj.sklearn import BoostedRegressor

_FIRST_FIT = """
import time, jaxobj
from benchmarks.datasets import synthetic
X, y = synthetic(5003, 20)
started = time.perf_counter()
jaxobj.fit(lambda m, y: (m - y) ** 2, X, y, progress=False)
print(time.perf_counter() - started)
"""


def first_fit(**environment):
    command = [sys.executable, "-c", _FIRST_FIT]
    return float(subprocess.check_output(command, env=os.environ | environment))


def situations():
    table("Default options on 5,003 × 20", "Situation", "Time")
    X, y = synthetic(5003, 20)
    fit = functools.partial(jaxobj.fit, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        row("The first fit after installing", duration(first_fit(XDG_CACHE_HOME=folder)))
        row("The first fit in a process", duration(first_fit(XDG_CACHE_HOME=folder)))
        cache = dict(
            XDG_CACHE_HOME=folder,
            JAX_COMPILATION_CACHE_DIR=folder,
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )
        first_fit(**cache)
        row("The same, with JAX's cache on disk", duration(first_fit(**cache)))
    model = fit("squared_error", X, y)
    fits = {
        "Nothing new": lambda: fit("squared_error", X, y),
        "A new loss": lambda: fit(lambda m, y: (m - y) ** 2 + m**2 / 10, X, y),
        "The same `lambda` again": lambda: fit(lambda m, y: (m - y) ** 2 + m**2 / 10, X, y),
        "Two rows fewer": lambda: fit("squared_error", X[:-2], y[:-2]),
        "Plain trees of depth 6": lambda: fit("squared_error", X, y, max_depth=6),
        "Then depth 4": lambda: fit("squared_error", X, y, max_depth=4),
        "The first loss that needs a search": lambda: fit(lambda m, y: abs(m - y), X, y),
        "Another such loss": lambda: fit(lambda m, y: jnp.log1p((m - y) ** 2), X, y),
        "A new loss of two outputs": lambda: fit("normal", X, y),
    }
    for name, call in fits.items():
        row(name, duration(seconds(call)))
    times = []
    for _ in range(20):
        add = functools.partial(fit, "squared_error", X, y, init=model, rounds=1)
        times.append(seconds(add))
        model = add()
    row("`fit(init=model, rounds=1)` in a loop", duration(np.median(times)))
    same = AS_LIGHTGBM | dict(rounds=100)
    BoostedRegressor(**same).fit(X, y)
    estimators = {"ours": BoostedRegressor(**same)}
    if lightgbm:
        estimators["LightGBM"] = lightgbm.LGBMRegressor(verbose=-1, n_jobs=CORES)
    folds = {name: functools.partial(cross_val_score, x, X, y) for name, x in estimators.items()}
    for name, timing in race(folds, 1).items():
        row(f"`cross_val_score`, 5 folds: {name}", duration(timing.first))


def endurance():
    """Each fit has its own loss and its own number of rows, from 1,000 up to 130,000."""
    table("A thousand fits", "Fits", "Resident", "Memory maps")
    X, y = synthetic(130_000, 10)
    for count, rows in enumerate(np.geomspace(1000, len(y), 1000, dtype=int), 1):
        loss = jaxobj.objective(lambda m, y: (m - y) ** 2 + count * m**2 / 1000)  # noqa: B023
        jaxobj.fit(loss, X[:rows], y[:rows], rounds=5).predict(X[:count])
        if count % 100 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            maps = len(Path("/proc/self/maps").read_text().splitlines())
            row(count, f"{pages * os.sysconf('SC_PAGE_SIZE') / 2**20:.0f} MiB", maps)


def main():
    situations()
    if sys.platform == "linux":
        endurance()
