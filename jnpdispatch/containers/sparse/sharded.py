"""A sparse matrix split by rows over a mesh.

A ``SparseArray``'s indices are constants of the compiled program, which every device would hold
whole. Here they are leaves, so that each device holds only its share.
"""

from __future__ import annotations

import functools
import json
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax.sharding import AxisType, Mesh, NamedSharding

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .array import SparseArray, from_coo, is_traced, to_coo
from .assembly import concrete
from .construct import asarray
from .coordinates import index_dtype, ranges
from .kernels import forms
from .kernels.primitives import contract
from .kernels.products import summed_in

_WIDEST_CHUNK = 8
_KEYS = tuple(map(jax.tree_util.GetAttrKey, ("values", "columns", "rows")))


class ShardedMatrix(extend.Operators):
    """A sparse matrix whose rows are split over the devices of a mesh. See :func:`shard`."""

    __module__ = "jnpdispatch.sparse"
    __slots__ = ("_leaves", "_static")

    # Leaves: values and columns by (device, position in chunk, chunk), with the column -1 for
    # padding, and each chunk's row within its device.
    def __init__(self, leaves: tuple[Any, Any, Any], static: _Static) -> None:
        self._leaves, self._static = leaves, static

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole matrix."""
        values, columns, _ = self._leaves
        if any(
            extend.is_placeholder(x) or x.shape != self._static.stored for x in (values, columns)
        ):
            raise ValueError(
                "A ShardedMatrix cannot be mapped over. Use a SparseArray, or np.to_dense."
            )
        return self._static.shape[:: -1 if self._static.transposed else 1]

    @property
    def dtype(self) -> Any:
        """The dtype of the values."""
        if extend.is_placeholder(values := self._leaves[0]):
            extend.batch_shape(values, (), self)  # raises, with advice
        return values.dtype

    @property
    def nnz(self) -> int:
        """The number of entries."""
        return self._static.nnz

    @property
    def sharding(self) -> NamedSharding:
        """The sharding of the rows, which suits the vectors that this multiplies too."""
        return NamedSharding(self._static.mesh, jax.P(self._static.axis))

    def _restore(self, static: _Static, leaves: Any) -> None:
        self._leaves, self._static = tuple(leaves), static

    def __reduce__(self) -> Any:
        return SparseArray, (_gather(self),)  # a mesh does not outlive its process

    def __deepcopy__(self, memo: Any) -> ShardedMatrix:
        copied: ShardedMatrix = jax.tree.map(jnp.copy, self)
        return copied

    def __repr__(self) -> str:
        (m, n), dtype = (
            self._static.shape[:: -1 if self._static.transposed else 1],
            getattr(self._leaves[0], "dtype", ""),
        )
        devices = self._static.stored[0]
        return f"ShardedMatrix({dtype}[{m},{n}], nnz={self.nnz}, over {devices} devices)"


class _Static(NamedTuple):
    shape: tuple[int, int]
    nnz: int
    stored: tuple[int, int, int]
    mesh: Any
    axis: str
    transposed: bool = False  # the other fields describe the matrix that was split

    @property
    def rows_each(self) -> int:
        return -(-self.shape[0] // self.stored[0])


def shard(matrix: Any, mesh: Mesh, axis_name: str | None = None) -> ShardedMatrix:
    """Split a sparse matrix into equal runs of rows, one for each device along an axis of a mesh.

    The result multiplies dense operands from either side, and scales, without leaving its
    devices. In a program of several processes, each passes the whole matrix.

    Args:
      matrix: anything that :func:`asarray` takes, with concrete values.
      mesh: the mesh.
      axis_name: the axis of the mesh. It may be left out if there is only one.
    """
    matrix = asarray(matrix)
    axis = mesh.axis_names[0] if axis_name is None and len(mesh.axis_names) == 1 else axis_name
    if matrix.ndim != 2 or matrix._batch or not matrix.size:
        raise ValueError(
            f"np.sparse.shard takes one matrix with rows and columns, not the shape {matrix.shape}."
        )
    if axis is None or axis not in mesh.axis_names:
        raise ValueError(
            f"np.sparse.shard: axis_name must be one of {mesh.axis_names}, not {axis!r}."
        )
    (rows, columns), values = matrix.coords, concrete(matrix.values, "np.sparse.shard")
    height, devices = matrix.shape[0], mesh.shape[axis]
    rows_each = -(-height // devices)
    lengths = numpy.bincount(rows, minlength=height)
    # The width that stores the least: two arrays by entry, and one by chunk.
    width = min(range(1, _WIDEST_CHUNK + 1), key=lambda w: (2 * w + 1) * (-(-lengths // w)).sum())
    chunk_counts = -(-lengths // width)
    chunk_rows, _ = ranges(numpy.zeros(height, int), chunk_counts)
    per_device = numpy.bincount(chunk_rows // rows_each, minlength=devices)
    owners, places = ranges(numpy.zeros(devices, int), per_device)
    _, ranks = ranges(numpy.zeros(height, int), lengths)
    chunks = (numpy.cumsum(chunk_counts) - chunk_counts)[rows] + ranks // width
    stored = (devices, width, max(int(per_device.max()), 1))
    stored_values = numpy.zeros(stored, values.dtype)
    stored_columns = numpy.full(stored, -1, index_dtype(matrix.shape[1]))
    stored_rows = numpy.full(stored[::2], rows_each - 1, index_dtype(height))
    at = owners[chunks], ranks % width, places[chunks]
    stored_values[at], stored_columns[at] = values, columns
    stored_rows[owners, places] = chunk_rows % rows_each
    sharding = NamedSharding(mesh, jax.P(axis))
    leaves: Any = tuple(
        jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
        for x in (stored_values, stored_columns, stored_rows)
    )
    return ShardedMatrix(
        (leaves[0], leaves[1], leaves[2]), _Static(matrix.shape, matrix.nnz, stored, mesh, axis)
    )


def _gather(x: ShardedMatrix) -> SparseArray:
    values, columns, rows = x._leaves
    columns, starts = numpy.asarray(columns), numpy.arange(len(rows)) * x._static.rows_each
    rows = numpy.broadcast_to((numpy.asarray(rows) + starts[:, None])[:, None], columns.shape)
    real = columns >= 0
    coords = (rows[real], columns[real])[:: -1 if x._static.transposed else 1]
    return from_coo(numpy.asarray(values)[real], coords, x.shape)


def _to_dense(x: ShardedMatrix) -> Any:
    return x @ jnp.eye(x.shape[1], dtype=x.dtype) if is_traced(x) else _gather(x)


def _placed(x: Any, static: _Static, spec: Any) -> Any:
    is_explicit = AxisType.Explicit in static.mesh.axis_types
    return jax.reshard(x, NamedSharding(static.mesh, spec)) if is_explicit else x


@functools.partial(jax.jit, static_argnames="transposed")
def _multiply(matrix: ShardedMatrix, x: Any, transposed: bool) -> Any:
    """``matrix @ x`` or ``matrix.T @ x``, for a matrix ``x``."""
    static, (height, width) = matrix._static, matrix._static.shape
    transposed ^= static.transposed
    by_rows, whole, devices = jax.P(static.axis), jax.P(), static.stored[0]
    dtype = jnp.result_type(matrix.dtype, x)
    wide = summed_in(dtype)
    x = x.astype(wide)
    form = forms.Shard((math.prod(static.stored[1:]), width, static.rows_each))

    def kernel(values: Any, columns: jax.Array, rows: jax.Array, x: Any) -> Any:
        output, values = forms.X if transposed else forms.Y, values.astype(wide).reshape(1, -1, 1)
        result = contract(form, output, values, x[None], rows, columns)[0]
        return jax.lax.psum(result, static.axis) if transposed else result

    spare = static.rows_each * devices - height
    if transposed:
        x = jnp.pad(_placed(x, static, whole), [(0, spare), (0, 0)]) if spare else x
    given, made = (by_rows, whole) if transposed else (whole, by_rows)
    result = jax.shard_map(
        kernel, mesh=static.mesh, in_specs=(by_rows,) * 3 + (given,), out_specs=made
    )(*matrix._leaves, _placed(x, static, given))
    if transposed and not width % devices:
        result = _placed(result, static, by_rows)
    elif spare and not transposed:
        result = _placed(result, static, whole)[:height]
    return result.astype(dtype)


extend.pytree(
    ShardedMatrix,
    flatten=lambda x: (x._leaves, x._static),
    restore=ShardedMatrix._restore,
    key=_KEYS.__getitem__,
    meaning=lambda static: json.dumps([static.shape, static.nnz, static.transposed]).encode(),
)
extend.container(
    ShardedMatrix,
    materialize=_to_dense,
    to_coo=lambda x: NotImplemented if is_traced(x) else to_coo(_gather(x)),
    outranks=[SparseArray],
)
extend.serializable(
    ShardedMatrix,
    "ShardedMatrix",
    to_state=_gather,
    from_state=asarray,
    errors=(TypeError, ValueError),
)


@extend.rule(ShardedMatrix, "matmul", "dot", note="times a dense vector or matrix, on its devices.")
def product(call: Call) -> Any:
    a, b = call.operands
    matrix, x, transposed = (a, b, False) if isinstance(a, ShardedMatrix) else (b, a, True)
    if extend.is_container(x) or np.ndim(x) not in (1, 2) or not call.uses_only():
        return NotImplemented
    if np.shape(a)[-1] != np.shape(b)[0]:
        raise call.error(f"the shapes {np.shape(a)} and {np.shape(b)} do not multiply.", TypeError)
    if x.ndim == 1:
        return _multiply(matrix, x[:, None], transposed)[:, 0]
    return _multiply(matrix, x.T, True).T if transposed else _multiply(matrix, x, False)


@extend.rule(
    ShardedMatrix,
    extend.ZERO_PRESERVING_UNARY,
    "multiply",
    "divide",
    note="on its devices, with scalars.",
)
def map_values(call: Call) -> Any:
    matrices = [x for x in call.operands if np.ndim(x)]
    if len(matrices) > 1 or (call.name == "divide" and matrices[0] is not call.operands[0]):
        return NotImplemented
    values = call.map(lambda x: x._leaves[0])
    return ShardedMatrix((values, *matrices[0]._leaves[1:]), matrices[0]._static)


@extend.rule(ShardedMatrix, "transpose", note="moves nothing.")
def transpose(call: Call) -> Any:
    (x,), axes = call.operands, call.options.axes
    if axes is not None and tuple(axes) not in ((1, 0), (-1, -2)):
        return NotImplemented
    return ShardedMatrix(x._leaves, x._static._replace(transposed=not x._static.transposed))


@extend.rule(
    ShardedMatrix,
    extend.ANY,
    via=SparseArray,
    note="is gathered into a SparseArray; if traced, made dense.",
)
def gather(call: Call) -> Any:
    if call.has_default or any(
        isinstance(x, ShardedMatrix) and is_traced(x) for x in call.operands
    ):
        return NotImplemented
    return call.map(_gather)


extend.derive(ShardedMatrix, "transpose")
