import gc
import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import jaxobj

# The tests compile hundreds of small programs, which LLVM's optimiser would double the time of.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # for the processes that they start
gc.set_threshold(100_000)

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(params=["numba", "xla"])
def kernel(request):
    with jaxobj.use_kernel(request.param):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **details: (
        event.endswith("backend_compile_duration") and _compiled.append(details)
    )
)


@pytest.fixture
def compilations():
    """A list that grows with each program that JAX compiles."""
    _compiled.clear()
    return _compiled
