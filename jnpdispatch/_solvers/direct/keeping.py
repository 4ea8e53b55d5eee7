"""Finding the host's factors again, and how long they live. The kernel's are arrays instead.

A program hands the host only values, so factors are found again by the values' content. That index
is weak. Factors live for as long as one of these holds them:

- a ``Solver``, in its ``Keeper``;
- the one concrete matrix that ``np.linalg.solve`` saw last, in ``sparse_rules.py``;
- a program whose values are traced, in its ``Keeper``: those of the last values that it saw.
"""

import hashlib
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from jnpdispatch.containers.sparse.pattern import Pattern

from .factors import Factors, Settings
from .interface import Analysis


class _Given(NamedTuple):
    settings: Settings
    dtype: numpy.dtype
    content: bytes


class Keeper:
    """Holds factors, so that they are found again."""

    factors: Factors | None = None
    last: tuple[Pattern, _Given, Factors] | None = None  # one attribute, as threads may share it


class _Known:
    """The living factors of one pattern, and its analyses. Neither holds the pattern."""

    def __init__(self) -> None:
        self.by_content = weakref.WeakValueDictionary[Hashable, Factors]()
        self.analyses: dict[str, Analysis] = {}


_known = weakref.WeakKeyDictionary[Pattern, _Known]()


def find(
    pattern: Pattern, values: NDArray, settings: Settings, keeper: Keeper | None = None
) -> Factors:
    """The factors of a matrix, made anew unless they still live. ``keeper`` then holds them."""
    given, last = _Given(settings, values.dtype, values.tobytes()), keeper and keeper.last
    # A program's next solve nearly always has the same values, and hashing them is slow.
    if last and last[0] is pattern.interned and last[1] == given:
        return last[2]
    known = _known.setdefault(pattern.interned, _Known())
    name = settings.candidates(len(values), pattern.shape[0], values.dtype)[0]
    key = values.dtype.name, hashlib.sha256(given.content).digest(), settings._replace(name=name)
    if (found := known.by_content.get(key)) is None:
        found = known.by_content.setdefault(key, Factors(pattern, values, settings, known.analyses))
    if keeper is not None:
        keeper.factors, keeper.last = found, (pattern.interned, given, found)
    return found
