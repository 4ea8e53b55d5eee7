"""Finding the transform that makes a whole expression diagonal, and its values there.

Those values are its symbol. For a map between stacks of grids there is a small matrix at each
frequency, so a symbol's shape is ``(rows, columns, *frequencies)``, or broadcasts to that.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import DTypeLike

from jnpdispatch.extend import accumulator

from . import parts
from .convolution import Convolution, Difference
from .fourier import COSINE, FOURIER, FREE, PLAIN, Basis, Filter, Fourier
from .parts import Conjugated, Grid, Part

_MOST_CHANNELS = 8  # a symbol takes the memory of this many operands, squared
Symbol = Callable[[Basis, jnp.dtype], jax.Array]


class Spectrum(NamedTuple):
    """What a part needs of a basis, and its symbol in any basis that has this."""

    needs: Basis | None
    symbol: Symbol


def _along(grid: Grid, axes: Sequence[int], kind: str, otherwise: str = FREE) -> Basis:
    kinds = (kind if axis in axes else otherwise for axis in range(-len(grid), 0))
    return Basis(grid, tuple(FREE if n == 1 else k for n, k in zip(grid, kinds, strict=True)))


def _of_convolution(part: Convolution, basis: Basis, dtype: jnp.dtype) -> jax.Array:
    column = part.first_column(dtype)
    symbol = basis.fft(column, [axis for axis in part.axes if basis.grid[axis] > 1])
    # What is no more than the FFT's rounding is zero, so that a singular matrix is seen to be.
    fixed, largest = lax.stop_gradient((symbol, abs(part.kernel).max()))
    noise = 2 * jnp.finfo(dtype).eps * jnp.linalg.norm(lax.stop_gradient(column).ravel() / largest)
    return (symbol - jnp.where(abs(fixed) / largest < noise, fixed, 0))[None, None]


def _of_difference(part: Difference, basis: Basis, dtype: jnp.dtype) -> jax.Array:
    """If it does not wrap, this is the symbol of ``D.T @ D``."""
    n, real = part.grid[part.axis], jnp.finfo(dtype).dtype
    shape = [1, 1, *(-1 if axis == part.axis else 1 for axis in range(len(part.grid)))]
    if not part.wraps:
        values = (2 * numpy.sin(numpy.pi / 2 * numpy.arange(n) / n)) ** 2
        return jnp.asarray(values.reshape(shape), real)
    turns = numpy.fft.fftfreq(n)[: basis.frequencies[part.axis]] * (-1) ** part.is_transposed
    values = numpy.expm1(2j * numpy.pi * turns)
    return jnp.asarray(values.reshape(shape), jnp.result_type(real, 1j))


def _of_filter(part: Filter, basis: Basis, _: jnp.dtype) -> jax.Array:
    if part.basis.halved_axis == basis.halved_axis:
        return part.symbol
    return basis.fft(part.basis.ifft(part.symbol), part.basis.axes(FOURIER))


def _constant(part: Part, basis: Basis, dtype: jnp.dtype) -> jax.Array:
    rows, columns = (n // math.prod(basis.grid) for n in part.shape)
    matrix = jnp.eye(rows, columns, dtype=dtype) * isinstance(part, parts.Identity)
    return matrix.reshape(rows, columns, *[1] * len(basis.grid))


def _stacked(axis: int, *symbols: jax.Array) -> jax.Array:
    common = jnp.broadcast_shapes(*(x.shape[2:] for x in symbols))
    return jnp.concatenate([jnp.broadcast_to(x, x.shape[:2] + common) for x in symbols], axis)


def _multiplied(*symbols: jax.Array) -> jax.Array:
    return functools.reduce(lambda a, b: (a[:, :, None] * b[None]).sum(1), symbols)


def _joined(join: Callable[..., jax.Array], found: Iterator[Spectrum | None]) -> Spectrum | None:
    """None if one of them is, or if no basis suits them all."""
    spectra = []
    for spectrum in found:
        if spectrum is None:
            return None
        spectra.append(spectrum)
    bases = [x.needs for x in spectra if x.needs]
    if len({basis.grid for basis in bases}) > 1:
        return None
    kinds = [{*along} - {FREE} or {FREE} for along in zip(*(x.kinds for x in bases), strict=True)]
    if any(len(along) > 1 for along in kinds):
        return None
    needs = Basis(bases[0].grid, tuple(map(min, kinds))) if bases else None
    return Spectrum(needs, lambda *args: join(*(x.symbol(*args) for x in spectra)))


def _is_second_difference(left: Part, right: Part) -> bool:
    if not (isinstance(left, Difference) and isinstance(right, Difference)):
        return False
    return not (right.wraps or right.is_transposed) and left.fields() == right.transposed().fields()


def _is_adjoint_transform(left: Part, right: Part) -> bool:
    if isinstance(right, Conjugated):
        left, right = right, left
    is_pair = isinstance(left, Conjugated) and isinstance(right, Fourier)
    return is_pair and left.children()[0].fields() == right.fields()


def _between_transforms(factors: Sequence[Part]) -> Spectrum | None:
    """``F.H @ diag(d) @ F`` has the symbol ``d``."""
    *inner, last = factors[1:]
    transform = last.part if isinstance(last, Conjugated) else last
    assert isinstance(transform, Fourier)
    flat, grid = Basis(last.shape[:1], (PLAIN,)), transform.grid
    middle = _spectrum(parts.product(parts.identity(last.shape[0]), *inner))
    if middle is None or middle.needs not in (None, flat):
        return None

    def symbol(basis: Basis, dtype: jnp.dtype) -> jax.Array:
        values = jnp.broadcast_to(middle.symbol(flat, dtype), (1, 1, *flat.grid))
        values = transform.points * values.reshape(1, 1, *grid)
        return values if last is transform else basis.mirrored(values)

    return Spectrum(_along(grid, transform.axes, FOURIER, PLAIN), symbol)


def _of_factors(factors: Sequence[Part]) -> Iterator[Spectrum | None]:
    while factors:
        first, *rest = factors
        ends = [i for i, other in enumerate(rest, 2) if _is_adjoint_transform(first, other)]
        if rest and _is_second_difference(first, rest[0]):
            assert isinstance(first, Difference)
            needs = _along(first.grid, [first.axis - len(first.grid)], COSINE)
            yield Spectrum(needs, functools.partial(_of_difference, first))
            factors = rest[1:]
        elif ends:
            yield _between_transforms(factors[: ends[0]])
            factors = factors[ends[0] :]
        else:
            yield _spectrum(first)
            factors = rest


def _spectrum(part: Part) -> Spectrum | None:
    inner = map(_spectrum, part.children())
    match part:
        case parts.Identity() | parts.Zero():
            return Spectrum(None, functools.partial(_constant, part))
        case parts.Diagonal(values=values):
            flat = Basis(part.shape[:1], (PLAIN,))
            return Spectrum(flat, lambda _, dtype: values.astype(dtype)[None, None])
        case Convolution(wraps=True):
            needs = _along(part.inputs, part.axes, FOURIER)
            return Spectrum(needs, functools.partial(_of_convolution, part))
        case Difference(wraps=True):
            needs = _along(part.grid, [part.axis - len(part.grid)], FOURIER)
            return Spectrum(needs, functools.partial(_of_difference, part))
        case Filter():
            return Spectrum(Basis(part.grid, part.kinds), functools.partial(_of_filter, part))
        case parts.Scaled(factor=factor):
            return _joined(lambda symbol: factor * symbol, inner)
        case parts.Sum():
            return _joined(lambda *symbols: functools.reduce(jnp.add, symbols), inner)
        case parts.Stack(axis=axis):
            return _joined(functools.partial(_stacked, axis), inner)
        case parts.Product():
            return _joined(_multiplied, _of_factors(part.parts))
    return None


def _is_in_whole_grids(part: Part, size: int) -> bool:
    """A plain difference is not, but it stands only in ``D.T @ D``, which is."""
    shapes = (inner.shape for inner in part.within() if not isinstance(inner, Difference))
    return all(n % size == 0 and 0 < n <= _MOST_CHANNELS * size for n in itertools.chain(*shapes))


def symbol_of(part: Part, dtype: DTypeLike) -> tuple[jax.Array, Basis] | None:
    """Of a part that has been simplified. For a real dtype, the basis is real."""
    if 0 in part.shape or (found := _spectrum(part)) is None:
        return None
    basis, dtype = found.needs or Basis(part.shape[:1], (FREE,)), jnp.dtype(accumulator(dtype))
    if not _is_in_whole_grids(part, math.prod(basis.grid)):
        return None
    basis = basis._replace(is_real=not jnp.issubdtype(dtype, jnp.complexfloating))
    symbol = found.symbol(basis, dtype)
    return symbol.real if basis.is_real and FOURIER not in basis.kinds else symbol, basis
