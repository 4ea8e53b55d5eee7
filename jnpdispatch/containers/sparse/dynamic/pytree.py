"""What JAX, the dispatch table and ``np.save`` need to know of a ``DynamicArray``."""

import functools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy

from jnpdispatch import extend

from ..array import SparseArray, from_coo
from ..assembly import as_values, check_indices, placement
from ..coordinates import Coords, Shape, linearize
from ..interop.foreign import BCOO, BCSR, SCIPY
from ..kernels import host, moves
from . import assembly
from . import slots as kernels
from .array import DynamicArray, _unpickle, as_dynamic, has_traced_indices
from .failures import spreading
from .slots import Slots

_LEAVES = ("values", "rows", "columns", "nnz")
Rule = Callable[[extend.Call], Any]


def _flatten(x: DynamicArray) -> tuple[tuple[Any, ...], Shape]:
    slots, values = x._settled()
    return (values, *slots.listing), (*slots.shape, x._capacity)


def _restore(blank: DynamicArray, static: Shape, children: Sequence[Any]) -> None:
    values, rows, columns, count = children
    blank._parts = blank._leaves = Slots(rows, columns, count, static[:2]), values
    blank._capacity = static[2]


def _to_coo(x: DynamicArray) -> Any:
    if has_traced_indices(x):
        return NotImplemented
    (slots, values), leaf = x._unsorted(), (*x._batch, 1, x.capacity)
    rows, columns, count = (numpy.broadcast_to(numpy.asarray(c), leaf) for c in slots.listing)
    used = numpy.flatnonzero(numpy.arange(x.capacity) < count)
    *batch, _, _ = numpy.unravel_index(used, leaf) if used.size else [used] * len(leaf)
    with host.running(placement([values])):
        values = host.xp().broadcast_to(host.read(values), leaf).ravel()
        values = host.as_result(moves.take(values, used))
    return values, [*batch, rows.ravel()[used], columns.ravel()[used]], x.shape


def _from_coo(values: Any, coords: Coords, shape: Shape) -> Any:
    """What is no matrix becomes a ``SparseArray``, which every rule takes too."""
    x = from_coo(values, coords, shape)
    return as_dynamic(x, "extend.convert") if x.ndim >= 2 else x


def _from_state(state: dict[str, Any]) -> DynamicArray:
    who, shape = "np.load", extend.checked_shape(state["shape"], "np.load")
    values, rows, columns, nnz = (numpy.asarray(state[name]) for name in _LEAVES)
    assembly.check_matrix(shape, who)
    if not (
        values.ndim
        and values.shape == rows.shape == columns.shape == (*nnz.shape, values.shape[-1])
    ):
        raise ValueError("its arrays have different shapes")
    if {x.dtype for x in (rows, columns, nnz)} != {numpy.dtype("int32")}:
        raise ValueError("its indices are not int32")
    if ((nnz < 0) | (nnz > values.shape[-1])).any():
        raise ValueError("it has more entries than slots")
    used = numpy.arange(values.shape[-1]) < nnz[..., None]
    check_indices([rows[used], columns[used]], shape, who)
    keys = linearize([rows, columns], shape, 0)
    if (used[..., 1:] & (keys[..., 1:] <= keys[..., :-1])).any():
        raise ValueError("its entries are out of order")
    return _unpickle(DynamicArray, shape, as_values(values, who), rows, columns, nnz)


def rule(*functions: Any, **options: Any) -> Callable[[Rule], Rule]:
    """``extend.rule`` for a ``DynamicArray``, whose results show an operand's failure."""

    def register(answer: Rule) -> Rule:
        @functools.wraps(answer)
        def guarded(call: extend.Call) -> Any:
            def run(*operands: Any) -> Any:
                is_same = all(map(operator.is_, operands, call.operands))
                return answer(call if is_same else call.with_operands(operands))

            return spreading(DynamicArray, run, *call.operands)

        extend.rule(DynamicArray, *functions, **options)(guarded)
        return answer

    return register


extend.pytree(
    DynamicArray,
    flatten=_flatten,
    restore=_restore,
    key=lambda i: jax.tree_util.GetAttrKey(_LEAVES[i]),
    meaning=lambda static: json.dumps(static).encode(),
    from_bytes=lambda data: tuple(json.loads(data)),
    rank=lambda _: 2,
)
extend.container(
    DynamicArray,
    materialize=functools.partial(
        spreading, DynamicArray, lambda x: kernels.to_dense(*x._unsorted())
    ),
    to_coo=_to_coo,
    from_coo=_from_coo,
    outranks=[SparseArray, BCOO, BCSR, *SCIPY],
)
extend.serializable(
    DynamicArray,
    "DynamicArray",
    to_state=lambda x: {
        "shape": x.shape[-2:],
        **dict(zip(_LEAVES, (x.values, *x.coords, x.nnz), strict=True)),
    },
    from_state=_from_state,
    errors=(LookupError, TypeError, ValueError, OverflowError),
)
