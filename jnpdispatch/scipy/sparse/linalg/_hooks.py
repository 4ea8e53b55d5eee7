"""Calling a user's product, which may be written for NumPy or for JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.containers.sparse.linalg.callback import call_host
from jnpdispatch.extend import namespace as np

from .._convert import is_traced, plain
from ._derivatives import as_linear

Hook = Callable[[Any], Any]
# What NumPy code raises for a JAX array: it converts a tracer, assigns to it, or asks for .flags.
NEEDS_NUMPY = TypeError, ValueError, AttributeError


def dense(x: Any) -> Any:
    """A NumPy array as it is, and anything else as JAX's."""
    x = numpy.asarray(x) if numpy.isscalar(x) or isinstance(x, numpy.ndarray) else plain(x)
    return x if isinstance(x, numpy.ndarray | jax.Array) else np.to_dense(x)


def call(hook: Hook, adjoint: Hook, x: Any, rows: int) -> Any:
    """``hook(x)``. It gets the kind of array that ``x`` is, or the other if it fails on that."""
    if isinstance(x, numpy.ndarray):
        try:
            return hook(x.copy())  # for JAX, x *= 2 changes nothing
        except AttributeError:  # such as x.at
            return hook(jnp.asarray(x))
    try:
        return hook(x)
    except NEEDS_NUMPY:
        if not is_traced(x):
            return hook(numpy.array(x))
        return _through_the_host(hook, adjoint, x, rows)


def _through_the_host(hook: Hook, adjoint: Hook, x: Any, rows: int) -> Any:
    with jax.core.eval_context():
        sample = dense(hook(numpy.zeros(x.shape, x.dtype)))
    if is_traced(sample):
        raise extend.DispatchError(
            "A LinearOperator's function uses traced values, so it cannot also need NumPy's "
            "arrays. Write it with jnpdispatch's functions."
        )
    dtype, columns = jnp.result_type(sample.dtype, x.dtype), x.shape[1:]
    size = rows * int(numpy.prod(columns, dtype=int))

    def on_host(f: Hook, length: int) -> Hook:
        def flat(v: Any) -> Any:
            return dense(f(v.reshape(-1, *columns).copy())).reshape(length)

        return lambda v: call_host(flat, jax.ShapeDtypeStruct((length,), dtype), v)

    transposed = on_host(lambda v: dense(adjoint(v.conj())).conj(), x.size)
    y = as_linear(on_host(hook, size), transposed, x.astype(dtype).ravel(), size)
    return y.reshape(rows, *columns)


def derived_adjoint(hook: Hook, y: Any, length: int, dtype: Any) -> Any:
    """The adjoint of a product that JAX can trace."""
    dtype = jnp.result_type(*map(jax.dtypes.canonicalize_dtype, (dtype, y.dtype)), 1.0)
    try:
        _, back = jax.vjp(lambda x: dense(hook(x)).astype(dtype).ravel(), jnp.zeros(length, dtype))
    except NEEDS_NUMPY as error:
        raise NotImplementedError(
            "rmatvec is not defined, and JAX cannot derive it from this matvec. Pass rmatvec= to "
            "the LinearOperator."
        ) from error
    return back(jnp.asarray(y, dtype).conj().ravel())[0].conj()
