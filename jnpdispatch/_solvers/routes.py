"""The one place that chooses how a square matrix is inverted, or its determinant is found.

Each rule recognises one structure in a simplified expression, and its docstring states the algebra.
The first that applies is taken, and a loop if none does. An inverse is itself a part of a map,
which holds whatever its set-up has computed. Wrapped in ``Checked``, its results are judged.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jnpdispatch import extend
from jnpdispatch._dispatch import table
from jnpdispatch.containers.block import BlockMatrix
from jnpdispatch.containers.linear import parts, spectra
from jnpdispatch.containers.linear.conversion import as_map, flat
from jnpdispatch.containers.linear.fourier import Fourier
from jnpdispatch.containers.linear.map import LinearMap
from jnpdispatch.containers.linear.parts import Conjugated, Kron, Part, Product, Scaled, Stored, Sum
from jnpdispatch.containers.linear.selection import Selection
from jnpdispatch.containers.linear.simplify import Term, simplified, terms, total
from jnpdispatch.containers.linear.stored import matrix_of
from jnpdispatch.containers.sparse.dynamic.array import either, is_any_sparse
from jnpdispatch.containers.sparse.sharded import holds_sharded
from jnpdispatch.extend import accumulator
from jnpdispatch.extend import namespace as np

from . import derivatives, inverses, rescue
from .checked import Checked, Direct, IfSymmetric, Iterated
from .direct import dense, determinants, stencil_matrices
from .direct.determinants import Slogdet
from .direct.solver import Factorised, Solver, factorize
from .structured import (
    blocks,
    normal,
    separable,
    separable_determinant,
    thin_symbols,
    transforms,
    woodbury,
)
from .vectors import nan_unless, number, reciprocal

SOLVE, SLOGDET = "linalg.solve", "linalg.slogdet"
DENSE = "a dense factorisation"
SPARSE = "a sparse factorisation"
_LOOPS = {"pos": "cg", "her": "minres", None: "gmres"}
_LOOP_NAMES = {
    "cg": "a checked loop, cg",
    "pcg": "a checked loop, preconditioned cg",
    "minres": "a checked loop, minres",
    "gmres": "a checked loop, gcr",
}
_NO_FILL = (
    Stored,
    parts.Zero,
    parts.Identity,
    parts.Pointwise,
    Selection,
    Scaled,
    Conjugated,
    Sum,
    parts.Stack,
)


class Question(NamedTuple):
    """What is asked of a matrix."""

    dtype: jnp.dtype
    needs: tuple[str, ...] = (SOLVE,)
    assume_a: str | None = None
    is_guess: bool = False  # the inverse will be checked, and must be finite even if it is singular

    @property
    def of_a_piece(self) -> Question:
        """What holds of a matrix need not hold of its factors or its blocks."""
        return self._replace(assume_a=None)


class Route(NamedTuple):
    """A method. Its functions do the work, and only those that the question needs may be called."""

    name: str
    inverse: Callable[[], Part]
    slogdet: Callable[[], Slogdet]


def _empty(part: Part, question: Question) -> Route | None:
    if part.shape[0]:
        return None
    return Route("nothing, as it is empty", lambda: part, lambda: determinants.product([]))


def _inverse(part: Part, question: Question) -> Route | None:
    """inv(inv(A)) = A"""
    if not isinstance(part, inverses.Inverse):
        return None
    if SLOGDET not in question.needs:
        return Route("its own inverse", part.undone, NotImplemented)
    if not (undone := _of_whole(simplified(part.undone()), question._replace(needs=(SLOGDET,)))):
        return None
    return Route(
        "its own inverse", part.undone, lambda: determinants.product([(undone.slogdet(), -1)])
    )


def _substitution(part: Part, question: Question) -> Route | None:
    """inv(inv(A)) = A, for a block-triangular A"""
    if not isinstance(part, blocks.Substitution):
        return None
    if not (inner := _pieces(blocks.diagonal(part.blocks), part, question)):
        return None
    return Route(
        "its own inverse",
        lambda: parts.in_rows(blocks.with_diagonal(part.blocks, [x.inverse() for x in inner])),
        lambda: determinants.product((x.slogdet(), 1) for x in inner),
    )


def _registered(part: Part, question: Question) -> Route | None:
    """A type's author gives an equal matrix that has a route."""
    if not (isinstance(part, Sum | Product) and table.current.routes):
        return None
    given = [
        (number(scale, question.dtype), [_as_given(x, question) for x in _factors(core)])
        for scale, core in terms(part)
    ]
    for name, rewrite in table.current.routes.items():
        if (matrix := rewrite(given)) is None:
            continue
        if (equal := as_map(matrix, f"The route {name!r}")).shape != part.shape:
            raise ValueError(f"The route {name!r} gave the shape {equal.shape} for {part.shape}.")
        if inner := find(simplified(equal._part), question, without=_registered):
            return inner._replace(name=f"{name}, and then {inner.name}")
    return None


