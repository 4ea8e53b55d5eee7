"""The ``SparseArray`` type."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeGuard

import jax
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import accumulator

from ..linear import LinearMap
from .assembly import Values, as_values, assemble, concrete, leaf_of, nonzeros
from .coordinates import Indices, Shape
from .kernels import leaves, tiers
from .kernels.leaves import Deferred
from .pattern import Pattern
from .plan import memo
from .plan.entries import Arrangement, folded_coords
from .plan.matrices import transposition
from .spellings import SciPyMethods


class State(NamedTuple):
    """What is stored. A large matrix's transpose shares the original's pattern and leaf.

    Products use those as they are, since moving the values costs several products. Anything else
    goes through ``SparseArray._upright``, which moves them.
    """

    pattern: Pattern  # interned, unless the leaf is deferred
    leaf: Any  # of shape (*batch, *markers, pattern.layout.size), or Deferred, or a placeholder
    is_transposed: bool = False


class SparseArray(SciPyMethods):
    """An N-dimensional sparse array: a pattern fixed on the host, and values that JAX sees.

    Make one with the functions of :mod:`jnpdispatch.sparse`; ``SparseArray(x)`` is
    ``np.sparse.asarray(x)``. The pattern is static, so ``jit`` compiles once for each pattern.
    For patterns that keep changing, see :class:`jnpdispatch.sparse.DynamicArray`.

    Examples:
      >>> A = np.sparse.asarray([[1.0, 2.0], [0.0, 3.0]])
      >>> A @ A
      SparseArray(float32[2,2], nnz=3)
      >>> print(A @ np.ones(2))
      [3. 3.]
    """

    __module__ = "jnpdispatch"
    __slots__ = ("__weakref__", "_state")
    _state: State

    def __init__(self, x: Any) -> None:
        x = towards_sparse(x)
        self._state = (x if isinstance(x, SparseArray) else from_coo(*nonzeros(x)))._state

    @classmethod
    def _new(cls, pattern: Pattern, leaf: Any, is_transposed: bool = False) -> Self:
        new = object.__new__(cls)
        new._state = State(
            pattern if type(leaf) is Deferred else pattern.interned, leaf, is_transposed
        )
        return new

    def _is_donated(self) -> bool:
        leaf = self._state.leaf
        held = leaf.held if type(leaf) is Deferred else leaf
        return isinstance(held, jax.Array) and not is_traced(held) and held.is_deleted()

    def _flipped(self) -> SparseArray:
        """The transpose of a matrix with no batch axes, on the same storage."""
        pattern, leaf, is_transposed = self._state
        return SparseArray._new(pattern, leaf, not is_transposed)

    def _upright(self) -> tuple[Pattern, Any]:
        """The array's own pattern, and its leaf or the stand-in for that."""
        pattern, leaf, is_transposed = self._state
        if not is_transposed:
            return pattern, leaf
        leaf = tiers.run(_transposed_leaf, pattern, leaf)
        state = SparseArray._new(_transposition(pattern).pattern, leaf)._state
        if not isinstance(leaf, jax.core.Tracer):
            self._state = state
        return state.pattern, state.leaf

    def _stored(self) -> tuple[Pattern, Any]:
        """The interned pattern and the real leaf, as JAX sees them."""
        pattern, leaf = self._upright()
        if type(leaf) is Deferred:
            pattern, leaf, _ = self._state = State(pattern.interned, leaf.leaf(pattern))
        return pattern, leaf

    def _run(self, kernel: Callable[[Pattern, Any], Any]) -> Any:
        self._batch  # noqa: B018  (it refuses a placeholder)
        return tiers.run(kernel, *self._upright())

    @property
    def _pattern(self) -> Pattern:
        pattern, _, is_transposed = self._state
        return self._upright()[0] if is_transposed else pattern

    @property
    def _batch(self) -> Shape:
        pattern, leaf, _ = self._state
        if type(leaf) is Deferred:
            return leaf.batch
        core = (1,) * (leaves.markers(pattern) - 1) + (pattern.layout.size,)
        return extend.batch_shape(leaf, core, self, len(pattern.shape))

    @property
    def _leaf(self) -> Any:
        _, leaf = self._stored()
        self._batch  # noqa: B018  (it refuses a placeholder)
        return leaf

    @property
    def shape(self) -> Shape:
        """The batch axes, if any, and then the pattern's."""
        pattern, _, is_transposed = self._state
        return self._batch + pattern.shape[:: -1 if is_transposed else 1]

    @property
    def dtype(self) -> numpy.dtype[Any]:
        """The dtype of the values."""
        self._batch  # noqa: B018  (it refuses a placeholder)
        dtype: numpy.dtype[Any] = self._state.leaf.dtype
        return dtype

    @property
    def nnz(self) -> int:
        """The number of entries in the pattern, stored zeros included."""
        return self._state.pattern.nnz

    @property
    def sharding(self) -> Any:
        """The sharding of the stored values."""
        return self._leaf.sharding

    @property
    def coords(self) -> tuple[Indices, ...]:
        """One read-only NumPy index array for each axis of the pattern, in row-major order."""
        return self._pattern.coords

    @property
    def values(self) -> jax.Array:
        """The entries' values, in row-major order, after any batch axes."""
        values: jax.Array = self._run(leaves.unpack)
        return values

    def with_values(self, values: Any) -> SparseArray:
        """Put other values on the same pattern.

        Args:
          values: one for each entry, in row-major order. Leading axes are batch axes.

        Returns:
          A ``SparseArray``.

        Raises:
          ValueError: if the last axis is not as long as there are entries.

        Examples:
          >>> print(np.diagonal(np.to_dense(np.sparse.eye(2).with_values([3, 4]))))
          [3 4]
        """
        pattern, values = self._pattern, as_values(values, "SparseArray.with_values")
        if values.shape[-1:] != (pattern.nnz,):
            raise ValueError(
                f"SparseArray.with_values: the pattern has {pattern.nnz} entries, but the values "
                f"have shape {values.shape}."
            )
        return SparseArray._new(pattern, leaf_of(pattern, values))

    def prune(self) -> SparseArray:
        """Drop the entries that are zero, throughout the batch. It needs concrete values."""
        values = concrete(self.values, "SparseArray.prune")
        kept = (values != 0).any(axis=tuple(range(values.ndim - 1)))
        pattern = Pattern.of([c[kept] for c in self.coords], self._pattern.shape, int(kept.sum()))
        return SparseArray._new(pattern, leaf_of(pattern, values[..., kept]))

    def map(self, f: Callable[..., Any], *others: Any) -> Any:
        """Apply an elementwise function to the stored values. Unstored zeros stay zero.

        Args:
          f: takes the values of this array, and those of each of ``others``.
          others: sparse arrays with the same pattern.

        Returns:
          An array with this pattern, whatever ``f(0)`` is.

        Raises:
          ValueError: if the patterns differ.

        Examples:
          >>> print(np.to_dense(np.sparse.asarray([[0.0, 2.0]]).map(np.reciprocal)))
          [[0.  0.5]]
        """
        arrays = [self, *(SparseArray(other) for other in others)]
        if not all(self._pattern.equals(x._pattern) for x in arrays):
            raise ValueError(
                f"SparseArray.map: the arrays must have one pattern, and {arrays} do not. Put one "
                "on the other's with np.sparse.extract, or use an elementwise function."
            )
        return self.with_values(f(*(x.values for x in arrays)))

    def to_scipy(self) -> Any:
        """A ``scipy.sparse.csr_array``, or a ``coo_array`` if this is not a matrix.

        SciPy has no 16-bit floats, so those become ``float32``.
        """
        result = to_scipy_coo(self, "SparseArray.to_scipy")
        return result.tocsr() if self.ndim == 2 else result

    def to_bcoo(self) -> Any:
        """A ``jax.experimental.sparse.BCOO``, with the same batch axes."""
        from jax.experimental.sparse import BCOO

        if max(self.shape, default=0) >= 2**31 and not jax.config.read("jax_enable_x64"):
            raise OverflowError(f"A BCOO of shape {self.shape} needs jax_enable_x64.")
        indices = (
            numpy.stack(self.coords, -1) if self.coords else numpy.zeros((self.nnz, 0), "int32")
        )
        indices = indices.reshape((1,) * len(self._batch) + indices.shape)
        return BCOO(
            (self.values, jax.device_put(indices)),
            shape=self.shape,
            indices_sorted=True,
            unique_indices=True,
        )

    def block_until_ready(self) -> Self:
        """Wait until the values are computed, and return the array."""
        jax.block_until_ready(self._state.leaf)
        return self

    def __reduce__(self) -> Any:
        with jax.enable_x64(True):  # for values that were made while it was on
            return _unpickle, (type(self), self._pattern, self.values)

    def __repr__(self) -> str:
        shape = ",".join(map(str, self.shape))
        return f"{type(self).__name__}({self.dtype}[{shape}], nnz={self.nnz})"

    __str__ = extend.show_values


