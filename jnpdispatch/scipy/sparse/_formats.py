"""The classes. Each method is SciPy's own, unless a JAX value takes part."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar

import jax
import numpy
import scipy.sparse
from jax.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.containers.sparse.array import SparseArray, staying_concrete
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.extend import namespace as np

from . import _pytree, _sharing
from ._base import (
    CLASSES,
    Held,
    OnDemand,
    Spelled,
    from_scipy,
    in_order_of,
    involves_jax,
    spell,
    to_scipy,
)
from ._convert import Kind, SciPyMatrix, as_sparse, kind_of, values_of
from ._dense import array_of
from ._methods import METHODS, Method, on_host
from ._mirror import TRACEABLE, Namesake, mirrors
from ._order import INDEX_FIELDS, checked, numbered

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO

S = TypeVar("S", bound="_Format")

_NOTE = f"It is a subclass, and a pytree, that holds NumPy's values or JAX's. {TRACEABLE}"
_AS_THEY_ARE = "format ndim shape row col getformat getmaxprint"
_FLAGS = "has_canonical_format has_sorted_indices"
_REFLECTED = "__radd__ __rsub__ __rmul__ __rmatmul__ __rtruediv__"


def _from_parts(kind: Kind, parts: tuple[Any, ...], shape: Any, dtype: DTypeLike | None) -> Spelled:
    is_listed = len(parts) == 2 and kind.format != "dia"
    kind, indices = (kind.to("coo"), parts[1]) if is_listed else (kind, parts[1:])
    values = values_of(parts[0], kind.name)
    made = from_scipy(checked(kind, numbered(values.shape), list(indices), shape))
    with staying_concrete(values):
        values = values.astype(jax.dtypes.canonicalize_dtype(dtype or values.dtype))
        values = values[: len(made.data)] if values.size > made.data.size else values
        made.data = jax.device_put(values.reshape(made.data.shape))
    return made


class _Format(Spelled):
    """What all formats add to SciPy's."""

    nnz: int
    size: int
    format: str

    def __class_getitem__(cls, _: object) -> type:
        return cls

    def __init__(self, arg1: object, *args: object, **kwargs: object) -> None:
        if involves_jax([arg1]):
            self._from_jax(arg1, *args, **kwargs)  # type: ignore[arg-type]
        else:
            self._shared().__init__(arg1, *args, **kwargs)
        if isinstance(arg1, Spelled) and self._shares_with(arg1, *args, **kwargs):
            _sharing.share(arg1, self)

    def _shares_with(
        self,
        source: Spelled,
        shape: object = None,
        dtype: object = None,
        copy: object = False,
        *_: object,
        **__: object,
    ) -> bool:
        """Whether SciPy's constructor, with these arguments, takes the source's own values."""
        if copy or self.dtype != source.dtype:
            return False
        if self.format == source.format:
            return kind_of(self).blocksize == kind_of(source).blocksize
        return self.format == "coo" and _sharing.is_shared_with_coo(source.format)

    def _from_jax(
        self,
        given: object,
        shape: tuple[int, ...] | None = None,
        dtype: DTypeLike | None = None,
        copy: bool = False,
        blocksize: tuple[int, int] | None = None,
        *,
        maxprint: int | None = None,
    ) -> None:
        kind, self.maxprint = self._kind, self.maxprint if maxprint is None else maxprint
        if isinstance(given, tuple) and all(np.ndim(array_of(n)) == 0 for n in given):
            _Format.__init__(self, to_scipy(given, f"{kind.name}'s shape"), shape, dtype)
            return
        if isinstance(given, tuple):
            given = _from_parts(kind, given, shape, dtype)
            if given.format == kind.format and blocksize in (None, kind_of(given).blocksize):
                self.__dict__ |= vars(given) | {"maxprint": self.maxprint}
                return
        elif kind.is_matrix and not is_any_sparse(given) and np.ndim(given := array_of(given)) < 2:
            given = np.reshape(given, (1, -1))  # type: ignore[call-overload]
        array = as_sparse(given, dtype)
        if shape is not None and tuple(shape) != array.shape:
            raise ValueError(f"{kind.name}: inconsistent shapes: {tuple(shape)} and {array.shape}.")
        if not array.ndim or kind.fitting(array.shape) != kind:
            raise ValueError(f"{kind.name} cannot have the shape {array.shape}. Use a coo_array.")
        made = spell(array, kind.to("csr") if kind.format == "bsr" else kind)
        if kind.format == "bsr":
            made = made.tobsr(blocksize or getattr(given, "blocksize", None))
            _pytree.open_older_exports(kind_of(made))
        self._held = (in_order_of(given, made) if isinstance(given, Spelled) else made)._held

    @property
    def dtype(self) -> numpy.dtype[Any]:
        """The dtype of the values."""
        fields, held = self.__dict__, self._held
        if "dtype" in fields or "data" in fields:
            return fields["dtype"] if "dtype" in fields else fields["data"].dtype
        return held.array.dtype if isinstance(held, Held) else held.dtype  # type: ignore[union-attr]

    @dtype.setter
    def dtype(self, dtype: DTypeLike) -> None:
        if self._has_jax_values():
            raise extend.DispatchError(
                "A.dtype = ...: for JAX's values, write A = A.astype(dtype)."
            )
        self._view().dtype = dtype

    def __copy__(self) -> Self:
        rebuild, arguments, *state = self.__reduce__()
        new: Self = rebuild(*arguments)
        new.__dict__.update(*state)
        _sharing.share(self, new)
        return new

    @property
    def at(self) -> object:
        """Functional updates, as in ``A.at[index].set(values)``."""
        return extend.Operators.at.fget(self)  # type: ignore[attr-defined]

    def map(self, f: Callable[..., jax.Array], *others: object) -> Self:
        """As :meth:`jnpdispatch.SparseArray.map`."""
        return in_order_of(self, spell(self._plain().map(f, *others), kind_of(self)))

    def with_values(self, values: jax.typing.ArrayLike) -> Self:
        """As :meth:`jnpdispatch.SparseArray.with_values`. Their order is row-major."""
        return in_order_of(self, spell(self._plain().with_values(values), kind_of(self)))

    def to_scipy(self) -> SciPyMatrix:
        """A copy as SciPy's own ``csr_array``, or its ``coo_array`` if this is not a matrix."""
        make = scipy.sparse.csr_array if self.ndim == 2 else scipy.sparse.coo_array
        return make(to_scipy(self, f"{type(self).__name__}.to_scipy"), copy=True)

    def to_bcoo(self) -> "BCOO":
        """A ``jax.experimental.sparse.BCOO``."""
        return self._plain().to_bcoo()

    def block_until_ready(self) -> Self:
        """Wait until the values are computed, and return the matrix."""
        jax.block_until_ready(self._values())
        return self


