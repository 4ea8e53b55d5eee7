"""Implicit time steps. The oracle is diffrax with its own dense solver."""

import diffrax
import jax
import jax.numpy as jnp
import pytest

import jnpdispatch as np
from jnpdispatch.interop.diffrax import Sparse
from jnpdispatch.interop.lineax import Direct
from tests.helpers import assert_same, primitives, slow

N = 37


def evolve(solver, rate, height):
    A = np.sparse.diags([40.0, -80.0, 40.0], [-1, 0, 1], (N, N))

    def slope(t, y, _):
        u, v = y["u"], y["v"]
        return {"u": A @ u + rate * u * (1 - v) + t, "v": jnp.where(u > 0, u, 0) ** 2 - v}

    start = {"u": height * jnp.sin(jnp.linspace(0, 3, N)), "v": jnp.zeros(N)}
    solution = diffrax.diffeqsolve(
        *(diffrax.ODETerm(slope), solver, 0, 1, 0.1, start),
        saveat=diffrax.SaveAt(ts=[0.45, 1]),
        stepsize_controller=diffrax.PIDController(1e-7, 1e-9),
    )
    return (solution.ys["u"] ** 2).sum() + solution.ys["v"].sum()


def gradient(solver):
    return jax.value_and_grad(lambda *given: evolve(solver, *given), (0, 1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["Sparse", "Direct"])
def test_values_and_gradients(kind):
    plain = diffrax.Kvaerno5(root_finder=diffrax.VeryChord(1e-7, 1e-9, linear_solver=Direct()))
    ours, square = Sparse(diffrax.Kvaerno5()) if kind == "Sparse" else plain, f"[{2 * N},{2 * N}]"
    with jax.enable_x64(True):
        dense, sparse = (jax.jit(gradient(x)).trace(3.0, 1.0) for x in (diffrax.Kvaerno5(), ours))
        assert_same(*(x.lower().compile()(3.0, 1.0) for x in (sparse, dense)), 1e-6)
        assert square in str(dense.jaxpr)
        if kind == "Sparse":
            assert square not in str(sparse.jaxpr)
        else:  # diffrax's own derivative is dense
            assert square not in primitives(lambda rate: evolve(plain, rate, 1.0), 3.0)


def test_other_solvers_are_refused():
    with pytest.raises(TypeError, match=r"not a Tsit5.*Direct\(\)"):
        Sparse(diffrax.Tsit5())


@pytest.mark.parametrize("adjoint", [diffrax.ForwardMode, slow(diffrax.DirectAdjoint)])
def test_a_step_onto_a_jump_with_adjoints_that_set_the_kind_of_scan(adjoint):
    def final(rate):
        term = diffrax.ODETerm(lambda t, y, _: rate * (t < 1) * jnp.ones(1))
        return diffrax.diffeqsolve(
            *(term, Sparse(diffrax.Kvaerno3()), 0.22, 2, 0.9, jnp.zeros(1)),
            stepsize_controller=diffrax.PIDController(1e-3, 1e-5, jump_ts=[1.0]),
            adjoint=adjoint(),
            max_steps=16,
        ).ys[0, 0]

    derivative = jax.jacfwd if adjoint is diffrax.ForwardMode else jax.grad
    assert_same(jax.jit(derivative(final))(1.0), jnp.array(0.78))


@pytest.mark.exhaustive
def test_steps_on_an_unstructured_mesh_take_a_pattern(size=90):
    heads, tails = jnp.arange(size), (jnp.arange(size) ** 2 + 1) % size

    def slope(t, u, rate):
        flows = rate * (u[heads] - u[tails])
        return (-(u**3)).at[heads].add(-flows).at[tails].add(flows)

    def energy(rate, solver):
        start, controller = jnp.cos(jnp.arange(size)), diffrax.PIDController(1e-5, 1e-6)
        term = diffrax.ODETerm(slope)
        found = diffrax.diffeqsolve(
            term, solver, 0, 1, 0.1, start, rate, stepsize_controller=controller
        )
        return (found.ys**2).sum()

    pattern = np.sparse.jacobian_pattern(lambda u: slope(0, u, 1.0), jnp.zeros(size))
    solvers = Sparse(diffrax.Kvaerno3(), pattern=pattern), diffrax.Kvaerno3()
    ours, dense = (jax.jit(jax.value_and_grad(energy), static_argnums=1)(2.0, x) for x in solvers)
    assert_same(ours, dense, 1e-3)
