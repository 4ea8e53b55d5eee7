"""Marking a leaf, so that a container can tell batch axes from axes put in the wrong place."""

from typing import Any

import jax
import numpy


class UnreadableLeaf(Exception):
    """A container's leaf is not the array that it stored."""


class PlaceholderError(UnreadableLeaf, TypeError):
    pass


class MovedAxesError(UnreadableLeaf, ValueError):
    pass


def is_placeholder(leaf: object) -> bool:
    """Whether a leaf is something that JAX put in place of an array, such as ``None``."""
    return not isinstance(leaf, jax.Array | numpy.ndarray | jax.ShapeDtypeStruct)


def batch_shape(leaf: Any, core: tuple[int, ...], owner: object) -> tuple[int, ...]:
    """The batch axes of a leaf that is stored with shape ``(*batch, 1, *core)``.

    Transforms map leaves, not an array's axes. The axis of length one shows when they have done
    anything but add or remove leading axes, and then this raises, naming ``to_dense``.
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
        raise MovedAxesError(
            f"A transform has moved the axes of this {name}'s leaf, from (..., "
            f"{', '.join(map(str, tail))}) to {shape}. Only leading batch axes can be mapped: "
            "for vmap over its own axes, out_axes other than 0, or a Jacobian of it, use "
            "np.to_dense(x). np.stack makes no batch axis: vmap and np.sparse.batch do, and so "
            "does jax.tree.map(lambda *leaves: np.stack(leaves), x, y) for arrays of one structure."
        )
    return batch
