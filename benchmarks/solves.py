"""Multigrid, CG and eigenvalues, on Poisson matrices in float64."""

import functools
import itertools
import math
import time

import jax
import numpy
import pyamg
import scipy.sparse
import scipy.sparse.linalg
from jax.scipy.sparse.linalg import cg

import jnpdispatch as np
from jnpdispatch.scipy import sparse

from .race import race, report, seconds, summarize

TOLERANCE = 1e-8
_SPINNING = 0.5  # seconds


def poisson(shape):
    matrix = scipy.sparse.csr_array(pyamg.gallery.poisson(shape, format="csr"))
    return matrix, numpy.random.default_rng(0).standard_normal(math.prod(shape))


def residual(matrix, x, b):
    return numpy.linalg.norm(matrix @ numpy.asarray(x) - b) / numpy.linalg.norm(b)


def best_of(contenders, rounds, check=lambda _: True):
    """For calls that take long, which ``race`` would repeat too often.

    Each is timed by itself, since the idle threads of a BLAS spin for a while and take a core.
    """
    times, results = {name: [] for name in contenders}, []
    for name, f in contenders.items():
        time.sleep(_SPINNING)
        for _ in range(rounds):
            times[name].append(seconds(lambda f=f: results.append(jax.block_until_ready(f()))))
        assert all(map(check, results)), name
        results.clear()
    return {name: min(found) for name, found in times.items()}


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
        run_multigrid()


def race_spellings(label, f, matrix, *vectors):
    """``f(linalg, A, ...)`` with SciPy's module and with ours: the eager and the jitted ratio."""
    A, theirs = sparse.csr_array(matrix), functools.partial(f, scipy.sparse.linalg)
    ours = functools.partial(f, sparse.linalg)
    jitted = jax.jit(ours)
    wanted = theirs(matrix, *vectors)
    for found in ours(A, *vectors), jitted(A, *vectors):
        numpy.testing.assert_allclose(found, wanted, atol=1e-6 * abs(wanted).max())
    scales = itertools.count(2)  # so that no factors are found again
    contenders = {
        "eager": lambda: ours(next(scales) * A, *vectors),
        "jit": lambda: jitted(next(scales) * A, *vectors),
        "SciPy": lambda: theirs(next(scales) * matrix, *vectors),
    }
    times = race(contenders, 5, wait=True)
    return [
        report(f"{label}, {how}", {"ours": times[how], "SciPy": times["SciPy"]})
        for how in ("eager", "jit")
    ]


def run_iterations():
    calls = {
        "cg": lambda linalg, A, b: linalg.cg(A, b, rtol=TOLERANCE)[0],
        "eigsh with sigma": lambda linalg, A, b: linalg.eigsh(A, 6, sigma=0, v0=b)[0],
    }
    shapes = {
        "cg": [(100, 101), (400, 401), (70, 71, 72)],
        "eigsh with sigma": [(200, 203), (20, 21, 23)],
    }
    with jax.enable_x64(True):
        for name, f in calls.items():
            found = [race_spellings(f"{name} on {x}", f, *poisson(x)) for x in shapes[name]]
            for how, ratios in zip(("eager", "jit"), zip(*found, strict=True), strict=True):
                summarize(f"{name}, {how}", ratios, "SciPy", 1)
            matrix, b = poisson(shapes[name][1])
            order = numpy.random.default_rng(0).permutation(len(b))
            race_spellings(f"{name}, shuffled", f, matrix[order][:, order].sorted_indices(), b)
