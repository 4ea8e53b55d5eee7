"""The ``DynamicArray`` type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeGuard

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from ..array import SparseArray, to_coo
from ..assembly import as_values, nonzeros
from ..coordinates import Shape, can_broadcast
from ..interop import bcoo, convert
from ..spellings import SciPyMethods
from . import assembly, entrywise
from . import slots as kernels
from .failures import spreading
from .slots import Parts, Slots, kernel


class DynamicArray(SciPyMethods):
    """A sparse matrix whose indices are leaves, and whose capacity is static.

    One compiled program serves every matrix of a shape and a capacity. Leading axes are batch
    axes, and each item of a batch may have its own pattern.

    Args:
      x: a sparse array of any type, a SciPy matrix, a ``BCOO``, a ``BCSR`` or a dense array.
      capacity: the most entries that it can hold. By default, the number of entries rounded up to
        a power of two, or for traced indices the number of their slots. A traced dense array
        needs one.

    Examples:
      >>> A = np.sparse.DynamicArray([[1.0, 2.0], [0.0, 3.0]], capacity=5)
      >>> A
      DynamicArray(float32[2,2], capacity=5)
      >>> print(A.nnz, A @ np.ones(2))
      3 [3. 3.]
    """

    __module__ = "jnpdispatch.sparse"
    __slots__ = ("__weakref__", "_capacity", "_leaves", "_parts")
    _capacity: int
    _parts: Parts  # perhaps transposed, or with a pattern that the batch shares
    _leaves: Parts | None  # the same as JAX sees it, if that is at hand

    def __init__(self, x: Any, capacity: int | None = None) -> None:
        self._hold(*_converted(x, capacity, assembly.bucket, "np.sparse.DynamicArray"))

    def _hold(self, slots: Slots, values: Any) -> None:
        is_settled = not slots.is_transposed and slots.batch == values.shape[:-2]
        self._parts, self._capacity = (slots, values), slots.capacity
        self._leaves = self._parts if is_settled else None

    @classmethod
    def _new(cls, slots: Slots, values: Any) -> Self:
        new = object.__new__(cls)
        new._hold(slots, values)
        return new

    @classmethod
    def from_coo(
        cls,
        values: Any,
        coords: Sequence[Any],
        shape: Any,
        where: Any = None,
        capacity: int | None = None,
    ) -> Self:
        """Make a matrix from its entries, which may all be traced. Duplicates are added up.

        Args:
          values: a value for each entry. Axes before those of the coordinates are batch axes.
          coords: the rows and the columns. Arrays with several axes, such as a neighbour list's,
            broadcast with each other, with the values and with ``where``.
          shape: the matrix's.
          where: false for what is no entry, such as padding. An index of any other entry that is
            negative or out of range is an error.
          capacity: by default, the number of entries given, with the masked ones. Too small a
            capacity is an error.

        Returns:
          A ``DynamicArray``.

        Examples:
          >>> A = np.sparse.DynamicArray.from_coo([1.0, 2.0], ([0, 0], [1, 1]), (2, 2))
          >>> print(A.nnz, A.capacity, A[0, 1])
          1 2 3.0
        """
        return cls._new(*assembly.from_coo(values, coords, shape, where, capacity))

    def _settled(self) -> Parts:
        """In row-major order, and with indices for each item, so that JAX can map the leaves."""
        if self._leaves is not None:
            return self._leaves
        is_abstract = jax.ShapeDtypeStruct in map(type, jax.tree.leaves(self._parts))
        leaves: Parts = (
            jax.eval_shape(_settle, *self._parts) if is_abstract else _settle(*self._parts)
        )
        if not assembly.is_traced(leaves):
            self._leaves = leaves
        return leaves

    def _unsorted(self) -> Parts:
        """The pattern and the values, for a kernel that takes the entries in any order."""
        slots, values = self._parts
        self._batch  # noqa: B018  (it refuses a placeholder)
        if self._is_gradient:
            raise extend.DispatchError(
                "This DynamicArray is a gradient, so it has values but no indices. Put it on the "
                "pattern of its argument with A.with_values(gradient.values)."
            )
        dtypes = {getattr(leaf, "dtype", None) for leaf in slots.listing}
        if dtypes != {numpy.dtype("int32")} or slots.count.shape != (*slots.batch, 1, 1):
            raise extend.DispatchError(
                f"A transform or a tree.map has changed the indices of this DynamicArray of the "
                f"shape {self.shape}. Change only its values, with .with_values or .map. For a "
                "Jacobian, use np.to_dense."
            )
        return slots, values

    def _sorted(self) -> Parts:
        slots, values = self._unsorted()
        return self._settled() if slots.is_transposed else (slots, values)

    @property
    def _batch(self) -> Shape:
        slots, values = self._parts
        batch = self._batch_of(values)
        if not extend.is_placeholder(slots.rows) and slots.batch != batch:
            return tuple(jnp.broadcast_shapes(batch, self._batch_of(slots.rows)))
        return batch

    def _batch_of(self, leaf: Any) -> Shape:
        # The count's leaf shows a Jacobian, so a batch may be shaped like the leaf.
        shape: Shape = getattr(leaf, "shape", ())
        if shape[-2:] == (1, self._capacity):
            return shape[:-2]
        return extend.batch_shape(leaf, (self._capacity,), self)

    @property
    def _is_gradient(self) -> bool:
        return bool(getattr(self._parts[0].count, "dtype", None) == jax.dtypes.float0)

    @property
    def shape(self) -> Shape:
        """The batch axes, if any, and then the matrix's."""
        return self._batch + self._parts[0].shape

    @property
    def dtype(self) -> numpy.dtype[Any]:
        """The dtype of the values."""
        self._batch  # noqa: B018  (it refuses a placeholder)
        dtype: numpy.dtype[Any] = self._parts[1].dtype
        return dtype

    @property
    def capacity(self) -> int:
        """The number of slots, used or not."""
        return self._capacity

    @property
    def sharding(self) -> Any:
        """The sharding of the stored values."""
        return self._settled()[1].sharding

    @property
    def nnz(self) -> jax.Array:
        """The number of entries, stored zeros included, in each item of the batch."""
        count: jax.Array = _unmarked(self._unsorted()[0].count, self._batch)[..., 0]
        return count

    @property
    def mask(self) -> jax.Array:
        """Which slots are used. They come first."""
        mask: jax.Array = _unmarked(self._unsorted()[0].mask, self._batch)
        return mask

    @property
    def coords(self) -> tuple[jax.Array, ...]:
        """The rows and the columns, in row-major order. An unused slot has the shape's lengths."""
        return tuple(_unmarked(indices, self._batch) for indices in self._sorted()[0].coords)

    @property
    def values(self) -> jax.Array:
        """The values in row-major order, after any batch axes. An unused slot has zero."""
        batch = self._batch
        stored = self._parts[1] if self._is_gradient else kernels.used(*self._sorted())
        values: jax.Array = _unmarked(stored, batch)
        return values

    def with_values(self, values: Any) -> DynamicArray:
        """Put other values on the same pattern.

        Args:
          values: one for each slot, so ``capacity`` of them. Leading axes are batch axes.

        Returns:
          A ``DynamicArray``.

        Raises:
          ValueError: if the values have another shape.
        """
        who = "DynamicArray.with_values"
        slots, values = self._sorted()[0], as_values(values, who)
        if values.shape[-1:] != (self.capacity,) or not can_broadcast(
            values.shape[:-1], self._batch
        ):
            raise ValueError(
                f"{who}: the values must have the shape {(*self._batch, self.capacity)}, one for "
                f"each slot, or more batch axes. They have the shape {values.shape}."
            )
        return DynamicArray._new(slots, _marked(slots, values, self._batch))

    def _derived(self, change: Callable[[DynamicArray], Parts]) -> DynamicArray:
        return spreading(DynamicArray, lambda x: DynamicArray._new(*change(x)), self)

    def with_capacity(self, capacity: int) -> DynamicArray:
        """Hold the same entries in more or fewer slots.

        Args:
          capacity: the number of slots. Fewer than there are entries is an error.

        Returns:
          A ``DynamicArray``.
        """
        who = "DynamicArray.with_capacity"
        return self._derived(lambda x: _resized(*x._unsorted(), capacity, who))

    def prune(self) -> DynamicArray:
        """Drop the entries that are zero, and keep the capacity."""
        return self._derived(lambda x: _pruned(*x._unsorted()))

    def map(self, f: Callable[..., Any], *others: Any) -> DynamicArray:
        """Apply an elementwise function to the stored values. Unstored zeros stay zero.

        Args:
          f: takes the values of this array, and those of each of ``others``.
          others: sparse arrays with the same pattern.

        Returns:
          An array with this pattern, whatever ``f(0)`` is.

        Raises:
          ValueError: if the patterns differ.

        Examples:
          >>> print(np.to_dense(np.sparse.DynamicArray([[0.0, 2.0]]).map(np.reciprocal)))
          [[0.  0.5]]
        """
        slots, values = self._sorted()
        parts = [as_dynamic(other, "DynamicArray.map")._sorted() for other in others]
        return DynamicArray._new(*entrywise.apply(f, slots, values, parts))

    def to_scipy(self) -> Any:
        """A ``scipy.sparse.csr_array``, or for a batch a ``coo_array``. It must be concrete."""
        return convert.asarray(self).to_scipy()

    def to_bcoo(self) -> Any:
        """A ``jax.experimental.sparse.BCOO``, whose padding is the unused slots."""
        from jax.experimental.sparse import BCOO

        arrays = self.values, jnp.stack(self.coords, -1)
        return BCOO(arrays, shape=self.shape, indices_sorted=True, unique_indices=True)

    def __reduce__(self) -> Any:
        return _unpickle, (type(self), self.shape[-2:], self.values, *self.coords, self.nnz)

    def __repr__(self) -> str:
        shape = ",".join(map(str, self.shape))
        return f"{type(self).__name__}({self.dtype}[{shape}], capacity={self.capacity})"

    __str__ = extend.show_values


