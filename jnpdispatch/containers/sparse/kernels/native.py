"""The C++ kernels: as calls in a compiled program, and directly on host arrays."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy

from jnpdispatch import extend

from ..coordinates import Indices
from ..layout import Diagonals
from ..pattern import Pattern
from . import forms
from .library import FORM_TARGET, call, library

DTYPES = tuple(map(numpy.dtype, ("float32", "float64", "complex64", "complex128")))  # as Type


def is_wanted() -> bool:
    options = extend.get_options()
    return bool(options["native"] and options["kernels"] != "gpu")


def covers(dtype: Any, *lengths: int) -> bool:
    return dtype in DTYPES and max(lengths) < 2**31 and library() is not None


def suits_pair(shape: Sequence[int], capacities: Sequence[int]) -> bool:
    """The product of two listings has scratch space for each row and column."""
    return sum(shape) <= 64 * sum(capacities) + 2**16


class Span(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_int64))

    def __init__(self, values: Any, dtype: Any) -> None:
        self.array = numpy.ascontiguousarray(values, dtype)
        super().__init__(self.array.ctypes.data, self.array.size)


class Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("shape", ctypes.c_int64 * 3))

    def __init__(self, values: Indices) -> None:
        self.array = numpy.require(values, requirements=["C", "A"])
        super().__init__(self.array.ctypes.data, self.array.shape)


class _Compressed(ctypes.Structure):
    _fields_ = (
        ("width", ctypes.c_int64),
        ("pointers", Span),
        ("columns", Span),
        ("size", ctypes.c_int64),
        ("slots", Span),
    )

    def __init__(self, pattern: Pattern, is_packed: bool = False) -> None:
        slots = pattern.layout.slots if is_packed else None
        self.spans = [
            Span(pattern.pointers, numpy.int64),
            Span(pattern.trailing[0], numpy.int32),
            Span([] if slots is None else slots, numpy.int32),
        ]
        size = pattern.layout.size if is_packed else pattern.nnz
        super().__init__(pattern.shape[1], *self.spans[:2], size, self.spans[2])


def call_function(name: str, *args: Any) -> None:
    function = getattr(library(), name)
    function.restype = ctypes.c_char_p
    if problem := function(*(ctypes.c_int64(x) if isinstance(x, int) else x for x in args)):
        kind = MemoryError if problem == b"out of memory" else ValueError
        raise kind(f"jnpdispatch's sparse product: {problem.decode()}.")


class Handle:
    """A form inside the library, which has its own checked copy of the indices."""

    def __init__(self, maker: str, *args: Any) -> None:
        self.pointer, self._is_published = ctypes.c_void_p(), False
        call_function(maker, ctypes.byref(self.pointer), *args)
        # Not at exit, when a thread may still be running a kernel.
        weakref.finalize(self, library().drop_form, self.pointer).atexit = False  # type: ignore[union-attr, misc]

    def __reduce__(self) -> Any:
        raise TypeError(
            "A program with jnpdispatch's native sparse kernels cannot leave its process. Use "
            "jax.export, or compile it under np.options(native=False)."
        )

    def publish(self, name: str) -> None:
        """Let programs that are loaded while this lives find it."""
        if not self._is_published:
            call_function("name_form", self.pointer, name.encode())
            self._is_published = True

    def contract(
        self, output: int, first: Indices, second: Indices, shape: Sequence[int]
    ) -> Indices:
        result = numpy.empty(shape, first.dtype)
        buffers = [Buffer(x.astype(first.dtype, copy=False)) for x in (first, second, result)]
        call_function(
            "contract",
            self.pointer,
            DTYPES.index(first.dtype),
            output,
            *map(ctypes.byref, buffers),
        )
        return result


def _matrix_spans(pattern: Pattern) -> list[Span]:
    diagonals: Sequence[Any] = [], []
    chunks: Sequence[Any] = [], [], []
    for part in pattern.layout.parts:
        if isinstance(part, Diagonals):
            diagonals = numpy.stack([part.offsets, part.firsts, part.lengths], 1), part.bits
        else:
            chunks = part.groups, part.rows, part.columns
    dtypes = numpy.int64, numpy.uint8, numpy.int64, numpy.int32, numpy.int32
    return list(map(Span, (*diagonals, *chunks), dtypes))


_matrices: weakref.WeakKeyDictionary[Pattern, Handle] = weakref.WeakKeyDictionary()


def matrix(pattern: Pattern) -> Handle:
    """The form of a matrix in storage order. All its programs share it."""
    pattern = pattern.interned
    if pattern not in _matrices:
        _matrices[pattern] = Handle("make_matrix", *pattern.shape, *_matrix_spans(pattern))
    return _matrices[pattern]


def pair(patterns: Sequence[Pattern], is_packed: bool) -> Handle:
    return Handle("make_pair", *[ctypes.byref(_Compressed(p, is_packed)) for p in patterns])


def product_pattern(a: Pattern, b: Pattern) -> Pattern:
    """As ``plan.matrices.product``, on several threads and with no sort."""
    factors = [ctypes.byref(_Compressed(pattern)) for pattern in (a, b)]
    pointers = numpy.zeros(a.shape[0] + 1, numpy.int64)
    call_function("count_product", *factors, Span(pointers[1:], numpy.int64))
    columns = numpy.empty(pointers.cumsum(out=pointers)[-1], numpy.int32)
    call_function("list_product", *factors, Span(pointers, numpy.int64), Span(columns, numpy.int32))
    return Pattern.of_rows(pointers, columns, (a.shape[0], b.shape[1]))


def lower(ctx: Any, *operands: Any, form: forms.Form, output: int) -> Any:
    if isinstance(form, forms.Listed | forms.ListedPair):
        return call("listed", ctx, *operands, shape=form.shape, output=output)
    if isinstance(form, forms.Shard):
        _, width, height = form.lengths
        return call("shard", ctx, *operands, height=height, width=width, output=output)
    if isinstance(form, forms.Matrix):
        handle, patterns = matrix(form.pattern), [form.pattern]
    else:
        handle, patterns = pair(form.patterns, is_packed=True), list(form.patterns)
    # Named by content, so that JAX's persistent cache knows the program in another process.
    name = "-".join(pattern.digest.hex() for pattern in patterns)
    handle.publish(name)
    ctx.module_context.add_keepalive(handle)  # until XLA has loaded the program
    return jax.ffi.ffi_lowering(FORM_TARGET)(ctx, *operands, name=name, output=numpy.int64(output))
