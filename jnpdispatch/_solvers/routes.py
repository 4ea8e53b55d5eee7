"""``np.linalg.solve`` for a map: the choice between a factorisation and a loop."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jnpdispatch import extend
from jnpdispatch.containers.linear import parts
from jnpdispatch.containers.linear.map import LinearMap, compiled, inexact
from jnpdispatch.containers.linear.parts import Matrix, Part, by_columns
from jnpdispatch.containers.linear.spaces import Vector, dense, has_blocks, result_space
from jnpdispatch.containers.sparse.dynamic.array import either, is_any_sparse
from jnpdispatch.containers.sparse.linalg import solve as direct
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from . import square
from .vectors import Linear, epsilon

_LOOPS = {"pos": "cg", "her": "minres", None: "gmres"}
_SPARSE_ALGEBRA = parts.Stored, parts.Zero, parts.Scaled, parts.Conjugated, parts.Sum, parts.Stack


class Route(NamedTuple):
    """``prepare(a)`` does the set-up, and gives the solve for flat vectors or columns."""

    name: str
    prepare: Callable[[LinearMap], Linear]


def stored_matrix(a: LinearMap) -> Matrix | None:
    """The matrix, if that is all that the map is."""
    part = a._part
    if isinstance(part, parts.Conjugated):
        matrix = stored_matrix(LinearMap._new(part.part, a._outline))
        return None if matrix is None else np.conj(matrix)
    if type(part) is not parts.Stored:
        return None
    return np.transpose(part.matrix) if part.is_transposed else part.matrix


def _within(part: Part) -> Iterator[Part]:
    yield part
    for child in (part.part,) if hasattr(part, "part") else getattr(part, "parts", ()):
        yield from _within(child)


def _is_dense(matrix: Matrix) -> bool:
    return not extend.is_container(matrix) or hasattr(matrix, "__jax_array__")


def _has_own_solve(matrix: Matrix) -> bool:
    levels = extend.support_matrix([type(matrix)])["linalg.solve"]
    return levels[type(matrix).__name__] == "keeps structure"


def _by_dense_factors(a: LinearMap) -> Linear:
    matrix = stored_matrix(a)
    matrix = np.to_dense(a if matrix is None else matrix).astype(a.dtype)
    return functools.partial(jax.scipy.linalg.lu_solve, jax.scipy.linalg.lu_factor(matrix))


def _by_sparse_factors(a: LinearMap) -> Linear:
    matrix = stored_matrix(a)
    assume_a = "pos" if a._outline.assume_a == "pos" else None
    return direct.factorize(either(a if matrix is None else matrix), assume_a).solve


def _by_own_solve(a: LinearMap) -> Linear:
    return lambda b: dense(np.linalg.solve(stored_matrix(a), b), "np.linalg.solve")


def _by_loop(a: LinearMap) -> Linear:
    method = square.Method(_LOOPS[a._outline.assume_a], restart=30, kept=3)
    return functools.partial(
        by_columns, lambda b: square.exact(method, square.System(a), b, epsilon(b.dtype))
    )


def route(a: LinearMap) -> Route:
    matrix, within = stored_matrix(a), list(_within(a._part))
    stored = [part.matrix for part in within if type(part) is parts.Stored]
    is_listed = all(type(part) in _SPARSE_ALGEBRA for part in within)  # a product may fill in
    if is_listed and any(_is_dense(x) and np.shape(x) == a.shape for x in stored):
        return Route("a dense factorisation", _by_dense_factors)
    if matrix is not None and not is_any_sparse(matrix) and _has_own_solve(matrix):
        return Route(f"the solve of {type(matrix).__name__}", _by_own_solve)
    if is_any_sparse(matrix) or (is_listed and a._part.entries() is not None):
        return Route("a sparse factorisation", _by_sparse_factors)
    return Route(f"a checked loop, {_LOOPS[a._outline.assume_a]}", _by_loop)


def _solve(a: LinearMap, b: jax.Array) -> jax.Array:
    a = a._with(dtype=inexact(a.dtype, b.dtype))
    return route(a).prepare(a)(b.astype(a.dtype))


def _explain(call: Call) -> str | None:
    a = call.operands[0]
    return f"by {route(a).name}" if isinstance(a, LinearMap) else None


@extend.rule(
    LinearMap,
    "linalg.solve",
    note="factorises stored entries, and else runs a checked loop to the dtype's precision.",
    explain=_explain,
)
def solve(call: Call) -> Vector:
    (a, b), who = call.operands, str(call)
    if not isinstance(a, LinearMap):
        return NotImplemented
    if a.shape[0] != a.shape[1]:
        raise call.error(f"{a!r} is not square. For least squares, use lsmr.", ValueError)
    outputs, inputs, *_ = a._outline
    if space := result_space(outputs, inputs, b, who):
        return space.shaped(compiled(_solve, a, outputs.flat(b, who)), b)
    if has_blocks(b) or np.ndim(b) != 2 or np.shape(b)[0] != outputs.size:
        raise call.error(
            f"{a!r} needs a b of shape {outputs}, or {outputs.size} elements as a vector or as "
            f"columns, and not the shape {np.shape(b)}. For a batch, use jax.vmap.",
            ValueError,
        )
    return compiled(_solve, a, jnp.asarray(dense(b, who)))
