import importlib
import platform
import sys

import jax

from benchmarks.harness import CORES

SUITES = (
    "core",
    "boosting",
    "prediction",
    "cores",
    "first_call",
    "losses",
    "unseen",
    "classes",
    "sparse",
    "interop",
    "coupled",
    "batch",
    "sweep",
)

machine = f"{jax.devices()[0].device_kind}, {CORES} cores"
print(f"JAX {jax.__version__}, Python {platform.python_version()}, {machine}")
for name in sys.argv[1:] or SUITES:
    # `boosting.rounds` runs one table of a suite.
    suite, _, function = name.partition(".")
    getattr(importlib.import_module(f"benchmarks.{suite}"), function or "main")()
