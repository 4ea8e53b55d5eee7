"""Every product, as an einsum that turns one sparse factor at a time into a kernel's result."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call, Einsum
from jnpdispatch.extend import namespace as np

from ..coordinates import MOST
from ..interop.convert import asarray
from ..kernels.products import summed_in
from ..letters import only, without
from . import products
from . import slots as kernels
from .array import DynamicArray, as_dynamic, has_traced_indices, is_dynamic
from .pytree import rule


class Factor(NamedTuple):
    array: Any
    letters: str
    static: Any = None  # the operand that it was made from, if that one's pattern is fixed

    @property
    def matrix(self) -> str:
        return self.letters[-2:] if is_dynamic(self.array) else ""


def _letters(factors: Sequence[Factor]) -> str:
    return "".join(dict.fromkeys("".join(factor.letters for factor in factors)))


def _split(factors: Sequence[Factor], letters: str) -> tuple[list[Factor], list[Factor]]:
    """Those that have all these letters, and the others."""
    has = [set(letters) <= set(factor.letters) for factor in factors]
    pairs = list(zip(factors, has, strict=True))
    return [f for f, found in pairs if found], [f for f, found in pairs if not found]


def _aligned(factor: Factor, wanted: str) -> Any:
    """With its axes in this order, and one of length 1 for each letter that it lacks."""
    array, letters = factor[:2]
    order = [letters.index(letter) for letter in only(wanted, letters)]
    shape = tuple(array.shape[letters.index(k)] if k in letters else 1 for k in wanted)
    array = array if order == sorted(order) else np.transpose(array, order)
    return array if array.shape == shape else np.reshape(array, shape)


def multiply_pair(a: DynamicArray, b: DynamicArray, capacity: int, who: str) -> DynamicArray:
    dtype = jnp.result_type(a.dtype, b.dtype)
    (left, left_values), (right, right_values) = a._sorted(), b._sorted()
    slots = products.product_slots(left, right, capacity)
    slots, left_values = kernels.fitted((slots, left_values.astype(dtype)), who)
    factors = (x.astype(summed_in(dtype)) for x in (left_values, right_values))
    values = products.product_values((left, right, slots), *factors)
    return DynamicArray._new(slots, values.astype(dtype))


class _Contraction:
    """Each step takes the factors, and returns them with one sparse factor fewer."""

    def __init__(self, call: Call, product: Einsum) -> None:
        self.call, self.product, self.output = call, product, product.output

    def dense(self, factors: Sequence[Factor], wanted: str) -> Factor:
        """The product of dense factors, with those of these letters that they have."""
        wanted = only(wanted, _letters(factors))
        if len(factors) == 1 and factors[0].letters == wanted:
            return factors[0]
        subscripts = f"{','.join(factor.letters for factor in factors)}->{wanted}"
        arrays = [factor.array for factor in factors]
        return Factor(jnp.einsum(subscripts, *arrays, precision=self.product.precision), wanted)

    def columns(self, factors: Sequence[Factor], batch: str, letter: str, own: str) -> Any:
        """The product of dense factors as matrices, from one letter to some others."""
        sizes = self.product.sizes
        if letter not in _letters(factors):
            factors = [*factors, Factor(jnp.ones(sizes[letter], self.product.accumulator), letter)]
        array = _aligned(self.dense(factors, batch + letter + own), batch + letter + own)
        return array.reshape(*array.shape[: len(batch) + 1], math.prod(sizes[k] for k in own))

    def absorb(self, a: Factor, others: Sequence[Factor]) -> tuple[Factor, list[Factor]]:
        """Multiply in the factors that have an element for each of its positions."""
        rest = []
        for other in others:
            if not set(a.matrix) <= set(other.matrix or other.letters):
                rest.append(other)
                continue
            wanted = without(_letters([a, other]), a.matrix) + a.matrix
            other = other if other.matrix else self.dense([other], wanted)
            a = Factor(np.multiply(_aligned(a, wanted), _aligned(other, wanted)), wanted)
        return a, rest

    def sum_away(self, a: Factor, letter: str, others: Sequence[Factor]) -> list[Factor]:
        batch, kept = a.letters[:-2], without(a.matrix, letter)
        met, rest = _split(others, letter)
        own = only(without(_letters(met), a.letters), self.output + _letters(rest))
        slots, values = a.array._unsorted()
        slots = slots if letter == a.matrix[1] else slots.T
        result = products.multiply(slots, values, self.columns(met, batch, letter, own))
        shape = tuple(self.product.sizes[k] for k in batch + kept + own)
        return [*rest, Factor(result.reshape(shape), batch + kept + own)]

    def sample(self, a: Factor, others: Sequence[Factor]) -> Any:
        """The result, where it has the axes of the one sparse factor."""
        batch, row, column = self.output[:-2], self.output[-2], self.output[-1]
        if {row, column} != set(a.matrix) or not set(a.letters) <= set(self.output):
            return NotImplemented
        matrix = _aligned(a, self.output)
        if not others:
            return matrix
        right, left = _split(others, column)
        inner = without(only(_letters(left), _letters(right)), batch)
        y, x = self.columns(left, batch, row, inner), self.columns(right, batch, column, inner)
        slots = matrix._unsorted()[0]
        return np.multiply(matrix, DynamicArray._new(slots, products.sampled(slots, y, x)))

    def pair(self, a: Factor, b: Factor, inner: str) -> Factor:
        row, column = without(a.matrix, inner), without(b.matrix, inner)
        if column + row in self.output:
            a, b, row, column = b, a, column, row
        batch = without(_letters([a, b]), row + inner + column)
        left, right = _aligned(a, batch + row + inner), _aligned(b, batch + inner + column)
        capacity, letters = self.most_entries(a, b, inner), batch + row + column
        if capacity is not None:
            return Factor(multiply_pair(left, right, capacity, str(self.call)), letters)
        if has_traced_indices(left) or has_traced_indices(right):
            raise self.call.error(
                "the product of these sparse matrices has an unknown number of entries, since "
                "their indices are traced. Use np.sparse.matmul(A, B, capacity=...)."
            )
        return Factor(DynamicArray(np.matmul(asarray(left), asarray(right))), letters)

    def most_entries(self, a: Factor, b: Factor, inner: str) -> int | None:
        """A bound that a fixed pattern gives, unless it is too large to be of use."""
        a, b = (a, b) if b.static is not None else (b, a)
        if b.static is None or len((fixed := asarray(b.static)).coords) < 2:
            return None
        lengths = numpy.unique(fixed.coords[b.matrix.index(inner) - 2], return_counts=True)[1]
        size = math.prod(self.product.sizes[k] for k in without(a.matrix + b.matrix, inner))
        capacity = min(a.array.capacity * int(lengths.max(initial=0)), size)
        is_modest = 3 * 4 * capacity <= extend.get_options()["densify_limit"]
        return capacity if is_modest and capacity <= MOST else None

    def step(self, factors: list[Factor]) -> list[Factor] | None:
        sparse, dense = [f for f in factors if f.matrix], [f for f in factors if not f.matrix]
        for i, first in enumerate(sparse):
            a, others = self.absorb(first, sparse[:i] + sparse[i + 1 :] + dense)
            if a is not first:
                return [a, *others]
            taken = self.output + _letters([f for f in others if f.matrix])
            free = without(a.matrix, taken)
            if shared := only(free, _letters(others)):
                return self.sum_away(a, shared[-1], others)
            if free:
                total = np.sum(a.array, [a.letters.index(k) for k in free], a.array.dtype)
                return [*others, Factor(total, without(a.letters, free))]
        for i, a in enumerate(sparse):
            for inner in without(a.matrix, self.output):
                met, rest = _split(sparse[:i] + sparse[i + 1 :] + dense, inner)
                if len(met) == 1 and inner in met[0].matrix and _are_apart(a, met[0], inner):
                    return [self.pair(a, met[0], inner), *rest]
        return None

    def run(self, factors: list[Factor]) -> Any:
        while (fewer := self.step(factors)) is not None:
            factors = fewer
        sparse, dense = [f for f in factors if f.matrix], [f for f in factors if not f.matrix]
        if not sparse:
            return self.dense(dense, self.output).array
        return self.sample(sparse[0], dense) if len(sparse) == 1 else NotImplemented


def _are_apart(a: Factor, b: Factor, inner: str) -> bool:
    """Whether neither matrix has the other's outer axis as a batch axis."""
    return only(a.matrix, b.letters) == only(b.matrix, a.letters) == inner


