"""How a sharded matrix scales. No cluster is timed: bytes are counted in compiled programs.

XLA fixes its number of simulated devices when it starts, so each number has a process of its own.
"""

import json
import os
import subprocess
import sys

import jax
import numpy
import scipy.sparse.linalg
import scipy.spatial

import jnpdispatch as np
from jnpdispatch.scipy.sparse.linalg import cg

from .collectives import innermost_loop, traffic
from .race import race, report, summarize

_ROWS_EACH = 4096
_PRODUCTS = 20  # in a loop


def _poisson(*grid):
    return -scipy.sparse.linalg.LaplacianNd(grid, boundary_conditions="dirichlet").tosparse()


def _triangulated(points, parts):
    """A mesh of random points in a square, in the order that ``partition`` gives."""
    corners = scipy.spatial.Delaunay(numpy.random.default_rng(0).random((points, 2))).simplices
    coords = corners.repeat(3, 1).ravel(), numpy.tile(corners, 3).ravel()
    matrix = scipy.sparse.csr_array((numpy.ones(len(coords[0])), coords))
    order = np.sparse.partition(matrix, parts)
    return matrix[order][:, order]


def _counted(matrix, mesh):
    devices, matrix = mesh.size, scipy.sparse.csr_array(matrix, dtype="float32")
    A = np.sparse.shard(matrix, mesh)
    b = jax.ShapeDtypeStruct(matrix.shape[:1], "float32", sharding=A.sharding)
    columns = numpy.split(matrix.indices, matrix.indptr[_ROWS_EACH:-1:_ROWS_EACH])
    halos = [4 * (numpy.unique(x) // _ROWS_EACH != i).sum() for i, x in enumerate(columns)]
    product = traffic(jax.jit(np.matmul).lower(A, b).compile().as_text(), devices)

    def solve(A, b):
        return cg(A, b, M=np.sparse.preconditioner(A, "jacobi"))

    program = jax.jit(solve).lower(A, b).compile()
    step, sizes = traffic(innermost_loop(program.as_text()), devices), program.memory_analysis()
    return {
        "received over the halo, at worst": round((product.received / halos).max(), 2),
        "bytes sent in a step, at most": int(step.sent.max()),
        "bytes held": sizes.argument_size_in_bytes
        + sizes.temp_size_in_bytes
        + sizes.output_size_in_bytes,
        "rounds": step.counts["collective-permute"],
        "all-reduces": step.counts["all-reduce"],
    }


def _count(mesh):
    matrices = {
        "a grid": _poisson(16 * mesh.size, 16, 16),
        "a partitioned mesh": _triangulated(_ROWS_EACH * mesh.size, mesh.size),
    }
    for name, matrix in matrices.items():
        print(f"  {name}, {mesh.size} devices: {json.dumps(_counted(matrix, mesh))}", flush=True)


def _time(mesh):
    @jax.jit
    def products(A, x):
        return jax.lax.fori_loop(0, _PRODUCTS, lambda _, x: A @ x, x)

    @jax.jit
    def product(A, x):
        return A @ x

    found = []
    for name, matrix in {
        "a grid": _poisson(66, 66, 66),
        "a mesh": _triangulated(286_000, 2),
    }.items():
        whole = np.sparse.asarray(matrix / 24, "float32")
        A, x = np.sparse.shard(whole, mesh), np.ones(whole.shape[0])
        split = jax.device_put(x, A.sharding)
        for label, f in ("one product", product), (f"{_PRODUCTS} in a loop", products):
            contenders = {
                "ours": lambda f=f, A=A, x=split: f(A, x),
                "a SparseArray": lambda f=f, A=whole, x=x: f(A, x),
            }
            found.append(report(f"{name}, {label}", race(contenders, wait=True)))
    summarize("two devices, 2 million entries", found, "a SparseArray", 1.5)


def run():
    for devices in 2, 8, 64, 512:
        flags = f"--xla_force_host_platform_device_count={devices}"
        subprocess.run(
            [sys.executable, "-m", __name__], env=os.environ | {"XLA_FLAGS": flags}, check=True
        )


if __name__ == "__main__":
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "rows")
    (_time if mesh.size == 2 else _count)(mesh)
