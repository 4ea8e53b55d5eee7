"""The functions that make matrices, and that ask about them."""

import inspect
import io
import types
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy
import scipy.sparse

from jnpdispatch import extend
from jnpdispatch.containers.sparse import construct
from jnpdispatch.containers.sparse.array import staying_concrete
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.containers.sparse.interop import files, npz
from jnpdispatch.extend import namespace as np

from ._convert import BUILDERS, Kind, as_sparse, kind_of, pruned, spell, to_scipy
from ._labels import LABEL, Labeller, values_at
from ._mirror import TRACEABLE, arguments, label, mirrors


def _default_for_diagonals(dtype: Any, given: dict[str, Any]) -> Any:
    """Whether integers become floats depends on SciPy's version."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    options = {"dtype": None} if "dtype" in given else {}
    return scipy.sparse.diags_array(numpy.ones(1, dtype), **options).dtype


def moving(source: types.ModuleType, name: str) -> Callable[..., Any]:
    """For a function that only moves the values of its first argument."""
    original, who = getattr(source, name), label(source, name)
    first, *others = inspect.signature(original).parameters

    @mirrors(source, TRACEABLE, name)
    def move(*args: Any, **kwargs: Any) -> Any:
        given, labeller = arguments(source, name, args, kwargs), Labeller(who)
        with staying_concrete(operands := given.pop(first)):
            labels = labeller.nested(operands)
        if (dtype := given.get("dtype")) is None and name.startswith("diags"):
            dtype = _default_for_diagonals(labeller.dtype, given)
        options = {key: to_scipy(x, who) for key, x in given.items()}
        result = original(labels, **options | ({"dtype": LABEL} if "dtype" in others else {}))
        return spell(labeller.filled(result, dtype), kind_of(result))

    return move


def _kron_kind(name: str, a: Any, b: Any, format: str | None) -> Kind:
    """That of SciPy's result for tiny operands of these classes."""

    def tiny(x: Any) -> Any:
        return (
            getattr(scipy.sparse, kind_of(x).to("coo").name)([[1]]) if is_any_sparse(x) else [[1]]
        )

    return kind_of(getattr(scipy.sparse, name)(tiny(a), tiny(b), format or "csr"))


def _factor(x: Any) -> Any:
    array = as_sparse(x)
    return array if is_any_sparse(x) or array.ndim > 1 else array.reshape(1, -1)


@mirrors(scipy.sparse, f"{TRACEABLE} The default format is COO, and never BSR.")
def kron(A: Any, B: Any, format: str | None = None) -> Any:
    with staying_concrete(A, B):
        return spell(np.kron(_factor(A), _factor(B)), _kron_kind("kron", A, B, format or "coo"))


@mirrors(scipy.sparse, TRACEABLE)
def kronsum(A: Any, B: Any, format: str | None = None) -> Any:
    with staying_concrete(A, B):
        a, b = _factor(A), _factor(B)
        if any(x.ndim != 2 or x.shape[0] != x.shape[1] for x in (a, b)):
            raise ValueError(f"sparse.kronsum: the shapes {a.shape} and {b.shape} are not square.")
        left, right = (construct.eye(len(x), dtype=jnp.result_type(a, b)) for x in (b, a))
        total = pruned(np.kron(left, a) + np.kron(b, right))
    return spell(total, _kron_kind("kronsum", A, B, format))


@mirrors(scipy.sparse, "The order is row-major. Of traced values, it gives every stored entry.")
def find(A: Any) -> Any:
    with staying_concrete(A):
        found = pruned(_factor(A))
        coords = found.coords if found.ndim == 2 else (0 * found.coords[0], *found.coords)
        return *map(numpy.array, coords), values_at(found, numpy.arange(1, found.nnz + 1))


@mirrors(scipy.sparse, "It is true of our sparse types, of SciPy's, and of ``BCOO`` and ``BCSR``.")
def issparse(x: object) -> bool:
    return is_any_sparse(x)


def matrix_test(source: types.ModuleType, name: str) -> Callable[[object], bool]:
    @mirrors(source, "SciPy's own matrices count too.", name)
    def test(x: object) -> bool:
        kind = kind_of(x)
        return kind.is_matrix and name in ("isspmatrix", f"isspmatrix_{kind.format}")

    return test


@mirrors(scipy.sparse, "It checks the file as ``np.sparse.load`` does, and has its ``max_bytes``.")
def load_npz(file: Any, *, max_bytes: int | None = None) -> Any:
    array, stored = files.load_with_original(file, max_bytes)
    return spell(array, kind_of(stored))


@mirrors(scipy.sparse, "The values must be concrete. A failed save leaves an old file as it was.")
def save_npz(file: Any, matrix: Any, compressed: bool = True) -> None:
    if not is_any_sparse(matrix) or kind_of(matrix).format in BUILDERS:
        raise NotImplementedError(
            f"sparse.save_npz cannot save a {type(matrix).__name__}. Pass csr_array(matrix)."
        )
    on_host, content = to_scipy(matrix, "sparse.save_npz"), io.BytesIO()
    if on_host.ndim == 2:
        scipy.sparse.save_npz(content, on_host, compressed)
    else:
        npz.write(content, on_host.tocoo())
    with extend.open_for_saving(file, ".npz") as stream:
        stream.write(content.getbuffer())
