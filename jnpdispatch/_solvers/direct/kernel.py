"""The multifrontal kernel of ``csrc/direct.h``: on host arrays, and as a step of a program.

Every step takes a batch of values, factors and right-hand sides, and gives its result and whether
that has passed its check. Where the kernel cannot run, as in an export, nothing passes.
"""

from __future__ import annotations

import ctypes
import dataclasses
import enum
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jnpdispatch.containers.sparse.kernels import binding, host, library, native
from jnpdispatch.containers.sparse.kernels.native import Buffer, Handle, Span
from jnpdispatch.containers.sparse.pattern import Pattern

from .. import judge
from .determinants import parity
from .plan import Plan, Planner, check_memory

REPEATEDLY = 20  # the factorisations that a solver or a program is taken to make
_ALIGNMENT = 64  # bytes, at which JAX takes an array with no copy


class Step(enum.IntEnum):
    """As in ``direct.h``."""

    FACTORISE = 0
    SOLVE = 1
    SOLVE_TRANSPOSED = 2
    SLOGDET = 3  # gives the sign and the logarithm
    INVERSE = 4  # gives inv(A).T at the entries, in row-major order
    SAMPLE = 5


def _routine(name: str) -> int:
    """The address of one of SciPy's BLAS routines, which it exports for Cython."""
    from scipy.linalg import cython_blas

    capsule, pointer = cython_blas.__pyx_capi__[name], ctypes.c_void_p
    name_of = ctypes.PYFUNCTYPE(pointer, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, pointer)
    return int(unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name_of(capsule)))


def _thread_controls() -> list[int | None]:
    """OpenBLAS's functions that get and set its number of threads, if that is SciPy's BLAS."""
    from scipy.linalg import cython_blas

    linked = ctypes.CDLL(cython_blas.__file__)
    for spelling in "scipy_openblas_{}", "scipy_openblas_{}64_", "openblas_{}":
        found = [getattr(linked, spelling.format(f"{x}_num_threads"), None) for x in ("get", "set")]
        if all(found):
            return [ctypes.cast(f, ctypes.c_void_p).value for f in found]  # type: ignore[arg-type]
    return [None, None]


@functools.cache
def is_available() -> bool:
    """Whether the kernel can run. The first call hands it SciPy's BLAS."""
    if (loaded := library.library()) is None or sys.byteorder != "little":
        return False
    loaded.use_blas(
        (ctypes.c_void_p * 4)(_routine("dgemm"), _routine("zgemm"), *_thread_controls())
    )
    loaded.doubles_of_factors.restype = ctypes.c_int64
    return True


class _GivenPlan(ctypes.Structure):
    _fields_ = (("spans", Span * 9), ("parity", ctypes.c_int64))


