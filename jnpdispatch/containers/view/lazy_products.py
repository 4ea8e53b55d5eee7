"""Products with a lazy constant: take it out of the einsum, and hand the rest on."""

import string
from typing import Any

import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from ..linear import aslinear
from .formulas import Line, near_zero, ones_of_delta, ones_of_tri_row
from .index_map import IndexMap, added
from .lazy import LazyArray
from .lazy_rules import are_like_identities, rule
from .mapped import Mapped

Factor = tuple[Any, str]


class _Product:
    """The factors of an einsum other than one lazy constant, and that constant's scale."""

    def __init__(self, einsum: extend.Einsum, others: list[Factor], scale: Factor) -> None:
        self.scale: Factor | None = scale
        self.factors, self.sizes, self.precision = others, dict(einsum.sizes), einsum.precision
        self.dtype = einsum.accumulator

    def holds(self, letter: str) -> bool:
        return any(letter in letters for _, letters in self.factors)

    def ensure(self, letter: str, output: str) -> None:
        """Account for an axis along which the constant does not vary."""
        if self.holds(letter):
            return
        if letter in output:
            self.factors.append((jnp.ones(self.sizes[letter], self.dtype), letter))
        else:
            self.factors.append((numpy.array(self.sizes[letter]).astype(self.dtype), ""))

    def scaled(self, factors: list[Factor]) -> list[Factor]:
        """The factors with the scale multiplied into one, unless that was done before.

        A dense constant is scaled before anything is summed. Scaling last could overflow.
        """
        scale, self.scale = self.scale, None
        if scale is None or not factors:
            return factors if scale is None else [scale]
        first, *rest = sorted(factors, key=lambda factor: not factor[1])  # an array, if any
        letters = "".join(dict.fromkeys(scale[1] + first[1]))
        if scale[1]:
            return [(self.evaluate([scale, first], letters), letters), *rest]
        return [(np.astype(first[0], self.dtype) * scale[0].astype(self.dtype), first[1]), *rest]

    def evaluate(self, factors: list[Factor], output: str) -> Any:
        subscripts = f"{','.join(letters for _, letters in factors)}->{output}"
        arrays = [x if extend.is_container(x) else jnp.asarray(x, self.dtype) for x, _ in factors]
        return np.einsum(
            subscripts, *arrays, precision=self.precision, preferred_element_type=self.dtype
        )


