"""The functions that make matrices, and that ask about them."""

import inspect
import io
import types

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse

from jnpdispatch import extend
from jnpdispatch.containers.sparse import construct
from jnpdispatch.containers.sparse.array import SparseArray, staying_concrete
from jnpdispatch.containers.sparse.coordinates import Indices
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.containers.sparse.interop import files, npz
from jnpdispatch.extend import namespace as np

from ._base import from_scipy, spell, to_scipy
from ._convert import BUILDERS, Kind, SciPyMatrix, as_sparse, kind_of, pruned
from ._labels import LABEL, Labeller, values_at
from ._mirror import TRACEABLE, Function, arguments, falls_through, label, mirrors


def _default_for_diagonals(dtype: jnp.dtype, given: dict[str, object]) -> jnp.dtype:
    """Whether integers become floats depends on SciPy's version."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    options = {"dtype": None} if "dtype" in given else {}
    return jnp.dtype(scipy.sparse.diags_array(numpy.ones(1, dtype), **options).dtype)


def moving(source: types.ModuleType, name: str) -> Function:
    """For a function that only moves the values of its first argument."""
    original, who = getattr(source, name), label(source, name)
    first, *others = inspect.signature(original).parameters

    @falls_through(source, TRACEABLE, name)
    def move(*args: object, **kwargs: object) -> object:
        given, labeller = arguments(source, name, args, kwargs), Labeller(who)
        with staying_concrete(operands := given.pop(first)):
            labels = labeller.nested(operands)
        if (dtype := given.get("dtype")) is None and name.startswith("diags"):
            dtype = _default_for_diagonals(labeller.dtype, given)
        options = {key: to_scipy(x, who) for key, x in given.items()}
        result = original(labels, **options | ({"dtype": LABEL} if "dtype" in others else {}))
        return spell(labeller.filled(result, dtype), kind_of(result))

    return move


def _kron_kind(name: str, a: object, b: object, format: str | None) -> Kind:
    """That of SciPy's result for tiny operands of these classes."""
    tiny = (
        getattr(scipy.sparse, kind_of(x).to("coo").name)([[1]]) if is_any_sparse(x) else [[1]]
        for x in (a, b)
    )
    return kind_of(getattr(scipy.sparse, name)(*tiny, format or "csr"))


def _factor(x: object) -> SparseArray:
    array = as_sparse(x)
    return array if is_any_sparse(x) or array.ndim > 1 else array.reshape(1, -1)


def _kron(a: SparseArray, b: SparseArray) -> SparseArray:
    """JAX's takes no booleans."""
    dtype = jnp.result_type(a.dtype, b.dtype)
    return np.kron(a.astype("int8"), b).astype(bool) if dtype == bool else np.kron(a, b)


@falls_through(scipy.sparse, f"{TRACEABLE} Of JAX's values, the default format is never BSR.")
def kron(A: object, B: object, format: str | None = None) -> object:
    with staying_concrete(A, B):
        return spell(_kron(_factor(A), _factor(B)), _kron_kind("kron", A, B, format or "coo"))


@falls_through(scipy.sparse, TRACEABLE)
def kronsum(A: object, B: object, format: str | None = None) -> object:
    with staying_concrete(A, B):
        a, b = _factor(A), _factor(B)
        if any(x.ndim != 2 or x.shape[0] != x.shape[1] for x in (a, b)):
            raise ValueError(f"sparse.kronsum: the shapes {a.shape} and {b.shape} are not square.")
        left, right = (construct.eye(len(x), dtype=jnp.result_type(a, b)) for x in (b, a))
        total = pruned(_kron(left, a) + _kron(b, right))
    return spell(total, _kron_kind("kronsum", A, B, format))


@falls_through(scipy.sparse, "Of traced values, it gives every stored entry.")
def find(A: object) -> tuple[Indices | jax.Array, ...]:
    with staying_concrete(A):
        found = pruned(_factor(A))
        coords = found.coords if found.ndim == 2 else (0 * found.coords[0], *found.coords)
        return *map(numpy.array, coords), values_at(found, numpy.arange(1, found.nnz + 1))


@mirrors(scipy.sparse, "It is true of our sparse types, of SciPy's, and of ``BCOO`` and ``BCSR``.")
def issparse(x: object) -> bool:
    return is_any_sparse(x)


@mirrors(scipy.sparse, "It checks the file as ``np.sparse.load`` does, and has its ``max_bytes``.")
def load_npz(file: files.File, *, max_bytes: int | None = None) -> SciPyMatrix:
    return from_scipy(files.read(file, max_bytes).as_saved)


@mirrors(scipy.sparse, "The values must be concrete. A failed save leaves an old file as it was.")
def save_npz(file: files.File, matrix: object, compressed: bool = True) -> None:
    on_host, content = to_scipy(matrix, "sparse.save_npz"), io.BytesIO()
    if is_any_sparse(matrix) and on_host.ndim != 2 and on_host.format not in BUILDERS:
        npz.write(content, on_host.tocoo())
    else:
        scipy.sparse.save_npz(content, on_host, compressed)
    with extend.open_for_saving(file, ".npz") as stream:
        stream.write(content.getbuffer())
