"""Our matrices, direct solver and preconditioners in lineax."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import equinox
import jax
import jax.numpy as jnp
import lineax
import numpy

from .. import sparse
from .._dispatch import policy
from ..containers.linear import LinearMap
from ..containers.linear.conversion import as_map
from ..containers.linear.map import inexact
from ..containers.linear.parts import Matrix
from ..containers.linear.spaces import Space, Vector, dense
from ..containers.linear.stored import stored_matrix
from ..containers.sparse.array import SparseArray
from ..containers.sparse.pattern import Pattern
from ..extend import namespace as np

__all__ = ["Direct", "operator", "preconditioner"]

_TAGS = {
    lineax.is_diagonal: lineax.diagonal_tag,
    lineax.is_tridiagonal: lineax.tridiagonal_tag,
    lineax.has_unit_diagonal: lineax.unit_diagonal_tag,
    lineax.is_lower_triangular: lineax.lower_triangular_tag,
    lineax.is_upper_triangular: lineax.upper_triangular_tag,
    lineax.is_positive_semidefinite: lineax.positive_semidefinite_tag,
    lineax.is_negative_semidefinite: lineax.negative_semidefinite_tag,
}
_DEFINITE = frozenset({lineax.positive_semidefinite_tag, lineax.negative_semidefinite_tag})


_WHO = "interop.lineax.operator"
_SMALL = 64  # rows of a Jacobian that costs little even if it is full
Dtypes = tuple[jnp.dtype, ...]


def _cast(space: Space, dtypes: Dtypes, flat: jax.Array) -> Vector:
    arrays = jax.tree.leaves(space.shaped(flat))
    return space.tree.unflatten(map(jnp.astype, arrays, dtypes))


class _Operator(lineax.AbstractLinearOperator):  # type: ignore[misc]
    """A map, with the dtype of each array in its results and in its operands."""

    matrix: LinearMap
    dtypes: tuple[Dtypes, Dtypes] = equinox.field(static=True)
    tags: frozenset[object] = equinox.field(static=True)

    def mv(self, vector: Vector) -> Vector:
        outputs, inputs, *_ = self.matrix._outline
        return _cast(outputs, self.dtypes[0], self.matrix._times(inputs.flat(vector, _WHO)))

    def entries(self) -> Any:
        """The container, or else the map."""
        found = stored_matrix(self.matrix)
        return self.matrix if found is None else found

    def as_matrix(self) -> jax.Array:
        return dense(self.entries(), _WHO).astype(self.dtypes[0][0])

    def transpose(self) -> "_Operator":
        return _Operator(self.matrix.T, self.dtypes[::-1], lineax.transpose_tags(self.tags))

    def _structure(self, side: int) -> Vector:
        space = self.matrix._outline[:2][side]
        return space.tree.unflatten(map(jax.ShapeDtypeStruct, space.shapes, self.dtypes[side]))

    def in_structure(self) -> Vector:
        return self._structure(1)

    def out_structure(self) -> Vector:
        return self._structure(0)


def _between(
    matrix: LinearMap, outputs: Vector, inputs: Vector, tags: Iterable[object]
) -> _Operator:
    """For vectors like these. An integer stands for the matrix's own dtype."""
    sides = [jax.eval_shape(lambda x: x, x) for x in (outputs, inputs)]
    given, taken = (
        tuple(
            x.dtype if inexact(x.dtype) == x.dtype else matrix.dtype for x in jax.tree.leaves(side)
        )
        for side in sides
    )
    shaped = matrix._with(outputs=Space.of(sides[0]), inputs=Space.of(sides[1]))
    return _Operator(shaped, (given, taken), frozenset(tags))


def _has_tag(tag: object, x: _Operator) -> bool:
    return tag in x.tags


def _is_symmetric(x: _Operator) -> bool:
    is_real = not jnp.issubdtype(x.matrix.dtype, jnp.complexfloating)
    symmetric = {lineax.symmetric_tag, lineax.diagonal_tag, *(_DEFINITE if is_real else ())}
    return not x.tags.isdisjoint(symmetric)


def _diagonal(x: _Operator, offset: int = 0) -> jax.Array:
    return np.to_dense(np.diagonal(x.entries(), offset))


for _question, _tag in _TAGS.items():
    _question.register(_Operator)(functools.partial(_has_tag, _tag))
