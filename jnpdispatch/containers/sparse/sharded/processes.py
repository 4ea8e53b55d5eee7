"""What the processes of a program tell each other while they make a plan, through JAX."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy
from jax.sharding import Mesh
from numpy.typing import ArrayLike, NDArray

Arrays = dict[str, NDArray]


def from_all(mesh: Mesh, **arrays: ArrayLike) -> list[Arrays]:
    """What each process has passed, in any shapes. They all wait until every one has called it."""
    if not mesh.is_multi_process:
        return [{name: numpy.asarray(x) for name, x in arrays.items()}]
    from jax.experimental.multihost_utils import process_allgather

    numpy.savez(stream := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    own = numpy.frombuffer(stream.getvalue(), "uint8")  # as bytes, JAX narrows nothing
    with jax.core.eval_context(), jax.set_mesh(None):
        lengths = process_allgather(numpy.int32(len(own)))
        padded = process_allgather(numpy.pad(own, (0, lengths.max() - len(own))))
    return [dict(numpy.load(io.BytesIO(x[:n]))) for x, n in zip(padded, lengths, strict=True)]


def of_every_device(mesh: Mesh, own: Mapping[int, NDArray], count: int) -> list[NDArray]:
    """An array for each of ``count`` places along an axis, from those that this process has."""
    known = from_all(mesh, **{str(place): x for place, x in own.items()})
    merged = {name: x for arrays in known for name, x in arrays.items()}
    return [merged[str(place)] for place in range(count)]


def places_by_process(mesh: Mesh, axis: str) -> list[tuple[int, ...]]:
    """For each process, the places along an axis at which it has a device."""
    devices = numpy.moveaxis(mesh.devices, mesh.axis_names.index(axis), 0)
    owners = [{device.process_index for device in numpy.ravel(line)} for line in devices]
    processes = range(jax.process_count()) if mesh.is_multi_process else [jax.process_index()]
    return [tuple(i for i, x in enumerate(owners) if process in x) for process in processes]


class Entries(NamedTuple):
    """With rows that count from the top of the whole matrix."""

    rows: NDArray
    columns: NDArray
    values: NDArray


def with_owners(
    mesh: Mesh, axis: str, height: int, counts: list[int], own: Entries, who: str
) -> Entries:
    """The entries of this process's devices, in row-major order.

    Args:
      mesh: the mesh.
      axis: that along which the rows are split.
      height: the number of rows in the whole matrix.
      counts: how many of them each process has passed.
      own: this process's entries, whose rows count from its own first.
      who: the function's name, for a message.
    """
    places, each = places_by_process(mesh, axis), -(-height // mesh.shape[axis])
    shares = dict(sorted(zip(places, counts, strict=True)))  # those with the same places are copies
    if sum(shares.values()) != height or [shares[x] for x in places] != counts:
        raise ValueError(
            f"{who}: the processes passed {counts} rows, which do not add up to the {height} of "
            "global_shape. Each passes the next run of rows, in the order of the mesh's devices."
        )
    mine = places[jax.process_index() if mesh.is_multi_process else 0]
    in_turn = numpy.concatenate(list(shares)).astype(int)
    heights = numpy.clip(height - in_turn * each, 0, each)
    at = own.rows + sum(count for x, count in shares.items() if x < mine)
    run = heights.cumsum().searchsorted(at, "right")
    own = own._replace(rows=in_turn[run] * each + at - (heights.cumsum() - heights)[run])

    # Where the shares are not those of the devices, some rows change hands.
    is_mine = numpy.isin(own.rows // each, mine)
    strays = from_all(mesh, **{name: x[~is_mine] for name, x in own._asdict().items()})
    lists = [Entries(**x) for x in dict(zip(places, strays, strict=True)).values()]
    lists.append(Entries(*(x[is_mine] for x in own)))
    found = Entries(*map(numpy.concatenate, zip(*lists, strict=True)))
    kept = numpy.flatnonzero(numpy.isin(found.rows // each, mine))
    return Entries(*(x[kept[found.rows[kept].argsort(kind="stable")]] for x in found))
