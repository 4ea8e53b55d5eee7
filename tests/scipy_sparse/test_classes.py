"""Each spelling is evaluated by SciPy and by us, for each class."""

import copy
import io
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
import scipy.sparse.linalg

import jnpdispatch as np
from jnpdispatch.scipy import sparse
from tests.scipy_sparse.spellings import assert_agrees, check_spellings, lines
from tests.scipy_sparse.systems import assert_close, general, hermitian, vector

FORMATS = "csr", "csc", "coo", "dia", "bsr"
CLASSES = [f"{format}_{interface}" for format in FORMATS for interface in ("array", "matrix")]
DENSE_A, DENSE_B = general((4, 6)) * (numpy.arange(4) != 2)[:, None], general((4, 6), seed=1) / -2

TRACEABLE = lines("""
    A.toarray(); A.todense(); A.T; A.transpose(); A.conj(); A.copy(); A.real; A.imag; -A; abs(A)
    A.tocsr(); A.tocsc(); A.tocoo(); A.todia(); A.tobsr((2, 2)); A.asformat("csc")
    A.astype(complex); A.astype("float32"); A.reshape(6, 4); A.reshape((2, -1), order="F")
    A.shape; A.ndim; A.format; A.dtype; A.nnz; A.size; A.data
    A + B; A - B; 2 * A; A * 2.5; A / 4; A + 0; A + D; D - A; A.multiply(B); A.multiply(D)
    A.multiply(x); A.multiply(2); A.power(2); A.power(3, dtype=complex); A.maximum(B); A.minimum(B)
    A @ B.T; A.T @ B; A @ x; y @ A; A @ D.T; D.T @ A; A.dot(x); A.dot(B.T); A.dot(2)
    A @ x.tolist(); A @ x[:, None]; A @ S.T; A + S; S - A; S @ A.T
    A.sum(); A.sum(0); A.sum(axis=1); A.sum(-1); A.mean(); A.mean(axis=0); numpy.sum(A)
    A.diagonal(); A.diagonal(k=1); A.diagonal(-2); A.trace(); A.trace(offset=1)
    A.sin(); A.expm1(); abs(A).sqrt(); A.sign(); A.rint(); A.count_nonzero()
    A.max(); A.min(); A.max(axis=0); A.min(axis=1); A.argmax(); A.argmin(axis=1); A.nanmax()
    A[1, 1]; A[2, 0]; A[1:3]; A[:, ::2]; A[[0, 3]]; A[:, [4, 1]]; A[[0, 1], [1, 1]]; A[-1, 2:]
    A[1]; A[:, 1]; A[y > 0]; A[numpy.ix_([0, 3], [1, 3])]; A[[[0], [1]], [0, 1]]
    A > 1; A != B; A < B; A == A; A >= -1; A > D; A.maximum(1).tocsr(); A.minimum(D)
    A.indices; A.indptr; A.row; A.col; A.coords; A.offsets; A.blocksize
    A * B; A * D; A * x; D * A; A * B.T; y * A; A**2; (A @ B.T) ** 2; A / B; A / (D + 9)
    A.getnnz(); A.getnnz(axis=0); A.getrow(1); A.getcol(2); A.getH(); A.asfptype(); A.get_shape()
    A.sum(1).A1; A.sum(0).A; A.sum(0) * A.T.tocsr(); 1 / (1 + abs(A).sum(1)); A.multiply(A.sum(1))
    A.todense()[0]; A.todense()[:, 1]; A.todense().T * A; A.todense().sum(0); A - A.mean(0)
""")
CONCRETE = lines("""
    A.tocsr().nonzero(); sorted(zip(*A.nonzero())); (A != A).nnz; (A - A).tocsr().nnz
    A.tolil(); A.todok(); str(A.tocsr()); repr(A)
    A.max(axis=1, explicit=True); A.tocsr()[A > 1]; numpy.asarray(A.sum(1)).ravel()
    sum([A, B]); A.tocsr().has_sorted_indices; A.tocsr().sort_indices(); A.tocoo().sum_duplicates()
    A.tocsr().count_nonzero(axis=0); [*A.tocsr()]; round(A); A.astype(int, casting="unsafe")
""")


