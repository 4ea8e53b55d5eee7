"""Reading the nested blocks that ``jax.jacfwd`` returns as a grid of matrices."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jnpdispatch import extend

from .. import labels
from ..array import BlockArray

_WHO = "BlockMatrix.from_jacobian"


def _has_one_shape(x: Any) -> bool:
    return extend.is_container(x) and not isinstance(x, BlockArray)


def _merged(sizes: list[int], tree: Any, is_leaf: Any) -> list[int]:
    """A nested block is one row or column of the grid."""
    if not isinstance(tree, BlockArray) or is_leaf(tree):
        return sizes
    rest = iter(sizes)
    return [sum(itertools.islice(rest, len(jax.tree.leaves(b, is_leaf)))) for b in tree.blocks]


def _names(tree: Any, is_leaf: Any) -> tuple[str, ...] | None:
    if is_leaf(tree):
        return None
    if isinstance(tree, BlockArray):
        return labels.names_of(tree._labels)
    return labels.Tree(jax.tree.structure(tree, is_leaf)).names if isinstance(tree, dict) else None


def as_grid(jacobian: Any, like: Any) -> tuple[list[list[Any]], tuple[list[int], list[int]], Any]:
    """A matrix for each array of the outputs and each of the inputs, and the sizes and names."""
    if any(map(_has_one_shape, jax.tree.leaves(like, _has_one_shape))):
        raise TypeError(
            f"{_WHO}: like= must hold only dense arrays, since JAX differentiates in a container's "
            "storage. For a SparseArray, use np.sparse.jacobian."
        )
    inputs, structure = jax.tree.flatten(like)

    def is_row(x: Any) -> bool:
        found: Any = jax.tree.structure(x)
        return bool(found == structure)

    grid = []
    for row in jax.tree.leaves(jacobian, is_row):
        found = [jnp.shape(x) for x in jax.tree.leaves(row)]
        outer = found[0][: len(found[0]) - jnp.ndim(inputs[0])]
        if not is_row(row) or found != [outer + jnp.shape(x) for x in inputs]:
            raise ValueError(
                f"{_WHO}: this is no Jacobian in an argument like {like!r}. Pass the argument that "
                "was differentiated in as like=."
            )
        pairs = zip(jax.tree.leaves(row), inputs, strict=True)
        grid.append([jnp.reshape(block, (math.prod(outer), jnp.size(x))) for block, x in pairs])
    heights = _merged([len(row[0]) for row in grid], jacobian, is_row)
    widths = _merged(list(map(jnp.size, inputs)), like, lambda _: False)
    return grid, (heights, widths), (_names(jacobian, is_row), _names(like, lambda _: False))
