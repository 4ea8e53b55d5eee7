"""Solvers on a sharded matrix, and inside shard_map."""

import jax
import numpy
import pytest
import scipy.sparse.linalg

import jnpdispatch as np
from benchmarks.collectives import innermost_loop, traffic
from jnpdispatch.scipy.sparse import linalg
from tests.helpers import assert_same, slow

pytestmark = [pytest.mark.devices(4), pytest.mark.usefixtures("never_densify")]
shard = np.sparse.shard


def poisson(*grid, shift=0.0):
    laplacian = scipy.sparse.linalg.LaplacianNd(grid, boundary_conditions="dirichlet").tosparse()
    return (
        (shift * scipy.sparse.eye_array(laplacian.shape[0]) - laplacian).astype("float32").tocsr()
    )


def waves(size):
    return numpy.cos(numpy.arange(size, dtype="float32") / 7)


def assert_stays_split(program, size):
    """No device holds a whole vector."""
    text = program.as_text().partition("\n")[2]
    assert "collective-permute" in text and f"{size}]" not in text and f"[{size}," not in text


SOLVES = {
    "cg": lambda A, b: linalg.cg(A, b, M=np.sparse.preconditioner(A, "jacobi"))[0],
    "solve": np.linalg.solve,
    "lsmr": lambda A, b: linalg.lsmr(A, b)[0],
    "damped": lambda A, b: linalg.lsqr(A, b, damp=1e-3)[0],
    "minres": lambda A, b: linalg.minres(A, b)[0],
    "bicgstab": lambda A, b: linalg.bicgstab(A, b)[0],
    "bicg": lambda A, b: linalg.bicg(A, b)[0],
    "gmres": lambda A, b: linalg.gmres(A, b)[0],
}


@pytest.mark.parametrize("name", [x if x in ("cg", "solve", "lsmr") else slow(x) for x in SOLVES])
def test_a_solve_and_its_gradient_stay_split(name, mesh):
    matrix, b = poisson(104, 23, shift=2), waves(2392)
    A, x = shard(matrix, mesh), scipy.sparse.linalg.spsolve(matrix.tocsc(), b)

    def total(b, A):
        found = SOLVES[name](A, b)
        return np.sum(found * b), found

    split = jax.device_put(b, A.sharding)
    program = jax.jit(jax.grad(total, has_aux=True)).lower(split, A).compile()
    slope, found = program(split, A)
    assert_same((found, slope), (x, 2 * x), 1e-3)
    assert found.sharding.is_equivalent_to(A.sharding, 1)
    assert_stays_split(program, 2392)


@pytest.mark.parametrize("name", ["eigsh", slow("svds")])
def test_eigenvalues_stay_split(name, mesh):
    matrix = poisson(28, 5)
    A = shard(matrix, mesh)
    program = jax.jit(lambda A: getattr(linalg, name)(A, 2)).lower(A).compile()
    values = program(A)[name == "svds"]
    assert_same(values, numpy.linalg.eigvalsh(matrix.toarray())[-2:], 1e-4)
    if name == "eigsh":
        assert_stays_split(program, 140)


@pytest.mark.parametrize("kind", [None, "jacobi"])
def test_a_step_of_cg_has_one_exchange_and_two_sums(kind, mesh):
    A = shard(poisson(16, 5, 4), mesh)
    M, b = kind and np.sparse.preconditioner(A, kind), jax.device_put(waves(320), A.sharding)
    program = jax.jit(lambda A, M, b: linalg.cg(A, b, M=M)).lower(A, M, b).compile()
    step = traffic(innermost_loop(program.as_text()), 4)
    assert step.counts == {"collective-permute": 2, "all-reduce": 2}  # one round for each neighbour
    assert step.received.max() <= 4 * (2 * 20 + 3)


def steps_of_cg(A, b, M):
    steps = []
    x, info = linalg.cg(A, b, M=M, rtol=1e-5, callback=steps.append)
    jax.effects_barrier()
    assert info == 0
    return x, len(steps)


