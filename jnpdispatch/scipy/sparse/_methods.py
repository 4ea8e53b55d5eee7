"""What answers each of SciPy's methods when a JAX value takes part."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from jnpdispatch.containers.sparse.array import SparseArray, is_traced, staying_concrete
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.containers.sparse.spellings import refuse_out
from jnpdispatch.extend import namespace as np

from . import _arithmetic, _indexing, _sharing
from ._arithmetic import Binary, additive, dense_result, is_scalar, selective
from ._base import Held, Spelled, from_scipy, in_order_of, spell, to_scipy
from ._convert import BUILDERS, Kind, SciPyMatrix, as_sparse, kind_of, plain
from ._labels import twin
from ._order import Order

Method: TypeAlias = Callable[..., object]
Axis: TypeAlias = int | tuple[int, ...] | None

_UNARY = """arcsin arcsinh arctan arctanh ceil deg2rad expm1 floor log1p rad2deg rint sign sin sinh
    sqrt tan tanh trunc"""


def _apply(x: Spelled, f: Callable[[SparseArray], object], kind: Kind | None = None) -> Spelled:
    with staying_concrete(x):
        return spell(f(x._plain()), kind or kind_of(x))


def _unary(f: Callable[[SparseArray], object]) -> Method:
    return lambda x, copy=True: _apply(x, f)


def _binary(f: Binary, is_reflected: bool = False) -> Method:
    def method(x: Spelled, other: object) -> object:
        if not _arithmetic.is_operand(other):
            return NotImplemented
        return f(other, x) if is_reflected else f(x, other)

    return method


def _in_place(f: Binary, is_for: Callable[[Spelled, object], bool]) -> Method:
    """Where SciPy has no change in place, Python falls back on the plain operator."""

    def method(x: Spelled, operand: object) -> object:
        if not is_for(x, operand):
            return NotImplemented
        others = _sharing.sharers(x)
        # The real part of a complex matrix would need another operation than the whole.
        followers = [other for other in others if other.dtype == x.dtype]
        outdated = [other for other in others if other.dtype != x.dtype]
        changed = [x, *followers]
        # The operand may be one of them, so none changes until all results are known.
        results = [spell(as_sparse(f(matrix, operand)), kind_of(matrix)) for matrix in changed]
        for matrix, result in zip(changed, results, strict=True):
            _indexing.replace(matrix, result)
        _sharing.outdate(outdated)
        if followers:
            _sharing.share(x, *followers)
        return x

    return method


def _of_scalar(x: Spelled, other: object) -> bool:
    return is_scalar(other)


def _of_lil(x: Spelled, other: object) -> bool:
    return x.format == "lil" and _arithmetic.is_operand(other)


def on_host(name: str) -> Method:
    """SciPy's own method, on concrete values."""

    def method(x: Spelled, *args: object, **kwargs: object) -> object:
        who = f"{type(x).__name__}.{name}"
        options = {key: to_scipy(value, who) for key, value in kwargs.items()}
        if x.format in BUILDERS:  # the method may change it, or give a view of it
            x._move_to_host(who)
        return from_scipy(getattr(to_scipy(x, who), name)(*to_scipy(args, who), **options))

    return method


def _can_move(x: Spelled) -> bool:
    is_scipys_dtype = x.dtype.kind in "biufc" and x.dtype != numpy.float16
    return is_scipys_dtype and not is_traced(x) and not x._plain()._batch


def _copy(x: Spelled) -> Spelled:
    """Libraries copy a matrix to write to it, so a concrete one gives them NumPy's values."""
    if _can_move(x):
        return from_scipy(to_scipy(x, "copy").copy())
    new = type(x).__new__(type(x))
    new._held = x._current()._replace(data=None)
    return new


def _converted(x: Spelled, format: str | None, copy: bool = False) -> Spelled:
    if format in (None, x.format) and not copy:
        return x
    if format == "bsr" != x.format:
        return _tobsr(x)
    held = x._current()
    result = spell(held.array, kind_of(x).to(format))
    if format == "coo" and (x.format == "csc" or (x.format == "csr" and held.order)):
        # As in SciPy, its coordinates line up with the data of the source.
        order = held.order or Order(held.array._pattern, x._labels(held))
        result._held = Held(held.array, order=order.as_coo())
    return result


def _asformat(x: Spelled, format: str | None, copy: bool = False) -> Spelled:
    """SciPy's own constructors call this, and then need NumPy's values."""
    return _copy(x).asformat(format) if _can_move(x) else _converted(x, format, copy)


