"""Making a container a pytree that can be exported, and that survives placeholder leaves."""

import contextlib
import functools
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax

from . import flax_state
from .leaves import UnreadableLeaf, check_mapped_axis
from .nodes import NODES, Migration, Node

T = TypeVar("T")


def pytree(
    cls: type[T],
    /,
    *,
    flatten: Callable[[T], tuple[Sequence[Any], Hashable]],
    restore: Callable[[T, Any, Sequence[Any]], None],
    key: Callable[[int], Hashable] = jax.tree_util.FlattenedIndexKey,
    names: Callable[[Any], Sequence[str] | None] = lambda static: None,
    meaning: Callable[[Any], bytes] | None = None,
    to_bytes: Callable[[Any], bytes] = lambda static: json.dumps(static).encode(),
    from_bytes: Callable[[bytes], Hashable] | None = None,
    rank: Callable[[Any], int] | None = None,
    migration: Migration | None = None,
) -> None:
    """Register a class, and each later subclass, with JAX's transforms, ``jax.export`` and flax.

    JAX puts placeholders, such as ``None`` and shardings, in place of leaves. So ``__init__`` is
    not run to rebuild an instance, and where :func:`batch_shape` refuses a leaf, ``repr`` shows
    the static data and the leaves' types instead of raising.

    Args:
      cls: the class.
      flatten: returns an instance's children and its hashable static data.
      restore: ``restore(blank, static, children)`` sets the fields of an empty instance. It must
        not look at the children.
      key: the entry of a key path for a child's position. Checkpoints hold these, so keep them.
      names: from the static data, the children's names for key paths, or None to use ``key``.
      meaning: for static data that decides which array the leaves stand for, as a sparse pattern
        does. It returns bytes that identify that data, and must do so alike in every release. Their
        digest joins each key, so that a checkpoint does not restore into a target with other data.
      to_bytes: serialises the static data for an exported program. By default, as JSON.
      from_bytes: the inverse. Without it, the type cannot be an argument of a serialised export.
      rank: for a type that uses :func:`batch_shape`. From the static data, how many axes its first
        leaf has besides batch axes. ``vmap`` over a marker is then refused for a batch of one too.
      migration: for a type whose leaves have changed since instances were stored. flax's states and
        the results of exported programs then open by themselves, and the rest through
        :mod:`jnpdispatch.interop.checkpoints`.

    Examples:
      >>> class Scaled:
      ...     def __init__(self, values, unit):
      ...         self.values, self.unit = values, unit
      >>> def restore(blank, unit, children):
      ...     (blank.values,), blank.unit = children, unit
      >>> extend.pytree(Scaled, flatten=lambda x: ([x.values], x.unit), restore=restore)
      >>> jax.jit(lambda x: x)(Scaled(np.ones(2), "m")).unit
      'm'
    """

    def register(cls: type[T]) -> None:
        allocate: Callable[..., T] = dict.__new__ if issubclass(cls, dict) else object.__new__

        def unflatten(static: Hashable, children: Any) -> T:
            if rank is not None and isinstance(children[0], jax.core.Tracer):
                check_mapped_axis(children[0], rank(static), cls.__name__)
            restore(blank := allocate(cls), static, children)
            return blank

        node = NODES[cls] = Node(
            cls, flatten, unflatten, key, names, meaning, to_bytes, from_bytes, migration
        )
        jax.tree_util.register_pytree_with_keys(cls, node.flatten_with_keys, unflatten, flatten)
        flax_state.register(node)
        if from_bytes is not None:
            with contextlib.suppress(ValueError):  # a class defined twice, as in a notebook
                jax.export.register_pytree_node_serialization(
                    cls,
                    serialized_name=f"{cls.__module__}.{cls.__qualname__}",
                    serialize_auxdata=node.serialise,
                    deserialize_auxdata=node.deserialise,
                    from_children=node.in_export,
                )

    own_hook, own_repr = vars(cls).get("__init_subclass__"), cls.__repr__

    def __init_subclass__(subclass: type[T], /, **kwargs: Any) -> None:
        inherited = super(cls, subclass).__init_subclass__  # type: ignore[arg-type, misc]
        (own_hook.__get__(None, subclass) if own_hook else inherited)(**kwargs)
        register(subclass)

    @functools.wraps(own_repr)
    def __repr__(x: T) -> str:
        try:
            return own_repr(x)  # type: ignore[call-arg]
        except UnreadableLeaf:
            children, static = flatten(x)
            kinds = ", ".join(type(child).__name__ for child in children)
            return f"{type(x).__name__}({static}, leaves=[{kinds}])"

    register(cls)
    cls.__init_subclass__ = classmethod(__init_subclass__)  # type: ignore[assignment, method-assign]
    cls.__repr__ = __repr__  # type: ignore[assignment, method-assign]
