"""Every product, as an einsum that takes in one factor at a time."""

import math
from typing import Any, NamedTuple

import jax
import numpy
from jax.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.extend import Call, accumulator
from jnpdispatch.extend import namespace as np

from ..array import SparseArray, is_sparse
from ..construct import eye
from ..coordinates import every_position, join
from ..kernels import host, leaves, products, tiers
from ..kernels.moves import cast, pick
from ..letters import only, without
from ..plan import memo
from ..plan.entries import Entries
from ..plan.matrices import is_compressible
from ..plan.products import AsMatrices
from .operands import arranged, entries, from_values, gather, scattered, values
from .planned import composite, rule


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
        return Factor(host.xp().einsum(f"{letters}->{wanted}", array), wanted)
    found = entries(array)
    for axis, letter in enumerate(letters):
        if letters.index(letter) != axis:
            found = found.select(found.coords[axis] == found.coords[letters.index(letter)])
    return _collected(array, found, letters, wanted)


def _collected(x: Any, found: Entries, letters: str, wanted: str) -> Factor:
    """Entries of ``x``, summed over the axes that are not wanted."""
    kept = found.transpose(_axes(letters, wanted))
    return Factor(arranged(x, kept.arrange()) if wanted else scattered(x, kept), wanted)


def _matrix_pair(a: SparseArray, b: SparseArray) -> SparseArray:
    (left, left_leaf), (right, right_leaf) = a._upright(), b._upright()
    visits = memo.visits(left, (products.product_pattern, right.serial))
    pattern = memo.recall(left, visits, lambda: products.product_pattern(left, right))
    return SparseArray._new(
        pattern, products.multiply_pair((left, right, pattern), left_leaf, right_leaf)
    )


def _pairwise(a: Factor, b: Factor, wanted: str) -> Factor:
    """List every scalar product. They are no more than the entries of an operand or the result."""
    shared, own = only(a.letters, b.letters), without(b.letters, a.letters)
    left, right = entries(a.array), entries(b.array)
    i, j = join(left.keys(_axes(a.letters, shared)), right.keys(_axes(b.letters, shared)))
    left, right = left.select(i), right.select(j).transpose(_axes(b.letters, own))
    found = Entries.of([*left.coords, *right.coords], left.shape + right.shape, len(i))
    return _collected(gather(a.array, i) * gather(b.array, j), found, a.letters + own, wanted)


def _sparse_sparse(a: Factor, b: Factor, wanted: str) -> Factor:
    shared = only(a.letters, b.letters)
    rows, columns = without(a.letters, shared), without(b.letters, shared)
    batch, inner = only(shared, wanted), without(shared, wanted)
    if not (rows and columns and inner):
        return _pairwise(a, b, wanted)
    if all(not x.array._batch and is_compressible(x.array._pattern) for x in (a, b)):
        if wanted != rows + columns:
            a, b, rows, columns = b, a, columns, rows
        left, right = _reduced(a, rows + inner), _reduced(b, inner + columns)
        return Factor(_matrix_pair(left.array, right.array), wanted)
    a_axes, b_axes = (
        [_axes(x.letters, letters) for letters in (batch, own, inner)]
        for x, own in ((a, rows), (b, columns))
    )
    plan = AsMatrices(entries(a.array), entries(b.array), a_axes, b_axes)
    result = _matrix_pair(arranged(a.array, plan.left), arranged(b.array, plan.right))
    order = _axes(batch + rows + columns, wanted)
    return Factor(arranged(result, plan.unfold(result._pattern, order)), wanted)


def _scaled_entries(a: Factor, dense: Any, shared: str, own: str, wanted: str) -> Factor:
    """Each entry times the slice of a dense factor that it meets."""
    found, own_shape = entries(a.array), dense.shape[len(shared) :]
    coords = [found.coords[axis] for axis in _axes(a.letters, shared)]
    met = (pick(dense, coords) if shared else dense[None]).reshape(
        found.nnz if shared else 1, math.prod(own_shape)
    )
    terms = values(a.array)[:, None] * met
    if not wanted:
        return Factor(terms.sum(dtype=dense.dtype), "")
    coords = [c.repeat(met.shape[1]) for c in found.coords]
    coords += [numpy.tile(c, found.nnz) for c in every_position(own_shape)]
    found = Entries.of(coords, found.shape + own_shape, terms.size)
    return _collected(terms, found, a.letters + own, wanted)