def _tobsr(x: Spelled, blocksize: tuple[int, int] | None = None, copy: bool = False) -> Spelled:
    if blocksize is None and x.format == "bsr":
        return _converted(x, None, copy)
    array = x._plain()
    blocksize = twin(array._pattern, Kind()).tobsr(blocksize).blocksize
    return spell(array, Kind("bsr", x._kind.is_matrix, blocksize))


def _toarray(x: Spelled, order: str | None = None, out: None = None) -> jax.Array:
    refuse_out(x, "toarray", out)
    return np.to_dense(x._plain())


def _astype(x: Spelled, dtype: DTypeLike, casting: str = "unsafe", copy: bool = True) -> object:
    """A library that asks for a dtype which JAX lacks gets NumPy's values."""
    wanted, held = jnp.dtype(dtype), jax.dtypes.canonicalize_dtype(dtype)
    if wanted != held and _can_move(x):
        return on_host("astype")(x, dtype, casting)
    if not numpy.can_cast(x.dtype, wanted, casting):  # type: ignore[arg-type]
        raise TypeError(f"astype: the rule {casting!r} forbids {x.dtype} to {wanted}.")
    return x if held == x.dtype and not copy else _apply(x, lambda a: a.astype(held))


def _transpose(x: Spelled, axes: Sequence[int] | None = None, copy: bool = False) -> Spelled:
    kind = kind_of(x)._replace(blocksize=kind_of(x).blocksize[::-1])
    if x.ndim == 2:
        kind = kind.to({"csr": "csc", "csc": "csr"}.get(x.format))
    return _apply(x, lambda a: a.transpose(axes), kind)


def _reshape(x: Spelled, *shape: object, order: str = "C", copy: bool = False) -> Spelled:
    result = _apply(x, lambda a: a.reshape(*shape, order=order), kind_of(x).to("coo"))
    if x._kind.is_matrix and result.ndim != 2:
        raise ValueError(f"reshape: a {type(x).__name__} has two axes. Use coo_array(A).")
    return _converted(x, None, copy) if result.shape == x.shape else result


def _set_shape(x: Spelled, shape: tuple[int, int]) -> None:
    _indexing.replace(x, _converted(_reshape(x, shape), x.format))


def _sum_duplicates(x: Spelled) -> None:
    held = x._current()
    if held.order and not held.order.is_canonical:
        x._become(Held(held.array, held.blocksize))


def _sorted_indices(x: Spelled) -> Spelled:
    return spell(x._plain(), kind_of(x))


def _labels(x: Spelled) -> SciPyMatrix:
    """It knows all but the values."""
    draft = x._draft()
    is_ready = draft is not None and draft.labels.format == x.format
    return draft.labels if draft and is_ready else x._labels(x._current())


def _diagonal(x: Spelled, k: int = 0) -> jax.Array:
    return np.to_dense(np.diagonal(x._plain(), k))


def _dot(x: SciPyMatrix, other: object) -> object:
    """Only COO has NumPy's ``dot``, which differs from ``matmul`` for more than two axes."""
    if is_scalar(other):
        return x * other
    operand = plain(other)
    if x.format != "coo" or max(x.ndim, np.ndim(operand)) <= 2:
        return x @ other
    with staying_concrete(x, operand):
        product = np.dot(x._plain(), operand)
        return spell(product, x._kind) if is_any_sparse(operand) else np.to_dense(product)


def _reduction(name: str) -> Method:
    """With unstored zeros counted. An extreme along an axis is sparse, and the others are dense."""

    def reduce(x: Spelled, axis: Axis, out: None, **options: object) -> object:
        refuse_out(x, name, out)
        with staying_concrete(x):
            found = np.to_dense(getattr(np, name)(x._plain(), axis, **options))
            found = jnp.expand_dims(found, axis) if x._kind.is_matrix and found.ndim else found  # type: ignore[arg-type]
        if name in ("max", "min", "nanmax", "nanmin") and found.ndim:
            return spell(as_sparse(found), x._kind.to("coo"))
        return dense_result(found, x._kind)

    def total(
        x: Spelled, axis: Axis = None, dtype: DTypeLike | None = None, out: None = None
    ) -> object:
        return reduce(x, axis, out, dtype=dtype and jax.dtypes.canonicalize_dtype(dtype))

    def extreme(
        x: Spelled, axis: Axis = None, out: None = None, *, explicit: bool = False
    ) -> object:
        return on_host(name)(x, axis, out, explicit=True) if explicit else reduce(x, axis, out)

    return total if name in ("sum", "mean") else extreme


def _rows(x: Spelled) -> Iterator[object]:
    rows = map(x.__getitem__, range(x.shape[0]))
    keeps_class = x._kind == Kind("csr") and x.ndim == 2  # as in SciPy, where A[i] is COO
    return (row.tocsr() for row in rows) if keeps_class else rows


