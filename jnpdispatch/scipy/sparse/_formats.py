"""The classes: what each takes, and what each reports."""

import abc
from typing import Any, TypeVar

import numpy
import scipy.sparse

from jnpdispatch.containers.sparse.array import SparseArray
from jnpdispatch.containers.sparse.assembly import concrete
from jnpdispatch.containers.sparse.construct import zeros
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.extend import namespace as np

from . import _arithmetic, _labels
from ._base import Spelled
from ._convert import CLASSES, MODULE, Kind, as_sparse, kind_of, plain, spell
from ._dense import array_of
from ._mirror import TRACEABLE, mirrors

S = TypeVar("S", bound=Spelled)

_NOTE = f"It is an immutable ``SparseArray``, always in canonical form. {TRACEABLE}"


def _is_shape(x: Any) -> bool:
    return isinstance(x, tuple) and all(isinstance(n, int | numpy.integer) for n in x)


def _from_parts(kind: Kind, parts: Any, shape: Any, dtype: Any) -> tuple[SparseArray, Any]:
    """The array, and SciPy's own of its labels."""
    labeller, format = _labels.Labeller(who := kind.name), kind.format
    indices: list[Any]
    if len(parts) == 2 and format != "dia":
        format, indices = "coo", [tuple(concrete(c, who, "the indices") for c in parts[1])]
    else:
        indices = [concrete(x, who, "the indices") for x in parts[1:]]
    labels = labeller.dense(parts[0], drops_zeros=format == "dia")
    labelled = getattr(scipy.sparse, kind.to(format).name)((labels, *indices), shape)
    if hasattr(labelled, "indptr"):  # SciPy's own constructor trusts these
        if (falls := numpy.diff(labelled.indptr) < 0).any():
            raise ValueError(
                f"{who}: indptr must not decrease, but does after item {falls.argmax()}."
            )
        labelled.check_format(full_check=True)
    return labeller.filled(labelled, dtype), labelled


def _build(kind: Kind, given: Any, shape: Any, dtype: Any) -> tuple[SparseArray, Any]:
    if _is_shape(given):
        array = zeros(given, dtype)
    elif isinstance(given, tuple):
        array, given = _from_parts(kind, given, shape, dtype)
    else:
        if kind.is_matrix and not is_any_sparse(given) and np.ndim(given := array_of(given)) < 2:
            given = numpy.reshape(given, (1, -1))
        array = as_sparse(given, dtype)
    if shape is not None and tuple(shape) != array.shape:
        raise ValueError(f"{kind.name}: inconsistent shapes: {tuple(shape)} and {array.shape}.")
    if not array.ndim or kind_of(spell(array, kind)) != kind:
        raise ValueError(f"{kind.name} cannot have the shape {array.shape}. Use a coo_array.")
    return array, given


def _reported(name: str) -> Any:
    def get(self: Spelled) -> Any:
        view = getattr(self._twin(), name).view()
        view.flags.writeable = False
        return view

    return property(get, doc=f"SciPy's ``{name}``, as a read-only NumPy array.")


class _Format(Spelled):
    __slots__ = ()

    def __init__(
        self,
        arg1: Any,
        shape: Any = None,
        dtype: Any = None,
        copy: bool = False,
        *,
        maxprint: Any = None,
    ) -> None:
        self._state = _build(self._kind, arg1, shape, dtype)[0]._state

    def __class_getitem__(cls, _: Any) -> type:
        return cls


class _Compressed(_Format):
    __slots__ = ()
    indices, indptr = _reported("indices"), _reported("indptr")


class _Coo(_Format):
    __slots__ = ()
    row, col = _reported("row"), _reported("col")

    def tensordot(self, other: Any, axes: Any = 2) -> Any:
        """The same as :func:`jnpdispatch.tensordot`."""
        return spell(np.tensordot(self._plain(), plain(other), axes), self._kind)


