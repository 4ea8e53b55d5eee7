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
_TARGETED = [
    "from_coo",
    "A + B",
    "A.sum()",
    "A.sum(axis=0)",
    "A.sum(axis=1)",
    "A.T, with its entries in order",
    "A[rows], 70% of them",
    "A[:, columns], the same",
    "A[a:b]",
    "A[:, a:b]",
]
_REPEATS = 40  # after which a call has been compiled


def script(build, triplets, x, rows):
    """Yields each step's name and result. It is the same text for both libraries.

    Each step has a matrix of its own, so none gains from what another has found out.
    """
    yield "from_coo", build(*triplets[0])
    steps = {
        "A + B": lambda A: A + B,
        "A.sum()": lambda A: A.sum(),
        "A.sum(axis=0)": lambda A: A.sum(axis=0),
        "A.sum(axis=1)": lambda A: A.sum(axis=1),
        "A.T, with its entries in order": lambda A: in_order(A.T),
        "A[rows], 70% of them": lambda A: A[rows],
        "A[:, columns], the same": lambda A: A[:, rows],
        "A[a:b]": lambda A: A[len(x) // 4 : len(x) // 2],
        "A[:, a:b]": lambda A: A[:, len(x) // 4 : len(x) // 2],
        "abs(2 * A)": lambda A: abs(2 * A),
        "A.diagonal()": lambda A: A.diagonal(),
        "A @ x": lambda A: A @ x,
        "A.T @ x": lambda A: A.T @ x,
        "A @ B": lambda A: A @ B,
    }
    for name, step in steps.items():
        A, B = (build(*given) for given in triplets)
        yield None, None
        yield name, step(A)


def in_order(transposed):
    """Both libraries put this off."""
    if isinstance(transposed, np.SparseArray):
        transposed._upright()
        return transposed
    return transposed.tocsr()


def with_scipy(values, coords, shape):
    return scipy.sparse.csr_array((values, coords), shape=shape)


def fresh_input(entries, rng):
    """A new size and pattern each time, with five entries in a row."""
    n = int(entries / 5 * rng.uniform(0.95, 1.05))
    triplets = [
        (rng.random(5 * n, "float32"), tuple(rng.integers(n, size=(2, 5 * n))), (n, n))
        for _ in range(2)
    ]
    return triplets, rng.random(n, "float32"), numpy.flatnonzero(rng.random(n) < 0.7)


def timed(steps):
    times, results, start = {}, [], time.perf_counter()
    for name, result in steps:
        if name:
            results.append(getattr(result, "block_until_ready", lambda x=result: x)())
            times[name] = time.perf_counter() - start
        start = time.perf_counter()
    return times, results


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
    medians = {
        step: {who: statistics.median(t[step] for t in found) for who, found in times.items()}
        for step in times["ours"][0]
    }
    ratios = {step: report(step, found) for step, found in medians.items()}
    if entries < 100_000:
        whole = {who: sum(medians[step][who] for step in _TARGETED) for who in builders}
        ratios = report("construction, sums, transposes, selections", whole)
        summarize(f"Eager script, {entries:,} entries", [ratios], "SciPy", target)
    else:
        worst = max((ratios[step] for step in _TARGETED), key=lambda ratio: ratio["SciPy"])
        summarize(f"Slowest such step, {entries:,} entries", [worst], "SciPy", target)


def analysis(sparse, values, coords, shape):
    """Filters, normalises, indexes and multiplies, as a script written for SciPy does."""
    A = sparse.csr_array((values, coords), shape=shape)
    A.data[A.data < 0.1] = 0
    A.eliminate_zeros()
    A = A[A.sum(axis=1) > 0.5][:, A.count_nonzero(axis=0) > 1]
    A = sparse.diags_array(1 / (A.sum(axis=1) + 1)) @ A
    similar = (A @ A.T).tocsr()
    x = numpy.ones(A.shape[0])
    for _ in range(10):
        x += 0.1 * (similar @ x)
    rows = [similar[[i]].max() for i in range(20)]
    return numpy.array([x.sum(), *rows, *(similar[i, i] for i in range(50))])


def run_spelling(entries):
    (given, _), _, _ = fresh_input(entries, numpy.random.default_rng(0))
    contenders = {
        "ours": lambda: analysis(np.scipy.sparse, *given),
        "SciPy": lambda: analysis(scipy.sparse, *given),
    }
    with compilations() as compiled:
        assert (contenders["ours"]() == contenders["SciPy"]()).all()
        ratios = report(f"{entries:,} entries, {len(compiled)} compilations", race(contenders))
    summarize(f"SciPy's spelling, {entries:,} entries", [ratios], "SciPy", 1.15)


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
    run_spelling(10_000)
    run_spelling(500_000)
    run_repeated(10_000)
    run_repeated(500_000)
