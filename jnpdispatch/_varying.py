"""Inside ``shard_map``, an array's type says over which axes it may differ between devices."""

from typing import TypeVar

import jax
from jax import lax

T = TypeVar("T")


def is_in_shard_map() -> bool:
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def axes_of(*trees: object) -> frozenset[str]:
    """Those over which any leaf varies. A leaf may be what ``jax.eval_shape`` gives."""
    kinds = (x if hasattr(x, "manual_axis_type") else jax.typeof(x) for x in jax.tree.leaves(trees))
    return frozenset().union(*(x.manual_axis_type.varying for x in kinds if x.manual_axis_type))


def cast(tree: T, axes: frozenset[str]) -> T:
    def of_leaf(x: jax.Array) -> jax.Array:
        missing = tuple(axes - axes_of(x))
        return lax.pcast(x, missing, to="varying") if missing else x  # type: ignore[no-any-return]

    return jax.tree.map(of_leaf, tree)  # type: ignore[no-any-return]


def like(tree: T, *others: object) -> T:
    """``tree``, varying over every axis that any of these does."""
    return cast(tree, axes_of(tree, others)) if is_in_shard_map() else tree


def example(kind: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """The same, varying over every axis. What is traced for it can take any such operand."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.manual_axes:
        return kind
    axes = frozenset(mesh.manual_axes)
    return jax.eval_shape(lambda: cast(lax.full(kind.shape, 0, kind.dtype), axes))  # type: ignore[no-any-return]