def _factors(core: Part) -> Sequence[Part]:
    if isinstance(core, parts.Identity):
        return []
    return core.parts if isinstance(core, Product) else [core]


def _as_given(part: Part, question: Question) -> parts.Matrix:
    matrix = matrix_of(part)
    return flat(part, question.dtype) if matrix is None else matrix


def _thin_symbol(part: Part, question: Question) -> Route | None:
    """inv(b + u @ w) = (I - inv(b) @ u @ inv(I + w @ inv(b) @ u) @ w) @ inv(b), by frequency"""
    if (thin := thin_symbols.of(part, question.dtype)) is None:
        return None
    if SLOGDET in question.needs and not thin_symbols.has_slogdet(thin):
        return None

    def inverse() -> Part:
        if question.is_guess:
            return thin_symbols.guess(thin)
        if thin.rank == 1:
            return Direct(part.shape, part, thin_symbols.inverse(thin))
        return Checked.surveyed(part, thin_symbols.guess(thin), question.dtype)

    where = "the coarse grid" if thin.has_aliases else "each frequency"
    name = f"{transforms.name_of(thin.basis)}, with Woodbury's identity at {where}"
    return Route(name, inverse, lambda: thin_symbols.slogdet(thin))


def _whole_symbol(part: Part, question: Question) -> Route | None:
    """inv(F.H @ diag(s) @ F) = F.H @ diag(1 / s) @ F"""
    if (found := spectra.symbol_if_symmetric(part, question.dtype)) is None:
        return None
    symbol, basis = found
    return Route(
        transforms.name_of(basis),
        lambda: transforms.inverse(symbol, basis, question.is_guess),
        lambda: transforms.slogdet(symbol, basis),
    )


def _diagonalised(part: Part, question: Question) -> Route | None:
    """One of those two. Whether reflected kernels allow it is known only when the program runs."""

    def by_symbol(part: Part) -> Route | None:
        return _thin_symbol(part, question) or _whole_symbol(part, question)

    route = by_symbol(part)
    if route is None or not spectra.reflections(part):
        return route

    def formula(part: Part) -> Slogdet:
        again = by_symbol(part)
        assert again is not None
        return nan_unless(spectra.are_symmetric(part), again.slogdet())

    # A change that is not symmetric does not move the determinant, but only to first order.
    once = derivatives.of_first_order(formula, "np.linalg.slogdet of reflected convolutions")
    loop = _loop_for(part, question)
    return Route(
        f"{route.name} if the kernels are symmetric, and else {_LOOP_NAMES[loop]}",
        lambda: IfSymmetric(part.shape, part, loop, route.inverse()),
        lambda: rescue.slogdet(once, part, accumulator(question.dtype)),
    )


def _multiple(part: Part, question: Question) -> Route | None:
    """inv(c * A) = inv(A) / c"""
    if not (isinstance(part, Scaled) and (inner := find(part.part, question))):
        return None
    factor, size = number(part.factor, question.dtype), part.shape[0]
    return Route(
        inner.name,
        lambda: Scaled(part.shape, inner.inverse(), reciprocal(factor)),
        lambda: determinants.product(
            [(determinants.of_values(factor), size), (inner.slogdet(), 1)]
        ),
    )


