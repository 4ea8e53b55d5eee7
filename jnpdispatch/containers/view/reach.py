"""Which elements of its base a view can read. Files and pickles hold only those."""

from collections.abc import Sequence
from typing import Any

import numpy

from .index_map import IndexMap, Shape


def reached(index_map: IndexMap) -> numpy.ndarray:
    """For each position from the lowest that is read to the highest, whether it is read."""
    low, high = index_map.reach()
    mask = numpy.zeros(high - low + 1 if index_map.size else 0, bool)
    mask[:1] = True
    for axis in index_map.moving_axes() if index_map.size else ():
        length, step, done = index_map.shape[axis], abs(index_map.strides[axis][0]), 1
        while done < length:  # by doubling, since windows read far more elements than there are
            more = min(done, length - done)
            mask[more * step :] |= mask[: -more * step].copy()
            done += more
    return mask


def reached_in_leaf(
    shape: Shape, batch: Shape, index_map: IndexMap, shifts: Sequence[Any]
) -> numpy.ndarray:
    """The same for the whole of a leaf with these batch axes, given any traced offsets."""
    mask = numpy.zeros(shape, bool)
    items = numpy.arange(numpy.prod(batch, dtype=int)).reshape(batch)
    starts = index_map.reach()[0] + (numpy.asarray(shifts[0])[..., 0] if shifts else 0)
    stretch = reached(index_map)
    if mask.size:
        by_item = mask.reshape(items.size, -1)
        for item, start in set(numpy.broadcast(items, starts)):
            by_item[item, start : start + len(stretch)] |= stretch
    return mask
