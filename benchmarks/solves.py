"""Direct solves and multigrid, on Poisson matrices in float64."""

import functools
import importlib.util
import itertools
import math

import jax
import numpy
import pyamg
import scipy.sparse
import scipy.sparse.linalg
from jax.scipy.sparse.linalg import cg

import jnpdispatch as np
from jnpdispatch.containers.sparse.linalg import factors
from jnpdispatch.containers.sparse.linalg.factorisers import PACKAGES

from .race import race, report, seconds, summarize

TOLERANCE = 1e-8
INSTALLED = [method for method, package in PACKAGES.items() if importlib.util.find_spec(package)]


def poisson(shape):
    matrix = scipy.sparse.csr_array(pyamg.gallery.poisson(shape, format="csr"))
    return matrix, numpy.random.default_rng(0).standard_normal(math.prod(shape))


def residual(matrix, x, b):
    return numpy.linalg.norm(matrix @ numpy.asarray(x) - b) / numpy.linalg.norm(b)


def best_of(contenders, rounds, check=lambda _: True):
    """For calls that take seconds, which ``race`` would repeat too often."""
    times, results = {name: [] for name in contenders}, []
    for _, (name, f) in itertools.product(range(rounds), contenders.items()):
        times[name].append(seconds(lambda f=f: results.append(jax.block_until_ready(f()))))
        assert check(results.pop()), name
    return {name: min(found) for name, found in times.items()}


def run_direct(label, shape, speedup):
    matrix, b = poisson(shape)
    scales = itertools.count(2)
    timed = functools.partial(best_of, check=lambda x: residual(matrix, x, b) < 1e-10)

    def afresh():
        factors._known.clear()  # every ordering, and the way to all factors
        return np.sparse.asarray(matrix)

    def refactor(solver):
        scale = next(scales)
        return solver.refactor(scale * matrix.data)(scale * b)

    contenders = {
        "ours": lambda: np.linalg.solve(afresh(), b),
        "spsolve": lambda: scipy.sparse.linalg.spsolve(matrix, b, use_umfpack=False),
    }
    times = timed(contenders, 2)
    ratios = report(f"{label}: np.linalg.solve", times)
    for method in INSTALLED:
        solver = np.sparse.factorize(afresh(), "pos", method=method)
        rows = {"refactor": functools.partial(refactor, solver)}
        if method != "superlu":
            rows["factorize"] = lambda m=method: np.sparse.factorize(afresh(), "pos", method=m)(b)
        for name, time in timed(rows, 1).items():
            report(f"{label}: {name}, {method}", times | {"ours": time})
    summarize(f"solve on {label}", [ratios], "spsolve", 1 / speedup)


def run_multigrid():
    matrix, b = poisson((70, 70, 70))
    A, built = np.sparse.asarray(matrix), {}
    builders = {
        "ours": lambda: built.update(ours=np.sparse.preconditioner(A, "amg")),
        "PyAMG": lambda: built.update(theirs=pyamg.smoothed_aggregation_solver(matrix)),
    }
    report("70³: multigrid set-up", best_of(builders, 2))
    ours = jax.jit(lambda A, M, b: cg(lambda v: A @ v, b, tol=TOLERANCE, M=M)[0])
    contenders = {
        "ours": functools.partial(ours, A, built["ours"], np.asarray(b)),
        "PyAMG": lambda: built["theirs"].solve(b, tol=TOLERANCE, accel="cg"),
    }
    residuals = {name: residual(matrix, f(), b) for name, f in contenders.items()}
    assert max(residuals.values()) <= TOLERANCE, residuals
    ratios = report("70³: multigrid CG", race(contenders, 3, wait=True))
    print(f"    residuals: {', '.join(f'{name} {r:.1e}' for name, r in residuals.items())}")
    summarize("multigrid CG on 70³", [ratios], "PyAMG", 1 / 1.5)


def run():
    with jax.enable_x64(True):
        run_direct("400²", (400, 400), 1.4)
        run_direct("30³", (30, 30, 30), 2.5)
        run_multigrid()
