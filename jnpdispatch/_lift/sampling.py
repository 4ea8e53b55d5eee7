"""Reading a waiting array as a sparse one: at another's entries, or where it is nonzero."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from .. import extend
from ..containers.sparse import SparseArray
from ..containers.sparse.array import from_coo
from ..containers.sparse.construct import zeros
from ..containers.sparse.coordinates import join
from ..containers.sparse.dynamic.array import DynamicArray, is_any_sparse, is_dynamic
from ..containers.sparse.dynamic.entrywise import filled
from ..containers.sparse.kernels import moves
from ..containers.sparse.kernels.products import read_at
from ..containers.sparse.sampling import extract
from ..extend import namespace as np
from . import primitives
from .densify import densified, unreported
from .pending import Pending, force, has_match, is_zero, known, shape_of
from .step import Step, on_host


def has_entries(x: Any) -> bool:
    """Whether it is one of our two sparse types, whose entries can be given other values."""
    return isinstance(x, SparseArray | DynamicArray)


def sample(x: Pending, like: Any) -> Any:
    """A sparse array that has the elements of ``x`` on the pattern of ``like``."""
    batch = like.shape[: like.ndim - len(like.coords)]
    coords = [*(c[..., None] for c in numpy.indices(batch, sparse=True)), *like.coords]
    entries = jnp.broadcast_shapes(*(c.shape for c in coords))
    if x.is_constant and x.dtype == bool and isinstance(like, SparseArray):
        with on_host():  # so that the result stores only what the mask keeps
            mask = numpy.broadcast_to(_elements(x.step, x, coords, like), entries)
            return like.with_values(mask).prune()
    return like.with_values(jnp.broadcast_to(_elements(x.step, x, coords, like), entries))


def _elements(reader: Step, x: Any, coords: Sequence[Any], like: Any) -> Any:
    shape = shape_of(x)
    if has_entries(x) and shape == like.shape:
        return _only_used(_stored(x, coords, like), like)
    at = [c if n > 1 else numpy.zeros(1, "int32") for c, n in zip(coords, shape, strict=False)]
    if isinstance(x, Pending) and shape:
        step, operands = x.step, x.operands
        if primitives.is_elementwise(step):
            return primitives.on_elements(step, [_elements(step, y, at, like) for y in operands])
        if step.name == "iota":
            return jnp.asarray(at[step.params["dimension"]]).astype(x.dtype)
        if step.name == "broadcast_in_dim":
            axes = step.params["broadcast_dimensions"]
            return _elements(step, operands[0], [at[axis] for axis in axes], like)
        if step.name == "transpose":
            axes = numpy.argsort(step.params["permutation"])
            return _elements(step, operands[0], [at[axis] for axis in axes], like)
        if step.name == "dot_general":
            return _only_used(_of_product(x, at), like)
    (x,) = densified(reader, [force(x)])
    return _only_used(_read(jnp.asarray(x), at) if shape else x, like)


def _read(x: jax.Array, at: Sequence[Any]) -> Any:
    """``x[at]``, with an accurate derivative where a row or a column is read very often."""
    if len(at) > 1 and x.size > 1 and x.size in x.shape:
        x, at = x.ravel(), [at[x.shape.index(x.size)]]
    if len(at) != 1 or at[0].ndim != 1 or not x.size:
        return x.at[*at].get(mode="clip")
    if isinstance(at[0], numpy.ndarray):
        return moves.pick(x, at)
    return read_at(x, at[0]) if x.ndim == 1 else x.at[*at].get(mode="clip")


def _only_used(elements: Any, like: Any) -> Any:
    """With no derivative from a ``DynamicArray``'s unused slots, where a step may give NaN."""
    if not (is_dynamic(like) and jnp.issubdtype(jnp.result_type(elements), jnp.inexact)):
        return elements
    leaf = jnp.atleast_1d(elements)[..., None, :]
    return filled(like._sorted()[0], [leaf])[0][..., 0, :]


def _stored(x: Any, coords: Sequence[Any], like: Any) -> Any:
    if is_dynamic(like):
        return extract(x, like).values
    if isinstance(x, SparseArray) and x._pattern.equals(like._pattern):
        return x.values
    return np.to_dense(x[*numpy.broadcast_arrays(*coords)])


def _of_product(x: Pending, at: Sequence[Any]) -> Any:
    """The elements of a product of two matrices."""
    (inner, _), precision = x.step.params["dimension_numbers"], x.step.params["precision"]
    rows, columns = (
        _read(jnp.moveaxis(force(factor), axis, -1), [index])
        for factor, (axis,), index in zip(x.operands, inner, at, strict=True)
    )
    return jnp.einsum(
        "...k,...k->...", rows, columns, precision=precision, preferred_element_type=x.dtype
    )


def has_sparse(operands: Sequence[Any]) -> bool:
    """Whether a sparse array is among them, at any depth. Then constants should be sparse too."""
    containers = list(filter(extend.is_container, operands))
    return any(map(is_any_sparse, jax.tree.leaves(containers, is_leaf=is_any_sparse)))


def as_sparse(x: Any) -> Any:
    """``jnp.eye``, ``jnp.diag`` and what keeps their zeros as a sparse array; the rest as it is."""
    if not has_match(x):
        return x
    if x.is_match:
        return _matches(x)
    operands = list(map(as_sparse, x.operands))
    if not any(map(extend.is_container, operands)) or x.has_container:
        return x
    try:
        with unreported("raise"):
            (result,) = x.step.apply(operands)
    except extend.DensifyError:
        return x
    return result if is_any_sparse(result) else x


def zeros_as_sparse(x: Any) -> Any:
    return zeros(x.shape, x.dtype) if isinstance(x, Pending) and x.ndim and is_zero(x) else x


def _matches(x: Pending) -> Any:
    a, b = map(known, x.operands)
    is_integer = jnp.issubdtype(a.dtype, jnp.integer)
    if not (is_integer and any(numpy.unique(y).size == y.size for y in (a, b))):
        return x  # as many as all the pairs might match
    found = join(*(y.ravel().astype(numpy.int64) for y in (a, b)))
    coords = [numpy.zeros_like(found[0])] * x.ndim
    coords[numpy.argmax(a.shape)], coords[numpy.argmax(b.shape)] = found
    return np.broadcast_to(from_coo(numpy.ones(len(found[0]), bool), coords, x.core), x.shape)
