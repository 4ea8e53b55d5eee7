"""Reading a ``BCOO`` or a ``BCSR``. Nothing else looks at one that has not been through here.

They allow much that ``todense`` honours and the rest of ``jax.experimental.sparse`` does not.
``canonical`` returns a ``BCOO`` with the same dense form in which:

- indices are at least 32 bits wide, and none is negative;
- padding has the index ``shape`` and the value zero, and passes no gradient;
- no batch axis is broadcast;
- no position repeats, unless the caller says that it only adds the values up.
"""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy

from ..assembly import concrete
from ..coordinates import Indices, Shape, every_position
from ..kernels import host, listings
from ..kernels.moves import as_int32, take, wrapped

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO, BCSR


def with_data(x: "BCOO", data: jax.Array) -> "BCOO":
    return type(x)((data, x.indices), shape=x.shape, unique_indices=x.unique_indices)


def _widened(indices: Any, length: int) -> jax.Array:
    is_wide = indices.dtype.itemsize == 8 or length >= 2**31
    return jnp.asarray(indices, jax.dtypes.canonicalize_dtype("int64" if is_wide else "int32"))


def _tidied(x: "BCOO | BCSR") -> "BCOO":
    from jax.experimental.sparse import BCOO, BCSR

    longest = max(x.shape, default=0)
    if isinstance(x, BCSR):
        columns, pointers = _widened(x.indices, longest), _widened(x.indptr, longest)
        x = BCSR((x.data, columns, pointers), shape=x.shape).to_bcoo()
    batch, indices = x.shape[: x.n_batch], _widened(x.indices, longest)
    lengths = numpy.array(x.shape[x.n_batch : x.n_batch + x.n_sparse], indices.dtype)
    lengths = lengths.reshape((1,) * (x.n_batch + 1) + lengths.shape)
    indices = jnp.broadcast_to(indices, batch + indices.shape[x.n_batch :])
    if jnp.issubdtype(x.indices.dtype, jnp.signedinteger):
        indices = jnp.where(indices < 0, indices + lengths, indices)
    is_entry = ((indices >= 0) & (indices < lengths)).all(-1)
    data = jnp.where(
        is_entry.reshape(is_entry.shape + (1,) * x.n_dense), x.data, jnp.zeros((), x.dtype)
    )
    indices = jnp.where(is_entry[..., None], indices, lengths)
    return BCOO((data, indices), shape=x.shape, unique_indices=x.unique_indices)


@functools.partial(jax.jit, static_argnames="is_linear", inline=True)
def canonical(x: "BCOO | BCSR", is_linear: bool = False) -> "BCOO":
    """See above. Summing duplicates takes a sort, which ``is_linear`` skips for floats."""
    x = _tidied(x)
    if x.unique_indices or not x.nse or (is_linear and jnp.issubdtype(x.dtype, jnp.inexact)):
        return x
    counted = with_data(x, x.data.astype(jnp.int32)) if x.dtype == bool else x
    summed = counted.sum_duplicates(nse=x.nse if x.n_sparse else 1, remove_zeros=False)
    return with_data(summed, summed.data.astype(x.dtype))


def listing(x: "BCOO | BCSR") -> list[jax.Array]:
    """Of one matrix, for the kernels that skip what is out of range and add up repeats."""
    if hasattr(x, "indptr"):
        coords = listings.owners(as_int32(x.indptr), x.nse) - 1, x.indices
    else:
        coords = x.indices[:, 0], x.indices[:, 1]
    rows, columns = (wrapped(c, length)[None] for c, length in zip(coords, x.shape, strict=True))
    return [rows, columns, jnp.full((1, 1), x.nse, jnp.int32)]


def as_matrices(x: "BCOO | BCSR") -> "BCOO":
    """Canonical but for repeats, and with its last two axes the only sparse ones."""
    tidy: BCOO = canonical(x, is_linear=True)
    if (tidy.n_sparse, tidy.n_dense) == (2, 0):
        return tidy
    laid_out = tidy.update_layout(n_batch=x.ndim - 2, n_dense=0, on_inefficient=None)  # type: ignore[arg-type]
    return _tidied(laid_out)


def to_dense(x: "BCOO | BCSR") -> jax.Array:
    tidy: BCOO = canonical(x, is_linear=True)
    if tidy.dtype == bool:  # which todense does not take
        return with_data(tidy, tidy.data.astype(jnp.int32)).todense() != 0
    return tidy.todense()


def is_traced(x: "BCOO | BCSR") -> bool:
    """Whether the pattern is traced. The values may be, either way."""
    pattern = x.indices, getattr(x, "indptr", None)
    return any(isinstance(array, jax.core.Tracer) for array in pattern)


def _indices_on_host(x: "BCOO | BCSR") -> Indices:
    """Those of the ``BCOO``, with any padding out of range."""
    given = concrete(x.indices, "np.sparse.asarray", "the indices of a BCOO")
    indices = given.clip(None, min(numpy.iinfo(given.dtype).max, 2**63 - 1)).astype(numpy.int64)
    if not hasattr(x, "indptr"):
        return indices
    pointers = concrete(x.indptr, "np.sparse.asarray", "the indices of a BCOO")
    rows = numpy.empty((*pointers.shape[:-1], x.nse), numpy.int64)
    for item in numpy.ndindex(rows.shape[:-1]):
        rows[item] = numpy.searchsorted(pointers[item], numpy.arange(x.nse), "right") - 1
    return numpy.stack(numpy.broadcast_arrays(rows, indices), -1)


def entries(x: "BCOO | BCSR") -> tuple[Any, list[Indices], Shape]:
    """The values, coordinates and shape, without padding. Positions may repeat."""
    indices, n_batch = _indices_on_host(x), x.n_batch
    batch, lengths = x.shape[:n_batch], x.shape[n_batch : n_batch + indices.shape[-1]]
    full = (*batch, x.nse, *x.data.shape[n_batch + 1 :])
    positions = every_position(full)
    indices = numpy.broadcast_to(indices, batch + indices.shape[n_batch:])
    indices = numpy.where(indices < 0, indices + numpy.array(lengths, int), indices)[
        tuple(positions[: n_batch + 1])
    ]
    real = numpy.flatnonzero(((indices >= 0) & (indices < lengths)).all(1))
    coords = [*positions[:n_batch], *indices.T, *positions[n_batch + 1 :]]
    with host.running(host.placement([x.data])):
        values = host.as_result(take(host.xp().broadcast_to(host.read(x.data), full).ravel(), real))
    return values, [c[real] for c in coords], x.shape
