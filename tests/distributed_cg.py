"""One process of the two-process solve in test_devices.py."""

import sys

import jax
import numpy

import jnpdispatch as np


def solve(mesh=None):
    A, b = (
        np.sparse.diags([-1.0, 2.5, -1.0], [-7, 0, 7], (400, 400)),
        numpy.cos(numpy.arange(400.0)),
    )
    if mesh is not None:
        A = np.sparse.shard(A, mesh)
        b = jax.make_array_from_callback(b.shape, A.sharding, b.__getitem__)
    whole = mesh and jax.NamedSharding(mesh, jax.P())
    return jax.jit(
        lambda A, b: jax.scipy.sparse.linalg.cg(lambda x: A @ x, b, tol=1e-6)[0],
        out_shardings=whole,
    )(A, b)


if __name__ == "__main__":
    address, output, process = sys.argv[1:]
    jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    assert (jax.process_count(), jax.device_count()) == (2, 4)
    x = solve(jax.sharding.Mesh(jax.devices(), "rows"))
    if process == "0":
        numpy.save(output, numpy.asarray(x))
