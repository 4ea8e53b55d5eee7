"""Implicit time steps. The oracle is diffrax with its own dense solver."""

import diffrax
import jax
import jax.numpy as jnp
import pytest

import jnpdispatch as np
from jnpdispatch.interop.diffrax import Sparse
from jnpdispatch.interop.lineax import Direct
from tests.helpers import assert_same, primitives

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


@pytest.mark.parametrize("kind", ["Sparse", pytest.param("Direct", marks=pytest.mark.exhaustive)])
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
