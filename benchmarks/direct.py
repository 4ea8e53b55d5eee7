"""Sparse direct solves against SuperLU, Pardiso, CHOLMOD and rslab, in float64.

Each contender is timed by itself. Ours includes its check, and a peer's analysis is not counted.
"""

import copy
import gc
import importlib.util
import resource
import subprocess
import sys
import time

import jax
import numpy
import scipy.sparse
from scipy.sparse.linalg import splu

import jnpdispatch as np
from jnpdispatch._solvers.direct import kernel

from .compiling import compile_time
from .loops import usage
from .race import report, seconds, summarize
from .systems import SYSTEMS, band, poisson, random_tree

_SPINNING, _LEAST_SECONDS = 0.3, 0.3


def timed(contenders, check=lambda _: True):
    """The least time of each, once the threads of the one before have stopped spinning."""
    found = {}
    for name, f in contenders.items():
        time.sleep(_SPINNING)
        results = []
        times = [seconds(lambda f=f, results=results: results.append(jax.block_until_ready(f())))]
        if not check(results.pop()):
            assert name != "ours"
            print(f"    {name} is left out: its solution is not accurate")
            continue
        while sum(times[1:]) < _LEAST_SECONDS and times[0] < 3 * _LEAST_SECONDS:
            times.append(seconds(f))
        found[name] = min(times)
    return found


def is_symmetric(matrix):
    return abs(matrix - matrix.T).max() <= 1e-14 * abs(matrix).max()


def is_definite(matrix):
    """Among these systems."""
    return matrix.dtype == float and is_symmetric(matrix) and matrix.diagonal().all()


def by_pardiso(matrix, b):
    import pypardiso

    if matrix.dtype != float:  # pypardiso has no complex values
        return None
    solver = copy.copy(pypardiso.ps)
    solver.pt, solver.iparm = numpy.zeros_like(solver.pt), numpy.zeros_like(solver.iparm)
    if is_symmetric(matrix):
        solver.set_matrix_type(2 if is_definite(matrix) else -2)
        matrix = scipy.sparse.triu(matrix, format="csr") + 1e-300 * scipy.sparse.eye_array(len(b))
    solver.set_phase(11)
    solver._call_pardiso(matrix, b)
    solver.set_phase(23)
    return lambda: solver._call_pardiso(matrix, b)


def by_cholmod(matrix, b):
    import cvxopt.cholmod

    if not is_definite(matrix):
        return None
    lower = scipy.sparse.tril(matrix)
    entries = lower.data, *(axis.astype(int) for axis in lower.coords)
    converted = cvxopt.spmatrix(*map(cvxopt.matrix, entries), matrix.shape)
    factor = cvxopt.cholmod.symbolic(converted)

    def solve():
        cvxopt.cholmod.numeric(converted, factor)
        cvxopt.cholmod.solve(factor, x := cvxopt.matrix(b))
        return numpy.ravel(x)

    return solve


def by_rslab(matrix, b):
    import rslab

    columns = matrix.tocsc()
    analysis = rslab.analyze(columns)
    return lambda: analysis.factor(columns.data).solve(b)


PEERS = {
    "Pardiso": ("pypardiso", by_pardiso),
    "CHOLMOD": ("cvxopt", by_cholmod),
    "rslab": ("rslab", by_rslab),
}


def race_system(label, matrix):
    """The ratios for new values, for a first solve, and for kept factors."""
    b = numpy.random.default_rng(0).standard_normal(matrix.shape[0]).astype(matrix.dtype)
    columns, sides, jitted = matrix.tocsc(), np.asarray(b), jax.jit(np.linalg.solve)

    def check(x):
        return abs(matrix @ numpy.asarray(x) - b).max() <= 1e-9 * abs(matrix).max() * abs(x).max()

    def first_solve():
        kernel._of_pattern.clear()
        return np.linalg.solve(np.sparse.asarray(matrix), b)

    first = timed({"ours": first_solve, "splu": lambda: splu(columns).solve(b)}, check)
    A = np.sparse.asarray(matrix)
    jitted(A, sides)
    peers = {
        name: solve
        for name, (package, make) in PEERS.items()
        if importlib.util.find_spec(package) and (solve := make(matrix, b))
    }
    again = timed({"ours": lambda: jitted(A, sides)} | peers, check) | {"splu": first["splu"]}
    again["the best peer"] = min(time for name, time in again.items() if name != "ours")
    solver, lu, apply = np.sparse.factorize(A), splu(columns), jax.jit(np.sparse.Solver.solve)
    kept = timed({"ours": lambda: apply(solver, sides), "splu": lambda: lu.solve(b)}, check)
    print(f"  {label}: {len(b):,} unknowns")
    times = {"new values": again, "first solve": first, "kept factors": kept}
    return [report(f"  {work}", found) for work, found in times.items()], len(b)


