"""Other libraries take our matrices, and give what they give for SciPy's."""

import io
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import networkx
import numpy
import pyamg
import pytest
import scipy.integrate
import scipy.io
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
from sklearn import cluster, decomposition, linear_model, metrics, preprocessing

import jnpdispatch as np
from jnpdispatch.scipy import sparse
from tests.left_out import assert_left_out
from tests.scipy_sparse.systems import assert_close, hermitian, vector

SIDE = 50
LINE = scipy.sparse.diags_array([-1.0, 2.5, -1.0], offsets=[-1, 0, 1], shape=(SIDE, SIDE))
MATRIX, B = scipy.sparse.kronsum(LINE, LINE, "csr"), vector(SIDE**2)
L, graphs = scipy.sparse.linalg, scipy.sparse.csgraph


def written(a):
    scipy.io.mmwrite(stream := io.BytesIO(), a)
    return scipy.io.mmread(io.BytesIO(stream.getvalue()), spmatrix=False)


CALLS = {
    "csr_array": scipy.sparse.csr_array,
    "csr_array, copied": lambda a: scipy.sparse.csr_array(a, copy=True),
    "csc_matrix": scipy.sparse.csc_matrix,
    "coo_array": scipy.sparse.coo_array,
    "lil_matrix": scipy.sparse.lil_matrix,
    "dok_array": scipy.sparse.dok_array,
    "bmat": lambda a: scipy.sparse.bmat([[a, None], [None, a]]),
    "vstack": lambda a: scipy.sparse.vstack([a, a]),
    "triu": scipy.sparse.triu,
    "mmwrite": written,
    "spsolve": lambda a: L.spsolve(a, B),
    "splu": lambda a: L.splu(a.tocsc()).solve(B),
    "cg": lambda a: L.cg(a, B, rtol=1e-12)[0],
    "gmres": lambda a: L.gmres(a, B, rtol=1e-12)[0],
    "lsqr": lambda a: L.lsqr(a, B, atol=1e-12, btol=1e-12)[0],
    "eigsh": lambda a: L.eigsh(a, 1, sigma=0)[0],
    "expm_multiply": lambda a: L.expm_multiply(-a, B),
    "connected_components": graphs.connected_components,
    "dijkstra": lambda a: graphs.dijkstra(abs(a), indices=0),
    "laplacian": graphs.laplacian,
    "linprog": lambda a: (
        scipy.optimize.linprog(B[:99], a[:99, :99], B[:99] ** 2, bounds=(0, 1)).fun
    ),
    "solve_ivp": lambda a: scipy.integrate.solve_ivp(
        lambda _, y: -(a @ y), (0, 0.01), B, "BDF", jac=-a
    ).y[:, -1],
    "normalize": preprocessing.normalize,
    "StandardScaler": lambda a: preprocessing.StandardScaler(with_mean=False).fit_transform(a),
    "Ridge": lambda a: linear_model.Ridge(tol=1e-12).fit(a, B).coef_,
    "Lasso": lambda a: linear_model.Lasso(1e-3).fit(a, B).coef_,
    "LogisticRegression": lambda a: linear_model.LogisticRegression().fit(a, B > 0).coef_,
    "TruncatedSVD": lambda a: decomposition.TruncatedSVD(random_state=0).fit(a).singular_values_,
    "KMeans": lambda a: cluster.KMeans(2, random_state=0).fit(a).inertia_,
    "cosine_similarity": lambda a: metrics.pairwise.cosine_similarity(a, dense_output=False),
    "networkx": lambda a: networkx.from_scipy_sparse_array(a).size("weight"),
    "ruge_stuben_solver": lambda a: pyamg.ruge_stuben_solver(a).solve(B, tol=1e-12),
    "smoothed_aggregation": lambda a: pyamg.smoothed_aggregation_solver(a).solve(B, tol=1e-12),
}


def result_of(call, a):
    with warnings.catch_warnings(action="ignore"):
        found = call(a)
    return (
        scipy.sparse.csr_array(found) @ vector(found.shape[1]) if sparse.issparse(found) else found
    )


@pytest.mark.parametrize("name", CALLS)
def test_a_matrix_of_numpy_values_is_taken_and_never_made_dense(name, compiles):
    wanted = result_of(CALLS[name], MATRIX.copy())
    with jax.enable_x64(False):
        tracemalloc.start()
        found = result_of(CALLS[name], sparse.csr_array(MATRIX, copy=True))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert_close(found, wanted, 1e-9)
    assert peak < 2 * SIDE**4 and not compiles


def test_a_concrete_matrix_of_jax_values_is_right_or_refused(never_densify):
    refused = []
    for name, call in CALLS.items():
        a = np.negative(sparse.csr_array(-MATRIX))
        try:
            found = result_of(call, a)
        except (TypeError, ValueError):
            refused.append(name)
            found = result_of(call, a.copy())
        assert_close(found, result_of(call, MATRIX.copy()), 1e-6)
        assert_close(a @ jnp.asarray(B), MATRIX @ B)
    assert_left_out("libraries", refused, CALLS)


@pytest.mark.parametrize("make", [np.SparseArray, np.sparse.DynamicArray])
def test_scipys_own_solvers_take_our_plain_types(make):
    a, b = hermitian(), vector()
    exact = numpy.linalg.solve(a, b)
    with warnings.catch_warnings(action="error"):
        for solve in L.cg, L.bicgstab, L.bicg, L.minres:
            assert_close(solve(make(a), b, rtol=1e-12)[0], exact)
        assert_close(L.gmres(make(a).to_scipy(), b, rtol=1e-12)[0], exact)
        assert_close(L.lsqr(make(a), b, atol=1e-12, btol=1e-12)[0], exact)
        assert_close(L.eigsh(make(a), 2)[0], numpy.linalg.eigvalsh(a)[-2:])
        assert_close(L.svds(make(a), 2)[1], numpy.linalg.eigvalsh(a)[-2:])


def test_scipy_takes_our_operators_for_its_own():
    a, b = hermitian(), vector()
    operator = sparse.linalg.aslinearoperator(sparse.csr_array(a))
    found = scipy.optimize.lsq_linear(2 * operator, b, lsmr_tol=1e-13)
    assert_close(found.x, numpy.linalg.solve(2 * a, b))
    assert isinstance(L.aslinearoperator(a), sparse.linalg.LinearOperator)