def _conjugate(part: Part, question: Question) -> Route | None:
    """inv(conj(A)) = conj(inv(A))"""
    if not (isinstance(part, Conjugated) and (inner := find(part.part, question))):
        return None
    return Route(
        inner.name,
        lambda: Conjugated(part.shape, inner.inverse()),
        lambda: Slogdet(*map(jnp.conj, inner.slogdet())),
    )


def _fourier(part: Part, question: Question) -> Route | None:
    """inv(F) = conj(F) / n"""
    if not isinstance(part, Fourier):
        return None
    return Route(
        "the inverse FFT",
        lambda: Scaled(part.shape, part.conjugated(), 1 / number(part.points, question.dtype)),
        lambda: transforms.slogdet_of_fft(part, question.dtype),
    )


def _names(routes: Sequence[Route]) -> str:
    return "; ".join(dict.fromkeys(route.name for route in routes))


def _product(part: Part, question: Question) -> Route | None:
    """inv(A @ B) = inv(B) @ inv(A)"""
    if not (isinstance(part, Product) and all(map(parts.is_square, part.parts))):
        return None
    inner = [route for x in part.parts if (route := find(x, question.of_a_piece))]
    if len(inner) < len(part.parts):  # then one loop is better than several
        return None
    # Each solve magnifies the errors of those before it. Dividing by a diagonal makes none.
    is_exact = all(isinstance(x, parts.Pointwise) for x in part.parts[:-1])

    def inverse() -> Part:
        in_turn = parts.product(*(route.inverse() for route in reversed(inner)))
        if is_exact or question.is_guess:
            return in_turn
        return Checked.surveyed(part, in_turn, question.dtype)

    return Route(
        f"its factors in turn ({_names(inner)})",
        inverse,
        lambda: determinants.product((route.slogdet(), 1) for route in inner),
    )


def _pieces(pieces: Sequence[Part], whole: Part, question: Question) -> list[Route] | None:
    """A route for each factor or block. One that has no structure is made dense if it is small."""
    found, question = [], question.of_a_piece
    for piece in map(simplified, pieces):
        route = find(piece, question)
        if route is None and separable.can_be_dense(piece, whole.shape[0]):
            route = _by_dense_factors(piece, question)
        if route is None and SLOGDET in question.needs:
            return None
        found.append(route or _by_loop(piece, question))
    return found


