"""The methods that all of SciPy's formats share."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.containers.sparse.array import SparseArray, is_traced, staying_concrete
from jnpdispatch.containers.sparse.spellings import refuse_out
from jnpdispatch.extend import namespace as np

from . import _arithmetic, _indexing, _labels
from ._arithmetic import Binary, additive, selective
from ._convert import Kind, as_sparse, plain, spell, to_scipy
from ._mirror import forward

_UNARY = """arcsin arcsinh arctan arctanh ceil deg2rad expm1 floor log1p rad2deg rint sign sin sinh
    sqrt tan tanh trunc"""
_OPERATORS: dict[str, Binary] = {  # by the names of NumPy's ufuncs
    "add": additive(np.add),
    "subtract": additive(np.subtract),
    "multiply": _arithmetic.star,
    "divide": _arithmetic.divide,
    "matmul": _arithmetic.matmul,
    "less": selective(operator.lt),
    "less_equal": selective(operator.le),
    "greater": selective(operator.gt),
    "greater_equal": selective(operator.ge),
    "equal": selective(operator.eq),
    "not_equal": selective(operator.ne),
}
# These leave an operand to its reflected method only if NumPy finds it opaque.
_DEFERRING = "_matmul_dispatch _rmatmul_dispatch __matmul__ __rmatmul__ _comparison _divide __mul__"
_REBUILD = "A = A.map(f) for a function of the values, or a new array from (data, indices, indptr)"
_ASSIGNMENTS = {
    **dict.fromkeys(["data", "indices", "indptr", "row", "col", "coords", "offsets"], _REBUILD),
    "shape": "A = A.reshape(shape)",
    "dtype": "A = A.astype(dtype)",
}
_FORMAT_NAMES = {
    "csr": "Compressed Sparse Row",
    "csc": "Compressed Sparse Column",
    "coo": "COOrdinate",
    "bsr": "Block Sparse Row",
    "dia": "DIAgonal",
}


def _binary(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if not _arithmetic.is_operand(other):
            return NotImplemented
        return _OPERATORS[name](other, self) if is_reflected else _OPERATORS[name](self, other)

    return method


def _conversion(format: str) -> Any:
    return lambda self, copy=False: self.asformat(format)


def _extreme(name: str) -> Callable[..., Any]:
    def method(self: Any, axis: Any = None, out: None = None, *, explicit: bool = False) -> Any:
        refuse_out(self, name, out)
        if explicit:
            who = f"{type(self).__name__}.{name}(explicit=True)"
            return forward(lambda x: getattr(x, name)(axis, explicit=True), who, self)
        found = self._reduce(getattr(np, name), axis)
        if name.startswith("arg") or not found.ndim:
            return _arithmetic.dense_result(found, self._kind)
        return spell(as_sparse(found), self._kind.to("coo"))

    return method


class Spelled(SparseArray):
    """A ``SparseArray`` that answers to SciPy's names, with SciPy's meanings."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    _kind: ClassVar[Kind]
    has_canonical_format = has_sorted_indices = True
    maxprint = 50

    def _plain(self) -> SparseArray:
        array = object.__new__(SparseArray)
        array._state = self._state
        return array

    def _apply(self, f: Callable[..., Any], kind: Kind | None = None) -> Any:
        with staying_concrete(self):
            return spell(f(self._plain()), kind or self._kind)

    def _twin(self) -> Any:
        return _labels.twin(self, self._kind)

    @property
    def format(self) -> str:
        """The name of the format, such as ``"csr"``."""
        return self._kind.format

    @property
    def data(self) -> Any:
        """The values, in this format's canonical order."""
        if (data := vars(self).get("_data")) is None or data.is_deleted():
            is_row_major = self.format in ("csr", "coo")
            data = self._apply(
                lambda x: x.values if is_row_major else _labels.values_at(x, self._twin().data)
            )
            if not is_traced(data):  # a loop over rows reads it for each
                vars(self)["_data"] = data
        return data

    @property
    def size(self) -> int:
        """The number of stored values."""
        return self.nnz

    def asformat(self, format: str | None, copy: bool = False) -> Any:
        """The same values in another format. ``"lil"`` and ``"dok"`` give SciPy's own builders."""
        is_new_bsr = format == "bsr" != self.format
        return self.tobsr() if is_new_bsr else spell(self, self._kind.to(format))

    tocsr, tocsc, tocoo = map(_conversion, ("csr", "csc", "coo"))
    todia, tolil, todok = map(_conversion, ("dia", "lil", "dok"))

    def tobsr(self, blocksize: Any = None, copy: bool = False) -> Any:
        """In blocks, whose size SciPy chooses unless it is given."""
        if blocksize is None and self.format == "bsr":
            return self
        blocksize = _labels.twin(self, Kind()).tobsr(blocksize).blocksize
        return spell(self, Kind("bsr", self._kind.is_matrix, blocksize))

    def toarray(self, order: str | None = None, out: None = None) -> Any:
        refuse_out(self, "toarray", out)
        return np.to_dense(self)

    def todense(self, order: str | None = None, out: None = None) -> Any:
        return _arithmetic.dense_result(self.toarray(order, out), self._kind)

    def astype(self, dtype: Any, casting: Any = "unsafe", copy: bool = True) -> Any:
        """With values of another dtype, as far as JAX has it."""
        if not numpy.can_cast(self.dtype, jnp.dtype(dtype), casting):
            raise TypeError(
                f"astype: the rule {casting!r} forbids {self.dtype} to {jnp.dtype(dtype)}."
            )
        return self._apply(lambda x: x.astype(jax.dtypes.canonicalize_dtype(dtype)))

    def conj(self, copy: bool = True) -> Any:
        """The complex conjugate."""
        return self._apply(np.conj)

    conjugate = conj

    def transpose(self, *given: Any, axes: Any = None, copy: bool = False) -> Any:
        """The transpose. That of CSR is CSC, and the reverse."""
        kind = self._kind._replace(blocksize=self._kind.blocksize[::-1])
        if self.ndim == 2:
            kind = kind.to({"csr": "csc", "csc": "csr"}.get(self.format))
        return self._apply(lambda x: x.transpose(*given or [axes]), kind)

    T = property(transpose)

    def reshape(self, *shape: Any, order: str = "C", copy: bool = False) -> Any:
        """Another shape, as COO."""
        result = self._apply(lambda x: x.reshape(*shape, order=order), self._kind.to("coo"))
        if self._kind.is_matrix and result.ndim != 2:
            raise ValueError(f"reshape: a {type(self).__name__} has two axes. Use coo_array(A).")
        return self if result.shape == self.shape else result

    def with_values(self, values: Any) -> Any:
        return spell(self._plain().with_values(values), self._kind)

    def prune(self) -> Any:
        return self._apply(SparseArray.prune)

    def sorted_indices(self) -> Any:
        """The array itself, whose indices are always sorted."""
        return self

    def check_format(self, full_check: bool = True) -> None:
        """Do nothing: the format is always valid and canonical."""

    sort_indices = sum_duplicates = check_format

    def diagonal(self, k: int = 0) -> Any:
        """The diagonal at an offset, as a dense vector."""
        return np.to_dense(np.diagonal(self._plain(), k))

    def trace(self, offset: int = 0) -> Any:
        """The sum of that diagonal."""
        return self.diagonal(offset).sum()

    def nonzero(self) -> Any:
        """The indices of the values that are not zero, which must be concrete."""
        return to_scipy(self.tocoo(), f"{type(self).__name__}.nonzero").nonzero()

    def _reduce(self, f: Callable[..., Any], axis: Any, **options: Any) -> Any:
        found = np.to_dense(self._apply(lambda x: f(x, axis, **options)))
        return jnp.expand_dims(found, axis) if self._kind.is_matrix and found.ndim else found

    def sum(self, axis: Any = None, dtype: Any = None, out: None = None) -> Any:
        """The dense sum."""
        refuse_out(self, "sum", out)
        return _arithmetic.dense_result(self._reduce(np.sum, axis, dtype=dtype), self._kind)

    def mean(self, axis: Any = None, dtype: Any = None, out: None = None) -> Any:
        """The dense mean, with unstored zeros counted."""
        refuse_out(self, "mean", out)
        found = self._reduce(np.mean, axis)
        return _arithmetic.dense_result(found if dtype is None else found.astype(dtype), self._kind)

    max, min, nanmax, nanmin = map(_extreme, ("max", "min", "nanmax", "nanmin"))
    argmax, argmin = map(_extreme, ("argmax", "argmin"))

    def dot(self, other: Any) -> Any:
        """The matrix product, or the product with a scalar."""
        return self * other if _arithmetic.is_scalar(other) else self @ other

    def multiply(self, other: Any) -> Any:
        return _arithmetic.multiply(self, other)

    def maximum(self, other: Any) -> Any:
        return selective(np.maximum)(self, other)

    def minimum(self, other: Any) -> Any:
        return selective(np.minimum)(self, other)

    power = __pow__ = _arithmetic.power
    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")
    __getitem__ = _indexing.getitem

    def _immutable(self, what: str, remedy: str) -> NoReturn:
        raise extend.DispatchError(f"{what}: a {type(self).__name__} is immutable. Write {remedy}.")

    def __setitem__(self, index: Any, value: Any) -> None:
        self._immutable("A[i, j] = v", "A = A.at[i, j].set(v), or build it in a lil_array")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ASSIGNMENTS:
            self._immutable(f"A.{name} = ...", _ASSIGNMENTS[name])
        super().__setattr__(name, value)

    def setdiag(self, values: Any, k: int = 0) -> None:
        """Refused, since the array is immutable."""
        self._immutable("setdiag", "i = numpy.arange(n); A = A.at[i, i + k].set(values)")

    def eliminate_zeros(self) -> None:
        """Refused, since the array is immutable."""
        self._immutable("eliminate_zeros", "A = A.prune()")

    def resize(self, *shape: Any) -> None:
        """Refused, since the array is immutable."""
        self._immutable("resize", "A = A[:m, :n], or A = np.pad(A, widths)")

    def __iter__(self) -> Iterator[Any]:
        keeps_class = self._kind == Kind("csr")  # as in SciPy, where A[i] is COO
        return (spell(row, self._kind) if keeps_class else row for row in super().__iter__())

    def __round__(self, ndigits: int | None = None) -> Any:
        return self._apply(lambda x: np.round(x, ndigits or 0))

    def __bool__(self) -> bool:
        return bool(self._plain())

    def item(self) -> Any:
        return self._plain().item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        caller, name = sys._getframe(1), type(self).__name__
        if not caller.f_globals.get("__name__", "").startswith("scipy.sparse._"):
            raise TypeError(
                f"A {name} is not converted to a dense array implicitly. Write A.toarray(), or "
                "A.to_scipy() for a function of SciPy's own."
            )
        if caller.f_code.co_name in _DEFERRING.split():
            opaque = numpy.empty((), object)
            opaque[()] = self
            return opaque
        options = extend.get_options()  # as for lil_array(A), or for assigning to one
        is_large = math.prod(self.shape) * self.dtype.itemsize > options["densify_limit"]
        if is_large or options["densify"] == "raise":
            raise extend.DensifyError(
                f"SciPy's own classes would make this {name} of shape {self.shape} dense. Write "
                "A.tolil(), A.todok() or A.to_scipy()."
            )
        return numpy.array(self.toarray(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and ufunc.__name__ in _OPERATORS and not kwargs:
            return _OPERATORS[ufunc.__name__](*inputs)  # a NumPy array's operators come here
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        is_method = func.__name__ in ("sum", "mean", "max", "min", "argmax", "argmin", "transpose")
        if is_method and args and args[0] is self:
            return getattr(self, func.__name__)(*args[1:], **kwargs)
        return super().__array_function__(func, types, args, kwargs)

    def __reduce__(self) -> Any:
        return _unpickle, (self._plain(), *self._kind)

    def __repr__(self) -> str:
        if extend.is_placeholder(self._state.leaf) and not hasattr(self._state.leaf, "batch"):
            return super().__repr__()
        return (
            f"<{_FORMAT_NAMES[self.format]} sparse {self._kind.name[4:]} of dtype '{self.dtype}'\n"
            f"\twith {self.nnz} stored elements{self._padding()} and shape {self.shape}>"
        )

    def _padding(self) -> str:
        return ""

    def __str__(self) -> str:  # type: ignore[override]
        return repr(self) if is_traced(self) else str(to_scipy(self, "str"))


def _unpickle(array: SparseArray, *kind: Any) -> Any:
    return spell(array, Kind(*kind))


for _name in _UNARY.split():
    setattr(Spelled, _name, lambda self, name=_name: self._apply(getattr(np, name)))


@extend.rule(Spelled, extend.ANY, via=SparseArray)
def _in_kind(call: extend.Call) -> Any:
    """The functions of ``np`` keep their own meanings, and a sparse result keeps the class."""
    kind = next(x._kind for x in call.operands if isinstance(x, Spelled))
    with staying_concrete(call.args, call.kwargs):
        return spell(call.map(plain), kind)
