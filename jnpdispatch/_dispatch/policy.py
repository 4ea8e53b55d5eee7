"""The policy that says when a container may be made dense implicitly."""

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy

from .._errors import DensifyError, DensifyWarning, DispatchError, warn_at_caller, with_origin
from .._options import get_options
from . import table
from .densify import describe, to_dense

# If set, it is told of each container that is made dense, in place of any warning.
witness = contextvars.ContextVar[Callable[[object], None] | None]("witness", default=None)


def _bytes(x: object) -> int:
    if isinstance(x, jax.Array | numpy.ndarray | jax.ShapeDtypeStruct):
        return int(math.prod(x.shape) * x.dtype.itemsize)
    return 0


def _alternative(who: object, operands: Sequence[object]) -> str:
    """A sentence that names the call that would make nothing dense, if a type has declared one."""
    kinds = filter(None, (table.kind_of(type(x)) for x in operands))
    advice = dict(pair for kind in kinds for pair in kind.alternatives)
    found = advice.get(getattr(who, "name", ""))
    return f" To form no matrix, use {found}." if found else ""


def check_limit(who: object, operands: Sequence[object], dense: jax.ShapeDtypeStruct) -> None:
    size, limit = _bytes(dense), get_options()["densify_limit"]
    if size > limit and all(size > _bytes(leaf) for leaf in jax.tree.leaves(operands)):
        reason = (
            f"this needs a dense array of shape {dense.shape} ({size:,} bytes), and "
            f"densify_limit is {limit:,}. Call np.to_dense if you mean it, or raise the limit "
            "with np.options(densify_limit=...)."
        )
        raise DensifyError(with_origin(f"{who}: {reason}{_alternative(who, operands)}"))


def report(message: str) -> None:
    """Raise, warn or keep quiet about something that is made dense, as the options say."""
    policy = get_options()["densify"]
    if policy == "raise":
        raise DensifyError(with_origin(message))
    if policy != "allow" and witness.get() is None:
        warn_at_caller(DensifyWarning(with_origin(message)))


def check_policy(who: object, operands: Sequence[object], x: object) -> None:
    """Raise or warn, before anything is allocated, if a container should not be made dense.

    Args:
      who: the :class:`Call`, or the function's name, for the message.
      operands: those of the call. Beside a dense one of its size, the container is no concern,
        unless it is a wrapper.
      x: the container.

    Raises:
      DensifyError: if the dense form would pass the limit, or the policy is ``"raise"``.

    Examples:
      >>> A = np.sparse.eye(10**6)
      >>> extend.check_policy("draw", [A], A)
      Traceback (most recent call last):
      jnpdispatch.DensifyError: draw: this needs a dense array of shape (1000000, 1000000) ...
    """
    dense, kind = describe(x), table.kind_of(type(x))
    check_limit(who, operands, dense)
    tell = witness.get()
    is_wrapper = kind is not None and kind.layer == "wrapper"
    is_costly = kind is not None and kind.warns and not _has_dense(operands, dense.size)
    if is_wrapper or is_costly:
        loss = ", and so loses its meaning" if is_wrapper else ""
        report(
            f"{who}: this makes a {type(x).__name__} of shape {dense.shape} dense{loss}. Call "
            f"np.to_dense on it first, or use np.options(densify='allow').{_alternative(who, [x])}"
        )
    if tell is not None:
        tell(x)


def _has_dense(operands: Sequence[object], size: int) -> bool:
    return any(getattr(x, "size", 1) >= size for x in operands if not table.is_container(x))


def convert(x: Any, cls: type, who: str | None = None) -> Any:
    """Convert a container towards another type, as dispatch does when no rule answers.

    Args:
      x: an array or any container.
      cls: the type that is wanted.
      who: your function's name, if the user did not ask for the conversion. The densify policy then
        applies.

    Returns:
      A ``cls`` if ``to_coo`` and ``from_coo`` lead to one, and else a dense array.

    Raises:
      DispatchError: if ``x`` has no dense form, or the policy forbids making it.

    Examples:
      >>> extend.convert(np.lazy.eye(3), np.SparseArray)
      SparseArray(float32[3,3], nnz=3)
    """
    target = table.kind_of(cls)
    while (kind := table.kind_of(type(x))) is not None and not isinstance(x, cls):
        if target and target.from_coo and (coo := to_coo(x)) is not NotImplemented:
            return target.from_coo(*coo)
        if who is not None:
            if kind.materialize is None:
                remedy = kind.remedy or "Call np.to_dense on it first."
                raise DispatchError(f"{who} does not take a {type(x).__name__} here. {remedy}")
            check_policy(who, [x], x)
        x = (kind.materialize or to_dense)(x)
    return x


def find_wrapper(x: object) -> object | None:
    """The first container of the ``wrapper`` layer that ``x`` is or holds, or else None.

    Args:
      x: any value. Collections, such as a ``BlockArray``, are searched.

    Returns:
      That container, or None.

    Examples:
      >>> print(np.extend.find_wrapper(np.blockarray([np.sparse.eye(2)])))
      None
    """

    def layer(value: object) -> str | None:
        kind = table.kind_of(type(value))
        return kind.layer if kind else None

    if layer(x) != "collection":
        return x if layer(x) == "wrapper" else None
    inner = jax.tree.leaves(x, lambda value: layer(value) not in (None, "collection"))
    return next((value for value in inner if layer(value) == "wrapper"), None)


def values_of(x: Any, who: str) -> jax.Array:
    """The dense form, for a function that needs one. A wrapper must allow that to be implicit.

    Args:
      x: an array or any container.
      who: the function's name, for a message.

    Returns:
      A ``jax.Array``.

    Raises:
      DispatchError: if ``x`` is or holds a wrapper that may not be made dense implicitly.

    Examples:
      >>> print(np.extend.values_of(np.sparse.eye(1), "f"))
      [[1.]]
    """
    return to_dense(x if find_wrapper(x) is None else convert(x, jax.Array, who))


def to_coo(x: object) -> Any:
    """List a container's entries, by the ``to_coo`` that its type was declared with.

    Args:
      x: any value.

    Returns:
      ``(values, coords, shape)``, or ``NotImplemented`` if it has no such list.

    Examples:
      >>> values, (rows, columns), shape = extend.to_coo(np.sparse.eye(3, k=1))
      >>> print(values, rows, columns, shape)
      [1. 1.] [0 1] [1 2] (3, 3)
    """
    kind = table.kind_of(type(x))
    return kind.to_coo(x) if kind and kind.to_coo else NotImplemented
