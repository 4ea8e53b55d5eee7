"""Draws from the normal distribution whose precision is a sparse matrix."""

import functools
import math
from collections.abc import Sequence
from typing import NoReturn

import jax
import numpy
from numpy.typing import NDArray

from jnpdispatch import extend
from jnpdispatch._callback import call_host
from jnpdispatch.containers.sparse.array import SparseArray
from jnpdispatch.containers.sparse.plan.matrices import as_scipy

from . import multifrontal, on_host, sparse, superlu
from .factors import Settings
from .kernel import Step
from .sparse import Factored


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _correlated(settings: Settings, given: Factored, noise: jax.Array) -> jax.Array:
    """``inv(L.H) @ noise``, where ``A = L @ L.H`` in some order of the unknowns."""
    matrix, factors = given.completed(settings)
    read, sent = on_host.sending(matrix)

    def draw(noise: NDArray, *sent: NDArray) -> NDArray:
        found = superlu.draw(as_scipy(*read(*sent)), noise)
        return numpy.full_like(noise, numpy.nan) if found is None else found

    def by_host() -> jax.Array:
        return call_host(draw, noise, noise, *sent)  # type: ignore[no-any-return]

    if factors is None:
        return by_host()
    assert isinstance(matrix, SparseArray)
    return sparse.unless_passed(*multifrontal.step(Step.SAMPLE, matrix, factors, noise), by_host)


def _refuse(*_: object) -> NoReturn:
    raise extend.DispatchError(
        "Solver.sample has no derivative in the matrix. If the matrix is B.T @ B, write "
        "solver(B.T @ noise), which has one. Else use jax.lax.stop_gradient(solver)."
    )


_correlated.defjvp(_refuse, symbolic_zeros=True)


def _in_program(
    static: tuple[Settings, jax.tree_util.PyTreeDef, tuple[int, ...]],
    key: jax.Array,
    *arrays: jax.Array,
) -> jax.Array:
    settings, structure, shape = static
    given: Factored = jax.tree.unflatten(structure, arrays)
    size, dtype = given.matrix.shape[-1], multifrontal.working_dtype(given.matrix.dtype)
    noise = jax.random.normal(key, (math.prod(shape), size), dtype)
    draws = _correlated(settings, given.astype(dtype), noise.T).T if noise.size else noise
    return draws.reshape(*shape, size)


def sample(given: Factored, settings: Settings, key: jax.Array, shape: Sequence[int]) -> jax.Array:
    if given.matrix.ndim != 2:
        raise ValueError(f"Solver.sample: {given.matrix!r} is a batch. Use jax.vmap.")
    arrays, structure = jax.tree.flatten(given)
    return extend.run_compiled(_in_program, (settings, structure, tuple(shape)), key, *arrays)  # type: ignore[no-any-return]