def _unpickle(
    cls: type[DynamicArray], shape: Shape, values: Any, rows: Any, columns: Any, nnz: Any
) -> DynamicArray:
    values, rows, columns, count = (
        jnp.asarray(x[..., None, :]) for x in (values, rows, columns, nnz[..., None])
    )
    return cls._new(Slots(rows, columns, count, tuple(shape)), values)


def is_dynamic(x: object) -> TypeGuard[DynamicArray]:
    return isinstance(x, DynamicArray)


def has_traced_indices(x: Any) -> bool:
    if is_dynamic(x):
        return assembly.is_traced(x._parts[0])
    return convert.is_bcoo_or_bcsr(x) and bcoo.is_traced(x)


def is_any_sparse(x: object) -> bool:
    return isinstance(x, SparseArray | DynamicArray) or convert.is_foreign(x)


def either(x: Any) -> SparseArray | DynamicArray:
    """A ``DynamicArray`` if it is one or must be, and else a ``SparseArray``."""
    return DynamicArray(x) if is_dynamic(x) or has_traced_indices(x) else convert.asarray(x)


def as_dynamic(x: Any, who: str) -> DynamicArray:
    """Any matrix, with no slot to spare unless it has them already."""
    return x if is_dynamic(x) else DynamicArray._new(*_converted(x, None, int, who))


