"""One spelling for each expression, so that a rule can recognise its structure.

Conjugates move inwards and scalars outwards. Zeros leave sums and identities leave products.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from . import banks, parts
from .parts import Conjugated, Identity, Kron, Part, Product, Scaled, Stack, Sum, Zero
from .selection import Kept, Selection


class Term(NamedTuple):
    scale: jax.Array | int
    core: Part

    def part(self) -> Part:
        is_plain = isinstance(self.scale, int)
        return self.core if is_plain else Scaled(self.core.shape, self.core, self.scale)  # type: ignore[arg-type]


def _unscaled(part: Part) -> Term:
    return Term(part.factor, part.part) if isinstance(part, Scaled) else Term(1, part)


def _scaled(part: Part, *scales: jax.Array | int) -> Part:
    own, core = _unscaled(part)
    return Term(functools.reduce(operator.mul, scales, own), core).part()


def terms(part: Part) -> list[Term]:
    """Those of a part that has been simplified."""
    scale, core = _unscaled(part)
    addends = core.parts if isinstance(core, Sum) else [core]
    return [_unscaled(_scaled(addend, scale)) for addend in addends]


def total(shape: tuple[int, int], addends: Sequence[Term]) -> Part:
    kept = tuple(term.part() for term in addends if not isinstance(term.core, Zero))
    return Sum(shape, kept) if len(kept) > 1 else kept[0] if kept else Zero(shape)


def _opened(
    kind: type[Product | Kron], given: Sequence[Part]
) -> tuple[list[jax.Array | int], list[Part]]:
    scales, cores = zip(*map(_unscaled, given), strict=True)
    return [*scales], [x for c in cores for x in (c.parts if isinstance(c, kind) else [c])]


def _merged(left: Part, right: Part) -> Part | None:
    """The product of a row of blocks with a column, or of two Kronecker products."""
    is_row_by_column = (
        isinstance(left, Stack) and isinstance(right, Stack) and left.axis > right.axis
    )
    if not (is_row_by_column or (isinstance(left, Kron) and isinstance(right, Kron))):
        return None
    if [x.shape[1] for x in left.children()] != [x.shape[0] for x in right.children()]:
        return None
    products = tuple(map(parts.product, left.children(), right.children()))
    shape = left.shape[0], right.shape[1]
    return simplified(Sum(shape, products) if is_row_by_column else Kron(shape, products))


def _scattered(factors: Sequence[Part]) -> tuple[Part, int] | None:
    """``S.T @ S`` or ``S.T @ diag(w) @ S`` as a diagonal, and how many factors that replaces."""
    first, weights = factors[0], factors[1]
    has_weights = isinstance(weights, parts.Pointwise) and len(factors) > 2
    last = factors[1 + has_weights]
    if not (isinstance(first, Selection) and first.is_transposed):
        return None
    if not parts.are_alike(first.transposed(), last):
        return None
    shape = first.shape[0], last.shape[1]
    if not (has_weights and isinstance(weights, parts.Pointwise)):
        return Kept(shape, first.transposed()), 2
    dtype = jnp.result_type(*jax.tree.leaves(weights), "float32")
    return parts.Diagonal(shape, first.times(weights.diagonal(dtype))), 3


def _product(shape: tuple[int, int], given: Sequence[Part]) -> Part:
    scales, factors = _opened(Product, given)
    if any(isinstance(x, Zero) for x in factors):
        return Zero(shape)
    factors = [x for x in factors if not isinstance(x, Identity)] or [Identity(shape)]
    for i in range(len(factors) - 1):
        if merged := _merged(factors[i], factors[i + 1]):
            return _scaled(_product(shape, [*factors[:i], merged, *factors[i + 2 :]]), *scales)
        if scattered := _scattered(factors[i:]):
            diagonal, count = scattered
            return _scaled(
                _product(shape, [*factors[:i], diagonal, *factors[i + count :]]), *scales
            )
    return _scaled(factors[0] if len(factors) == 1 else Product(shape, tuple(factors)), *scales)


def _kron(shape: tuple[int, int], given: Sequence[Part]) -> Part:
    scales, factors = _opened(Kron, given)
    if all(isinstance(x, Identity) for x in factors):
        return _scaled(Identity(shape), *scales)
    return _scaled(factors[0] if len(factors) == 1 else Kron(shape, tuple(factors)), *scales)


def simplified(part: Part, is_conjugated: bool = False, precision: DTypeLike = bool) -> Part:
    """An equal part, or its conjugate. Scalars are combined in at least this precision."""
    part = part.opened() or part
    if isinstance(part, Conjugated):
        return simplified(part.part, not is_conjugated, precision)
    if isinstance(part, parts.RealPart):
        return parts.RealPart(part.shape, simplified(part.part, False, precision))
    if not isinstance(part, Scaled | Sum | Product | Kron | Stack):
        return part.conjugated() if is_conjugated else part
    inner = [simplified(child, is_conjugated, precision) for child in part.children()]
    if isinstance(part, Scaled):
        factor = part.factor.astype(jnp.promote_types(part.factor.dtype, precision))
        return _scaled(inner[0], factor.conj() if is_conjugated else factor)
    if isinstance(part, Sum):
        return total(part.shape, [term for addend in inner for term in terms(addend)])
    if isinstance(part, Stack):
        stack = dataclasses.replace(part, parts=tuple(inner))
        return inner[0] if len(inner) == 1 else banks.of_stack(stack) or stack
    return (_product if isinstance(part, Product) else _kron)(part.shape, inner)
