"""``scipy.sparse`` matrices, ``BCOO`` and ``BCSR`` as operands.

They are registered by name, since importing their modules takes about a second.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .. import vanishing
from ..array import SparseArray, is_sparse, to_coo
from ..assembly import is_host_scalar
from ..kernels import products
from . import bcoo
from .convert import asarray, is_bcoo_or_bcsr

BCOO, BCSR = "jax.experimental.sparse.BCOO", "jax.experimental.sparse.BCSR"
SCIPY = ("scipy.sparse.sparray", "scipy.sparse.spmatrix")

# What jax.experimental.sparse gets right on canonical input.
_NATIVE = (
    "add",
    "subtract",
    "multiply",
    "divide",
    "matmul",
    "dot",
    "tensordot",
    "einsum",
    "vdot",
    "inner",
    "outer",
    "sum",
    "transpose",
    "matrix_transpose",
    "swapaxes",
    "moveaxis",
    "reshape",
    "ravel",
    "squeeze",
    "expand_dims",
    "broadcast_to",
    "concatenate",
    "stack",
    "hstack",
    "vstack",
    "flip",
    "getitem",
)
_LINEAR = frozenset(_NATIVE) - {"multiply", "divide", "getitem"}
# How sparsify says that it lacks a case. The arguments have been checked by then.
_UNSUPPORTED = (
    AssertionError,
    AttributeError,
    NotImplementedError,
    OverflowError,
    TypeError,
    ValueError,
)


def _is_bcoo(x: object) -> bool:
    from jax.experimental import sparse

    return isinstance(x, sparse.BCOO)


def _maps_values(call: Call) -> bool:
    """Whether the call is elementwise on one BCOO, and keeps its zeros."""
    others = [x for x in call.operands if not _is_bcoo(x)]
    if call.family is not extend.ELEMENTWISE or len(others) + 1 != len(call.operands):
        return False
    if extend.ZERO_PRESERVING_UNARY in call.traits:
        return True
    if call.name not in ("multiply", "power") or not all(map(is_host_scalar, others)):
        return False
    return call.name == "multiply" or (_is_bcoo(call.operands[0]) and others[0].real > 0)


def _mapped(call: Call) -> Any:
    x = bcoo.canonical(next(filter(_is_bcoo, call.operands)))
    return bcoo.with_data(x, call.map(lambda _: x.data))


def _sparsified(call: Call) -> Any:
    from jax.experimental import sparse

    if call.name not in _NATIVE or (call.name == "divide" and _is_bcoo(call.operands[1])):
        return NotImplemented
    if call.abstract().dtype == bool:
        return NotImplemented

    def run(matrices: list[Any]) -> Any:
        inner = call.with_operands(matrices.pop(0) if _is_bcoo(x) else x for x in call.operands)
        return call.original(*inner.args, **inner.kwargs)

    matrices = [bcoo.canonical(x, call.name in _LINEAR) for x in call.operands if _is_bcoo(x)]
    try:
        answer = sparse.sparsify(run)(matrices)
    except _UNSUPPORTED:
        return NotImplemented
    if not answer.shape:
        return jnp.asarray(bcoo.to_dense(answer) if _is_bcoo(answer) else answer)
    return answer


def _on_our_kernels(call: Call) -> Any:
    """A matrix times a dense vector or matrix, which they do more quickly on the CPU."""
    if call.name not in ("matmul", "dot"):
        return NotImplemented
    is_left = is_bcoo_or_bcsr(call.operands[0])
    matrix, x = call.operands if is_left else call.operands[::-1]
    is_plain = matrix.ndim == matrix.n_sparse == 2 and not extend.is_container(x)
    if not (is_plain and np.ndim(x) in (1, 2) and call.uses_only("precision")):
        return NotImplemented
    dtype = call.abstract().dtype
    is_native = isinstance(matrix.nse, int) and products.uses_native(
        dtype, matrix.nse, *matrix.shape
    )
    if not is_native or jax.default_backend() != "cpu":
        return NotImplemented
    return _times_dense(matrix, x, dtype, not is_left)


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _times_dense(matrix: Any, x: Any, dtype: Any, transposed: bool) -> Any:
    columns = (x[:, None] if x.ndim == 1 else x.T if transposed else x).astype(dtype)
    values = matrix.data[None].astype(dtype)
    y = products.multiply_listed(matrix.shape, bcoo.listing(matrix), values, columns, transposed)
    return y[:, 0] if x.ndim == 1 else y.T if transposed else y


def natively(call: Call) -> Any:
    if (product := _on_our_kernels(call)) is not NotImplemented:
        return product
    if not any(map(is_sparse, call.operands)):
        return _mapped(call) if _maps_values(call) else _sparsified(call)
    # A numerator must be made dense with its divisor: over a dense one it would stay sparse.
    needs_one_type = call.name in _NATIVE or vanishing.divides_by_gaps(call)
    if needs_one_type and any(_is_bcoo(x) and bcoo.is_traced(x) for x in call.operands):
        return call.apply(x.to_bcoo() if is_sparse(x) else x for x in call.operands)
    return NotImplemented


def bcoo_as_sparse_array(call: Call) -> Any:
    is_traced = any(_is_bcoo(x) and bcoo.is_traced(x) for x in call.operands)
    return NotImplemented if is_traced else as_sparse_array(call)


def as_sparse_array(call: Call) -> Any:
    return NotImplemented if call.has_default else call.map(asarray)


def as_bcoo(call: Call) -> Any:
    if call.has_default:
        return NotImplemented
    if (product := _on_our_kernels(call)) is not NotImplemented:
        return product
    return call.map(lambda x: bcoo.canonical(x, is_linear=True))


def _to_coo(x: Any) -> Any:
    is_traced = hasattr(x, "nse") and bcoo.is_traced(x)
    return NotImplemented if is_traced else to_coo(asarray(x))


for _name, _outranked in (BCOO, [SparseArray]), (BCSR, [SparseArray, BCOO]):
    extend.container(_name, materialize=bcoo.to_dense, to_coo=_to_coo, outranks=_outranked)
extend.rule(
    BCOO,
    *_NATIVE,
    extend.ELEMENTWISE,
    note="by ``jax.experimental.sparse`` if it can; else as a SparseArray.",
)(natively)
extend.rule(BCOO, extend.ANY, via=SparseArray, note="It goes through SparseArray.")(
    bcoo_as_sparse_array
)
extend.rule(BCSR, extend.ANY, via=BCOO, note="It goes through BCOO.")(as_bcoo)
for _name in SCIPY:
    extend.container(
        _name, materialize=asarray, to_coo=_to_coo, outranks=[SparseArray, BCOO, BCSR, *SCIPY]
    )
    extend.rule(_name, extend.ANY, via=SparseArray, note="(SciPy) It goes through SparseArray.")(
        as_sparse_array
    )
for _name in (BCOO, BCSR, *SCIPY):
    extend.serializable(
        _name,
        _name.rpartition(".")[2],
        to_state=asarray,
        from_state=asarray,
        errors=(TypeError, ValueError),
    )
