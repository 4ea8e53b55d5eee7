"""Our matrices and blocks in SCICO.

SCICO's code always gets SCICO's own ``BlockArray``. Ours cannot stand in for it: ``x.sum()`` goes
block by block there, and ``L21Norm`` and others rely on that.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import scico.linop
import scico.numpy
import scico.optimize.admm
from jax.typing import DTypeLike

from .. import extend
from .._solvers.solve import inv
from ..containers.block import BlockArray
from ..containers.block.labels import conflict
from ..containers.linear import LinearMap, aslinear, conversion
from ..containers.linear.spaces import dense
from ..extend import namespace as np

__all__ = ["SubproblemSolver", "from_scico", "operator", "to_scico", "wrap"]


def _is_theirs(x: Any) -> bool:
    return isinstance(x, scico.numpy.BlockArray)


def _is_whole(x: Any) -> bool:
    return extend.is_container(x) or _is_theirs(x)


def to_scico(x: Any) -> Any:
    """Convert our block arrays and maps to SCICO's.

    Args:
      x: any pytree. Each ``BlockArray`` in it becomes SCICO's, and each map an operator.

    Returns:
      The converted pytree. SCICO's blocks have no names, and share a dtype. They are dense, under
      the densify policy.

    Raises:
      TypeError: for nested blocks, or any other container.

    Examples:
      >>> from jnpdispatch.interop.scico import to_scico
      >>> to_scico(np.blockarray([np.ones(2), np.ones(3)])).size
      (2, 3)
    """

    def convert(x: Any) -> Any:
        if not extend.is_container(x):
            return x
        if isinstance(x, LinearMap):
            return operator(x)
        if not isinstance(x, BlockArray):
            raise TypeError(
                f"interop.scico: SCICO has no type for a {type(x).__name__}. Pass operator(A) for "
                "a linear map, or np.to_dense(A) for data."
            )
        if any(isinstance(block, BlockArray) for block in x.blocks):
            raise TypeError(
                "interop.scico: SCICO's blocks cannot be nested. Use "
                "np.blockarray(jax.tree.leaves(x)), or np.ravel on the nested block."
            )
        return scico.numpy.blockarray(
            [dense(block, "interop.scico").astype(x.dtype) for block in x.blocks]
        )

    return jax.tree.map(convert, x, is_leaf=_is_whole)


def from_scico(x: Any, like: Any = None) -> Any:
    """Convert SCICO's block arrays to ours.

    Args:
      x: any pytree.
      like: a pytree with ``BlockArray``\\ s of ours. A result gets the names of the first that
        has its shape.

    Returns:
      The converted pytree.

    Examples:
      >>> from jnpdispatch.interop.scico import from_scico, to_scico
      >>> x = np.blockarray({"u": np.ones(2), "p": np.ones(3)})
      >>> from_scico(to_scico(x), like=x).names
      ('u', 'p')
    """
    models = [y for y in jax.tree.leaves(like, _is_whole) if isinstance(y, BlockArray)]

    def convert(x: Any) -> Any:
        if not _is_theirs(x):
            return x
        model = next((y for y in models if y.shape == x.shape), None)
        return BlockArray(x.arrays) if model is None else model._like(x.arrays)

    return jax.tree.map(convert, x, is_leaf=_is_whole)


def _paired_by_name(arguments: Any) -> Any:
    """SCICO pairs blocks by position, so arrays with the same names must have one order."""
    seen: list[BlockArray] = []

    def ordered(x: Any) -> Any:
        if not isinstance(x, BlockArray) or x.names is None:
            return x
        for first in seen:
            if set(first.names) == set(x.names):
                return first._like(x[name] for name in first.names)
            if first.shape == x.shape:
                raise ValueError(f"interop.scico.wrap: {conflict([first._labels, x._labels])}")
        seen.append(x)
        return x

    return jax.tree.map(ordered, arguments, is_leaf=_is_whole)


def wrap(f: Callable[..., Any]) -> Callable[..., Any]:
    """Make something of SCICO's take and return our blocks.

    Args:
      f: a function, a functional, a method or a class.

    Returns:
      A function that converts the arguments and the result. Arguments with the same names are
      paired by name, in the order of the first.

    Examples:
      >>> from scico import functional
      >>> from jnpdispatch.interop.scico import wrap
      >>> print(wrap(functional.L21Norm(l2_axis=None))(np.blockarray([[3.0, 4.0], [1.0]])))
      6.0
    """

    @functools.wraps(f, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        args, values = _paired_by_name((args, [*kwargs.values()]))
        kwargs = dict(zip(kwargs, values, strict=True))
        return from_scico(f(*to_scico(args), **to_scico(kwargs)), like=(args, values))

    return wrapped


class _Operator(scico.linop.LinearOperator):  # type: ignore[misc]
    """It remembers its map, so that the structure survives the way back."""

    map: LinearMap


conversion.converts(_Operator)(lambda operator, _: operator.map)


def operator(
    A: Any, input_shape: Any = None, output_shape: Any = None, dtype: DTypeLike | None = None
) -> Any:
    """A ``scico.linop.LinearOperator`` that multiplies by a matrix, without making it dense.

    Args:
      A: whatever ``np.lazy.aslinear`` takes.
      input_shape: the shape of the operand, such as an image's, or a nested one. Its elements are
        read in row-major order. By default it is the map's own.
      output_shape: likewise, for the result.
      dtype: the operand's. By default, the matrix's as a floating-point type. For a real one, the
        adjoint of a complex matrix gives the real part, as SCICO expects.

    Returns:
      The operator. ``np.lazy.aslinear`` gives the map back, with its structure.

    Examples:
      >>> from jnpdispatch.interop.scico import operator
      >>> operator(np.sparse.eye(4, 6), (2, 3), (2, 2))(np.ones((2, 3))).shape
      (2, 2)
    """
    matrix = aslinear(A, input_shape, output_shape)
    (outputs, inputs, *_), flat = matrix._outline, aslinear(matrix, *matrix.shape[::-1])
    dtype = matrix.dtype if dtype is None else jax.dtypes.canonicalize_dtype(dtype)

    def forward(x: Any) -> Any:
        return to_scico(outputs.shaped(flat @ np.ravel(from_scico(x))))

    def adjoint(y: Any) -> Any:
        x = flat.H @ np.ravel(from_scico(y))
        return to_scico(inputs.shaped(x if dtype.kind == "c" else x.real))

    found = _Operator(
        inputs.shape,
        outputs.shape,
        eval_fn=forward,
        adj_fn=adjoint,
        input_dtype=dtype,
        output_dtype=jax.numpy.result_type(dtype, matrix.dtype),
    )
    found.map = matrix
    return found


class SubproblemSolver(scico.optimize.admm.LinearSubproblemSolver):  # type: ignore[misc]
    """For the ``subproblem_solver`` of SCICO's ADMM: the route that ``np.linalg.solve`` finds.

    The system is set up once. It is the attribute ``matrix``, for ``np.explain``.

    Examples:
      >>> from scico import functional, linop, loss, optimize
      >>> from jnpdispatch.interop.scico import SubproblemSolver
      >>> y = np.array([3.0, 0.5])
      >>> terms = loss.SquaredL2Loss(y=y), [functional.L1Norm()], [linop.Identity(y.shape)], [1.0]
      >>> x = optimize.ADMM(*terms, subproblem_solver=SubproblemSolver(), maxiter=30).solve()
      >>> print(abs(x).round(2))
      [2. 0.]
    """

    def __init__(self) -> None:
        super().__init__()

    def internal_init(self, admm: Any) -> None:
        super().internal_init(admm)
        maps = map(aslinear, admm.C_list)
        terms = [rho * C.H @ C for rho, C in zip(admm.rho_list, maps, strict=True)]
        if admm.f is not None:
            A, weights = aslinear(admm.f.A), aslinear(admm.f.W)
            terms.append(2 * admm.f.scale * A.H @ weights @ A)
        matrix = functools.reduce(np.add, terms)
        self._is_real = np.dtype(admm.C_list[0].input_dtype).kind != "c"
        if self._is_real and matrix.dtype.kind == "c":
            matrix = (matrix + np.conj(matrix)) / 2
        self.matrix = aslinear(matrix, assume_a="pos")
        self._inverse = inv(self.matrix)

    def solve(self, x0: Any) -> Any:
        b = from_scico(self.compute_rhs())
        x = self._inverse @ (np.real(b) if self._is_real else b)
        return to_scico(np.astype(np.real(x) if self._is_real else x, x0.dtype))


def __dir__() -> list[str]:
    return __all__
