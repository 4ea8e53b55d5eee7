"""Changes in place, on either kind of values, against SciPy's own classes."""

import pickle

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse

import jnpdispatch as np
from jnpdispatch.scipy import sparse
from tests.scipy_sparse.spellings import lines
from tests.scipy_sparse.systems import assert_close, general, vector

pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
DENSE, X = general((5, 5)), vector(5)

BY_INDEX = lines("""
    A[0, 0] = t; A[4, 0] += t; A[-1, -2] = 0; A[1, :] = 0; A[:, [0, 3]] = 0; A[[0, 2], [4, 2]] = t
    A[2, :] = t * X; A[1:3, 1:3] = t * DENSE[:2, :2]; A[[1, 1], [2, 2]] = t * X[:2]
    A[X > 0, :] = t; A[3:, :] = B[:2, :]; A[numpy.ix_([0, 4], [0, 4])] += t * DENSE[:2, :2]
""")
OF_ANY_FORMAT = lines("""
    A.setdiag(t); A.setdiag(t * X[:3], -1); A *= t; A /= 1 + t; A.resize(3, 7); A.resize((6, 6))
""")
OF_DATA = lines("A.data = A.data**2; A.data *= t; A.data /= 2 + t")


def changed(module, name, statement, t):
    rows, columns = DENSE.nonzero()
    values = t * DENSE[rows, columns]
    other = a = getattr(module, name)(module.csr_array((values, (rows, columns))))
    names = {"numpy": numpy, "X": X, "DENSE": DENSE, "B": module.csr_array(a.T * 2), "t": t}
    exec(statement, names | {"A": a})
    return other.toarray()


@pytest.mark.parametrize(
    ("name", "statements"),
    [
        ("csr_array", BY_INDEX + OF_ANY_FORMAT + OF_DATA),
        (
            "lil_matrix",
            [*BY_INDEX, *OF_ANY_FORMAT, "A += B", "A -= t * DENSE.T", "A.shape = 25, 1"],
        ),
        ("csc_matrix", [*BY_INDEX[:5], *OF_DATA, "A.shape = 1, 25", "A.setdiag(t)"]),
        ("dok_array", BY_INDEX[:5] + OF_ANY_FORMAT),
        ("coo_array", [*OF_ANY_FORMAT, *OF_DATA, "A.row = A.row[::-1]", "A.col[:] = 0"]),
        ("dia_array", [*OF_ANY_FORMAT[:4], *OF_DATA, "A.offsets = -A.offsets"]),
        ("bsr_array", [*OF_ANY_FORMAT[2:], *OF_DATA, "A.indices[:] = 4 - A.indices"]),
    ],
)
def test_changes_and_their_derivatives(name, statements):
    def results(module, t):
        return [changed(module, name, statement, t) for statement in statements]

    wanted, above, below = (results(scipy.sparse, 2 + step) for step in (0.0, 1e-6, -1e-6))
    assert_close(results(sparse, 2.0), wanted, 0)
    assert_close(results(sparse, jnp.array(2.0)), wanted)
    found, slopes = jax.jit(lambda t: jax.jvp(lambda t: results(sparse, t), (t,), (1.0,)))(2.0)
    assert_close(found, wanted)
    assert_close(slopes, [(a - b) / 2e-6 for a, b in zip(above, below, strict=True)], 1e-6)


def test_updates_in_place_reach_the_caller():
    def relax(a, x, b):
        x += 0.25 * (b - a @ x)

    matrices, x = [sparse.csr_array(DENSE), sparse.csr_array(jnp.asarray(DENSE))], X.copy()
    relax(matrices[0], x, X)
    for a in matrices:
        a *= 2
    assert_close(x, X + 0.25 * (X - DENSE @ X))
    assert_close([a.toarray() for a in matrices], [2 * DENSE] * 2)


