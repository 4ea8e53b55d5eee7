"""Every product, as an einsum that takes in one factor at a time."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.extend import Call, accumulator
from jnpdispatch.extend import namespace as np

from .array import SparseArray, entries, from_entries, planned
from .construct import eye
from .coordinates import every_position, join
from .device import pick, take
from .elementwise import is_sparse, rule
from .entries import Entries
from .products import multiply


class Factor(NamedTuple):
    array: Any
    letters: str


def _axes(letters: str, wanted: Any) -> list[int]:
    return [letters.index(letter) for letter in wanted]


def _reduced(factor: Factor, wanted: str) -> Factor:
    """A factor with just these letters: diagonals taken, and its other axes summed."""
    array, letters = factor
    if letters == wanted:
        return factor
    if not is_sparse(array):
        return Factor(jnp.einsum(f"{letters}->{wanted}", array), wanted)
    found = entries(array)
    for axis, letter in enumerate(letters):
        if letters.index(letter) != axis:
            found = found.select(found.coords[axis] == found.coords[letters.index(letter)])
    return _from_products(found, letters, wanted)


def _from_products(products: Entries, letters: str, wanted: str) -> Factor:
    kept = products.transpose(_axes(letters, wanted))
    return Factor(from_entries(kept) if wanted else kept.to_dense(), wanted)


def _only(letters: str, among: str) -> str:
    return "".join(letter for letter in dict.fromkeys(letters) if letter in among)


def _without(letters: str, among: str) -> str:
    return "".join(letter for letter in letters if letter not in among)


def _sparse_sparse(a: Factor, b: Factor, wanted: str) -> Factor:
    shared, own = _only(a.letters, b.letters), _without(b.letters, a.letters)
    left, right = entries(a.array), entries(b.array)
    i, j = join(left.keys(_axes(a.letters, shared)), right.keys(_axes(b.letters, shared)))
    left, right = left.select(i), right.select(j).transpose(_axes(b.letters, own))
    products = Entries.of(
        left.values * right.values, [*left.coords, *right.coords], left.shape + right.shape
    )
    return _from_products(products, a.letters + own, wanted)


def _scaled_entries(a: Factor, dense: Any, shared: str, own: str, wanted: str) -> Factor:
    """Each entry times the slice of a dense factor that it meets."""
    found, own_shape = entries(a.array), dense.shape[len(shared) :]
    coords = [found.coords[axis] for axis in _axes(a.letters, shared)]
    met = (pick(dense, coords) if shared else dense[None]).reshape(
        found.nnz if shared else 1, math.prod(own_shape)
    )
    if not wanted:
        return Factor(jnp.sum(found.values[:, None] * met, dtype=dense.dtype), "")
    coords = [c.repeat(met.shape[1]) for c in found.coords]
    coords += [numpy.tile(c, found.nnz) for c in every_position(own_shape)]
    products = Entries.of((found.values[:, None] * met).ravel(), coords, found.shape + own_shape)
    return _from_products(products, a.letters + own, wanted)


def _matrix_product(a: Factor, dense: Any, shared: str, own: str, kept: str) -> Factor:
    """Treat the sparse factor as a matrix from its shared axes to its kept ones."""
    matrix, own_shape = a.array, dense.shape[len(shared) :]
    kept_shape = tuple(matrix.shape[axis] for axis in _axes(a.letters, kept))
    shape = math.prod(kept_shape), math.prod(dense.shape[: len(shared)])
    is_matrix = len(kept) == len(shared) == 1 and not matrix._batch
    # For several columns, moving the values into the transpose's order beats scattering rows.
    transposed = is_matrix and a.letters == shared + kept and math.prod(own_shape) < 4
    if not transposed and not (is_matrix and a.letters == kept + shared):
        found = entries(matrix)
        coords = [found.keys(_axes(a.letters, letters)) for letters in (kept, shared)]
        matrix = from_entries(found._replace(shape=shape, coords=coords))
    columns = dense.reshape(
        shape[1], *([math.prod(own_shape)] if math.prod(own_shape) != 1 else [])
    )
    result = multiply(matrix._pattern.layout, matrix._leaf[0], columns, transposed)
    return Factor(result.reshape(kept_shape + own_shape), kept + own)


def _fits(call: Call, shape: tuple[int, ...], dtype: DTypeLike) -> bool:
    try:
        call.check_dense(shape, dtype)
    except extend.DensifyError:
        return False
    return True


def _contract(call: Call, factors: list[Factor], output: str, sizes: dict[str, int]) -> Any:
    sparse_letters = "".join(factor.letters for factor in factors if is_sparse(factor.array))
    while any(is_sparse(factor.array) for factor in factors) and len(factors) > 1:
        a = factors.pop(next(i for i, factor in enumerate(factors) if is_sparse(factor.array)))
        # Next, whichever brings the fewest new elements.
        growth = [
            math.prod(sizes[k] for k in _without(f.letters, a.letters))
            if _only(f.letters, a.letters) or not f.letters
            else math.inf
            for f in factors
        ]
        b = factors.pop(growth.index(min(growth)))
        needed = output + "".join(factor.letters for factor in factors)
        a = _reduced(a, _only(a.letters, needed + b.letters))
        b = _reduced(b, _only(b.letters, needed + a.letters))
        a, b = (a, b) if is_sparse(a.array) else (b, a)
        wanted = _only(a.letters + b.letters, needed) if factors else output
        if not is_sparse(a.array):
            factors += [a, b]  # it summed to a scalar
            continue
        if is_sparse(b.array):
            factors.insert(0, _sparse_sparse(a, b, wanted))
            continue
        shared, own = _only(a.letters, b.letters), _without(b.letters, a.letters)
        dense, kept = _reduced(b, shared + own).array, _only(a.letters, wanted)
        sums_sparse_axis = _only(_without(shared, wanted), sparse_letters)
        if (
            wanted
            and sums_sparse_axis
            and (len(kept) < 2 or _fits(call, tuple(sizes[k] for k in wanted), dense.dtype))
        ):
            factors.append(_matrix_product(a, dense, shared, own, kept))
        else:
            factors.insert(0, _scaled_entries(a, dense, shared, own, wanted))
    if not is_sparse(factors[0].array):
        subscripts = ",".join(factor.letters for factor in factors)
        return jnp.einsum(
            f"{subscripts}->{output}", *(f.array for f in factors), precision=call.options.precision
        )
    return _reduced(factors[0], output).array


def _over_batch(call: Call, factors: list[Factor], output: str, sizes: dict[str, int]) -> Any:
    """Map over a batch axis where every factor allows it, so that the pattern stays shared."""
    letter = output[:1]
    holders = [factor for factor in factors if letter and letter in factor.letters]
    sparse = [factor for factor in holders if is_sparse(factor.array)]
    if (
        not sparse
        or any(factor.letters.count(letter) > 1 for factor in holders)
        or not all(factor.letters[0] == letter and factor.array._batch for factor in sparse)
    ):
        return _contract(call, factors, output, sizes)

    def one(*arrays: Any) -> Any:
        rest = [
            Factor(x, _without(f.letters, letter)) for x, f in zip(arrays, factors, strict=True)
        ]
        return _over_batch(call, rest, output[1:], sizes)

    in_axes = [f.letters.index(letter) if letter in f.letters else None for f in factors]
    return jax.vmap(one, tuple(in_axes))(*(factor.array for factor in factors))


@planned
def _einsum(call: Call) -> Any:
    product = extend.as_einsum(call)
    if product is None:
        return NotImplemented
    dtype = product.result.dtype
    wide = product.accumulator
    operands = [x if is_sparse(x) else jnp.asarray(x) for x in product.operands]
    operands = [x if x.dtype == wide else x.astype(wide) for x in operands]
    result = _over_batch(
        call, list(map(Factor, operands, product.inputs)), product.output, product.sizes
    )
    is_reduction = (
        len(operands) == 1
        and len(product.output) <= 1
        and len(set(product.inputs[0])) > len(product.output)
    )
    if is_sparse(result) and is_reduction:
        result = np.to_dense(result)
    return result if result.dtype == dtype else result.astype(dtype)


@rule(*extend.PRODUCTS, note="sparse, unless a sparse axis is summed against a dense operand.")
def product(call: Call) -> Any:
    if call.name in ("matmul", "dot"):
        a, b = call.operands
        if (
            is_sparse(a)
            and a._state.is_transposed
            and np.ndim(b) == 1
            and a.shape[1:] == np.shape(b)
        ):
            return call.apply([b, a._flipped()])
        if (
            is_sparse(b)
            and b._state.is_transposed
            and np.ndim(a) == 1
            and b.shape[:1] == np.shape(a)
        ):
            return call.apply([b._flipped(), a])
    return _einsum(call)


@rule("convolve", "correlate", note="stays sparse.")
@planned
def convolve(call: Call) -> Any:
    if not call.uses_only("mode", "precision", "preferred_element_type"):
        return NotImplemented
    result, (a, v) = call.abstract(), map(entries, call.operands)
    (m,), (n,) = a.shape, v.shape
    is_correlation = call.name == "correlate"
    if is_correlation:
        v = v.moved(0, n - 1 - v.coords[0], n)._replace(data=jnp.conj(v.data))
    # "same" is centred on the longer operand, and a swapped correlation rounds the other way.
    extra = m + n - 1 - result.shape[0]
    start = (extra + (is_correlation and m < n)) // 2
    i, j = numpy.indices((a.nnz, v.nnz)).reshape(2, -1)
    position = a.coords[0][i] + v.coords[0][j] - start
    inside = (position >= 0) & (position < result.shape[0])
    wide = accumulator(result.dtype)
    products = take(a.data.astype(wide), a.source[i[inside]]) * take(
        v.data.astype(wide), v.source[j[inside]]
    )
    return from_entries(Entries.of(products, [position[inside]], result.shape)).astype(result.dtype)


@rule("linalg.matrix_power", note="stays sparse, unless the power is negative.")
@planned
def matrix_power(call: Call) -> Any:
    if call.options.n != 0:
        return extend.derived(call)
    result = call.abstract()
    return np.broadcast_to(eye(result.shape[-1], dtype=result.dtype), result.shape)


extend.derive(SparseArray, "einsum", wrap=planned)
