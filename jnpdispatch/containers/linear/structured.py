"""The constructors of ``np.lazy`` that give maps."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from . import banks, parts, rules
from .broadcasting import weights
from .conversion import as_map, is_operator
from .convolution import Convolving, convolution
from .differences import Difference, PaddedDifference, difference, differenced
from .fourier import Fourier
from .map import LinearMap, Outline, inexact
from .parts import Grid, Matrix, Part
from .reflection import reflected
from .selection import selection
from .spaces import Space, Vector, dense, has_blocks

GridLike = int | Sequence[int]
_MODES = "full", "same", "valid", "wrap", "reflect"
_NORMS = {None: 0.0, "backward": 0.0, "ortho": -0.5, "forward": -1.0}  # powers of the length


def _between(part: Part, outputs: Grid, inputs: Grid, dtype: DTypeLike) -> LinearMap:
    return LinearMap._new(
        part, Outline(Space.of_shape(outputs), Space.of_shape(inputs), inexact(dtype))
    )


def _values(x: object, who: str) -> jax.Array:
    found = dense(x, who) if extend.is_container(x) else jnp.asarray(x)
    return found.astype(inexact(found.dtype))


def diag(d: Vector, shape: GridLike | None = None) -> LinearMap:
    """Multiplication by ``d``, element by element.

    Args:
      d: an array, or a ``BlockArray``.
      shape: that of the operand, to which an array ``d`` is broadcast. By default it is ``d``'s.

    Returns:
      A square :class:`~jnpdispatch.LinearMap`, which stores only ``d``.

    Raises:
      ValueError: if ``d`` does not broadcast to ``shape``.

    Examples:
      >>> print(np.lazy.diag([1.0, 10.0], (2, 2)) @ np.ones((2, 2)))
      [[ 1. 10.]
       [ 1. 10.]]
    """
    who = "np.lazy.diag"
    space = Space.of(d := d if has_blocks(d) else _values(d, who))
    wanted = space if shape is None else Space.of_shape(shape, who)
    part: Part
    if wanted.shapes == space.shapes:
        values = _values(space.flat(d, who), who)
        part = parts.Diagonal((space.size, space.size), values)
    elif space.is_array and wanted.is_array and _broadcasts(d.shape, wanted.shapes[0]):
        values, space, part = d, wanted, weights(d, wanted.shapes[0])
    else:
        raise ValueError(
            f"{who}: d of shape {space} does not broadcast to the shape {wanted}. Give it an axis "
            "of length 1 for each that it is the same along, as in d[:, None]."
        )
    assume_a = None if jnp.iscomplexobj(values) else "her"
    return LinearMap._new(part, Outline(space, space, values.dtype, assume_a))


def _broadcasts(shape: Grid, grid: Grid) -> bool:
    pairs = zip(reversed(shape), reversed(grid), strict=False)
    return len(shape) <= len(grid) and all(n in (1, wanted) for n, wanted in pairs)


def select(shape: GridLike, index: object, *, dtype: DTypeLike = float) -> LinearMap:
    """The map from ``x`` to ``x[index]``. Its transpose adds values into zeros at those places.

    Args:
      shape: that of the operand.
      index: as in NumPy: slices, integers, integer arrays or a mask. It must be concrete, and
        within range. For a mask that is traced, use :func:`diag`.
      dtype: that of the matrix.

    Returns:
      A :class:`~jnpdispatch.LinearMap`, whose results have the shape of ``x[index]``.

    Examples:
      >>> S = np.lazy.select((2, 4), np.s_[:, ::2])
      >>> print(S.T @ (S @ np.ones((2, 4))))
      [[1. 0. 1. 0.]
       [1. 0. 1. 0.]]
    """
    who = "np.lazy.select"
    grid, dtype = extend.checked_shape(shape, who), inexact(dtype)
    part, results = selection(grid, index, who)
    return _between(_multiple(part, 1, dtype), results, grid, dtype)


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

    Args:
      matrices: at least one.

    Returns:
      A :class:`~jnpdispatch.LinearMap`, whose operand has an axis for each factor.

    Examples:
      >>> print(np.lazy.kron(np.ones((1, 2)), 2 * np.eye(2)) @ np.eye(2))
      [[2. 2.]]
    """
    factors = _factors(matrices, "np.lazy.kron")
    return _with_axes(rules.kron_of(factors), factors)


