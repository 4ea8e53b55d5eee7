import functools
import importlib
import inspect
import io

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse

import jnpdispatch as np
from jnpdispatch.scipy import sparse
from tests.scipy_sparse.spellings import assert_agrees, check_spellings, lines
from tests.scipy_sparse.systems import assert_close, general

TRACEABLE = lines("""
    sparse.csr_array((v, (i, j))); sparse.csc_matrix((v, (i, j)), shape=(5, 5))
    sparse.coo_array((v, (i, j)), dtype=complex).tocsr(); sparse.csr_array(D); sparse.csc_matrix(D)
    sparse.csr_array((v, j, [0, 2, 2, 4])); sparse.csc_array((v, j, [0, 1, 4]), shape=(4, 2))
    sparse.csr_array((v, [2, 0, 1, 0], [0, 2, 4]))
    sparse.csr_array(([v[0], 2.0], ([0, 1], [1, 0])))
    sparse.coo_array(v); sparse.csr_array(v); sparse.csr_matrix(v)
    sparse.coo_array((v, ([3, 1, 0, 7],)))
    sparse.coo_array(D.reshape(2, 2, 3)); sparse.dia_array((D, [0, -1, 2]), shape=(4, 4))
    sparse.bsr_array((D.reshape(3, 2, 2), [0, 1, 1], [0, 2, 3]))
    sparse.bsr_matrix(A, blocksize=(1, 2))
    sparse.csr_array((2, 3)); sparse.csc_matrix((2, 3), dtype=int); sparse.csr_array(M)
    sparse.coo_matrix(A)
    sparse.diags_array(v); sparse.diags_array([v[1:], v, v[:2]], offsets=[-1, 0, 2], format="csr")
    sparse.diags([v[0], -2.0, 1.0], [-1, 0, 1], shape=(3, 4)); sparse.diags(v, 1, dtype=complex)
    sparse.spdiags(D, [0, -1, 2], 4, 4); sparse.diags_array(D, offsets=[0, 1, -1], shape=(4, 4))
    sparse.block_array([[A, None], [B, A]]); sparse.bmat([[M, D], [None, M]], format="csc")
    sparse.block_diag([A, M, [[2.0]]]); sparse.block_diag((M, M), format="csr")
    sparse.hstack([A, B]); sparse.vstack([A, B, A]); sparse.hstack([M, M], "csr", complex)
    sparse.vstack([M, sparse.eye(4)]); sparse.hstack((A.tocsc(), B.tocsc()))
    sparse.kron(A, B, format="csr"); sparse.kron(M, sparse.eye(5)); sparse.kron(D, A, "csc")
    sparse.kronsum(A @ B.T, A.T @ B); sparse.kronsum(M @ M.T, sparse.eye(2), format="coo")
    sparse.tril(A); sparse.triu(M, k=1); sparse.tril(A, -1, format="csc"); sparse.triu(D)
    sparse.eye_array(3); sparse.eye_array(2, 4, k=1, dtype=int, format="csr")
    sparse.eye(3) * A.sum()
    sparse.identity(3, format="csc"); sparse.random_array((5, 4), density=0.5, rng=1) * v[0]
    sparse.random(4, 4, 0.5, "csr", rng=2); sparse.rand(3, 3, 0.5, rng=3)
    sparse.issparse(A); sparse.issparse(D); sparse.isspmatrix(A); sparse.isspmatrix(M)
    sparse.isspmatrix_csc(M); sparse.isspmatrix_csr(M); isinstance(A, sparse.sparray)
    isinstance(M, sparse.spmatrix); isinstance(M, sparse.sparray); isinstance(A, sparse.csr_array)
    sparse.expand_dims(A, axis=0); sparse.swapaxes(A, 0, 1); sparse.permute_dims(A, (1, 0))
""")
CONCRETE = lines("""
    sparse.find(A); sparse.find(D); sparse.csr_array(sparse.lil_array(A.toarray()))
    sparse.csr_array([[0, 1], [2, 0]]); sparse.csr_array(([0, 1], ([0, 1], [0, 1])))
    sparse.csr_array(([True, True], ([0, 0], [0, 0]))); sparse.csr_array(([], ([], [])), (2, 2))
    sparse.csgraph.laplacian(A.T @ A); sparse.csgraph.connected_components(A.T @ A)
    sparse.csgraph.shortest_path(abs(A.T @ A)); sparse.csgraph.minimum_spanning_tree(M.T @ M)
""")


def operands(module, t):
    def built(make, a):
        return make(((t * a)[a.nonzero()], a.nonzero()), a.shape)

    return {
        "sparse": module,
        "A": built(module.csr_array, general((3, 4))),
        "B": built(module.csr_array, general((3, 4), seed=1)),
        "M": built(module.csc_matrix, general((3, 4), seed=2)),
        "D": t * general((3, 4), seed=3),
        "v": t * numpy.array([1.0, 2, 3, 4]),
        "i": [2, 0, 2, 1],
        "j": numpy.array([1, 0, 1, 3]),
    }


def test_constructors():
    check_spellings(operands, TRACEABLE, CONCRETE, variant="constructors")


