"""Making a map of any matrix."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from .map import LinearMap, Outline, inexact, of_function
from .parts import Matrix, Part, Stored, within_limits
from .spaces import ShapeLike, Space, has_blocks

# It takes the matrix, and the dtype of the vectors if that is known.
Converter = Callable[[Any, DTypeLike], LinearMap]
_CONVERTERS: list[tuple[type | str, Converter]] = []


def converts(*classes: type | str) -> Callable[[Converter], Converter]:
    """Register how a type becomes a map. A dotted name imports nothing."""

    def register(converter: Converter) -> Converter:
        _CONVERTERS.extend((cls, converter) for cls in classes)
        return converter

    return register


def _converter(x: object) -> Converter | None:
    for cls, converter in _CONVERTERS[::-1]:  # a subclass is registered after its base
        if isinstance(cls, str):
            module, _, name = cls.rpartition(".")
            cls = getattr(sys.modules.get(module), name, ())  # type: ignore[arg-type]
        if isinstance(x, cls):  # type: ignore[arg-type]
            return converter
    return None


def is_operator(x: object) -> bool:
    """Whether it converts to a map, though it is no container."""
    return not extend.is_container(x) and _converter(x) is not None


def flat(part: Part, dtype: DTypeLike) -> LinearMap:
    rows, columns = map(Space.of_shape, part.shape)
    return LinearMap._new(part, Outline(rows, columns, inexact(dtype)))


def stored(matrix: Matrix, dtype: DTypeLike = bool, kind: type[Stored] = Stored) -> LinearMap:
    shape, own = np.shape(matrix), np.result_type(matrix)
    is_pytree = all(numpy.isscalar(x) or hasattr(x, "shape") for x in jax.tree.leaves(matrix))
    if is_pytree and not any(map(extend.is_container, jax.tree.leaves(matrix))):
        return flat(within_limits(kind(shape, matrix), "np.lazy.aslinear"), own)
    like = jax.ShapeDtypeStruct(shape[1:], inexact(own, dtype))
    return of_function(functools.partial(np.matmul, matrix), like, None, "np.lazy.aslinear")


def as_map(x: object, who: str, dtype: DTypeLike = bool) -> LinearMap:
    """Any matrix as a map. One that must be traced is traced for vectors of this precision."""
    if isinstance(x, LinearMap):
        return x
    if not is_operator(x):
        if not (extend.is_container(x) or isinstance(x, jax.Array | numpy.ndarray | list)):
            raise TypeError(
                f"{who} takes a matrix or an operator, not a {type(x).__name__}. For a function, "
                "write np.LinearMap(f, shape)."
            )
        if has_blocks(x) or np.ndim(x := x if extend.is_container(x) else jnp.asarray(x)) != 2:
            raise TypeError(
                f"{who} takes a matrix, not a {type(x).__name__} of shape {np.shape(x)}. For a "
                "batch, use jax.vmap."
            )
    return (_converter(x) or stored)(x, dtype)


def aslinear(
    A: object,
    input_shape: ShapeLike | None = None,
    output_shape: ShapeLike | None = None,
    *,
    assume_a: str | None = None,
) -> LinearMap:
    """A :class:`~jnpdispatch.LinearMap` that multiplies by a matrix, which stays as it is.

    Args:
      A: a dense array, any container, a ``Solver``, a preconditioner, or an operator of SciPy,
        PyLops, SCICO or lineax.
      input_shape: the shape of an operand, such as an image's, or a nested one. Its elements are
        read in row-major order. By default it is flat, or that of ``A``'s own operands.
      output_shape: likewise, for a result.
      assume_a: ``"her"`` for a Hermitian matrix, or ``"pos"`` for a positive definite one, which
        lets a solve use a quicker method. A wrong assumption costs only time.

    Returns:
      A :class:`~jnpdispatch.LinearMap`. If ``A`` is one, it has the same products.

    Raises:
      TypeError: if ``A`` is no matrix or operator.
      ValueError: if a shape has another number of elements than the matrix needs.

    Examples:
      >>> np.lazy.aslinear(np.sparse.eye(6), input_shape=(2, 3))
      LinearMap(float32[6,6], (2, 3) -> (6,): SparseArray)
    """
    who = "np.lazy.aslinear"
    found = as_map(A, who)
    if assume_a not in (None, "her", "pos"):
        raise ValueError(f"{who}: assume_a must be 'her' or 'pos', not {assume_a!r}.")
    if assume_a and found.shape[0] != found.shape[1]:
        raise ValueError(f"{who}: assume_a is for a square matrix, not the shape {found.shape}.")
    outputs, inputs = (
        own if shape is None or shape == own.shape else Space.of_shape(shape, who)
        for shape, own in zip((output_shape, input_shape), found._outline[:2], strict=True)
    )
    if (outputs.size, inputs.size) != found.shape:
        raise ValueError(
            f"{who}: a matrix of shape {found.shape} cannot map the input_shape {inputs} to the "
            f"output_shape {outputs}."
        )
    return found._with(outputs=outputs, inputs=inputs, assume_a=assume_a or found._outline.assume_a)


def _operator(
    f: Callable[[Any, Any], Any], is_reflected: bool = False
) -> Callable[[Any, Any], Any]:
    def method(self: object, other: object) -> Any:
        operands = [as_map(x, f.__name__) if is_operator(x) else x for x in (self, other)]
        return f(*operands[:: -1 if is_reflected else 1])

    return method


class Convertible:
    """A base for what ``converts`` to a map, so that it takes part in their algebra as it is."""

    __slots__ = ()
    __array_ufunc__ = None
    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __matmul__, __rmatmul__ = _operator(np.matmul), _operator(np.matmul, True)
