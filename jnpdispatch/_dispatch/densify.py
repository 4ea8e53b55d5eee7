"""Turning a container into a dense array, and describing its dense form."""

from typing import Any

import jax
import jax.numpy as jnp

from .._errors import DispatchError
from . import table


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


def _knows_its_shape(x: object) -> bool:
    try:
        # Not hasattr: Operators answers for a missing shape by dispatching.
        return all(object.__getattribute__(x, name) is not None for name in ("shape", "dtype"))
    except AttributeError:
        return False


def _has_dense_form(x: object) -> bool:
    kind = table.kind_of(type(x))
    return kind is not None and kind.to_dense is not None


def is_self_describing(x: object) -> bool:
    """Whether ``describe`` can answer for a container without the help of its rules."""
    return _knows_its_shape(x) or _has_dense_form(x)


def describe(x: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of a container's dense form, found without building it."""
    if not _knows_its_shape(x) and _has_dense_form(x):
        described: jax.ShapeDtypeStruct = jax.eval_shape(lambda: to_dense(x))
        return described
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    return jax.ShapeDtypeStruct(x.shape, dtype, weak_type=getattr(x, "weak_type", False))
