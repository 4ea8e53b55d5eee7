"""Where each entry of a sharded matrix is stored, and which elements the devices exchange.

Each device has a run of rows, and a run of the operand. Its rows are cut into chunks of one width.
Its columns count along its own run of the operand, and then along what it receives in each round.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy
from jax.sharding import Mesh, NamedSharding
from numpy.typing import ArrayLike, NDArray

from ..coordinates import index_dtype, ranges
from . import processes
from .rounds import Round, scheduled

_WIDTHS = numpy.arange(1, 9)  # of a chunk


class Indices(NamedTuple):
    """The first axis of each is that of the devices."""

    columns: jax.Array  # by position in a chunk, and chunk. Padding has -1.
    rows: jax.Array  # of each chunk, within the device
    sends: jax.Array  # the elements of its own run that it sends, round after round


@dataclasses.dataclass(frozen=True)
class Plan:
    """Two are equal if they split one pattern in the same way."""

    digest: bytes
    mesh: Mesh
    axis: str
    shape: tuple[int, int]
    counts: tuple[int, ...] = dataclasses.field(compare=False)  # of entries, on each device
    has_diagonal: bool = dataclasses.field(compare=False)  # it is square, and stores all of it
    rounds: tuple[Round, ...] | None = dataclasses.field(compare=False)  # None gathers everything
    indices: Indices = dataclasses.field(compare=False)
    shares: Mapping[int, Share] = dataclasses.field(compare=False)  # those that this process knows

    @property
    def nnz(self) -> int:
        return sum(self.counts)

    @property
    def stored(self) -> tuple[int, ...]:
        """The shape of the values."""
        return self.indices.columns.shape

    @property
    def runs(self) -> tuple[int, ...]:
        """How many rows each device has, and how many elements of the operand."""
        return _runs(self.shape, len(self.counts))

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, jax.P(self.axis))

    @functools.cached_property
    def coords(self) -> tuple[NDArray, ...]:
        """Those of the whole matrix. If it was made from their rows, every process must ask."""
        own = {place: numpy.stack(share) for place, share in self.shares.items()}
        if len(own) < len(self.counts):
            own = dict(enumerate(processes.of_every_device(self.mesh, own, len(self.counts))))
        lists = [x + [[place * self.runs[0]], [0]] for place, x in own.items()]  # noqa: RUF005
        return tuple(numpy.concatenate(lists, 1))

    def in_chunks(self, values: NDArray, padding: int = 0) -> jax.Array:
        """As they are stored, from the values of the known shares in row-major order."""
        ends = numpy.cumsum([self.counts[place] for place in self.shares])
        pieces = dict(zip(self.shares, numpy.split(values, ends[:-1]), strict=True))
        return _on_devices(
            self.sharding,
            {i: x.in_chunks(pieces[i], self.stored[1:], padding) for i, x in self.shares.items()},
        )


class Share(NamedTuple):
    """One device's entries, in row-major order. The rows count from its first."""

    rows: NDArray
    columns: NDArray

    def chunk_counts(self, width: int) -> NDArray:
        return -(-numpy.bincount(self.rows) // width)

    def in_chunks(self, values: NDArray, shape: Sequence[int], padding: int) -> NDArray:
        lengths, counts = numpy.bincount(self.rows), self.chunk_counts(shape[0])
        chunks, positions = divmod(ranges(numpy.zeros_like(lengths), lengths)[1], shape[0])
        stored = numpy.full(shape, padding, values.dtype)
        stored[positions, (counts.cumsum() - counts)[self.rows] + chunks] = values
        return stored

    def chunk_rows(self, shape: Sequence[int], padding: int) -> NDArray:
        counts = self.chunk_counts(shape[0])
        rows = numpy.arange(len(counts), dtype=index_dtype(padding + 1)).repeat(counts)
        return numpy.pad(rows, (0, shape[1] - len(rows)), constant_values=padding)


def _runs(shape: Sequence[int], devices: int) -> tuple[int, ...]:
    return tuple(-(-length // devices) for length in shape)


def _on_devices(sharding: NamedSharding, by_place: Mapping[int, NDArray]) -> jax.Array:
    shape = sharding.mesh.shape[sharding.spec[0]], *next(iter(by_place.values())).shape

    def of_device(index: tuple[slice, ...] | None) -> NDArray:
        assert index is not None
        return by_place[index[0].start or 0][None]

    with jax.core.eval_context():
        return jax.make_array_from_callback(shape, sharding, of_device)


class _Exchange(NamedTuple):
    """Where the messages lie in the buffers, which hold one round after another."""

    rounds: Sequence[Round]
    halos: Sequence[NDArray]  # for each device, the columns that it reads from others, ascending
    run: int

    def lists(self, places: Sequence[int]) -> tuple[dict[int, NDArray], dict[int, NDArray]]:
        """For these devices: what they send, and where each element of the halo arrives."""
        total = sum(x.length for x in self.rounds)
        sends = {i: numpy.zeros(max(total, 1), index_dtype(self.run)) for i in places}
        arrivals = {i: numpy.zeros(len(self.halos[i]), int) for i in places}
        start = 0
        for length, pairs in self.rounds:
            for sender, receiver in pairs:
                halo = self.halos[receiver]
                first, last = halo.searchsorted([sender * self.run, (sender + 1) * self.run])
                slots = start + numpy.arange(last - first)
                if sender in sends:
                    sends[sender][slots] = halo[first:last] - sender * self.run
                if receiver in arrivals:
                    arrivals[receiver][first:last] = self.run + slots
            start += length
        return sends, arrivals


def _localised(share: Share, first: int, run: int, halo: NDArray, arrivals: NDArray) -> NDArray:
    """Its columns, as places in the device's own run and what it receives."""
    columns: NDArray = share.columns - first
    is_foreign = (columns < 0) | (columns >= run)
    columns[is_foreign] = arrivals[halo.searchsorted(share.columns[is_foreign])]
    return columns


def _digest(integers: NDArray) -> bytes:
    """Checkpoints hold it, so it must stay the same in every release."""
    return hashlib.sha256(integers.astype("<i8").tobytes()).digest()


def planned(
    coords: Sequence[NDArray], shape: tuple[int, int], mesh: Mesh, axis: str, places: Sequence[int]
) -> Plan:
    """The plan, from the row-major entries of some devices. Other processes give the rest."""
    devices = mesh.shape[axis]
    height, run = _runs(shape, devices)
    rows, columns = (numpy.asarray(x, index_dtype(max(shape) + devices)) for x in coords)
    shares = {}
    for place in places:
        own = slice(*rows.searchsorted([place * height, (place + 1) * height]))
        shares[place] = Share(rows[own] - place * height, columns[own])

    def of_all(own: Mapping[int, NDArray]) -> list[NDArray]:
        is_whole = len(places) == devices
        return list(own.values()) if is_whole else processes.of_every_device(mesh, own, devices)

    def table(f: Callable[[int, Share], ArrayLike]) -> NDArray:
        return numpy.stack(of_all({i: numpy.asarray(f(i, x)) for i, x in shares.items()}))

    chunks = table(lambda _, share: [share.chunk_counts(width).sum() for width in _WIDTHS])
    best = ((2 * _WIDTHS + 1) * chunks.sum(0)).argmin()  # two arrays by entry, and one by chunk
    stored = int(_WIDTHS[best]), max(int(chunks[:, best].max()), 1)
    halos = {i: numpy.unique(x.columns[x.columns // run != i]) for i, x in shares.items()}
    lengths = table(lambda i, _: numpy.bincount(halos[i] // run, minlength=devices))
    rounds = scheduled(lengths, run * (devices - 1))

    every_halo = [numpy.zeros(0, int)] * devices if rounds is None else of_all(halos)
    sends, arrivals = _Exchange(rounds or (), every_halo, run).lists(places)
    local_columns = {}
    for i, x in shares.items():
        found = x.columns if rounds is None else _localised(x, i * run, run, halos[i], arrivals[i])
        dtype = index_dtype(run * devices if rounds is None else run + len(sends[i]))
        local_columns[i] = x.in_chunks(found.astype(dtype), stored, -1)
    chunk_rows = {i: x.chunk_rows(stored, height - 1) for i, x in shares.items()}
    sharding = NamedSharding(mesh, jax.P(axis))
    indices = Indices(*(_on_devices(sharding, x) for x in (local_columns, chunk_rows, sends)))

    digests = table(lambda _, x: list(_digest(numpy.stack(x))))
    digest = _digest(numpy.append(digests, shape))
    counts, on_diagonal = table(
        lambda i, x: [len(x.rows), (x.rows + i * height == x.columns).sum()]
    ).T
    has_diagonal = bool(on_diagonal.sum() == shape[0] == shape[1])
    return Plan(
        digest, mesh, axis, shape, tuple(counts.tolist()), has_diagonal, rounds, indices, shares
    )
