"""Matrices for the solvers' tests."""

import numpy
import scipy.sparse

import jnpdispatch as np

SQUARE = ["cg", "minres", "bicg", "qmr", "bicgstab", "cgs", "tfqmr", "gmres", "lgmres", "gcrotmk"]
S = np.sparse.asarray


def line(n):
    """Poisson's matrix in one dimension."""
    return scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(n, n), format="csr")


def parabola(n):
    """``inv(line(n)) @ ones(n)``."""
    return numpy.arange(1, n + 1) * numpy.arange(n, 0, -1) / 2


def error(found, wanted):
    """Relative, in double precision."""
    found, wanted = (numpy.asarray(x, complex) for x in (found, wanted))
    size = abs(wanted).max()
    return numpy.linalg.norm((found - wanted) / size) / numpy.linalg.norm(wanted / size)


def unitary(rng, n, is_complex):
    return numpy.linalg.qr(
        rng.normal(size=(n, n)) + (1j * rng.normal(size=(n, n)) if is_complex else 0)
    )[0]
