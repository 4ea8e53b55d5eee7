"""Moving between SciPy's classes, their namesakes here, and plain sparse arrays."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse

from jnpdispatch import extend
from jnpdispatch.containers.sparse.array import (
    SparseArray,
    from_coo,
    is_traced,
    staying_concrete,
    to_scipy_coo,
)
from jnpdispatch.containers.sparse.assembly import as_values
from jnpdispatch.containers.sparse.dynamic.array import either, is_any_sparse
from jnpdispatch.containers.sparse.interop.convert import asarray
from jnpdispatch.extend import namespace as np

from ._dense import array_of

MODULE = "jnpdispatch.scipy.sparse"
BUILDERS = ("lil", "dok")


class Kind(NamedTuple):
    """What a class adds to a ``SparseArray``."""

    format: str = "csr"
    is_matrix: bool = False
    blocksize: tuple[int, int] = (1, 1)

    def to(self, format: str | None) -> "Kind":
        return self if format in (None, self.format) else Kind(str(format), self.is_matrix)

    @property
    def name(self) -> str:
        return f"{self.format}_{'matrix' if self.is_matrix else 'array'}"


CLASSES: dict[Kind, type[SparseArray]] = {}


def kind_of(x: Any) -> Kind:
    if scipy.sparse.issparse(x):
        is_matrix = isinstance(x, scipy.sparse.spmatrix)
        return Kind(x.format, is_matrix, getattr(x, "blocksize", (1, 1)))
    return getattr(type(x), "_kind", Kind())


@functools.cache
def _class_of(kind: Kind) -> type[SparseArray]:
    """A block size is part of the class, and so is static."""
    base = CLASSES.get(Kind(kind.format, kind.is_matrix))
    if base is None:
        raise ValueError(f"Format {kind.format} is unknown.")
    if kind.blocksize == (1, 1):
        return base
    names = {"__module__": MODULE, "__qualname__": f"{kind.name}{list(kind.blocksize)}"}
    return type(kind.name, (base,), {"__slots__": (), "_kind": kind, **names})


def spell(x: Any, kind: Kind) -> Any:
    """A ``SparseArray`` in that class, or the nearest that has its shape. Others pass."""
    if not isinstance(x, SparseArray):
        return x
    if kind.format in BUILDERS:
        return to_scipy(spell(x, kind.to("coo")), f"to{kind.format}").asformat(kind.format)
    if x.ndim != 2:
        kind = Kind("csr" if (x.ndim, kind.format) == (1, "csr") else "coo")
    elif x.shape[0] % kind.blocksize[0] or x.shape[1] % kind.blocksize[1]:
        kind = kind._replace(blocksize=(1, 1))
    new = object.__new__(_class_of(kind))
    new._state = x._state
    return new


def plain(x: Any) -> Any:
    """An operand for the dispatch table: a list as an array, and sparse as one of our two types."""
    return either(x) if is_any_sparse(x) else array_of(x)


def pruned(x: Any) -> Any:
    """Without stored zeros, if they are known."""
    is_known = isinstance(x, SparseArray) and not is_traced(x)
    return x.prune() if is_known and not numpy.asarray(x.values).all() else x


def _check_integers(x: Any, who: str) -> None:
    """SciPy's integers have 64 bits, and JAX would wrap them without a word."""
    if isinstance(x, numpy.ndarray) and x.dtype.kind in "iu":
        dtype = jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("="))
        if dtype.itemsize < x.itemsize and (x.astype(dtype) != x).any():
            raise OverflowError(
                f"{who}: the values do not fit {dtype}. Pass floats, or set jax_enable_x64."
            )


def as_sparse(x: Any, dtype: Any = None) -> SparseArray:
    """Anything as a ``SparseArray``. Of a traced dense array, every element is stored."""
    x = array_of(x)
    if dtype is None or jnp.issubdtype(dtype, jnp.integer):
        _check_integers(x.tocoo().data if scipy.sparse.issparse(x) else x, "sparse")
    if isinstance(x, jax.core.Tracer):
        x = from_coo(x, numpy.indices(x.shape, sparse=True), x.shape)
    with staying_concrete(x):
        return asarray(x, None if dtype is None else jax.dtypes.canonicalize_dtype(dtype))


def in_format(coo: Any, kind: Kind) -> Any:
    """SciPy's matrix in another of its classes, with stored zeros kept."""
    options = {"blocksize": kind.blocksize} if kind.format == "bsr" else {}
    coo.has_canonical_format = True
    converted = getattr(scipy.sparse, kind.name)(coo, **options)
    if kind.format == "bsr":
        converted.sort_indices()
    return converted


def to_scipy(x: Any, who: str) -> Any:
    """An argument for SciPy's own function."""
    if type(x) in (list, tuple):
        return type(x)(to_scipy(item, who) for item in x)
    if not (extend.is_container(x) or isinstance(x, jax.Array)) or scipy.sparse.issparse(x):
        return x
    if is_traced(x):
        raise extend.DispatchError(
            f"{who} runs in SciPy, so its {type(x).__name__} cannot be traced. Call it outside "
            "jit, grad and vmap, or through jax.pure_callback."
        )
    with jax.core.eval_context():
        if not (is_any_sparse(x) or is_matrix_of_blocks(x)):
            return numpy.array(np.to_dense(x))
        kind = kind_of(spell(asarray(x), kind_of(x)))
        return in_format(to_scipy_coo(asarray(x), who).copy(), kind)


def is_matrix_of_blocks(x: object) -> bool:
    return hasattr(type(x), "grid_shape")


def from_scipy(x: Any) -> Any:
    """A result of SciPy's own function. Its builders and its dense arrays stay as they are."""
    if type(x) in (list, tuple):
        return type(x)(map(from_scipy, x))
    if not scipy.sparse.issparse(x) or x.format in BUILDERS:
        return x
    return spell(as_sparse(x), kind_of(x))


def values_of(x: Any, who: str) -> Any:
    _check_integers(x := numpy.asarray(x) if numpy.isscalar(x) else array_of(x), who)
    return as_values(x, who)