def kronsum(*matrices: Matrix) -> LinearMap:
    """The sum of square matrices, each of which acts on one axis: ``kron(A, I) + kron(I, B)``.

    ``scipy.sparse.kronsum`` takes them in the opposite order.

    Args:
      matrices: at least one, of any types.

    Returns:
      A :class:`~jnpdispatch.LinearMap`, whose operand has an axis for each term.

    Raises:
      ValueError: if a matrix is not square.

    Examples:
      >>> print(np.lazy.kronsum(np.diag(np.array([1.0, 2.0])), 10 * np.eye(2)) @ np.ones((2, 2)))
      [[11. 11.]
       [12. 12.]]
    """
    factors = _factors(matrices, who := "np.lazy.kronsum")
    if not all(parts.is_square(a._part) for a in factors):
        raise ValueError(f"{who} takes square matrices, not {[a.shape for a in factors]}.")
    eyes = [parts.identity(a.shape[0]) for a in factors]
    addends = tuple(parts.kron(*eyes[:i], a._part, *eyes[i + 1 :]) for i, a in enumerate(factors))
    found = rules.kron_of(factors)
    return _with_axes(found._new(parts.Sum(found.shape, addends), found._outline), factors)


def low_rank(U: Matrix, V: Matrix) -> LinearMap:
    """``U @ V.T``, of matrices of any type. A vector counts as one column.

    Args:
      U: of the shape ``(m, rank)``.
      V: of the shape ``(n, rank)``. It is not conjugated.

    Returns:
      A :class:`~jnpdispatch.LinearMap` of the shape ``(m, n)``.

    Raises:
      ValueError: if the two differ in their number of columns.

    Examples:
      >>> print(np.lazy.low_rank([1.0, 2.0], [1.0, 1.0, 1.0]) @ np.ones(3))
      [3. 6.]
    """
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


def _convolving(
    make: Callable[[Grid, Grid, Grid, bool], Convolving],
    taps: Grid,
    grid: Grid,
    mode: str,
    who: str,
) -> tuple[Part, Grid]:
    """The part for a mode, and the grid of its results.

    ``make`` takes the grids of the results and of the operand, the starts, and whether it wraps.
    """
    if mode not in _MODES:
        raise ValueError(f"{who}: mode must be one of {_MODES}, not {mode!r}.")
    both = f"a kernel of shape {taps} and an operand of shape {grid}"
    if len(taps) != len(grid) or not grid:
        raise ValueError(
            f"{who}: {both} need the same number of axes, and at least one. To leave an axis "
            "alone, give the kernel one of length 1 there."
        )
    if 0 in taps + grid:
        raise ValueError(f"{who}: of {both}, one is empty.")
    excess = [n - k for n, k in zip(grid, taps, strict=True)]
    if mode == "valid" and min(excess) < 0 < max(excess):
        raise ValueError(f"{who}: for 'valid', one of {both} must hold the other along every axis.")
    if mode == "reflect":
        starts = tuple(k - 1 for k in taps)
        return reflected(make(grid, tuple(map(operator.add, grid, starts)), starts, False)), grid
    starts, outputs = zip(*map(functools.partial(_window, mode), grid, taps), strict=True)
    return make(outputs, grid, starts, mode == "wrap"), outputs


def convolve(kernel: ArrayLike, shape: GridLike, mode: str = "full") -> LinearMap:
    """Convolution with a kernel, by direct sums if it is small and else by the FFT.

    Args:
      kernel: it has as many axes as the operand, and may be the larger of the two.
      shape: that of the operand.
      mode: ``"full"``, ``"same"`` or ``"valid"`` as in ``scipy.signal.convolve(x, kernel)``, or
        ``"wrap"`` or ``"reflect"`` as in ``scipy.ndimage.convolve``.

    Returns:
      A :class:`~jnpdispatch.LinearMap`, which stores only the kernel.

    Examples:
      >>> print(np.lazy.convolve([1.0, 1.0, 1.0], 3, "reflect") @ np.array([1.0, 0.0, 0.0]))
      [2. 1. 0.]
    """
    who = "np.lazy.convolve"
    kernel, grid = _values(kernel, who), extend.checked_shape(shape, who)
    make = functools.partial(convolution, kernel)
    part, outputs = _convolving(make, kernel.shape, grid, mode, who)
    return _between(part, outputs, grid, kernel.dtype)


def filter_bank(kernels: ArrayLike, shape: GridLike, mode: str = "full") -> LinearMap:
    """Convolutions between channels: ``y[i]`` is the sum of each ``x[j]`` by ``kernels[i, j]``.

    Args:
      kernels: of the shape ``(outputs, inputs, *taps)``.
      shape: that of one channel. The operand has the shape ``(inputs, *shape)``.
      mode: as for :func:`convolve`.

    Returns:
      A :class:`~jnpdispatch.LinearMap`, whose results have a channel for each output.

    Raises:
      ValueError: if the kernels' axes do not suit the shape.

    Examples:
      >>> D = np.lazy.filter_bank(np.ones((1, 32, 5, 5)), (64, 64), "wrap")
      >>> D.input_shape, D.output_shape
      ((32, 64, 64), (1, 64, 64))
    """
    who = "np.lazy.filter_bank"
    kernels, grid = _values(kernels, who), extend.checked_shape(shape, who)
    if kernels.ndim != 2 + len(grid) or not kernels.size:
        raise ValueError(
            f"{who}: kernels of shape {kernels.shape} do not suit channels of shape {grid}. They "
            "need the shape (outputs, inputs, *taps), with at least one tap along each axis."
        )
    make = functools.partial(banks.filter_bank, kernels)
    part, outputs = _convolving(make, kernels.shape[2:], grid, mode, who)
    return _between(part, (kernels.shape[0], *outputs), (kernels.shape[1], *grid), kernels.dtype)