lineax.is_symmetric.register(_Operator)(_is_symmetric)
lineax.linearise.register(_Operator)(lambda x: x)
lineax.materialise.register(_Operator)(lambda x: x)
lineax.diagonal.register(_Operator)(_diagonal)
lineax.tridiagonal.register(_Operator)(lambda x: tuple(_diagonal(x, k) for k in (0, -1, 1)))
lineax.conj.register(_Operator)(lambda x: dataclasses.replace(x, matrix=np.conj(x.matrix)))


def operator(
    A: Any, tags: Any = (), *, input_structure: Any = None, output_structure: Any = None
) -> Any:
    """A ``lineax.AbstractLinearOperator`` that multiplies by a matrix, without making it dense.

    Args:
      A: whatever ``np.lazy.aslinear`` takes.
      tags: one of lineax's, such as ``lineax.positive_semidefinite_tag``, or several.
      input_structure: a vector like the operand, such as a ``BlockArray``: any pytree of arrays or
        of ``jax.ShapeDtypeStruct``. By default it has the map's input shape.
      output_structure: likewise, for the result. For a square matrix, it defaults to a given
        ``input_structure``.

    Returns:
      The operator, which is a pytree with the matrix's leaves.

    Raises:
      ValueError: if the structures do not fit the matrix.
      TypeError: if they mix real and complex dtypes.

    Examples:
      >>> from jnpdispatch.interop.lineax import operator
      >>> print(operator(np.sparse.eye(2, k=1)).mv(np.array([1.0, 2.0])))
      [2. 0.]
    """
    matrix = as_map(A, _WHO)
    if output_structure is None and matrix.shape[0] == matrix.shape[1]:
        output_structure = input_structure
    own, given = matrix._outline[:2], (output_structure, input_structure)
    sides = (s.example(matrix.dtype) if x is None else x for s, x in zip(own, given, strict=True))
    found = _between(matrix, *sides, tags if isinstance(tags, Iterable) else [tags])  # type: ignore[call-arg]
    spaces = found.matrix._outline[:2]
    if (sizes := tuple(space.size for space in spaces)) != matrix.shape:
        raise ValueError(
            f"{_WHO}: a matrix of shape {matrix.shape} cannot map {sizes[1]} elements to "
            f"{sizes[0]}. Check input_structure and output_structure."
        )
    for ours, theirs in zip(own, spaces, strict=True):
        if ours.names and theirs.names not in (None, ours.names):
            raise ValueError(
                f"{_WHO}: the matrix's blocks are named {ours.names}, and the structure's "
                f"{theirs.names}. Put them in one order, or pair them by position with "
                "np.blockarray(x.blocks)."
            )
    kinds = {dtype.kind == "c" for dtypes in found.dtypes for dtype in dtypes}
    if False in kinds and (True in kinds or matrix.dtype.kind == "c"):
        raise TypeError(
            f"{_WHO}: a real vector would drop an imaginary part. For a {matrix.dtype} matrix, "
            "make both structures complex."
        )
    return found


def _untagged(x: Any) -> Any:
    return _untagged(x.operator) if isinstance(x, lineax.TaggedLinearOperator) else x


def _with_diagonal(pattern: Matrix) -> Pattern:
    """An implicit step adds the identity to the Jacobian whose pattern the user knows."""
    with jax.core.eval_context():
        matrix = sparse.asarray(pattern)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(
            f"interop.lineax.Direct: pattern= must be a square matrix, with a row and a column for "
            f"each unknown, and not of the shape {matrix.shape}."
        )
    size, (rows, columns) = matrix.shape[0], matrix._pattern.coords
    keys = numpy.union1d(rows.astype("int64") * size + columns, numpy.arange(size) * (size + 1))
    return Pattern.of_keys(keys, matrix.shape).interned


def _check_sparse(jacobian: SparseArray) -> None:
    """A traced index might point anywhere, so its row of the Jacobian is found to be full."""
    size = jacobian.shape[1]
    # One of several fields may fill only its own block.
    most_in_a_row = min(size / 2, max(256, size / 16))
    if size > _SMALL and jacobian.nnz > most_in_a_row * size:
        policy.report(
            f"interop.lineax.Direct: this Jacobian of shape {jacobian.shape} seems to have "
            f"{jacobian.nnz:,} entries, as it does if the equation has index arrays. Pass its "
            "pattern=. If it is dense, use lineax.LU."
        )


