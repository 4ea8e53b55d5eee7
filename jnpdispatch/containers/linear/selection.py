"""Taking some elements of a grid. Which ones is static, as a sparse array's pattern is."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jnpdispatch import extend

from .entries import Entries, Indices
from .parts import STATIC, Grid, Part, Pointwise, pulled_back

Item = int | slice | NDArray[numpy.integer] | None  # of an index that has been expanded


class Comb(NamedTuple):
    """Every ``steps[i]``-th element along axis ``i``, from ``starts[i]``, all the way round."""

    steps: Grid
    starts: Grid


class Selection(Part):
    grid: Grid = dataclasses.field(metadata=STATIC)
    is_transposed: bool = dataclasses.field(metadata=STATIC)

    @abc.abstractmethod
    def taken(self, x: jax.Array) -> jax.Array:
        """The chosen elements, in any shape, of a grid that may have an axis of columns last."""

    @abc.abstractmethod
    def places(self) -> Indices:
        """The flat place of each chosen element."""

    @abc.abstractmethod
    def varying(self) -> Grid:
        """The grid, with length one along each axis that is taken whole."""

    @abc.abstractmethod
    def counts(self, dtype: DTypeLike) -> jax.Array:
        """How often each element is chosen, in the shape ``varying()``."""

    def comb(self) -> Comb | None:
        return None

    def times(self, x: jax.Array) -> jax.Array:
        count = self.shape[self.is_transposed]

        def select(x: jax.Array) -> jax.Array:
            return self.taken(x.reshape(*self.grid, *x.shape[1:])).reshape(count, *x.shape[1:])

        if not count:
            return jnp.zeros((self.shape[0], *x.shape[1:]), x.dtype)
        return pulled_back(select, x, self.shape[0]) if self.is_transposed else select(x)

    def transposed(self) -> Selection:
        return self.flipped(is_transposed=not self.is_transposed)

    def conjugated(self) -> Part:
        return self

    def entries(self, dtype: DTypeLike) -> Entries:
        places = self.places()
        found = Entries(jnp.ones(len(places), dtype), numpy.arange(len(places)), places)
        return found.T if self.is_transposed else found


class Sliced(Selection, kind="sliced"):
    """``bounds`` has the start, the stop and the step of a ``range`` for each axis."""

    bounds: tuple[tuple[int, int, int], ...] = dataclasses.field(metadata=STATIC)

    @property
    def ranges(self) -> list[range]:
        return [range(*bounds) for bounds in self.bounds]

    def taken(self, x: jax.Array) -> jax.Array:
        for axis, chosen in enumerate(self.ranges):
            first, last = sorted([chosen[0], chosen[-1]])
            x = lax.slice_in_dim(x, first, last + 1, abs(chosen.step), axis)
            x = jnp.flip(x, axis) if chosen.step < 0 else x
        return x

    def places(self) -> Indices:
        lines = numpy.ix_(*self.ranges)
        return numpy.ravel(numpy.ravel_multi_index(lines, self.grid))

    def varying(self) -> Grid:
        return tuple(1 if len(x) == n else n for x, n in zip(self.ranges, self.grid, strict=True))

    def counts(self, dtype: DTypeLike) -> jax.Array:
        lines = [
            numpy.isin(numpy.arange(n), chosen).astype(dtype)
            for chosen, n in zip(self.ranges, self.varying(), strict=True)
        ]
        return functools.reduce(jnp.multiply.outer, lines, jnp.ones((), dtype))

    def comb(self) -> Comb | None:
        if any(len(x) * abs(x.step) != n for x, n in zip(self.ranges, self.grid, strict=True)):
            return None
        steps = tuple(abs(x.step) for x in self.ranges)
        return Comb(steps, tuple(x.start % abs(x.step) for x in self.ranges))


class Gathered(Selection, kind="gathered"):
    """Takes listed places among the axes from ``span[0]`` up to ``span[1]``, and the rest whole.

    The places are the bytes of an array, since static data must have a hash.
    """

    span: tuple[int, int] = dataclasses.field(metadata=STATIC)
    packed: bytes = dataclasses.field(metadata=STATIC, repr=False)

    @property
    def listed(self) -> Indices:
        return numpy.frombuffer(self.packed, "int64")

    @property
    def sizes(self) -> Grid:
        """Those of the axes before the span, within it, and after it."""
        start, stop = self.span
        return tuple(map(math.prod, (self.grid[:start], self.grid[start:stop], self.grid[stop:])))

    def taken(self, x: jax.Array) -> jax.Array:
        is_ascending = bool((numpy.diff(self.listed) > 0).all())
        lines = x.reshape(*self.sizes, *x.shape[len(self.grid) :])
        return jnp.take(
            lines, self.listed, 1, mode="clip", unique_indices=is_ascending,
            indices_are_sorted=is_ascending,
        )  # fmt: skip

    def places(self) -> Indices:
        before, _, after = self.sizes
        lines = numpy.ix_(numpy.arange(before), self.listed, numpy.arange(after))
        return numpy.ravel(numpy.ravel_multi_index(lines, self.sizes))

    def varying(self) -> Grid:
        return tuple(n if axis in range(*self.span) else 1 for axis, n in enumerate(self.grid))

    def counts(self, dtype: DTypeLike) -> jax.Array:
        counts = numpy.bincount(self.listed, minlength=self.sizes[1])
        return jnp.asarray(counts.astype(dtype).reshape(self.varying()))

    def fields(self) -> dict[str, Any]:
        return super().fields() | {"packed": self.listed}

    @classmethod
    def of_fields(cls, fields: Mapping[str, Any]) -> Self:
        listed = numpy.asarray(fields["packed"], "int64")
        found = cls(**{**fields, "packed": listed.tobytes()})
        if ((listed < 0) | (listed >= found.sizes[1])).any():
            raise ValueError(f"it selects an element outside the shape {found.grid}")
        return found


class Kept(Pointwise, kind="kept"):
    """``S.T @ S`` for a selection, which is a mask if that takes nothing twice."""

    selection: Selection

    def layout(self) -> tuple[Grid, Grid]:
        return self.selection.grid, self.selection.varying()

    def multipliers(self, dtype: DTypeLike) -> jax.Array:
        return self.selection.counts(jnp.finfo(dtype).dtype)

    def conjugated(self) -> Part:
        return self

    def children(self) -> Sequence[Part]:
        return [self.selection]


def is_traced(index: object) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    bounds = [(x.start, x.stop, x.step) if isinstance(x, slice) else x for x in items]
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(bounds))


def _checked_items(grid: Grid, index: object, who: str) -> list[Item]:
    if is_traced(index):
        raise TypeError(
            f"{who}: the index is traced, and must be concrete. Make it with NumPy, or outside "
            "jit. For a mask that changes, use np.lazy.diag(mask, shape)."
        )
    try:
        items = extend.expand_index(index, grid)
    except (IndexError, TypeError) as error:
        raise type(error)(f"{who}: {error}") from None
    for axis, item in enumerate(x for x in items if _takes_an_axis(x)):
        if isinstance(item, extend.DynamicSlice):
            raise TypeError(f"{who} does not take a jax.ds. Use a slice.")
        chosen = numpy.zeros(0, int) if isinstance(item, slice) else numpy.ravel(item)
        outside = chosen[(chosen < -grid[axis]) | (chosen >= grid[axis])]
        if len(outside):
            raise IndexError(
                f"{who}: the index {outside[0]} is out of range for axis {axis} of the shape "
                f"{grid}. Leave it out, or clip the index with numpy.clip."
            )
    return items


def _takes_an_axis(item: object) -> bool:
    return not (item is None or item is ... or isinstance(item, bool))


def _span(items: list[Item]) -> tuple[int, int] | None:
    """The axes of the index arrays, if they are neighbours and all others are taken whole."""
    partial = [i for i, x in enumerate(items) if not (isinstance(x, slice) and x == slice(None))]
    span = items[partial[0] : partial[-1] + 1]
    is_plain = all(_takes_an_axis(x) and not isinstance(x, slice) for x in span)
    return (partial[0], partial[-1] + 1) if is_plain else None


def selection(grid: Grid, index: object, who: str) -> tuple[Selection, Grid]:
    """The part for ``x[index]`` as in NumPy, and the shape of its results."""
    items = _checked_items(grid, index, who)
    results = numpy.broadcast_to(False, grid)[tuple(items)].shape  # type: ignore[index]
    shape = math.prod(results), math.prod(grid)
    if any(isinstance(item, numpy.ndarray | bool) for item in items):
        span = _span(items)
        indexed = grid[slice(*span)] if span else grid
        places = numpy.arange(math.prod(indexed), dtype="int64").reshape(indexed)
        listed = places[tuple(items[slice(*span)] if span else items)]  # type: ignore[index]
        return Gathered(shape, grid, False, span or (0, len(grid)), listed.tobytes()), results
    bounds = []
    for item, n in zip(filter(_takes_an_axis, items), grid, strict=True):
        is_slice = isinstance(item, slice)
        bounds.append(item.indices(n) if is_slice else (item % n, item % n + 1, 1))  # type: ignore[union-attr, operator]
    return Sliced(shape, grid, False, tuple(bounds)), results  # type: ignore[arg-type]
