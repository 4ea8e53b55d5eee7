"""What a GPU would run, seen from any machine: programs lowered for CUDA, and eager calls."""

import re

import jax
import jax.numpy as jnp
import numpy
import pytest
import scipy.sparse

import jnpdispatch as np
from jnpdispatch.containers.sparse.kernels import forms, xla_gpu
from jnpdispatch.scipy.sparse import linalg
from tests.containers.sparse.test_eager import CALLS, operands
from tests.containers.sparse.test_kernels import banded, filled, mixed, scattered
from tests.helpers import assert_same, holey

pytestmark = pytest.mark.usefixtures("never_densify")
S, D = np.sparse.asarray, np.sparse.DynamicArray

PRODUCTS = {
    "A @ x": lambda a, x: a @ x[:, 0],
    "A @ X": lambda a, x: a @ x,
    "A.T @ y": lambda a, x: a.T @ x[:, 0],
    "A.T @ Y": lambda a, x: a.T @ x,
    "sampled": lambda a, x: np.sparse.sampled_matmul(x, x.T, a),
    "gradient": lambda a, x: jax.grad(lambda x: np.sum((a @ x) ** 2))(x),
}


def for_cuda(f, *args):
    return jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def foreign_calls(text):
    """All but those of JAX's own dense linear algebra."""
    return {x for x in re.findall(r"custom_call @(\w+)", text) if not x.startswith("cu")}


def poisson(side):
    line = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side))
    return S(scipy.sparse.kronsum(line, line).astype("float32"))


def test_a_call_to_the_host_would_be_seen():
    """Where there is no GPU, JAX refuses to lower it."""
    with pytest.raises((AssertionError, ValueError), match=r"callback|lowering platform"):
        assert not foreign_calls(for_cuda(lambda x: jax.pure_callback(abs, x, x), jnp.ones(2)))


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("make", [S, D], ids=["static", "dynamic"])
def test_a_product_stays_on_the_device_and_does_not_grow(name, make, rng):
    for kind in (lambda n: scattered(rng, (n, n), 30)), (lambda n: banded(n, 17 + n // 40)):
        small, large = (
            for_cuda(PRODUCTS[name], make(filled(rng, kind(n))), jnp.ones((n, 32), "float32"))
            for n in (600, 4000)
        )
        assert not foreign_calls(large)
        assert large.count("\n") <= small.count("\n") + 20
        assert "dot_general" not in large  # whose default precision on a GPU is below float32's


@pytest.mark.parametrize("name", ["cg", "minres", "bicgstab", "gmres", "lsmr", "eigsh"])
def test_a_loop_stays_on_the_device(name):
    def solve(a, b):
        return linalg.eigsh(a, 2, v0=b) if name == "eigsh" else getattr(linalg, name)(a, b)

    assert not foreign_calls(for_cuda(solve, poisson(30), jnp.ones(900, "float32")))


@pytest.mark.extra("pyamg")
def test_a_multigrid_cycle_stays_on_the_device():
    cycle = np.sparse.preconditioner(poisson(60), "amg")
    assert not foreign_calls(for_cuda(lambda m, b: m(b), cycle, jnp.ones(3600, "float32")))


def test_one_traced_function_gets_the_kernels_of_each_platform(rng):
    matrix = mixed(rng, 600)
    given = S(matrix), holey(rng, (607, 5), 1)
    traced = jax.jit(np.matmul).trace(*given)
    texts = {x: traced.lower(lowering_platforms=(x,)).as_text() for x in ("cpu", "cuda", "tpu")}
    with np.options(kernels="gpu"):
        forced = jax.jit(np.matmul).trace(*given).lower(lowering_platforms=("cpu",)).as_text()
    with np.options(kernels="cpu"):
        assert for_cuda(np.matmul, *given) == texts["tpu"]
    assert forced == texts["cuda"] not in (texts["cpu"], texts["tpu"])
    exported = jax.export.export(jax.jit(np.matmul), platforms=("cpu", "cuda"))(*given)
    assert_same(exported.call(*given), matrix @ given[1])


def test_a_forward_product_scatters_at_most_two_terms_into_a_row(rng, monkeypatch):
    """More would be added in an order that changes from run to run."""
    scattered_to, scatter_add = [], jax.lax.scatter_add_p.bind

    def watching(total, at, *args, **kwargs):
        if not isinstance(at, jax.core.Tracer):
            scattered_to.append(numpy.asarray(at)[numpy.asarray(at) < len(total)])
        return scatter_add(total, at, *args, **kwargs)

    monkeypatch.setattr(jax.lax.scatter_add_p, "bind", watching)
    part = S(mixed(rng, 600))._pattern.layout.parts[-1]
    with jax.disable_jit():
        xla_gpu.of_part(part, forms.Y, jnp.ones(part.size), jnp.ones(607))
    assert [numpy.bincount(at).max() for at in scattered_to] == [2]


def test_a_long_row_is_accurate():
    row = S(scipy.sparse.csr_array(numpy.full((1, 500_000), 0.1, "float32")))
    with np.options(kernels="gpu"):
        found = jax.jit(lambda a, x: (a @ x, a @ x[:, 0]))(row, jnp.ones((500_000, 2), "float32"))
    numpy.testing.assert_allclose(numpy.append(*found), 50_000, rtol=1e-5)


def test_an_eager_call_compiles_nothing_whatever_the_backend(rng, compiles, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    for n in 9, 14:
        compiles.clear()
        given = operands(rng, n)
        results = [CALLS[kind](*given) for kind in ("products", "indexing")], D(given[0])
        jax.block_until_ready(results)
    assert not compiles


def test_the_report_names_the_kernels(capsys):
    with np.options(kernels="gpu"):
        np.show_config()
    assert "kernels: plain JAX, spelt for a GPU, by the option" in capsys.readouterr().out
    with pytest.raises(ValueError, match="'auto', 'cpu' or 'gpu'"):
        np.set_options(kernels="cuda")


@pytest.mark.parametrize("name", ["cg", "lsmr", "eigsh", "gmres"])
def test_solvers_multiply_by_dense_blocks_in_full_precision(name):
    def solve(a, b):
        return linalg.eigsh(a, 2, v0=b) if name == "eigsh" else getattr(linalg, name)(a, b)

    blocks = np.BlockMatrix.partition(jnp.eye(100, dtype="float32"), 50)
    lines = for_cuda(solve, blocks, jnp.ones(100, "float32")).splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and [line for line in products if "HIGHEST" not in line] == []
