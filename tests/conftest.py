import ctypes
import gc
import importlib
import os
import shutil
import sys
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

import jax
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from tests import needs

# The tests are bound by compile time, so most run without XLA's slower passes.
_QUICK_COMPILES = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_use_fusion_emitters=false" if version("jaxlib").startswith("0.10.") else "",
]
# The sweeps reuse each other's programs, so they may keep more.
_MOST_BYTES, _MOST_BYTES_IN_SWEEPS = 2_400_000_000, 4_500_000_000


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="by default cpu")
    parser.addoption("--cpu-devices", type=int, default=4, help="how many the CPU stands for")


def pytest_configure(config):
    """XLA reads its flags once, when JAX is first used, so a process has one setting."""
    for name, meaning in needs.MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    device, count = config.getoption("device"), config.getoption("cpu_devices")
    flags = [f"--xla_force_host_platform_device_count={count}"]
    flags += ["--xla_cpu_parallel_codegen_split_count=1"]
    flags += _QUICK_COMPILES if device == "cpu" and config.option.markexpr != "optimised" else []
    platforms = "cpu" if device == "cpu" else f"{device},cpu"
    os.environ.update(XLA_FLAGS=" ".join(flags), JAX_PLATFORMS=platforms)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share a GPU
    if config.getoption("numprocesses"):  # the workers fill the cores, so BLAS's threads would spin
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    jax.config.update("jax_platforms", platforms)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # it saves a twentieth of the time
    jax.config.update("jax_include_full_tracebacks_in_locations", False)
    _share_programs(config)


def _share_programs(config):
    """Workers, and the processes that tests start, compile many of the same programs."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="programs-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_finish():
    """Searching the imported modules for cycles, again and again, took a twentieth of the time."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)


@pytest.fixture(autouse=True)
def _exact_dense_products(request):
    """They are the oracle, and on a GPU they would keep only ten bits."""
    if request.config.getoption("device") != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def scico():
    """Importing it changes JAX's default precision, which other tests must not see."""
    with warnings.catch_warnings(action="ignore"):  # about functions that JAX has dropped
        found = importlib.import_module("scico")
    for name in "functional", "linop", "loss", "optimize", "solver":
        importlib.import_module(f"scico.{name}")
    jax.config.update("jax_default_matmul_precision", None)
    return found


def pytest_runtest_setup(item):
    needs.skip_if_lacking(item)
    if item.get_closest_marker("optimised") and _QUICK_COMPILES[0] in os.environ["XLA_FLAGS"]:
        pytest.fail("This test needs XLA's optimiser. Select it with -m optimised alone.")


@pytest.fixture
def compiles():
    from tests.helpers import compilations  # it starts XLA, which must wait for the flags

    with compilations() as seen:
        yield seen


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


def _resident_bytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture(autouse=True)
def _release_programs(request):
    """JAX keeps about a megabyte for each program, and Linux allows only 65,530 mappings."""
    yield
    is_sweep = request.config.option.markexpr == "exhaustive"
    most = _MOST_BYTES_IN_SWEEPS if is_sweep else _MOST_BYTES
    if sys.platform == "linux" and _resident_bytes() > most:
        jax.clear_caches()
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's
            trim(0)