def names(module, name, a, b):
    def built(values, like):
        listed = module.coo_array((values[like.nonzero()], like.nonzero()), like.shape)
        return getattr(module, name)(listed)

    scipys = getattr(scipy.sparse, f"csr{name[3:]}")(DENSE_B)
    dense = {"D": DENSE_B, "x": vector(6), "y": vector(4)}
    return {"A": built(a, DENSE_A), "B": built(b, DENSE_B), "S": scipys, "numpy": numpy, **dense}


@pytest.mark.filterwarnings("ignore::jnpdispatch.DensifyWarning")  # as A == A gives
@pytest.mark.parametrize("name", CLASSES)
def test_methods_and_operators(name):
    check_spellings(
        lambda module, t: names(module, name, t * DENSE_A, t * DENSE_B),
        TRACEABLE,
        CONCRETE,
        is_traced=name in ("csr_array", "csc_matrix", "coo_array", "dia_array", "bsr_matrix"),
        any_format=name[:3] in ("dia", "bsr"),  # SciPy's choice changes from version to version
        variant=name,
    )


@pytest.mark.parametrize("name", CLASSES)
def test_the_class_survives(name, tmp_path):
    a = getattr(sparse, name)(DENSE_A, **{"blocksize": (2, 3)} if "bsr" in name else {})
    sparse.save_npz(tmp_path / "a", a)
    assert_agrees(a, scipy.sparse.load_npz(tmp_path / "a.npz"))
    for same in (
        pickle.loads(pickle.dumps(a)),
        copy.deepcopy(a),
        jax.jit(lambda a: a)(a),
        jax.grad(lambda a: a.power(2).sum() / 2)(a),
        jax.lax.fori_loop(0, 2, lambda _, a: -a, a),
        np.negative(-a),
        sparse.load_npz(tmp_path / "a.npz"),
    ):
        assert type(same) is type(a)
        assert_close(same.toarray(), DENSE_A)
    np.save(stream := io.BytesIO(), a)
    assert_close(np.to_dense(np.load(io.BytesIO(stream.getvalue()))), DENSE_A)


@pytest.mark.parametrize("name", ["csr_array", "csc_matrix"])
@pytest.mark.parametrize(
    "f",
    [
        lambda a: np.multiply(a, a) + 0 * a,
        lambda a: np.sum(a, 0),
        lambda a: np.einsum("ij,kj->ik", a, a),
        lambda a: np.linalg.solve(a, jnp.ones(12)),
        lambda a: np.linalg.slogdet(a)[1],
        lambda a: np.sparse.softmax(a),
        lambda a: np.sparse.factorize(a).solve(jnp.ones(12)),
        lambda a: np.sparse.preconditioner(a, "jacobi")(jnp.ones(12)),
        lambda a: np.sparse.sampled_matmul(jnp.ones((12, 2)), jnp.ones((2, 12)), a),
        lambda a: np.sparse.DynamicArray(a) * a,
        lambda a: np.BlockMatrix([[a, None], [None, a]]) @ jnp.ones(24),
        lambda a: np.BlockMatrix([[a, a]]) * np.BlockMatrix([[a, a]]),
        lambda a: np.blockarray([a, a]) * np.blockarray([a, a]),
        lambda a: np.sparse.jacobian(lambda x: a @ x**2)(jnp.ones(12)),
        lambda a: a.at[0, 5].set(3.0),
        lambda a: a.map(jnp.exp),
        lambda a: np.size(a),
        lambda a: np.ravel(np.blockarray([a, a])),
        lambda a: np.mean(np.blockarray([a, a])),
        lambda a: np.size(np.blockarray([a, a])),
    ],
)
def test_the_rest_of_the_library_sees_a_sparse_array(name, f):
    found, wanted = f(getattr(sparse, name)(general())), f(np.sparse.asarray(general()))
    assert_close(np.to_dense(found), np.to_dense(wanted))


