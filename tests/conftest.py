import os
from importlib.metadata import version

# Before JAX starts. The tests are bound by compile time, so XLA's slower passes are turned off.
os.environ["XLA_FLAGS"] = " ".join(
    [
        "--xla_force_host_platform_device_count=4",
        "--xla_backend_optimization_level=0",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
        "--xla_cpu_use_fusion_emitters=false" if version("jaxlib").startswith("0.10.") else "",
    ]
)
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend

_MOST_MAPPINGS = 30_000


@pytest.fixture
def rng():
    return numpy.random.default_rng(0)


@pytest.fixture
def scope():
    with extend.scope():
        yield


@pytest.fixture
def never_densify():
    with np.options(densify="raise"):
        yield


@pytest.fixture(autouse=True)
def _release_programs():
    """Each compiled program maps memory, and Linux allows a process 65,530 mappings."""
    yield
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps", "rb") as maps:
            if maps.read().count(b"\n") > _MOST_MAPPINGS:
                jax.clear_caches()