def run_systems(names=SYSTEMS):
    found = [race_system(name, SYSTEMS[name]()) for name in names]
    again, _, kept = zip(*(ratios for ratios, _ in found), strict=True)
    summarize("new values and a solve", again, "the best peer", 0.8)
    summarize("new values and a solve", again, "splu", 0.1)
    summarize("a first solve", [ratios[1] for ratios, n in found if n >= 10_000], "splu", 0.6)
    summarize("a solve with kept factors", kept, "splu", 0.5)


def run_small():
    rng, matrix = numpy.random.default_rng(0), poisson(5, 10)
    values, b = matrix.data * rng.uniform(0.95, 1.05, (1000, matrix.nnz)), numpy.ones(50)
    A, each = np.sparse.asarray(matrix), [matrix.copy() for _ in values]
    for one, own in zip(each, values, strict=True):
        one.data = own
    each, values = [one.tocsc() for one in each], np.asarray(values)
    batched = jax.jit(jax.vmap(lambda own: np.linalg.solve(A.with_values(own), b)))
    contenders = {
        "ours": lambda: batched(values),
        "a loop": lambda: [splu(x).solve(b) for x in each],
    }
    batched(values)
    summarize("vmap", [report("1,000 systems of 50", timed(contenders))], "a loop", 0.2)

    matrix = (scipy.sparse.eye_array(500) + 0.001 * poisson(20, 25)).tocsc()
    lu, start = splu(matrix), rng.random(500)

    @jax.jit
    def march(solver, x):
        return jax.lax.scan(lambda x, _: (solver(x), None), x, length=1000)[0]

    def loop(x=start):
        for _ in range(1000):
            x = lu.solve(x)
        return x

    march(solver := np.sparse.factorize(matrix), start)
    times = timed({"ours": lambda: march(solver, start), "a loop": loop})
    summarize("scan", [report("1,000 steps with 500 unknowns", times)], "a loop", 1)

    matrix = poisson(200, 200)
    solver, lu, sides = np.sparse.factorize(matrix), splu(matrix.tocsc()), rng.random((40_000, 64))
    report(
        "64 columns on 200²",
        timed({"ours": lambda: solver(sides), "splu": lambda: lu.solve(sides)}),
    )


def run_determinants():
    def log(A):
        return np.linalg.slogdet(A).logabsdet

    for side in 100, 400:
        A = np.sparse.asarray(poisson(side, side))
        value, gradient = (jax.jit(f).lower(A).compile() for f in (log, jax.value_and_grad(log)))
        times = timed(
            {"ours": lambda f=gradient, A=A: f(A), "its value": lambda f=value, A=A: f(A)}
        )
        label = f"the gradient of slogdet, {side}²"
        summarize(label, [report(label, times)], "its value", 4)


def run_resources():
    for side in 30, 100, 500:
        A, b = np.sparse.asarray(poisson(side, side)), np.ones(side**2)
        np.sparse.factorize(A)  # which makes the plan
        times = (
            compile_time(f, A, b)
            for f in (np.linalg.solve, jax.grad(lambda A, b: np.linalg.solve(A, b).sum()))
        )
        print("  compiling on {}²: {:.2f} s, and with the gradient {:.2f} s".format(side, *times))

    A, b, jitted = np.sparse.asarray(poisson(60, 60)), np.ones(3600), jax.jit(np.linalg.solve)
    for i in range(2100):
        if i == 100:
            before = usage()[0]
        jax.block_until_ready(
            np.sparse.factorize((1 + i) * A)(b) if i % 2 else jitted((1 + i) * A, b)
        )
    print(f"  2,000 factorisations: {usage()[0] - before:+.1f} MB")

    gc.collect()
    script = (
        "import jax, jnpdispatch as np; from benchmarks.systems import poisson;"
        "jax.config.update('jax_enable_x64', True); A = np.sparse.asarray(poisson(64, 64, 64));"
        "assert np.isfinite(jax.jit(np.linalg.solve)(A, np.ones(64**3))).all()"
    )
    taken = seconds(lambda: subprocess.run([sys.executable, "-c", script], check=True) and None)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9  # Linux counts KiB
    print(f"  Poisson on 64³, a whole process: {taken:.0f} s and {peak:.2f} GB, target 3 GB")


def run():
    with jax.enable_x64(True):
        run_systems()
        race_system("tridiagonal", band(10_000, 1))
        race_system("a random tree", random_tree(100_000))
        run_small()
        run_determinants()
        run_resources()
