"""SciPy's classes by kind, and operands as our engine takes them."""

from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse
from jax.typing import DTypeLike

from jnpdispatch.containers.sparse.array import SparseArray, from_coo, is_traced, staying_concrete
from jnpdispatch.containers.sparse.assembly import Values, as_values
from jnpdispatch.containers.sparse.dynamic.array import either, is_any_sparse
from jnpdispatch.containers.sparse.interop.convert import asarray

from ._dense import array_of

SciPyMatrix: TypeAlias = scipy.sparse.sparray | scipy.sparse.spmatrix
BUILDERS = ("lil", "dok")


class Kind(NamedTuple):
    """What one of SciPy's classes adds to a ``SparseArray``."""

    format: str = "csr"
    is_matrix: bool = False
    blocksize: tuple[int, int] = (1, 1)

    def to(self, format: str | None) -> Self:
        return self if format in (None, self.format) else type(self)(str(format), self.is_matrix)

    def fitting(self, shape: tuple[int, ...]) -> Self:
        """This, or the nearest kind that can have the shape."""
        if len(shape) != 2:
            return type(self)("csr" if (len(shape), self.format) == (1, "csr") else "coo")
        is_ragged = shape[0] % self.blocksize[0] or shape[1] % self.blocksize[1]
        return self._replace(blocksize=(1, 1)) if is_ragged else self

    @property
    def name(self) -> str:
        return f"{self.format}_{'matrix' if self.is_matrix else 'array'}"


def kind_of(x: object) -> Kind:
    if not isinstance(x, SciPyMatrix):
        return Kind()
    return Kind(x.format, isinstance(x, scipy.sparse.spmatrix), getattr(x, "blocksize", (1, 1)))


def plain(x: object) -> Any:
    """An operand for the dispatch table: a list as an array, and sparse as one of our two types."""
    return either(x) if is_any_sparse(x) else array_of(x)


def pruned(x: SparseArray) -> SparseArray:
    """Without stored zeros, if they are known. Other types pass."""
    is_known = isinstance(x, SparseArray) and not is_traced(x)
    return x.prune() if is_known and not numpy.asarray(x.values).all() else x


def _check_integers(x: object, who: str) -> None:
    """SciPy's integers have 64 bits, and JAX would wrap them without a word."""
    if isinstance(x, numpy.ndarray) and x.dtype.kind in "iu":
        dtype = jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("="))
        if dtype.itemsize < x.itemsize and (x.astype(dtype) != x).any():
            raise OverflowError(
                f"{who}: the values do not fit {dtype}. Pass floats, or set jax_enable_x64."
            )


def as_sparse(x: object, dtype: DTypeLike | None = None) -> SparseArray:
    """Anything as a ``SparseArray``. Of a traced dense array, every element is stored."""
    x = array_of(x)
    if dtype is None or jnp.issubdtype(dtype, jnp.integer):
        is_listed = isinstance(x, SciPyMatrix) and x.dtype.kind in "iu" and not is_traced(x)
        _check_integers(x.tocoo().data if is_listed else x, "sparse")  # type: ignore[attr-defined]
    if isinstance(x, jax.core.Tracer):
        x = from_coo(x, numpy.indices(x.shape, sparse=True), x.shape)
    with staying_concrete(x):
        return asarray(x, None if dtype is None else jax.dtypes.canonicalize_dtype(dtype))


def values_of(x: object, who: str) -> Values:
    _check_integers(x := numpy.asarray(x) if numpy.isscalar(x) else array_of(x), who)
    return as_values(x, who)


def in_format(coo: scipy.sparse.coo_array, kind: Kind) -> SciPyMatrix:
    """A canonical matrix in another of SciPy's classes, with stored zeros kept."""
    make, coo.has_canonical_format = getattr(scipy.sparse, kind.name), True
    if kind.format == "bsr":
        return make(coo, blocksize=kind.blocksize).sorted_indices()
    if kind.format == "dia":  # SciPy's own conversion warns of many diagonals
        offsets, diagonal = numpy.unique(coo.col - coo.row, return_inverse=True)
        data = numpy.zeros((len(offsets), coo.col.max(initial=-1) + 1), coo.dtype)
        data[diagonal, coo.col] = coo.data
        return make((data, offsets), coo.shape)
    return make(coo)


def is_matrix_of_blocks(x: object) -> bool:
    return hasattr(type(x), "grid_shape")
