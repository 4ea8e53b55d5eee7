"""The loops against SciPy's routines, to the same accuracy, in float64 on about 50,000 unknowns."""

import gc
import os
import threading

import jax
import numpy
import scipy.sparse
import scipy.sparse.linalg as theirs

import jnpdispatch as np
from jnpdispatch.scipy.sparse import linalg

from .race import report, summarize
from .solves import best_of, poisson, residual

TOLERANCE = 1e-8
GRIDS = {"223²": (220, 227), "37³": (36, 37, 38)}


def variants(make):
    """Each grid's matrix as it is, and with its rows and columns shuffled."""
    for label, shape in GRIDS.items():
        matrix = make(poisson(shape)[0]).tocsr()
        rng = numpy.random.default_rng(0)
        columns = rng.permutation(matrix.shape[1])
        rows = columns if matrix.shape[0] == len(columns) else rng.permutation(matrix.shape[0])
        b = rng.standard_normal(matrix.shape[0])
        yield label, matrix, b
        yield f"{label}, shuffled", matrix[rows][:, columns].sorted_indices(), b


def race_loop(label, ours, scipys, matrix, b, check):
    A, jitted, sides = np.sparse.asarray(matrix), jax.jit(ours), np.asarray(b)
    jax.block_until_ready(jitted(A, sides))
    contenders = {"ours": lambda: jitted(A, sides), "SciPy": scipys}
    return report(label, best_of(contenders, 3, check))


def steps_to_tolerance(matrix, b):
    """SciPy's ``minres`` stops by another test, so it is told how many steps to take."""
    errors = []

    def note(x):
        errors.append(residual(matrix, x, b))
        if errors[-1] <= TOLERANCE:
            raise StopIteration

    try:
        theirs.minres(matrix, b, rtol=0, callback=note)
    except StopIteration:
        return len(errors)
    raise AssertionError("SciPy's minres does not reach the tolerance")


def race_minres(label, matrix, b):
    steps = steps_to_tolerance(matrix, b)
    return race_loop(
        f"minres on {label}",
        lambda A, b: linalg.minres(A, b, rtol=TOLERANCE)[0],
        lambda: theirs.minres(matrix, b, rtol=0, maxiter=steps)[0],
        *(matrix, b, lambda x: residual(matrix, x, b) <= 1.01 * TOLERANCE),
    )


def race_gmres(label, matrix, b):
    return race_loop(
        f"gmres on {label}",
        lambda A, b: linalg.gmres(A, b, rtol=TOLERANCE)[0],
        lambda: theirs.gmres(matrix, b, rtol=TOLERANCE)[0],
        *(matrix, b, lambda x: residual(matrix, x, b) <= 1.01 * TOLERANCE),
    )


def race_lsmr(label, matrix, b):
    options = {"atol": TOLERANCE, "btol": TOLERANCE}
    slope = numpy.linalg.norm(matrix.T @ (b - matrix @ theirs.lsmr(matrix, b, **options)[0]))
    return race_loop(
        f"lsmr on {label}",
        lambda A, b: linalg.lsmr(A, b, **options)[0],
        lambda: theirs.lsmr(matrix, b, **options)[0],
        *(matrix, b, lambda x: numpy.linalg.norm(matrix.T @ (b - matrix @ x)) <= 1.1 * slope),
    )


def race_eigsh(label, matrix, b):
    def check(pairs):
        w, v = map(numpy.asarray, pairs)
        return (numpy.linalg.norm(matrix @ v - v * w, axis=0) <= 1.1 * TOLERANCE * w).all()

    return race_loop(
        f"eigsh on {label}",
        lambda A, b: linalg.eigsh(A, 4, which="LA", v0=b, tol=TOLERANCE),
        lambda: theirs.eigsh(matrix, 4, which="LA", v0=b, tol=TOLERANCE),
        *(matrix, b, check),
    )


def shifted(matrix):
    """In two dimensions it is then indefinite."""
    return matrix - 0.002 * scipy.sparse.eye_array(matrix.shape[0])


def convected(matrix):
    """An implicit step of convection and diffusion, which is not symmetric."""
    upwind = scipy.sparse.diags_array([-0.5, 0.55], offsets=[-1, 0], shape=matrix.shape)
    return matrix + upwind


def regularised(matrix):
    return scipy.sparse.vstack([matrix, 0.2 * scipy.sparse.eye_array(matrix.shape[0])])


def run():
    races = {
        "minres": (race_minres, shifted, 0.7),
        "gmres": (race_gmres, convected, 0.5),
        "lsmr": (race_lsmr, regularised, 0.7),
        "eigsh": (race_eigsh, lambda matrix: matrix, 1),
    }
    with jax.enable_x64(True):
        for name, (race, make, target) in races.items():
            summarize(f"jitted {name}", [race(*x) for x in variants(make)], "SciPy", target)


def usage():
    """Resident megabytes, and threads, native ones too. It reads Linux's ``/proc``."""
    gc.collect()
    with open("/proc/self/statm") as statm:
        pages = int(statm.read().split()[1])
    threads = max(len(os.listdir("/proc/self/task")), threading.active_count())
    return pages * os.sysconf("SC_PAGESIZE") / 2**20, threads


def run_repeats():
    """Eager solves with new values each time. Every other one fails."""
    matrix, b = poisson((30, 30))
    A, b = np.sparse.asarray(matrix), np.asarray(b)
    M = np.sparse.preconditioner(A, "amg")

    def weighed(t):
        weights = np.full(900, t)
        return np.LinearMap(lambda x: weights * (A @ x), 900)

    calls = {
        "minres of a new map": lambda t, fails: linalg.minres(
            weighed(t), b, maxiter=1 if fails else 999
        ),
        "cg with a refreshed M": lambda t, fails: linalg.cg(
            t * A, b, M=M.refresh(t * A), maxiter=1 if fails else 99
        ),
        "np.linalg.solve": lambda t, fails: np.linalg.solve((0.0 if fails else t) * A, b),
        "slogdet": lambda t, fails: np.linalg.slogdet((0.0 if fails else t) * A),
    }
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.extend(
            [event] * event.endswith("backend_compile_duration")
        )
    )
    for label, call in calls.items():
        for i in range(2100):
            if i == 100:
                before, compiled[:] = usage(), []
            jax.block_until_ready(call(1 + i / 999, i % 2))
        memory, threads = numpy.subtract(usage(), before)
        print(
            f"  2,000 of {label:26} {memory:+.1f} MB, {threads:+.0f} threads, "
            f"{len(compiled)} compilations"
        )