def test_gradients_pass_through_the_constructors():
    def loss(module, t):
        given = operands(module, t)
        results = [eval(x, given) for x in TRACEABLE if x.startswith(("sparse.cs", "sparse.d"))]
        stacked = module.block_diag([x for x in results if x.ndim == 2])
        return module.kron(module.triu(stacked), given["A"]).power(2).real.sum()

    difference = (loss(scipy.sparse, 1 + 1e-6) - loss(scipy.sparse, 1 - 1e-6)) / 2e-6
    assert_close(jax.jit(jax.grad(lambda t: loss(sparse, t)))(1.0), difference)


def test_jax_values_have_jaxs_dtypes():
    with jax.enable_x64(False):
        made = sparse.csr_array(general()), sparse.eye(2), sparse.diags([1.0], shape=(2, 2))
        assert {x.dtype for x in made} == {numpy.dtype("float64")}
        made = [jnp.array(2) * x for x in made]
        assert {x.dtype for x in made} == {numpy.dtype("float32")}
        assert np.negative(sparse.csr_array([[1, 0]])).dtype == numpy.int32
        for given in ([2**40], ([0], [0])), [[2**40]], scipy.sparse.csr_array([[2**40]]):
            with pytest.raises(OverflowError, match="x64"):
                sparse.csr_array(given) @ jnp.ones(1)


def test_a_large_problem_is_never_dense(never_densify):
    line = sparse.diags(jnp.array([[-1.0], [2], [-1]]), [-1, 0, 1], shape=(400, 400))
    a = (sparse.kron(line, sparse.eye(400)) + sparse.kron(sparse.eye(400), line)).tocsr()
    assert (a != a.T).nnz == 0
    assert sparse.bmat([[a, None], [a[:5], a[:5]]])[:, ::2].sum(1).shape == (160_005, 1)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        (([1.0, 2], [0, 1], [0, 2, 1]), "indptr must not decrease"),
        (([1.0, 2], [0, 1], [1, 1, 2]), "should start with 0"),
        (([1.0, 2], [0, 1], [0, 1, 3]), "Last value of index pointer"),
        (([1.0, 2], [0, 1], [0, 2]), "index pointer size"),
        (([1.0, 2], [0, 2], [0, 1, 2]), "must be < 2"),
        (([1.0, 2], [0, -1], [0, 1, 2]), "must be >= 0"),
        (([1.0], [0, 1], [0, 1, 2]), "same size"),
        (([1.0, 2], ([0, 2], [0, 1])), "exceeds matrix dimension"),
    ],
)
def test_inconsistent_parts(parts, words):
    for make in sparse.csr_array, sparse.csc_matrix:
        with pytest.raises(ValueError, match=words):
            make((jnp.array(parts[0]), *parts[1:]), shape=(2, 2))


def test_traced_indices_name_the_dynamic_type():
    with pytest.raises(TypeError, match="DynamicArray"):
        jax.jit(lambda i: sparse.csr_array((jnp.ones(2), (i, i)), (2, 2)))(jnp.arange(2))


@pytest.mark.parametrize(
    "name", ["csr_matrix", "csc_array", "coo_array", "dia_matrix", "bsr_array"]
)
def test_scipys_files_load(name):
    scipy.sparse.save_npz(stream := io.BytesIO(), saved := getattr(scipy.sparse, name)(general()))
    assert_agrees(sparse.load_npz(io.BytesIO(stream.getvalue())), saved)
    with pytest.raises(np.FileFormatError):
        sparse.load_npz(io.BytesIO(stream.getvalue()[:-40]))


@pytest.mark.parametrize("path", ["sparse", "sparse.linalg", "sparse.csgraph"])
def test_each_of_scipys_names_is_offered(path):
    theirs, ours = (importlib.import_module(f"{top}scipy.{path}") for top in ("", "jnpdispatch."))
    for name in theirs.__all__:
        original = getattr(theirs, name)
        if inspect.ismodule(original) and name not in ("linalg", "csgraph"):
            assert getattr(ours, name) is original
            continue
        found = getattr(ours, name)
        assert name in ours.__all__
        if inspect.isfunction(original) and found is not original:
            assert f"Mirrors ``scipy.{path}.{name}``" in found.__doc__
            assert parameters(original) == parameters(found)[: len(parameters(original))], name


def parameters(f):
    return [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dia", "bsr", "lil", "dok"])
@pytest.mark.parametrize("interface", ["array", "matrix"])
def test_each_of_scipys_attributes_is_there_for_jax_values(format, interface):
    theirs = getattr(scipy.sparse, name := f"{format}_{interface}")([[1.0]])
    make = functools.partial(getattr(sparse, name), jnp.ones((1, 1)))
    assert [name for name in dir(theirs) if name[0] != "_" and not hasattr(make(), name)] == []


@pytest.mark.parametrize("xp", [numpy, jnp])
def test_entries_stay_in_the_order_given(xp):
    a = sparse.coo_array((xp.array([10.0, 20.0, 1.0]), ([1, 0, 1], [0, 1, 0])))
    assert_close([a.data, a.row, a.nnz], [numpy.array([10, 20, 1]), numpy.array([1, 0, 1]), 3])
    assert isinstance(a.data, xp.ndarray)
