"""What a map is made of: a tree of matrices and of the algebra that joins them.

A part knows nothing of image shapes or blocks. It multiplies a flat vector, or columns.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jnpdispatch import _varying, extend
from jnpdispatch.extend import namespace as np

from . import entries
from .entries import Entries
from .spaces import dense

Matrix = Any  # dense, or a container of any type
WHO = "LinearMap"
STATIC = {"static": True}
Grid = tuple[int, ...]
Held = tuple[Matrix, Grid]  # an array, and its shape outside any batch
KINDS: dict[str, type[Part]] = {}
# Python's stack limits the depth, and tracing takes time for each part, however often it repeats.
MOST_DEPTH, MOST_PARTS = 100, 100_000
_LEVELS_OF_A_CONTAINER = 5


class Extent(NamedTuple):
    depth: int
    parts: int


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class _Pytree:
    """Each subclass is a frozen dataclass and a pytree, whose ``STATIC`` fields are no children.

    Files and pickles hold a class's ``kind`` and the names of its fields, so those must stay.
    """

    def __init_subclass__(cls, kind: str | None = None) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
        if kind:
            KINDS[kind] = cls  # type: ignore[assignment]


class Part(_Pytree, abc.ABC):
    shape: tuple[int, int] = dataclasses.field(metadata=STATIC)

    @abc.abstractmethod
    def times(self, x: jax.Array) -> jax.Array:
        """The product with a vector or with columns, whose dtype can hold the result."""

    @abc.abstractmethod
    def transposed(self) -> Part: ...

    def along(self, axis: int, x: jax.Array) -> jax.Array:
        """The product with each line of an array along one axis."""
        x = jnp.moveaxis(x, axis, 0)
        y = self.times(x.reshape(len(x), math.prod(x.shape[1:])))
        return jnp.moveaxis(y.reshape(len(y), *x.shape[1:]), 0, axis)

    def after(self, right: Part) -> Callable[[jax.Array], jax.Array] | None:
        """The product with ``self @ right``, if one step is quicker than the two."""
        return None

    def conjugated(self) -> Part:
        return Conjugated(self.shape, self)

    def dense(self, dtype: DTypeLike) -> jax.Array:
        """The matrix, in a dtype that can hold it.

        A part that knows its elements overrides this, since in a product inf times 0 is NaN.
        """
        rows, columns = self.shape
        if rows < columns and not lacks_adjoint(self):  # the identity is never the larger
            return self.transposed().times(jnp.eye(rows, dtype=dtype)).T
        return self.times(jnp.eye(columns, dtype=dtype))

    def entries(self, dtype: DTypeLike) -> Entries | None:
        """The entries in a dtype that can hold them, if they are known without a dense matrix."""
        return None

    def elements(self, rows: NDArray, columns: NDArray) -> jax.Array | None:
        """The elements at these places, if it has no entries but a quick way to those."""
        return None

    def can_transpose(self) -> bool:
        """Whether its own product has an adjoint, given that of the parts that it holds."""
        return True

    @functools.cached_property
    def extent(self) -> Extent:
        inner = [part.extent for part in self.children() or _held_parts(self)]
        # A product with a container that holds maps takes far more of the stack than one of ours.
        levels = _LEVELS_OF_A_CONTAINER if inner and isinstance(self, Applied) else 1
        return Extent(
            levels + max((x.depth for x in inner), default=0), 1 + sum(x.parts for x in inner)
        )

    def children(self) -> Sequence[Part]:
        return ()

    def opened(self) -> Part | None:
        """An equal part that shows more of its structure."""
        return None

    def inverted(self) -> Part | None:
        """What it is the inverse of, if it was made as one. Finding that computes nothing."""
        return None

    def held(self) -> Sequence[Held]:
        """Its own arrays, without its children's."""
        return ()

    def within(self) -> Iterator[Part]:
        yield self
        for child in self.children():
            yield from child.within()

    def flipped(self, **changes: Any) -> Self:
        return dataclasses.replace(self, shape=self.shape[::-1], **changes)

    def fields(self) -> dict[str, Any]:
        """What is stored of it."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def of_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**fields)


def _held_parts(tree: object) -> list[Part]:
    """The outermost parts inside a pytree, those of a map in a ``BlockMatrix`` too."""
    leaves = jax.tree.leaves(tree, lambda x: x is not tree and isinstance(x, Part))
    return [x for x in leaves if isinstance(x, Part)]


def lacks_adjoint(tree: object) -> bool:
    if isinstance(tree, Part) and not tree.can_transpose():
        return True
    return any(map(lacks_adjoint, _held_parts(tree)))


def within_limits(part: Part, who: str) -> Part:
    """The part of an expression that a user is building, unless that has grown too large."""
    depth, count = part.extent
    if depth > MOST_DEPTH or count > MOST_PARTS:
        raise ValueError(
            f"{who}: a LinearMap may be nested {MOST_DEPTH} levels deep and have {MOST_PARTS:,} "
            f"parts, and this would have {depth} and {count:,}. Write it as one sum of scaled "
            "terms, or put the recurrence in a lax.fori_loop inside np.LinearMap(f, shape)."
        )
    return part


def check_unbatched(part: Part, most: int | None = None) -> None:
    """Look at its first arrays, or at all of them."""
    held = (pair for inner in part.within() for pair in inner.held())
    for array, expected in itertools.islice(held, most):
        if any(map(extend.is_placeholder, jax.tree.leaves(array))):
            continue
        if (shape := getattr(array, "shape", expected)) != expected:
            raise ValueError(
                f"This LinearMap holds an array of shape {shape} in place of {expected}, so it is "
                "a batch of maps, as jax.vmap returns. Use it inside jax.vmap or lax.scan."
            )


def is_dense(matrix: Matrix) -> bool:
    return not extend.is_container(matrix) or hasattr(matrix, "__jax_array__")


def in_precision(values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """``values`` in a dtype that can hold them. Real ones stay real, to halve a product's work."""
    return values.astype(dtype if jnp.iscomplexobj(values) else jnp.finfo(dtype).dtype)


