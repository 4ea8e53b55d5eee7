"""Work on coordinates, done on the host by NumPy."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy

Indices = numpy.ndarray[Any, Any]
Coords = Sequence[Indices]
Shape = tuple[int, ...]

MOST = 2**31 - 1  # for an int32 index, and so for the lengths and capacity of a DynamicArray
LONGEST_SUM = 2048  # terms, whose rounding errors in single precision come to at most 6e-5
SIGN_OF_MANY = 6  # repeats in a sample, where LONGEST_SUM of them in the whole would give 16
_SAMPLED_ONE_IN = 128
_GOLDEN = 0.6180339887498949


def index_dtype(length: int) -> Any:
    return numpy.int32 if length < 2**31 else numpy.int64


def can_broadcast(*shapes: Shape) -> bool:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return all(len(set(lengths) - {1}) <= 1 for lengths in columns)


def diagonal_length(shape: Sequence[int], offset: int) -> int:
    return max(min(shape[0] + min(offset, 0), shape[1] - max(offset, 0)), 0)


def linearize(coords: Coords, shape: Sequence[int], count: int) -> Indices:
    """Row-major positions. Past 2**63 elements they are Python integers, which never overflow."""
    dtype = numpy.int64 if math.prod(shape) < 2**63 else object
    keys = coords[0].astype(dtype) if shape else numpy.zeros(count, dtype)
    for axis, length in zip(coords[1:], shape[1:], strict=True):
        keys *= length
        numpy.add(keys, axis, out=keys, dtype=dtype, casting="unsafe")
    return keys


def delinearize(keys: Indices, shape: Sequence[int]) -> list[Indices]:
    coords = []
    for length in shape[:0:-1]:
        leading = keys // max(length, 1)  # several times as fast as a remainder
        coords.append((keys - leading * max(length, 1)).astype(numpy.int64, copy=False))
        keys = leading
    return [keys.astype(numpy.int64, copy=False), *coords[::-1]] if shape else []


def ranges(starts: Indices, lengths: Indices) -> tuple[Indices, Indices]:
    """Many ranges end to end: which range each item is from, and the item."""
    owners = numpy.repeat(numpy.arange(len(lengths)), lengths)
    shifts = starts - (numpy.cumsum(lengths) - lengths)
    return owners, numpy.arange(len(owners)) + shifts.repeat(lengths)


def _sort(keys: Indices) -> tuple[Indices, Indices]:
    """The stable order that sorts keys of -1 or more, and the sorted keys."""
    places = numpy.arange(len(keys))
    if (keys[1:] >= keys[:-1]).all():
        return places, keys
    bits = len(keys).bit_length()
    if keys.dtype == object or keys.max() >= 2 ** (63 - bits):
        order = numpy.argsort(keys, kind="stable")
        return order, keys[order]
    # A plain sort is vectorised, and ten times as fast as a stable argsort.
    packed = numpy.left_shift(keys, bits, dtype=numpy.int64)
    packed |= places
    packed.sort()
    return numpy.bitwise_and(packed, 2**bits - 1, out=places), numpy.right_shift(
        packed, bits, out=packed
    )


def join(left: Indices, right: Indices) -> tuple[Indices, Indices]:
    """The positions of every pair of equal keys, in the order of ``left``."""
    order, ordered = _sort(right)
    starts = numpy.searchsorted(ordered, left)
    owners, matches = ranges(starts, numpy.searchsorted(ordered, left, "right") - starts)
    return owners, order[matches]


def locate(keys: Indices, ordered: Indices) -> Indices:
    """Where each key is among sorted, distinct keys, or -1."""
    if not len(ordered):
        return numpy.full(len(keys), -1)
    found = numpy.searchsorted(ordered, keys).clip(max=len(ordered) - 1)
    return numpy.where(ordered[found] == keys, found, -1)


def group(keys: Indices) -> tuple[Indices, Indices, Indices]:
    """The order that sorts keys, the places in it where a new key starts, and the distinct keys."""
    order, ordered = _sort(keys)
    is_first = numpy.ones(len(keys), bool)
    numpy.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    firsts = numpy.flatnonzero(is_first)
    return order, firsts, ordered if len(firsts) == len(keys) else ordered[firsts]


def every_position(shape: Shape) -> list[Indices]:
    return delinearize(numpy.arange(math.prod(shape)), shape)


def sampled_places(size: int) -> Indices:
    """Places that are evenly spread, but have no period that a pattern could share."""
    strata = numpy.arange(size // _SAMPLED_ONE_IN)
    return numpy.asarray((strata + strata * _GOLDEN % 1) * _SAMPLED_ONE_IN, int)


def repeats_often(*coords: Indices) -> bool:
    """Whether some position may occur more than ``LONGEST_SUM`` times, judging by a sample.

    Counting would cost as much as a sum over the positions.
    """
    if coords[0].size <= LONGEST_SUM:
        return False
    chosen = sampled_places(coords[0].size)
    keys = numpy.zeros(len(chosen), numpy.int64)
    for indices in coords:
        keys = keys * 1_000_003 + indices.reshape(-1)[chosen]
    keys.sort()
    return bool((keys[SIGN_OF_MANY - 1 :] == keys[: 1 - SIGN_OF_MANY]).any())