def _factor(call: Call, x: Any, letters: str, dtype: Any) -> Factor:
    if not (extend.is_container(x) and len(letters) >= 2):
        return Factor(np.to_dense(x).astype(dtype), letters)
    static = None if is_dynamic(x) or has_traced_indices(x) else x
    x = as_dynamic(x, str(call))
    x = x if x.dtype == dtype else x.astype(dtype)
    if letters[-1] == letters[-2]:
        return Factor(np.diagonal(x, 0, -2, -1), letters[:-1])
    return Factor(x, letters, static)


def _as_einsum(call: Call) -> Any:
    if (found := extend.as_einsum(call)) is None:
        return NotImplemented
    pairs = zip(found.operands, found.inputs, strict=True)
    factors = [_factor(call, x, letters, found.accumulator) for x, letters in pairs]
    if any(factor.matrix and len(set(factor.letters)) < len(factor.letters) for factor in factors):
        return NotImplemented
    result = _Contraction(call, found).run(factors)
    if result is NotImplemented or result.dtype == found.result.dtype:
        return result
    return result.astype(found.result.dtype)


_compiled = extend.compiled(_as_einsum)


@rule(
    *(name for name in extend.PRODUCTS if not name.endswith("outer")),
    note="sparse if the result has both axes of the matrix.",
)
def product(call: Call) -> Any:
    # One program is quicker to call. But it would sort a transpose, and hide what patterns share.
    matrix, *others = filter(extend.is_container, call.operands)
    is_plain = call.name == "matmul" and not others and matrix._leaves is matrix._parts
    return _compiled(call) if is_plain else _as_einsum(call)


rule("linalg.multi_dot", note="goes through ``matmul``.")(extend.derived)
