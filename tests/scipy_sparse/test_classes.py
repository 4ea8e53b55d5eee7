"""Each spelling is evaluated by SciPy and by us, for each class."""

import copy
import io
import pickle

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
import scipy.sparse.linalg

import jnpdispatch as np
from jnpdispatch.scipy import sparse
from tests.scipy_sparse.spellings import assert_agrees, check_spellings, lines
from tests.scipy_sparse.systems import assert_close, general, vector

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
    A @ x.tolist(); A @ x[:, None]; A @ S.T; A + S; W - A; W @ A.T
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
    (A > 0) - (B < 0)
    sum([A, B]); A.tocsr().has_sorted_indices; A.tocsr().sort_indices(); A.tocoo().sum_duplicates()
    A.tocsr().count_nonzero(axis=0); [*A.tocsr()]; round(A); A.astype(int, casting="unsafe")
""")


def names(module, name, a, b):
    def built(values, like):
        coords = tuple(c.astype("int32") for c in like.nonzero())
        listed = module.coo_array((values[coords], coords), like.shape)
        return getattr(module, name)(listed)

    scipys = getattr(scipy.sparse, f"csr{name[3:]}")(DENSE_B)
    dense = {"D": DENSE_B, "x": vector(6), "y": vector(4)}
    return {
        "A": built(a, DENSE_A),
        "B": built(b, DENSE_B),
        "S": scipys,
        "W": getattr(module, f"csr{name[3:]}")(scipys),
        "numpy": numpy,
        **dense,
    }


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


@pytest.mark.parametrize("xp", [numpy, jnp])
@pytest.mark.parametrize("name", CLASSES)
def test_the_class_survives(name, xp, tmp_path):
    a = getattr(sparse, name)(xp.asarray(DENSE_A), **{"blocksize": (2, 3)} if "bsr" in name else {})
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


@pytest.mark.parametrize("name", [*CLASSES[:6], "lil_array", "lil_matrix", "dok_array"])
@pytest.mark.parametrize("xp", [numpy, jnp])
def test_scipys_own_classes_on_the_left(name, xp):
    def results(module):
        given = {
            "S": getattr(scipy.sparse, name)(DENSE_B),
            "A": module.csr_array(xp.asarray(DENSE_A)),
        }
        spellings = lines("S + A; S - A; S @ A.T; S.multiply(A); S != A; S < A; type(S)(A)")
        spellings.append("S * A" if name.endswith("array") else "S * A.T")
        return [eval(spelling, given).toarray() for spelling in spellings]

    assert_close(results(sparse), results(scipy.sparse))


def test_scipys_own_class_on_the_left_of_a_traced_matrix():
    theirs, ours = scipy.sparse.csr_array(DENSE_B), sparse.csr_array(DENSE_A)
    assert_close(jax.jit(lambda a: (theirs - a).toarray())(ours), DENSE_B - DENSE_A)
    with pytest.raises(np.DispatchError, match=r"sparse.csr_array\(S\) \+ A"):
        jax.jit(lambda a: theirs.tocsc() - a)(ours)


@pytest.mark.parametrize("name", [*CLASSES, "lil_array", "dok_matrix"])
def test_instances_of_either_library_pass_for_both(name):
    ours, theirs = getattr(sparse, name), getattr(scipy.sparse, name)

    class Mine(ours):
        pass

    assert isinstance(ours(DENSE_A), theirs) and isinstance(theirs(DENSE_A), ours)
    assert not isinstance(theirs(DENSE_A), Mine) and not isinstance(DENSE_A, ours)
    assert type(2 * Mine(DENSE_A)) is type(jax.jit(lambda a: a)(Mine(DENSE_A))) is Mine


def test_dense_numpy_operands_keep_double_precision():
    a, linalg = general(), sparse.linalg
    with jax.enable_x64(False):
        found = linalg.inv(a).toarray(), linalg.norm(a), linalg.matrix_power(a, 2)
    assert_close(found, (numpy.linalg.inv(a), numpy.linalg.norm(a), a @ a), 1e-12)


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_blocks_may_come_from_a_generator(run):
    stacked = run(lambda a: sparse.block_diag(k * a for k in (1, 2)))(sparse.csr_array(DENSE_A))
    assert_close(stacked.toarray(), numpy.kron(numpy.diag([1, 2]), DENSE_A))


def test_asarray_gives_a_matrix_jax_values():
    a = np.asarray(sparse.csc_matrix(DENSE_A))
    assert type(a) is sparse.csc_matrix and isinstance(a.data, jax.Array)


def test_numpy_values_compile_nothing_and_keep_double_precision(compiles):
    with jax.enable_x64(False):
        n = 10_000
        a = sparse.diags([-1.0, 2, -1], [-1, 0, 1], (n, n), "csr")
        u = sparse.linalg.spsolve(a, numpy.ones(n))
        i = numpy.arange(1, n + 1)
        assert_close(u, i * (n + 1 - i) / 2)
        y = (abs(a[::2].T @ a[::2]) + a.multiply(a)) @ u
        y[0] = 0
    assert (y.dtype, compiles) == (numpy.float64, [])


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("xp", [numpy, jnp])
def test_booleans_and_nan_have_scipys_meaning(xp, run):
    def results(module, a, b, flags):
        found = a * b, b.multiply(a), flags - flags.T, module.kron(flags, flags, "csr")
        return [x.toarray() for x in found]

    dense = numpy.array([[numpy.nan, 1], [0, 2]]), numpy.array([[0, 3], [numpy.inf, 4]])
    dense += (numpy.array([[True, True], [False, False]]),)
    wanted = results(scipy.sparse, *map(scipy.sparse.csr_array, dense))
    found = run(lambda *x: results(sparse, *x))(*(sparse.csr_array(xp.asarray(x)) for x in dense))
    for pair in zip(found, wanted, strict=True):
        numpy.testing.assert_array_equal(*map(numpy.asarray, pair), strict=True)


@pytest.mark.parametrize("xp", [numpy, jnp])
def test_what_the_first_manual_showed(xp):
    a = sparse.csr_array(xp.asarray(DENSE_A))
    changed = a.at[0, 0].set(0.0)
    changed.eliminate_zeros()
    assert (type(changed), changed.nnz) == (sparse.csr_array, a.nnz - 1)
    assert_close(a.values, DENSE_A[a.coords])
    assert_close(a.with_values(2 * a.values).map(jnp.subtract, a).toarray(), DENSE_A)
    assert type(a.to_scipy()) is scipy.sparse.csr_array
    assert_close(a.block_until_ready().to_bcoo().todense(), DENSE_A)
    a[0, 0] = 0
    assert (a.prune(), a.nnz) == (None, changed.nnz + 1)  # as in SciPy, it keeps stored zeros
    a.eliminate_zeros()
    assert (a.nnz, a.todia()[1, 1]) == (changed.nnz, DENSE_A[1, 1])
