"""Sparse products, jitted with the matrix as an argument."""

import collections
import contextlib
import gc
import math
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
from .race import race, report, seconds, summarize, temporaries

_MB = 2**20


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


def first_result(matrix, x):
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


def measure(matrix, ratios, everything):
    rng, (m, n) = numpy.random.default_rng(0), matrix.shape
    x, y, X = (rng.random(shape, matrix.dtype) for shape in (n, m, (n, 16 * everything)))
    on_device = jnp.asarray(x)
    A = first_result(matrix, x)
    arrays = {
        "ours": A,
        "BCOO": BCOO.from_scipy_sparse(matrix),
        "BCSR": BCSR.from_scipy_sparse(matrix),
    }

    def compare(name, f, operand, peers, scipy=None, rounds=9):
        contenders = {who: jitted(f, arrays[who], operand) for who in ("ours", *peers)}
        times = race(contenders | ({"SciPy": scipy} if scipy else {}), rounds, wait=True)
        if "BCSR" in times:
            times["the better of BCOO, BCSR"] = min(times.pop("BCOO"), times.pop("BCSR"))
        ratios[name].append(report(name, times))

    compare(
        "A @ x",
        lambda a, v: a @ v,
        on_device,
        ["BCOO", "BCSR"],
        lambda: matrix @ x,
        21 if everything else 5,
    )
    if not everything:
        return
    compare("A.T @ y", lambda a, v: a.T @ v, jnp.asarray(y), [], lambda: matrix.T @ y)
    compare("Gradient", gradient, on_device, ["BCOO"])
    compare("A @ X, 16 columns", lambda a, v: a @ v, jnp.asarray(X), [], lambda: matrix @ X, 5)
    if matrix.dtype == "float32":
        wide = jax.ShapeDtypeStruct((n, 200), matrix.dtype)
        operands = A.nbytes + (m + n) * 200 * matrix.dtype.itemsize
        print(
            f"  200 columns: temporaries {temporaries(np.matmul, A, wide) / operands:.2f}x the "
            "operands and result"
        )


def measure_sparse_product(kind, ratios):
    # A fifth of the size, since the product has many times the entries of its factors.
    left = matrices.build(kind, 400_000, "float32")
    right = left.T.tocsr()[:, :256] if kind is matrices.tomography else left
    ours = jitted(np.matmul, np.sparse.asarray(left), np.sparse.asarray(right))
    planning = seconds(ours)
    times = race({"ours": ours, "SciPy": lambda: left @ right}, 5, wait=True)
    ratios["A @ B"].append(report(f"A @ B, after {planning:.1f} s of planning", times))


def _each_matrix(entries, dtypes, everything):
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
    summarize("A @ x", ratios["A @ x"], "SciPy", 1)
    summarize("A @ x", ratios["A @ x"], "the better of BCOO, BCSR", 1 / 4)
    summarize("A.T @ y", ratios["A.T @ y"], "SciPy")
    summarize("A @ X, 16 columns", ratios["A @ X, 16 columns"], "SciPy", 1)
    summarize("Gradient of |A x|²", ratios["Gradient"], "BCOO", 1 / 5)
    summarize("Sparse A @ B", ratios["A @ B"], "SciPy", 1)


def run_large(dtype):
    ratios = _each_matrix(20_000_000, [dtype], everything=False)
    for peer in "SciPy", "the better of BCOO, BCSR":
        summarize(f"A @ x, 20 million, {dtype}", ratios["A @ x"], peer)


def run_dropped_patterns():
    x = jnp.ones(2000)
    for count in range(1, 1001):
        A = np.sparse.eye(2000, k=count)
        jax.block_until_ready((2.0 * A) @ x)
        if count % 250 == 0:
            gc.collect()
            print(f"  after {count} patterns: {resident('VmRSS') / _MB:.0f} MB resident")
