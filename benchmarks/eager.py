"""A notebook's script on matrices that were never seen, with no ``jit``."""

import collections
import statistics
import time

import jax
import numpy
import scipy.sparse

import jnpdispatch as np
from tests.helpers import compilations

from .race import race, report, summarize

_WARM_UPS = 3
_REPEATS = 40  # after which a call has been compiled


def script(build, triplets, x, rows):
    """Yields each step's name and result. It is the same text for both libraries."""
    A, B = (build(*given) for given in triplets)
    yield "from_coo, twice", A
    yield "abs(2 * A - A.T)", (C := abs(2 * A - A.T))
    yield "A @ B", A @ B
    yield "A[rows]", A[rows]
    yield "C[:, a:b]", C[:, len(x) // 4 : len(x) // 2]
    yield "three sums", (C.sum(), C.sum(axis=0), C.sum(axis=1))
    yield "diagonal", C.diagonal()
    yield "A @ x, A.T @ x, C @ x", (A @ x, A.T @ x, C @ x)


def with_scipy(values, coords, shape):
    return scipy.sparse.csr_array((values, coords), shape=shape)


def fresh_input(entries, rng):
    """A new size and pattern each time, with ten entries in a row."""
    n = int(entries / 10 * rng.uniform(0.95, 1.05))
    triplets = [
        (rng.random(10 * n, "float32"), tuple(rng.integers(n, size=(2, 10 * n))), (n, n))
        for _ in range(2)
    ]
    return triplets, rng.random(n, "float32"), rng.integers(n, size=n // 10)


def timed(steps):
    times, results, start = {}, [], time.perf_counter()
    for name, result in steps:
        for x in result if isinstance(result, tuple) else [result]:
            results.append(getattr(x, "block_until_ready", lambda x=x: x)())
        times[name], start = time.perf_counter() - start, time.perf_counter()
    return times | {"the whole script": sum(times.values())}, results


def run_script(entries, rounds, target):
    rng, times = numpy.random.default_rng(entries), collections.defaultdict(list)
    builders = {"ours": np.sparse.from_coo, "SciPy": with_scipy}
    for _ in range(_WARM_UPS):
        timed(script(np.sparse.from_coo, *fresh_input(entries, rng)))
    with compilations() as compiled:
        for turn in range(rounds):
            given, results = fresh_input(entries, rng), {}
            for who in list(builders)[:: -1 if turn % 2 else 1]:
                taken, results[who] = timed(script(builders[who], *given))
                times[who].append(taken)
    for ours, theirs in zip(results["ours"], results["SciPy"], strict=True):
        ours = ours.to_scipy() if isinstance(ours, np.SparseArray) else numpy.asarray(ours)
        assert abs(ours - theirs).max() <= 1e-4 * abs(theirs).max()
    print(f"{entries:,} entries: {len(compiled)} compilations in {rounds} new matrices")
    for step in times["ours"][0]:
        medians = {who: statistics.median(t[step] for t in found) for who, found in times.items()}
        ratios = report(step, medians)
    summarize(f"Eager script, {entries:,} entries", [ratios], "SciPy", target)


def run_repeated(entries):
    (given, _), x, _ = fresh_input(entries, numpy.random.default_rng(0))
    A, matrix, on_device = np.sparse.from_coo(*given), with_scipy(*given), jax.device_put(x)
    calls = {
        "A @ x": lambda a, v: a @ v,
        "2 * A": lambda a, v: 2 * a,
        "A.sum(1)": lambda a, v: a.sum(1),
    }
    print(f"{entries:,} entries, the same call again and again")
    for name, f in calls.items():
        for _ in range(_REPEATS):
            f(A, on_device)
        contenders = {"ours": lambda f=f: f(A, on_device), "SciPy": lambda f=f: f(matrix, x)}
        report(name, race(contenders, wait=True))


def run():
    run_script(10_000, 41, 6)
    run_script(500_000, 9, 3)
    run_repeated(10_000)
    run_repeated(500_000)