def assembled(module, k, format):
    """The temperature along a rod with both ends held, as SciPy code is written."""
    n = len(k) + 1
    a, block = getattr(module, format)((n, n)), numpy.zeros((2, 2))
    for e in range(n - 1):
        block[:] = [[1, -1], [-1, 1]]
        for i, j in numpy.ndindex(2, 2):
            a[e + i, e + j] += k[e] * block[i, j]
    for end in 0, n - 1:
        a[end, :] = 0
        a[end, end] = 1
    return module.linalg.spsolve(a.tocsr(), numpy.linspace(0, 1, n))[n // 2]


@pytest.mark.quick
@pytest.mark.parametrize("format", ["lil_matrix", "dok_array", "csr_array"])
def test_assembly_code_is_differentiable_as_it_stands(format):
    k, steps = numpy.linspace(1, 2, 6), 1e-6 * numpy.eye(6)
    wanted = [
        (assembled(scipy.sparse, k + h, format) - assembled(scipy.sparse, k - h, format)) / 2e-6
        for h in steps
    ]
    found = jax.jit(jax.grad(lambda k: assembled(sparse, k, format)))(k)
    assert_close(found, numpy.array(wanted), 1e-6)


def test_a_run_of_changes_moves_the_values_once():
    def held(t, count):
        a = sparse.eye_array(500, format="lil") * t
        for i in range(count):
            a[i, :], a[i, i] = 0, 1
        return a @ numpy.ones(500)

    sizes = [str(jax.make_jaxpr(held, 1)(1.0, count)).count("gather") for count in (2, 50)]
    assert sizes[0] == sizes[1]


def test_an_assigned_array_may_be_used_again():
    a, row = sparse.csr_array(jnp.asarray(DENSE)), X.copy()
    a[0, :] = row
    row[:] = 0
    assert_close(a.toarray()[0], X)


def test_zeros_are_eliminated_where_they_are_known():
    def cleared(a):
        a[0, :] = 0
        assert a.nnz >= numpy.count_nonzero(DENSE)
        a.eliminate_zeros()
        return a

    for run in cleared, jax.jit(cleared):
        assert run(sparse.csr_array(jnp.asarray(DENSE))).nnz == numpy.count_nonzero(DENSE[1:])


def test_a_change_outlives_its_first_use_in_a_loop():
    def product(a, t):
        a[0, 0] = t
        first = jax.lax.fori_loop(0, 2, lambda _, x: a @ x + a.data.sum(), jnp.asarray(X))
        return first + a @ X

    m = DENSE.copy()
    m[0, 0] = 3
    wanted = m @ (m @ X + m.sum()) + m.sum() + m @ X
    assert_close(jax.jit(product)(sparse.csr_array(DENSE), 3.0), wanted)


@pytest.mark.parametrize(
    "statement",
    lines("""
        A.data[0] = 7; A.data[:] = numpy.nan; A.indices[:] = 4 - A.indices; A.indptr[1] -= 1
        A[4, 0] = 3; A.setdiag(0); A.data = A.data.astype(complex) * 1j; A.sort_indices()
        shared[1] = 0; A.resize(7, 5)
    """),
)
def test_no_cache_serves_the_old_matrix(statement):
    theirs = scipy.sparse.csr_array(DENSE)
    ours, jitted = sparse.csr_array(theirs, copy=True), jax.jit(lambda a: a @ X)
    uses = lambda: [ours @ jnp.asarray(X), jitted(ours), np.matmul(ours, X)]  # noqa: E731
    uses()
    for a in ours, theirs:
        exec(statement, {"A": a, "shared": a.data, "numpy": numpy})
    numpy.testing.assert_allclose(uses(), [theirs @ X] * 3)


def test_the_indices_of_jax_values_may_be_changed_and_are_its_own():
    a, b = (jax.jit(lambda a: a)(sparse.csr_array(DENSE)) for _ in range(2))
    indices = a.indices
    assert_close(a @ X, DENSE @ X)
    indices[:] = 4 - indices
    assert_close([a @ X, b @ X], [DENSE[:, ::-1] @ X, DENSE @ X])
    a.data = numpy.array(a.data)
    assert type(a @ X) is numpy.ndarray
    assert_close(a @ X, DENSE[:, ::-1] @ X)


def test_a_donated_matrix_of_numpy_values_is_still_there():
    a = sparse.csr_array(DENSE)
    for _ in range(2):
        assert_close(jax.jit(lambda a: 2 * a, donate_argnums=0)(a).toarray(), 2 * DENSE)


def test_the_caller_of_a_jitted_function_sees_no_change():
    a = sparse.csr_array(DENSE)
    jax.jit(lambda a: a.setdiag(0))(a)
    assert_close(a.toarray(), DENSE)


UNSORTED = {
    "coo": lambda v: sparse.coo_array((v, ([1, 0, 1, 0], [0, 1, 1, 0]))),
    "csr": lambda v: sparse.csr_matrix((v, [1, 0, 1, 0], [0, 2, 4])),
    "dia": lambda v: sparse.dia_array((v.reshape(2, 2), [0, -1]), (3, 2)),
    "bsr": lambda v: sparse.bsr_array((v.reshape(2, 1, 2), [1, 0], [0, 2])),
}


@pytest.mark.parametrize("xp", [numpy, jnp])
@pytest.mark.parametrize("format", UNSORTED)
def test_data_keeps_its_order_through_transforms(format, xp):
    a = UNSORTED[format](xp.array([1.0, 2, 3, 4]))
    program = jax.export.export(jax.jit(lambda a: a))(a).serialize()
    for same in (
        jax.grad(lambda a: a.power(2).sum() / 2)(a),
        jax.lax.fori_loop(0, 2, lambda _, a: np.negative(a * 1), a),
        jax.export.deserialize(program).call(a),
        pickle.loads(pickle.dumps(jax.jit(lambda a: a)(a))),
    ):
        assert_close([same.data, same.toarray()], [a.data, a.toarray()])
    data = jax.jit(lambda a: a.data)
    canonical = a.tocsc().asformat(format)
    assert_close([data(a), data(canonical)], [a.data, canonical.data])


@pytest.mark.parametrize("format", ["coo", "csr"])
def test_data_lines_up_with_that_of_multiples_and_of_coordinates(format):
    def listed(values):
        a = UNSORTED[format](values)
        columns = a.tocsc()
        return (2 * a).data, a.tocoo().col, columns.tocoo().row, columns.tocoo().data

    values = numpy.array([1.0, 2, 3, 4])
    assert_close([jax.jit(listed)(values), listed(jnp.asarray(values))], [listed(values)] * 2)


def test_a_step_on_data_with_summed_duplicates_is_a_step_on_the_matrix():
    a = sparse.coo_array(([1.0, 2, 3], ([1, 0, 1], [0, 1, 0])))
    before = a.toarray()
    a.sum_duplicates()
    a.data -= 0.25 * numpy.asarray(jax.grad(lambda a: a.power(2).sum())(a).data)
    assert_close(a.toarray(), before / 2)


@pytest.mark.parametrize("name", ["csr_array", "lil_array"])
@pytest.mark.parametrize(
    ("statement", "error", "words"),
    [
        ("A[i, 0] = 1", np.DispatchError, "NumPy.s arrays .*DynamicArray"),
        ("A[[0, 9], [0, 0]] = t", IndexError, "out of"),
        ("A[0, :] = t * X[:3]", ValueError, "shape|broadcast"),
        ("A.setdiag(t, 9)", ValueError, "exceeds"),
        ("A.setdiag(t, i)", np.DispatchError, "cannot be traced"),
        ("A.dtype = int", np.DispatchError, "astype"),
        ("A.sum(out=X)", np.DispatchError, "Use the result"),
        ("A.power(0)", NotImplementedError, "toarray"),
    ],
)
def test_a_refused_change_leaves_the_matrix_as_it_was(name, statement, error, words):
    def attempt(a, t, i):
        for _ in range(2):  # before any other change, and after one
            with pytest.raises(error, match=words):
                exec(statement, {"A": a, "t": t, "i": i, "X": X})
            a[1, 1] = DENSE[1, 1]
        return a.toarray()

    assert_close(jax.jit(attempt)(getattr(sparse, name)(DENSE), 2.0, 0), DENSE)


def test_a_refused_tracer_does_not_stay_in_a_concrete_matrix():
    a = sparse.csr_array(jnp.asarray(DENSE))
    a[1, 1] = DENSE[1, 1]
    with pytest.raises(ValueError, match=r"shape|broadcast"):
        jax.jit(lambda row: a.__setitem__((0, slice(None)), row))(X[:3])
    a[2, 2] = DENSE[2, 2]
    assert_close(a.toarray(), DENSE)


def test_damaged_indices_are_refused_by_our_engine():
    a = sparse.csr_array(DENSE)
    a.indices[0] = 99
    with pytest.raises(ValueError, match="must be < 5"):
        a @ jnp.ones(5)
