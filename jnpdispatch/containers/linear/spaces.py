"""The shapes that a map's vectors come in. Inside a map, every vector is flat."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

Shape: TypeAlias = tuple["int | Shape", ...]  # nested, for a vector in blocks
ShapeLike: TypeAlias = int | Sequence["ShapeLike"]
Vector: TypeAlias = Any  # an array, a BlockArray, or any pytree of arrays


def has_blocks(x: object) -> bool:
    return extend.is_container(x) and any(isinstance(n, tuple) for n in np.shape(x))


def _is_one_array(x: object) -> bool:
    return extend.is_container(x) and not has_blocks(x)


def is_shape(x: object) -> bool:
    if isinstance(x, tuple | list):
        return all(map(is_shape, x))
    return (
        hasattr(x, "__index__") and getattr(x, "shape", ()) == () and not isinstance(x, jax.Array)
    )


@dataclasses.dataclass(frozen=True)
class Space:
    """The pytree of a vector, and the shape of each array in it."""

    tree: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, example: Vector) -> Space:
        arrays, tree = jax.tree.flatten(example, _is_one_array)
        return cls(tree, tuple(x.shape if hasattr(x, "shape") else np.shape(x) for x in arrays))

    @classmethod
    def of_shape(cls, shape: ShapeLike, who: str = "np.LinearMap") -> Space:
        if isinstance(shape, Sequence) and any(isinstance(n, Sequence) for n in shape):
            return cls.of(jax.eval_shape(lambda: np.zeros(shape)))
        return cls(jax.tree.structure(0), (extend.checked_shape(shape, who),))

    def example(self, dtype: jax.typing.DTypeLike = bool) -> Vector:
        return self.tree.unflatten([jax.ShapeDtypeStruct(shape, dtype) for shape in self.shapes])

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.shapes))

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def shape(self) -> Shape:
        return getattr(self.example(), "shape", self.shapes)  # type: ignore[no-any-return]

    @property
    def is_array(self) -> bool:
        return jax.tree_util.treedef_is_leaf(self.tree)

    @property
    def is_flat(self) -> bool:
        return self.is_array and len(self.shapes[0]) == 1

    @property
    def names(self) -> tuple[str, ...] | None:
        return getattr(self.example(), "names", None)

    def arrays(self, x: Vector, who: str) -> list[Vector]:
        """Those of a vector. If its blocks and ours both have names, they come in our order."""
        return _paired(x, self.example(), who)

    def holds(self, x: Vector, who: str) -> bool:
        """Whether a vector has exactly these shapes."""
        own = Space.of(self.arrays(x, who))
        return own.shapes == self.shapes and Space.of(x).is_array == self.is_array

    def flat(self, x: Vector, who: str) -> jax.Array:
        pieces = [jnp.ravel(dense(array, who)) for array in self.arrays(x, who)]
        return pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces)

    def shaped(self, flat: jax.Array, like: Vector = None) -> Vector:
        """If ``like`` has our names in another order, so has the result."""
        pieces = [flat] if len(self.shapes) == 1 else lax.split(flat, self.sizes)
        x, order = (
            self.tree.unflatten(map(jnp.reshape, pieces, self.shapes)),
            has_blocks(like) and like.names,
        )
        if order and self.names and order != self.names and sorted(order) == sorted(self.names):
            return type(x)({name: x[name] for name in order})
        return x

    def merged(self, other: Space) -> Space | None:
        """The one that says more, or None if they conflict. What is flat takes on any shape."""
        if self.size != other.size:
            return None
        if self == other or self.is_flat or other.is_flat:
            return other if self.is_flat else self
        if self.is_array != other.is_array:
            return None
        if self.sizes != other.sizes:
            return self._merged_by_block(other)
        pairs = list(zip(self.shapes, other.shapes, strict=True))
        names = {self.names, other.names} - {None}
        if len(names) > 1 or any(a != b and 1 not in (len(a), len(b)) for a, b in pairs):
            return None
        tree = other.tree if other.names else self.tree
        return Space(tree, tuple(b if len(a) == 1 else a for a, b in pairs))

    def _merged_by_block(self, other: Space) -> Space | None:
        """A flat block of one may stand for nested blocks of the other."""
        ours, theirs = self.example(), other.example()
        if not (has_blocks(ours) and has_blocks(theirs)) or self.names or other.names:
            return None
        if len(ours) != len(theirs):
            return None
        pairs = zip(ours.blocks, theirs.blocks, strict=True)
        blocks = [found for a, b in pairs if (found := Space.of(a).merged(Space.of(b)))]
        return in_blocks(blocks) if len(blocks) == len(ours) else None

    def __str__(self) -> str:
        return f"{self.shape}" + (f" named {self.names}" if self.names else "")


def dense(x: object, who: str) -> jax.Array:
    """Under the densify policy."""
    return jnp.asarray(extend.convert(x, jax.Array, who))


def _paired(x: Vector, like: Vector, who: str) -> list[Vector]:
    if has_blocks(x) and has_blocks(like):
        if x.names and like.names and sorted(x.names) != sorted(like.names):
            raise ValueError(
                f"{who}: the matrix's blocks are named {like.names}, and the BlockArray's "
                f"{x.names}. To pair them by position, pass np.blockarray(x.blocks)."
            )
        blocks = [x[name] for name in like.names] if x.names and like.names else x.blocks
        if len(blocks) == len(like):
            pairs = zip(blocks, like.blocks, strict=True)
            return [array for pair in pairs for array in _paired(*pair, who)]
    return jax.tree.leaves(x, _is_one_array)


def result_space(taken: Space, given: Space, x: Vector, who: str) -> Space | None:
    """That of ``f(x)``, for an ``f`` between two spaces, or None if ``x`` is no vector for it.

    A flat ``x`` gives a flat result. Where the shapes allow, the result has the blocks of ``x``.
    """
    own = Space.of(x)
    if taken.holds(x, who):
        is_alike = own.shapes == given.shapes
        return (is_alike and given.merged(own)) or given
    if own.size != taken.size or not (own.is_flat or has_blocks(x)):
        return None
    return Space.of_shape(given.size) if own.is_flat else given.merged(own) or _fallback(given, own)


def _fallback(given: Space, own: Space) -> Space:
    """Blocks that are cut in other places than the matrix's still come back as they were."""
    is_plain = given.size == own.size and all(len(shape) == 1 for shape in given.shapes)
    return own if is_plain and not given.names else given


def in_blocks(spaces: Sequence[Space]) -> Space:
    """With a block for each."""
    return Space.of_shape(tuple(map(operator.attrgetter("shape"), spaces)))