def _times_tri(product: _Product, index_map: IndexMap, letters: str, output: str) -> bool:
    """Replace the factors that share a summed axis with ``tri`` by their cumulative sum."""
    summed = [axis for axis in (1, 0) if letters[axis] not in output]
    if not summed:
        return False
    axis = next((a for a in summed if product.holds(letters[a])), summed[0])
    j, i, length = letters[axis], letters[1 - axis], index_map.shape[axis]
    product.ensure(j, j)
    holders = product.scaled([factor for factor in product.factors if j in factor[1]])
    product.factors = [factor for factor in product.factors if j not in factor[1]]
    rest = "".join(dict.fromkeys(k for _, held in holders for k in held if k != j))
    x = product.evaluate(holders, j + rest)
    if index_map.strides[axis][0] > 0:  # the ones come last, so count from the end
        x = np.flip(x, 0)
        index_map = index_map.subscript([slice(None, None, -1 if a == axis else 1) for a in (0, 1)])
    (start,), (across,), (along,) = (
        near_zero(index_map).offset,
        index_map.strides[1 - axis],
        index_map.strides[axis],
    )
    counts = jnp.clip((start + across * jnp.arange(product.sizes[i])) // -along + 1, 0, length)
    sums = np.cumsum(x, 0, product.dtype)
    product.factors.append((jnp.concatenate([jnp.zeros_like(sums[:1]), sums])[counts], i + rest))
    return True


def _times_line(call: Call, product: _Product, line: Line, letters: str, output: str) -> Any:
    """The axes of a line of ones become one, along which the other factors are sliced."""
    t = next(k for k in string.ascii_letters if k not in product.sizes)
    product.sizes[t] = line.count
    cuts: dict[str, Any] = {}
    for axis, letter in enumerate(letters):
        start, step = line.starts[axis], line.steps[axis]
        stop = start + step * line.count
        cuts[letter] = slice(start, None if stop < 0 else stop, step) if step else start
    for n, (x, held) in enumerate(product.factors):
        if cuts.keys() & set(held):
            renamed = "".join(
                t if k in cuts else k for k in held if not isinstance(cuts.get(k), int)
            )
            product.factors[n] = x[tuple(cuts.get(k, slice(None)) for k in held)], renamed
    placed, rest = [k for k in output if k in cuts], "".join(k for k in output if k not in cuts)
    lead = t * any(isinstance(cuts[k], slice) for k in placed)
    product.ensure(t, lead)
    values = product.evaluate(product.scaled(product.factors), lead + rest)
    if not placed:
        return values
    shape = tuple(product.sizes[k] for k in (*placed, *rest))
    call.check_dense(shape, product.dtype)
    values = np.to_dense(values) if lead else np.to_dense(values)[None]
    indices = [line.indices(letters.index(k))[: len(values)] for k in placed]
    if len(placed) == 1:
        (at,) = indices
        padding = (
            int(at.min()),
            shape[0] - 1 - int(at.max()),
            max(abs(line.steps[letters.index(placed[0])]) - 1, 0),
        )
        values = values[::-1] if at[0] > at[-1] else values
        result = lax.pad(values, jnp.zeros((), values.dtype), [padding, *[(0, 0, 0)] * len(rest)])
    else:
        result = jnp.zeros(shape, values.dtype).at[tuple(indices)].set(values, unique_indices=True)
    return jnp.einsum(f"{''.join(placed)}{rest}->{output}", result)


def _moving_part(x: LazyArray, letters: str) -> tuple[IndexMap, str]:
    """The map over the distinct letters along which the formula varies."""
    strides: dict[str, Any] = {}
    for letter, stride in zip(letters, x._map.strides, strict=True):
        strides[letter] = added(strides.get(letter, x._map.still), stride)
    merged = IndexMap(
        tuple(x._map.shape[letters.index(k)] for k in strides),
        tuple(strides.values()),
        x._map.offset,
    )
    axes = merged.moving_axes()
    return merged.transpose(axes), "".join(list(strides)[axis] for axis in axes)


@rule(*extend.PRODUCTS, note="uses the structure: a shift, a cumulative sum or a scaled sum.")
@extend.compiled
def contract(call: Call) -> Any:
    if (einsum := extend.as_einsum(call)) is None:
        return NotImplemented
    if call.name in ("matmul", "dot") and are_like_identities(einsum.operands):
        left, right = (x.astype(einsum.result.dtype) for x in einsum.operands)
        return left * right._scale
    factors, output = list(zip(einsum.operands, einsum.inputs, strict=True)), einsum.output
    chosen = next((n for n, (x, _) in enumerate(factors) if isinstance(x, LazyArray)), None)
    if chosen is None:
        return NotImplemented
    x, letters = factors.pop(chosen)
    has_other_types = any(extend.is_container(y) and not isinstance(y, Mapped) for y, _ in factors)
    if x._source.kind == "delta" and has_other_types:
        return NotImplemented  # through to_coo, the result can stay sparse
    if not has_other_types:
        call.check_dense(einsum.result.shape, einsum.result.dtype)
    batch, letters = letters[: len(x._batch)], letters[len(x._batch) :]
    index_map, moving = _moving_part(x, letters)
    line = ones_of_delta(index_map) if x._source.kind == "delta" else None
    if x._source.kind == "tri" and len(moving) <= 1 and not has_other_types:
        line = ones_of_tri_row(index_map)
    if 0 in einsum.sizes.values() or (line is not None and not line.count):
        return jnp.zeros(einsum.result.shape, einsum.result.dtype)
    product = _Product(einsum, factors, (x._scale, batch))
    if line is None and len(moving) <= 1:
        if factors and not any(map(product.holds, moving)) and x._source.kind != "tri":
            product.factors, scale, batch = product.scaled(factors), jnp.ones(()), ""
        else:
            product.scale, scale = None, x._scale
        row = LazyArray._of(scale.astype(product.dtype), x._source, index_map)
        product.factors.append((np.to_dense(row), batch + moving))
    elif line is None and not (
        x._source.kind == "tri"
        and len(moving) == 2
        and _times_tri(product, index_map, moving, output)
    ):
        return NotImplemented
    for letter in dict.fromkeys(letters):
        if letter not in moving:
            product.ensure(letter, output)
    if line is None:
        result = product.evaluate(product.factors, output)
    else:
        result = _times_line(call, product, line, moving, output)
    return np.astype(result, einsum.result.dtype)


@rule("kron", note="with a dense matrix, follows the densify policy.")
def kron(call: Call) -> Any:
    """The factors are small beside the result, so the policy must hear of that."""
    are_plain = all(isinstance(x, Mapped) or not extend.is_container(x) for x in call.operands)
    if are_plain and all(np.ndim(x) == 2 for x in call.operands):
        extend.check_policy(call, call.operands, np.kron(*map(aslinear, call.operands)))
    return NotImplemented
