"""Running SciPy's routine on our operators: at once if all is concrete, and else in a program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse
import scipy.sparse.linalg

from jnpdispatch._errors import warn_at_caller
from jnpdispatch.containers.sparse.layout import TUNED_FROM
from jnpdispatch.containers.sparse.linalg.callback import call_host

from .._convert import is_traced
from . import _relay
from ._maps import Direct, Explicit, Map, Program, on_host

Routine = Callable[[dict[str, Any], Any], Any]
_MOST_DIAGONALS = 9  # reading each one takes a pass over the matrix
_FAILURES = scipy.sparse.linalg.ArpackNoConvergence, numpy.linalg.LinAlgError


def shaped(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.result_type(dtype))


def probe(length: int, dtype: Any = float, seed: Any = 0) -> Any:
    """A vector in no special direction, and the same one each time."""
    return numpy.random.default_rng(seed).uniform(-1, 1, length).astype(dtype)


def norm(x: Any) -> float:
    return float(numpy.linalg.norm(numpy.asarray(x)))


def check_tolerance(who: str, tolerance: Any, dtype: Any) -> None:
    precision = jnp.finfo(dtype)
    if precision.bits < 64 and not is_traced(tolerance) and 0 < tolerance < precision.eps:
        warn_at_caller(
            RuntimeWarning(
                f"{who}: a result in {jnp.dtype(dtype)} cannot meet a tolerance of {tolerance:g}. "
                'Call jax.config.update("jax_enable_x64", True) first, and use float64.'
            )
        )


def for_products(matrix: Any) -> Any:
    """A square CSR matrix as DIA if it is a stencil, since that halves the time of a product."""
    if not scipy.sparse.issparse(matrix) or matrix.nnz < TUNED_FROM:
        return matrix
    size, pointers = matrix.shape[0], matrix.indptr
    offsets, others = (
        matrix.indices[pointers[row] : pointers[row + 1]].astype(int) - row
        for row in (int(numpy.diff(pointers).argmax()), size // 3)
    )
    is_filled = len(offsets) <= _MOST_DIAGONALS and 0.7 * size * len(offsets) <= matrix.nnz
    if not (is_filled and set(others) <= set(offsets)):
        return matrix
    diagonals = numpy.zeros((len(offsets), size), matrix.dtype)
    for diagonal, k in zip(diagonals, offsets, strict=True):
        diagonal[max(k, 0) : size + min(k, 0)] = matrix.diagonal(k)
    is_whole = numpy.count_nonzero(diagonals != 0) == numpy.count_nonzero(matrix.data != 0)
    return scipy.sparse.dia_array((diagonals, offsets), matrix.shape) if is_whole else matrix


def _at_once(x: Map, dtype: Any) -> Any:
    if isinstance(x, Explicit):
        build, arrays = x.parts()
        return build(*map(numpy.asarray, arrays)).astype(dtype, copy=False)
    if isinstance(x, Direct):
        return on_host(x, x.adjoint, x.shape, x.host_dtype, dtype)
    return on_host(jax.jit(x.__call__), jax.jit(x.adjoint), x.shape, x.dtype, dtype)


def run(routine: Routine, like: Any, maps: dict[str, Map], arrays: Any) -> Any:
    """``routine(operators, arrays)``, with SciPy's or NumPy's for ours. ``maps`` has an ``"A"``.

    In a program, a routine that fails to converge gives NaN.
    """
    dtype = maps["A"].host_dtype

    def cast(arrays: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(dtype) if x.ndim else x.item(), arrays)

    if not is_traced(maps, arrays):
        with jax.core.eval_context():
            operators = {name: _at_once(x, dtype) for name, x in maps.items()}
            result = routine(operators, cast(jax.tree.map(numpy.asarray, arrays)))
            return jax.tree.map(
                lambda y, x: jax.device_put(numpy.asarray(x, y.dtype)), like, result
            )

    parts = {name: x.parts() for name, x in maps.items() if isinstance(x, Explicit)}
    builders = {name: build for name, (build, _) in parts.items()}

    def in_callback(operators: dict[str, Any], sent: Any) -> Any:
        entries, arrays = sent
        operators |= {name: f(*entries[name]).astype(dtype) for name, f in builders.items()}
        try:
            return routine(operators, cast(arrays))
        except _FAILURES:
            return jax.tree.map(lambda x: numpy.full(x.shape, numpy.nan), like)

    sent = {name: entries for name, (_, entries) in parts.items()}, arrays
    if programs := {name: x for name, x in maps.items() if isinstance(x, Program)}:
        return _relay.run(in_callback, like, dtype, programs, sent)
    return call_host(lambda sent: in_callback({}, sent), like, sent)
