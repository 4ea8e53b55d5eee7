"""What our subclasses of SciPy's classes hold, and moving between the two.

A matrix has SciPy's own attributes. If ``data`` is NumPy's, it is SciPy's matrix in all but name. A
result of our engine starts as a bare ``SparseArray``, and gets its attributes when they are read.
Users may write to any of those, so our engine compares them with what it last saw.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.extend.core
import numpy

from jnpdispatch import extend
from jnpdispatch.containers.sparse.array import (
    Holder,
    SparseArray,
    is_traced,
    staying_concrete,
    to_scipy_coo,
)
from jnpdispatch.containers.sparse.assembly import Values, concrete
from jnpdispatch.containers.sparse.coordinates import Shape
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.containers.sparse.interop.convert import asarray

from ._convert import (
    BUILDERS,
    Kind,
    SciPyMatrix,
    as_sparse,
    in_format,
    is_matrix_of_blocks,
    kind_of,
    values_of,
)
from ._labels import Labeller, twin, values_at
from ._order import INDEX_FIELDS, Order

T = TypeVar("T")

CLASSES: dict[type | str, type[Spelled]] = {}  # by SciPy's class, and by name
_STRUCTURE = frozenset({"_shape", "indices", "indptr", "coords", "offsets", "rows", "_dict"})
_FLAGS = "has_canonical_format", "_has_canonical_format", "_has_sorted_indices"
_SCALARS = {bool, int, float, complex, str, slice, type(None), *numpy.sctypeDict.values()}


class Held(NamedTuple):
    """A matrix as our engine last saw it."""

    array: SparseArray
    blocksize: tuple[int, int] = (1, 1)
    order: Order | None = None  # if it is canonical
    data: object = None  # a record of the attribute
    is_outdated: bool = False  # by a change to a matrix that shares its values

    def ordered_as(self, order: Order | None) -> Held:
        """On the pattern of its source it keeps that order, and so its pytree structure."""
        if self.order or not order or order.is_canonical:
            return self
        fits = kind_of(order.labels).blocksize == self.blocksize
        return (
            self._replace(order=order)
            if fits and order.pattern.equals(self.array._pattern)
            else self
        )


class Draft:
    """A matrix that is being changed. A run of changes moves labels, and gathers values once."""

    def __init__(self, before: Held, kind: Kind) -> None:
        self.order, self.kind, self.labeller = before.order, kind, Labeller(kind.name)
        can_change = kind.format not in ("coo", "dia", "bsr")
        self.labels = self.labeller.sparse(before.array, kind if can_change else kind.to("csr"))
        self.dtype, self.trace = before.array.dtype, jax.extend.core.get_opaque_trace_state()

    def finished(self) -> Held:
        array = self.labeller.filled(self.labels, self.dtype, keeps_zeros=True)
        return Held(array, self.kind.fitting(array.shape).blocksize).ordered_as(self.order)


def _record(data: Values) -> object:
    if isinstance(data, jax.Array):
        return id(data), [data]  # it is immutable, and its id is its own while it is kept
    return data.shape, data.dtype, jax.dtypes.canonicalize_dtype(data.dtype), data.tobytes()


class OnDemand:
    """One of SciPy's attributes, for a matrix that does not have it yet."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, x: Spelled | None, cls: type | None = None) -> object:
        return self if x is None else x._field(self._name)