def by_columns(product: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return product(x) if x.ndim == 1 else jax.vmap(product, 1, 1)(x)


def in_halves(f: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """A linear function of real vectors, on any vector."""
    return lax.complex(f(x.real), f(x.imag)) if jnp.iscomplexobj(x) else f(x)


def complex_for(dtype: DTypeLike) -> jnp.dtype:
    return jnp.promote_types(dtype, "complex64")


def pulled_back(product: Callable[[jax.Array], jax.Array], y: jax.Array, length: int) -> jax.Array:
    """The product with the transpose, whose results have this length."""
    is_alike = len(y) == length  # then the operand is sharded as y is
    zeros = jnp.zeros_like(y) if is_alike else jnp.zeros((length, *y.shape[1:]), y.dtype)
    image, pull = jax.vjp(product, zeros)
    if (wanted := jax.typeof(image).sharding).spec != jax.typeof(y).sharding.spec:
        y = jax.reshard(y, wanted)
    return pull(y)[0]  # type: ignore[no-any-return]


class Zero(Part, kind="zero"):
    def times(self, x: jax.Array) -> jax.Array:
        return jnp.zeros((self.shape[0], *x.shape[1:]), x.dtype)

    def transposed(self) -> Part:
        return self.flipped()

    def entries(self, dtype: DTypeLike) -> Entries:
        return Entries(jnp.zeros(0, dtype), *numpy.zeros((2, 0), "int64"))

    def conjugated(self) -> Part:
        return self


class Identity(Part, kind="identity"):
    def times(self, x: jax.Array) -> jax.Array:
        return x

    def transposed(self) -> Part:
        return self

    conjugated = transposed

    def entries(self, dtype: DTypeLike) -> Entries:
        return entries.on_diagonal(jnp.ones(self.shape[0], dtype))


class Pointwise(Part):
    """A diagonal matrix. It multiplies a grid by values that broadcast to that grid."""

    @abc.abstractmethod
    def layout(self) -> tuple[Grid, Grid]:
        """The grid, and the shape of the values, which has as many axes."""

    @abc.abstractmethod
    def multipliers(self, dtype: DTypeLike) -> jax.Array:
        """The values in that shape, and in a dtype that can hold them."""

    def diagonal(self, dtype: DTypeLike) -> jax.Array:
        return jnp.broadcast_to(self.multipliers(dtype), self.layout()[0]).ravel().astype(dtype)

    def times(self, x: jax.Array) -> jax.Array:
        multipliers = self.multipliers(x.dtype)
        on_grid = x.reshape(*self.layout()[0], *x.shape[1:])
        return (on_grid * (multipliers if x.ndim == 1 else multipliers[..., None])).reshape(x.shape)

    def transposed(self) -> Part:
        return self

    def entries(self, dtype: DTypeLike) -> Entries:
        return entries.on_diagonal(self.diagonal(dtype))

    def dense(self, dtype: DTypeLike) -> jax.Array:
        return jnp.diag(self.diagonal(dtype))


class Diagonal(Pointwise, kind="diagonal"):
    values: jax.Array

    def layout(self) -> tuple[Grid, Grid]:
        return self.shape[:1], self.shape[:1]

    def multipliers(self, dtype: DTypeLike) -> jax.Array:
        return in_precision(self.values, dtype)

    def conjugated(self) -> Part:
        return Diagonal(self.shape, self.values.conj())

    def held(self) -> Sequence[Held]:
        return [(self.values, self.shape[:1])]


class Applied(Part, kind="applied"):
    """A pytree that is called on a vector or on columns, and that JAX can differentiate."""

    matrix: Matrix
    is_transposed: bool = dataclasses.field(default=False, metadata=STATIC)

    def apply(self, x: jax.Array) -> jax.Array:
        return self.matrix(x)  # type: ignore[no-any-return]

    def times(self, x: jax.Array) -> jax.Array:
        x = _varying.like(x, self)  # else the transpose would add up over the devices
        # So a type needs a product from one side only.
        return pulled_back(self.apply, x, self.shape[0]) if self.is_transposed else self.apply(x)

    def transposed(self) -> Part:
        return self.flipped(is_transposed=not self.is_transposed)


class Stored(Applied, kind="stored"):
    """A matrix of any type."""

    def apply(self, x: jax.Array) -> jax.Array:
        if extend.is_container(self.matrix):
            with jax.default_matmul_precision("highest"):  # for any dense matrices inside it
                return dense(np.matmul(self.matrix, x), WHO)
        return jnp.matmul(self.matrix, x, precision="highest")

    def along(self, axis: int, x: jax.Array) -> jax.Array:
        if extend.is_container(self.matrix) or axis < x.ndim - 1:
            return super().along(axis, x)
        return jnp.matmul(x, self.dense(x.dtype).T, precision="highest")  # x stays where it is

    def conjugated(self) -> Part:
        return super().conjugated() if np.iscomplexobj(self.matrix) else self

    def dense(self, dtype: DTypeLike) -> jax.Array:
        if opened := self.opened():
            return opened.dense(dtype)
        try:
            matrix = extend.values_of(self.matrix, WHO)
        except extend.DispatchError:  # its type has products, but no dense form
            return super().dense(dtype)
        matrix = jnp.asarray(matrix, dtype)
        return matrix.T if self.is_transposed else matrix

    def held(self) -> Sequence[Held]:
        return [(self.matrix, self.shape[:: -1 if self.is_transposed else 1])]

    def entries(self, dtype: DTypeLike) -> Entries | None:
        if not extend.is_container(self.matrix):
            coo = self.matrix.ravel(), numpy.indices(self.matrix.shape).reshape(2, -1)
        elif (coo := extend.to_coo(self.matrix)) is NotImplemented:
            return None
        found = Entries(jnp.asarray(coo[0], dtype), *(numpy.asarray(c, "int64") for c in coo[1]))
        return found.T if self.is_transposed else found


class _Wrapped(Part):
    part: Part

    def transposed(self) -> Part:
        return self.flipped(part=self.part.transposed())

    def children(self) -> Sequence[Part]:
        return [self.part]


class Scaled(_Wrapped, kind="scaled"):
    factor: jax.Array

    def times(self, x: jax.Array) -> jax.Array:
        return self.factor * self.part.times(x)

    def dense(self, dtype: DTypeLike) -> jax.Array:
        return self.factor * self.part.dense(dtype)

    def held(self) -> Sequence[Held]:
        return [(self.factor, ())]

    def entries(self, dtype: DTypeLike) -> Entries | None:
        found = self.part.entries(dtype)
        return None if found is None else found._replace(values=self.factor * found.values)


class Conjugated(_Wrapped, kind="conjugated"):
    def times(self, x: jax.Array) -> jax.Array:
        return self.part.times(x.conj()).conj()

    def dense(self, dtype: DTypeLike) -> jax.Array:
        return self.part.dense(dtype).conj()

    def entries(self, dtype: DTypeLike) -> Entries | None:
        found = self.part.entries(dtype)
        return None if found is None else found._replace(values=found.values.conj())


class RealPart(_Wrapped, kind="real part"):
    """The real part of each element of a complex matrix."""

    def times(self, x: jax.Array) -> jax.Array:
        def of_real(x: jax.Array) -> jax.Array:
            return self.part.times(x.astype(complex_for(x.dtype))).real.astype(x.dtype)

        return in_halves(of_real, x)

    def conjugated(self) -> Part:
        return self

    def dense(self, dtype: DTypeLike) -> jax.Array:
        return self.part.dense(complex_for(dtype)).real.astype(dtype)

    def entries(self, dtype: DTypeLike) -> Entries | None:
        found = self.part.entries(complex_for(dtype))
        return None if found is None else found._replace(values=found.values.real.astype(dtype))


class _Joined(Part):
    parts: tuple[Part, ...]

    @abc.abstractmethod
    def join(self, lists: list[Entries]) -> Entries: ...

    def transposed(self) -> Part:
        return self.flipped(parts=tuple(part.transposed() for part in self.parts))

    def children(self) -> Sequence[Part]:
        return self.parts

    def entries(self, dtype: DTypeLike) -> Entries | None:
        known = [x for part in self.parts if (x := part.entries(dtype)) is not None]
        return self.join(known) if len(known) == len(self.parts) else None


class Sum(_Joined, kind="sum"):
    def times(self, x: jax.Array) -> jax.Array:
        return functools.reduce(operator.add, (part.times(x) for part in self.parts))

    def join(self, lists: list[Entries]) -> Entries:
        return entries.joined(lists)

    def dense(self, dtype: DTypeLike) -> jax.Array:
        return functools.reduce(operator.add, (part.dense(dtype) for part in self.parts))


class Product(_Joined, kind="product"):
    def times(self, x: jax.Array) -> jax.Array:
        remaining = list(self.parts)
        while remaining:
            right = remaining.pop()
            if remaining and (both := remaining[-1].after(right)):
                remaining.pop()
                x = both(x)
            else:
                x = right.times(x)
        return x

    def transposed(self) -> Part:
        return self.flipped(parts=tuple(part.transposed() for part in reversed(self.parts)))

    def join(self, lists: list[Entries]) -> Entries:
        return functools.reduce(entries.product, lists)

    def entries(self, dtype: DTypeLike) -> Entries | None:
        if len(self.parts) > 1 and all(map(is_stored_densely, self.parts)):
            # Every place has an entry, and pairing them off would list each many times.
            return Stored(self.shape, self.dense(dtype)).entries(dtype)
        return super().entries(dtype)

    def dense(self, dtype: DTypeLike) -> jax.Array:
        if self.shape[0] < self.shape[1] and not lacks_adjoint(self):  # start at the narrow end
            return self.transposed().dense(dtype).T
        *others, last = self.parts or [identity(self.shape[0])]  # the zeroth power has none
        return Product(self.shape, tuple(others)).times(last.dense(dtype))


class Kron(_Joined, kind="kron"):
    """Each part acts on one axis of the operand."""

    def times(self, x: jax.Array) -> jax.Array:
        columns = x.shape[1:]
        x = x.reshape(*(part.shape[1] for part in self.parts), *columns)
        # Those that shrink it come first, so that nothing in between is larger than both ends.
        for axis, part in sorted(
            enumerate(self.parts), key=lambda p: p[1].shape[0] > p[1].shape[1]
        ):
            if not isinstance(part, Identity):
                x = part.along(axis, x)
        return x.reshape(self.shape[0], *columns)

    def join(self, lists: list[Entries]) -> Entries:
        found = lists[0]
        for part, right in zip(self.parts[1:], lists[1:], strict=True):
            found = entries.kron(found, right, part.shape)
        return found

    def dense(self, dtype: DTypeLike) -> jax.Array:
        return functools.reduce(jnp.kron, (part.dense(dtype) for part in self.parts))


class Stack(_Joined, kind="stack"):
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

    def dense(self, dtype: DTypeLike) -> jax.Array:
        return jnp.concatenate([part.dense(dtype) for part in self.parts], self.axis)


def chain(kind: type[Sum | Product], shape: tuple[int, int], *parts: Part) -> Part:
    """A sum or a product with no level for each term, so that a long one is not nested deeply."""
    return kind(shape, tuple(x for p in parts for x in (p.parts if isinstance(p, kind) else [p])))


def kron(*parts: Part) -> Kron:
    rows, columns = (math.prod(part.shape[axis] for part in parts) for axis in (0, 1))
    return Kron((rows, columns), parts)


def product(*parts: Part) -> Part:
    return chain(Product, (parts[0].shape[0], parts[-1].shape[1]), *parts)


def in_rows(blocks: Sequence[Sequence[Part]]) -> Stack:
    width = sum(block.shape[1] for block in blocks[0])
    rows = tuple(Stack((row[0].shape[0], width), tuple(row), 1) for row in blocks)
    return Stack((sum(row.shape[0] for row in rows), width), rows, 0)


def identity(size: int) -> Identity:
    return Identity((size, size))


def is_square(part: Part) -> bool:
    return part.shape[0] == part.shape[1]


def are_alike(first: Part, second: Part) -> bool:
    """Whether they differ in nothing but the values of their arrays."""
    structure: object = jax.tree.structure(first)
    return structure == jax.tree.structure(second)


def is_stored_densely(part: Part) -> bool:
    part = part.part if isinstance(part, Conjugated) else part
    return isinstance(part, Stored) and is_dense(part.matrix)