def _aligned(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray:
    size = int(numpy.prod(shape)) * numpy.dtype(dtype).itemsize
    memory = numpy.empty(size + _ALIGNMENT, "uint8")
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


class Kernel:
    """A plan inside the library, which has its own checked copy of it."""

    def __init__(self, pattern: Pattern, plan: Plan) -> None:
        fronts, self._entries, self._size = plan.tree, pattern.nnz, pattern.shape[0]
        arrays = pattern.pointers, pattern.trailing[0], plan.row_order, *fronts[:3], *plan.schedule
        spans = [Span(array, "int32") for array in arrays]
        is_as_given = numpy.array_equal(plan.row_order, fronts.order)
        sign = 1 if is_as_given else parity(plan.row_order) * parity(fronts.order)
        standards = judge.of_kernel(int((numpy.diff(fronts.firsts) + fronts.borders).max()))
        self._in_row_order = Handle(
            "make_plan",
            ctypes.byref(_GivenPlan(tuple(spans), sign)),
            (ctypes.c_double * len(standards))(*standards),
        )
        self._as_stored: Handle | None = None
        measure = library.library().doubles_of_factors  # type: ignore[union-attr]
        self._doubles = [measure(self._in_row_order.pointer, ctypes.c_int64(x)) for x in (0, 1)]

    def for_leaves(self, pattern: Pattern) -> Handle:
        """The same plan, for values in the order of the pattern's leaves."""
        if self._as_stored is None:
            self._as_stored = self.holding(pattern, numpy.zeros(0), is_complex=False)
        return self._as_stored

    def holding(self, pattern: Pattern, factors: NDArray, is_complex: bool) -> Handle:
        """The plan for the pattern's leaves, with its own copy of some factors."""
        slots = Span([] if pattern.layout.slots is None else pattern.layout.slots, "int32")
        held = Span(factors.ravel().view(float), float), int(is_complex)
        plan = self._in_row_order.pointer
        return Handle("make_stored_plan", plan, slots, pattern.layout.size, *held)

    def length_of_factors(self, dtype: DTypeLike) -> int:
        """Factors are doubles, but an array of single precision holds each in two elements."""
        is_complex = numpy.dtype(dtype).kind == "c"
        doubles: int = self._doubles[is_complex]
        if is_complex:  # the plan has checked only that real ones would fit
            check_memory(self._size, 8 * doubles)
        return doubles * 64 // numpy.finfo(dtype).bits

    def result(self, step: Step, dtype: DTypeLike, sides: Sequence[int]) -> jax.ShapeDtypeStruct:
        """The shape and the dtype of one item's result, given the shape of its sides."""
        if step is Step.FACTORISE:
            return jax.ShapeDtypeStruct(
                (self.length_of_factors(dtype), 1), numpy.finfo(dtype).dtype
            )
        shapes = {Step.SLOGDET: (2, 1), Step.INVERSE: (self._entries, 1)}
        return jax.ShapeDtypeStruct(shapes.get(step, tuple(sides)), dtype)

    def on_host(
        self,
        step: Step,
        values: NDArray,
        factors: NDArray,
        sides: NDArray,
        stored_for: Pattern | None,
    ) -> tuple[NDArray, NDArray]:
        """Run a step at once. The values are in row-major order, or as in a pattern's leaves."""
        like = self.result(step, values.dtype, sides.shape[1:])
        batch = binding.batch_length([values, factors, sides])
        result, passed = _aligned((batch, *like.shape), like.dtype), numpy.empty(batch, bool)

        def in_doubles(array: NDArray) -> NDArray:
            return numpy.ascontiguousarray(array[..., 0]).view(float)[..., None]

        written = in_doubles(result) if step is Step.FACTORISE else result
        buffers = [Buffer(x) for x in (values, in_doubles(factors), sides, written)]
        handle = self._in_row_order if stored_for is None else self.for_leaves(stored_for)
        given = native.DTYPES.index(values.dtype), int(step), *map(ctypes.byref, buffers)
        native.call_function("run_step", handle.pointer, *given, Span(passed, bool))
        return result, passed


class _Kernels:
    """Those of one pattern, by whether METIS ordered them. It does not hold the pattern."""

    def __init__(self, pattern: Pattern) -> None:
        self.planner = Planner(pattern.pointers, pattern.trailing[0])
        self.by_ordering: dict[bool, Kernel | None] = {}
        self.single_uses = 0
        self.lock = threading.Lock()


_of_pattern = weakref.WeakKeyDictionary[Pattern, _Kernels]()


def _known_of(pattern: Pattern) -> _Kernels:
    if (known := _of_pattern.get(pattern.interned)) is None:
        known = _of_pattern.setdefault(pattern.interned, _Kernels(pattern.interned))
    return known


def work_of(pattern: Pattern) -> float:
    """About the operations that its factorisation takes."""
    return _known_of(pattern).planner.work


def of(pattern: Pattern, is_single_use: bool = False) -> Kernel | None:
    """The kernel for a pattern, or None if it has no plan.

    A single use gets no slower ordering than the uses so far would have repaid. Its factors fit
    only the kernel that it got.
    """
    pattern = pattern.interned
    known = _known_of(pattern)
    with known.lock:
        known.single_uses += is_single_use
        uses = min(known.single_uses, REPEATEDLY) if is_single_use else REPEATEDLY
        by_metis = True in known.by_ordering or known.planner.repays_metis(uses)
        if by_metis not in known.by_ordering:
            plan = known.planner.plan(by_metis)
            known.by_ordering[by_metis] = None if plan is None else Kernel(pattern, plan)
        return known.by_ordering[by_metis]


def _planned(pattern: Pattern) -> Kernel:
    kernel = of(pattern)
    assert kernel is not None
    return kernel


class Held:
    """Large concrete factors, which a program finds by name. As a constant they compile slowly."""

    _living: ClassVar = weakref.WeakValueDictionary[int, "Held"]()  # by the id of the array
    _numbers = itertools.count()

    def __init__(self, pattern: Pattern, factors: jax.Array, is_complex: bool) -> None:
        self.factors = factors  # so no other array takes its id
        self.handle = _planned(pattern).holding(pattern, host.fetched(factors), is_complex)
        self.name = f"factors-{next(self._numbers)}"

    @classmethod
    def of(cls, pattern: Pattern, factors: jax.Array, is_complex: bool) -> Held:
        if (found := cls._living.get(id(factors))) is None:
            found = cls._living[id(factors)] = cls(pattern, factors, is_complex)
        return found


@dataclasses.dataclass(frozen=True)
class _Call:
    step: Step
    pattern: Pattern
    held: Held | None


_step = jax.extend.core.Primitive("sparse_direct")
_step.multiple_results = True


def run(
    step: Step,
    pattern: Pattern,
    leaf: jax.Array,
    factors: jax.Array | Held | None,
    sides: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """One step for one matrix, under any transform but differentiation.

    Args:
      step: what to do.
      pattern: the matrix's, which must have a plan.
      leaf: its values as they are stored, in one of the four dtypes of BLAS.
      factors: what ``FACTORISE`` gave, or None for that step.
      sides: columns in the dtype of the leaf, or None if the step takes none.

    Returns:
      The result as a matrix, and whether it has passed.
    """
    operands = (
        leaf.reshape(1, -1, 1),
        factors.reshape(1, -1, 1) if isinstance(factors, jax.Array) else jnp.zeros((1, 0, 1), "f"),
        jnp.zeros((1, 0, 1), leaf.dtype) if sides is None else sides[None],
    )
    call = _Call(step, pattern, factors if isinstance(factors, Held) else None)
    result, passed = _step.bind(*binding.varying_alike(operands), call=call)
    return result[0], passed.reshape(())


def _abstract(*operands: jax.core.ShapedArray, call: _Call) -> list[jax.core.ShapedArray]:
    like = _planned(call.pattern).result(call.step, operands[0].dtype, operands[2].shape[1:])
    result = binding.result_type(operands, *like.shape).update(dtype=like.dtype)
    return [result, binding.result_type(operands, 1, 1).update(dtype=numpy.dtype(bool))]


def _evaluate(*operands: jax.Array, call: _Call) -> list[jax.Array]:
    values, factors, sides = map(host.fetched, operands)
    if call.held is not None:
        factors = host.fetched(call.held.factors).reshape(1, -1, 1)
    result, passed = _planned(call.pattern).on_host(call.step, values, factors, sides, call.pattern)
    return [jax.device_put(x, may_alias=True) for x in (result, passed[:, None, None])]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], call: _Call
) -> tuple[Sequence[jax.Array], list[int | None]]:
    bind = functools.partial(_step.bind, call=call)
    if axes[0] is not None or axes[1] is not None or axes[2] is None:
        return binding.folded(bind, operands, axes), [0, 0]
    # With one matrix, the batch is more columns.
    sides = jnp.moveaxis(operands[2], axes[2], -1)
    result, passed = bind(*operands[:2], jax.lax.collapse(sides, 2))
    return (result.reshape(len(result), *sides.shape[1:]), passed), [3, None]


