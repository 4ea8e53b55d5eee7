"""``expm_multiply`` and ``expm``: SciPy's on concrete values, and a Taylor series in a program."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse.linalg
from jax.typing import ArrayLike

from jnpdispatch._solvers.spectra import exponential
from jnpdispatch.containers.linear.map import LinearMap, compiled
from jnpdispatch.containers.linear.spaces import Vector, has_blocks
from jnpdispatch.containers.sparse import construct
from jnpdispatch.containers.sparse.array import is_traced
from jnpdispatch.containers.sparse.assembly import Values
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse

from .._base import spell, to_scipy
from .._convert import Kind, as_sparse, kind_of
from .._mirror import falls_through, mirrors
from . import _in_scipy, _operands
from ._direct import sparse_operand, sparse_result
from ._hooks import dense
from ._in_scipy import Arguments
from ._operands import Operand

_SOURCE, _WHO = scipy.sparse.linalg, "sparse.linalg.expm_multiply"
_NOTE = """It runs under ``jit`` and ``vmap``, and has derivatives in ``A``, ``B``, ``start`` and
``stop``. There, the norm of ``A`` times the time between results may be up to about 50,000."""


def _moments(interval: Arguments, dtype: jnp.dtype) -> jax.Array:
    real = jnp.finfo(dtype).dtype
    return jnp.linspace(**interval, dtype=real) if interval else jnp.ones(1, real)


def _multiply(a: Operand, b: Values, interval: Arguments, trace: complex | None) -> jax.Array:
    dtype = _operands.working_dtype(a, b)
    if isinstance(a.given, LinearMap):
        arguments = a.as_map(dtype), jnp.asarray(b, dtype), _moments(interval, dtype)
        found = compiled(exponential.in_closed_form, *arguments)
        if found is not None:
            return found if interval else found[0]
    if b.size and a.is_concrete and not is_traced(b, interval):
        with jax.core.eval_context():
            times = {key: numpy.asarray(x).item() for key, x in interval.items()}
            matrix, wide = a.on_host(dtype), numpy.promote_types(dtype, float)
            if isinstance(matrix, scipy.sparse.linalg.LinearOperator):
                trace = trace or 0  # it only saves time, and SciPy's estimate of it is random
            else:
                matrix = matrix.astype(numpy.promote_types(matrix.dtype, float))
            result = _in_scipy.exponential(matrix, numpy.asarray(b, wide), times, trace)
        return _operands.as_results(result, dtype)
    traced = a.as_map(dtype)
    results = exponential.evolved(traced, jnp.asarray(b, traced.dtype), _moments(interval, dtype))
    return results if interval else results[0]


@mirrors(_SOURCE, _NOTE)
def expm_multiply(
    A: object,
    B: Vector,
    start: ArrayLike | None = None,
    stop: ArrayLike | None = None,
    num: int | None = None,
    endpoint: bool | None = None,
    traceA: complex | None = None,
) -> Any:
    given = {"start": start, "stop": stop, "num": num, "endpoint": endpoint}
    interval = {name: x for name, x in given.items() if x is not None}
    if interval and (start is None or stop is None):
        raise TypeError(f"{_WHO}: an interval of times needs both start and stop.")
    if _operands.are_numpys([A, B, start, stop, traceA]):
        return _in_scipy.exponential(A, B, interval, traceA)
    a, is_sparse = Operand(A, _WHO), is_any_sparse(B) and B.ndim == 2 and not interval
    inputs, trace = a.spaces()[1], None if is_traced(traceA) else traceA
    apply = functools.partial(_multiply, a, interval=interval, trace=trace)
    if has_blocks(B) or (not inputs.is_flat and inputs.holds(B, _WHO)):
        found = apply(_operands.flat_vector(B, inputs, _WHO, "B"))
        return found if interval else _operands.shaped_solution(found, a, B, B)
    b = B if is_sparse else dense(B)
    if b.ndim not in (1, 2) or b.shape[0] != a.shape[0]:
        raise ValueError(f"{_WHO}: the shapes of A, {a.shape}, and B, {b.shape}, do not match.")
    if is_sparse and is_any_sparse(a.given):
        return spell(sparse_result(apply, a.given, b, _WHO), _kind(B))
    return apply(dense(b))


def _kind(x: object) -> Kind:
    return kind_of(x) if kind_of(x).format == "csc" else kind_of(x).to("csr")


@falls_through(
    _SOURCE, "It has derivatives. Of traced values, it stores each connected component's block."
)
def expm(A: object) -> object:
    who = "sparse.linalg.expm"
    if not is_traced(A):
        found = _SOURCE.expm(to_scipy(A, who))
        return (
            spell(as_sparse(found), kind_of(found)) if is_any_sparse(found) else jnp.asarray(found)
        )
    if not is_any_sparse(A):
        return jax.scipy.linalg.expm(dense(A))
    matrix = sparse_operand(A, who)
    with jax.core.eval_context():
        identity = construct.eye(len(matrix), dtype=bool)
    apply = functools.partial(_multiply, Operand(matrix, who), interval={}, trace=None)
    return spell(sparse_result(apply, matrix, identity, who), _kind(A))
