"""What is known of a mirrored function before any call: its original, its entry, its targets."""

import functools
from collections.abc import Callable
from typing import Any

from .._catalog import Entry, Family
from .parameters import Parameters
from .table import Target


class UniqueName(str):
    """The name of someone else's function. Two may share a spelling, and yet not handlers."""

    __slots__ = ()
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__


class Definition:
    """A mirrored function, without the means to dispatch it.

    Attributes:
      label: how messages spell it.
      source: the module that it mirrors a name of, if any.
      key: what the table files its handlers under. Aliases share one.
      targets: what a rule may be registered for to cover it, most specific first.
    """

    public: Any  # the function or ufunc that users call

    def __init__(
        self, original: Callable[..., Any], entry: Entry, label: str, source: str | None = None
    ) -> None:
        self.original = original
        self.entry = entry
        self.label = label
        self.source = source
        self.key = UniqueName(entry.name) if entry.is_foreign else entry.name
        self.targets: list[Target] = [self.key, None]
        if entry.family is not Family.UNCLASSIFIED:
            self.targets[1:1] = *sorted(entry.traits, key=lambda trait: trait.name), entry.family

    @functools.cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.original, self.entry)
