"""``np.linalg.solve``, ``inv``, ``slogdet``, ``det`` and ``eigvalsh``, for every square type.

Each rule reads its arguments, sees the matrix as a map, and asks ``routes`` for the method. Only a
sparse matrix takes a short cut, straight to its route, so that an eager call compiles nothing.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jnpdispatch import extend
from jnpdispatch._dispatch.register import default
from jnpdispatch.containers.block import BlockArray, BlockMatrix
from jnpdispatch.containers.block.matrix.array import assemble
from jnpdispatch.containers.linear.conversion import as_map, flat, is_operator
from jnpdispatch.containers.linear.map import LinearMap, compiled, inexact
from jnpdispatch.containers.linear.parts import Matrix, within_limits
from jnpdispatch.containers.linear.spaces import Vector, dense, has_blocks, result_space
from jnpdispatch.containers.sparse.array import SparseArray
from jnpdispatch.containers.sparse.dynamic.array import DynamicArray
from jnpdispatch.containers.sparse.sharded.matrix import ShardedMatrix, gathered
from jnpdispatch.extend import Call, accumulator
from jnpdispatch.extend import namespace as np

from . import rescue, routes
from .direct import sparse_rules
from .direct.dense import det as dense_det
from .direct.determinants import Slogdet
from .direct.solver import Factorised
from .direct.sparse_determinant import DENSE_UP_TO
from .structured import block_matrices

Determinant = jax.Array | tuple[jax.Array, jax.Array]
Finder = Callable[[LinearMap], routes.Route | None]

_DETERMINANTS = "linalg.slogdet", "linalg.det"
_TINY = 16  # rows

# Maps


def _route_name(find: Finder, a: LinearMap) -> str | None:
    found: list[routes.Route | None] = []
    jax.eval_shape(lambda a: found.append(find(a)), a)  # so that nothing is computed
    return None if found[0] is None else found[0].name


def _explain(call: Call) -> str | None:
    """The route that the call would take, for ``np.explain``."""
    matrix = call.operands[0]
    if isinstance(matrix, BlockMatrix) and not routes.is_solved_in_blocks(matrix):
        return f"it is assembled as a {type(jax.eval_shape(assemble, matrix)).__name__}"
    if not _is_square_matrix(matrix):
        return None
    find = routes.for_slogdet if call.name in _DETERMINANTS else routes.for_solve
    a = as_map(matrix, str(call))
    if find is routes.for_solve and not extend.has_rule(matrix, call.name) and _is_tiny(a):
        return f"by {routes.DENSE}, since it is so small"
    name = _route_name(find, a)
    return f"by {name}" if name else "it has no route, so it is made dense"


def _is_square_matrix(x: object) -> bool:
    if not extend.is_container(x) or has_blocks(x):
        return False
    shape = np.shape(x)
    return len(shape) == 2 and shape[0] == shape[1]


def _check_square(a: LinearMap, who: str) -> None:
    if a.shape[0] != a.shape[1]:
        raise ValueError(f"{who}: {a!r} is not square. For least squares, use lsmr.")


def _solve(a: LinearMap, b: jax.Array) -> jax.Array:
    b = b.astype(inexact(a.dtype, b.dtype))
    precise = a._with(dtype=inexact(a.dtype, jnp.finfo(b.dtype).dtype))
    return routes.inverse(precise)._times(b)


@extend.rule(
    LinearMap,
    "linalg.solve",
    note="goes by the map's structure, and else by a checked loop.",
    explain=_explain,
)
def solve(call: Call) -> Vector:
    (a, b), who = call.operands, str(call)
    if not isinstance(a, LinearMap):
        return NotImplemented
    _check_square(a, who)
    outputs, inputs, *_ = a._outline
    if space := result_space(outputs, inputs, b, who):
        return space.shaped(compiled(_solve, a, outputs.flat(b, who)), b)
    if has_blocks(b) or np.ndim(b) != 2 or np.shape(b)[0] != outputs.size:
        raise call.error(
            f"{a!r} needs a b of shape {outputs}, or {outputs.size} elements as a vector or as "
            f"columns, and not the shape {np.shape(b)}. For a batch, use jax.vmap.",
            ValueError,
        )
    return compiled(_solve, a, dense(b, who))


def inv(A: Matrix) -> LinearMap:
    """The inverse of a square matrix, as a map whose products are solves.

    The set-up of ``np.linalg.solve`` is done here, once, so this is what a loop should hold.

    Args:
      A: a square matrix or operator of any type.

    Returns:
      A :class:`~jnpdispatch.LinearMap`. Its products are NaN or inf if ``A`` is singular.

    Examples:
      >>> inverse = np.lazy.inv(np.lazy.diag([2.0, 4.0]))
      >>> print(inverse @ np.ones(2))
      [0.5  0.25]
    """
    a = as_map(A, "np.lazy.inv")
    _check_square(a, "np.lazy.inv")
    found = compiled(routes.inverse, a)
    within_limits(found._part, "np.lazy.inv")
    for part in found._part.within():
        if isinstance(part, Factorised):
            part.matrix._keep_on_host()
    return found


@extend.rule(LinearMap, "linalg.inv", note="is ``np.lazy.inv``.", explain=_explain)
def _inv(call: Call) -> LinearMap:
    _check_square(call.operands[0], str(call))
    return inv(call.operands[0])


def _slogdet(a: LinearMap) -> Slogdet | None:
    if (route := routes.for_slogdet(a)) is None:
        return None
    sign, logabsdet = route.slogdet()
    return Slogdet(sign.astype(a.dtype), logabsdet.astype(jnp.finfo(a.dtype).dtype))


def _det(a: LinearMap) -> jax.Array | None:
    if routes.for_slogdet(a) is None:
        return None
    dtype = accumulator(a.dtype)
    if a.shape[0] <= DENSE_UP_TO:  # it does not go through a logarithm, so it rounds less
        return dense_det(a._part.dense(dtype)).astype(a.dtype)

    def formula(part: Matrix) -> Slogdet:
        found = _slogdet(LinearMap._new(part, a._outline))
        assert found is not None
        return found

    return rescue.det(formula, a._part, dtype)


@extend.rule(
    LinearMap, *_DETERMINANTS, note="goes by the map's structure, if it has one.", explain=_explain
)
def slogdet(call: Call) -> Determinant:
    result, is_det = call.abstract(), call.name == "linalg.det"
    if not call.uses_only():
        return NotImplemented  # type: ignore[no-any-return]
    found = compiled(_det if is_det else _slogdet, as_map(call.operands[0], str(call)))
    if found is None:
        return NotImplemented  # type: ignore[no-any-return]
    return found if is_det else type(result)(*found)  # type: ignore[no-any-return]


@extend.rule(
    LinearMap,
    "linalg.eigvalsh",
    note="is in closed form where a transform or Kronecker factors give it.",
)
def eigvalsh(call: Call) -> jax.Array:
    result = call.abstract()
    if not call.uses_only() or (found := compiled(routes.eigenvalues, call.operands[0])) is None:
        return NotImplemented  # type: ignore[no-any-return]
    return found.astype(result.dtype)


# Sparse matrices, which may be batches


def _explain_sparse(call: Call) -> str | None:
    factoriser = sparse_rules.describe_factoriser(call)
    return factoriser and f"by {routes.SPARSE}: {factoriser}"


for _type in SparseArray, DynamicArray:
    extend.rule(
        _type,
        "linalg.solve",
        note="by a sparse factorisation, with a dense result.",
        explain=_explain_sparse,
    )(sparse_rules.solve)
    extend.rule(_type, *_DETERMINANTS, note="by a sparse factorisation.", explain=_explain_sparse)(
        sparse_rules.slogdet
    )


@extend.rule(ShardedMatrix, "linalg.solve", note="by a loop, on its devices.", explain=_explain)
def solve_sharded(call: Call) -> Vector:
    (matrix, b), who = call.operands, str(call)
    if not isinstance(matrix, ShardedMatrix) or extend.is_container(b) or np.ndim(b) > 2:
        return NotImplemented
    return call.apply([as_map(matrix, who), b])


@extend.rule(ShardedMatrix, *_DETERMINANTS, via=SparseArray, note="is gathered and factorised.")
def slogdet_of_sharded(call: Call) -> Determinant:
    return call.map(gathered)  # type: ignore[no-any-return]


# Block matrices

_OF_BLOCKS = "block by block if it is block-triangular. Else it is assembled, as sparse if any is."


@extend.rule(BlockMatrix, "linalg.solve", note=_OF_BLOCKS, explain=_explain)
def solve_blocks(call: Call) -> Vector:
    matrix, b = call.operands
    if not isinstance(b, BlockArray):
        call.abstract()
    if not isinstance(matrix, BlockMatrix):
        return call.map(assemble)

    def solve_joined(b: Vector) -> Vector:
        is_plain = not extend.is_container(b) and np.ndim(b) <= 2
        if not (is_plain and routes.is_solved_in_blocks(matrix)):
            return np.linalg.solve(assemble(matrix), b)
        a = as_map(matrix, str(call))
        return compiled(_solve, flat(a._part, a.dtype), jnp.asarray(b))

    if isinstance(b, BlockArray):
        return block_matrices.in_blocks(call, matrix, b, solve_joined)
    return solve_joined(assemble(b) if isinstance(b, BlockMatrix) else b)


@extend.rule(BlockMatrix, *_DETERMINANTS, note=_OF_BLOCKS, explain=_explain)
def slogdet_of_blocks(call: Call) -> Determinant:
    if routes.is_solved_in_blocks(call.operands[0]):
        found = slogdet(call)
        if found is not NotImplemented:
            return found
    return call.map(assemble)  # type: ignore[no-any-return]


# Lazy constants, registered types, and operators


def _is_tiny(a: LinearMap) -> bool:
    """A loop then takes longer to compile than it could ever save."""
    return a.shape[0] <= _TINY and _route_name(routes.for_slogdet, a) is None


def _by_products(a: LinearMap, b: jax.Array) -> jax.Array:
    return jnp.linalg.solve(a._times(jnp.eye(a.shape[0], dtype=a.dtype)), b)  # type: ignore[no-any-return]


@default(
    "linalg.solve",
    *_DETERMINANTS,
    note="takes the routes of a map, unless it is no cheaper than its dense form.",
    needs="matmul",
    explain=_explain,
)
def by_routes(call: Call) -> Vector:
    """For a type that has products, and no rule of its own."""
    matrix, *sides = call.operands
    if not _is_square_matrix(matrix) or extend.has_rule(matrix, call.name):
        return NotImplemented
    is_plain = all(not extend.is_container(b) and np.ndim(b) <= 2 for b in sides)
    if not is_plain or extend.find_wrapper(matrix) is not None:
        return NotImplemented
    call.abstract()
    a = as_map(matrix, str(call), np.result_type(*call.operands, 1.0))
    if _route_name(routes.for_solve, a) == routes.DENSE:  # then the densify policy must apply
        return NotImplemented
    if not sides:
        return slogdet(call)
    return compiled(_by_products if _is_tiny(a) else _solve, a, jnp.asarray(sides[0]))


def _is_operator(x: object) -> bool:
    return not isinstance(x, jax.Array) and is_operator(x)  # the first test is the quick one


@extend.claim("linalg.solve", "linalg.inv", *_DETERMINANTS, parameter="a", when=_is_operator)
def of_operator(call: Call) -> Vector:
    """A ``LinearOperator``, a ``Solver`` or the like is no container, but it converts to a map."""
    operator, *sides = call.operands
    precision = jnp.finfo(inexact(*map(np.result_type, sides), float if not sides else bool)).dtype
    return call.apply([as_map(operator, str(call), precision), *sides])
