"""Functions written in terms of a few others, so that a type needs rules only for those."""

import collections
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_tuple

from .._dispatch import table
from .._dispatch.call import Call
from .._dispatch.register import add_rule, as_targets, default
from .._errors import RegistrationError
from .._namespace.mirrored import getitem, np
from . import grids, norms

Handler = Callable[[Call], Any]

_HANDLERS: dict[str, Handler] = {}
_FOLLOWERS: dict[str, list[str]] = collections.defaultdict(list)  # by base


def _through(bases: str, names: str) -> Callable[[Handler], Handler]:
    def record(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(names.split(), handler))
        for base in bases.split():
            _FOLLOWERS[base] += names.split()
        return handler

    return record


def derived(call: Call) -> Any:
    """Answer a call through simpler functions, as :func:`derive` does, or ``NotImplemented``."""
    return _HANDLERS[call.name](call) if call.name in _HANDLERS else NotImplemented


def derive(
    cls: table.TypeRef, /, *bases: Any, wrap: Callable[[Handler], Handler] | None = None
) -> None:
    """Give a type every function that can be written with some that it already has.

    Functions for which the type has its own rule keep it.

    Args:
      cls: a container type, or its dotted name.
      bases: any of ``np.transpose``, ``np.reshape``, ``np.broadcast_to``, ``np.concatenate``,
        ``np.diagonal``, ``np.sum``, ``np.subtract``, ``np.matmul``, ``np.einsum`` and
        ``extend.getitem``.
      wrap: applied to the rule before it is registered, such as :func:`compiled`.
    """
    handler = wrap(derived) if wrap else derived
    for base in as_targets(bases):
        if base not in _FOLLOWERS:
            known = ", ".join(sorted(_FOLLOWERS))
            raise RegistrationError(f"Nothing derives from {base}. Choose from {known}.")
        names = [name for name in _FOLLOWERS[str(base)] if (cls, name) not in table.current.rules]
        if names:
            add_rule(cls, names, table.Rule(handler, f"goes through ``{base}``."))


def _along(x: Any, axis: int, index: Any) -> Any:
    return getitem(x, (slice(None),) * axis + (index,))


@_through("transpose", "swapaxes moveaxis rollaxis matrix_transpose")
def _permute(call: Call) -> Any:
    (x,) = call.operands

    def move(probe: Any) -> Any:
        return call.apply([probe])

    # Each axis of the probe has its own number as its length.
    probe = jax.ShapeDtypeStruct(tuple(range(np.ndim(x))), bool)
    return np.transpose(x, jax.eval_shape(move, probe).shape)


@_through("reshape", "ravel squeeze expand_dims")
def _reshape(call: Call) -> Any:
    if not call.uses_only("axis", "order"):
        return NotImplemented
    return np.reshape(call.operands[0], call.abstract().shape, order=call.get("order", "C"))


@_through("reshape", "atleast_1d atleast_2d atleast_3d")
def _at_least(call: Call) -> Any:
    if len(call.args) > 1:
        return [call.func(x) for x in call.args]
    return np.reshape(call.args[0], call.abstract().shape)


@_through("getitem", "flip fliplr flipud")
def _flip(call: Call) -> Any:
    ndim = call.abstract().ndim
    axis = {"fliplr": 1, "flipud": 0}.get(call.name, call.options.axis)
    axes = range(ndim) if axis is None else normalize_axis_tuple(axis, ndim)
    steps = tuple(slice(None, None, -1 if i in axes else 1) for i in range(ndim))
    return getitem(call.operands[0], steps)


@_through("getitem", "rot90")
def _rotate(call: Call) -> Any:
    call.abstract()
    (x,), (first, second) = call.operands, call.options.axes
    for _ in range(call.options.k % 4):
        x = np.swapaxes(np.flip(x, second), first, second)
    return x


@_through("getitem", "split array_split hsplit vsplit dsplit")
def _split(call: Call) -> Any:
    x, pieces = call.operands[0], call.abstract()
    ndim = np.ndim(x)
    fixed = {"hsplit": min(1, ndim - 1), "vsplit": 0, "dsplit": 2}
    axis = fixed[call.name] if call.name in fixed else call.options.one_axis(ndim)
    ends = itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0)
    return [_along(x, axis, slice(*bounds)) for bounds in itertools.pairwise(ends)]


@_through("getitem", "unstack")
def _unstack(call: Call) -> Any:
    (x,) = call.operands
    axis = call.options.one_axis(np.ndim(x))
    return tuple(_along(x, axis, i) for i in range(np.shape(x)[axis]))


@_through("subtract", "diff")
def _diff(call: Call) -> Any:
    result, x = call.abstract(), call.operands[0]
    if call.options.n == 0:
        return x
    axis = call.options.one_axis(result.ndim)
    edge = tuple(1 if i == axis else n for i, n in enumerate(result.shape))
    parts = [part for part in (call.options.prepend, x, call.options.append) if part is not None]
    if len(parts) > 1:
        x = np.concatenate([p if np.ndim(p) else np.broadcast_to(p, edge) for p in parts], axis)
    difference = np.not_equal if result.dtype == bool else np.subtract
    for _ in range(call.options.n):
        x = difference(_along(x, axis, slice(1, None)), _along(x, axis, slice(None, -1)))
    return x


@_through("broadcast_to", "broadcast_arrays")
def _broadcast_all(call: Call) -> Any:
    shape = jnp.broadcast_shapes(*map(np.shape, call.args))
    return [np.broadcast_to(x, shape) for x in call.args]


