"""Anything, as a ``SparseArray``."""

import sys
from typing import Any

from jax.typing import DTypeLike

from ..array import Holder, SparseArray, from_coo, towards_sparse
from ..assembly import nonzeros
from . import bcoo


def _is_instance(x: object, module: str, *names: str) -> bool:
    return any(isinstance(x, getattr(sys.modules.get(module), name, ())) for name in names)


def is_bcoo_or_bcsr(x: object) -> bool:
    return _is_instance(x, "jax.experimental.sparse", "BCOO", "BCSR")


def is_scipy(x: object) -> bool:
    return _is_instance(x, "scipy.sparse", "sparray", "spmatrix")


def is_foreign(x: object) -> bool:
    return is_scipy(x) or is_bcoo_or_bcsr(x)


def foreign_entries(x: Any, dtype: DTypeLike | None = None) -> Any:
    """The values, coordinates and shape of another library's sparse matrix, or else None."""
    if is_scipy(x) and not isinstance(x, Holder):
        x = x.tocoo()
        return x.data if dtype is None else x.data.astype(dtype), x.coords, x.shape
    return bcoo.entries(x) if is_bcoo_or_bcsr(x) else None


def asarray(x: Any, dtype: DTypeLike | None = None) -> SparseArray:
    """Convert a dense array, any ``scipy.sparse`` matrix, a ``BCOO``, a ``BCSR`` or a container.

    A dense array must be concrete, and its zeros are dropped. Stored zeros are kept.

    Args:
      x: the array, or nested lists.
      dtype: by default, that of ``x``.

    Returns:
      A :class:`~jnpdispatch.SparseArray`.

    Examples:
      >>> np.sparse.asarray([[1.0, 0.0], [0.0, 2.0]])
      SparseArray(float32[2,2], nnz=2)
    """
    if (entries := foreign_entries(x, dtype)) is not None:
        x = from_coo(*entries)
    x = towards_sparse(x)
    converted = x if isinstance(x, SparseArray) else from_coo(*nonzeros(x, dtype))
    return converted if dtype is None or converted.dtype == dtype else converted.astype(dtype)