def _falling_through(original: Method, on_jax: Method) -> Method:
    signature = functools.cache(lambda: inspect.signature(original))

    @functools.wraps(original)
    def method(x: Spelled, *args: object, **kwargs: object) -> object:
        if x._has_jax_values() or involves_jax(args) or (kwargs and involves_jax(kwargs.values())):
            if kwargs:  # SciPy's names for the leading arguments differ between its formats
                given = signature().bind(x, *args, **kwargs)
                args, kwargs = given.args[1:], given.kwargs
            return on_jax(x, *args, **kwargs)
        result = original(view := x._view(), *args, **kwargs)
        x.__dict__ = view.__dict__  # set_shape replaces it
        if result is view:
            return x
        return from_scipy(result, type(x) if type(result) is type(view) else None)

    return method


def _sharing_values(name: str, method: Method) -> Method:
    """A method whose result, in SciPy, holds the matrix's own array of values."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    place = next((i for i, p in enumerate(parameters) if p.name == "copy"), None)

    @functools.wraps(method)
    def sharing(x: Spelled, *args: object, **kwargs: object) -> object:
        result = method(x, *args, **kwargs)
        if place is not None and place < len(args):
            copies = args[place]
        else:
            copies = kwargs.get("copy", place is not None and parameters[place].default)
        is_zero = name == "imag" and x.dtype.kind != "c"
        if isinstance(result, Spelled) and result is not x and not (copies or is_zero):
            _sharing.share(x, result)
        return result

    return sharing


def _scipys(name: str, found: Callable[..., Any]) -> Method:
    """SciPy's method, as its plain matrix would have it called."""
    if name == "__iter__":
        return functools.wraps(found)(lambda x: map(from_scipy, found(x)))
    if name not in _REFLECTED.split():
        return found

    @functools.wraps(found)
    def reflected(x: SciPyMatrix, other: object) -> object:
        # Python asks a subclass first, even on the right.
        is_sparse = scipy.sparse.issparse(other)
        return getattr(other, name.replace("__r", "__"))(x) if is_sparse else found(x, other)

    return reflected


