"""Steady diffusion in a cube, over several processes, and its gradient in the conductivity.

Each process assembles only its own rows of the grid's links. Together they solve
-div(k grad u) = 1 with u = 0 outside, and differentiate the mean of u in k. Start two so:

    for i in 0 1; do python distributed_diffusion.py --processes 2 --process $i & done; wait
"""

import argparse

import jax
import numpy

import jnpdispatch as np
from jnpdispatch.scipy.sparse.linalg import cg


def links(side, cells):
    """The rows of these cells: a one for each neighbour, and a place for the diagonal."""
    places = numpy.stack(numpy.unravel_index(cells, (side,) * 3))
    rows, columns = [numpy.arange(len(cells))], [cells]
    for axis in range(3):
        for step in -1, 1:
            has_one = (places[axis] + step >= 0) & (places[axis] + step < side)
            rows.append(numpy.flatnonzero(has_one))
            columns.append(cells[has_one] + step * side ** (2 - axis))
    rows, columns = numpy.concatenate(rows), numpy.concatenate(columns)
    values = (columns != cells[rows]).astype("float32")
    return np.sparse.from_coo(values, (rows, columns), (len(cells), side**3))


def conductivity(side, cells):
    """A ball that conducts ten times as well as the rest."""
    places = numpy.stack(numpy.unravel_index(cells, (side,) * 3)) / side
    return numpy.where(numpy.linalg.norm(places - 0.4, axis=0) < 0.25, 10, 1).astype("float32")


@jax.jit
@jax.value_and_grad
def mean_heat(k, W):
    """A link conducts as the mean of its two cells. All of this stays split over the devices."""
    between = (W * k[:, None] + W * k) / 2
    to_outside = (6 - W.sum(1)) * k
    A = np.sparse.diags([between.sum(1) + to_outside], [0]) - between
    u, _ = cg(A, np.ones_like(k), rtol=1e-5, M=np.sparse.preconditioner(A, "jacobi"))
    return u.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process", type=int, default=0, help="this one's number")
    parser.add_argument("--address", default="127.0.0.1:8476", help="of process 0")
    parser.add_argument("--side", type=int, default=24, help="a multiple of the devices' number")
    args = parser.parse_args()

    if args.processes > 1:
        jax.distributed.initialize(
            args.address, args.processes, args.process, coordinator_bind_address=args.address
        )
    mesh, size = jax.sharding.Mesh(jax.devices(), "cells"), args.side**3
    cells = numpy.array_split(numpy.arange(size), args.processes)[args.process]
    W = np.sparse.shard(links(args.side, cells), mesh, global_shape=(size, size))
    k = jax.make_array_from_process_local_data(W.sharding, conductivity(args.side, cells))
    heat, slope = mean_heat(k, W)
    steepness, along_k = np.linalg.norm(slope), np.sum(slope * k)
    print(
        f"Mean heat {heat:.5f}. Its gradient has the norm {steepness:.6f}; along k, {along_k:.5f}"
    )


if __name__ == "__main__":
    main()
