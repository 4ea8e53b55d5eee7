"""The multifrontal kernel for sparse matrices: when it serves, and its factors as an array.

Factors have the shape ``(*batch, 1, length)``, like a matrix's leaf. They hold double precision,
also where their dtype is ``float32``, so their elements mean nothing by themselves.
"""

from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jnpdispatch.containers.sparse.array import SparseArray
from jnpdispatch.containers.sparse.kernels import binding, host, leaves, native
from jnpdispatch.containers.sparse.pattern import Pattern
from jnpdispatch.extend import accumulator

from . import kernel
from .factors import Settings
from .kernel import Held, Kernel, Step

_MOST_IN_A_PROGRAM = 2**22  # bytes of concrete factors
_NOTHING = numpy.zeros((1, 0, 1))


def may_serve(matrix: object, settings: Settings) -> TypeGuard[SparseArray]:
    """Whether the kernel is wanted and can run, which takes no plan to tell."""
    if not (isinstance(matrix, SparseArray) and settings.is_for_kernel):
        return False
    # In single precision, some elements of the factors read as NaN or inf.
    is_searched = jax.config.jax_debug_nans or jax.config.jax_debug_infs  # type: ignore[attr-defined]
    if is_searched and jnp.finfo(working_dtype(matrix.dtype)).bits == 32:
        return False
    is_wanted = native.is_wanted() and jax.default_backend() == "cpu"
    return is_wanted and 0 < matrix._state.pattern.nnz < 2**30 and kernel.is_available()


def serves(matrix: object, settings: Settings) -> TypeGuard[SparseArray]:
    """Whether it also has a plan for this matrix's pattern."""
    return may_serve(matrix, settings) and kernel.of(matrix._pattern) is not None


def working_dtype(dtype: DTypeLike) -> numpy.dtype:
    """That in which a matrix of this dtype is handed to a factoriser."""
    is_inexact = jnp.issubdtype(dtype, jnp.inexact)
    return numpy.dtype(accumulator(dtype) if is_inexact else jnp.result_type(float))


def fit(matrix: SparseArray, factors: jax.Array | None) -> bool:
    """Whether these could be the matrix's factors. Whether they are, each step checks."""
    if factors is None or (planned := kernel.of(matrix._pattern)) is None:
        return False
    size = planned.result(Step.FACTORISE, working_dtype(matrix.dtype), ())
    return bool(factors.shape[-1] * factors.dtype.itemsize == size.size * size.dtype.itemsize)


def _as_real(columns: jax.Array) -> jax.Array:
    return jnp.hstack([columns.real, columns.imag])


def _as_operand(
    pattern: Pattern, factors: jax.Array | None, is_complex: bool
) -> jax.Array | Held | None:
    if (
        factors is None
        or isinstance(factors, jax.core.Tracer)
        or factors.nbytes <= _MOST_IN_A_PROGRAM
    ):
        return lax.stop_gradient(factors)
    return Held.of(pattern, factors, is_complex)


def step(
    step: Step, matrix: SparseArray, factors: jax.Array | None, sides: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """A step of the kernel for one matrix, and whether it has passed. It has no derivative.

    ``sides`` are in the matrix's precision, and may be complex where it is real.
    """
    pattern, leaf = matrix._stored()
    leaf, given = lax.stop_gradient(leaf), _as_operand(pattern, factors, jnp.iscomplexobj(leaf))
    if sides is None or sides.dtype == leaf.dtype:
        return kernel.run(step, pattern, leaf, given, sides)
    halves, passed = kernel.run(step, pattern, leaf, given, _as_real(sides))
    return lax.complex(*jnp.split(halves, 2, 1)), passed


def factorise(matrix: SparseArray) -> jax.Array:
    """The factors of one matrix, in a program or under a transform."""
    return step(Step.FACTORISE, matrix.astype(working_dtype(matrix.dtype)), None)[0].reshape(1, -1)


def is_whole(*arrays: object) -> bool:
    """Whether none is split over an explicit mesh, where the kernel cannot follow it."""
    return not binding.is_explicitly_sharded(jax.tree.leaves(arrays))


class OnHost(NamedTuple):
    """One concrete matrix for the kernel, which then runs at once and compiles nothing."""

    kernel: Kernel
    values: NDArray
    stored_for: Pattern | None  # if they lie as in its leaves

    @classmethod
    def of(cls, planned: Kernel, matrix: SparseArray) -> "OnHost":
        pattern, leaf = matrix._upright()
        with host.running(host.Placement()):
            values, slots = leaves.stored(pattern, leaf)
        values = values.astype(working_dtype(values.dtype), copy=False)
        return cls(planned, values[None, :, None], None if slots is None else pattern)

    def factorise(self) -> tuple[NDArray, bool]:
        """The factors, and whether the kernel could make any."""
        factors, passed = self.kernel.on_host(
            Step.FACTORISE, self.values, _NOTHING, _NOTHING, self.stored_for
        )
        return factors.reshape(1, -1), bool(passed[0])

    def solve(self, factors: NDArray, b: NDArray, is_transposed: bool) -> NDArray | None:
        """Solve for columns whose dtype can hold the result. None unless that passes its check."""
        dtype = b.dtype if self.values.dtype.kind == "c" else numpy.finfo(b.dtype).dtype
        x, passed = self.kernel.on_host(
            Step.SOLVE_TRANSPOSED if is_transposed else Step.SOLVE,
            self.values.astype(dtype, copy=False),
            factors.reshape(1, -1, 1),
            numpy.ascontiguousarray(b).view(dtype)[None],
            self.stored_for,
        )
        return x[0].view(b.dtype) if passed[0] else None
