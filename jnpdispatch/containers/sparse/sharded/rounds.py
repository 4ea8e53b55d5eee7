"""Scheduling the messages of a halo exchange, as rounds of ``lax.ppermute``.

In a round, a device sends at most one message and receives at most one, and all have one length.
"""

from typing import NamedTuple

import numpy
from numpy.typing import NDArray

_MOST_PADDING = 0.5  # of what a device needs


class Round(NamedTuple):
    length: int
    pairs: tuple[tuple[int, int], ...]  # each sender, with its receiver


def scheduled(lengths: NDArray[numpy.integer], foreign: int) -> tuple[Round, ...] | None:
    """The rounds, or None if gathering the whole vector would move about as much.

    Args:
      lengths: ``lengths[i, j]`` is how many elements device ``i`` reads from device ``j``.
      foreign: how many elements a device would receive in a gather.
    """
    needs = lengths.sum(1)
    if (1 + _MOST_PADDING) * needs.max() > foreign:
        return None
    spare = _MOST_PADDING * needs
    rounds: list[tuple[int, dict[int, int], set[int]]] = []  # with receivers by sender, and alone
    messages = sorted(numpy.argwhere(lengths).tolist(), key=lambda pair: -lengths[*pair])
    for receiver, sender in messages:
        length = int(lengths[receiver, sender])
        free = (x for x in reversed(rounds) if sender not in x[1] and receiver not in x[2])
        chosen = next(free, None)  # the shortest
        if chosen is None or chosen[0] - length > spare[receiver]:
            rounds.append(chosen := (length, {}, set()))
        spare[receiver] -= chosen[0] - length
        chosen[1][sender] = receiver
        chosen[2].add(receiver)
    return tuple(Round(length, tuple(sorted(pairs.items()))) for length, pairs, _ in rounds)