def _entries(operator: Any, pattern: Pattern | None = None) -> Any:
    """A stored matrix, or else the operator's sparse Jacobian, from a few of its products."""
    ours = _untagged(operator)
    if isinstance(ours, _Operator) and (matrix := stored_matrix(ours.matrix)) is not None:
        return matrix
    inputs, outputs = Space.of(operator.in_structure()), Space.of(operator.out_structure())
    dtypes = tuple(x.dtype for x in jax.tree.leaves(operator.in_structure()))

    def product(x: jax.Array, operator: Any) -> jax.Array:
        return outputs.flat(operator.mv(_cast(inputs, dtypes, x)), _WHO)

    origin = jnp.zeros(inputs.size, jnp.finfo(inexact(*dtypes)).dtype)
    if pattern is not None:
        with jax.core.eval_context():
            marks = sparse.from_coo(numpy.ones(pattern.nnz, bool), pattern.coords, pattern.shape)
        return sparse.jacobian(product, pattern=marks)(origin, operator)
    # As an argument, its values do not decide the pattern, which must last from step to step.
    jacobian = sparse.jacobian(product)(origin, operator)
    _check_sparse(jacobian)
    return jacobian


def _inverse(operator: Any, inverse: object, tags: Iterable[object] = ()) -> _Operator:
    return _between(as_map(inverse, _WHO), operator.in_structure(), operator.out_structure(), tags)


def preconditioner(operator: Any, kind: str, **options: Any) -> Any:
    """:func:`jnpdispatch.sparse.preconditioner` for ``options={"preconditioner": ...}``.

    Args:
      operator: the result of :func:`operator`, or any sparse operator of lineax's.
      kind: ``"jacobi"`` or ``"amg"``.
      options: for PyAMG.

    Returns:
      A lineax operator that approximates the inverse.

    Examples:
      >>> from jnpdispatch.interop.lineax import operator, preconditioner
      >>> print(preconditioner(operator(4 * np.sparse.eye(2)), "jacobi").mv(np.ones(2)))
      [0.25 0.25]
    """
    is_negative, matrix = lineax.is_negative_semidefinite(operator), _entries(operator)
    # For a negative one, CG works on the negation.
    found = sparse.preconditioner(np.negative(matrix) if is_negative else matrix, kind, **options)
    is_definite = is_negative or lineax.is_positive_semidefinite(operator)
    return _inverse(operator, found, [lineax.positive_semidefinite_tag] * is_definite)


class Direct(lineax.AbstractLinearSolver):  # type: ignore[misc]
    """:func:`jnpdispatch.sparse.factorize` as a lineax solver.

    It takes the result of :func:`operator`, and any other operator whose matrix is sparse, such as
    the Jacobians of diffrax and optimistix. ``np.sparse.jacobian`` finds their entries.

    Args:
      method: as for ``factorize``.
      pattern: a sparse or dense matrix with at least the Jacobian's entries off the diagonal. It is
        needed if the equation has index arrays, since those libraries trace them.
        ``np.sparse.jacobian_pattern`` finds it.

    Examples:
      >>> import lineax
      >>> from jnpdispatch.interop.lineax import Direct, operator
      >>> A = operator(np.sparse.diags([2.0, 1.0], [0, 1], (2, 2)))
      >>> print(lineax.linear_solve(A, np.array([4.0, 4.0]), Direct()).value)
      [1. 2.]
    """

    method: str = equinox.field(static=True, default="auto")
    pattern: Pattern | None = equinox.field(static=True, default=None)

    def __init__(self, method: str = "auto", *, pattern: Matrix | None = None) -> None:
        self.method = method
        self.pattern = None if pattern is None else _with_diagonal(pattern)

    def init(self, operator: Any, options: dict[str, Any]) -> Any:
        assume_a = "pos" if lineax.is_positive_semidefinite(operator) else None
        matrix = _entries(operator, self.pattern)
        return _inverse(operator, sparse.factorize(matrix, assume_a, method=self.method))

    def compute(self, state: Any, vector: Any, options: dict[str, Any]) -> Any:
        return state.mv(vector), lineax.RESULTS.successful, {}

    def transpose(self, state: Any, options: dict[str, Any]) -> Any:
        return state.transpose(), {}

    def conj(self, state: Any, options: dict[str, Any]) -> Any:
        return lineax.conj(state), {}

    def assume_full_rank(self) -> bool:
        return True


def __dir__() -> list[str]:
    return __all__
