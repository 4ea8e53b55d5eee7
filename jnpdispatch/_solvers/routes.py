"""The routes by which a square map is inverted, or its determinant is found.

Each rule recognises one structure in a simplified expression, and states its algebra. The first
that applies is taken. An inverse is itself a part, which holds whatever its set-up has computed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jnpdispatch._dispatch import table
from jnpdispatch.containers.block.matrix.linalg import solving_order
from jnpdispatch.containers.linear import parts
from jnpdispatch.containers.linear.conversion import as_map, flat
from jnpdispatch.containers.linear.fourier import COSINE, FOURIER, Fourier, filtering
from jnpdispatch.containers.linear.map import LinearMap
from jnpdispatch.containers.linear.parts import Conjugated, Kron, Part, Product, Scaled, Stored, Sum
from jnpdispatch.containers.linear.simplify import Term, simplified, terms, total
from jnpdispatch.containers.linear.spectra import symbol_of
from jnpdispatch.containers.linear.stored import has_own, matrix_of
from jnpdispatch.containers.sparse.dynamic.array import either, is_any_sparse
from jnpdispatch.containers.sparse.linalg.solve import Solver, factorize
from jnpdispatch.extend import accumulator
from jnpdispatch.extend import namespace as np

from . import blocks, determinants, inverses, separable, woodbury
from .determinants import Slogdet
from .inverses import number, reciprocal

SOLVE, SLOGDET = "linalg.solve", "linalg.slogdet"
_LOOPS = {"pos": "cg", "her": "minres", None: "gmres"}
_NO_FILL = Stored, parts.Zero, parts.Identity, parts.Diagonal, Scaled, Conjugated, Sum, parts.Stack


class Problem(NamedTuple):
    dtype: jnp.dtype
    needs: tuple[str, ...] = (SOLVE,)
    assume_a: str | None = None
    is_guess: bool = False  # the inverse will be checked, and must be finite even if it is singular

    @property
    def of_a_piece(self) -> Problem:
        return self._replace(assume_a=None)


class Route(NamedTuple):
    """Its functions do the work. Only those that the problem needs may be called."""

    name: str
    inverse: Callable[[], Part]
    slogdet: Callable[[], Slogdet]


def _empty(part: Part, problem: Problem) -> Route | None:
    if part.shape[0]:
        return None
    return Route("nothing, as it is empty", lambda: part, lambda: determinants.product([]))


def _inverse(part: Part, problem: Problem) -> Route | None:
    """inv(inv(A)) = A"""
    if not isinstance(part, inverses.Inverse):
        return None
    if SLOGDET not in problem.needs:
        return Route("its own inverse", part.undone, NotImplemented)
    if not (undone := find(simplified(part.undone()), problem._replace(needs=(SLOGDET,)))):
        return None
    return Route(
        "its own inverse", part.undone, lambda: determinants.product([(undone.slogdet(), -1)])
    )


def _substitution(part: Part, problem: Problem) -> Route | None:
    """The same for the inverse of a block-triangular matrix."""
    if not isinstance(part, inverses.Substitution):
        return None
    if not (inner := _pieces([row[i] for i, row in enumerate(part.blocks)], part, problem)):
        return None
    return Route(
        "its own inverse",
        lambda: parts.in_rows(blocks.with_diagonal(part.blocks, [x.inverse() for x in inner])),
        lambda: determinants.product((x.slogdet(), 1) for x in inner),
    )


def _registered(part: Part, problem: Problem) -> Route | None:
    """A type's author gives an equal matrix that has a route."""
    if not (isinstance(part, Sum | Product) and table.current.routes):
        return None
    given = [
        (number(scale, problem.dtype), [_as_given(x, problem) for x in _factors(core)])
        for scale, core in terms(part)
    ]
    for name, rewrite in table.current.routes.items():
        if (matrix := rewrite(given)) is None:
            continue
        if (equal := as_map(matrix, f"The route {name!r}")).shape != part.shape:
            raise ValueError(f"The route {name!r} gave the shape {equal.shape} for {part.shape}.")
        if inner := find(simplified(equal._part), problem, without=_registered):
            return inner._replace(name=f"{name}, and then {inner.name}")
    return None


def _factors(core: Part) -> Sequence[Part]:
    if isinstance(core, parts.Identity):
        return []
    return core.parts if isinstance(core, Product) else [core]


def _as_given(part: Part, problem: Problem) -> parts.Matrix:
    return flat(part, problem.dtype) if (matrix := matrix_of(part)) is None else matrix


def _diagonalised(part: Part, problem: Problem) -> Route | None:
    """inv(F.H @ diag(s) @ F) = F.H @ diag(1 / s) @ F"""
    if (found := symbol_of(part, problem.dtype)) is None:
        return None
    symbol, basis = found

    def inverse() -> Part:
        if len(symbol) > 1:
            matrices = jnp.linalg.inv(jnp.moveaxis(symbol, (0, 1), (-2, -1)))
            return filtering(jnp.moveaxis(matrices, (-2, -1), (0, 1)), basis)
        values = reciprocal(inverses.without_zeros(symbol) if problem.is_guess else symbol)
        if names:
            return filtering(values, basis)
        if values.size == 1:
            return Scaled(part.shape, parts.Identity(part.shape), values.reshape(()))
        return parts.Diagonal(part.shape, jnp.broadcast_to(values[0, 0], basis.grid).ravel())

    spelling = {COSINE: "the cosine transform", FOURIER: f"the {'real ' * basis.is_real}FFT"}
    names = " and ".join(name for kind, name in spelling.items() if kind in basis.kinds)
    return Route(names or "division", inverse, lambda: determinants.of_symbol(symbol, basis))


