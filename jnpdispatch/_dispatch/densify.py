"""Turning a container into a dense array, and describing its dense form."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from .._errors import DispatchError
from . import table
from .abstract import jax_settings


def to_dense(x: Any) -> jax.Array:
    """Convert any container to a ``jax.Array``, whatever the densify policy says.

    Args:
      x: a container, or anything that ``jax.numpy.asarray`` takes.

    Returns:
      The dense form. That of a :class:`~jnpdispatch.BlockArray` is its flat vector, and a
      ``jax.Array`` comes back as it is.

    Raises:
      DispatchError: if the type has no dense form.

    Examples:
      >>> print(np.to_dense(np.sparse.eye(2)))
      [[1. 0.]
       [0. 1.]]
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


def _description_key(x: Any) -> Hashable | None:
    """All that the shape and dtype of a container can depend on, or None if that is unknown."""
    leaves, structure = jax.tree.flatten(x, lambda node: node is not x and table.is_container(node))
    if not all(isinstance(leaf, jax.Array) for leaf in leaves):  # a sparse part may be large
        return None
    return structure, *map(jax.typeof, leaves), *jax_settings()


def _traced_description(x: Any) -> jax.ShapeDtypeStruct:
    """Tracing takes a millisecond, and one call may ask many times, so the answer is kept."""
    key = _description_key(x)
    described: jax.ShapeDtypeStruct | None = table.current.memo.get(key)
    if described is None:
        described = jax.eval_shape(lambda: to_dense(x))
        if key is not None:
            table.current.remember(key, described)
    return described


def describe(x: Any) -> jax.ShapeDtypeStruct:
    """The shape and dtype of a container's dense form, found without building it."""
    if not _knows_its_shape(x) and _has_dense_form(x):
        return _traced_description(x)
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    return jax.ShapeDtypeStruct(x.shape, dtype, weak_type=getattr(x, "weak_type", False))
