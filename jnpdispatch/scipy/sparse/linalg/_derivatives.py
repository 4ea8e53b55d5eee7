"""Giving JAX a linear function that it cannot look into, and refusing a derivative."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch import extend
from jnpdispatch.containers.sparse.kernels import checks

Linear = Callable[[Any], Any]


def as_linear(f: Linear, transposed: Linear, x: Any, length: int) -> Any:
    """``f(x)``, a vector of that length and of the same dtype, with a derivative only in ``x``.

    A linear solve is the one public way to state a transpose that also works under ``vmap``.
    """
    size = max(len(x), length)

    def padded(g: Linear, count: int) -> Callable[[Any, Any], Any]:
        return lambda _, v: jnp.pad(y := g(v[:count]), (0, size - len(y)))

    solvers = padded(f, len(x)), padded(transposed, length)
    return lax.custom_linear_solve(lambda v: v, jnp.pad(x, (0, size - len(x))), *solvers)[:length]


def unless(is_bad: Any, x: Any, message: str) -> Any:
    """``x``, or an error when the program runs."""
    found = checks.finding(is_bad, numpy.int32(0))
    return jnp.where(
        checks.passes(found, checks.Problem(ArithmeticError, message), True), x, jnp.nan
    )


def lacking(result: Any, tangent: Any, message: str) -> Any:
    """The tangent of a result that has none, beside one that has.

    Forward mode cannot tell whether it is wanted, and gives NaN. Reverse mode can, and raises.
    """
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return numpy.zeros(result.shape, jax.dtypes.float0)
    marked = as_linear(
        lambda _: jnp.full(result.size, jnp.nan, result.dtype),
        lambda cotangent: unless(cotangent != 0, jnp.zeros(1, result.dtype), message),
        tangent.real.ravel()[:1].astype(result.dtype),
        result.size,
    )
    return marked.reshape(result.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _constant(who: str, x: Any) -> Any:
    return x


def _refuse(who: str, *_: Any) -> NoReturn:
    raise extend.DispatchError(
        f"{who} has no second derivative in the matrix. Use the dense function of np.linalg on "
        "A.toarray()."
    )


_constant.defjvp(_refuse, symbolic_zeros=True)


def first_order(tree: Any, who: str) -> Any:
    """For what a derivative uses as a constant, though it is none."""
    return jax.tree.map(functools.partial(_constant, who), tree)
