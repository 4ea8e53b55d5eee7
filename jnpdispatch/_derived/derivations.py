"""Functions written in terms of a few others, so that a type needs rules only for those.

Lifting finds most such routes by itself, from JAX's own definitions. Only those are written out
here for which JAX's steps would densify, would lead back to the function, or would not be safe for
a wrapper.
"""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import jax

from .._dispatch import table
from .._dispatch.call import Call
from .._dispatch.register import add_rule, as_targets
from .._errors import RegistrationError
from .._namespace.mirrored import getitem, np
from . import grids, norms

Handler = Callable[[Call], Any]

_HANDLERS: dict[str, Handler] = {}
_FOLLOWERS: dict[str, list[str]] = collections.defaultdict(list)  # by base


def _follow(bases: str, names: str) -> None:
    for base in bases.split():
        _FOLLOWERS[base] += names.split()


def _through(bases: str, names: str) -> Callable[[Handler], Handler]:
    def record(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(names.split(), handler))
        _follow(bases, names)
        return handler

    return record


# These are lifted. Deriving them matters to a type whose rule for ANY would otherwise get them.
_follow("transpose", "swapaxes moveaxis rollaxis matrix_transpose")
_follow("reshape", "atleast_1d atleast_2d atleast_3d")
_follow("getitem", "fliplr flipud rot90")
_follow("broadcast_to", "broadcast_arrays")
_follow("concatenate", "append")
_follow("matmul", "dot matvec vecmat")
_follow("einsum matmul", "linalg.matrix_power")


def derived(call: Call) -> Any:
    """Answer a call through simpler functions, as the rules that :func:`derive` registers do.

    Args:
      call: the call that a rule has got.

    Returns:
      The result, or ``NotImplemented`` if the function cannot be derived.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> @extend.rule(Ones, np.average)
      ... def average(call):
      ...     return extend.derived(call)  # through np.mean
      >>> @extend.rule(Ones, np.mean)
      ... def mean(call):
      ...     return 1.0
      >>> np.average(Ones())
      1.0
    """
    if call.name in _HANDLERS:
        return _HANDLERS[call.name](call)
    is_follower = any(call.name in names for names in _FOLLOWERS.values())
    return table.lifting.run(call) if is_follower and table.lifting else NotImplemented


def derive(
    cls: table.TypeRef, /, *bases: Any, wrap: Callable[[Handler], Handler] | None = None
) -> None:
    """Give a type every function that can be written with some that it already has.

    Dispatch finds many of these by itself, by lifting. Deriving adds those that it cannot, such as
    the norms of a wrapper, and puts them before the type's rules for traits, families and ``ANY``.
    Functions for which the type has its own rule keep it.

    Args:
      cls: a container type, or its dotted name.
      bases: any of ``np.transpose``, ``np.reshape``, ``np.broadcast_to``, ``np.concatenate``,
        ``np.diagonal``, ``np.sum``, ``np.subtract``, ``np.matmul``, ``np.einsum`` and
        ``extend.getitem``.
      wrap: applied to the rule before it is registered, such as :func:`compiled`.

    Raises:
      RegistrationError: if nothing derives from a base. Nothing is then registered.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> extend.derive(Ones, np.sum)
      >>> extend.has_rule(Ones(), "linalg.norm")
      True
    """
    names = as_targets(bases)
    if unknown := [name for name in names if name not in _FOLLOWERS]:
        known = ", ".join(sorted(_FOLLOWERS))
        raise RegistrationError(f"Nothing derives from {unknown[0]}. Choose from {known}.")
    handler = wrap(derived) if wrap else derived
    for base in names:
        new = [name for name in _FOLLOWERS[str(base)] if (cls, name) not in table.current.rules]
        if new:
            add_rule(cls, new, table.Rule(handler, f"goes through ``{base}``."))


def _along(x: Any, axis: int, index: Any) -> Any:
    return getitem(x, (slice(None),) * axis + (index,))


@_through("reshape", "ravel squeeze expand_dims")
def _reshape(call: Call) -> Any:
    if not call.uses_only("axis", "order"):
        return NotImplemented
    return np.reshape(call.operands[0], call.abstract().shape, order=call.get("order", "C"))


@_through("getitem", "flip")
def _flip(call: Call) -> Any:
    ndim = call.abstract().ndim
    axes = call.options.all_axes(ndim)
    steps = tuple(slice(None, None, -1 if i in axes else 1) for i in range(ndim))
    return getitem(call.operands[0], steps)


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


_through("concatenate", "block")(grids.assemble)
_through("sum", "linalg.norm linalg.vector_norm linalg.matrix_norm")(norms.norm)


_REDUCTIONS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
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


@_through("einsum matmul", "linalg.multi_dot")
def _chain(call: Call) -> Any:
    """JAX would order the products by their dense costs, which say nothing of a container's."""
    call.abstract()
    factors = list(call.operands)
    precision = call.options.precision
    options: dict[str, Any] = {} if precision is None else {"precision": precision}
    if np.ndim(factors[0]) > 1:  # from the right, which suits a vector at the end
        product = factors.pop()
        for factor in reversed(factors):
            product = np.matmul(factor, product, **options)
        return product
    product = factors[0]
    for factor in factors[1:]:
        product = np.matmul(product, factor, **options)
    return product