@pytest.mark.parametrize("kind", [np.SparseArray, np.sparse.DynamicArray])
def test_our_own_types_have_the_methods_that_cannot_mislead(kind):
    def spellings(a, b):
        sparse_ones = a.multiply(b), a.power(2), a.maximum(b), a.minimum(b), a.tocsc(), a.tocoo()
        return [*(x.toarray() for x in sparse_ones), a.count_nonzero(), a.tocsr().indptr]

    assert_close(
        spellings(kind(DENSE_A), kind(DENSE_B)),
        spellings(scipy.sparse.csr_array(DENSE_A), scipy.sparse.csr_array(DENSE_B)),
    )


@pytest.mark.parametrize("name", ["data", "indices", "indptr", "row", "col", "format"])
def test_a_plain_sparse_array_says_where_a_format_is(name):
    with pytest.raises(AttributeError, match=r"tocsr\(\)"):
        getattr(np.sparse.eye(2), name)


@pytest.mark.parametrize(
    ("statement", "remedy"),
    [
        ("A[0, 1] = 2", r"A\.at\[i, j\]\.set"),
        ("A.data = A.data * 2", r"A\.map"),
        ("A.data *= 2", r"A\.map"),
        ("A.shape = 6, 4", "reshape"),
        ("A.setdiag(1)", r"A\.at"),
        ("A.eliminate_zeros()", "prune"),
        ("A.resize(2, 2)", r"np\.pad"),
        ("A.data[0] = 1", r"\.at\["),
        ("A.indices[0] = 1", "read-only"),
        ("A.sum(out=D)", "Use the result"),
        ("numpy.asarray(A)", "toarray"),
        ("A.power(0)", "toarray"),
    ],
)
def test_what_would_mutate_or_densify_names_a_remedy(statement, remedy):
    given = names(sparse, "csr_array", DENSE_A, DENSE_B)
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=remedy):
        exec(statement, given)
    assert_close(given["A"].toarray(), DENSE_A)


@pytest.mark.parametrize("name", [*CLASSES[:6], "lil_array", "lil_matrix", "dok_array"])
def test_scipys_own_classes_on_the_left(name):
    def results(module):
        given = {"S": getattr(scipy.sparse, name)(DENSE_B), "A": module.csr_array(DENSE_A)}
        spellings = lines("S + A; S - A; S @ A.T; S.multiply(A); S != A; S < A; type(S)(A)")
        spellings.append("S * A" if name.endswith("array") else "S * A.T")
        return [eval(spelling, given).toarray() for spelling in spellings]

    assert_close(results(sparse), results(scipy.sparse))


def test_builders_take_our_matrices():
    a, builder = sparse.csr_array(DENSE_A), sparse.lil_matrix((5, 6))
    builder[1:] = a
    builder[1:] += a
    assert_close(sparse.csr_array(builder)[1:].toarray(), 2 * DENSE_A)
    with pytest.raises((np.DensifyError, TypeError)) as raised:
        sparse.lil_array(sparse.eye_array(10**6))
    assert "A.tolil()" in str(raised.value.__cause__ or raised.value)


def test_an_augmented_assignment_makes_a_new_array():
    a = before = sparse.csr_matrix(DENSE_A)
    a += a
    a *= 2
    assert_close([a.toarray(), before.toarray()], [4 * DENSE_A, DENSE_A])


@pytest.mark.parametrize(
    "make", [sparse.csr_array, sparse.csc_matrix, np.SparseArray, np.sparse.DynamicArray]
)
def test_scipys_own_solvers_take_our_matrices(make):
    a, b, linalg = hermitian(), vector(), scipy.sparse.linalg
    exact = numpy.linalg.solve(a, b)
    with warnings.catch_warnings(action="error"):
        for solve in linalg.cg, linalg.gmres, linalg.bicg, linalg.minres:
            assert_close(solve(make(a), b, rtol=1e-12)[0], exact)
        assert_close(linalg.lsqr(make(a), b, atol=1e-12, btol=1e-12)[0], exact)
        assert_close(linalg.eigsh(make(a), 2)[0], numpy.linalg.eigvalsh(a)[-2:])
        assert_close(linalg.svds(make(a), 2)[1], numpy.linalg.eigvalsh(a)[-2:])