class Holder:
    """A mutable matrix that keeps a ``SparseArray`` of itself, as SciPy's spelling does."""

    def _plain(self) -> SparseArray:
        raise NotImplementedError

    def _values(self) -> object:
        """A tree with a tracer in it if the matrix is traced, found without converting it."""
        raise NotImplementedError


def _unpickle(cls: type[SparseArray], pattern: Pattern, values: Values) -> SparseArray:
    return cls._new(pattern, leaf_of(pattern, values))


def is_traced(*trees: Any) -> bool:
    def traced(x: object) -> bool:  # flattening either type can move its values
        if isinstance(x, Holder):
            return is_traced(x._values())
        return isinstance(x._state.leaf if isinstance(x, SparseArray) else x, jax.core.Tracer)

    return any(map(traced, jax.tree.leaves(trees, lambda x: isinstance(x, SparseArray | Holder))))


def staying_concrete(*operands: Any) -> contextlib.AbstractContextManager[Any]:
    """Results of concrete operands are concrete inside ``jit`` too, so their patterns agree."""
    return contextlib.nullcontext() if is_traced(operands) else jax.core.eval_context()


def towards_sparse(x: Any) -> Any:
    """Or else dense. A map may stand for a huge matrix, so for one the densify policy applies."""
    if isinstance(x, Holder):
        return x._plain()
    return extend.convert(x, SparseArray, "np.sparse.asarray" if isinstance(x, LinearMap) else None)


