"""The ``SparseArray`` type."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import accumulator
from jnpdispatch.extend import namespace as np

from .assembly import Values, as_values, assemble, concrete, leaf_of, nonzeros
from .coordinates import Indices, Shape, every_position
from .device import as_index
from .entries import Entries
from .layout import LAYOUT_VERSION
from .pattern import Pattern


class _State(NamedTuple):
    """What is stored. A large matrix's transpose shares the original's pattern and leaf.

    Products use those as they are, since moving the values costs several products. Anything else
    goes through ``SparseArray._stored``, which moves them.
    """

    pattern: Pattern
    leaf: Any  # of shape (*batch, 1, pattern.layout.size), or a placeholder
    is_transposed: bool = False


class SparseArray(extend.Operators):
    """An N-dimensional sparse array: a pattern fixed on the host, and values that JAX sees.

    Make one with the functions of :mod:`jnpdispatch.sparse`; ``SparseArray(x)`` is
    ``np.sparse.asarray(x)``. The pattern is static, so ``jit`` compiles once for each pattern.

    Examples:
      >>> A = np.sparse.asarray([[1.0, 2.0], [0.0, 3.0]])
      >>> A @ A
      SparseArray(float32[2,2], nnz=3)
      >>> print(A @ np.ones(2))
      [3. 3.]
    """

    __module__ = "jnpdispatch"
    __slots__ = ("__weakref__", "_state")
    _state: _State

    def __init__(self, x: Any) -> None:
        x = extend.convert(x, SparseArray)
        self._state = x._state if isinstance(x, SparseArray) else _State(*assemble(*nonzeros(x)))

    @classmethod
    def _new(cls, pattern: Pattern, leaf: Any, is_transposed: bool = False) -> Self:
        new = object.__new__(cls)
        new._state = _State(pattern, leaf, is_transposed)
        return new

    def _restore(self, pattern: Pattern, leaves: Sequence[Any]) -> None:
        self._state = _State(pattern, leaves[0])

    def _flipped(self) -> SparseArray:
        """The transpose of a matrix with no batch axes, on the same storage."""
        pattern, leaf, is_transposed = self._state
        return SparseArray._new(pattern, leaf, not is_transposed)

    def _stored(self) -> tuple[Pattern, Any]:
        """The array's own pattern, and its leaf in that pattern's order."""
        state = self._state
        if state.is_transposed:
            state = np.einsum("ij->ji", self._flipped())._state
            if not isinstance(state.leaf, jax.core.Tracer):
                self._state = state
        return state.pattern, state.leaf

    @property
    def _pattern(self) -> Pattern:
        return self._stored()[0]

    @property
    def _batch(self) -> Shape:
        pattern, leaf, _ = self._state
        return extend.batch_shape(leaf, (pattern.layout.size,), self)

    @property
    def _leaf(self) -> Any:
        pattern, leaf = self._stored()
        extend.batch_shape(leaf, (pattern.layout.size,), self)
        return leaf

    @property
    def shape(self) -> Shape:
        """The batch axes, if any, and then the pattern's."""
        pattern, _, is_transposed = self._state
        return self._batch + pattern.shape[:: -1 if is_transposed else 1]

    @property
    def dtype(self) -> numpy.dtype[Any]:
        """The dtype of the values."""
        pattern, leaf, _ = self._state
        extend.batch_shape(leaf, (pattern.layout.size,), self)
        dtype: numpy.dtype[Any] = leaf.dtype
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
        return self._pattern.run(Pattern.unpack, self._leaf)

    def with_values(self, values: Any) -> SparseArray:
        """The same pattern with other values, in row-major order. Leading axes are batch axes."""
        pattern, values = self._pattern, as_values(values, "SparseArray.with_values")
        if values.shape[-1:] != (pattern.nnz,):
            raise ValueError(
                f"SparseArray.with_values: the pattern has {pattern.nnz} entries, but the values "
                f"have shape {values.shape}."
            )
        return from_pattern(pattern, values)

    def prune(self) -> SparseArray:
        """Drop the entries that are zero, throughout the batch. It needs concrete values."""
        values = concrete(self.values, "SparseArray.prune")
        kept = (values != 0).any(axis=tuple(range(values.ndim - 1)))
        pattern = Pattern([c[kept] for c in self.coords], self._pattern.shape, int(kept.sum()))
        return from_pattern(pattern, values[..., kept])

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
            (self.values, jnp.asarray(indices)),
            shape=self.shape,
            indices_sorted=True,
            unique_indices=True,
        )

    def __reduce__(self) -> Any:
        return _unpickle, (type(self), self._pattern, self.values)

    def __repr__(self) -> str:
        shape = ",".join(map(str, self.shape))
        return f"{type(self).__name__}({self.dtype}[{shape}], nnz={self.nnz})"

    __str__ = extend.show_values


def _unpickle(cls: type[SparseArray], pattern: Pattern, values: Values) -> SparseArray:
    return cls._new(pattern, leaf_of(pattern, values))


def from_pattern(pattern: Pattern, values: Values) -> SparseArray:
    return SparseArray._new(pattern, leaf_of(pattern, values))


