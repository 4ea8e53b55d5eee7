"""Counting what the devices send each other, from the text of a compiled program."""

import math
import re
from collections import Counter
from typing import NamedTuple

import numpy

_KINDS = "collective-permute|all-reduce|all-gather|reduce-scatter|all-to-all"


class Traffic(NamedTuple):
    """Bytes for each device, and how often each kind of collective appears."""

    sent: numpy.ndarray
    received: numpy.ndarray
    counts: Counter


def _bytes(types):
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in arrays
    )


def traffic(text, devices):
    """Any collective but a permutation counts as its result's size, both ways, on every device."""
    found = Traffic(numpy.zeros(devices, int), numpy.zeros(devices, int), Counter())
    for types, kind, rest in re.findall(rf" = (.*?) ({_KINDS})\((.*)", text):
        found.counts[kind] += 1
        senders = receivers = slice(None)
        if pairs := re.search(r"source_target_pairs=(\S*)", rest):
            senders, receivers = numpy.array(re.findall(r"\d+", pairs[1]), int).reshape(-1, 2).T
        found.sent[senders] += _bytes(types)
        found.received[receivers] += _bytes(types)
    return found


def innermost_loop(text):
    """The body of the most deeply nested loop that multiplies by a sharded matrix."""
    bodies = set(re.findall(r"body=(%[\w.-]+)", text))
    computations = [x for x in text.split("\n\n") if x.lstrip().partition(" ")[0] in bodies]
    (found,) = (x for x in computations if "collective-permute" in x and " while(" not in x)
    return found
