"""The constructors of ``np.lazy`` that give maps."""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from . import parts, rules
from .conversion import as_map, is_operator
from .convolution import Difference, convolution, differenced
from .fourier import Fourier
from .map import LinearMap, Outline, inexact
from .parts import Grid, Matrix, Part
from .spaces import Space, Vector, dense, has_blocks

GridLike = int | Sequence[int]
_NORMS = {None: 0.0, "backward": 0.0, "ortho": -0.5, "forward": -1.0}  # powers of the length


def _between(part: Part, outputs: Grid, inputs: Grid, dtype: DTypeLike) -> LinearMap:
    return LinearMap._new(
        part, Outline(Space.of_shape(outputs), Space.of_shape(inputs), inexact(dtype))
    )


def _values(x: object, who: str) -> jax.Array:
    found = dense(x, who) if extend.is_container(x) else jnp.asarray(x)
    return found.astype(inexact(found.dtype))


def diag(d: Vector) -> LinearMap:
    """Multiplication by ``d``, whose shape is that of the operand. It may be a ``BlockArray``."""
    who = "np.lazy.diag"
    space = Space.of(d := d if has_blocks(d) else _values(d, who))
    values = _values(space.flat(d, who), who)
    outline = Outline(space, space, values.dtype, None if jnp.iscomplexobj(values) else "her")
    return LinearMap._new(parts.Diagonal((space.size, space.size), values), outline)


def _factors(matrices: Sequence[Matrix], who: str) -> list[LinearMap]:
    if not matrices:
        raise TypeError(f"{who} needs at least one matrix.")
    return [as_map(matrix, who) for matrix in matrices]


def _with_axes(found: LinearMap, factors: Sequence[LinearMap]) -> LinearMap:
    outputs, inputs = map(Space.of_shape, zip(*(a.shape for a in factors), strict=True))
    return found._with(outputs=outputs, inputs=inputs, assume_a=rules.shared_assumption(factors))


def kron(*matrices: Matrix) -> LinearMap:
    """The Kronecker product of matrices of any type, each of which acts on one axis.

    For two of them, ``kron(A, B) @ X`` is ``A @ X @ B.T``.
    """
    factors = _factors(matrices, "np.lazy.kron")
    return _with_axes(rules.kron_of(factors), factors)


def kronsum(*matrices: Matrix) -> LinearMap:
    """The sum of square matrices, each of which acts on one axis: ``kron(A, I) + kron(I, B)``.

    ``scipy.sparse.kronsum`` takes them in the opposite order.
    """
    factors = _factors(matrices, who := "np.lazy.kronsum")
    if not all(parts.is_square(a._part) for a in factors):
        raise ValueError(f"{who} takes square matrices, not {[a.shape for a in factors]}.")
    eyes = [parts.identity(a.shape[0]) for a in factors]
    addends = tuple(parts.kron(*eyes[:i], a._part, *eyes[i + 1 :]) for i, a in enumerate(factors))
    found = rules.kron_of(factors)
    return _with_axes(found._new(parts.Sum(found.shape, addends), found._outline), factors)


def low_rank(U: Matrix, V: Matrix) -> LinearMap:
    """``U @ V.T``, of matrices of any type. A vector counts as one column."""
    who = "np.lazy.low_rank"
    left, right = (
        as_map(x if is_operator(x) or np.ndim(x) != 1 else _values(x, who)[:, None], who)
        for x in (jnp.asarray(x) if isinstance(x, list | tuple) else x for x in (U, V))
    )
    if left.shape[1] != right.shape[1]:
        raise ValueError(
            f"{who}: U and V need the same number of columns, and have the shapes {left.shape} "
            f"and {right.shape}."
        )
    return left @ right.T  # type: ignore[no-any-return]