def _matrix_product(a: Factor, dense: Any, shared: str, own: str, kept: str) -> Factor:
    """Treat the sparse factor as a matrix from its shared axes to its kept ones."""
    matrix, own_shape = a.array, dense.shape[len(shared) :]
    kept_shape = tuple(matrix.shape[axis] for axis in _axes(a.letters, kept))
    shape = math.prod(kept_shape), math.prod(dense.shape[: len(shared)])
    is_matrix = len(kept) == len(shared) == 1 and matrix.ndim == 2 and not matrix._batch
    if not is_matrix:
        found = entries(matrix)
        coords = [found.keys(_axes(a.letters, letters)) for letters in (kept, shared)]
        matrix = arranged(matrix, found._replace(shape=shape, coords=coords).arrange())
    columns = dense.reshape(shape[1], math.prod(own_shape))
    pattern, leaf = matrix._upright()
    result = products.multiply(pattern, leaf, columns, is_matrix and a.letters == shared + kept)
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
            math.prod(sizes[k] for k in without(f.letters, a.letters))
            if only(f.letters, a.letters) or not f.letters
            else math.inf
            for f in factors
        ]
        b = factors.pop(growth.index(min(growth)))
        needed = output + "".join(factor.letters for factor in factors)
        a = _reduced(a, only(a.letters, needed + b.letters))
        b = _reduced(b, only(b.letters, needed + a.letters))
        a, b = (a, b) if is_sparse(a.array) else (b, a)
        wanted = only(a.letters + b.letters, needed) if factors else output
        if not is_sparse(a.array):
            factors += [a, b]  # it summed to a scalar
            continue
        if is_sparse(b.array):
            factors.insert(0, _sparse_sparse(a, b, wanted))
            continue
        shared, own = only(a.letters, b.letters), without(b.letters, a.letters)
        dense, kept = _reduced(b, shared + own).array, only(a.letters, wanted)
        sums_sparse_axis = only(without(shared, wanted), sparse_letters)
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
        how = (
            {"optimize": len(factors) > 1}
            if host.is_running()
            else {"precision": call.options.precision}
        )
        return host.xp().einsum(f"{subscripts}->{output}", *(f.array for f in factors), **how)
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
        rest = [Factor(x, without(f.letters, letter)) for x, f in zip(arrays, factors, strict=True)]
        return _over_batch(call, rest, output[1:], sizes)

    in_axes = [f.letters.index(letter) if letter in f.letters else None for f in factors]
    arrays = [factor.array for factor in factors]
    if not host.is_running():
        return jax.vmap(one, tuple(in_axes))(*arrays)
    count = sizes[letter]
    items = [_items(x, axis, count) for x, axis in zip(arrays, in_axes, strict=True)]
    results = list(map(one, *items))
    if not is_sparse(results[0]):
        return numpy.stack(results)[:count]
    return from_values(
        results[0]._pattern, numpy.stack([leaves.unpack(*x._upright()) for x in results])[:count]
    )


def _items(x: Any, axis: int | None, count: int) -> list[Any]:
    """The slices along an axis, on the host. For none, one of zeros, to show the result's form."""
    if axis is None:
        return [x] * max(count, 1)
    stacked = leaves.unpack(*x._upright()) if is_sparse(x) else numpy.moveaxis(x, axis, 0)
    items = list(stacked) or [numpy.zeros(stacked.shape[1:], stacked.dtype)]
    return [from_values(x._pattern, item) for item in items] if is_sparse(x) else items


def _as_dtype(x: Any, dtype: DTypeLike) -> Any:
    if not is_sparse(x):
        return cast(host.read(x), dtype)
    return x if x.dtype == dtype else x.astype(dtype)


def _as_einsum(call: Call) -> Any:
    product = extend.as_einsum(call)
    if product is None:
        return NotImplemented
    operands = [_as_dtype(x, product.accumulator) for x in product.operands]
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
    return _as_dtype(result, product.result.dtype)


# The host's products are nearly as quick as a program's, at any size.
_einsum = composite(_as_einsum, tiers.products_on_host)


def _fits_beside(call: Call, x: Any, axis: int, length: int) -> bool:
    is_dense = isinstance(x, jax.Array | numpy.ndarray) and x.ndim in (1, 2)
    return is_dense and x.shape[axis] == length and call.uses_only("precision")


@rule(*extend.PRODUCTS, note="sparse, unless a sparse axis is summed against a dense operand.")
def product(call: Call) -> Any:
    if call.name in ("matmul", "dot"):  # a transpose that has not been moved need not be
        a, b = call.operands
        if is_sparse(a) and a._state.is_transposed and _fits_beside(call, b, 0, a.shape[1]):
            if b.ndim == 1 and not call.kwargs:
                return call.func(b, a._flipped())
            return np.tensordot(a._flipped(), b, (0, 0), precision=call.options.precision)
        if is_sparse(b) and b._state.is_transposed and _fits_beside(call, a, -1, b.shape[0]):
            return np.tensordot(a, b._flipped(), (-1, 1), precision=call.options.precision)
    return _einsum(call)


@rule("convolve", "correlate", note="stays sparse.")
@composite
def convolve(call: Call) -> Any:
    if not call.uses_only("mode", "precision", "preferred_element_type"):
        return NotImplemented
    result, (a, v) = call.abstract(), map(entries, call.operands)
    (m,), (n,) = a.shape, v.shape
    is_correlation = call.name == "correlate"
    if is_correlation:
        v = v.moved(0, n - 1 - v.coords[0], n)
    # "same" is centred on the longer operand, and a swapped correlation rounds the other way.
    extra = m + n - 1 - result.shape[0]
    start = (extra + (is_correlation and m < n)) // 2
    i, j = numpy.indices((a.nnz, v.nnz)).reshape(2, -1)
    position = a.coords[0][i] + v.coords[0][j] - start
    inside = (position >= 0) & (position < result.shape[0])
    wide = accumulator(result.dtype)
    left, right = (
        cast(gather(x, k[inside]), wide) for x, k in zip(call.operands, (i, j), strict=True)
    )
    terms = left * (right.conj() if is_correlation else right)
    found = Entries.of([position[inside]], result.shape, len(terms))
    return arranged(terms, found.arrange()).astype(result.dtype)


@rule("linalg.matrix_power", note="stays sparse, unless the power is negative.")
@composite
def matrix_power(call: Call) -> Any:
    if call.options.n != 0:
        return extend.derived(call)
    result = call.abstract()
    return np.broadcast_to(eye(result.shape[-1], dtype=result.dtype), result.shape)


extend.derive(SparseArray, "einsum", wrap=composite)
