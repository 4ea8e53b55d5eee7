"""Direct solves of either sparse type: at once on the host, or from a program by a callback."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jnpdispatch import extend
from jnpdispatch._callback import call_host
from jnpdispatch.containers.sparse.array import SparseArray
from jnpdispatch.containers.sparse.assembly import Values
from jnpdispatch.containers.sparse.dynamic.array import DynamicArray, is_dynamic
from jnpdispatch.containers.sparse.kernels import host, leaves, tiers
from jnpdispatch.containers.sparse.pattern import Pattern
from jnpdispatch.extend import accumulator

from .. import derivatives
from . import keeping
from .factors import Factors, Settings
from .keeping import Keeper

Sparse = SparseArray | DynamicArray
Result = TypeVar("Result")


def is_matrix(x: object) -> TypeGuard[Sparse]:
    """Whether it is a sparse matrix, or a batch of them."""
    return is_dynamic(x) or (isinstance(x, SparseArray) and len(x._pattern.shape) == 2)


def host_values(matrix: Sparse, dtype: DTypeLike) -> NDArray | None:
    """The values of one concrete ``SparseArray``, as a solve in this dtype sees them."""
    if not isinstance(matrix, SparseArray) or matrix._batch:
        return None
    pattern, leaf = matrix._upright()
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        return None
    with host.running(host.Placement()):
        return numpy.asarray(leaves.unpack(pattern, leaf), accumulator(dtype))


def finder(
    matrix: Sparse, settings: Settings, keeper: Keeper | None
) -> tuple[Callable[..., Factors], list[jax.Array]]:
    """The arrays that a program sends to the host, after the function that finds their factors."""
    values, shape = lax.stop_gradient(matrix.values), matrix.shape
    if isinstance(matrix, SparseArray):
        on_pattern = functools.partial(
            keeping.find, matrix._pattern, settings=settings, keeper=keeper
        )
        return on_pattern, [values]

    def find(values: NDArray, rows: NDArray, columns: NDArray) -> Factors:
        count = int((rows < shape[0]).sum())
        pattern = Pattern([rows[:count], columns[:count]], shape, count)
        if keeper is not None:
            keeper.pattern = pattern
        return keeping.find(pattern, values[:count], settings, keeper)

    return find, [values, *matrix.coords]


def _solve_each(
    find: Callable[..., Factors], transposed: bool, b: NDArray, *sent: NDArray
) -> NDArray:
    """Solve a batch on the host. An array that it shares has leading axes of length one."""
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


def _by_callback(
    matrix: Sparse, b: jax.Array, settings: Settings, keeper: Keeper | None, transposed: bool
) -> jax.Array:
    """Solve for the columns of ``b``, with a matrix of the same dtype and no batch axes."""
    if not b.size:
        return b
    find, sent = finder(matrix, settings, keeper)

    def product(x: jax.Array) -> jax.Array:
        y: jax.Array = (x.T @ matrix).T if transposed else matrix @ x
        return y

    def solve(transposed: bool, b: jax.Array) -> jax.Array:
        on_host = functools.partial(_solve_each, find, transposed)
        meaning = _solve_each, jax.tree.structure(matrix), settings, transposed
        x: jax.Array = call_host(on_host, b, b, *sent, vmap="expand_dims", meaning=meaning)
        return x

    return derivatives.implicitly(
        product, b, functools.partial(solve, transposed), functools.partial(solve, not transposed)
    )


def over_batch(f: Callable[..., Result], matrix: Sparse, *dense: Values) -> Result:
    """Map a function of one matrix, and of dense ones, over leading axes that broadcast."""
    batch = jnp.broadcast_shapes(matrix.shape[:-2], *(x.shape[:-2] for x in dense))
    if not batch:
        return f(matrix, *dense)
    arrays, structure = jax.tree.flatten((matrix, *dense))
    arrays = [lax.broadcast_to_rank(x, len(batch) + 2) for x in arrays]

    def mapped(*arrays: jax.Array) -> Result:
        if arrays[0].ndim == 2:
            return f(*jax.tree.unflatten(structure, arrays))
        axes = [None if len(x) == 1 else 0 for x in arrays]
        items = [x[0] if len(x) == 1 else x for x in arrays]
        return jax.vmap(mapped, axes, axis_size=batch[2 - arrays[0].ndim])(*items)

    return mapped(*arrays)


@functools.lru_cache(256)
def _solved_dtype(matrix: jax.ShapeDtypeStruct, b: jax.ShapeDtypeStruct, x64: bool) -> jnp.dtype:
    return jnp.dtype(jax.eval_shape(jnp.linalg.solve, matrix, b).dtype)


def result_dtype(matrix: Sparse, b: Values) -> jnp.dtype:
    """The dtype that ``jnp.linalg.solve`` gives, or its error. Tracing it each time is slow."""
    like_b = jax.ShapeDtypeStruct(b.shape, b.dtype, weak_type=getattr(b, "weak_type", False))
    x64 = jax.config.read("jax_enable_x64")
    return _solved_dtype(jax.ShapeDtypeStruct(matrix.shape, matrix.dtype), like_b, x64)


def in_program(
    matrix: Sparse, b: Values, settings: Settings, keeper: Keeper | None, transposed: bool = False
) -> jax.Array:
    """Solve, in code that is being traced, with the shapes and dtypes of ``jnp.linalg.solve``."""
    dtype = result_dtype(matrix, b)
    matrix, is_vector = matrix.astype(accumulator(dtype)), b.ndim == 1
    b = (b[:, None] if is_vector else b).astype(matrix.dtype)
    solve = functools.partial(_by_callback, settings=settings, keeper=keeper, transposed=transposed)
    x = over_batch(solve, matrix, b).astype(dtype)
    return x[..., 0] if is_vector else x


class _Variant(NamedTuple):
    """What tells the programs of eager solves apart."""

    settings: Settings
    keeps_factors: bool
    transposed: bool

    def solve(self, matrix: Sparse, b: jax.Array) -> jax.Array:
        keeper = Keeper() if self.keeps_factors else None
        return in_program(matrix, b, self.settings, keeper, self.transposed)


@functools.cache
def _static_program(variant: _Variant) -> Callable[[Pattern, jax.Array, jax.Array], jax.Array]:
    def solve(pattern: Pattern, leaf: jax.Array, b: jax.Array) -> jax.Array:
        return variant.solve(SparseArray._new(pattern, leaf), b)

    return solve


def _dynamic_program(
    static: tuple[jax.tree_util.PyTreeDef, _Variant], b: jax.Array, *arrays: jax.Array
) -> jax.Array:
    structure, variant = static
    return variant.solve(structure.unflatten(arrays), b)


def is_staging() -> bool:
    return isinstance(jax.device_put(0), jax.core.Tracer)


def _in_own_program(
    matrix: Sparse, b: Values, settings: Settings, keeper: Keeper, transposed: bool
) -> jax.Array:
    """The program that is being traced holds the factors, since it may outlive their keeper."""
    own = Keeper()
    own.factors, own.pattern = keeper.factors, keeper.pattern
    return in_program(matrix, b, settings, own, transposed)


def solve(
    matrix: Sparse, b: Values, settings: Settings, keeper: Keeper, transposed: bool = False
) -> jax.Array:
    """Solve ``matrix @ x = b``, eagerly or under any transform.

    If the matrix is concrete, its factors are stored in ``keeper`` for the next call. Otherwise the
    compiled program keeps them.
    """
    dtype, found = result_dtype(matrix, b), keeper.factors
    if found is not None and found.dtype != accumulator(dtype):
        found = None
    if not isinstance(matrix, SparseArray):
        if keeper.factors and is_staging():
            return _in_own_program(matrix, b, settings, keeper, transposed)
        arrays, structure = jax.tree.flatten(matrix)
        static = structure, _Variant(settings, found is None, transposed)
        return extend.run_compiled(_dynamic_program, static, b, *arrays)  # type: ignore[no-any-return]
    if found is None and (values := host_values(matrix, dtype)) is not None:
        found = keeping.find(matrix._pattern, values, settings, keeper)
    if found and b.size and b.ndim <= 2 and (where := tiers.placement([matrix._state.leaf], [b])):
        x = found.solve(numpy.asarray(b, found.dtype).reshape(len(b), -1), transposed)
        with host.running(where):
            return host.as_result(numpy.asarray(x, dtype).reshape(b.shape))  # type: ignore[no-any-return]
    if found and is_staging():
        return _in_own_program(matrix, b, settings, keeper, transposed)
    program = _static_program(_Variant(settings, found is None, transposed))
    return tiers.compiled(program, matrix._pattern, matrix._leaf, b)  # type: ignore[no-any-return]
