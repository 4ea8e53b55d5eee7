"""Reading and changing a matrix of JAX values by index, with SciPy's meanings."""

import copy
from collections.abc import Callable

import jax
import jax.extend.core
import numpy
import scipy.sparse

from jnpdispatch import extend
from jnpdispatch.containers.sparse.array import from_coo, is_traced, staying_concrete
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse

from . import _sharing
from ._arithmetic import dense_result
from ._base import Draft, Spelled, in_order_of, involves_jax, spell, to_scipy
from ._convert import BUILDERS, Kind, SciPyMatrix, kind_of, pruned
from ._labels import twin, values_at


def _is_one_position(x: Spelled, key: object) -> bool:
    is_whole = isinstance(key, tuple) and len(key) == x.ndim
    return is_whole and all(isinstance(i, int | numpy.integer) for i in key)  # type: ignore[attr-defined]


def getitem(x: Spelled, key: object) -> object:
    if (draft := x._draft()) and _is_one_position(x, key):
        return draft.labeller.value(draft.labels[key], draft.dtype)
    array, own = x._plain(), kind_of(x)
    kind = own if own.format in ("csr", "csc") else own.to("csr")
    if x.ndim > 2 or array._batch or is_traced(key):
        found = array[key]
        if kind.is_matrix and found.ndim == 1:
            raise IndexError(
                f"A {type(x).__name__} keeps two axes, which a traced index cannot. Write "
                "csr_array(A)[index]."
            )
        return spell(found, kind)
    labels = twin(array._pattern, kind)[to_scipy(key, "indexing")]
    stays_sparse = own == Kind("coo") or own.format in BUILDERS
    if stays_sparse and isinstance(labels, numpy.ndarray) and labels.ndim:
        labels = getattr(scipy.sparse, own.to("coo").name)(labels)
    if not scipy.sparse.issparse(labels):
        return dense_result(values_at(array, labels), kind)
    found = labels.tocoo()
    kept = found.data != 0
    with staying_concrete(array):
        values: jax.Array = values_at(array, found.data[kept])
        selected = from_coo(values, [numpy.asarray(c)[kept] for c in found.coords], labels.shape)
    return spell(selected, own if own.format in ("coo", *BUILDERS) else kind_of(labels))


def replace(x: Spelled, result: Spelled) -> Spelled:
    """Make a matrix, under all its names, hold what another holds."""
    x._become(in_order_of(x, result)._current())
    return x


def _is_overwritten(before: SciPyMatrix, after: SciPyMatrix) -> bool:
    """Of a matrix of labels: whether the others that share its arrays would see a change."""
    if before.shape != after.shape:
        return False
    if before.format in BUILDERS:
        return bool((before != after).nnz)
    return bool((after.multiply(before != 0) != before).nnz)


def _change(x: Spelled, who: str, edit: Callable[[Draft], object]) -> None:
    if (draft := x._draft()) is None:
        held = x._current()
        if held.array._batch:
            raise extend.DispatchError(
                f"{who}: this {type(x).__name__} is a batch. Change its items under jax.vmap."
            )
        draft = Draft(held, kind_of(x))
    # SciPy gives a COO matrix new arrays, and writes into those of the other formats.
    others = [] if x.format == "coo" else _sharing.sharers(x)
    before = copy.deepcopy(draft.labels) if others else None
    with draft.labeller.forgetting_on_failure():
        edit(draft)
    if others and _is_overwritten(before, draft.labels):
        _sharing.outdate(others)
    draft.trace = jax.extend.core.get_opaque_trace_state()
    x._become(draft)


def _labels_of(draft: Draft, values: object) -> object:
    label = draft.labeller
    return label.sparse(values, Kind("coo")) if is_any_sparse(values) else label.dense(values)


def _stays_scipys(x: Spelled, *arguments: object) -> bool:
    """A builder takes concrete values as NumPy's, as an array of NumPy's would."""
    return x.format in BUILDERS and not involves_jax([x]) and not is_traced(arguments)


def setitem(x: Spelled, key: object, values: object) -> None:
    if is_traced(key):
        raise extend.DispatchError(
            f"A[index] = v: a {type(x).__name__}'s indices are fixed on the host, so they cannot "
            "be traced. Inside jit even np.arange(3) is traced: use NumPy's arrays for the "
            "index, or use np.sparse.DynamicArray."
        )
    key = to_scipy(key, who := "A[index] = v")
    if _stays_scipys(x, values):
        x[key] = to_scipy(values, who)
        return

    def edit(draft: Draft) -> None:
        if not _is_one_position(x, key):
            draft.labels[key]  # SciPy may find a bad index when half is written
        draft.labels[key] = _labels_of(draft, values)

    _change(x, who, edit)


def setdiag(x: Spelled, values: object, k: int = 0) -> None:
    k = to_scipy(k, "setdiag")
    if _stays_scipys(x, values):
        x.setdiag(to_scipy(values, "setdiag"), k)
    else:
        _change(x, "setdiag", lambda draft: draft.labels.setdiag(_labels_of(draft, values), k))


def resize(x: Spelled, *shape: object) -> None:
    _change(x, "resize", lambda draft: draft.labels.resize(*to_scipy(shape, "resize")))


def eliminate_zeros(x: Spelled) -> None:
    """Of traced values, only zeros that were just assigned are known."""
    if (draft := x._draft()) and is_traced(x):
        draft.labels.eliminate_zeros()
    else:
        with staying_concrete(x):
            replace(x, spell(pruned(x._plain()), kind_of(x)))