class Spelled(Holder):
    """The state of a matrix of any format."""

    _kind: ClassVar[Kind]
    _scipy: ClassVar[Any]  # SciPy's class
    _held: Held | Draft | None = None
    _traced_order: Order | None = None  # kept where the array cannot be
    maxprint = 50

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def shape(self) -> Shape:
        """The batch axes, if any, and then the matrix's."""
        if (shape := self.__dict__.get("_shape")) is not None:
            return shape
        held = self._held
        return held.labels.shape if isinstance(held, Draft) else self._last_seen().array.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def _shape(self) -> Shape:
        """Only SciPy's own code reads this, as it takes a matrix apart."""
        if self._has_jax_values() and is_traced(self):
            raise extend.DispatchError(
                f"SciPy's own code cannot take a traced {type(self).__name__}. Use the function "
                "from jnpdispatch.scipy.sparse. For S + A or S @ A with SciPy's own S, write "
                "sparse.csr_array(S) + A."
            )
        return self.shape

    @_shape.setter
    def _shape(self, shape: Shape) -> None:
        self.__dict__["_shape"] = shape

    def _has_jax_values(self) -> bool:
        fields = self.__dict__
        data = fields.get("data")
        if type(data) is numpy.ndarray:
            return False
        return "_dict" not in fields if data is None else isinstance(data, jax.Array)

    def _values(self) -> object:
        fields, held = self.__dict__, self._held
        if "data" in fields or held is None:
            return fields.get("data")
        return held.labeller.pieces if isinstance(held, Draft) else held.array

    def _view(self) -> SciPyMatrix:
        """A matrix of NumPy values in SciPy's own class. The two share their attributes."""
        if "_shape" not in self.__dict__:
            self._list_indices()
        return self._shared()

    def _shared(self) -> SciPyMatrix:
        view = self._scipy.__new__(self._scipy)
        view.__dict__ = self.__dict__
        return view

    def _become(self, held: Held | Draft) -> None:
        for name in (*_STRUCTURE, *_FLAGS, "data", "dtype", "_traced_order"):
            self.__dict__.pop(name, None)
        self._held = held

    def _draft(self) -> Draft | None:
        """The changes in progress, unless an attribute may have been changed since."""
        is_bare = "data" not in self.__dict__ and _STRUCTURE.isdisjoint(self.__dict__)
        return self._held if is_bare and isinstance(self._held, Draft) else None

    def _last_seen(self) -> Held:
        held = self._held
        assert held is not None
        if isinstance(held, Held):
            return held
        found = held.finished()
        # A value of an inner trace, such as a loop's body, must not outlive it.
        if not is_traced(found.array) or held.trace == jax.extend.core.get_opaque_trace_state():
            self._held = found
        return found

    def _labels(self, held: Held) -> SciPyMatrix:
        if held.order is not None:
            return held.order.labels
        return twin(held.array._pattern, self._kind._replace(blocksize=held.blocksize))

    def _list_indices(self) -> None:
        labels = self._labels(held := self._last_seen())
        for name in (*INDEX_FIELDS[self.format], *_FLAGS):
            if name in vars(labels):
                self.__dict__.setdefault(name, copy.deepcopy(vars(labels)[name]))
        self.__dict__["_shape"] = held.array.shape

    def _check_is_current(self) -> None:
        if isinstance(self._held, Held) and self._held.is_outdated:
            raise extend.DispatchError(
                f"This {type(self).__name__} shares its values with a matrix that has since been "
                "changed in place, which JAX's values cannot follow. Make it again from that "
                "matrix. To keep the two apart, make one from the other with copy=True."
            )

    def _field(self, name: str) -> object:
        if self._held is None:
            raise AttributeError(name)
        self._check_is_current()
        if self.format in BUILDERS:
            self._move_to_host(f"{self._kind.name}.{name}")
        elif name != "data":
            self._list_indices()
        else:
            held = self._last_seen()
            if held.order and held.order.has_lost_duplicates:
                raise extend.DispatchError(
                    f"{self._kind.name}.data: this matrix has several values at one position, and "
                    "a transform such as jit or grad passes on only their sum. Call "
                    "sum_duplicates() first, or pass the values themselves to the transform."
                )
            is_row_major = held.order is None and self.format in ("csr", "coo")
            with staying_concrete(held.array):
                data = (
                    held.array.values
                    if is_row_major
                    else values_at(held.array, self._labels(held).data)
                )
            if is_traced(data):
                return data
            self._held, self.data = held._replace(data=_record(data)), data
        return self.__dict__[name]

    def _move_to_host(self, who: str) -> None:
        fields = vars(to_scipy(self, who))
        self.__dict__.update(fields, _held=None)

    def _current(self) -> Held:
        """What the matrix is now."""
        self._check_is_current()
        fields = self.__dict__
        if self.format in BUILDERS:
            is_held = self._has_jax_values()
            return self._last_seen() if is_held else Held(as_sparse(self._view()))
        held = None if self._held is None else self._last_seen()
        order, is_listed = held and held.order, not _STRUCTURE.isdisjoint(fields)
        if held is not None and is_listed:
            if "_shape" not in fields:
                self._list_indices()
            order = order or Order(held.array._pattern, self._labels(held))
            held, order = (held, order) if order.describes(fields) else (None, None)
        if held is not None and "data" not in fields:
            return held
        record = _record(data := self.data)
        if held is not None and held.data == record and not held.array._is_donated():
            return held
        if self._traced_order and self._traced_order.describes(fields):
            order = self._traced_order
        found = self._assembled(data, order)._replace(data=record)
        if is_traced(data):
            self._traced_order = found.order
        else:
            self._held, self._traced_order = found, None
        return found

    def _assembled(self, data: Values, order: Order | None) -> Held:
        if "_shape" not in self.__dict__:
            self._list_indices()
        values = values_of(data, self._kind.name)
        batch = max(values.ndim - {"dia": 2, "bsr": 3}.get(self.format, 1), 0)
        is_planned = order and order.plan and order.labels.data.shape == values.shape[batch:]
        if order is None or not is_planned or self.format == "dia":
            order = Order.of(self._kind, self.__dict__, values, batch)
        return Held(order.filled(values, batch), kind_of(order.labels).blocksize, order)

    def _plain(self) -> SparseArray:
        return self._current().array

    def _can_list_data(self, held: Held) -> bool:
        """Whether ``data`` has an order of its own, and a value for each place in that."""
        if held.order is None:
            return False
        return "data" in self.__dict__ or not held.order.has_lost_duplicates

    def __reduce__(self) -> tuple[Any, ...]:
        data = {}
        if self._has_jax_values():
            held = self._current()
            if not self._can_list_data(held):
                return _unpickle, (held.array, *kind_of(self))
            data = {"data": self.data}
        if "_shape" not in self.__dict__:
            self._list_indices()
        kept = {name: x for name, x in vars(self).items() if name not in ("_held", "_traced_order")}
        return _blank, (type(self),), kept | data