def is_sparse(x: object) -> TypeGuard[SparseArray]:
    return isinstance(x, SparseArray)


def _transposed_leaf(pattern: Pattern, leaf: Any) -> Any:
    return leaves.arrange(_transposition(pattern), functools.partial(leaves.gather, pattern, leaf))


def _transposition(pattern: Pattern) -> Arrangement:
    visits = memo.visits(pattern, transposition)
    visits.plan = visits.plan or transposition(pattern)
    plan: Arrangement = visits.plan
    return plan


def to_scipy_coo(x: SparseArray, who: str) -> Any:
    import scipy.sparse

    if not x.ndim:
        raise ValueError(f"{who}: SciPy has no sparse array without axes. Reshape it to (1,).")
    values = concrete(x.values, who).ravel()
    values = values.astype(accumulator(values.dtype))
    return scipy.sparse.coo_array(
        (values, tuple(folded_coords(x._pattern, x._batch))), shape=x.shape
    )


def from_coo(values: Any, coords: Sequence[Any], shape: Any) -> SparseArray:
    """Make a sparse array from its entries. Those at one position are added up.

    Args:
      values: a value for each entry. They may be traced. Axes before those of the coordinates are
        batch axes.
      coords: one concrete index array for each axis. An index out of range is an error. Arrays
        with several axes, as element assembly makes them, broadcast with each other and with the
        values.
      shape: the shape of the pattern.

    Returns:
      A :class:`~jnpdispatch.SparseArray`.

    Examples:
      >>> print(np.sparse.from_coo([1.0, 2.0, 3.0], ([0, 0, 1], [1, 1, 0]), (2, 2)))
      [[0. 3.]
       [3. 0.]]
    """
    return SparseArray._new(*assemble(values, coords, shape))


def to_coo(x: SparseArray) -> Any:
    return x._run(_flat_values), folded_coords(x._pattern, x._batch), x.shape


def _flat_values(pattern: Pattern, leaf: Any) -> Any:
    return leaves.unpack(pattern, leaf).ravel()
