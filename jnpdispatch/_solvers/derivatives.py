"""The one implicit derivative of a solve, and what the other derivative rules share."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jnpdispatch import extend
from jnpdispatch.containers.linear import opaque
from jnpdispatch.containers.sparse.kernels import checks

from .vectors import Linear

T = TypeVar("T")
Result = TypeVar("Result")


def implicitly(
    product: Callable[[T], T], b: T, solve: Callable[[T], T], solve_transposed: Callable[[T], T]
) -> T:
    """``solve(b)``, with the derivatives of the exact solution: ``A @ dx = db - dA @ x``.

    They come from ``product`` alone. So a solve may use any guess, loop or callback, and JAX never
    looks inside it. The result is linear in ``b``, and has derivatives of every order.

    Args:
      product: multiplies by the matrix. It closes over the values that are differentiated in.
      b: the right-hand side.
      solve: undoes ``product``.
      solve_transposed: undoes its transpose, for reverse mode.
    """
    if not jax.sharding.get_abstract_mesh().empty:
        # JAX changes the types of the constants that it takes out of these, and then refuses them.
        product, solve, solve_transposed = map(jax.jit, (product, solve, solve_transposed))
    x: T = lax.custom_linear_solve(
        product, b, lambda _, b: solve(b), lambda _, b: solve_transposed(b)
    )
    return x


def moves(tangent: object) -> bool:
    return not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangent))


def change(f: Callable[[T], jax.Array], primal: T, tangent: T) -> jax.Array:
    """``jax.jvp`` in those leaves alone that move."""
    leaves, structure = jax.tree.flatten(primal)
    moving = {i: x for i, x in enumerate(jax.tree.leaves(tangent)) if moves(x)}

    def of_moving(given: dict[int, jax.Array]) -> jax.Array:
        return f(jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(of_moving, [{i: leaves[i] for i in moving}], [moving])[1]  # type: ignore[no-any-return]


def transposable(f: Linear) -> Linear:
    """JAX can transpose a linear function's derivative even where it cannot the function."""
    return lambda x: jax.jvp(f, [jnp.zeros_like(x)], [x])[1]


def none_for(result: jax.Array) -> jax.Array:
    """The tangent of a count or a flag."""
    return numpy.zeros(result.shape, jax.dtypes.float0)  # type: ignore[return-value]


def unless(is_bad: jax.Array, x: jax.Array, message: str) -> jax.Array:
    """``x``, or an error when the program runs."""
    found = checks.finding(is_bad, numpy.int32(0))
    passes = checks.passes(found, checks.Problem(ArithmeticError, message), can_mark=True)
    return jnp.where(passes, x, jnp.nan)


@dataclasses.dataclass(frozen=True)
class _Missing:
    """From one number to ``size`` of them: NaN forwards, and an error backwards."""

    message: str
    size: int
    is_transposed: bool = False
    can_transpose = True

    @property
    def length(self) -> int:
        return 1 if self.is_transposed else self.size

    def transposed(self) -> "_Missing":
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def __call__(self, constants: Sequence[jax.Array], x: jax.Array) -> jax.Array:
        if self.is_transposed:
            return unless(x != 0, jnp.zeros(1, x.dtype), self.message)
        return jnp.full(self.size, jnp.nan, x.dtype)


def lacking(result: jax.Array, tangent: jax.Array, message: str) -> jax.Array:
    """The tangent of a result that has none, beside one that has.

    Forward mode cannot tell whether it is wanted, and gives NaN. Reverse mode can, and raises.
    """
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return none_for(result)
    number = tangent.real.sum().astype(result.dtype)[None]
    return opaque.apply(_Missing(message, result.size), [], number).reshape(result.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _constant(who: str, x: jax.Array) -> jax.Array:
    return x


def _refuse(who: str, *_: object) -> NoReturn:
    raise extend.DispatchError(
        f"{who} has no second derivative in the matrix. Use the dense function of np.linalg on "
        "A.toarray()."
    )


_constant.defjvp(_refuse, symbolic_zeros=True)


def first_order(tree: T, who: str) -> T:
    """For what a derivative uses as a constant, though it is none."""
    return jax.tree.map(functools.partial(_constant, who), tree)  # type: ignore[no-any-return]


def of_first_order(f: Callable[[T], Result], who: str) -> Callable[[T], Result]:
    """``f``, whose own first derivative is right. Its second becomes an error."""
    run = jax.custom_jvp(f)

    @run.defjvp
    def _(primals: tuple[T], tangents: tuple[T]) -> tuple[Result, Result]:
        return jax.jvp(f, first_order(primals, who), tangents)  # type: ignore[no-any-return]

    return run
