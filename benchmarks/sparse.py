"""Sparse products, jitted with the matrix as an argument."""

import collections
import concurrent.futures
import contextlib
import gc
import math
import os
import re
import time
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy
from jax.experimental.sparse import BCOO, BCSR

import jnpdispatch as np
from jnpdispatch import extend

from . import matrices
from .race import race, report, seconds, summarize

_MB = 2**20
_THREADS = concurrent.futures.ThreadPoolExecutor(os.cpu_count())
JAX = "the better of BCOO, BCSR"


def resident(field):
    """Bytes of this process's memory, on Linux."""
    with contextlib.suppress(OSError):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return math.nan


def storage(x, seen):
    """The bytes of every array that can be reached from a sparse array, on host and device."""
    if id(x) in seen or callable(x):
        return 0
    seen.add(id(x))
    if isinstance(x, numpy.ndarray | jax.Array):
        return x.nbytes
    return sum(storage(item, seen) for item in gc.get_referents(x))


def forget_programs():
    """So that a pattern seen before is laid out and compiled afresh."""
    with extend.scope():  # any change to the table empties the library's caches
        jax.clear_caches()
    gc.collect()


def first_result(matrix, x, ratios):
    """Convert and multiply once, and print what that takes."""

    def convert_and_multiply():
        A = np.sparse.asarray(matrix)
        return A, jax.jit(lambda a, v: a @ v)(A, x)

    forget_programs()
    tracemalloc.start()  # it sees NumPy's arrays. Tracing alone does the host work.
    traced = jax.jit(lambda a, v: a @ v).trace(np.sparse.asarray(matrix), x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    del traced
    forget_programs()
    start = time.perf_counter()
    A, y = jax.block_until_ready(convert_and_multiply())
    elapsed = time.perf_counter() - start
    ratios["first result"].append(elapsed)
    csr = matrix.data.nbytes + matrix.indices.nbytes + matrix.indptr.nbytes
    print(
        f"  first result {elapsed:.2f} s, host peak {peak / _MB:.0f} MB, "
        f"storage {storage(A, set()) / csr:.2f}x CSR's {csr / _MB:.0f} MB"
    )
    numpy.testing.assert_allclose(y, matrix @ x, atol=1e-4 * (abs(matrix) @ x).max())
    return A


def jitted(f, *args):
    compiled = jax.jit(lambda *args: f(*args))
    return lambda: compiled(*args)


def gradient(a, x):
    return jax.grad(lambda v: jnp.sum((a @ v) ** 2))(x)


def mkl():
    """MKL's product, if it is installed."""
    os.environ.setdefault("KMP_BLOCKTIME", "1")  # ms; else its threads spin through others' turns
    try:
        from sparse_dot_mkl import dot_product_mkl
    except ImportError:
        return None
    return dot_product_mkl


def streaming(matrix):
    """Reading CSR's values and indices once, on all cores. No CSR kernel can be quicker."""
    words = numpy.concatenate([matrix.data.view("int32"), matrix.indices])
    if jax.default_backend() != "cpu":
        return jitted(jnp.max, jnp.asarray(words))
    shares = numpy.array_split(words, os.cpu_count())
    return lambda: list(_THREADS.map(numpy.max, shares))


def measure(matrix, ratios, everything):
    rng, (m, n) = numpy.random.default_rng(0), matrix.shape
    shapes = n, m, (n, 16 * everything), (m, 16 * everything)
    x, y, X, Y = (rng.random(shape, matrix.dtype) for shape in shapes)
    A, on_cpu = first_result(matrix, x, ratios), jax.default_backend() == "cpu"
    arrays = {
        "ours": A,
        "BCOO": BCOO.from_scipy_sparse(matrix),
        "BCSR": BCSR.from_scipy_sparse(matrix),
    }

    def compare(name, f, operand, peers=(), host=None, rounds=9, **others):
        on_device = jnp.asarray(operand)
        contenders = {who: jitted(f, arrays[who], on_device) for who in ("ours", *peers)} | others
        if host is not None:
            contenders["SciPy"] = lambda: host @ operand
            if on_cpu and (product := mkl()):
                contenders["MKL"] = lambda: product(host, operand)
        times = race(contenders, rounds, wait=True)
        if "BCSR" in times:
            times[JAX] = min(times.pop("BCOO"), times.pop("BCSR"))
        ratios[name].append(report(name, times))

    def forward(a, v):
        return a @ v

    def backward(a, v):
        return a.T @ v

    rounds = 21 if everything else 5
    compare("A @ x", forward, x, ["BCOO", "BCSR"], matrix, rounds, streaming=streaming(matrix))
    if not everything:
        return
    compare("A.T @ y", backward, y, host=matrix.T)
    compare("Gradient", gradient, x, ["BCOO"])
    compare("A @ X", forward, X, host=matrix)
    compare("A.T @ Y", backward, Y, host=matrix.T)
    if on_cpu:
        with np.options(native=False):
            compare("A @ x, XLA kernels", forward, x, host=matrix)
            compare("A @ X, XLA kernels", forward, X, host=matrix, rounds=5)


def measure_sparse_product(kind, ratios):
    # A fifth of the size, since the product has many times the entries of its factors.
    left = matrices.build(kind, 400_000, "float32")
    right = left.T.tocsr()[:, :256] if kind is matrices.tomography else left
    ours = jitted(np.matmul, np.sparse.asarray(left), np.sparse.asarray(right))
    planning = seconds(ours)
    times = race({"ours": ours, "SciPy": lambda: left @ right}, 5, wait=True)
    ratios["A @ B"].append(report(f"A @ B, after {planning:.1f} s of planning", times))


def _each_matrix(entries, dtypes, everything):
    if jax.default_backend() == "gpu":
        jax.config.update("jax_bcoo_cusparse_lowering", True)
    elif not mkl():
        print("MKL is left out. To race it: pip install sparse_dot_mkl mkl")
    ratios = collections.defaultdict(list)
    for kind in matrices.KINDS:
        for dtype in dtypes:
            matrix = matrices.build(kind, entries, dtype)
            print(f"{kind.__name__}, {dtype}, {matrix.nnz:,} entries")
            with jax.enable_x64(dtype == "float64"):
                measure(matrix, ratios, everything)
            if everything and dtype == "float32":
                measure_sparse_product(kind, ratios)
    return ratios


def run():
    ratios = _each_matrix(2_000_000, ["float32", "float64"], everything=True)
    targets = {"A @ x": 0.55, "A.T @ y": 0.6, "A @ X": 0.25, "A.T @ Y": 0.45}
    for name, target in targets.items():
        summarize(name, ratios[name], "SciPy", target)
        for peer in "MKL", "streaming":
            summarize(name, ratios[name], peer)
    summarize("A @ x", ratios["A @ x"], JAX, 1 / 4)
    for name in "A @ x, XLA kernels", "A @ X, XLA kernels":
        summarize(name, ratios[name], "SciPy")
    summarize("Gradient of |A x|²", ratios["Gradient"], "BCOO", 1 / 5)
    summarize("Sparse A @ B", ratios["A @ B"], "SciPy", 1)
    seconds = ratios["first result"]
    print(f"First result: {min(seconds):.2f} to {max(seconds):.2f} s, target 0.5 s")


def run_large(dtype):
    ratios = _each_matrix(20_000_000, [dtype], everything=False)
    for peer in "SciPy", "MKL", JAX:
        summarize(f"A @ x, 20 million, {dtype}", ratios["A @ x"], peer)


def run_dropped_patterns():
    x = jnp.ones(2000)
    for count in range(1, 1001):
        A = np.sparse.eye(2000, k=count)
        jax.block_until_ready((2.0 * A) @ x)
        if count % 250 == 0:
            gc.collect()
            print(f"  after {count} patterns: {resident('VmRSS') / _MB:.0f} MB resident")