def _lower_to_failure(
    ctx: mlir.LoweringRuleContext, *operands: object, call: _Call
) -> Sequence[object]:
    zeros = mlir.lower_fun(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in ctx.avals_out])
    return zeros(ctx, *operands)  # type: ignore[no-any-return]


def _lower(ctx: mlir.LoweringRuleContext, *operands: object, call: _Call) -> Sequence[object]:
    if not binding.can_call_native(ctx):
        return _lower_to_failure(ctx, *operands, call=call)
    # The program holds only a name, so it compiles as quickly for any size.
    if call.held is None:
        handle = _planned(call.pattern).for_leaves(call.pattern)
        name = f"{call.pattern.digest.hex()}-planned"
    else:
        handle, name = call.held.handle, call.held.name
    handle.publish(name)
    ctx.module_context.add_keepalive(handle)  # until XLA has loaded the program
    lowering = jax.ffi.ffi_lowering(library.DIRECT_TARGET)
    return lowering(ctx, *operands, name=name, output=numpy.int64(call.step))  # type: ignore[return-value]


_step.def_impl(_evaluate)
_step.def_abstract_eval(_abstract)
batching.primitive_batchers[_step] = _batch
mlir.register_lowering(_step, _lower_to_failure)  # type: ignore[arg-type]
mlir.register_lowering(_step, _lower, platform="cpu")  # type: ignore[arg-type]
