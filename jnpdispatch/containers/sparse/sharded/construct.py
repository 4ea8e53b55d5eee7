"""``np.sparse.shard``, from a whole matrix or from each process's own rows."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import jax
import numpy
from jax.sharding import Mesh

from jnpdispatch import extend

from ...linear.parts import Matrix
from ..array import SparseArray, is_traced, staying_concrete
from ..construct import asarray
from ..pattern import Pattern
from . import processes
from .matrix import ShardedMatrix, Static
from .plan import Plan, planned
from .programs import Split

_WHO = "np.sparse.shard"
_plans = weakref.WeakKeyDictionary[Pattern, dict[tuple[Mesh, str], Plan]]()


def shard(
    matrix: Matrix,
    mesh: Mesh,
    axis_name: str | None = None,
    *,
    global_shape: Sequence[int] | None = None,
) -> ShardedMatrix:
    """Split a sparse matrix into equal runs of rows, one for each device along an axis of a mesh.

    Args:
      matrix: anything that :func:`asarray` takes. Its values may be traced.
      mesh: the mesh.
      axis_name: the axis of the mesh. It may be left out if there is only one.
      global_shape: the shape of the whole matrix, if ``matrix`` is only this process's rows, with
        all the columns. Every process must then make the call, with concrete values. Their rows
        follow one another in the order of the mesh's devices, and may differ in number.

    Returns:
      A :class:`ShardedMatrix`.

    Raises:
      ValueError: on every process, if any one's rows do not fit ``global_shape``.

    Examples:
      >>> np.sparse.shard(np.sparse.eye(3), jax.make_mesh((1,), ("x",)))
      ShardedMatrix(float32[3,3], nnz=3, over 1 devices)
    """
    axis = mesh.axis_names[0] if axis_name is None and len(mesh.axis_names) == 1 else axis_name
    if axis is None or axis not in mesh.axis_names:
        raise ValueError(f"{_WHO}: axis_name must be one of {mesh.axis_names}, not {axis!r}.")
    if global_shape is not None and mesh.is_multi_process:
        return _of_own_rows(matrix, mesh, axis, global_shape)
    with staying_concrete(matrix):
        whole = asarray(matrix)
    _check_shape(whole.shape)
    if global_shape is not None and whole.shape != tuple(global_shape):
        raise ValueError(
            f"{_WHO}: the mesh's one process passed the shape {whole.shape}, which does not add "
            f"up to the global_shape {tuple(global_shape)}. Pass all the rows, with every column."
        )
    return _of_whole(whole, mesh, axis)


def _check_shape(shape: Sequence[int]) -> None:
    if len(shape) != 2 or not all(shape):
        raise ValueError(f"{_WHO} takes one matrix with rows and columns, not the shape {shape}.")


def _of_whole(matrix: SparseArray, mesh: Mesh, axis: str) -> ShardedMatrix:
    if matrix._batch:
        raise ValueError(f"{_WHO} takes one matrix, not a batch of shape {matrix.shape}.")
    known, (rows, columns) = _plans.setdefault(matrix._pattern.interned, {}), matrix.shape
    if (mesh, axis) not in known:
        places = range(mesh.shape[axis])
        known[mesh, axis] = planned(matrix.coords, (rows, columns), mesh, axis, places)
    plan = known[mesh, axis]
    with staying_concrete(matrix):
        values = matrix.values
    if is_traced(values):
        stored = Split(plan, plan.indices).in_chunks(values)
    else:
        stored = plan.in_chunks(numpy.asarray(values))
    return ShardedMatrix((stored, *plan.indices), Static(plan))


def _own_entries(matrix: Matrix, global_shape: Sequence[int]) -> tuple[int, processes.Entries]:
    _check_shape(shape := extend.checked_shape(global_shape, _WHO))
    if is_traced(matrix):
        raise ValueError(
            "the values are traced, but a transform sees only arrays of the whole mesh. Shard the "
            "pattern outside it, and inside scale its rows and columns, or call with_values."
        )
    with jax.core.eval_context(), jax.set_mesh(None):
        own = asarray(matrix)
        if own.ndim != 2 or own.shape[1] != shape[1]:
            raise ValueError(
                f"rows of the shape {own.shape} do not fit the global_shape {shape}. Give them "
                "the whole matrix's columns."
            )
        rows, columns = (x.astype("int64") for x in own.coords)
        return own.shape[0], processes.Entries(rows, columns, numpy.asarray(own.values))


def _of_own_rows(matrix: Matrix, mesh: Mesh, axis: str, shape: Sequence[int]) -> ShardedMatrix:
    """No process raises until all know of the problem, since the others would wait for ever."""
    try:
        count, entries = _own_entries(matrix, shape)
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        reports = processes.from_all(mesh, problem=str(error))
    else:
        dtype = entries.values.dtype.name
        reports = processes.from_all(mesh, count=count, shape=shape, dtype=dtype)
    for process, report in enumerate(reports):
        if "problem" in report:
            raise ValueError(f"{_WHO}, in process {process}: {report['problem']}")
    outlines = [(tuple(x["shape"].tolist()), str(x["dtype"])) for x in reports]
    if len(set(outlines)) > 1:
        raise ValueError(f"{_WHO}: every process needs one global_shape and dtype, not {outlines}.")

    (height, width), counts = outlines[0][0], [int(x["count"]) for x in reports]
    as_bytes = entries._replace(values=entries.values.view(f"V{entries.values.itemsize}"))
    rows, columns, values = processes.with_owners(mesh, axis, height, counts, as_bytes, _WHO)
    places = processes.places_by_process(mesh, axis)[jax.process_index()]
    plan = planned((rows, columns), (height, width), mesh, axis, places)
    stored = plan.in_chunks(values.view(entries.values.dtype))
    return ShardedMatrix((stored, *plan.indices), Static(plan))
