"""Products of unbatched leaves: the primitive in a program, or its stand-ins on the host."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch.extend import accumulator

from ..coordinates import Indices, Shape, locate
from ..pattern import Pattern
from ..plan import matrices
from . import forms, host, leaves, native, sums, xla_listed
from .moves import mapped, take
from .primitives import contract

_ELEMENTS_AT_ONCE = 2**18


def uses_native(dtype: Any, *lengths: int) -> bool:
    return native.is_wanted() and native.covers(dtype, *lengths)


def summed_in(dtype: Any) -> Any:
    """The dtype in which to multiply and add. Booleans are counted."""
    return numpy.int32 if dtype == bool else accumulator(dtype)


def multiply(pattern: Pattern, leaf: Any, x: Any, transposed: bool) -> Any:
    """``A @ x`` or ``A.T @ x``, for a matrix ``x`` of the same dtype."""
    output = forms.X if transposed else forms.Y
    data, slots = leaves.stored(pattern, leaf)
    if not host.is_running():
        return contract(forms.Matrix(pattern.interned), output, data[None, :, None], x[None])[0]
    if slots is not None and uses_native(x.dtype, len(data), *pattern.shape):
        shape = 1, pattern.shape[transposed], x.shape[1]
        return native.matrix(pattern).contract(output, data[None, :, None], x[None], shape)[0]
    return sums.in_double(
        pattern.has_long_columns if transposed else pattern.has_long_rows,
        lambda values, x: matrices.as_scipy(pattern, values, transposed) @ x,
        leaves.unpack(pattern, leaf),
        x,
    )


def multiply_listed(
    shape: Shape, listing: Sequence[Any], values: Any, x: Any, transposed: bool = False
) -> Any:
    """The same for traced indices, in a program. They and the values have one row."""
    form, output = forms.Listed(shape, values.shape[1]), forms.X if transposed else forms.Y
    return contract(form, output, values[..., None], x[None], *listing)[0]


def _by_place(output: int, given: jax.Array, at: jax.Array, length: int) -> jax.Array:
    """A product with a matrix of one column, whose entries are ones in the rows ``at``."""
    if jnp.iscomplexobj(given):  # a complex product with one would turn inf into NaN
        return jax.lax.complex(
            *(_by_place(output, x, at, length) for x in (given.real, given.imag))
        )
    at, one = at.astype(jnp.int32)[None], jnp.ones((1, 1, 1), given.dtype)
    listing = at, jnp.zeros_like(at), jnp.full((1, 1), at.shape[1], jnp.int32)
    operands = (given[None, :, None], one)[:: 1 if output == forms.Y else -1]
    form = forms.Listed((length, 1), at.shape[1])
    found: jax.Array = contract(form, output, operands[0], operands[1], *listing)[0, :, 0]
    return found


def total_by(values: jax.Array, at: jax.Array, length: int) -> Any:
    """The sums of a vector's elements by traced places, of which any number may coincide."""
    if length and sums.can_drift(values.dtype, len(at)):
        return _by_place(forms.Y, values, at, length)
    return xla_listed.add_at(jnp.zeros_like(values, shape=length), at, values)


def read_at(vector: jax.Array, at: jax.Array) -> Any:
    """Its elements at traced places, which are clipped. The derivative is :func:`total_by`."""
    at = jnp.clip(at, 0, len(vector) - 1)
    if sums.can_drift(vector.dtype, len(at)):
        return _by_place(forms.VALUES, vector, at, len(vector))
    return vector.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sampled(pattern: Pattern, y: Any, x: Any) -> Any:
    """The leaf of ``y @ x.mT`` on a pattern. They have one dtype, and leading axes broadcast."""
    if not host.is_running():
        form = forms.Matrix(pattern.interned)
        return mapped(lambda y, x: contract(form, forms.VALUES, x[None], y[None])[..., 0], y, x)
    batch = numpy.broadcast_shapes(y.shape[:-2], x.shape[:-2])
    (rows, columns), values = pattern.coords, numpy.empty((*batch, pattern.nnz), x.dtype)
    x = numpy.ascontiguousarray(x)
    step = _ELEMENTS_AT_ONCE // (math.prod(batch) * x.shape[-1] + 1) + 1
    for start in range(0, pattern.nnz, step):
        part = slice(start, start + step)
        factors = take(y, rows[part], -2), take(x, columns[part], -2)
        if sums.can_drift(x.dtype, x.shape[-1]):
            values[..., part] = numpy.multiply(*factors).sum(-1)  # which adds pairwise
        else:
            numpy.einsum("...ij,...ij->...i", *factors, out=values[..., part])
    return leaves.pack(pattern, values)


def product_pattern(a: Pattern, b: Pattern) -> Pattern:
    is_native = uses_native(numpy.dtype("float32"), *a.shape, *b.shape)
    return native.product_pattern(a, b) if is_native else matrices.product(a, b)


def multiply_pair(patterns: tuple[Pattern, Pattern, Pattern], left: Any, right: Any) -> Any:
    """The leaf of ``A @ B``, from the patterns of all three and the leaves of the two."""
    a, b, c = patterns
    if not host.is_running():
        form = forms.Pair((a.interned, b.interned, c.interned))
        factors = [leaves.stored(*x)[0][None, :, None] for x in ((a, left), (b, right))]
        return contract(form, forms.PRODUCT, *factors)[:, :, 0]
    left, right = leaves.unpack(a, left), leaves.unpack(b, right)
    if uses_native(left.dtype, a.nnz, b.nnz, c.nnz, *c.shape):
        handle, shape = native.pair(patterns, is_packed=False), (1, c.nnz, 1)
        values = handle.contract(forms.PRODUCT, left[None, :, None], right[None, :, None], shape)
        return leaves.pack(c, values.ravel())
    multiply_values = functools.partial(_pair_in_scipy, patterns)
    return leaves.pack(c, sums.in_double(a.has_long_rows, multiply_values, left, right))


def _pair_in_scipy(patterns: Sequence[Pattern], left: Indices, right: Indices) -> Any:
    a, b, c = patterns
    found = matrices.as_scipy(a, left) @ matrices.as_scipy(b, right)
    found.sort_indices()
    if found.nnz == c.nnz:
        return found.data
    values = numpy.zeros(c.nnz, left.dtype)  # SciPy has dropped the sums that are zero
    values[locate(Pattern.of_rows(found.indptr, found.indices, c.shape).keys, c.keys)] = found.data
    return values
