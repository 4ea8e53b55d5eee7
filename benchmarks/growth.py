"""How compile time grows with the diagonals, and ``A @ B`` with the entries."""

import time
import tracemalloc

import jax
import numpy
import scipy.sparse

import jnpdispatch as np

from . import matrices
from .race import race, spell
from .sparse import forget_programs, jitted


def banded_gradient(diagonals, n=20_000):
    A = np.sparse.diags([1.0] * diagonals, numpy.arange(diagonals) - diagonals // 2, (n, n))
    x = numpy.ones(n, "float32")
    gradient = jax.jit(jax.grad(lambda a, v: np.sum((a @ v) ** 2), (0, 1)))
    jax.tree.leaves(A)  # the layout is not part of compiling
    start = time.perf_counter()
    gradient.lower(A, x).compile()
    return time.perf_counter() - start


def blocks(entries, width=50):
    """Dense blocks, whose product has fifty scalar products for each entry."""
    count = entries // width**2
    return scipy.sparse.kron(scipy.sparse.eye_array(count), numpy.ones((width, width)), "csr")


def squared(matrix):
    return (matrix @ matrix).nnz


def sparse_product(matrix):
    A = np.sparse.asarray(matrix)
    tracemalloc.start()  # it sees NumPy's arrays
    entries = (A @ A).nnz + 2 * A.nnz
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    fresh = {"ours": lambda: squared(np.sparse.asarray(matrix)), "SciPy": lambda: squared(matrix)}
    eager = race(fresh, 3)
    forget_programs()
    start = time.perf_counter()
    jax.block_until_ready((product := jitted(np.matmul, A, A))())
    first, later = time.perf_counter() - start, race({"ours": product}, 3, wait=True)["ours"]
    print(
        f"  {A.nnz:>9,} entries: eager {spell(eager['ours'])}, SciPy {spell(eager['SciPy'])}; "
        f"jitted {spell(first)}, then {spell(later)}; NumPy's peak {peak / entries:.0f} bytes per "
        "entry of operands and result"
    )


def run():
    print("Compiling the gradient of a banded product, in both operands. Target: 1 s")
    banded_gradient(1)  # the first compilation starts XLA
    for diagonals in 3, 27, 127:
        seconds = banded_gradient(diagonals)
        with np.options(native=False):
            in_xla = banded_gradient(diagonals)
        print(f"  {diagonals:3} diagonals: {seconds:.2f} s; with the XLA kernels {in_xla:.2f} s")
    for kind in matrices.stencil_2d, matrices.uniform, blocks:
        print(f"A @ A, {kind.__name__}")
        for entries in 20_000, 200_000, 2_000_000:
            sparse_product(matrices.build(kind, entries, "float32"))
