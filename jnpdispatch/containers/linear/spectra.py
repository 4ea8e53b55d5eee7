"""Finding the transform that makes a whole expression diagonal, and its symbol there.

Each part states what it needs of a basis. If one basis meets every need, the symbols of the parts
are joined as the parts are.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import DTypeLike

from jnpdispatch.extend import accumulator

from . import parts, symbols
from .banks import FEW_CHANNELS
from .broadcasting import AxisSum, axis_sum
from .convolution import Convolving
from .differences import Difference
from .fourier import COSINE, FOURIER, FREE, PLAIN, Basis, Filter, Fourier
from .parts import Conjugated, Grid, Part
from .reflection import Reflected
from .symbols import Symbol

Shape = tuple[int, int]
Matrices = Callable[[Basis, jnp.dtype], jax.Array]  # (rows, columns, *frequencies)


class Spectrum(NamedTuple):
    """What is known of a part's symbol before any of it is computed."""

    symbol: Callable[[Basis, jnp.dtype], Symbol]  # in any basis that meets the needs
    needs: tuple[Basis, ...] = ()
    sizes: tuple[int, ...] = ()  # which must be whole numbers of grids
    mixing: tuple[Shape, ...] = ()  # the shapes of the steps whose symbols are not diagonal

    @property
    def is_diagonal(self) -> bool:
        return not self.mixing


def along(grid: Grid, axes: Sequence[int], kind: str, otherwise: str = FREE) -> Basis:
    """A need for one kind of transform along some axes, which are counted from the end."""
    kinds = (kind if axis in axes else otherwise for axis in range(-len(grid), 0))
    return Basis(grid, tuple(FREE if n == 1 else k for n, k in zip(grid, kinds, strict=True)))


def _single(shape: Shape, need: Basis, matrices: Matrices) -> Spectrum:
    """The spectrum of a part that gives its symbol on its own grid."""

    def symbol(basis: Basis, dtype: jnp.dtype) -> Symbol:
        own = symbols.own_basis(need, basis)
        return symbols.regridded(matrices(own, dtype), own, basis)

    has_channels = shape != (math.prod(need.grid),) * 2
    return Spectrum(symbol, (need,), mixing=(shape,) * has_channels)


def _of_convolution(part: Convolving, basis: Basis, dtype: jnp.dtype) -> jax.Array:
    if part.is_flipped:  # then XLA can share the transform with that of the transpose
        return basis.mirrored(_of_convolution(part.transposed(), basis, dtype)).swapaxes(0, 1)
    column = part.first_column(dtype)
    symbol = basis.fft(column, [axis for axis in part.axes if basis.grid[axis] > 1])
    if part.channels == (1, 1):
        # What is no more than the FFT's rounding is zero, so a singular matrix is seen to be.
        fixed, column, largest = lax.stop_gradient((symbol, column, abs(part.kernel).max()))
        noise = 2 * jnp.finfo(dtype).eps * jnp.linalg.norm(column.ravel() / largest)
        symbol -= jnp.where(abs(fixed) / largest < noise, fixed, 0)
    return symbol.reshape(*part.channels, *symbol.shape[-len(basis.grid) :])