def _kron(part: Part, question: Question) -> Route | None:
    """inv(kron(A, B)) = kron(inv(A), inv(B))"""
    if not (isinstance(part, Kron) and all(map(parts.is_square, part.parts))):
        return None
    if not (inner := _pieces(part.parts, part, question)):
        return None
    powers = [part.shape[0] // factor.shape[0] for factor in part.parts]
    return Route(
        f"its Kronecker factors in turn ({_names(inner)})",
        lambda: parts.kron(*(route.inverse() for route in inner)),
        lambda: determinants.product(zip((x.slogdet() for x in inner), powers, strict=True)),
    )


def _separable(part: Part, question: Question) -> Route | None:
    """inv(kronsum(A, B) + c * I) = kron(V, W) @ diag(1 / (a + b + c)) @ kron(V, W).H"""
    if not (isinstance(part, Sum) and (found := separable.separated(part, question.dtype))):
        return None
    if len(found.factors) == 1:  # kron(A, I) + c * I = kron(A + c * I, I)
        ((axis, factor),) = found.factors.items()
        shifted = [Term(found.scales[0], factor), Term(found.shift, parts.Identity(factor.shape))]
        return _kron(found.along_its_axes({axis: total(factor.shape, shifted)}), question)
    if not found.is_small:
        return None

    def inverse() -> Part:
        guess = separable.guess(found, must_be_finite=question.is_guess)
        return guess if question.is_guess else Checked(part.shape, part, guess)

    def by_eigenvalues(part: Part) -> Slogdet:
        again = separable.separated(part, question.dtype)
        assert again is not None
        return separable_determinant.slogdet(again, is_strict=rescue.is_small(part))

    return Route(
        "the eigenvectors of its Kronecker factors",
        inverse,
        lambda: rescue.slogdet(by_eigenvalues, part, accumulator(question.dtype)),
    )


def _triangular_blocks(part: Part, question: Question) -> Route | None:
    """x[i] = inv(A[i, i]) @ (b[i] - sum(A[i, j] @ x[j]))"""
    if not (grid := blocks.blocks_of(part)):
        return None
    order = blocks.solving_order([[not isinstance(x, parts.Zero) for x in row] for row in grid])
    if not (order and (inner := _pieces(blocks.diagonal(grid), part, question))):
        return None
    return Route(
        f"its diagonal blocks in turn ({_names(inner)})",
        lambda: blocks.Substitution(
            part.shape, blocks.with_diagonal(grid, [route.inverse() for route in inner]), order
        ),
        lambda: determinants.product((route.slogdet(), 1) for route in inner),
    )


def is_solved_in_blocks(matrix: BlockMatrix) -> bool:
    """Whether ``_triangular_blocks`` applies. Any other grid does better once it is assembled."""
    sizes = matrix.row_sizes
    if matrix.ndim != 2 or len(sizes) < 2 or sizes != matrix.column_sizes or not all(sizes):
        return False
    is_present = [[block is not None for block in row] for row in matrix.blocks]
    has_diagonal = all(row[i] for i, row in enumerate(is_present))
    return has_diagonal and blocks.solving_order(is_present) is not None


def _by_dense_factors(part: Part, question: Question) -> Route:
    matrix = functools.partial(part.dense, accumulator(question.dtype))
    return Route(DENSE, lambda: dense.LU.of(matrix()), lambda: dense.slogdet(matrix()))


def _dense(part: Part, question: Question) -> Route | None:
    """The dense matrices that it holds are already of about its own size."""
    sizes = (x.shape[0] * x.shape[1] for x in part.within() if parts.is_stored_densely(x))
    is_dense = 2 * sum(sizes) >= part.shape[0] ** 2
    return _by_dense_factors(part, question) if is_dense else None


def _base_and_updates(part: Part, question: Question) -> tuple[Route, list[woodbury.Update]] | None:
    """The route of a sum without its terms of low rank, and those terms."""
    found = [(term, woodbury.as_update(term)) for term in terms(part)]
    updates, rest = [x for _, x in found if x], [term for term, x in found if x is None]
    if not (updates and rest):
        return None
    of_base = Question(
        question.dtype, (SOLVE, *question.needs), is_guess=SLOGDET not in question.needs
    )
    base = find(total(part.shape, rest), of_base)
    return None if base is None else (base, updates)


def _low_rank_update(part: Part, question: Question) -> Route | None:
    """inv(B + U @ W) = (I - inv(B) @ U @ inv(I + W @ inv(B) @ U) @ W) @ inv(B)"""
    if not (found := _base_and_updates(part, question)):
        return None
    (base, updates), dtype = found, question.dtype

    def by_lemma(part: Part) -> Slogdet:
        again = _base_and_updates(part, question)
        assert again is not None
        base, updates = again
        return woodbury.slogdet(part, base.inverse(), base.slogdet(), updates, dtype)

    return Route(
        f"Woodbury's identity and {base.name}",
        lambda: Checked.surveyed(part, woodbury.guess(base.inverse(), updates, dtype), dtype),
        lambda: rescue.slogdet(by_lemma, part, accumulator(dtype)),
    )


def _own(part: Part, question: Question) -> Route | None:
    """Its type has registered the functions."""
    if not isinstance(part, Stored) or is_any_sparse(part.matrix) or holds_sharded(part):
        return None
    if not all(extend.has_rule(part.matrix, name) for name in question.needs):
        return None

    def inverse() -> Part:
        if (matrix := matrix_of(part)) is not None and type(matrix) is type(part.matrix):
            return inverses.Solved(part.shape, matrix)
        return inverses.Solved(part.shape, part.matrix, part.is_transposed)

    name = f"the {question.needs[-1].removeprefix('linalg.')} of {type(part.matrix).__name__}"
    return Route(name, inverse, lambda: Slogdet(*np.linalg.slogdet(part.matrix)))


def _lists_few_entries(part: Part) -> bool:
    if isinstance(part, Kron) and any(map(parts.is_stored_densely, part.within())):
        return False
    return isinstance(part, (*_NO_FILL, Kron)) and all(map(_lists_few_entries, part.children()))


def _sparse(part: Part, question: Question) -> Route | None:
    """Its entries are stored. A product's may be far more than its factors'."""
    if holds_sharded(part) and SLOGDET not in question.needs:  # its factors would be on one host
        return None
    matrix = matrix_of(part)
    is_listed = is_any_sparse(matrix) or (
        _lists_few_entries(part) and part.entries(question.dtype) is not None
    )
    if not is_listed:
        return None

    entries = matrix if is_any_sparse(matrix) else flat(part, question.dtype)
    return _by_sparse_factors(entries, question)


def _by_sparse_factors(matrix: parts.Matrix, question: Question) -> Route:
    def solver() -> Solver:
        entries = either(matrix)
        entries = entries.astype(jnp.result_type(entries.dtype, jnp.finfo(question.dtype).dtype))
        return factorize(entries, "pos" if question.assume_a == "pos" else None)

    return Route(
        SPARSE, lambda: Factorised(matrix.shape, solver()), lambda: Slogdet(*solver().slogdet())
    )


def _stencil(part: Part, question: Question) -> Route | None:
    """Its entries are few, and the plan says that its factors are cheap."""
    if (entries := stencil_matrices.if_cheap(part, question.dtype)) is None:
        return None
    route = _by_sparse_factors(entries, question)
    # Rounding the entries may move a small eigenvalue, or make a singular matrix regular.
    return route._replace(inverse=lambda: Checked.surveyed(part, route.inverse(), question.dtype))


def _loop_for(part: Part, question: Question) -> str:
    return "pcg" if normal.is_normal(part) else _LOOPS[question.assume_a]


def _by_loop(part: Part, question: Question) -> Route:
    loop = _loop_for(part, question)
    return Route(_LOOP_NAMES[loop], lambda: Iterated(part.shape, part, loop), NotImplemented)


Rule = Callable[[Part, Question], Route | None]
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


def find(part: Part, question: Question, without: Rule | None = None) -> Route | None:
    """A route that needs no loop, for a square part that has been simplified."""
    for rule in _RULES:
        if rule is not without and (route := rule(part, question)):
            return route
    return None


def _of_whole(part: Part, question: Question) -> Route | None:
    """A stencil is assembled only as a whole. Its factors or terms would each repeat that work."""
    return find(part, question) or _stencil(part, question)


def for_solve(a: LinearMap) -> Route:
    part, question = a._simplified(), Question(a.dtype, (SOLVE,), a._outline.assume_a)
    return _of_whole(part, question) or _by_loop(part, question)


def for_slogdet(a: LinearMap) -> Route | None:
    return _of_whole(a._simplified(), Question(a.dtype, (SLOGDET,), a._outline.assume_a))


def inverse(a: LinearMap) -> LinearMap:
    """The inverse of a square map, for code that is being traced."""
    outputs, inputs, *_ = a._outline
    return a._new(for_solve(a).inverse(), a._outline._replace(outputs=inputs, inputs=outputs))


def eigenvalues(a: LinearMap) -> jax.Array | None:
    """The eigenvalues of the Hermitian part, ascending, if they have a closed form."""
    part = a._simplified()
    if diagonal := spectra.symbol_of(part, jnp.result_type(a.dtype, 1j)):
        return jnp.sort(transforms.hermitian_eigenvalues(*diagonal))
    if not ((found := separable.separated(part, a.dtype)) and found.is_small):
        return None
    values, is_sound = separable.hermitian_eigenvalues(found)
    if max(map(len, found.layout.groups)) == 1:
        return jnp.sort(values)
    return rescue.of_eigenvalues(part, accumulator(a.dtype), jnp.sort(values), is_sound)