@pytest.mark.extra("pyamg")
def test_multigrid(mesh):
    matrix, b = poisson(140, 99, shift=1e-3), waves(13860)
    whole, A = np.sparse.asarray(matrix), shard(matrix, mesh)
    on_one, M = (np.sparse.preconditioner(x, "amg") for x in (whole, A))
    split = jax.device_put(b, A.sharding)
    assert_same(M(split), on_one(b), 1e-3)
    assert [type(level.matrix).__name__[:2] for level in M._levels] == ["Sh", "Sh", "Sp"]
    expected, steps = steps_of_cg(whole, b, on_one)
    program = jax.jit(lambda A, M, b: linalg.cg(A, b, M=M, maxiter=steps + 2))
    x, info = program(A, M, split)
    assert info == 0
    assert_same(x, expected, 1e-2)
    assert_stays_split(program.lower(A, M, split).compile(), 13860)


@pytest.mark.extra("pyamg")
@pytest.mark.parametrize("kind", ["jacobi", "amg"])
def test_refreshing_under_jit(kind, mesh):
    matrix, b = poisson(24, 20), waves(480)
    whole, A = np.sparse.asarray(matrix), shard(matrix, mesh)
    refreshed = jax.jit(lambda M, A: M.refresh(3 * A + np.lazy.eye(480)))
    found, expected = (refreshed(np.sparse.preconditioner(x, kind), x) for x in (A, whole))
    assert jax.tree.structure(found) == jax.tree.structure(np.sparse.preconditioner(A, kind))
    assert_same(found(b), expected(b), 1e-4)


@pytest.mark.usefixtures("in_the_mesh")
def test_batches_of_solves(mesh):
    matrix, sides = poisson(12, 2, shift=1), waves(72).reshape(3, 24)
    A, inverse = shard(matrix, mesh), numpy.linalg.inv(matrix.toarray())
    assert_same(jax.vmap(lambda b: linalg.cg(A, b)[0])(sides), sides @ inverse, 1e-3)
    assert_same(jax.jacrev(lambda b: linalg.gmres(A, b)[0])(sides[0]), inverse, 1e-3)


def test_an_uneven_matrix_is_solved_by_a_loop(mesh):
    matrix, b = poisson(11, 3, shift=1), waves(33)
    A = shard(matrix, mesh)
    assert "a checked loop" in np.explain(np.linalg.solve, A, b)
    assert_same(np.linalg.solve(A, b), numpy.linalg.solve(matrix.toarray(), b), 1e-4)


def normal_equations(A, b):
    a = np.lazy.aslinear(A)
    return np.linalg.solve(a.T @ a + np.lazy.eye(12), b)


ON_EACH_DEVICE = SOLVES | {
    "solve": lambda A, b: np.linalg.solve(np.LinearMap(lambda x: A @ x, 12), b),
    "normal equations": normal_equations,
    "eigsh": lambda A, b: linalg.eigsh(A, 2)[0],
    "expm_multiply": lambda A, b: linalg.expm_multiply(-A, b),
}


@pytest.mark.parametrize(
    "name", [x if x in ("cg", "gmres", "solve") else slow(x) for x in ON_EACH_DEVICE]
)
def test_a_loop_on_each_device(name):
    A, mesh = np.sparse.asarray(poisson(4, 3, shift=1)), jax.make_mesh((4,), ("x",))

    def results(scale, b):
        return ON_EACH_DEVICE[name](scale[0] * A, b[0])[None]

    def of_one_side(scale):
        return results(scale, waves(12)[None])

    split = jax.NamedSharding(mesh, jax.P("x"))
    given = numpy.arange(1, 5, dtype="float32"), waves(48).reshape(4, 12)
    for f, operands in (results, given), (of_one_side, given[:1]):
        on_each = jax.shard_map(f, mesh=mesh, out_specs=jax.P("x"))
        expected = jax.jit(jax.vmap(f))(*(x[:, None] for x in operands))[:, 0]
        assert_same(jax.jit(on_each)(*jax.device_put(operands, split)), expected, 1e-3)