def _converted(x: Any, capacity: int | None, default: Callable[[int], int], who: str) -> Parts:
    if is_dynamic(x):
        wanted = x.capacity if capacity is None else capacity
        return x._derived(lambda x: _resized(*x._unsorted(), wanted, who))._parts
    if has_traced_indices(x):
        assembly.check_matrix(x.shape, who)
        x = bcoo.as_matrices(x)
        capacity = assembly.checked_capacity(x.nse if capacity is None else capacity, who)
        return kernels.fitted(assembly.from_bcoo(x, capacity), who)
    if (entries := convert.foreign_entries(x)) is None:
        x = extend.convert(x, SparseArray)
        if isinstance(x, SparseArray):
            is_matrix = len(x._pattern.shape) >= 2
            entries = (x.values, x.coords, x._pattern.shape) if is_matrix else to_coo(x)
        elif assembly.is_traced(x):
            return _from_traced_dense(np.to_dense(x), capacity, who)
        else:
            entries = nonzeros(x)
    values, coords, shape = entries
    size = default if capacity is None else capacity
    return assembly.from_host(as_values(values, who), coords, shape, size, who)


def _from_traced_dense(x: jax.Array, capacity: int | None, who: str) -> Parts:
    assembly.check_matrix(x.shape, who)
    if capacity is None:
        raise extend.DispatchError(
            f"{who}: the nonzeros of a traced dense array cannot be counted. Pass capacity=."
        )
    parts = assembly.from_dense(x, x.astype(bool), assembly.checked_capacity(capacity, who))
    return kernels.fitted(parts, who)


def _resized(slots: Slots, values: Any, capacity: int, who: str) -> Parts:
    capacity = assembly.checked_capacity(capacity, who)
    if capacity == slots.capacity:
        return slots, values
    parts: Parts = kernels.resized(slots, values, capacity)
    return parts if capacity > slots.capacity else kernels.fitted(parts, who)


@kernel()
def _settle(slots: Slots, values: Any) -> Any:
    parts = kernels.upright(slots, values) if slots.is_transposed else (slots, values)
    batch = jnp.broadcast_shapes(slots.batch, values.shape[:-2])
    return jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape[-2:]), parts)


@kernel("batch")
def _unmarked(leaf: Any, batch: Shape) -> jax.Array:
    return jnp.broadcast_to(leaf[..., 0, :], (*batch, leaf.shape[-1]))


@kernel("batch")
def _marked(slots: Slots, values: Any, batch: Shape) -> Any:
    leaf = kernels.used(slots, values[..., None, :])
    return jnp.broadcast_to(leaf, jnp.broadcast_shapes(leaf.shape, (*batch, 1, 1)))


@kernel()
def _pruned(slots: Slots, values: Any) -> Parts:
    return kernels.filtered(slots, values, values.astype(bool))
