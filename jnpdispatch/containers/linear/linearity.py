"""Checking that a user's function is linear, by trying it on a few vectors."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch import extend
from jnpdispatch._jaxpr import Closure

from .function import Function
from .probing import probe

_FACTOR = -1024  # a power of two, so that a linear program rounds both products alike
_NEED_REAL_VALUES = frozenset({"while", "pure_callback", "io_callback", "debug_callback"})


def _faults(f: Closure, *constants: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether it moves zero, and whether it fails to pass on a multiple or a sum."""
    dtype, turn = f.operand.dtype, 1j if jnp.iscomplexobj(f.operand) else 1
    x, y = (probe(f.operand.size, dtype, seed) for seed in (1, 2))
    vectors = jnp.stack([0 * x, x, y, _FACTOR * x, turn * x + y])
    zero, fx, fy, multiple, total = lax.map(lambda v: f(constants, v), vectors)

    def size(v: jax.Array) -> jax.Array:
        return abs(v).max(initial=0)

    tolerance = float(jnp.finfo(dtype).eps) ** 0.5
    is_bent = size(multiple / _FACTOR - fx) > tolerance * size(fx)
    # Sums are rounded differently, and an ill-conditioned function magnifies that.
    return size(zero) > 0, is_bent | (size(total - turn * fx - fy) > 0.1 * size(abs(fx) + abs(fy)))


def _has_wrong_derivative(f: Closure, *constants: jax.Array) -> jax.Array:
    """As ``stop_gradient`` or a cast to integers makes it. The derived adjoint is then wrong."""
    x = probe(f.operand.size, f.operand.dtype, 1)
    y, pull = jax.vjp(lambda x: f(constants, x), x)
    weights = y.conj() / abs(y).max(initial=0)
    wanted = (weights * y).real.sum()
    return abs((pull(weights)[0] * x).real.sum() - wanted) > 0.1 * wanted  # type: ignore[no-any-return]


def _trial(static: tuple[Closure, bool], *constants: jax.Array) -> tuple[jax.Array | bool, ...]:
    f, derives_adjoint = static
    return *_faults(f, *constants), derives_adjoint and _has_wrong_derivative(f, *constants)


def _stand_in(x: jax.Array, seed: int) -> jax.Array:
    if not isinstance(x, jax.core.Tracer):
        return x
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(seed, impl=jax.random.key_impl(x)), x.shape)
    is_float = jnp.issubdtype(x.dtype, jnp.inexact)
    values = 1 + probe(x.size, x.dtype, seed) / 2 if is_float else jnp.zeros(x.size, x.dtype)
    return values.reshape(x.shape)


def _marked(f: Closure, constants: Sequence[jax.Array]) -> list[jax.Array]:
    """NaN, if the function proves not to be linear when the program runs."""
    is_bad = jnp.logical_or(*_faults(f, *map(lax.stop_gradient, constants)))
    mark = jnp.where(is_bad, jnp.nan, 1)
    return [
        x * mark.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else x for x in constants
    ]


def checked(part: Function, who: str) -> Function:
    """The part, or an error. Traced arrays that it closes over are tried as arbitrary numbers."""
    f, constants = part.products.forward, part.constants
    traced = [x for x in constants if isinstance(x, jax.core.Tracer)]
    if traced and f.primitives & _NEED_REAL_VALUES:
        return part
    with jax.core.eval_context():
        stand_ins = map(_stand_in, constants, range(len(constants)))
        static = f, part.products.is_differentiable and part.products.adjoint is None
        moves_zero, is_bent, is_underived = jax.device_get(
            extend.run_compiled(_trial, static, *stand_ins)
        )
    if moves_zero and any(jnp.issubdtype(x.dtype, jnp.inexact) for x in traced):
        return dataclasses.replace(part, constants=_marked(f, constants))  # they may be zeros
    if moves_zero:
        raise ValueError(f"{who}: the function is not linear, since f(0) is not 0. Subtract f(0).")
    if is_bent:
        raise ValueError(
            f"{who}: the function is not linear in its {f.operand.dtype} operand, since "
            "f(a * x + y) is not a * f(x) + f(y). For its Jacobian at a point, pass the function "
            "that jax.linearize returns."
        )
    if is_underived:
        raise ValueError(
            f"{who}: the adjoint cannot be derived, since JAX's derivative of the function is not "
            "the function. Remove any stop_gradient, or pass adjoint=."
        )
    return part
