"""One of the three processes of test_processes.py. It prints "passed" if all its checks do."""

import sys

import jax
import numpy
import pytest
import scipy.sparse
from jax.experimental.multihost_utils import process_allgather

import jnpdispatch as np
from jnpdispatch.scipy.sparse.linalg import cg

SIZE = 600
MATRIX = scipy.sparse.diags_array([-1.0, 2.5, -1.2], offsets=[-7, 0, 7], shape=(SIZE, SIZE))
MATRIX = MATRIX.tocsr().astype("float32")


def check_shares(mesh, process):
    x = numpy.cos(numpy.arange(SIZE, dtype="float32"))
    for ends in [0, 200, 400, 600], [0, 0, 470, 600]:
        rows = MATRIX[ends[process] : ends[process + 1]]
        A = np.sparse.shard(rows, mesh, global_shape=MATRIX.shape)
        assert jax.tree.structure(A) == jax.tree.structure(np.sparse.shard(MATRIX, mesh))
        assert len(A._static.plan.shares) == 2  # those of its own devices
        for found, expected in (A @ x, MATRIX @ x), (x @ A, x @ MATRIX):
            numpy.testing.assert_allclose(process_allgather(found, tiled=True), expected, atol=1e-5)
    for kind in "jacobi", "amg":
        symmetric = A.with_values(numpy.maximum(MATRIX.data, -1))
        M = np.sparse.preconditioner(symmetric, kind)
        assert jax.jit(lambda A, M: cg(A, x, M=M)[1])(symmetric, M) == 0
    assert abs(np.sparse.asarray(A).to_scipy() - MATRIX).max() == 0
    tiny = np.sparse.shard(MATRIX[: 2 * (process == 2), :2], mesh, global_shape=(2, 2))
    assert tiny.sum() == 5


def check_bad_input(mesh, process):
    rows, is_faulty = MATRIX[200 * process : 200 * process + 200], process == 1
    outside = rows.copy()
    outside.indices[-1] = SIZE
    for faulty, message in [
        (rows[1:], r"passed \[200, 199, 200\] rows"),
        (scipy.sparse.hstack([rows, rows]), r"in process 1.*\(200, 1200\)"),
        (outside, "in process 1"),
        (rows.astype("int32"), "one global_shape and dtype"),
    ]:
        with pytest.raises(ValueError, match=message):
            np.sparse.shard(faulty if is_faulty else rows, mesh, global_shape=MATRIX.shape)


if __name__ == "__main__":
    address, process = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 3, process, coordinator_bind_address=address)
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    check_bad_input(mesh, process)
    check_shares(mesh, process)
    print("passed")