def _multiple(part: Part, problem: Problem) -> Route | None:
    """inv(c * A) = inv(A) / c"""
    if not (isinstance(part, Scaled) and (inner := find(part.part, problem))):
        return None
    factor, size = number(part.factor, problem.dtype), part.shape[0]
    return Route(
        inner.name,
        lambda: Scaled(part.shape, inner.inverse(), reciprocal(factor)),
        lambda: determinants.product(
            [(determinants.of_values(factor), size), (inner.slogdet(), 1)]
        ),
    )


def _conjugate(part: Part, problem: Problem) -> Route | None:
    """inv(conj(A)) = conj(inv(A))"""
    if not (isinstance(part, Conjugated) and (inner := find(part.part, problem))):
        return None
    return Route(
        inner.name,
        lambda: Conjugated(part.shape, inner.inverse()),
        lambda: Slogdet(*map(jnp.conj, inner.slogdet())),
    )


def _fourier(part: Part, problem: Problem) -> Route | None:
    """inv(F) = conj(F) / n"""
    if not isinstance(part, Fourier):
        return None
    return Route(
        "the inverse FFT",
        lambda: Scaled(part.shape, part.conjugated(), 1 / number(part.points, problem.dtype)),
        lambda: determinants.of_fourier(part, problem.dtype),
    )


def _names(routes: Sequence[Route]) -> str:
    return "; ".join(dict.fromkeys(route.name for route in routes))


def _product(part: Part, problem: Problem) -> Route | None:
    """inv(A @ B) = inv(B) @ inv(A)"""
    if not (isinstance(part, Product) and all(map(parts.is_square, part.parts))):
        return None
    inner = [route for x in part.parts if (route := find(x, problem.of_a_piece))]
    if len(inner) < len(part.parts):  # then one loop is better than several
        return None
    return Route(
        f"its factors in turn ({_names(inner)})",
        lambda: parts.product(*(route.inverse() for route in reversed(inner))),
        lambda: determinants.product((route.slogdet(), 1) for route in inner),
    )


def _pieces(pieces: Sequence[Part], whole: Part, problem: Problem) -> list[Route] | None:
    """A route for each. One that has no structure is made dense if it is small."""
    found, problem = [], problem.of_a_piece
    for piece in map(simplified, pieces):
        route = find(piece, problem)
        if route is None and separable.can_be_dense(piece, whole.shape[0]):
            route = _by_dense_factors(piece, problem)
        if route is None and SLOGDET in problem.needs:
            return None
        found.append(route or _by_loop(piece, problem))
    return found


