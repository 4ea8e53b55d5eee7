"""Direct solves of either sparse type, at once or in a program, and their derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch import extend
from jnpdispatch._callback import call_host
from jnpdispatch.extend import accumulator

from ..array import SparseArray
from ..coordinates import Indices
from ..dynamic.array import DynamicArray, is_dynamic
from ..kernels import host, leaves, tiers
from ..pattern import Pattern
from . import factors
from .factors import Factors, Keeper, Method

Sparse = SparseArray | DynamicArray


def host_values(matrix: Sparse, dtype: Any) -> Indices | None:
    """The values of one concrete ``SparseArray``, as a solve in this dtype sees them."""
    if not isinstance(matrix, SparseArray) or matrix._batch:
        return None
    pattern, leaf = matrix._upright()
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        return None
    with host.running(host.Placement()):
        return numpy.asarray(leaves.unpack(pattern, leaf), accumulator(dtype))


def finder(
    matrix: Sparse, method: Method, keeper: Keeper | None
) -> tuple[Callable[..., Factors], list[Any]]:
    """What a program sends to the host, and the function that finds factors from that."""
    values, shape = lax.stop_gradient(matrix.values), matrix.shape
    if isinstance(matrix, SparseArray):
        return functools.partial(factors.find, matrix._pattern, method=method, keeper=keeper), [
            values
        ]

    def find(values: Indices, rows: Indices, columns: Indices) -> Factors:
        count = int((rows < shape[0]).sum())
        pattern = Pattern([rows[:count], columns[:count]], shape, count)
        if keeper is not None:
            keeper.pattern = pattern
        return factors.find(pattern, values[:count], method, keeper)

    return find, [values, *matrix.coords]


def _solve_each(find: Callable[..., Factors], transposed: bool, b: Indices, *sent: Indices) -> Any:
    """The arrays have the same leading axes, of length one where they are shared."""
    matrices = numpy.broadcast_shapes(*(x.shape[:-1] for x in sent))
    b = numpy.broadcast_to(b, numpy.broadcast_shapes(matrices, b.shape[:-2]) + b.shape[-2:])
    solved = numpy.empty(b.shape, b.dtype)
    for item in numpy.ndindex(matrices):
        found = find(*(numpy.broadcast_to(x, (*matrices, x.shape[-1]))[item] for x in sent))
        shared = tuple(slice(None) if n == 1 else i for i, n in zip(item, matrices, strict=True))
        sides = numpy.moveaxis(b[shared], -2, 0)
        x = found.solve(sides.reshape(len(sides), -1), transposed)
        solved[shared] = numpy.moveaxis(x.reshape(sides.shape), 0, -2)
    return solved


def _solve(matrix: Sparse, b: Any, method: Method, keeper: Keeper | None, transposed: bool) -> Any:
    """Solve for the columns of ``b``, with a matrix of the same dtype and no batch axes."""
    if not b.size:
        return b
    find, sent = finder(matrix, method, keeper)

    def solve(transposed: bool, _: object, b: jax.Array) -> Any:
        on_host = functools.partial(_solve_each, find, transposed)
        meaning = _solve_each, jax.tree.structure(matrix), method, transposed
        return call_host(on_host, b, b, *sent, vmap="expand_dims", meaning=meaning)

    solvers = (functools.partial(solve, t) for t in (transposed, not transposed))
    return lax.custom_linear_solve(
        lambda x: (x.T @ matrix).T if transposed else matrix @ x, b, *solvers
    )


def over_batch(f: Callable[..., Any], matrix: Sparse, *dense: Any) -> Any:
    """Map a function of one matrix, and of dense ones, over leading axes that broadcast."""
    batch = jnp.broadcast_shapes(matrix.shape[:-2], *(x.shape[:-2] for x in dense))
    if not batch:
        return f(matrix, *dense)
    arrays, structure = jax.tree.flatten((matrix, *dense))
    arrays = [lax.broadcast_to_rank(x, len(batch) + 2) for x in arrays]

    def mapped(*arrays: Any) -> Any:
        if arrays[0].ndim == 2:
            return f(*jax.tree.unflatten(structure, arrays))
        axes = [None if len(x) == 1 else 0 for x in arrays]
        items = [x[0] if len(x) == 1 else x for x in arrays]
        return jax.vmap(mapped, axes, axis_size=batch[2 - arrays[0].ndim])(*items)

    return mapped(*arrays)


@functools.lru_cache(256)
def _solved_dtype(matrix: jax.ShapeDtypeStruct, b: jax.ShapeDtypeStruct, x64: bool) -> Any:
    return jax.eval_shape(jnp.linalg.solve, matrix, b).dtype


def result_dtype(matrix: Sparse, b: Any) -> Any:
    """That of ``jnp.linalg.solve``, whose errors this raises too. Tracing it each time is slow."""
    like_b = jax.ShapeDtypeStruct(b.shape, b.dtype, weak_type=getattr(b, "weak_type", False))
    x64 = jax.config.read("jax_enable_x64")
    return _solved_dtype(jax.ShapeDtypeStruct(matrix.shape, matrix.dtype), like_b, x64)


def in_program(
    matrix: Sparse, b: Any, method: Method, keeper: Keeper | None, transposed: bool = False
) -> Any:
    """As ``jnp.linalg.solve``."""
    dtype = result_dtype(matrix, b)
    matrix, is_vector = matrix.astype(accumulator(dtype)), b.ndim == 1
    b = (b[:, None] if is_vector else b).astype(matrix.dtype)
    solve = functools.partial(_solve, method=method, keeper=keeper, transposed=transposed)
    x = over_batch(solve, matrix, b).astype(dtype)
    return x[..., 0] if is_vector else x


@functools.cache
def _program(method: Method, keeps: bool, transposed: bool) -> Callable[..., Any]:
    def solve(pattern: Pattern, leaf: Any, b: Any) -> Any:
        keeper = Keeper() if keeps else None
        return in_program(SparseArray._new(pattern, leaf), b, method, keeper, transposed)

    return solve


def _dynamic_program(static: Any, b: Any, *arrays: Any) -> Any:
    structure, method, keeps, transposed = static
    matrix = jax.tree.unflatten(structure, arrays)
    return in_program(matrix, b, method, Keeper() if keeps else None, transposed)


def is_staging() -> bool:
    return isinstance(jax.device_put(0), jax.core.Tracer)


def _in_own_program(
    matrix: Sparse, b: Any, method: Method, keeper: Keeper, transposed: bool
) -> Any:
    """The program that is being traced holds the factors, since it may outlive their keeper."""
    own = Keeper()
    own.factors, own.pattern = keeper.factors, keeper.pattern
    return in_program(matrix, b, method, own, transposed)


def solve(matrix: Sparse, b: Any, method: Method, keeper: Keeper, transposed: bool = False) -> Any:
    """The same, with a concrete matrix's factors left in ``keeper``. A program keeps the others."""
    if is_dynamic(matrix):
        if keeper.factors and is_staging():
            return _in_own_program(matrix, b, method, keeper, transposed)
        arrays, structure = jax.tree.flatten(matrix)
        is_kept = keeper.factors and keeper.factors.dtype == accumulator(result_dtype(matrix, b))
        static = structure, method, not is_kept, transposed
        return extend.run_compiled(_dynamic_program, static, b, *arrays)
    assert isinstance(matrix, SparseArray)
    dtype, pattern, found = result_dtype(matrix, b), matrix._pattern, keeper.factors
    if found is None or found.dtype != accumulator(dtype):
        values = host_values(matrix, dtype)
        found = None if values is None else factors.find(pattern, values, method, keeper)
    if found and b.size and b.ndim <= 2 and (where := tiers.placement([matrix._state.leaf], [b])):
        x = found.solve(numpy.asarray(b, found.dtype).reshape(len(b), -1), transposed)
        with host.running(where):
            return host.as_result(numpy.asarray(x, dtype).reshape(b.shape))
    if found and is_staging():
        return _in_own_program(matrix, b, method, keeper, transposed)
    return tiers.compiled(_program(method, found is None, transposed), pattern, matrix._leaf, b)
