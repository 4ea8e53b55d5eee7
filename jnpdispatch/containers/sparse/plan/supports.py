"""Where the result of an elementwise function can be nonzero."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy

from ..coordinates import Indices, Shape, group, join
from ..pattern import Pattern
from . import matrices
from .entries import Entries


class Operand(NamedTuple):
    pattern: Pattern
    batch: Shape


class Support(NamedTuple):
    """A pattern, and each operand's entry, or -1, at its positions. None is all, in order."""

    pattern: Pattern
    sources: Sequence[Indices | None]


def union(parts: Sequence[Entries], shape: Shape) -> Pattern:
    keys = numpy.concatenate([numpy.zeros(0, int), *(x.broadcast_to(shape).keys() for x in parts)])
    return Pattern.of_keys(group(keys)[2], shape)


def _intersection(a: Entries, b: Entries) -> Entries:
    """The positions that both have. Neither is broadcast first, which could be enormous."""
    ndim = max(len(a.shape), len(b.shape))
    a, b = a.with_rank(ndim), b.with_rank(ndim)
    shared = [axis for axis in range(ndim) if a.shape[axis] == b.shape[axis]]
    left, right = join(a.keys(shared), b.keys(shared))
    both = a.select(left)
    for axis in range(ndim):
        if a.shape[axis] == 1 and axis not in shared:
            both = both.moved(axis, b.coords[axis][right], b.shape[axis])
    return both


def support(operands: Sequence[Operand], terms: Sequence[Sequence[int]], shape: Shape) -> Support:
    """The positions at which, for some term, all the operands that it numbers have an entry."""
    patterns = [x.pattern for x in operands]
    if terms and all(not x.batch and x.pattern.shape == shape for x in operands):
        if all(map(patterns[0].equals, patterns[1:])):
            return Support(patterns[0], [None] * len(patterns))
        if len(patterns) == 2 and all(map(matrices.suits_scipy, patterns)):
            return _of_two_matrices(patterns, terms)
    found = [Entries.of_pattern(*x) for x in operands]
    parts = [functools.reduce(_intersection, [found[i] for i in term]) for term in terms]
    pattern = union(parts, shape)
    coords = pattern.coords
    return Support(pattern, [x.find(coords, pattern.nnz) for x in found])


def _of_two_matrices(patterns: Sequence[Pattern], terms: Sequence[Sequence[int]]) -> Support:
    pattern, sources = matrices.merge(*patterns)
    if not {(0,), (1,)} <= set(map(tuple, terms)):
        reached = [numpy.logical_and.reduce([sources[i] >= 0 for i in term]) for term in terms]
        kept = numpy.flatnonzero(numpy.logical_or.reduce(reached))
        pointers, columns = numpy.searchsorted(kept, pattern.pointers), pattern.trailing[0][kept]
        pattern = Pattern.of_rows(pointers, columns, pattern.shape)
        sources = [source[kept] for source in sources]
    # An operand's own pattern may already have its layout and its programs.
    return Support(next(filter(pattern.equals, patterns), pattern), sources)