def toeplitz(c: ArrayLike, r: ArrayLike | None = None) -> LinearMap:
    """The matrix with constant diagonals whose first column is ``c``, as in ``scipy.linalg``.

    ``r`` is its first row, whose first element is ignored. By default it is the conjugate of ``c``.

    Args:
      c: the first column.
      r: the first row.

    Returns:
      A :class:`~jnpdispatch.LinearMap`, which stores only those two.

    Raises:
      ValueError: if either is empty, or has more than one axis.

    Examples:
      >>> print(np.to_dense(np.lazy.toeplitz([1.0, 2.0], [1.0, 3.0, 4.0])))
      [[1. 3. 4.]
       [2. 1. 3.]]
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
    pad: bool = False,
    dtype: DTypeLike = float,
) -> LinearMap:
    """Finite differences.

    Args:
      shape: that of the operand.
      axis: for one axis, the result is an array. For several, or by default for all, it is a
        ``BlockArray`` with a block for each.
      wrap: whether to give ``np.roll(x, -1, axis) - x`` in place of ``np.diff(x, axis=axis)``.
      pad: whether to put a zero after the last plain difference. Every block then has the
        operand's shape, as isotropic total variation needs.
      dtype: that of the matrix.

    Returns:
      A :class:`~jnpdispatch.LinearMap`.

    Raises:
      ValueError: if both ``wrap`` and ``pad`` are set, or there is no axis.

    Examples:
      >>> print(np.lazy.diff(3, 0, pad=True) @ np.array([1.0, 2.0, 4.0]))
      [1. 2. 0.]
    """
    who = "np.lazy.diff"
    if wrap and pad:
        raise ValueError(f"{who}: pass wrap or pad, and not both. Each keeps the operand's shape.")
    grid, dtype = extend.checked_shape(shape, who), inexact(dtype)
    if axis is None or numpy.ndim(axis):
        axes = normalize_axis_tuple(range(len(grid)) if axis is None else axis, len(grid), who)
        if not axes:
            raise ValueError(f"{who} needs at least one axis, and has none of the shape {grid}.")
        blocks = [diff(grid, one, wrap, pad=pad, dtype=dtype) for one in axes]
        stack = np.vstack(blocks)
        return stack._with(outputs=Space.of_shape([a.output_shape for a in blocks]))  # type: ignore[no-any-return]
    axis = normalize_axis_index(operator.index(axis), len(grid), who)  # type: ignore[arg-type]
    part: Difference
    if pad and grid[axis]:
        part, outputs = (
            PaddedDifference((math.prod(grid),) * 2, grid, axis, False, margins=(0, 1)),
            grid,
        )
    else:
        part, outputs = difference(grid, axis, bool(wrap)), differenced(grid, axis, bool(wrap))
    return _between(_multiple(part, 1, dtype), outputs, grid, dtype)


def fft(
    shape: GridLike,
    axes: GridLike | None = None,
    norm: str | None = None,
    *,
    dtype: DTypeLike = complex,
) -> LinearMap:
    """``np.fft.fftn`` with these ``axes`` and this ``norm``, for operands of this shape.

    Args:
      shape: that of the operand.
      axes: those to transform. By default, all.
      norm: ``"backward"``, ``"ortho"`` or ``"forward"``. By default it is the first, with no
        scaling.
      dtype: that of the matrix, which is complex.

    Returns:
      A :class:`~jnpdispatch.LinearMap`.

    Raises:
      ValueError: for another ``norm``, or an axis that the shape lacks.

    Examples:
      >>> print(np.abs(np.lazy.fft(4, norm="ortho") @ np.ones(4)))
      [2. 0. 0. 0.]
    """
    who = "np.lazy.fft"
    grid, dtype = extend.checked_shape(shape, who), inexact(dtype, "complex64")
    if norm not in _NORMS:
        raise ValueError(f"{who}: norm must be 'backward', 'ortho' or 'forward', not {norm!r}.")
    chosen = normalize_axis_tuple(range(len(grid)) if axes is None else axes, len(grid), who)
    size = math.prod(grid)
    part = Fourier((size, size), grid, tuple(axis - len(grid) for axis in sorted(chosen)))
    return _between(_multiple(part, max(part.points, 1) ** _NORMS[norm], dtype), grid, grid, dtype)
