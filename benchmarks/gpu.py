"""Products and solvers against the callers of cuSPARSE that are installed.

On a CPU the matrices are small, and the run only shows that each contender is right.
"""

import collections
import importlib.util
import time

import jax
import jax.numpy as jnp
import numpy
import pyamg.gallery
from jax.experimental.sparse import BCSR

import jnpdispatch as np
from jnpdispatch.scipy.sparse import linalg

from . import matrices
from .race import race, report, seconds, summarize

BEST, COLUMNS = "the fastest peer", 32
TARGETS = {
    "SparseArray": {"A @ x": 1, "A.T @ y": 1.2, "A @ X": 0.5, "sampled": 0.5},
    "DynamicArray": {"A @ x": 1.3, "A.T @ y": None, "A @ X": 0.7, "sampled": None},
}


def on_gpu():
    return jax.default_backend() == "gpu"


def installed(name):
    """A peer's module, if it is there and has a device to run on."""
    if importlib.util.find_spec(name) and (on_gpu() or name == "torch"):
        return importlib.import_module(name)
    return None


def jitted(f, *operands):
    compiled, given = jax.jit(lambda *given: f(*given)), jax.device_put(operands)
    return lambda: compiled(*given)


def ours(a, x, y, X, Y):
    return {
        "A @ x": jitted(np.matmul, a, x),
        "A.T @ y": jitted(lambda a, y: a.T @ y, a, y),
        "A @ X": jitted(np.matmul, a, X),
        "sampled": jitted(lambda a, Y, X: np.sparse.sampled_matmul(Y, X.T, a), a, Y, X),
    }


def with_bcsr(matrix, x, y, X, Y):
    a, transposed = (BCSR.from_scipy_sparse(m) for m in (matrix, matrix.T.tocsr()))
    pairs = {"A @ x": (a, x), "A.T @ y": (transposed, y), "A @ X": (a, X)}
    return {name: jitted(lambda a, v: a @ v, *pair) for name, pair in pairs.items()}


def waiting(calls, wait):
    return {name: lambda f=f: (f(), wait())[0] for name, f in calls.items()}


def with_cupy(matrix, *dense):
    if not (cupy := installed("cupy")):
        return {}
    from cupyx.scipy.sparse import csr_matrix

    a, transposed = csr_matrix(matrix), csr_matrix(matrix.T.tocsr())
    x, y, X, _ = map(cupy.asarray, dense)
    calls = {"A @ x": lambda: a @ x, "A.T @ y": lambda: transposed @ y, "A @ X": lambda: a @ X}
    return waiting(calls, cupy.cuda.Device().synchronize)


def with_torch(matrix, *dense):
    if not (torch := installed("torch")):
        return {}

    def moved(*arrays):
        return [torch.as_tensor(x, device="cuda" if on_gpu() else "cpu") for x in arrays]

    a, transposed = (
        torch.sparse_csr_tensor(*moved(m.indptr, m.indices, m.data), m.shape)
        for m in (matrix, matrix.T.tocsr())
    )
    x, y, X, Y = moved(*dense)
    calls = {
        "A @ x": lambda: a @ x,
        "A.T @ y": lambda: transposed @ y,
        "A @ X": lambda: a @ X,
        "sampled": lambda: torch.sparse.sampled_addmm(a, Y, X.T, beta=0),
    }
    return waiting(calls, torch.cuda.synchronize if on_gpu() else lambda: None)


def check(found, wanted):
    """Of a sampled product, only the first entries are compared."""
    values = getattr(found, "values", None)
    found = found if values is None else (values() if callable(values) else values)[: len(wanted)]
    found = found.cpu() if hasattr(found, "cpu") else getattr(found, "get", lambda: found)()
    numpy.testing.assert_allclose(found, wanted, atol=1e-4 * abs(wanted).max())


def measure(matrix, ratios):
    rng, (m, n) = numpy.random.default_rng(0), matrix.shape
    x, y, X, Y = dense = [rng.random(s, "float32") for s in (n, m, (n, COLUMNS), (m, COLUMNS))]
    rows, columns = (c[:10_000] for c in matrix.tocoo().coords)
    wanted = {"A @ x": matrix @ x, "A.T @ y": matrix.T @ y, "A @ X": matrix @ X}
    wanted["sampled"] = (Y[rows] * X[columns]).sum(1)
    makers = {"BCSR": with_bcsr, "CuPy": with_cupy, "PyTorch": with_torch}
    peers = {who: make(matrix, *dense) for who, make in makers.items()}
    for kind in np.SparseArray, np.sparse.DynamicArray:
        for name, call in ours(kind(matrix), *dense).items():
            first = seconds(call)
            contenders = {who: calls[name] for who, calls in peers.items() if name in calls}
            for f in call, *contenders.values():
                check(f(), wanted[name])
            times = race({"ours": call} | contenders, 5, wait=True)
            times |= {BEST: min(map(times.get, contenders))} if contenders else {}
            label = f"{kind.__name__}, {name} (first {first:.1f} s)"
            ratios[kind.__name__, name].append(report(label, times))


def run_solvers(side):
    matrix = pyamg.gallery.poisson((side,) * 3, format="csr")
    a, b = np.sparse.asarray(matrix), numpy.ones(side**3)
    calls = {
        "cg": lambda module, a, b: module.cg(a, b)[0],
        "minres": lambda module, a, b: module.minres(a, b)[0],
        "lsmr": lambda module, a, b: module.lsmr(a, b)[0],
        "eigsh": lambda module, a, _: module.eigsh(a, 6)[0],
    }
    for name, f in calls.items():
        contenders = {"ours": jitted(lambda a, b, f=f: f(linalg, a, b), a, b)}
        if cupy := installed("cupy"):
            import cupyx.scipy.sparse.linalg

            given = (
                cupyx.scipy.sparse.linalg,
                cupyx.scipy.sparse.csr_matrix(matrix),
                cupy.asarray(b),
            )
            peer = {"CuPy": lambda f=f, given=given: f(*given)}
            contenders |= waiting(peer, cupy.cuda.Device().synchronize)
        ratios = report(f"{name} on {side}³", race(contenders, 3, wait=True))
        summarize(name, [ratios], "CuPy", 1)


def run_multigrid(side):
    a = np.sparse.asarray(pyamg.gallery.poisson((side,) * 3, format="csr"))
    given, start = (a, jnp.ones(side**3), np.sparse.preconditioner(a, "amg")), time.perf_counter()
    solve = jax.jit(lambda a, b, m: linalg.cg(a, b, M=m)).lower(*given).compile()
    print(f"  multigrid CG on {side}³ compiles in {time.perf_counter() - start:.1f} s, target 5 s")
    assert solve(*given)[1] == 0


def run():
    jax.config.update("jax_bcoo_cusparse_lowering", on_gpu())
    print("Peers: BCSR", *filter(installed, ["cupy", "torch"]))
    ratios = collections.defaultdict(list)
    for kind in matrices.KINDS:
        matrix = matrices.build(kind, 20_000_000 if on_gpu() else 20_000, "float32")
        print(f"{kind.__name__}, {matrix.nnz:,} entries")
        measure(matrix, ratios)
    for (kind, name), found in ratios.items():
        summarize(f"{kind}, {name}", found, BEST, TARGETS[kind][name] if on_gpu() else None)
    with jax.enable_x64(True):
        run_solvers(64 if on_gpu() else 12)
        run_multigrid(128 if on_gpu() else 16)
