"""Calling a user's product, which may be written for NumPy or for JAX.

Nothing but a try can tell which: ``lambda x: 2 * x`` suits both, and SciPy's interface has no flag.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.containers.linear import foreign
from jnpdispatch.containers.linear.function import NO_ADJOINT
from jnpdispatch.containers.linear.map import inexact
from jnpdispatch.containers.sparse.array import is_traced
from jnpdispatch.containers.sparse.assembly import Values

from .._base import involves_jax
from .._convert import SciPyMatrix, plain

Hook = Callable[[Any], Any]
# What NumPy code raises for a JAX array: it converts a tracer, assigns to it, or asks for .flags.
_NEEDS_NUMPY = TypeError, ValueError, AttributeError


def dense(x: object) -> Values:
    """A NumPy array as it is, and anything else as JAX's."""
    if isinstance(x, SciPyMatrix) and not involves_jax([x]):
        return x.toarray()
    x = numpy.asarray(x) if numpy.isscalar(x) or isinstance(x, numpy.ndarray) else plain(x)
    return x if isinstance(x, numpy.ndarray | jax.Array) else extend.values_of(x, "sparse.linalg")


def call(hook: Hook, adjoint: Hook, x: Values, rows: int) -> object:
    """``hook(x)``. It gets the kind of array that ``x`` is, or the other if it fails on that."""
    if isinstance(x, numpy.ndarray):
        try:
            return hook(x.copy())  # for JAX, x *= 2 changes nothing
        except AttributeError:  # such as x.at
            return hook(jnp.asarray(x))
    try:
        return hook(x)
    except _NEEDS_NUMPY:
        if not is_traced(x):
            return hook(numpy.array(x))
        return _through_the_host(hook, adjoint, x, rows)


@dataclasses.dataclass(frozen=True)
class _Flattened:
    """A hook that takes its columns as one vector. Equal ones share a program."""

    hook: Hook
    columns: tuple[int, ...]

    def __call__(self, v: Values) -> numpy.ndarray:
        return numpy.asarray(dense(self.hook(v.reshape(-1, *self.columns))))


def _through_the_host(hook: Hook, adjoint: Hook, x: jax.Array, rows: int) -> jax.Array:
    with jax.core.eval_context():
        sample = dense(hook(numpy.zeros(x.shape, x.dtype)))
    if is_traced(sample):
        raise extend.DispatchError(
            "A LinearOperator's function uses traced values, so it cannot also need NumPy's "
            "arrays. Write it with jnpdispatch's functions."
        )

    flat = functools.partial(_Flattened, columns=x.shape[1:])
    shape, dtype = (rows * x[:1].size, x.size), inexact(sample.dtype, x.dtype)
    has_adjoint = foreign.is_implemented(flat(adjoint), shape[0], dtype)
    on_host = foreign.of_numpy(flat(hook), flat(adjoint) if has_adjoint else None, shape, dtype)
    return on_host._times(x.ravel()).reshape(rows, *x.shape[1:])


def derived_adjoint(hook: Hook, y: Values, length: int, dtype: DTypeLike) -> jax.Array:
    """The adjoint of a product that JAX can trace."""
    dtype = inexact(dtype, y.dtype)
    try:
        _, back = jax.vjp(lambda x: dense(hook(x)).astype(dtype).ravel(), jnp.zeros(length, dtype))
        return back(jnp.asarray(y, dtype).conj().ravel())[0].conj()
    except _NEEDS_NUMPY as error:
        raise NotImplementedError(NO_ADJOINT) from error
