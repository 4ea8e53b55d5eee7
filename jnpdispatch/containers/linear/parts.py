"""What a map is made of: a tree of matrices and of the algebra that joins them.

A part knows nothing of image shapes or blocks. It multiplies a flat vector, or columns.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from . import entries
from .entries import Entries
from .spaces import dense

Matrix = Any  # dense, or a container of any type
WHO = "LinearMap"
STATIC = {"static": True}


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class _Pytree:
    """Each subclass is a frozen dataclass and a pytree, whose ``STATIC`` fields are no children."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


class Part(_Pytree, abc.ABC):
    shape: tuple[int, int] = dataclasses.field(metadata=STATIC)

    @abc.abstractmethod
    def times(self, x: jax.Array) -> jax.Array:
        """The product with a vector, or with columns."""

    @abc.abstractmethod
    def transposed(self) -> Part: ...

    def entries(self) -> Entries | None:
        """The entries, if they are known without going through a dense matrix."""
        return None

    def diagonal(self) -> jax.Array | None:
        """Likewise."""
        found = self.entries()
        return None if found is None else found.diagonal(min(self.shape))

    def flipped(self, **changes: Any) -> Self:
        return dataclasses.replace(self, shape=self.shape[::-1], **changes)


def check_unbatched(shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(
            f"This LinearMap holds an array of shape {shape} in place of {expected}, so it is a "
            "batch of maps, as jax.vmap returns. Use it inside jax.vmap or lax.scan."
        )


def by_columns(product: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return product(x) if x.ndim == 1 else jax.vmap(product, 1, 1)(x)


def pulled_back(product: Callable[[jax.Array], jax.Array], y: jax.Array, length: int) -> jax.Array:
    """The product with the transpose, whose results have this length."""
    is_square = len(y) == length  # then the operand is sharded as y is
    zeros = jnp.zeros_like(y) if is_square else jnp.zeros((length, *y.shape[1:]), y.dtype)
    image, pull = jax.vjp(product, zeros)
    if (wanted := jax.typeof(image).sharding).spec != jax.typeof(y).sharding.spec:
        y = jax.reshard(y, wanted)
    return pull(y)[0]  # type: ignore[no-any-return]


class Zero(Part):
    def times(self, x: jax.Array) -> jax.Array:
        return jnp.zeros((self.shape[0], *x.shape[1:]), x.dtype)

    def transposed(self) -> Part:
        return self.flipped()

    def entries(self) -> Entries:
        return Entries(jnp.zeros(0, "int8"), *numpy.zeros((2, 0), "int64"))


class Applied(Part):
    """A pytree that is called on a vector or on columns, and that JAX can differentiate."""

    matrix: Matrix
    is_transposed: bool = dataclasses.field(default=False, metadata=STATIC)

    def apply(self, x: jax.Array) -> jax.Array:
        return self.matrix(x)  # type: ignore[no-any-return]

    def times(self, x: jax.Array) -> jax.Array:
        # So a type needs a product from one side only.
        return pulled_back(self.apply, x, self.shape[0]) if self.is_transposed else self.apply(x)

    def transposed(self) -> Part:
        return self.flipped(is_transposed=not self.is_transposed)


class Stored(Applied):
    """A matrix of any type."""

    def apply(self, x: jax.Array) -> jax.Array:
        check_unbatched(np.shape(self.matrix), self.shape[:: -1 if self.is_transposed else 1])
        if extend.is_container(self.matrix):
            return dense(np.matmul(self.matrix, x), WHO)
        return jnp.matmul(self.matrix, x, precision="highest")

    def entries(self) -> Entries | None:
        if not extend.is_container(self.matrix):
            coo = self.matrix.ravel(), numpy.indices(self.matrix.shape).reshape(2, -1)
        elif (coo := extend.to_coo(self.matrix)) is NotImplemented:
            return None
        found = Entries(jnp.asarray(coo[0]), *(numpy.asarray(c, "int64") for c in coo[1]))
        return found.T if self.is_transposed else found

    def diagonal(self) -> jax.Array:
        return np.to_dense(np.diagonal(self.matrix))  # type: ignore[no-any-return]


class Scaled(Part):
    part: Part
    factor: jax.Array

    def times(self, x: jax.Array) -> jax.Array:
        check_unbatched(numpy.shape(self.factor), ())
        return self.factor * self.part.times(x)

    def transposed(self) -> Part:
        return self.flipped(part=self.part.transposed())

    def entries(self) -> Entries | None:
        found = self.part.entries()
        return None if found is None else found._replace(values=self.factor * found.values)

    def diagonal(self) -> jax.Array | None:
        return None if (found := self.part.diagonal()) is None else self.factor * found


class Conjugated(Part):
    part: Part

    def times(self, x: jax.Array) -> jax.Array:
        return self.part.times(x.conj()).conj()

    def transposed(self) -> Part:
        return self.flipped(part=self.part.transposed())

    def entries(self) -> Entries | None:
        found = self.part.entries()
        return None if found is None else found._replace(values=found.values.conj())


class _Joined(Part):
    parts: tuple[Part, ...]

    @abc.abstractmethod
    def join(self, lists: list[Entries]) -> Entries: ...

    def transposed(self) -> Part:
        return self.flipped(parts=tuple(part.transposed() for part in self.parts))

    def lists(self) -> list[Entries] | None:
        known = [x for part in self.parts if (x := part.entries()) is not None]
        return known if len(known) == len(self.parts) else None

    def entries(self) -> Entries | None:
        return None if (lists := self.lists()) is None else self.join(lists)


class Sum(_Joined):
    def times(self, x: jax.Array) -> jax.Array:
        return functools.reduce(operator.add, (part.times(x) for part in self.parts))

    def join(self, lists: list[Entries]) -> Entries:
        return entries.joined(lists)

    def diagonal(self) -> jax.Array | None:
        known = [x for part in self.parts if (x := part.diagonal()) is not None]
        return functools.reduce(operator.add, known) if len(known) == len(self.parts) else None


class Product(_Joined):
    def times(self, x: jax.Array) -> jax.Array:
        for part in reversed(self.parts):
            x = part.times(x)
        return x

    def transposed(self) -> Part:
        return self.flipped(parts=tuple(part.transposed() for part in reversed(self.parts)))

    def join(self, lists: list[Entries]) -> Entries:
        return functools.reduce(entries.product, lists)

    def diagonal(self) -> jax.Array | None:
        if (lists := self.lists()) is None:
            return None
        return entries.diagonal_of_product(self.join(lists[:-1]), lists[-1], min(self.shape))


class Kron(_Joined):
    """Of two parts, each of which acts on one axis of the operand."""

    def times(self, x: jax.Array) -> jax.Array:
        columns = x.shape[1:]
        x = x.reshape(*(part.shape[1] for part in self.parts), *columns)
        for part in self.parts:
            others = x.shape[1:]
            x = part.times(x.reshape(len(x), int(numpy.prod(others))))
            x = x.reshape(len(x), *others).swapaxes(0, 1)
        return x.reshape(self.shape[0], *columns)

    def join(self, lists: list[Entries]) -> Entries:
        return entries.kron(lists[0], lists[1], self.parts[1].shape)


class Stack(_Joined):
    axis: int = dataclasses.field(metadata=STATIC)

    def times(self, x: jax.Array) -> jax.Array:
        if self.axis == 0:
            return jnp.concatenate([part.times(x) for part in self.parts])
        pairs = zip(self.parts, lax.split(x, [part.shape[1] for part in self.parts]), strict=True)
        return functools.reduce(operator.add, (part.times(piece) for part, piece in pairs))

    def transposed(self) -> Part:
        parts = tuple(part.transposed() for part in self.parts)
        return self.flipped(parts=parts, axis=1 - self.axis)

    def join(self, lists: list[Entries]) -> Entries:
        starts = itertools.accumulate((part.shape[self.axis] for part in self.parts), initial=0)
        pairs = zip(lists, starts, strict=False)
        return entries.joined([x.moved(n * (1 - self.axis), n * self.axis) for x, n in pairs])


def chain(kind: type[Sum | Product], shape: tuple[int, int], *parts: Part) -> Part:
    """A sum or a product with no level for each term, so that a long one is not nested deeply."""
    return kind(shape, tuple(x for p in parts for x in (p.parts if isinstance(p, kind) else [p])))
