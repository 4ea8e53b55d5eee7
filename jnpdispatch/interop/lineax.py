"""Our matrices, direct solver and preconditioners in lineax."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import equinox
import jax
import jax.numpy as jnp
import lineax

from .. import extend, sparse
from ..containers.block import BlockArray
from ..containers.block.structure import is_nested
from ..extend import namespace as np
from ..scipy.sparse.linalg._operator import MatrixLinearOperator, check_names
from ._operands import as_dense, as_operator, vector_dtype, vector_shapes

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


@dataclasses.dataclass(frozen=True)
class _Space:
    """The pytree that a vector comes in."""

    tree: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def like(cls, vector: Any) -> "_Space":
        leaves, tree = jax.tree.flatten(jax.eval_shape(lambda x: x, vector))
        return cls(tree, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    @property
    def sizes(self) -> list[int]:
        return [math.prod(x.shape) for x in self.leaves]

    def structure(self) -> Any:
        return self.tree.unflatten(self.leaves)

    def flat(self, vector: Any) -> jax.Array:
        return jnp.concatenate([jnp.ravel(x) for x in self.tree.flatten_up_to(vector)])

    def shaped(self, flat: jax.Array) -> Any:
        pairs = zip(jax.lax.split(flat, self.sizes), self.leaves, strict=True)
        return self.tree.unflatten(x.reshape(like.shape).astype(like.dtype) for x, like in pairs)


class _Operator(lineax.AbstractLinearOperator):  # type: ignore[misc]
    """Transposing and conjugating only set a flag, so the matrix's storage stays as it is."""

    products: Any
    inputs: _Space = equinox.field(static=True)
    outputs: _Space = equinox.field(static=True)
    tags: frozenset[object] = equinox.field(static=True)
    is_transposed: bool = equinox.field(static=True, default=False)
    is_conjugated: bool = equinox.field(static=True, default=False)

    def mv(self, vector: Any) -> Any:
        x = self.inputs.flat(vector)
        product = self.products.rmatvec if self.is_transposed else self.products.matvec
        is_plain = self.is_transposed == self.is_conjugated
        return self.outputs.shaped(product(x) if is_plain else product(x.conj()).conj())

    def matrix(self) -> Any:
        """The container, or else the dense matrix of an operator's products."""
        if isinstance(self.products, MatrixLinearOperator):
            matrix = self.products.A
        else:
            matrix = self.products.matmat(
                jnp.eye(self.products.shape[1], dtype=self.products.dtype)
            )
        matrix = np.transpose(matrix) if self.is_transposed else matrix
        return np.conj(matrix) if self.is_conjugated else matrix

    def as_matrix(self) -> Any:
        return as_dense(self.matrix()).astype(self.outputs.leaves[0].dtype)

    def transpose(self) -> "_Operator":
        tags = lineax.transpose_tags(self.tags)
        return _Operator(
            self.products,
            self.outputs,
            self.inputs,
            tags,
            not self.is_transposed,
            self.is_conjugated,
        )

    def in_structure(self) -> Any:
        return self.inputs.structure()

    def out_structure(self) -> Any:
        return self.outputs.structure()


def _has_tag(tag: object, x: _Operator) -> bool:
    return tag in x.tags


def _is_symmetric(x: _Operator) -> bool:
    is_real = not jnp.issubdtype(x.products.dtype, jnp.complexfloating)
    symmetric = {lineax.symmetric_tag, lineax.diagonal_tag, *(_DEFINITE if is_real else ())}
    return not x.tags.isdisjoint(symmetric)


def _diagonal(x: _Operator, offset: int = 0) -> jax.Array:
    return np.to_dense(np.diagonal(x.matrix(), offset))


for _question, _tag in _TAGS.items():
    _question.register(_Operator)(functools.partial(_has_tag, _tag))
lineax.is_symmetric.register(_Operator)(_is_symmetric)
lineax.linearise.register(_Operator)(lambda x: x)
lineax.materialise.register(_Operator)(lambda x: x)
lineax.diagonal.register(_Operator)(_diagonal)
lineax.tridiagonal.register(_Operator)(lambda x: tuple(_diagonal(x, k) for k in (0, -1, 1)))
lineax.conj.register(_Operator)(lambda x: dataclasses.replace(x, is_conjugated=not x.is_conjugated))