def _of_reflection(part: Reflected, basis: Basis, dtype: jnp.dtype) -> jax.Array:
    """This holds only if the kernel is symmetric."""
    symbol = part.valid.bank().astype(dtype)
    for axis in part.valid.axes:
        n, taps = basis.grid[axis], part.valid.kernel_shape[axis]
        angles = numpy.outer(numpy.arange(taps) - taps // 2, numpy.pi / n * numpy.arange(n))
        cosines = jnp.asarray(numpy.cos(angles), jnp.finfo(dtype).dtype)
        symbol = jnp.moveaxis(
            jnp.tensordot(symbol, cosines, (axis, 0), precision="highest"), -1, axis
        )
    return symbol.swapaxes(0, 1) if part.is_transposed else symbol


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


def _differencing(part: Difference) -> Spectrum:
    need = along(part.grid, [part.axis - len(part.grid)], FOURIER if part.wraps else COSINE)
    size = math.prod(part.grid)
    return _single((size, size), need, functools.partial(_of_difference, part))


def _of_filter(part: Filter, basis: Basis, _: jnp.dtype) -> jax.Array:
    if part.basis.halved_axis == basis.halved_axis:
        return part.symbol
    return basis.fft(part.basis.ifft(part.symbol), part.basis.axes(FOURIER))


def _pointwise(part: parts.Pointwise) -> Spectrum:
    grid, varying = part.layout()
    need = Basis(grid, tuple(FREE if n == 1 else PLAIN for n in varying))
    return _single(part.shape, need, lambda _, dtype: part.multipliers(dtype)[None, None])


def _axis_sum(part: AxisSum) -> Spectrum | None:
    """The axes up to the last that it sums over are channels."""
    count = max(part.axes, default=-1) + 1
    if not (grid := part.grid[count:]):
        return None

    def matrices(_: Basis, dtype: jnp.dtype) -> jax.Array:
        mixing = axis_sum(part.grid[:count], part.axes).dense(dtype)
        mixing = mixing.T if part.is_transposed else mixing
        return mixing.reshape(mixing.shape + (1,) * len(grid))

    return _single(part.shape, along(grid, (), FREE), matrices)


def _constant(part: parts.Identity | parts.Zero) -> Spectrum:
    def symbol(basis: Basis, dtype: jnp.dtype) -> Symbol:
        rows, columns = (n // math.prod(basis.grid) for n in part.shape)
        value, ones = isinstance(part, parts.Identity), (1,) * len(basis.grid)
        if rows == columns:
            return Symbol(jnp.full((1, 1, *ones), value, dtype), rows)
        return Symbol(jnp.zeros((rows, columns, *ones), dtype))

    return Spectrum(symbol, sizes=part.shape, mixing=(part.shape,) * (not parts.is_square(part)))


def _real_part(inner: Spectrum) -> Spectrum:
    def symbol(basis: Basis, dtype: jnp.dtype) -> Symbol:
        whole = basis._replace(is_real=False)
        found = inner.symbol(whole, parts.complex_for(dtype))
        values = (found.values + whole.mirrored(found.values).conj()) / 2
        return found._replace(values=values[..., *map(slice, basis.frequencies)])

    return inner._replace(symbol=symbol)


def _joined(
    join: Callable[..., Symbol], found: Iterable[Spectrum | None], shapes: Sequence[Shape] = ()
) -> Spectrum | None:
    """None if one of them is. ``shapes`` are those of what the join computes."""
    spectra = []
    for spectrum in found:
        if spectrum is None:
            return None
        spectra.append(spectrum)
    needs, sizes, mixing = (sum(each, ()) for each in zip(*(x[1:] for x in spectra), strict=True))
    return Spectrum(
        lambda *args: join(*(x.symbol(*args) for x in spectra)),
        needs,
        sizes,
        mixing and mixing + tuple(shapes),
    )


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
    middle = spectrum_of(parts.product(parts.identity(last.shape[0]), *inner))
    if not (middle and middle.is_diagonal and symbols.common_basis((flat, *middle.needs)) == flat):
        return None

    def matrices(basis: Basis, dtype: jnp.dtype) -> jax.Array:
        values = jnp.broadcast_to(middle.symbol(flat, dtype).values, (1, 1, *flat.grid))
        values = transform.points * values.reshape(1, 1, *grid)
        return values if last is transform else basis.mirrored(values)

    return _single(last.shape, along(grid, transform.axes, FOURIER, PLAIN), matrices)


def _of_factors(factors: Sequence[Part]) -> Iterator[Spectrum | None]:
    while factors:
        first, *rest = factors
        ends = [i for i, other in enumerate(rest, 2) if _is_adjoint_transform(first, other)]
        if (
            rest
            and isinstance(first, Difference)
            and not first.wraps
            and first.is_gram_with(rest[0])
        ):
            yield _differencing(first)
            factors = rest[1:]
        elif ends:
            yield _between_transforms(factors[: ends[0]])
            factors = factors[ends[0] :]
        else:
            yield spectrum_of(first)
            factors = rest


def spectrum_of(part: Part) -> Spectrum | None:
    """Of a part that has been simplified. Reflected kernels are taken to be symmetric."""
    inner = map(spectrum_of, part.children())
    match part:
        case parts.Identity() | parts.Zero():
            return _constant(part)
        case parts.Pointwise():
            return _pointwise(part)
        case Convolving(wraps=True):
            need = along(part.inputs, part.axes, FOURIER)
            return _single(part.shape, need, functools.partial(_of_convolution, part))
        case Reflected():
            need = along(part.grid, part.valid.axes, COSINE)
            return _single(part.shape, need, functools.partial(_of_reflection, part))
        case Difference(wraps=True):
            return _differencing(part)
        case Filter():
            need = Basis(part.grid, part.kinds)
            return _single(part.shape, need, functools.partial(_of_filter, part))
        case AxisSum():
            return _axis_sum(part)
        case parts.RealPart():
            return (found := next(inner)) and _real_part(found)
        case parts.Scaled(factor=factor):
            return _joined(lambda symbol: symbol._replace(values=factor * symbol.values), inner)
        case parts.Sum():
            return _joined(lambda *x: functools.reduce(Symbol.plus, x), inner, [part.shape])
        case parts.Stack(axis=axis):
            found = _joined(functools.partial(symbols.stacked, axis), inner)
            return found and found._replace(mixing=(*found.mixing, part.shape))
        case parts.Product():
            steps = [(part.shape[0], factor.shape[1]) for factor in part.parts]
            factors = _of_factors(part.parts)
            return _joined(lambda *x: functools.reduce(Symbol.times, x), factors, steps)
    return None


def basis_for(whole: Part, spectra: Sequence[Spectrum], dtype: DTypeLike) -> Basis | None:
    """One for the spectra of some pieces of a part. For a real dtype, the basis is real.

    It is None if their symbols would take far more memory than the part and its operands do.
    """
    needs = tuple(need for spectrum in spectra for need in spectrum.needs)
    basis = symbols.common_basis(needs or (Basis(whole.shape[:1], (FREE,)),))
    if basis is None or not (size := math.prod(basis.grid)):
        return None
    banks = (x.shape for x in whole.within() if isinstance(x, Convolving | Filter | Reflected))
    largest_bank = max(map(math.prod, banks), default=0)
    for spectrum in spectra:
        if any(n % size or not n for n in spectrum.sizes):
            return None
        if any(
            min(x) > FEW_CHANNELS * size and math.prod(x) > largest_bank for x in spectrum.mixing
        ):
            return None
    return basis._replace(is_real=not jnp.issubdtype(dtype, jnp.complexfloating))


def evaluated(spectrum: Spectrum, basis: Basis, dtype: DTypeLike) -> Symbol:
    symbol = spectrum.symbol(basis, jnp.dtype(accumulator(dtype)))
    if basis.is_real and FOURIER not in basis.kinds:
        return symbol._replace(values=symbol.values.real)
    return symbol


def symbol_if_symmetric(part: Part, dtype: DTypeLike) -> tuple[jax.Array, Basis] | None:
    """``symbol_of``, for a part whose reflected kernels are all symmetric."""
    spectrum = spectrum_of(part) if all(part.shape) else None
    if spectrum is None or (basis := basis_for(part, [spectrum], dtype)) is None:
        return None
    values, channels = evaluated(spectrum, basis, dtype)
    if channels in (None, 1):
        return values, basis
    # Channels that do not mix are one more axis of the grid.
    kinds = (FREE if len(values) == 1 else PLAIN, *basis.kinds)
    return values.swapaxes(0, 1)[None], Basis((channels, *basis.grid), kinds, basis.is_real)  # type: ignore[arg-type]


def reflections(part: Part) -> list[Reflected]:
    return [inner for inner in part.within() if isinstance(inner, Reflected)]


def are_symmetric(part: Part) -> jax.Array:
    """Whether all its reflected kernels are."""
    return jnp.array([inner.is_symmetric() for inner in reflections(part)], bool).all()


def symbol_of(part: Part, dtype: DTypeLike) -> tuple[jax.Array, Basis] | None:
    """The symbol of a simplified part, which broadcasts to ``(rows, columns, *frequencies)``."""
    return None if reflections(part) else symbol_if_symmetric(part, dtype)
