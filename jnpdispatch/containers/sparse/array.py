"""The ``SparseArray`` type."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import accumulator, checked_shape
from jnpdispatch.extend import namespace as np

from .coordinates import Indices, Shape, every_position, group, linearize
from .device import add_at, as_index
from .entries import Entries
from .layout import LAYOUT_VERSION
from .pattern import Pattern

_BYTES_PER_ENTRY = 24  # what a compiled program keeps alive: a pattern, a layout and indices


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
    # (pattern, leaf), or a matrix that this is the transpose of. Products use that as it is,
    # since moving its values into the transpose's order costs several products.
    _state: Any

    def __init__(self, x: Any) -> None:
        from .construct import asarray

        self._state = asarray(x)._stored()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _register_pytree(cls)

    @classmethod
    def _new(cls, state: Any) -> SparseArray:
        new = object.__new__(cls)
        new._state = state
        return new

    def _stored(self) -> tuple[Pattern, Any]:
        state = self._state
        if isinstance(state, SparseArray):
            state = np.einsum("ij->ji", state)._state
            if not isinstance(state[1], jax.core.Tracer):
                self._state = state
        stored: tuple[Pattern, Any] = state
        return stored

    @property
    def _pattern(self) -> Pattern:
        return self._stored()[0]

    @property
    def _batch(self) -> Shape:
        pattern, leaf = self._stored()
        return extend.batch_shape(leaf, (pattern.layout.size,), self)

    @property
    def _leaf(self) -> Any:
        pattern, leaf = self._stored()
        extend.batch_shape(leaf, (pattern.layout.size,), self)
        return leaf

    @property
    def shape(self) -> Shape:
        """The batch axes, if any, and then the pattern's."""
        if isinstance(self._state, SparseArray):
            return self._state.shape[::-1]
        return self._batch + self._pattern.shape

    @property
    def dtype(self) -> Any:
        """The dtype of the values."""
        return self._state.dtype if isinstance(self._state, SparseArray) else self._leaf.dtype

    @property
    def nnz(self) -> int:
        """The number of entries in the pattern, stored zeros included."""
        return self._state.nnz if isinstance(self._state, SparseArray) else self._pattern.nnz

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
        values: jax.Array = self._pattern.run(Pattern.unpack, self._leaf)
        return values

    def with_values(self, values: Any) -> SparseArray:
        """The same pattern with other values, in row-major order. Leading axes are batch axes."""
        pattern, values = self._pattern, _as_values(values)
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
        import scipy.sparse

        values = concrete(self.values, "SparseArray.to_scipy").ravel()
        values = values.astype(accumulator(values.dtype))
        result = scipy.sparse.coo_array((values, tuple(folded_coords(self))), shape=self.shape)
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
        name = type(self).__name__
        try:
            return f"{name}({self.dtype}[{','.join(map(str, self.shape))}], nnz={self.nnz})"
        except (TypeError, ValueError):
            pattern, leaf = self._stored()
            return f"{name}(shape={pattern.shape}, nnz={pattern.nnz}, leaf={type(leaf).__name__})"


def _unpickle(cls: type[SparseArray], pattern: Pattern, values: Any) -> SparseArray:
    return cls._new(from_pattern(pattern, values)._state)


def concrete(x: Any, who: str, what: str = "the values") -> Indices:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
        raise extend.DispatchError(
            f"{who}: a SparseArray's pattern is fixed on the host, so {what} cannot be traced. "
            "Inside jit even np.arange(3) is traced: use NumPy arrays (numpy.arange), or do this "
            "outside the transform."
        )
    return numpy.asarray(x)


def _as_values(values: Any) -> Any:
    """A JAX array as it is, and anything else as a NumPy array of the dtype that JAX would give."""
    if isinstance(values, numpy.ndarray):
        return values.astype(
            jax.dtypes.canonicalize_dtype(values.dtype.newbyteorder("=")), copy=False
        )
    return np.to_dense(values)


def from_pattern(pattern: Pattern, values: Any) -> SparseArray:
    if isinstance(values, numpy.ndarray):
        # Our own copy: on the CPU, JAX may keep using the memory that it is given.
        stored = pattern.by_slot(values, 0)
        leaf = jax.device_put((stored.copy() if stored is values else stored)[..., None, :])
    else:
        leaf = pattern.run(Pattern.pack, values.astype(values.dtype))
    return SparseArray._new((pattern, leaf))


def folded_coords(x: SparseArray) -> list[Indices]:
    """The coordinates of every entry, along the batch axes too."""
    pattern, batch = x._pattern, x._batch
    if not batch:
        return list(pattern.coords)
    leading = [c.repeat(pattern.nnz) for c in every_position(batch)]
    return leading + [numpy.tile(c, math.prod(batch)) for c in pattern.coords]


