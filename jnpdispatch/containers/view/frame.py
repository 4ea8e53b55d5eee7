"""Reading a strided view with slices, reshapes and transposes, which XLA fuses.

A view is laid over the axes of its base. Each of those is a track, and each axis of the view runs
along one track. For ``base.reshape(3, 4)[:, 1:3]``, with a base of 12 elements::

    track      0  1  2  3  4  5  6  7  8  9 10 11      start 1
    axis 0        ^           ^           ^            a run of length 3 and step 4
    axis 1        ^  ^                                 a run of length 2 and step 1

Runs nest when each step is at least the extent of the runs after it. Then a slice and a reshape
read them. Runs that overlap, as sliding windows do, need a gather along that one track.

Invariant: steps are positive, and a track starts at the lowest position that is read. Reversed
and broadcast axes are restored last, by ``arrange``.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from .index_map import IndexMap, Shape, row_major_strides
from .mapped import axis_indices, position


class Run(NamedTuple):
    """One axis of a view, as steps along one axis of the base."""

    axis: int
    length: int
    step: int  # positive; the view's own stride tells whether it runs backwards


class Track(NamedTuple):
    """One axis of the base, and the axes of the view that move along it, widest step first."""

    start: int
    runs: tuple[Run, ...]


def extent(runs: Sequence[Run]) -> int:
    return 1 + sum((run.length - 1) * run.step for run in runs)


def overlaps(runs: Sequence[Run]) -> bool:
    """False if the runs nest, so that they certainly read each element once."""
    return any(extent(runs[i + 1 :]) > run.step for i, run in enumerate(runs))


def find_tracks(index_map: IndexMap, base_shape: Shape) -> tuple[Shape, list[Track]]:
    """Lay a view over the base's own axes if it follows them, and else over the flat base."""
    units = row_major_strides(base_shape)
    runs: list[list[Run]] = [[] for _ in base_shape]
    for axis in index_map.moving_axes():
        stride = abs(index_map.strides[axis][0])
        track = next(j for j, unit in enumerate(units) if stride % unit == 0 and base_shape[j] > 1)
        runs[track].append(Run(axis, index_map.shape[axis], stride // units[track]))
    lowest = index_map.reach()[0]
    tracks = [
        Track(lowest // unit % length, tuple(sorted(along, key=lambda run: -run.step)))
        for unit, length, along in zip(units, base_shape, runs, strict=True)
    ]
    if len(tracks) <= 1 or all(
        t.start + extent(t.runs) <= n for t, n in zip(tracks, base_shape, strict=True)
    ):
        return base_shape, tracks
    return find_tracks(index_map, (math.prod(base_shape),))


def cut(x: jax.Array, axis: int, start: int, runs: Sequence[Run]) -> jax.Array:
    """Replace one axis of ``x`` by an axis for each run."""
    if not runs:
        return lax.index_in_dim(x, start, axis, keepdims=False)
    (_, length, step), *rest = runs
    if not rest:
        return lax.slice_in_dim(x, start, start + extent(runs), step, axis)
    if extent(rest) > step:
        shape = tuple(run.length for run in runs)
        steps = IndexMap(shape, tuple((run.step,) for run in runs), (start,))
        return x.at[(slice(None),) * axis + (position(steps, axis_indices(shape)),)].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
    lead = min(start % step, step - extent(rest))
    end = start - lead + length * step
    if end > x.shape[axis]:
        x = jnp.pad(x, [(0, (end - x.shape[axis]) * (i == axis)) for i in range(x.ndim)])
    rows = lax.slice_in_dim(x, start - lead, end, 1, axis)
    return cut(
        rows.reshape(*x.shape[:axis], length, step, *x.shape[axis + 1 :]), axis + 1, lead, rest
    )


def arrange(
    x: jax.Array, axes: Sequence[int], index_map: IndexMap, wanted: Sequence[int]
) -> jax.Array:
    """From an array with some of a view's axes, running forwards, to the ``wanted`` axes."""
    backwards = [i for i, axis in enumerate(axes) if index_map.strides[axis][0] < 0]
    x = jnp.transpose(lax.rev(x, backwards) if backwards else x, numpy.argsort(axes).tolist())
    shape = [index_map.shape[axis] for axis in wanted]
    return (
        x
        if len(axes) == len(wanted)
        else lax.broadcast_in_dim(x, shape, [wanted.index(a) for a in sorted(axes)])
    )


def read(base: jax.Array, index_map: IndexMap) -> jax.Array:
    if not index_map.size:
        return jnp.zeros_like(base, shape=index_map.shape)
    shape, tracks = find_tracks(index_map, base.shape)
    x = base.reshape(shape)
    for j in reversed(range(len(tracks))):
        x = cut(x, j, *tracks[j])
    axes = [run.axis for track in tracks for run in track.runs]
    return arrange(x, axes, index_map, range(len(index_map.shape)))
