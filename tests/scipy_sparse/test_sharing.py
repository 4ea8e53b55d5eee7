"""What SciPy's matrices share, list twice and take by name, against SciPy's own classes."""

import copy
import gc
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse
import scipy.sparse.linalg

import jnpdispatch as np
from jnpdispatch.scipy import sparse
from jnpdispatch.scipy.sparse import _methods, _sharing
from tests.scipy_sparse.spellings import lines
from tests.scipy_sparse.systems import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
DENSE = numpy.array([[1.0, 2], [0, 3]])
FORMATS = "csr", "csc", "coo", "bsr", "dia"
DERIVED = lines("""
    A.T; A.T.T; A.transpose(copy=True); A.transpose(None, True); A.real; A.conj(); 2 * A
    A.tocoo(); A.tocoo(copy=False); A.tocoo(True); A.tocoo(copy=False).T; A.reshape(1, 4)
    A.reshape(1, 4, copy=True); type(A)(A); type(A)(A, copy=True); module.coo_array(A)
    module.csr_matrix(A); module.csc_array(A); type(A)(A, dtype="float32"); copy.copy(A)
    copy.deepcopy(A)
""")


def after(module, xp, format, derived, change, t=2.0):
    """``A``, and a matrix made from it, after a statement that may change either."""
    names = {"module": module, "copy": copy, "t": t}
    names["A"] = getattr(module, f"{format}_array")(xp.array(DENSE))
    names["B"] = eval(derived, names)
    exec(change, names)
    return names["A"], names["B"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("xp", "t"), [(jnp, float), (numpy, jnp.float32)], ids=["jax", "numpy"])
def test_scaling_in_place_reaches_what_shares_the_values(format, xp, t):
    for derived in DERIVED:
        for change in "A *= t", "B /= t; B /= t", "A.data = A.data + 1; A *= t":
            wanted = after(scipy.sparse, numpy, format, derived, change)
            found = after(sparse, xp, format, derived, change, t(2))
            for ours, theirs in zip(found, wanted, strict=True):
                assert (ours.toarray() == theirs.toarray()).all(), (derived, change)


def test_a_traced_factor_reaches_them_too():
    def total(t):
        return after(sparse, jnp, "csr", "A.T", "A *= t", t)[1].sum()

    assert jax.jit(jax.value_and_grad(total))(2.0) == (12, 6)


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "lil", "dok"])
@pytest.mark.parametrize("derived", ["A.T", "type(A)(A)", "A.tocoo(copy=False)"])
def test_a_written_element_is_seen_or_is_an_error(format, derived):
    for change in "A.setdiag(7)", "A.setdiag(7, -1)", "A.resize(3, 3)":
        wanted = after(scipy.sparse, numpy, format, derived, change)
        changed, other = after(sparse, jnp, format, derived, change)
        assert_close(changed.toarray(), wanted[0].toarray())
        if other is changed:
            continue
        before = after(scipy.sparse, numpy, format, derived, "")[1].toarray()
        is_reached = wanted[1].shape == before.shape and (wanted[1].toarray() != before).any()
        if is_reached and "resize" not in change:
            for read in other.toarray, lambda other=other: jax.jit(np.sum)(other):
                with pytest.raises(np.DispatchError, match=r"shares its values .* copy=True"):
                    read()
        else:
            assert_close(other.toarray(), before)


def test_the_parts_of_a_complex_matrix_cannot_follow():
    A = sparse.csr_array(jnp.array(DENSE * 1j))
    imaginary = A.imag
    A *= 1j
    with pytest.raises(np.DispatchError, match="shares its values"):
        imaginary.toarray()


def test_sharing_keeps_nothing_alive():
    gc.collect()
    before, A = len(_sharing._members), sparse.csr_array(jnp.array(DENSE))
    for _ in range(5):
        A = A.T
    assert len(_sharing._members) == before + 1
    del A
    assert len(_sharing._members) == before