def entries(x: Any) -> Entries:
    """An operand's entries in row-major order, with any batch axes folded into the pattern."""
    if not isinstance(x, SparseArray):
        return Entries.of_dense(x)
    pattern, leaf = x._stored()
    starts = numpy.arange(math.prod(x._batch))[:, None] * pattern.layout.size
    coords = [c.astype(numpy.int64) for c in folded_coords(x)]
    return Entries(x.shape, coords, (starts + pattern.slots).ravel(), leaf.ravel())


def from_entries(found: Entries) -> SparseArray:
    return SparseArray._new(found.store())


def from_coo(values: Any, coords: Sequence[Any], shape: Any) -> SparseArray:
    """Make a sparse array from its entries. Those at one position are added up.

    Args:
      values: a value for each entry. They may be traced, and leading axes are batch axes.
      coords: one concrete index array for each axis. An index out of range is an error.
      shape: the shape of the pattern.
    """
    who = "np.sparse.from_coo"
    shape, values = checked_shape(shape, who), _as_values(values)
    axes = [concrete(c, who, "the coordinates") for c in coords]
    if len(axes) != len(shape):
        raise ValueError(
            f"{who}: the shape {shape} needs {len(shape)} index arrays, not {len(axes)}."
        )
    if not values.ndim and axes:
        values = jnp.broadcast_to(values, axes[0].shape)
    for axis, (c, length) in enumerate(zip(axes, shape, strict=True)):
        if c.shape != values.shape[-1:] or c.ndim != 1:
            raise ValueError(
                f"{who}: the values have shape {values.shape}, but axis {axis} has indices of "
                f"shape {c.shape}."
            )
        if c.size and c.dtype.kind not in "iu":
            raise TypeError(
                f"{who}: indices must be integers, but those of axis {axis} are {c.dtype}."
            )
        if c.size and not 0 <= c.min() <= c.max() < length:
            bad = c.min() if c.min() < 0 else c.max()
            raise IndexRangeError(
                f"{who}: the index {bad} is out of range for axis {axis} of the shape {shape}."
            )
    count = values.shape[-1]
    order, firsts = group(linearize(axes, shape, count))
    distinct = order[firsts]
    pattern = Pattern([c[distinct] for c in axes], shape, len(firsts))
    if not isinstance(values, jax.core.Tracer) and not getattr(values, "committed", False):
        values = numpy.asarray(values)[..., order]
        if pattern.nnz < count:
            values = numpy.add.reduceat(values, firsts, -1, accumulator(values.dtype)).astype(
                values.dtype
            )
        return from_pattern(pattern, values)
    slots = numpy.empty(count, numpy.int64)
    slots[order] = pattern.slots.repeat(numpy.diff(firsts, append=count))
    wide = jnp.moveaxis(values, -1, 0).astype(accumulator(values.dtype))
    total = add_at(jnp.zeros((pattern.layout.size, *wide.shape[1:]), wide.dtype), [slots], wide)
    return SparseArray._new(
        (pattern, jnp.moveaxis(total, 0, -1)[..., None, :].astype(values.dtype))
    )


class IndexRangeError(IndexError, ValueError):
    """An entry lies outside the shape."""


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


def _to_coo(x: SparseArray) -> Any:
    return x.values.ravel(), folded_coords(x), x.shape


def _weight(x: Any) -> int:
    return _BYTES_PER_ENTRY * x.nnz if isinstance(x, SparseArray) else 0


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


def _register_pytree(cls: type[SparseArray]) -> None:
    def flatten(x: SparseArray) -> Any:
        pattern, leaf = x._stored()
        return (leaf,), pattern

    def flatten_with_keys(x: SparseArray) -> Any:
        (leaf,), pattern = flatten(x)
        return ((jax.tree_util.GetAttrKey("values"), leaf),), pattern

    jax.tree_util.register_pytree_with_keys(
        cls, flatten_with_keys, lambda pattern, leaves: cls._new((pattern, *leaves)), flatten
    )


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


_register_pytree(SparseArray)
jax.export.register_pytree_node_serialization(
    SparseArray,
    serialized_name="jnpdispatch.SparseArray",
    serialize_auxdata=_pattern_to_bytes,
    deserialize_auxdata=_pattern_from_bytes,
)
extend.container(
    SparseArray, layer="storage", materialize=_to_dense, to_coo=_to_coo, from_coo=from_coo
)
extend.serializable(
    SparseArray,
    "SparseArray",
    to_state=lambda x: {"values": x.values, "coords": x.coords, "shape": x._pattern.shape},
    from_state=lambda state: from_coo(state["values"], state["coords"], state["shape"]),
)
