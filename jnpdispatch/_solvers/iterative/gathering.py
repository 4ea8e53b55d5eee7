"""For loops whose vectors all have one type: on an explicit mesh, each device holds them whole."""

from typing import TypeVar

import jax

from jnpdispatch.containers.linear import LinearMap
from jnpdispatch.containers.linear.parts import Part
from jnpdispatch.containers.sparse.kernels.binding import is_explicitly_sharded

T = TypeVar("T")


def whole(x: jax.Array) -> jax.Array:
    """``x``, with a copy on each device if it is split on an explicit mesh."""
    if not is_explicitly_sharded([x]):
        return x
    return jax.reshard(x, jax.NamedSharding(jax.typeof(x).sharding.mesh, jax.P()))  # type: ignore[no-any-return]


class _Gathered(Part):
    """The matrix stays split."""

    part: Part

    def times(self, x: jax.Array) -> jax.Array:
        return whole(self.part.times(x))

    def transposed(self) -> Part:
        return self.flipped(part=self.part.transposed())


def gathered(tree: T) -> T:
    """With whole vectors, and with maps that give whole results."""

    def convert(x: LinearMap | jax.Array) -> LinearMap | jax.Array:
        if not isinstance(x, LinearMap):
            return whole(x)
        is_split = is_explicitly_sharded(jax.tree.leaves(x))
        return LinearMap._new(_Gathered(x.shape, x._part), x._outline) if is_split else x

    return jax.tree.map(convert, tree, is_leaf=lambda x: isinstance(x, LinearMap))  # type: ignore[no-any-return]
