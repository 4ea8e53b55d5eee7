"""The ``ShardedMatrix`` type, and how it is stored."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jnpdispatch import extend

from ..array import SparseArray, from_coo, is_traced, staying_concrete, to_coo
from ..assembly import as_values
from ..construct import asarray
from .plan import Indices, Plan
from .programs import Split

_KEYS = tuple(map(jax.tree_util.GetAttrKey, ("values", *Indices._fields)))


class Static(NamedTuple):
    plan: Plan
    transposed: bool = False  # the plan describes the matrix that was split
    is_earlier: bool = False  # it stands beside the leaves of version 0.5


class ShardedMatrix(extend.Operators):
    """A sparse matrix whose rows are split over the devices of a mesh. :func:`shard` makes one.

    Products exchange only the elements that a device's rows read from other devices.

    Examples:
      >>> A = np.sparse.shard(np.sparse.eye(3), jax.make_mesh((1,), ("x",)))
      >>> print((A + 2 * A) @ np.ones(3))
      [3. 3. 3.]
    """

    __module__ = "jnpdispatch.sparse"
    __slots__ = ("_leaves", "_static")

    def __init__(self, leaves: Sequence[jax.Array], static: Static) -> None:
        self._restore(static, leaves)

    def _restore(self, static: Static, leaves: Sequence[jax.Array]) -> None:
        self._leaves, self._static = tuple(leaves), static._replace(is_earlier=False)

    @property
    def _stored(self) -> jax.Array:
        """The values, by device, position in a chunk, and chunk."""
        values = self._leaves[0]
        if extend.is_placeholder(values) or values.shape != self._static.plan.stored:
            raise ValueError(
                "A ShardedMatrix cannot be mapped over. Map over its values, and call with_values."
            )
        return values

    @property
    def _has_indices(self) -> bool:
        """A gradient has none, since integers have no derivative."""
        return all(getattr(x, "dtype", None) in ("int32", "int64") for x in self._leaves[1:])

    @property
    def _split(self) -> Split:
        plan = self._static.plan
        return Split(plan, Indices(*self._leaves[1:]) if self._has_indices else plan.indices)

    def _with_stored(self, values: jax.Array) -> ShardedMatrix:
        return ShardedMatrix((values, *self._leaves[1:]), self._static)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole matrix."""
        self._stored  # noqa: B018  (it refuses a batch)
        rows, columns = self._static.plan.shape
        return (columns, rows) if self._static.transposed else (rows, columns)

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the values."""
        if extend.is_placeholder(values := self._leaves[0]):
            extend.batch_shape(values, (), self)  # raises, with advice
        return values.dtype

    @property
    def nnz(self) -> int:
        """The number of entries."""
        return self._static.plan.nnz

    @property
    def sharding(self) -> NamedSharding:
        """The sharding of the rows, which suits the vectors that this multiplies too."""
        return self._static.plan.sharding

    @property
    def values(self) -> jax.Array:
        """The entries' values in row-major order, as one array that every device holds whole."""
        if self._static.transposed:
            return gathered(self).values
        return self._split.listed(self._stored)

    def with_values(self, values: ArrayLike) -> ShardedMatrix:
        """The same pattern on the same devices, with other values, which may be traced.

        Args:
          values: one for each entry, in row-major order.

        Returns:
          A ``ShardedMatrix``.

        Raises:
          ValueError: if there is not one value for each entry.

        Examples:
          >>> A = np.sparse.shard(np.sparse.eye(2), jax.make_mesh((1,), ("x",)))
          >>> print(A.with_values(np.array([3.0, 4.0])) @ np.ones(2))
          [3. 4.]
        """
        listed = as_values(values, "ShardedMatrix.with_values")
        if listed.shape != (self.nnz,):
            raise ValueError(
                f"ShardedMatrix.with_values: the pattern has {self.nnz} entries, but the values "
                f"have shape {listed.shape}. For a batch, use jax.vmap."
            )
        if self._static.transposed:
            rows, columns = self._static.plan.coords
            listed = listed[numpy.lexsort((rows, columns)).argsort()]
        return self._with_stored(self._split.in_chunks(jnp.asarray(listed)))

    def __reduce__(self) -> tuple[object, ...]:
        return SparseArray, (gathered(self),)  # a mesh does not outlive its process

    def __deepcopy__(self, memo: object) -> ShardedMatrix:
        return self._with_stored(jnp.copy(self._leaves[0]))

    def __repr__(self) -> str:
        plan, dtype = self._static.plan, getattr(self._leaves[0], "dtype", "")
        rows, columns = plan.shape[::-1] if self._static.transposed else plan.shape
        devices = len(plan.counts)
        return f"ShardedMatrix({dtype}[{rows},{columns}], nnz={self.nnz}, over {devices} devices)"


def _first_in(tree: object) -> ShardedMatrix | None:
    leaves = jax.tree.leaves(tree, lambda x: isinstance(x, ShardedMatrix))
    return next((x for x in leaves if isinstance(x, ShardedMatrix)), None)


def holds_sharded(tree: object) -> bool:
    return _first_in(tree) is not None


def devices_of(tree: object) -> int:
    """Over how many devices the first sharded matrix in it is split, or else 1."""
    found = _first_in(tree)
    return 1 if found is None else len(found._static.plan.counts)


def gathered(x: ShardedMatrix) -> SparseArray:
    """The whole matrix, in every process."""
    plan, transposed, _ = x._static
    with staying_concrete(x._stored):
        split = x._split if is_traced(x._stored) else Split(plan, plan.indices)
        listed = split.listed(x._stored)
        values = listed if is_traced(listed) else numpy.asarray(listed.addressable_data(0))
        return from_coo(values, plan.coords[::-1] if transposed else plan.coords, x.shape)


def _meaning(static: Static) -> bytes:
    plan = static.plan
    outline = json.dumps([plan.shape, plan.nnz, static.transposed]).encode()
    return outline if static.is_earlier else outline + plan.digest


def _from_earlier(static: Static, leaves: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Version 0.5 stored the values as today, but counted columns along the whole operand."""
    plan = static.plan
    columns = numpy.concatenate([share.columns for share in plan.shares.values()])
    expected = plan.in_chunks(columns, padding=-1), plan.indices.rows
    values, *stored = (jax.device_put(x, plan.sharding) for x in leaves)
    if not all(map(jnp.array_equal, stored, expected)):
        raise ValueError(
            "The checkpoint holds a ShardedMatrix with another pattern than the target's. Restore "
            "into a matrix with the pattern that was saved."
        )
    return values, *plan.indices


extend.pytree(
    ShardedMatrix,
    flatten=lambda x: (x._leaves, x._static),
    restore=ShardedMatrix._restore,
    key=_KEYS.__getitem__,
    meaning=_meaning,
    migration=extend.Migration(
        lambda _: True,
        lambda static, leaves: (static._replace(is_earlier=True), leaves[:3]),
        _from_earlier,
    ),
)
extend.container(
    ShardedMatrix,
    materialize=gathered,
    to_coo=lambda x: to_coo(gathered(x)),
    from_coo=from_coo,  # so that a lazy identity meets it as a SparseArray
    outranks=[SparseArray],
)
extend.serializable(
    ShardedMatrix,
    "ShardedMatrix",
    to_state=gathered,
    from_state=asarray,
    errors=(TypeError, ValueError),
)
