"""A sample factory and a dense oracle for each built-in container."""

import jax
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


def module_for(x):
    """NumPy, which compiles nothing, unless something is traced."""
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))
    return jnp if is_traced else numpy


def sparse_oracle(x):
    values = x.values
    if not x.ndim:
        return values.sum(dtype=x.dtype)
    if module_for(values) is jnp:
        return jnp.zeros(x.shape, x.dtype).at[..., *x.coords].set(values)
    dense = numpy.zeros(x.shape, x.dtype)
    dense[..., *x.coords] = values
    return dense


def dynamic(values):
    """With rubbish in the unused slots, which no result may show."""
    if values.ndim >= 2:
        return spoiled(np.sparse.DynamicArray(with_holes(values), capacity=13))


def spoiled(x):
    (values, rows, columns, nnz), structure = jax.tree.flatten(x)
    used = numpy.arange(x.capacity) < numpy.asarray(nnz)
    rubbish = numpy.nan if jnp.issubdtype(x.dtype, jnp.inexact) else 1
    leaves = [
        numpy.where(used, leaf, numpy.asarray(fill, leaf.dtype))
        for leaf, fill in ((values, rubbish), (rows, 0), (columns, 1))
    ]
    return structure.unflatten([*map(jax.device_put, leaves), nnz])


def dynamic_oracle(x):
    """From the leaves, as docs/files.md describes them."""
    values, rows, columns, nnz = (module_for(x).asarray(leaf) for leaf in jax.tree.leaves(x))
    used, (height, width) = numpy.arange(x.capacity) < nnz, x.shape[-2:]
    keys = (rows * width + columns).mT == numpy.arange(height * width)
    terms = module_for(x).where(keys & used.mT, values.mT, numpy.zeros((), x.dtype))
    return terms.sum(-2, dtype=x.dtype).reshape(x.shape)


def view(values):
    base = numpy.repeat(numpy.flip(values, 0), 2, axis=-1).T
    return np.ArrayView(base).T[..., ::2][::-1]


def windows(values):
    if values.ndim > 1:
        base = values.reshape(*values.shape[:-2], -1)[..., : sum(values.shape[-2:]) - 1]
        return np.lib.stride_tricks.sliding_window_view(base, values.shape[-1], axis=-1)


def view_oracle(x):
    positions = numpy.tensordot(x.element_strides, numpy.indices(x.shape), 1).astype(int)
    return module_for(base := x.base).asarray(base).ravel()[positions + x.offset]


def lazy_tri(values):
    if values.ndim == 1 and values.dtype != bool:
        return np.lazy.arange(1, len(values) + 1, dtype=values.dtype) * values[0]
    return np.broadcast_to(np.lazy.tri(4, dtype=values.dtype), values.shape) * values.flat[0]


def lazy_delta(values):
    return np.lazy.delta(values.shape, values.dtype) * values.flat[0]


def lazy_full(values):
    return np.lazy.full(values.shape, values.flat[0])


def lazy_oracle(x):
    """The formula of docs/files.md, element by element."""
    (kind, start, step, *_), (shape, strides, offset) = x._source, x._map
    indices = numpy.indices(shape, sparse=True)
    at = [
        sum((i * s[k] for i, s in zip(indices, strides, strict=True)), o)
        for k, o in enumerate(offset)
    ]
    (leaf,), xp = jax.tree.leaves(x), module_for(x)
    scale = xp.asarray(leaf).reshape(x.shape[: x.ndim - len(shape)] + (1,) * len(shape))
    if kind == "arange":
        return xp.broadcast_to(numpy.asarray(start + step * at[0]).astype(x.dtype) * scale, x.shape)
    is_one = numpy.ones(shape, bool)
    for position in at:
        is_one &= position >= 0 if kind == "tri" else position == 0
    return xp.where(is_one, scale, numpy.zeros((), x.dtype))


def block_matrix_oracle(x):
    xp, batch = module_for(x), x.shape[:-2]
    return xp.block(
        [
            [
                numpy.zeros((*batch, height, width), x.dtype)
                if block is None
                else xp.asarray(block)
                for block, width in zip(row, x.column_sizes, strict=True)
            ]
            for row, height in zip(x.blocks, x.row_sizes, strict=True)
        ]
    )


def todense(x):
    """JAX's own, which does not take booleans."""
    if x.dtype != bool:
        return x.todense()
    return jax.tree.map(lambda v: v.astype(int) if v is x.data else v, x).todense() != 0


def block_matrix(values):
    if values.ndim >= 2:
        return np.BlockMatrix.partition(values, 3).at[0, 1].set(None)


def bcoo(values):
    """With every entry split in two, one half at a negative index, and with padding."""
    values = with_holes(values)
    indices = numpy.argwhere(values)
    data = values[values != 0]
    half = data // 2 if data.dtype.kind in "iu" else data if data.dtype == bool else data / 2
    data = numpy.concatenate([half, half if data.dtype == bool else data - half, data[:1]])
    indices = numpy.concatenate([indices, indices - values.shape, [values.shape]]).astype("int8")
    return BCOO((jnp.asarray(data), jnp.asarray(indices)), shape=values.shape)


def bcsr(values):
    """With narrow indices, and with padding."""
    if values.ndim == 2:
        matrix = scipy.sparse.csr_array(with_holes(values))
        data = numpy.append(matrix.data, values.flat[0])
        pointers = numpy.append(matrix.indices, 0).astype("uint8"), matrix.indptr.astype("uint8")
        return BCSR(tuple(map(jnp.asarray, (data, *pointers))), shape=values.shape)


def scipy_matrix(values):
    if values.ndim == 2:
        return scipy.sparse.csr_matrix(with_holes(values))


# A one-block vector has the values of its block, but the shape of a flat vector.
BLOCK_SHAPES = ("shape", "ndim", "array_equal", "unique_all", "unique_inverse")

# name: (factory, oracle, functions that mean something else)
BUILT_INS = {
    "sparse": (sparse, sparse_oracle, ()),
    "dynamic": (dynamic, dynamic_oracle, ()),
    "view": (view, view_oracle, ()),
    "windows": (windows, view_oracle, ()),
    "lazy_tri": (lazy_tri, lazy_oracle, ()),
    "lazy_delta": (lazy_delta, lazy_oracle, ()),
    "lazy_full": (lazy_full, lazy_oracle, ()),
    "block": (lambda values: np.blockarray([values]), lambda x: x[0], BLOCK_SHAPES),
    "block_matrix": (block_matrix, block_matrix_oracle, ()),
    "bcoo": (bcoo, todense, ()),
    "bcsr": (bcsr, todense, ()),
    "scipy": (scipy_matrix, lambda x: x.toarray(), ()),
}
