"""A map written out as the expression that it stands for, for its ``repr``."""

from collections.abc import Iterator, Sequence

import jax
import numpy

from jnpdispatch import extend

from . import parts
from .convolution import Convolving
from .differences import Difference
from .function import Function
from .parts import Part

_MOST_CHARACTERS = 200
# Where a part comes from a function of ``np.lazy``, it has that function's name.
_NAMES = {
    "identity": "I",
    "zero": "0",
    "diagonal": "diag",
    "weights": "diag",
    "kept": "mask",
    "convolution": "convolve",
    "reflected": "convolve",
    "sliced": "select",
    "gathered": "select",
    "axis sum": "sum",
    "difference": "diff",
    "padded difference": "diff",
    "fourier": "fft",
    "filter": "fourier_filter",
    "thin filter": "fourier_filter",
    "lu": "inv(matrix)",
    "conjugated": "conj",
    "real part": "real",
}


def expression(part: Part) -> str:
    """Such as ``convolve.T @ convolve + 0.1 * I``. A long one is cut short."""
    text = ""
    for word in _words(part):
        text += word
        if len(text) > _MOST_CHARACTERS:
            return f"{text[:_MOST_CHARACTERS].rpartition(' ')[0]} ..."
    return text


def _words(part: Part, is_factor: bool = False) -> Iterator[str]:
    match part:
        case parts.Sum() if is_factor:
            yield from _called("", [part])
        case parts.Sum():
            yield from _joined(" + ", part.parts)
        case parts.Product():
            yield from _joined(" @ ", part.parts, are_factors=True) if part.parts else "I"
        case parts.Scaled() if _number(part.factor) == "1":
            yield from _words(part.part, is_factor)
        case parts.Scaled():
            yield f"{_number(part.factor)} * "
            yield from _words(part.part, is_factor=True)
        case parts.Stack() if len(part.parts) == 1:
            yield from _words(part.parts[0], is_factor)
        case parts.Stack():
            yield from _called("hstack" if part.axis else "vstack", part.parts)
        case parts.Kron() | parts.Conjugated() | parts.RealPart():
            yield from _called(_name(part), part.children())
        case _ if (inverted := part.inverted()) is not None:
            yield from _called("inv", [inverted])
        case _:
            yield f"{_name(part)}.T" if _is_transposed(part) else _name(part)


def _joined(separator: str, items: Sequence[Part], are_factors: bool = False) -> Iterator[str]:
    for i, item in enumerate(items):
        yield separator if i else ""
        yield from _words(item, are_factors)


def _called(name: str, arguments: Sequence[Part]) -> Iterator[str]:
    yield f"{name}("
    yield from _joined(", ", arguments)
    yield ")"


def _name(part: Part) -> str:
    if isinstance(part, Function):
        return "function"
    if isinstance(part, parts.Applied):
        is_plain = not extend.is_container(part.matrix) and isinstance(part, parts.Stored)
        return "matrix" if is_plain else type(part.matrix).__name__.lstrip("_")
    kind = next((kind for kind, cls in parts.KINDS.items() if cls is type(part)), "map")
    name = _NAMES.get(kind, kind.replace(" ", "_"))
    return f"{name}{part.axis}" if isinstance(part, Difference) else name


def _is_transposed(part: Part) -> bool:
    if isinstance(part, Function):
        return part.products.is_transposed
    if isinstance(part, Convolving):
        return part.is_flipped
    return getattr(part, "is_transposed", False)


def _number(factor: object) -> str:
    """A scale factor, or ``c`` if it is traced, a batch or a placeholder."""
    is_known = isinstance(factor, jax.Array | numpy.ndarray | numpy.generic | float | int)
    if not is_known or isinstance(factor, jax.core.Tracer) or numpy.ndim(factor):  # type: ignore[arg-type]
        return "c"
    value = numpy.asarray(factor).item()
    return f"({value:.4g})" if value.imag else f"{value.real:.4g}"