def _kron(part: Part, problem: Problem) -> Route | None:
    """inv(kron(A, B)) = kron(inv(A), inv(B))"""
    if not (isinstance(part, Kron) and all(map(parts.is_square, part.parts))):
        return None
    if not (inner := _pieces(part.parts, part, problem)):
        return None
    powers = [part.shape[0] // factor.shape[0] for factor in part.parts]
    return Route(
        f"its Kronecker factors in turn ({_names(inner)})",
        lambda: parts.kron(*(route.inverse() for route in inner)),
        lambda: determinants.product(zip((x.slogdet() for x in inner), powers, strict=True)),
    )


def _separable(part: Part, problem: Problem) -> Route | None:
    """inv(kronsum(A, B) + c * I) = kron(V, W) @ diag(1 / (a + b + c)) @ kron(V, W).H"""
    if not (isinstance(part, Sum) and (found := separable.separated(part, problem.dtype))):
        return None
    if len(found.factors) == 1:  # kron(A, I) + c * I = kron(A + c * I, I)
        ((axis, factor),) = found.factors.items()
        shifted = [Term(found.scales[0], factor), Term(found.shift, parts.Identity(factor.shape))]
        return _kron(found.along_its_axes({axis: total(factor.shape, shifted)}), problem)
    if not found.is_small:
        return None
    return Route(
        "the eigenvectors of its Kronecker factors",
        lambda: separable.inverse(part, found, problem.is_guess),
        lambda: separable.slogdet(found),
    )


def _triangular_blocks(part: Part, problem: Problem) -> Route | None:
    """x[i] = inv(A[i, i]) @ (b[i] - sum(A[i, j] @ x[j]))"""
    if not (grid := blocks.blocks_of(part)):
        return None
    order = solving_order([[not isinstance(x, parts.Zero) for x in row] for row in grid])
    if not (order and (inner := _pieces([row[i] for i, row in enumerate(grid)], part, problem))):
        return None
    return Route(
        f"its diagonal blocks in turn ({_names(inner)})",
        lambda: inverses.Substitution(
            part.shape, blocks.with_diagonal(grid, [route.inverse() for route in inner]), order
        ),
        lambda: determinants.product((route.slogdet(), 1) for route in inner),
    )


def _by_dense_factors(part: Part, problem: Problem) -> Route:
    matrix = functools.partial(part.dense, accumulator(problem.dtype))
    return Route(
        "a dense factorisation",
        lambda: inverses.LU.of(matrix()),
        lambda: Slogdet(*jnp.linalg.slogdet(matrix())),
    )


def _dense(part: Part, problem: Problem) -> Route | None:
    """The dense matrices that it holds are already of about its own size."""
    sizes = (x.shape[0] * x.shape[1] for x in part.within() if parts.is_stored_densely(x))
    is_dense = 2 * sum(sizes) >= part.shape[0] ** 2
    return _by_dense_factors(part, problem) if is_dense else None


def _low_rank_update(part: Part, problem: Problem) -> Route | None:
    """inv(B + U @ W) = (I - inv(B) @ U @ inv(I + W @ inv(B) @ U) @ W) @ inv(B)"""
    found = [(term, woodbury.as_update(term)) for term in terms(part)]
    updates, rest = [x for _, x in found if x], [term for term, x in found if x is None]
    if not (updates and rest):
        return None
    base, dtype, is_guess = total(part.shape, rest), problem.dtype, SLOGDET not in problem.needs
    if not (inner := find(base, Problem(dtype, (SOLVE, *problem.needs), None, is_guess))):
        return None
    return Route(
        f"Woodbury's identity and {inner.name}",
        lambda: woodbury.inverse(part, inner.inverse(), updates, dtype),
        lambda: woodbury.slogdet(part, inner.inverse(), inner.slogdet(), updates, dtype),
    )


def _own(part: Part, problem: Problem) -> Route | None:
    """Its type has registered the functions."""
    if not isinstance(part, Stored) or is_any_sparse(part.matrix):
        return None
    if not has_own(part.matrix, *problem.needs):
        return None

    def inverse() -> Part:
        if (matrix := matrix_of(part)) is not None and type(matrix) is type(part.matrix):
            return inverses.Solved(part.shape, matrix)
        return inverses.Solved(part.shape, part.matrix, part.is_transposed)

    name = f"the {problem.needs[-1].removeprefix('linalg.')} of {type(part.matrix).__name__}"
    return Route(name, inverse, lambda: Slogdet(*np.linalg.slogdet(part.matrix)))


def _lists_few_entries(part: Part) -> bool:
    if isinstance(part, Kron) and any(map(parts.is_stored_densely, part.within())):
        return False
    return isinstance(part, (*_NO_FILL, Kron)) and all(map(_lists_few_entries, part.children()))


def _sparse(part: Part, problem: Problem) -> Route | None:
    """Its entries are stored. A product's may be far more than its factors'."""
    matrix = matrix_of(part)
    is_listed = is_any_sparse(matrix) or (
        _lists_few_entries(part) and part.entries(problem.dtype) is not None
    )
    if not is_listed:
        return None

    def solver() -> Solver:
        entries = either(matrix if is_any_sparse(matrix) else flat(part, problem.dtype))
        entries = entries.astype(jnp.result_type(entries.dtype, jnp.finfo(problem.dtype).dtype))
        return factorize(entries, "pos" if problem.assume_a == "pos" else None)

    return Route(
        "a sparse factorisation",
        lambda: inverses.Factorised(part.shape, solver()),
        lambda: Slogdet(*solver().slogdet()),
    )


def _by_loop(part: Part, problem: Problem) -> Route:
    loop = _LOOPS[problem.assume_a]
    inverse = functools.partial(inverses.Iterated, part.shape, part, loop)
    return Route(f"a checked loop, {loop}", inverse, NotImplemented)


Rule = Callable[[Part, Problem], Route | None]
_RULES: tuple[Rule, ...] = (
    _empty,
    _inverse,
    _substitution,
    _registered,
    _diagonalised,
    _multiple,
    _conjugate,
    _fourier,
    _product,
    _kron,
    _separable,
    _triangular_blocks,
    _dense,
    _low_rank_update,
    _own,
    _sparse,
)


def find(part: Part, problem: Problem, without: Rule | None = None) -> Route | None:
    """A route that needs no loop, for a square part that has been simplified."""
    return next(filter(None, (rule(part, problem) for rule in _RULES if rule is not without)), None)


def for_solve(a: LinearMap) -> Route:
    part, problem = a._simplified(), Problem(a.dtype, (SOLVE,), a._outline.assume_a)
    return find(part, problem) or _by_loop(part, problem)


def for_slogdet(a: LinearMap) -> Route | None:
    return find(a._simplified(), Problem(a.dtype, (SLOGDET,), a._outline.assume_a))


def inverse(a: LinearMap) -> LinearMap:
    """For code that is being traced."""
    outputs, inputs, *_ = a._outline
    return a._new(for_solve(a).inverse(), a._outline._replace(outputs=inputs, inputs=outputs))