def operator(
    A: Any, tags: Any = (), *, input_structure: Any = None, output_structure: Any = None
) -> Any:
    """A ``lineax.AbstractLinearOperator`` that multiplies by a matrix, without making it dense.

    Args:
      A: a matrix of any type, a ``LinearOperator``, a preconditioner or a ``Solver``.
      tags: one of lineax's, such as ``lineax.positive_semidefinite_tag``, or several.
      input_structure: a vector like the operand, such as a ``BlockArray``: any pytree of arrays or
        of ``jax.ShapeDtypeStruct``. By default it is flat, or has the blocks of a ``BlockMatrix``.
      output_structure: likewise, for the result. For a square matrix, it defaults to a given
        ``input_structure``.
    """
    products = as_operator(A, "interop.lineax.operator")
    dtype = vector_dtype(products)
    if output_structure is None and products.shape[0] == products.shape[1]:
        output_structure = input_structure
    check_names("interop.lineax.operator", A, output_structure, axes=[0])
    check_names("interop.lineax.operator", A, input_structure, axes=[1])

    def space(given: Any, shape: Any) -> _Space:
        if given is not None:
            return _Space.like(given)
        if is_nested(shape):
            return _Space.like(BlockArray([jax.ShapeDtypeStruct(x, dtype) for x in shape]))
        return _Space.like(jax.ShapeDtypeStruct(shape, dtype))

    outputs, inputs = map(
        space, (output_structure, input_structure), vector_shapes(A, products.shape)
    )
    if (sizes := (sum(outputs.sizes), sum(inputs.sizes))) != products.shape:
        raise ValueError(
            f"interop.lineax.operator: a matrix of shape {products.shape} cannot map {sizes[1]} "
            f"elements to {sizes[0]}. Check input_structure and output_structure."
        )
    kinds = {
        jnp.issubdtype(x.dtype, jnp.complexfloating) for x in (*inputs.leaves, *outputs.leaves)
    }
    if False in kinds and (True in kinds or jnp.issubdtype(dtype, jnp.complexfloating)):
        raise TypeError(
            f"interop.lineax.operator: a real vector would drop an imaginary part. For a {dtype} "
            "matrix, make both structures complex."
        )
    return _Operator(
        products, inputs, outputs, frozenset(tags if isinstance(tags, Iterable) else [tags])
    )


def _ours(x: Any, who: str) -> _Operator:
    while isinstance(x, lineax.TaggedLinearOperator):
        x = x.operator
    if not (isinstance(x, _Operator) and isinstance(x.products, MatrixLinearOperator)):
        raise extend.DispatchError(
            f"interop.lineax.{who} needs a matrix's entries, which this {type(x).__name__} lacks. "
            "Add or scale the matrices first, and pass operator(A)."
        )
    return x


def preconditioner(operator: Any, kind: str, **options: Any) -> Any:
    """:func:`jnpdispatch.sparse.preconditioner` for ``options={"preconditioner": ...}``.

    Args:
      operator: the result of :func:`operator` for a matrix with concrete values.
      kind: ``"jacobi"`` or ``"amg"``.
      options: for PyAMG.
    """
    ours = _ours(operator, "preconditioner")
    is_negative = lineax.is_negative_semidefinite(operator)  # CG then works on the negation
    found = sparse.preconditioner(-ours.matrix() if is_negative else ours.matrix(), kind, **options)
    is_definite = is_negative or lineax.is_positive_semidefinite(operator)
    tags = frozenset([lineax.positive_semidefinite_tag] if is_definite else [])
    return _Operator(as_operator(found, "interop.lineax"), ours.outputs, ours.inputs, tags)


class Direct(lineax.AbstractLinearSolver):  # type: ignore[misc]
    """:func:`jnpdispatch.sparse.factorize` as a lineax solver, for the result of :func:`operator`.

    Args:
      method: ``"superlu"``, ``"pardiso"`` or ``"cholmod"``.
    """

    method: str = equinox.field(static=True, default="superlu")

    def init(self, operator: Any, options: dict[str, Any]) -> Any:
        ours = _ours(operator, "Direct")
        is_positive = lineax.is_positive_semidefinite(operator)
        assume_a = "pos" if is_positive else None
        solver = sparse.factorize(ours.products.A, assume_a, method=self.method)
        products = as_operator(solver, "interop.lineax.Direct")
        return dataclasses.replace(
            ours, products=products, inputs=ours.outputs, outputs=ours.inputs
        )

    def compute(self, state: Any, vector: Any, options: dict[str, Any]) -> Any:
        return state.mv(vector), lineax.RESULTS.successful, {}

    def transpose(self, state: Any, options: dict[str, Any]) -> Any:
        return state.transpose(), {}

    def conj(self, state: Any, options: dict[str, Any]) -> Any:
        return lineax.conj(state), {}

    def assume_full_rank(self) -> bool:
        return True
