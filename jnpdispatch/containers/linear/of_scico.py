"""SCICO's operators as maps. Those of a structure that we know keep it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from jnpdispatch.extend import namespace as np

from . import parts
from .broadcasting import axis_sum
from .conversion import as_map, converts
from .differences import Difference, PaddedDifference
from .fourier import FOURIER, FREE, PLAIN, Basis, filtering
from .map import LinearMap, Outline, inexact, of_function
from .parts import Part
from .selection import is_traced, selection
from .spaces import Space, Vector, has_blocks

Operator = Any  # SCICO is not imported for this
_WHO = "np.lazy.aslinear"


def _flat(x: Vector) -> jax.Array:
    return jnp.concatenate([jnp.ravel(block) for block in getattr(x, "arrays", [x])])


def _result_dtype(operator: Operator) -> jnp.dtype:
    """The dtype that SCICO states for a result may be too narrow, as for a complex Diagonal."""
    import scico.numpy

    zeros = functools.partial(scico.numpy.zeros, operator.input_shape, operator.input_dtype)
    return jax.eval_shape(lambda: _flat(operator(zeros()))).dtype  # type: ignore[no-any-return]


def _traced(operator: Operator) -> LinearMap:
    import scico.numpy

    def on_our_blocks(product: Callable[[Vector], Vector], x: Vector) -> Vector:
        y = product(scico.numpy.blockarray(x.blocks) if has_blocks(x) else x)
        return np.reshape(_flat(y), y.shape) if isinstance(y, scico.numpy.BlockArray) else y

    def in_stated_dtype(y: Vector) -> Vector:
        return on_our_blocks(operator.adj, np.astype(y, operator.output_dtype))

    def adjoint(y: Vector) -> Vector:
        # SCICO insists on the dtype that it states, which is real for some complex results.
        is_stated_real = not jnp.issubdtype(operator.output_dtype, jnp.complexfloating)
        if is_stated_real and jnp.issubdtype(_result_dtype(operator), jnp.complexfloating):
            return in_stated_dtype(np.real(y)) + 1j * in_stated_dtype(np.imag(y))
        return in_stated_dtype(y)

    like = Space.of_shape(operator.input_shape).example(inexact(operator.input_dtype))
    return of_function(functools.partial(on_our_blocks, operator), like, adjoint, _WHO)


def _circular(operator: Operator) -> Part:
    """The filter and the operand broadcast along their leading axes, which are channels."""
    given, results = tuple(operator.input_shape), tuple(operator.output_shape)
    grid = results[-len(given) :]
    filtered = _filtering(operator, grid)
    spread = [axis for axis, n in enumerate(given) if n != grid[axis]]
    return parts.product(filtered, axis_sum(grid, spread).transposed()) if spread else filtered


def _filtering(operator: Operator, grid: tuple[int, ...]) -> Part:
    """Leading axes that only the filter has are channels of the result."""
    response = jnp.asarray(operator.h_dft)
    lengths = ((1,) * len(grid) + response.shape)[-len(grid) : -operator.ndims]
    kinds = tuple(FREE if n == 1 else PLAIN for n in lengths) + (FOURIER,) * operator.ndims
    symbol = response.reshape(-1, 1, *((1,) * len(grid) + response.shape)[-len(grid) :])
    whole = filtering(symbol, Basis(grid, kinds))
    if not operator.real:
        return whole
    half = Basis(grid, kinds, is_real=True)
    symbol = (whole.symbol + whole.basis.mirrored(whole.symbol).conj()) / 2
    return filtering(symbol[..., : half.frequencies[-1]], half)


def _difference(operator: Operator) -> Part | None:
    ends, grid = (operator.prepend, operator.append), tuple(operator.input_shape)
    fields = operator.matrix_shape, grid, operator.axis % len(grid), bool(operator.circular)
    if ends == (None, None):
        return Difference(*fields)
    margins = int(ends[0] is not None), int(ends[1] is not None)
    return None if any(ends) else PaddedDifference(*fields, margins=margins)


def _diagonal(operator: Operator) -> Part | None:
    shape = operator.input_shape
    if operator.output_shape != shape:
        return None
    import scico.numpy

    values = _flat(operator.diagonal * scico.numpy.ones(shape, operator.input_dtype))
    return parts.Diagonal(operator.matrix_shape, values)


def _multiple_of_identity(operator: Operator) -> Part:
    shape = operator.matrix_shape
    return parts.Scaled(shape, parts.Identity(shape), _flat(operator.diagonal)[0])


def _is_nested(operator: Operator) -> bool:
    return not Space.of_shape(operator.input_shape).is_array


def _slice(operator: Operator) -> Part | None:
    if _is_nested(operator) or is_traced(operator.idx):
        return None
    return selection(tuple(operator.input_shape), operator.idx, _WHO)[0]


def _sum(operator: Operator) -> Part | None:
    """SCICO keeps only the arguments that were named. Any others leave it a function."""
    options, grid = operator.kwargs, tuple(operator.input_shape)
    if _is_nested(operator) or options.get("axis") is None or set(options) - {"axis", "keepdims"}:
        return None
    return axis_sum(grid, normalize_axis_tuple(options["axis"], len(grid)))


def _stack(operator: Operator) -> Part:
    return parts.Stack(operator.matrix_shape, tuple(as_map(x, _WHO)._part for x in operator.ops), 0)


def _composed(operator: Operator) -> Part:
    return parts.product(*(as_map(x, _WHO)._part for x in (operator.A, operator.B)))


_STRUCTURES: dict[str, Callable[[Operator], Part | None]] = {
    "CircularConvolve": _circular,
    "SingleAxisFiniteDifference": _difference,
    "FiniteDifference": _stack,
    "VerticalStack": _stack,
    "Slice": _slice,
    "Sum": _sum,
    "Diagonal": _diagonal,
    "ScaledIdentity": _multiple_of_identity,
    "Identity": _multiple_of_identity,
    "ComposedLinearOperator": _composed,
}


@converts("scico.linop.LinearOperator")
def _as_map(operator: Operator, _: DTypeLike) -> LinearMap:
    import scico.linop

    # A subclass may multiply in its own way.
    is_theirs = getattr(scico.linop, type(operator).__name__, None) is type(operator)
    convert = _STRUCTURES.get(type(operator).__name__) if is_theirs else None
    if convert is None or (part := convert(operator)) is None:
        return _traced(operator)
    outputs, inputs = map(Space.of_shape, (operator.output_shape, operator.input_shape))
    dtype = inexact(operator.input_dtype, _result_dtype(operator))
    return LinearMap._new(part, Outline(outputs, inputs, dtype))
