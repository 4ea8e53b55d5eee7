"""Counting the calls on a pattern, and keeping the plans of those that come again.

The record is on the pattern, and dies with it. If threads race, at worst a plan is made twice.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ..pattern import Pattern

T = TypeVar("T")

_MOST_VISITS = 256
_FEWEST_PLANS = 4
_MOST_ENTRIES = 2**24  # the pattern's, times the number of its plans beyond those


class Visits:
    __slots__ = ("count", "plan", "settings")

    def __init__(self) -> None:
        self.count = 0
        self.plan: Any = None
        self.settings: object = None  # under which the plan was made


def visits(pattern: Pattern, key: Hashable) -> Visits:
    """The record of one kind of call. A key must not hold a pattern: use its serial."""
    found: Visits | None = pattern.memo.get(key)
    if found is None:
        if len(pattern.memo) >= _MOST_VISITS:
            pattern.memo = dict(list(pattern.memo.items())[_MOST_VISITS // 2 :])
        found = pattern.memo[key] = Visits()
    return found


def recall(pattern: Pattern, record: Visits, make: Callable[[], T], settings: object = None) -> T:
    """Count a call, and return its plan. Most calls never recur, so a first one keeps nothing."""
    record.count += 1
    plan: T = record.plan
    if plan is None or record.settings != settings:
        plan = make()
        if record.count > 1 and _has_room(pattern):
            record.plan, record.settings = plan, settings
    return plan


def _has_room(pattern: Pattern) -> bool:
    kept = sum(record.plan is not None for record in list(pattern.memo.values()))
    return (kept - _FEWEST_PLANS) * pattern.nnz < _MOST_ENTRIES
