"""``scipy.sparse`` matrices, ``BCOO`` and ``BCSR`` as operands.

They are registered by name, since importing their modules takes about a second.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jnpdispatch import extend
from jnpdispatch.extend import Call

from .array import SparseArray
from .construct import asarray
from .elementwise import is_host_scalar, is_sparse

BCOO, BCSR = "jax.experimental.sparse.BCOO", "jax.experimental.sparse.BCSR"
SCIPY = ("scipy.sparse.sparray", "scipy.sparse.spmatrix")

# What jax.experimental.sparse gets right, once duplicates are summed.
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


def _is_bcoo(x: Any) -> bool:
    from jax.experimental import sparse

    return isinstance(x, sparse.BCOO)


def _todense(x: Any) -> Any:
    x = x.to_bcoo() if hasattr(x, "to_bcoo") else x
    return (
        _with_data(x, x.data.astype(jnp.int32)).todense() != 0 if x.dtype == bool else x.todense()
    )


def _with_data(x: Any, data: Any) -> Any:
    return type(x)(
        (data, x.indices),
        shape=x.shape,
        indices_sorted=x.indices_sorted,
        unique_indices=x.unique_indices,
    )


def _canonical(x: Any) -> Any:
    """Without duplicates, and with zeros for padding, so that the values can be mapped."""
    if x.dtype == bool:
        return _with_data(
            summed := _canonical(_with_data(x, x.data.astype(jnp.int32))), summed.data != 0
        )
    return x if x.unique_indices else x.sum_duplicates(nse=x.nse, remove_zeros=False)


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


def _native(call: Call) -> Any:
    from jax.experimental import sparse

    if _maps_values(call):
        x = _canonical(next(filter(_is_bcoo, call.operands)))
        return _with_data(x, call.map(lambda _: x.data))
    if call.name not in _NATIVE or (call.name == "divide" and _is_bcoo(call.operands[1])):
        return NotImplemented
    result = call.abstract()
    if result.dtype == bool:
        return NotImplemented

    def run(matrices: list[Any]) -> Any:
        inner = call.with_operands(matrices.pop(0) if _is_bcoo(x) else x for x in call.operands)
        return call.original(*inner.args, **inner.kwargs)

    matrices = [x if call.name in _LINEAR else _canonical(x) for x in call.operands if _is_bcoo(x)]
    try:
        answer = sparse.sparsify(run)(matrices)
    except (AttributeError, NotImplementedError, OverflowError, TypeError, ValueError):
        return (
            NotImplemented  # the arguments are valid, so it lacks this case, and says so variously
        )
    return answer if answer.shape else jnp.asarray(_todense(answer) if _is_bcoo(answer) else answer)


def on_bcoo(call: Call) -> Any:
    if call.has_default:
        return NotImplemented
    is_traced = any(_is_bcoo(x) and isinstance(x.indices, jax.core.Tracer) for x in call.operands)
    if not any(map(is_sparse, call.operands)):
        if (answer := _native(call)) is not NotImplemented:
            return answer
    elif is_traced and call.name in _NATIVE:
        return call.apply(x.to_bcoo() if is_sparse(x) else x for x in call.operands)
    return NotImplemented if is_traced else call.map(asarray)


def on_bcsr(call: Call) -> Any:
    return NotImplemented if call.has_default else call.map(lambda x: x.to_bcoo())


def on_scipy(call: Call) -> Any:
    return NotImplemented if call.has_default else call.map(asarray)


extend.container(BCOO, materialize=_todense, outranks=[SparseArray])
extend.container(BCSR, materialize=_todense, outranks=[SparseArray, BCOO])
extend.rule(
    BCOO, extend.ANY, note="by ``jax.experimental.sparse`` if it can; else as a SparseArray."
)(on_bcoo)
extend.rule(BCSR, extend.ANY, note="as a BCOO.")(on_bcsr)
for _name in SCIPY:
    extend.container(_name, materialize=asarray, outranks=[SparseArray, BCOO, BCSR, *SCIPY])
    extend.rule(_name, extend.ANY, note="(SciPy) as a SparseArray.")(on_scipy)
for _name in (BCOO, BCSR, *SCIPY):
    extend.serializable(_name, _name.rpartition(".")[2], to_state=asarray, from_state=asarray)
