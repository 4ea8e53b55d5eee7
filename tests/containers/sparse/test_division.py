"""A division by a sparse array has the dense answer, NaN included."""

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch.sparse import DynamicArray
from tests.helpers import assert_same, check

S = np.sparse.asarray
W = numpy.array([[0, 1, 1], [0, 0, 0], [1, 0, 0]], "float32")
V = numpy.array([[0, 2, 0], [3, 0, 0], [4, 0, 0]], "float32")
KINDS = [S, DynamicArray, BCOO.fromdense, BCSR.fromdense, scipy.sparse.csr_array]
DIVISIONS = np.divide, np.floor_divide, np.remainder, np.fmod, np.divmod


@pytest.fixture(autouse=True)
def may_densify():
    with np.options(densify="allow"):
        yield


def divisions(a, b):
    return [f(a, b) for f in DIVISIONS]


@pytest.mark.parametrize("top", KINDS)
@pytest.mark.parametrize("bottom", KINDS)
def test_every_pair_of_types(top, bottom):
    operands, expected = (top(W), bottom(V)), divisions(W, V)
    assert_same(divisions(*operands), expected)
    traced = {i: x for i, x in enumerate(operands) if not scipy.sparse.issparse(x)}
    jitted = jax.jit(lambda traced: divisions(*(traced.get(i, x) for i, x in enumerate(operands))))
    assert_same(jitted(traced), expected)


@pytest.mark.parametrize("kind", [S, DynamicArray])
def test_follows_the_densify_policy(kind):
    A = kind(W)
    assert check(lambda A: np.nanmean(A / (2 * A)), A) == 0.5
    for divisor in 2 * A, S(V), S(V[0]), DynamicArray(V):
        with np.options(densify="raise"), pytest.raises(np.DensifyError, match=r"np\.divide"):
            A / divisor


@pytest.mark.parametrize("kind", [S, DynamicArray])
def test_rows_and_columns_broadcast(kind):
    for line in S(V[0]), S(V[:, 1:2]), DynamicArray(V[:1]), S(numpy.float32(0)):
        check(lambda A, line: (A / line, line / A), kind(W), line)


@pytest.mark.parametrize("kind", [S, DynamicArray])
def test_integers(kind):
    A, B = kind(W.astype("int32") * 7), kind(V.astype("int32"))
    check(divisions, A, B)
    with np.options(densify="raise"):
        check(lambda A, B: (A % B, np.fmod(A, B)), A, B, kind=type(A))


@pytest.mark.parametrize("kind", [S, DynamicArray])
def test_what_stays_sparse(kind):
    A = kind(W)
    with np.options(densify="raise"):
        for full in S(V + 1), S(V[0] + 1):
            check(divisions, A, full, kind=type(A))
        by_dense = A / V
    assert extend.is_container(by_dense)
    assert_same(by_dense, jnp.where(W != 0, jnp.divide(W, V), 0))


def test_an_update_that_divides():
    check(lambda A, B: A.at[1:].divide(B), S(W), S(V[1:]))


@pytest.mark.parametrize("kind", [S, DynamicArray])
def test_a_norm_of_negative_order_stays_sparse(kind):
    def norms(A):
        return np.linalg.norm(A, -2, axis=1), np.linalg.vector_norm(A, ord=-1.5, axis=0)

    values = numpy.array([[1, 2, 4], [3, 0, 0], [5, 0, 1]])
    with np.options(densify="raise"):
        for dtype in "float32", "complex64":
            check(norms, kind(values.astype(dtype)))
        assert_same(norms(kind(values.astype("int32"))), norms(values.astype("float32")))
