"""Turning a container into a dense array, and the policy that says when that may happen."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy

from .._errors import DensifyError, DensifyWarning, DispatchError, warn_at_caller
from .._options import get_options
from . import table

if TYPE_CHECKING:
    from .call import Call


def to_dense(x: Any) -> jax.Array:
    """Return any container as a ``jax.Array``, whatever the densify policy says.

    A ``jax.Array`` comes back as it is, and a :class:`~jnpdispatch.BlockArray` as its flat vector.
    """
    while (kind := table.kind_of(type(x))) is not None:
        if kind.to_dense is None:
            raise DispatchError(
                f"np.to_dense({type(x).__name__}): this type has no dense form. "
                "Pass materialize= to extend.container to give it one."
            )
        x = kind.to_dense(x)
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def convert(x: Any, cls: type) -> Any:
    """Convert a container towards another type, as step 5 of dispatch does, but explicitly.

    The result is a ``cls`` if ``to_coo`` and ``from_coo`` lead to one, and else a dense array.
    """
    target = table.kind_of(cls)
    while (kind := table.kind_of(type(x))) is not None and not isinstance(x, cls):
        if (
            kind.to_coo
            and target
            and target.from_coo
            and (coo := kind.to_coo(x)) is not NotImplemented
        ):
            return target.from_coo(*coo)
        x = (kind.materialize or to_dense)(x)
    return x


def _knows_its_shape(x: Any) -> bool:
    try:
        # Not hasattr: Operators answers for a missing shape by dispatching.
        return all(object.__getattribute__(x, name) is not None for name in ("shape", "dtype"))
    except AttributeError:
        return False


def _has_dense_form(x: Any) -> bool:
    kind = table.kind_of(type(x))
    return kind is not None and kind.to_dense is not None


def is_self_describing(x: Any) -> bool:
    """Whether ``describe`` can answer for a container without the help of its rules."""
    return _knows_its_shape(x) or _has_dense_form(x)


def describe(x: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of a container's dense form, found without building it."""
    if not _knows_its_shape(x) and _has_dense_form(x):
        described: jax.ShapeDtypeStruct = jax.eval_shape(lambda: to_dense(x))
        return described
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    return jax.ShapeDtypeStruct(x.shape, dtype, weak_type=getattr(x, "weak_type", False))


def _bytes(x: Any) -> int:
    if isinstance(x, jax.Array | numpy.ndarray | jax.ShapeDtypeStruct):
        return int(math.prod(x.shape) * x.dtype.itemsize)
    return 0


def check_limit(call: Call, dense: jax.ShapeDtypeStruct) -> None:
    size, limit = _bytes(dense), get_options()["densify_limit"]
    if size > limit and all(size > _bytes(leaf) for leaf in jax.tree.leaves(call.operands)):
        raise call.error(
            f"this needs a dense array of shape {dense.shape} ({size:,} bytes), and densify_limit "
            f"is {limit:,}. Call np.to_dense if you mean it, or raise the limit with "
            "np.options(densify_limit=...).",
            DensifyError,
        )


def check_policy(call: Call, operand: Any, layer: str) -> None:
    """Raise or warn, before anything is allocated, if an operand should not be made dense."""
    dense = describe(operand)
    check_limit(call, dense)
    policy = get_options()["densify"]
    if layer != "storage" or policy == "allow":
        return
    sizes = [getattr(x, "size", 1) for x in call.operands if not table.is_container(x)]
    if any(size >= math.prod(dense.shape) for size in sizes):
        return
    reason = (
        f"this makes a {type(operand).__name__} of shape {dense.shape} dense. Call np.to_dense "
        "on it first, or use np.options(densify='allow')."
    )
    if policy == "raise":
        raise call.error(reason, DensifyError)
    warn_at_caller(DensifyWarning(f"{call}: {reason}"))