def folded_coords(x: SparseArray) -> list[Indices]:
    """The coordinates of every entry, along the batch axes too."""
    pattern, batch = x._pattern, x._batch
    if not batch:
        return list(pattern.coords)
    leading = [c.repeat(pattern.nnz) for c in every_position(batch)]
    return leading + [numpy.tile(c, math.prod(batch)) for c in pattern.coords]


def to_scipy_coo(x: SparseArray, who: str) -> Any:
    import scipy.sparse

    if not x.ndim:
        raise ValueError(f"{who}: SciPy has no sparse array without axes. Reshape it to (1,).")
    values = concrete(x.values, who).ravel()
    values = values.astype(accumulator(values.dtype))
    return scipy.sparse.coo_array((values, tuple(folded_coords(x))), shape=x.shape)


def entries(x: Any) -> Entries:
    """An operand's entries in row-major order, with any batch axes folded into the pattern."""
    if not isinstance(x, SparseArray):
        return Entries.of_dense(x)
    pattern, leaf = x._stored()
    starts = numpy.arange(math.prod(x._batch))[:, None] * pattern.layout.size
    coords = [c.astype(numpy.int64) for c in folded_coords(x)]
    return Entries(x.shape, coords, (starts + pattern.slots).ravel(), jnp.ravel(leaf))


def from_entries(found: Entries) -> SparseArray:
    return SparseArray._new(*found.store())


def from_coo(values: Any, coords: Sequence[Any], shape: Any) -> SparseArray:
    """Make a sparse array from its entries. Those at one position are added up.

    Args:
      values: a value for each entry. They may be traced. Axes before those of the coordinates are
        batch axes.
      coords: one concrete index array for each axis. An index out of range is an error. Arrays
        with several axes, as element assembly makes them, broadcast with each other and with the
        values.
      shape: the shape of the pattern.
    """
    return SparseArray._new(*assemble(values, coords, shape))


def _scatter(pattern: Pattern, leaf: Any) -> Any:
    values = pattern.unpack(leaf)
    if not pattern.shape:
        return values.sum(-1, dtype=leaf.dtype)
    dense = jnp.zeros(leaf.shape[:-2] + pattern.shape, leaf.dtype)
    if not values.size:
        return dense
    index = (..., *map(as_index, pattern.coords, pattern.shape))
    return dense.at[index].set(values, unique_indices=True, mode="promise_in_bounds")


def _to_dense(x: SparseArray) -> Any:
    return x._pattern.run(_scatter, x._leaf)


def to_coo(x: SparseArray) -> Any:
    return x.values.ravel(), folded_coords(x), x.shape


def _weight(x: Any) -> int:
    return x._state.pattern.weight if isinstance(x, SparseArray) else 0


def planned(
    rule: Callable[[extend.Call], Any], trace_scalars: bool = False
) -> Callable[[extend.Call], Any]:
    """Cache a rule's host work, and compile its device work, for each combination of patterns."""
    compiled = extend.compiled(rule, trace_scalars=trace_scalars, weight=_weight)

    def run(call: extend.Call) -> Any:
        if extend.INDEX in call.roles:
            call = call.with_operands(map(_on_host, call.operands, call.roles))
        return compiled(call)

    run.__name__ = rule.__name__
    return run


def _on_host(operand: Any, role: Any) -> Any:
    """A concrete index as NumPy data, so that it can shape a pattern."""
    is_concrete = isinstance(operand, jax.Array) and not isinstance(operand, jax.core.Tracer)
    return numpy.asarray(operand) if role is extend.INDEX and is_concrete else operand


def _flatten(x: SparseArray) -> tuple[tuple[Any], Pattern]:
    pattern, leaf = x._stored()
    return (leaf,), pattern


def _pattern_to_bytes(pattern: Pattern) -> bytes:
    stream = io.BytesIO()
    numpy.savez(stream, numpy.array([LAYOUT_VERSION, pattern.nnz, *pattern.shape]), *pattern.coords)
    return stream.getvalue()


def _pattern_from_bytes(data: bytes) -> Pattern:
    header, *coords = numpy.load(io.BytesIO(data)).values()
    version, nnz, *shape = header.tolist()
    if version != LAYOUT_VERSION:
        raise extend.FileFormatError(
            "This program was exported by a newer jnpdispatch. Upgrade it."
        )
    return Pattern(coords, tuple(shape), nnz)


extend.pytree(
    SparseArray,
    flatten=_flatten,
    restore=SparseArray._restore,
    key=lambda _: jax.tree_util.GetAttrKey("values"),
    to_bytes=_pattern_to_bytes,
    from_bytes=_pattern_from_bytes,
)
extend.container(
    SparseArray, layer="storage", materialize=_to_dense, to_coo=to_coo, from_coo=from_coo
)
extend.serializable(
    SparseArray,
    "SparseArray",
    to_state=lambda x: {"values": x.values, "coords": x.coords, "shape": x._pattern.shape},
    from_state=lambda state: from_coo(state["values"], state["coords"], state["shape"]),
    errors=(LookupError, TypeError, ValueError, OverflowError),
)