def _repr(x: Spelled) -> str:
    labels = _labels(x)
    text = repr(labels).replace(str(labels.dtype), str(x.dtype))
    return text.replace(f"shape {labels.shape}", f"shape {x.shape}")


_OPERATORS: dict[str, Binary] = {
    "add": additive(np.add),
    "sub": additive(_arithmetic.subtract),
    "mul": _arithmetic.star,
    "truediv": _arithmetic.divide,
    "matmul": _arithmetic.matmul,
}

METHODS: dict[str, Method] = {
    **{name: _unary(getattr(np, name)) for name in f"{_UNARY} conj conjugate real imag".split()},
    **{f"__{name}__": _binary(f) for name, f in _OPERATORS.items()},
    **{f"__r{name}__": _binary(f, True) for name, f in _OPERATORS.items()},
    **{f"__i{name}__": _in_place(_OPERATORS[name], _of_scalar) for name in ("mul", "truediv")},
    **{f"__i{name}__": _in_place(_OPERATORS[name], _of_lil) for name in ("add", "sub")},
    **{
        f"__{name}__": _binary(selective(getattr(operator, name)))
        for name in ("lt", "le", "gt", "ge", "eq", "ne")
    },
    **{
        name: _reduction(name)
        for name in ("sum", "mean", "max", "min", "nanmax", "nanmin", "argmax", "argmin")
    },
    **{
        f"to{format}": lambda x, copy=False, format=format: _converted(x, format, copy)
        for format in ("csr", "csc", "coo", "dia", "lil", "dok")
    },
    **dict.fromkeys(["nnz", "size"], lambda x: _labels(x).nnz),
    **dict.fromkeys(["sort_indices", "sum_duplicates"], _sum_duplicates),
    **dict.fromkeys(["transpose", "T"], _transpose),
    "mT": lambda x: x.T if x.ndim == 2 else _apply(x, np.matrix_transpose),
    "__neg__": _unary(np.negative),
    "__abs__": _unary(np.absolute),
    "__round__": lambda x, ndigits=0: _apply(x, lambda a: np.round(a, ndigits)),
    "__pow__": lambda x, n: (_arithmetic.matrix_power if x._kind.is_matrix else _arithmetic.power)(
        x, n
    ),
    "__bool__": lambda x: bool(x._plain()),
    "__iter__": _rows,
    "__getitem__": _indexing.getitem,
    "__setitem__": _indexing.setitem,
    "__repr__": _repr,
    "__str__": lambda x: repr(x) if is_traced(x) else str(to_scipy(x, "str")),
    "asformat": _asformat,
    "asfptype": lambda x: x if x.dtype.kind not in "biu" else x.astype(jnp.result_type(float)),
    "astype": _astype,
    "check_format": lambda x, full_check=True: _labels(x).copy().check_format(full_check),
    "copy": _copy,
    "count_nonzero": lambda x, axis=None: np.count_nonzero(x._plain(), axis),
    "diagonal": _diagonal,
    "dot": _dot,
    "eliminate_zeros": _indexing.eliminate_zeros,
    "get_shape": lambda x: x.shape,
    "getH": lambda x: x.conj().T,
    "getcol": lambda x, j: (x if x.format == "csc" else x.tocsr())[:, [j]],
    "getnnz": lambda x, axis=None: _labels(x).getnnz(axis),
    "getrow": lambda x, i: (x if x.format == "lil" else x.tocsr())[[i]],
    "maximum": selective(np.maximum),
    "minimum": selective(np.minimum),
    "multiply": _arithmetic.multiply,
    "power": _arithmetic.power,
    "prune": lambda x: None,  # it frees spare room in SciPy's arrays, and ours have none
    "reshape": _reshape,
    "resize": _indexing.resize,
    "set_shape": _set_shape,
    "setdiag": _indexing.setdiag,
    "tensordot": lambda x, y, axes=2: spell(np.tensordot(x._plain(), plain(y), axes), x._kind),
    "toarray": _toarray,
    "tobsr": _tobsr,
    "todense": lambda x, *args, **kwargs: dense_result(_toarray(x, *args, **kwargs), x._kind),
    "trace": lambda x, offset=0: _diagonal(x, offset).sum(),
}
# A result on the pattern of the matrix keeps its order, which is all that this one changes.
METHODS = {
    name: lambda x, *args, _f=f, **kwargs: in_order_of(x, _f(x, *args, **kwargs))
    for name, f in METHODS.items()
} | {"sorted_indices": _sorted_indices}
