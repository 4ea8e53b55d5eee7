"""A sample factory and a dense oracle for each built-in container."""

import jax.numpy as jnp
import numpy
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR

import jnpdispatch as np


def with_holes(values):
    """Zeros in no tidy arrangement, which leave a matrix's diagonal alone."""
    holes = (numpy.arange(values.size) * 7 % 5 % 2 == 1).reshape(values.shape)
    return numpy.where(holes, numpy.zeros((), values.dtype), values)


def sparse(values):
    return np.sparse.asarray(with_holes(values))


def sparse_oracle(x):
    return jnp.zeros(x.shape, x.dtype).at[x.coords].set(x.values) if x.ndim else x.values.sum()


def view(values):
    base = numpy.repeat(numpy.flip(values, 0), 2, axis=-1).T
    return np.ArrayView(base).T[..., ::2][::-1]


def windows(values):
    if values.ndim > 1:
        base = values.reshape(*values.shape[:-2], -1)[..., : sum(values.shape[-2:]) - 1]
        return np.lib.stride_tricks.sliding_window_view(base, values.shape[-1], axis=-1)


def view_oracle(x):
    positions = numpy.tensordot(x.element_strides, numpy.indices(x.shape), 1).astype(int)
    return x.base.ravel()[positions + x.offset]


def lazy_tri(values):
    if values.ndim == 1 and values.dtype != bool:
        return np.lazy.arange(1, len(values) + 1, dtype=values.dtype) * values[0]
    return np.broadcast_to(np.lazy.tri(4, dtype=values.dtype), values.shape) * values.flat[0]


def lazy_delta(values):
    return np.lazy.delta(values.shape, values.dtype) * values.flat[0]


def lazy_full(values):
    return np.lazy.full(values.shape, values.flat[0])


def block_matrix(values):
    if values.ndim >= 2:
        return np.BlockMatrix.partition(values, 3).at[0, 1].set(None)


def bcoo(values):
    """With every entry split in two, and with padding."""
    values = with_holes(values)
    indices = numpy.argwhere(values)
    data = values[values != 0]
    half = data // 2 if data.dtype.kind in "iu" else data if data.dtype == bool else data / 2
    data = numpy.concatenate([half, half if data.dtype == bool else data - half, data[:1]])
    indices = numpy.concatenate([indices, indices, [values.shape]]).astype("int32")
    return BCOO((jnp.asarray(data), jnp.asarray(indices)), shape=values.shape)


def bcsr(values):
    if values.ndim == 2:
        return BCSR.from_scipy_sparse(scipy.sparse.csr_array(with_holes(values)))


def scipy_matrix(values):
    if values.ndim == 2:
        return scipy.sparse.csr_matrix(with_holes(values))


# A one-block vector has the values of its block, but the shape of a flat vector.
BLOCK_SHAPES = ("shape", "ndim", "array_equal", "unique_all", "unique_inverse")

# name: (factory, oracle, functions that mean something else)
BUILT_INS = {
    "sparse": (sparse, sparse_oracle, ()),
    "view": (view, view_oracle, ()),
    "windows": (windows, view_oracle, ()),
    "lazy_tri": (lazy_tri, np.to_dense, ()),
    "lazy_delta": (lazy_delta, np.to_dense, ()),
    "lazy_full": (lazy_full, np.to_dense, ()),
    "block": (lambda values: np.blockarray([values]), lambda x: x[0], BLOCK_SHAPES),
    "block_matrix": (block_matrix, np.to_dense, ()),
    "bcoo": (bcoo, np.to_dense, ()),
    "bcsr": (bcsr, np.to_dense, ()),
    "scipy": (scipy_matrix, lambda x: x.toarray(), ()),
}
