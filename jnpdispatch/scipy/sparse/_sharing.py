"""Which matrices SciPy would give one array of values, such as ``A`` and ``A.T``.

There, a change in place to one is seen in the others. JAX's arrays cannot change, so a change with
JAX values has to visit the others itself.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy
import scipy.sparse

from ._base import Spelled

# The methods whose result shares its values unless it is told to copy, and for which formats.
SHARING_METHODS = {
    **dict.fromkeys(["T", "mT", "transpose"], ("csr", "csc", "coo")),
    **dict.fromkeys(["tocoo", "reshape"], ("csr", "csc", "coo", "bsr")),
    **dict.fromkeys(["real", "imag"], ("csr", "csc", "coo", "bsr", "dia")),
}


@functools.cache
def is_shared_with_coo(format: str) -> bool:
    """Whether ``coo_array(A)`` shares the values of this format, which varies with SciPy."""
    source = scipy.sparse.eye_array(2, format=format)
    return numpy.may_share_memory(scipy.sparse.coo_array(source).data, getattr(source, "data", 0))


class _Member(NamedTuple):
    matrix: weakref.ref[Spelled]
    values: weakref.ref[object]  # as they were when it joined
    group: set[int]


# By id, since matrices have no hash. Their attributes will not do: SciPy copies and pickles those.
_members: dict[int, _Member] = {}


def _values(x: Spelled) -> object:
    """The object that holds a matrix's values. It is another after ``x.data = ...``."""
    if not x._has_jax_values():
        return vars(x).get("data", x)  # a DOK matrix has no array
    data = vars(x).get("data")
    return data if isinstance(data, jax.core.Tracer) else x._plain()


def _leave(key: int) -> None:
    if member := _members.pop(key, None):
        member.group.discard(key)


def _join(x: Spelled, group: set[int]) -> None:
    key = id(x)
    _leave(key)
    _members[key] = _Member(weakref.ref(x, lambda _: _leave(key)), weakref.ref(_values(x)), group)
    group.add(key)


def _group_of(x: Spelled) -> set[int] | None:
    member = _members.get(id(x))
    return member.group if member and member.values() is _values(x) else None


def share(source: Spelled, *others: Spelled) -> None:
    """Record that other matrices hold the values of ``source``, in any arrangement."""
    group = _group_of(source)
    if group is None:
        _join(source, group := set())
    for other in others:
        _join(other, group)


def sharers(x: Spelled) -> list[Spelled]:
    """The other living matrices that still share the values of ``x``."""
    group = _group_of(x)
    members = [_members.get(key) for key in list(group or ()) if key != id(x)]
    alive = [member.matrix() for member in members if member]
    return [other for other in alive if other is not None and _group_of(other) is group]


def outdate(matrices: Iterable[Spelled]) -> None:
    """Make matrices raise when they are next read, since they have missed a change."""
    for x in matrices:
        _leave(id(x))
        x._become(x._current()._replace(data=None, is_outdated=True))
