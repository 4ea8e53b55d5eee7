"""Marking a leaf, so that a container can tell batch axes from axes put in the wrong place."""

from typing import Any

import jax
import numpy

_SPARE_AXES = 4  # and so the most batch axes of a vector
_reshaped = jax.jit(jax.lax.reshape, static_argnums=1)  # a quicker call than the method


class UnreadableLeaf(Exception):
    """A container's leaf is not the array that it stored."""


class PlaceholderError(UnreadableLeaf, TypeError):
    pass


class MovedAxesError(UnreadableLeaf, ValueError):
    pass


def is_placeholder(leaf: object) -> bool:
    """Whether a leaf is something that JAX put in place of an array, such as ``None``.

    Args:
      leaf: a leaf of a container.

    Returns:
      False for an array, a tracer or a ``jax.ShapeDtypeStruct``, and else True.

    Examples:
      >>> extend.is_placeholder(None), extend.is_placeholder(np.ones(2))
      (True, False)
    """
    return not isinstance(leaf, jax.Array | numpy.ndarray | jax.ShapeDtypeStruct)


def leaf_rank(ndim: int) -> int:
    """How many axes to give the leaf of an array that has ``ndim``, both without batch axes.

    With as many as the array has, a negative ``in_axes`` or ``out_axes`` names the same axis in
    both. A vector would then have no room for a marker, so it gets enough spare axes that a
    negative axis always falls on one of those, where it shows.

    Args:
      ndim: the number of the array's own axes.

    Returns:
      The number of the leaf's axes.

    Examples:
      >>> [np.extend.leaf_rank(ndim) for ndim in range(4)]
      [4, 5, 2, 3]
    """
    return ndim if ndim >= 2 else ndim + _SPARE_AXES


def _moved(owner: str, how: str) -> MovedAxesError:
    return MovedAxesError(
        f"A transform has moved the axes of this {owner}'s leaf, {how}. Only leading batch axes "
        "can be mapped, counted from the front: for vmap over its own axes, out_axes other than 0, "
        "or a Jacobian of it, use np.to_dense(x). np.stack makes no batch axis: vmap and "
        "np.sparse.batch do, and so does jax.tree.map(lambda *leaves: np.stack(leaves), x, y) for "
        "arrays of one structure."
    )


def check_mapped_axis(leaf: object, rank: int, owner: str) -> None:
    """Refuse a marker that ``vmap`` has taken in place of a batch axis of length one beside it.

    The shape is then the same either way. JAX has no public way to say which axis is mapped, so
    this is the one place that reads its tracer. ``tests/test_moved_axes.py`` fails if that changes.
    """
    axis = getattr(leaf, "batch_dim", None)
    if isinstance(axis, int):
        whole = leaf.val.shape  # type: ignore[attr-defined]
        batch_axes = len(whole) - rank
        if 0 < batch_axes <= axis and whole[axis] == 1:
            raise _moved(owner, f"by mapping axis {axis} of its shape {whole}")


def batch_shape(
    leaf: Any, core: tuple[int, ...], owner: object, ndim: int | None = None
) -> tuple[int, ...]:
    """The batch axes of a leaf that is stored with shape ``(*batch, 1, *core)``.

    Transforms map leaves, not an array's axes. The axis of length one shows when they have done
    anything but add or remove leading axes, and then this raises, naming ``to_dense``.

    Args:
      leaf: the stored array.
      core: its shape after the batch axes and the marker.
      owner: the container, for the message.
      ndim: the number of the container's own axes. If the leaf has another number, a negative axis
        means another one to each, and a batch deep enough to hide that is refused. See
        :func:`leaf_rank`.

    Returns:
      The lengths of the batch axes.

    Raises:
      DispatchError: if a transform has moved or mapped another axis, or left a placeholder.

    Examples:
      >>> extend.batch_shape(np.ones((5, 1, 3)), (3,), owner=None)
      (5,)
    """
    name, tail = type(owner).__name__, (1, *core)
    if is_placeholder(leaf):
        raise PlaceholderError(
            f"This {name} holds a {type(leaf).__name__} in place of its values. If a transform "
            "such as jacfwd made it, apply that to np.to_dense(x) instead."
        )
    shape: tuple[int, ...] = leaf.shape
    batch = shape[: -len(tail)]
    # A Jacobian with respect to an array shaped like the leaf ends like the leaf too.
    repeats = len(batch) >= len(tail) and any(
        batch[i : i + len(tail)] == tail for i in range(len(batch))
    )
    if shape[-len(tail) :] != tail or repeats:
        raise _moved(name, f"from (..., {', '.join(map(str, tail))}) to {shape}")
    spare = 0 if ndim is None else len(tail) - ndim
    if spare != 0 and len(batch) > max(spare, 0):
        raise MovedAxesError(
            f"This {name} has {len(batch)} batch axes, and with {ndim} of its own it can have "
            f"{max(spare, 0)}. Use np.to_dense(x)."
        )
    return batch


def with_markers(leaf: Any, core_rank: int, had: int, wanted: int) -> Any:
    """A leaf with another number of marker axes, which stand before its last ``core_rank``.

    Args:
      leaf: an array, a ``jax.ShapeDtypeStruct``, or a placeholder, which stays as it is.
      core_rank: how many axes follow the markers.
      had: how many markers it has.
      wanted: how many the result has.

    Returns:
      The leaf, reshaped.

    Examples:
      >>> np.extend.with_markers(np.ones((5, 1, 3)), 1, 1, 2).shape
      (5, 1, 1, 3)
    """
    if had == wanted or is_placeholder(leaf):
        return leaf
    end = leaf.ndim - core_rank
    shape = (*leaf.shape[: end - had], *[1] * wanted, *leaf.shape[end:])
    if isinstance(leaf, jax.ShapeDtypeStruct):
        sharding = leaf.sharding
        if isinstance(sharding, jax.NamedSharding):  # only batch axes are ever split
            sharding = sharding.update(spec=jax.P(*sharding.spec[: end - had]))
        return leaf.update(shape=shape, sharding=sharding)
    if isinstance(leaf, jax.core.Tracer | numpy.ndarray):
        return leaf.reshape(shape)
    with jax.core.eval_context():  # what is concrete stays so inside jit
        return _reshaped(leaf, shape)