@_through("concatenate", "stack hstack vstack dstack column_stack")
def _stack(call: Call) -> Any:
    given = call.get(call.operand_names[0])
    if table.is_container(given) or not call.uses_only("axis", "dtype"):
        return NotImplemented
    result = call.abstract()
    if call.name == "stack":
        axis = call.options.one_axis(result.ndim)
        parts = [np.expand_dims(x, axis) for x in given]
    elif call.name == "column_stack":
        axis, parts = 1, [x if np.ndim(x) > 1 else np.reshape(x, (-1, 1)) for x in given]
    else:
        axis, widen = {
            "hstack": (min(1, result.ndim - 1), np.atleast_1d),
            "vstack": (0, np.atleast_2d),
            "dstack": (2, np.atleast_3d),
        }[call.name]
        parts = [widen(x) for x in given]
    return np.concatenate(parts, axis, dtype=call.options.dtype)


@_through("concatenate", "append")
def _append(call: Call) -> Any:
    return np.concatenate(call.operands, call.options.axis)


_through("concatenate", "block")(grids.assemble)
_through("sum", "linalg.norm linalg.vector_norm linalg.matrix_norm")(norms.norm)


_REDUCTIONS = {
    "add.reduce": (np.sum, ("dtype", "initial")),
    "multiply.reduce": (np.prod, ("dtype", "initial")),
    "maximum.reduce": (np.max, ("initial",)),
    "minimum.reduce": (np.min, ("initial",)),
    "logical_and.reduce": (np.all, ()),
    "logical_or.reduce": (np.any, ()),
}


@_through("sum", " ".join(_REDUCTIONS))
def _as_named_reduction(call: Call) -> Any:
    reduction, accepted = _REDUCTIONS[call.name]
    if not call.uses_only("axis", "keepdims", "where", *accepted):
        return NotImplemented
    given = {name: value for name, value in call.arguments.items() if value is not None}
    return reduction(given.pop("a"), **(given | {"axis": call.options.axis}))


@_through("sum", "average")
def _average(call: Call) -> Any:
    if not call.uses_only("axis", "keepdims"):
        return NotImplemented
    return np.mean(call.operands[0], call.options.axis, keepdims=call.options.keepdims)


@_through("sum", "ptp")
def _range(call: Call) -> Any:
    return np.subtract(np.max(**call.arguments), np.min(**call.arguments))


@_through("diagonal", "linalg.diagonal")
def _last_diagonal(call: Call) -> Any:
    return np.diagonal(call.operands[0], call.options.offset, -2, -1)


@_through("diagonal", "trace linalg.trace")
def _trace(call: Call) -> Any:
    if isinstance(call.options.offset, jax.core.Tracer):
        return NotImplemented
    dtype = call.abstract().dtype
    axes = call.get("axis1", -2), call.get("axis2", -1)
    diagonal = np.diagonal(call.operands[0], int(call.options.offset), *axes)
    return np.astype(np.sum(diagonal, axis=-1, dtype=call.options.dtype), dtype)


@_through("einsum", "kron")
def _kron(call: Call) -> Any:
    shape = call.abstract().shape
    a, b = (np.reshape(x, (1,) * (len(shape) - np.ndim(x)) + np.shape(x)) for x in call.operands)
    left, right = "abcdefghijklm"[: len(shape)], "nopqrstuvwxyz"[: len(shape)]
    interleaved = "".join(map(str.__add__, left, right))
    return np.reshape(np.einsum(f"{left},{right}->{interleaved}", a, b), shape)


_LIKE_MATMUL = "dot matvec vecmat"


@default(*_LIKE_MATMUL.split(), note="goes through ``matmul``.", needs="matmul")
@_through("matmul", _LIKE_MATMUL)
def _as_matmul(call: Call) -> Any:
    a, b = call.operands
    ranks = np.ndim(a), np.ndim(b)
    if not call.uses_only("precision", "preferred_element_type") or not {*ranks} <= {1, 2}:
        return NotImplemented
    call.abstract()
    options = {name: x for name, x in call.kwargs.items() if name not in call.operand_names}
    if call.name == "matvec" and ranks[1] == 2:  # the vectors are rows
        return np.transpose(np.matmul(a, np.transpose(b), **options))
    is_conjugated = call.name == "vecmat" and np.iscomplexobj(a)
    return np.matmul(np.conj(a) if is_conjugated else a, b, **options)


@_through("einsum matmul", "linalg.multi_dot")
def _chain(call: Call) -> Any:
    call.abstract()
    factors = list(call.operands)
    options = {} if call.options.precision is None else {"precision": call.options.precision}
    if np.ndim(factors[0]) > 1:  # from the right, which suits a vector at the end
        product = factors.pop()
        for factor in reversed(factors):
            product = np.matmul(factor, product, **options)
        return product
    product = factors[0]
    for factor in factors[1:]:
        product = np.matmul(product, factor, **options)
    return product


@_through("einsum matmul", "linalg.matrix_power")
def _matrix_power(call: Call) -> Any:
    call.abstract()
    (x,), n = call.operands, call.options.n
    if n < 1:
        return NotImplemented
    product = x
    for bit in range(int(math.log2(n)) - 1, -1, -1):
        product = np.matmul(product, product)
        if n >> bit & 1:
            product = np.matmul(product, x)
    return product
