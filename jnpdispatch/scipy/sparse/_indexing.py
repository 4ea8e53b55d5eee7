"""Indexing with SciPy's results."""

from typing import Any

import jax
import numpy
import scipy.sparse

from jnpdispatch.containers.sparse.array import SparseArray, from_coo, is_traced, staying_concrete

from . import _labels
from ._arithmetic import dense_result
from ._convert import Kind, kind_of, plain, spell, to_scipy


def getitem(x: SparseArray, key: Any) -> Any:
    kind = kind_of(x) if kind_of(x).format in ("csr", "csc") else kind_of(x).to("csr")
    if x.ndim > 2 or x._batch or is_traced(key):
        found = plain(x)[key]
        if kind.is_matrix and found.ndim == 1:
            raise IndexError(
                f"A {type(x).__name__} keeps two axes, which a traced index cannot. Write "
                "csr_array(A)[index]."
            )
        return spell(found, kind)
    labels = _labels.twin(x, kind)[to_scipy(key, "indexing")]
    if kind_of(x) == Kind("coo") and isinstance(labels, numpy.ndarray) and labels.ndim:
        labels = scipy.sparse.coo_array(labels)
    if not scipy.sparse.issparse(labels):
        return dense_result(_labels.values_at(x, labels), kind)
    found = labels.tocoo()
    kept = found.data != 0
    with staying_concrete(x):
        values: jax.Array = _labels.values_at(x, found.data[kept])
        selected = from_coo(values, [numpy.asarray(c)[kept] for c in found.coords], labels.shape)
    return spell(selected, kind_of(labels).to("coo" if kind_of(x).format == "coo" else None))