def _blank(cls: type[Spelled]) -> Spelled:
    return cls.__new__(cls)


def _unpickle(array: SparseArray, *kind: Any) -> object:
    return spell(array, Kind(*kind))


def spell(x: object, kind: Kind) -> Any:
    """A ``SparseArray`` in that class, or the nearest that has its shape. Others pass."""
    if not isinstance(x, SparseArray):
        return x
    if kind.name not in CLASSES:
        raise ValueError(f"Format {kind.format} is unknown.")
    kind = kind.fitting(x.shape)
    new = (cls := CLASSES[kind.name]).__new__(cls)
    new._held = Held(x, kind.blocksize)
    return new


def in_order_of(source: Spelled, result: T) -> T:
    if isinstance(result, Spelled) and result.format == source.format and result is not source:
        own, new = source._held, result._held
        if isinstance(new, Held):
            result._held = new.ordered_as(source._traced_order or getattr(own, "order", None))
    return result


def involves_jax(values: Iterable[object]) -> bool:
    """Whether a JAX value, or one of our containers, is among these or in their sequences."""
    for x in values:
        if type(x) in _SCALARS:
            continue
        if isinstance(x, numpy.ndarray):
            found = x.dtype.hasobject and involves_jax(x.flat)
        elif isinstance(x, Spelled):
            found = x._has_jax_values()
        elif isinstance(x, list | tuple):
            found = not _SCALARS.issuperset(map(type, x)) and involves_jax(x)
        else:
            found = type(x) not in CLASSES and (
                isinstance(x, jax.Array)
                or (extend.is_container(x) and not isinstance(x, SciPyMatrix))
            )
        if found:
            return True
    return False


def to_scipy(x: object, who: str) -> Any:
    """An argument for SciPy's own function."""
    if not involves_jax([x]):
        return x._view() if isinstance(x, Spelled) else x
    if isinstance(x, list | tuple):
        return type(x)(to_scipy(item, who) for item in x)
    if is_traced(x):
        raise extend.DispatchError(
            f"{who} runs in SciPy, so its {type(x).__name__} cannot be traced. Call it outside "
            "jit, grad and vmap, or through jax.pure_callback."
        )
    with jax.core.eval_context():
        if not (is_any_sparse(x) or is_matrix_of_blocks(x)):
            return numpy.array(extend.values_of(x, who))
        array = asarray(x)
        if isinstance(x, Spelled) and x._can_list_data(x._current()) and not array._batch:
            view = copy.deepcopy(x._labels(x._current()))
            view.data = concrete(x.data, who).astype(extend.accumulator(x.dtype))
            return view
        return in_format(to_scipy_coo(array, who).copy(), kind_of(x).fitting(array.shape))


def from_scipy(x: object, cls: type[Spelled] | None = None) -> Any:
    """A result of SciPy's own code, with its matrices in our classes."""
    if (cls := cls or CLASSES.get(type(x))) is not None:
        new = cls.__new__(cls)
        new.__dict__.update(x.__dict__)
        return new
    return tuple(map(from_scipy, x)) if type(x) is tuple else x