def _blocksize(x: Spelled) -> tuple[int, ...]:
    if "data" in vars(x):
        return x.data.shape[-2:]
    return x._last_seen().blocksize


def _members(cls: type[SciPyMatrix], kind: Kind) -> dict[str, object]:
    format, found = kind.format, dict[str, object]()
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        is_public = not name.startswith("_") or name in METHODS or name == "_asfptype"
        if not is_public or name in f"{_AS_THEY_ARE} {_FLAGS}".split() or name in vars(_Format):
            continue
        on_jax = _blocksize if name == "blocksize" else METHODS.get(name) or on_host(name)
        if isinstance(member, property) and member.fget:
            method = _falling_through(member.fget, on_jax)
        elif inspect.isfunction(member):
            method = _falling_through(_scipys(name, member), on_jax)
        else:
            continue
        if format in _sharing.SHARING_METHODS.get(name, ()):
            method = _sharing_values(name, method)
        found[name] = property(method) if isinstance(member, property) else method
    if kind.is_matrix:
        found["shape"] = property(vars(Spelled)["shape"].fget, found["set_shape"])  # type: ignore[arg-type]
    if format == "bsr" or "__getitem__" not in found:
        by_rows = _falling_through(lambda x, key: x.tocsr()[key], METHODS["__getitem__"])
        found["__getitem__"] = by_rows
    if format != "dok":
        found["values"] = property(lambda x: x._plain().values, doc=SparseArray.values.__doc__)
    if format != "coo":
        found["coords"] = property(lambda x: x._plain().coords, doc=SparseArray.coords.__doc__)
    fields = {"lil": ("data", "rows"), "dok": ("_dict",)}.get(format) or (
        "data",
        *INDEX_FIELDS[format],
    )
    flags = ("has_canonical_format",) * (format == "coo")
    return found | {name: OnDemand(name) for name in (*fields, *flags)}


def _with_signature(ours: Method, scipys: Method) -> Method:
    """For ``help`` and ``inspect.signature``."""
    return functools.wraps(scipys)(lambda x, *args, **kwargs: ours(x, *args, **kwargs))


def _format(cls: type[S]) -> type[S]:
    format, interface = cls.__name__.split("_")
    cls._kind, cls._scipy = Kind(format, interface == "matrix"), cls.__bases__[-1]
    CLASSES[cls.__name__] = CLASSES[cls._scipy] = mirrors(scipy.sparse, _NOTE)(cls)
    for name, member in _members(cls._scipy, cls._kind).items():
        setattr(cls, name, member)
    cls.__init__ = _with_signature(_Format.__init__, cls._scipy.__init__)  # type: ignore[assignment, method-assign]
    _pytree.register(cls)
    return cls


@_format
class csr_array(_Format, scipy.sparse.csr_array, metaclass=Namesake): ...


@_format
class csr_matrix(_Format, scipy.sparse.csr_matrix, metaclass=Namesake): ...


@_format
class csc_array(_Format, scipy.sparse.csc_array, metaclass=Namesake): ...


@_format
class csc_matrix(_Format, scipy.sparse.csc_matrix, metaclass=Namesake): ...


@_format
class coo_array(_Format, scipy.sparse.coo_array, metaclass=Namesake): ...


@_format
class coo_matrix(_Format, scipy.sparse.coo_matrix, metaclass=Namesake): ...


@_format
class dia_array(_Format, scipy.sparse.dia_array, metaclass=Namesake): ...


@_format
class dia_matrix(_Format, scipy.sparse.dia_matrix, metaclass=Namesake): ...


@_format
class bsr_array(_Format, scipy.sparse.bsr_array, metaclass=Namesake): ...


@_format
class bsr_matrix(_Format, scipy.sparse.bsr_matrix, metaclass=Namesake): ...


@_format
class lil_array(_Format, scipy.sparse.lil_array, metaclass=Namesake): ...


@_format
class lil_matrix(_Format, scipy.sparse.lil_matrix, metaclass=Namesake): ...


@_format
class dok_array(_Format, scipy.sparse.dok_array, metaclass=Namesake): ...


@_format
class dok_matrix(_Format, scipy.sparse.dok_matrix, metaclass=Namesake): ...
