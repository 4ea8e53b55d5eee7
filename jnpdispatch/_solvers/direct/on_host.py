"""Solving by the factorisers on the host, from a program. They take what the kernel does not."""

import functools
from collections.abc import Callable

import jax
import numpy
from jax import lax
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jnpdispatch._callback import call_host
from jnpdispatch.containers.sparse.array import SparseArray
from jnpdispatch.containers.sparse.dynamic.array import DynamicArray
from jnpdispatch.containers.sparse.kernels import host, leaves
from jnpdispatch.containers.sparse.pattern import Pattern
from jnpdispatch.extend import accumulator

from . import keeping
from .factors import Factors, Settings
from .keeping import Keeper

Sparse = SparseArray | DynamicArray
Reader = Callable[..., tuple[Pattern, NDArray]]


def is_concrete(matrix: Sparse) -> bool:
    """Whether it is one ``SparseArray`` whose values are known."""
    if not isinstance(matrix, SparseArray) or matrix._batch:
        return False
    return not isinstance(matrix._upright()[1], jax.core.Tracer | jax.ShapeDtypeStruct)


def values_of(matrix: SparseArray, dtype: DTypeLike) -> NDArray:
    """The values of a concrete matrix in row-major order, as a solve in this dtype sees them."""
    pattern, leaf = matrix._upright()
    with host.running(host.Placement()):
        return numpy.asarray(leaves.unpack(pattern, leaf), accumulator(dtype))


def sending(matrix: Sparse) -> tuple[Reader, list[jax.Array]]:
    """The arrays that a program sends to the host, after the function that reads them there."""
    if isinstance(matrix, SparseArray):
        pattern, leaf = matrix._stored()

        def read_leaf(stored: NDArray) -> tuple[Pattern, NDArray]:
            slots = pattern.layout.slots
            return pattern, stored if slots is None else stored[slots]

        return read_leaf, [lax.stop_gradient(leaf)[0]]

    shape = matrix.shape

    def read_entries(values: NDArray, rows: NDArray, columns: NDArray) -> tuple[Pattern, NDArray]:
        count = int((rows < shape[0]).sum())
        return Pattern([rows[:count], columns[:count]], shape, count), values[:count]

    return read_entries, [lax.stop_gradient(matrix.values), *matrix.coords]


def _solve_each(
    find: Callable[..., Factors], transposed: bool, b: NDArray, is_needed: NDArray, *sent: NDArray
) -> NDArray:
    """Solve a batch on the host. An array that it shares has leading axes of length one."""
    matrices = numpy.broadcast_shapes(*(x.shape[:-1] for x in sent))
    batch = numpy.broadcast_shapes(matrices, b.shape[:-2], is_needed.shape)
    b, is_needed = numpy.broadcast_to(b, batch + b.shape[-2:]), numpy.broadcast_to(is_needed, batch)
    solved = numpy.zeros(b.shape, b.dtype)
    for item in numpy.ndindex(matrices):
        shared = tuple(slice(None) if n == 1 else i for i, n in zip(item, matrices, strict=True))
        if not is_needed[shared].any():
            continue
        found = find(*(numpy.broadcast_to(x, (*matrices, x.shape[-1]))[item] for x in sent))
        sides = numpy.moveaxis(b[shared], -2, 0)
        x = found.solve(sides.reshape(len(sides), -1), transposed)
        solved[shared] = numpy.moveaxis(x.reshape(sides.shape), 0, -2)
    return solved


def solve(
    matrix: Sparse,
    b: jax.Array,
    settings: Settings,
    keeper: Keeper | None,
    transposed: bool,
    is_needed: jax.Array | bool = True,
) -> jax.Array:
    """Solve for the columns of ``b`` by a callback, if it is needed. It has no derivative."""
    read, sent = sending(matrix)

    def find(*sent: NDArray) -> Factors:
        return keeping.find(*read(*sent), settings, keeper)

    meaning = _solve_each, jax.tree.structure(matrix), settings, transposed
    run = functools.partial(_solve_each, find, transposed)
    flag = jax.numpy.asarray(is_needed, "int32")
    x: jax.Array = call_host(run, b, b, flag, *sent, vmap="expand_dims", meaning=meaning)
    return x