@pytest.mark.parametrize("name", ["coo_array", "csr_array"])
def test_duplicates_never_get_half_a_gradient(name):
    values = jnp.array([1.0, 2.0])
    indices = ([0, 0], [1, 1]) if name == "coo_array" else ([1, 1], [0, 2, 2])
    parts = (values, indices) if name == "coo_array" else (values, *indices)
    A = getattr(sparse, name)(parts, (2, 2))
    slope = jax.grad(lambda A: A.sum())(A)
    for read in (lambda: slope.data, lambda: (2 * slope).tocoo().data, lambda: _squares(A)):
        with pytest.raises(np.DispatchError, match="sum_duplicates"):
            read()
    assert jax.tree.structure(0.5 * slope) == jax.tree.structure(A)
    for merged in slope.copy(), pickle.loads(pickle.dumps(slope)):
        assert merged.data.tolist() == [1]
    assert A.data.tolist() == [1, 2]
    A.sum_duplicates()
    assert _squares(A) == 9


@jax.jit
def _squares(A):
    return (A.data**2).sum()


@pytest.mark.parametrize("shapes", [((2, 3, 4), (2, 4, 3)), ((3, 4), (2, 4, 3)), ((2, 3, 4), (4,))])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_dot_of_many_axes_is_numpys(rng, shapes, is_sparse):
    a, b = (rng.normal(size=shape) for shape in shapes)

    def dot(a, b):
        return sparse.coo_array(a).dot(sparse.coo_array(b) if is_sparse else b)

    for found in dot(jnp.array(a), b), jax.jit(dot)(a, b):
        assert sparse.issparse(found) == is_sparse
        assert_close(np.to_dense(found), numpy.dot(a, b))


# For the parameters that have no default. The others are given theirs.
REQUIRED = {"other": 0.0, "n": 2, "dtype": "float32", "i": 0, "j": 1, "values": 5.0}
REQUIRED |= {"format": "csc", "shape": (2, 2)}
BROKEN_IN_SCIPY = {("bsr_array", "setdiag"), ("bsr_matrix", "setdiag"), ("coo_matrix", "tensordot")}


@pytest.mark.parametrize("format", [*FORMATS, "lil", "dok"])
@pytest.mark.parametrize("interface", ["array", "matrix"])
def test_every_argument_by_name_and_by_position(format, interface):
    theirs, ours = (getattr(module, f"{format}_{interface}") for module in (scipy.sparse, sparse))
    assert inspect.signature(ours) == inspect.signature(theirs)
    methods = [name for name in _methods.METHODS if not name.startswith("_")]
    methods = [name for name in methods if (theirs.__name__, name) not in BROKEN_IN_SCIPY]
    for name in (x for x in methods if inspect.isfunction(getattr(theirs, x, None))):
        _, *parameters = inspect.signature(getattr(theirs, name)).parameters.values()
        if any(p.kind is p.VAR_POSITIONAL for p in parameters):
            continue  # reshape and resize, which have no names for their shapes
        given = {
            p.name: REQUIRED[p.name] if p.default is p.empty else p.default for p in parameters
        }
        given |= {"other": DENSE} if name == "tensordot" else {}
        leading = [given[p.name] for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        wanted = getattr(theirs(DENSE), name)(**given)
        for args, kwargs in ((), given), (leading, {}):
            found = getattr(ours(jnp.array(DENSE)), name)(*args, **kwargs)
            assert (found is None) == (wanted is None), name
            if wanted is not None:
                pair = (x.toarray() if sparse.issparse(x) else x for x in (found, wanted))
                numpy.testing.assert_allclose(*map(numpy.asarray, pair), err_msg=name)


@pytest.mark.parametrize(
    "expression", lines("A; A + B; A @ B; 3 * A; A**3; A.H; (A @ B).T; A + (B + A); C")
)
def test_an_operator_knows_what_it_was_made_of(expression):
    def made(linalg):
        names = {"A": linalg.aslinearoperator(DENSE), "B": linalg.aslinearoperator(DENSE**2)}
        return eval(expression, names | {"C": linalg.LinearOperator((2, 2), DENSE.dot)})

    def matrices(operator):
        return [x @ numpy.eye(2) if hasattr(x, "matvec") else x for x in operator.args]

    ours = made(sparse.linalg)
    numpy.testing.assert_equal(matrices(ours), matrices(made(scipy.sparse.linalg)))
    if expression in ("A + B", "A @ B", "3 * A"):
        for rebuilt in pickle.loads(pickle.dumps(ours)), jax.tree.map(lambda x: x, ours):
            numpy.testing.assert_equal(matrices(rebuilt), matrices(ours))


def test_a_matrix_that_is_added_to_itself_changes_its_sharers_once():
    for found in after(sparse, jnp, "lil", "type(A)(A)", "A += A"):
        assert_close(found.toarray(), 2 * DENSE)
