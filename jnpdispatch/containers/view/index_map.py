"""An affine map from an array's indices to its source's, in Python integers that never overflow."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from jnpdispatch.extend import checked_shape

Vector = tuple[int, ...]  # one item for each axis of the source
Shape = tuple[int, ...]


def scaled(vector: Vector, factor: int) -> Vector:
    return tuple(item * factor for item in vector)


def added(a: Vector, b: Vector) -> Vector:
    return tuple(map(operator.add, a, b))


def row_major_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class IndexMap(NamedTuple):
    """Index ``i`` reads the source at ``offset + sum(i[k] * strides[k])``."""

    shape: Shape
    strides: tuple[Vector, ...]
    offset: Vector

    @classmethod
    def from_json(cls, state: Any) -> IndexMap:
        shape, strides, offset = state
        steps = tuple(tuple(map(operator.index, stride)) for stride in strides)
        if len(steps) != len(shape) or any(len(step) != len(offset) for step in steps):
            raise ValueError("the strides do not match the shape")
        return cls(checked_shape(shape, "np.load"), steps, tuple(map(operator.index, offset)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def still(self) -> Vector:
        return (0,) * len(self.offset)

    def moving_axes(self) -> list[int]:
        """The axes along which the source position changes."""
        return [
            k
            for k, (n, stride) in enumerate(zip(self.shape, self.strides, strict=True))
            if n > 1 and any(stride)
        ]

    def reach(self, source_axis: int = 0) -> tuple[int, int]:
        """The lowest and highest positions read along one axis of the source."""
        spans = [
            max(n - 1, 0) * s[source_axis] for n, s in zip(self.shape, self.strides, strict=True)
        ]
        start = self.offset[source_axis]
        return start + sum(min(span, 0) for span in spans), start + sum(
            max(span, 0) for span in spans
        )

    def subscript(self, items: Sequence[Any]) -> IndexMap:
        """Apply an expanded index of integers, slices and ``None``."""
        shape, strides, offset, axis = [], [], self.offset, 0
        for item in items:
            if item is None:
                shape.append(1)
                strides.append(self.still)
            elif item is not ...:
                length, stride = self.shape[axis], self.strides[axis]
                if isinstance(item, slice):
                    steps = range(length)[item]
                    shape.append(len(steps))
                    strides.append(scaled(stride, steps.step) if steps else stride)
                    first = steps.start if steps else 0
                elif -length <= item < length:
                    first = item % length
                else:
                    raise IndexError(
                        f"Index {item} is out of bounds for axis {axis} of length {length}."
                    )
                offset, axis = added(offset, scaled(stride, first)), axis + 1
        return IndexMap(tuple(shape), tuple(strides), offset)

    def transpose(self, axes: Sequence[int]) -> IndexMap:
        """Keep these axes, in this order. Any others stay at index 0."""
        return self._replace(
            shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes)
        )

    def broadcast_to(self, shape: Shape) -> IndexMap:
        new = len(shape) - len(self.shape)
        kept = (
            s if n == m else self.still
            for s, n, m in zip(self.strides, self.shape, shape[new:], strict=True)
        )
        return IndexMap(shape, (*[self.still] * new, *kept), self.offset)

    def diagonal(self, offset: int, first: int, second: int) -> IndexMap:
        items = [slice(None)] * len(self.shape)
        items[first], items[second] = slice(max(-offset, 0), None), slice(max(offset, 0), None)
        corner = self.subscript(items)
        rest = corner.transpose([a for a in range(len(items)) if a not in (first, second)])
        length = min(corner.shape[first], corner.shape[second])
        stride = added(corner.strides[first], corner.strides[second])
        return IndexMap((*rest.shape, length), (*rest.strides, stride), corner.offset)

    def reshape(self, shape: Shape) -> IndexMap | None:
        """The map for a row-major reshape, or None where NumPy would have to copy."""
        if shape == self.shape:
            return self
        if not self.size:
            return IndexMap(shape, (self.still,) * len(shape), self.offset)
        runs: list[tuple[int, Vector]] = []  # evenly spaced stretches, the fastest last
        for length, stride in zip(self.shape, self.strides, strict=True):
            if length > 1 and runs and runs[-1][1] == scaled(stride, length):
                runs[-1] = runs[-1][0] * length, stride
            elif length > 1:
                runs.append((length, stride))
        strides: list[Vector] = []
        left, stride = 1, self.still
        for length in reversed(shape):
            if left == 1 and runs:
                left, stride = runs.pop()
            if left % length:
                return None
            strides.append(stride)
            left, stride = left // length, scaled(stride, length)
        return IndexMap(shape, tuple(reversed(strides)), self.offset)