def _window(mode: str, n: int, k: int) -> tuple[int, int]:
    """Where the results start among those of the full convolution, and how many there are."""
    if mode == "full":
        return 0, n + k - 1
    if mode == "valid":
        return min(n, k) - 1, abs(n - k) + 1
    return (k // 2 if mode == "wrap" else (k - 1) // 2), n


def convolve(kernel: ArrayLike, shape: GridLike, mode: str = "full") -> LinearMap:
    """Convolution with a kernel, by direct sums if it is small and else by the FFT.

    Args:
      kernel: it has as many axes as the operand, and may be the larger of the two.
      shape: that of the operand.
      mode: ``"full"``, ``"same"`` or ``"valid"`` as in ``scipy.signal.convolve(x, kernel)``, or
        ``"wrap"`` as in ``scipy.ndimage.convolve``.
    """
    who = "np.lazy.convolve"
    kernel, grid = _values(kernel, who), extend.checked_shape(shape, who)
    if mode not in ("full", "same", "valid", "wrap"):
        raise ValueError(f"{who}: mode must be 'full', 'same', 'valid' or 'wrap', not {mode!r}.")
    both = f"a kernel of shape {kernel.shape} and an operand of shape {grid}"
    if kernel.ndim != len(grid) or not grid:
        raise ValueError(
            f"{who}: {both} need the same number of axes, and at least one. To leave an axis "
            "alone, give the kernel one of length 1 there."
        )
    if 0 in kernel.shape + grid:
        raise ValueError(f"{who}: of {both}, one is empty.")
    excess = [n - k for n, k in zip(grid, kernel.shape, strict=True)]
    if mode == "valid" and min(excess) < 0 < max(excess):
        raise ValueError(f"{who}: for 'valid', one of {both} must hold the other along every axis.")
    starts, outputs = zip(*map(functools.partial(_window, mode), grid, kernel.shape), strict=True)
    part = convolution(kernel, outputs, grid, starts, mode == "wrap")
    return _between(part, outputs, grid, kernel.dtype)


def toeplitz(c: ArrayLike, r: ArrayLike | None = None) -> LinearMap:
    """The matrix with constant diagonals whose first column is ``c``, as in ``scipy.linalg``.

    ``r`` is its first row, whose first element is ignored. By default it is the conjugate of ``c``.
    """
    who = "np.lazy.toeplitz"
    column = jnp.atleast_1d(_values(c, who))
    row = column.conj() if r is None else jnp.atleast_1d(_values(r, who))
    if column.ndim != 1 or row.ndim != 1 or not (column.size and row.size):
        raise ValueError(
            f"{who} takes vectors with at least one element, not the shapes {column.shape} and "
            f"{row.shape}. For a batch, use jax.vmap."
        )
    kernel = jnp.concatenate([row[:0:-1], column])
    part = convolution(kernel, column.shape, row.shape, [len(row) - 1])
    found = _between(part, column.shape, row.shape, kernel.dtype)
    return found._with(assume_a="her" if r is None and not jnp.iscomplexobj(kernel) else None)


def _multiple(part: Part, scale: float, dtype: jnp.dtype) -> Part:
    """As for ``np.lazy.eye``, the scale is a leaf, which a batch of such maps needs."""
    return parts.Scaled(part.shape, part, jnp.asarray(scale, dtype))


def diff(
    shape: GridLike,
    axis: int | Sequence[int] | None = None,
    wrap: bool = False,
    *,
    dtype: DTypeLike = float,
) -> LinearMap:
    """Finite differences.

    Args:
      shape: that of the operand.
      axis: for one axis, the result is an array. For several, or by default for all, it is a
        ``BlockArray`` with a block for each.
      wrap: whether to give ``np.roll(x, -1, axis) - x`` in place of ``np.diff(x, axis=axis)``.
      dtype: that of the matrix.
    """
    who = "np.lazy.diff"
    grid, dtype = extend.checked_shape(shape, who), inexact(dtype)
    if axis is None or numpy.ndim(axis):
        axes = normalize_axis_tuple(range(len(grid)) if axis is None else axis, len(grid), who)
        if not axes:
            raise ValueError(f"{who} needs at least one axis, and has none of the shape {grid}.")
        blocks = [diff(grid, one, wrap, dtype=dtype) for one in axes]
        stack = np.vstack(blocks)
        return stack._with(outputs=Space.of_shape([a.output_shape for a in blocks]))  # type: ignore[no-any-return]
    axis = normalize_axis_index(operator.index(axis), len(grid), who)  # type: ignore[arg-type]
    outputs = differenced(grid, axis, bool(wrap))
    part = Difference((math.prod(outputs), math.prod(grid)), grid, axis, bool(wrap))
    return _between(_multiple(part, 1, dtype), outputs, grid, dtype)


def fft(
    shape: GridLike,
    axes: GridLike | None = None,
    norm: str | None = None,
    *,
    dtype: DTypeLike = complex,
) -> LinearMap:
    """``np.fft.fftn`` with these ``axes`` and this ``norm``, for operands of this shape."""
    who = "np.lazy.fft"
    grid, dtype = extend.checked_shape(shape, who), inexact(dtype, "complex64")
    if norm not in _NORMS:
        raise ValueError(f"{who}: norm must be 'backward', 'ortho' or 'forward', not {norm!r}.")
    chosen = normalize_axis_tuple(range(len(grid)) if axes is None else axes, len(grid), who)
    size = math.prod(grid)
    part = Fourier((size, size), grid, tuple(axis - len(grid) for axis in sorted(chosen)))
    return _between(_multiple(part, max(part.points, 1) ** _NORMS[norm], dtype), grid, grid, dtype)
