"""Small matrices that depend on a parameter, and checks of derivatives against dense ones."""

import jax
import jax.numpy as jnp
import numpy

import jnpdispatch as np
from jnpdispatch.scipy import sparse
from jnpdispatch.scipy.sparse import linalg
from tests.helpers import holey

N = 12
LACKS = ArithmeticError, jax.errors.JaxRuntimeError  # at once, or when the program runs


def general(shape=(N, N), dtype=float, seed=0):
    rng = numpy.random.default_rng(seed)
    return holey(rng, shape, 0.3, dtype) / 3 + numpy.eye(*shape) * rng.uniform(4, 9, shape[1])


def hermitian(dtype=float, seed=0):
    return (a := general(dtype=dtype, seed=seed)) + a.conj().T


def vector(length=N, dtype=float, seed=1):
    real, imaginary = numpy.random.default_rng(seed).normal(size=(2, length))
    return real + 1j * imaginary if dtype is complex else real


def _csr(a, like):
    rows, columns = like.nonzero()
    return sparse.csr_array((a[rows, columns], (rows, columns)), like.shape)


def _dynamic(a, like):
    rows, columns = map(jnp.asarray, like.nonzero())
    return np.sparse.DynamicArray.from_coo(
        a[rows, columns], (rows, columns), like.shape, capacity=len(rows) + 3
    )


def _blocks(a, like):
    return np.BlockMatrix([[_csr(a[:5, :5], like[:5, :5]), a[:5, 5:]], [a[5:, :5], a[5:, 5:]]])


def _function(a, like):
    return linalg.LinearOperator(like.shape, lambda x: a @ x, dtype=a.dtype)


# Each makes an operand of a dense matrix that may be traced, and a concrete one with its pattern.
FORMS = {
    "csr": _csr,
    "dynamic": _dynamic,
    "blocks": _blocks,
    "dense": lambda a, _: a,
    "function": _function,
}


def varied(a, t):
    """A matrix with the same pattern, which stays Hermitian if it was."""
    rows, columns = numpy.indices(a.shape)
    return a * (1 + t[0] * numpy.cos(rows * columns) + t[1] * (rows + columns) / 10)


T = numpy.array([0.1, 0.2])


def assert_close(actual, expected, tolerance=1e-7):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert numpy.shape(a) == numpy.shape(b)
        numpy.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same_gradient(ours, oracle, tolerance=1e-7):
    """The value and the gradient of a real function of the results, under ``jit``."""

    def loss(f):
        def scalar(t):
            flat = jnp.concatenate([x.ravel() for x in jax.tree.leaves(f(t))])
            return (flat * vector(len(flat), complex, 2)).real.sum()

        return jax.jit(jax.value_and_grad(scalar))

    assert_close(loss(ours)(T), loss(oracle)(T), tolerance)
