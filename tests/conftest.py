import gc
import os

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import jaxobj

# The numerical tests run the code that users run. The others compile hundreds of programs whose
# arithmetic those have checked, and LLVM's optimiser would double their time.
OPTIMISED = (
    "binning contributions cox defaults expectations export kernels losses objectives plug "
    "prediction splits textbook trees"
)
gc.set_threshold(100_000)

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """So that the setting changes once."""
    items.sort(key=lambda item: is_optimised(item.path))


def is_optimised(path):
    return path.stem.removeprefix("test_") in OPTIMISED.split()


@pytest.fixture(scope="module", autouse=True)
def optimiser(request):
    is_off = not is_optimised(request.path)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(is_off))  # for processes that they start
    if is_off != jax.config.read("jax_disable_most_optimizations"):
        jax.config.update("jax_disable_most_optimizations", is_off)
        jax.clear_caches()  # which do not know the setting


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