class _Padded(_Format):
    """A format that stores zeros to fill its diagonals or blocks."""

    __slots__ = ()
    nnz = property(lambda self: self._twin().nnz)


class _Dia(_Padded):
    __slots__ = ()
    offsets = _reported("offsets")

    def _padding(self) -> str:
        return f" ({len(self.offsets)} diagonals)"


class _Bsr(_Padded, _Compressed):
    __slots__ = ()
    blocksize = property(lambda self: self._kind.blocksize)

    def _padding(self) -> str:
        return " (blocksize={}x{})".format(*self.blocksize)

    def __new__(
        cls,
        arg1: Any,
        shape: Any = None,
        dtype: Any = None,
        copy: bool = False,
        blocksize: Any = None,
        *,
        maxprint: Any = None,
    ) -> Any:
        kind = cls._kind.to("csr").to("bsr")
        array, given = _build(kind, arg1, shape, dtype)
        blocksize = blocksize or getattr(given, "blocksize", (1, 1) if _is_shape(given) else None)
        return spell(array, kind.to("csr")).tobsr(blocksize)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The class depends on the block size, so ``__new__`` does all."""


class _Matrix(Spelled):
    """The older interface. The operators learn of it from the kind."""

    __slots__ = ()
    __pow__ = _arithmetic.matrix_power  # type: ignore[assignment]

    def getnnz(self, axis: int | None = None) -> Any:
        """The number of stored values, in all or along an axis."""
        return self._twin().getnnz(axis)

    def getrow(self, i: int) -> Any:
        """A row, as a sparse matrix."""
        return self.tocsr()[[i]]

    def getcol(self, j: int) -> Any:
        """A column, as a sparse matrix."""
        return (self if self.format == "csc" else self.tocsr())[:, [j]]

    def getH(self) -> Any:
        """The conjugate transpose."""
        return self.conj().T

    def asfptype(self) -> Any:
        """With floating-point values."""
        return self if self.dtype.kind not in "biu" else self.astype(float)

    def get_shape(self) -> tuple[int, ...]:
        """The shape."""
        return self.shape

    def getformat(self) -> str:
        """The format."""
        return self.format

    def getmaxprint(self) -> int:
        """The most entries that are printed."""
        return self.maxprint

    def set_shape(self, shape: Any) -> None:
        """Refused, since the matrix is immutable."""
        self._immutable("set_shape", "A = A.reshape(shape)")


@mirrors(scipy.sparse, "SciPy's own arrays are instances too.")
class sparray(abc.ABC):  # noqa: B024
    pass


@mirrors(scipy.sparse, "SciPy's own matrices are instances too.")
class spmatrix(abc.ABC):  # noqa: B024
    pass


sparray.register(scipy.sparse.sparray)
spmatrix.register(scipy.sparse.spmatrix)


def _format(cls: type[S]) -> type[S]:
    format, interface = cls.__name__.split("_")
    cls._kind = Kind(format, interface == "matrix")
    CLASSES[cls._kind] = cls
    (spmatrix if cls._kind.is_matrix else sparray).register(cls)
    return mirrors(scipy.sparse, _NOTE)(cls)


@_format
class csr_array(_Compressed):
    __module__ = MODULE


@_format
class csr_matrix(_Matrix, _Compressed):
    __module__ = MODULE


@_format
class csc_array(_Compressed):
    __module__ = MODULE


@_format
class csc_matrix(_Matrix, _Compressed):
    __module__ = MODULE


@_format
class coo_array(_Coo):
    __module__ = MODULE


@_format
class coo_matrix(_Matrix, _Coo):
    __module__ = MODULE


@_format
class dia_array(_Dia):
    __module__ = MODULE


@_format
class dia_matrix(_Matrix, _Dia):
    __module__ = MODULE


@_format
class bsr_array(_Bsr):
    __module__ = MODULE


@_format
class bsr_matrix(_Matrix, _Bsr):
    __module__ = MODULE
