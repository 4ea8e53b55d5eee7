"""Checking that a user's function is linear and has the adjoint given, on a few vectors."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch import _varying, extend
from jnpdispatch._jaxpr import Closure

from . import proof
from .function import Function, Products
from .parts import Part, Scaled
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


def _has_wrong_adjoint(products: Products, *constants: jax.Array) -> jax.Array:
    """Whether ``y @ f(x)`` differs from ``f.T(y) @ x``, in directions where that shows most."""
    f, transposed = products.forward, products.transposed()
    dtype = extend.accumulator(jnp.result_type(f.operand, f.result))
    turn = 1 + 0.5j if jnp.issubdtype(dtype, jnp.complexfloating) else 1

    def along(v: jax.Array) -> jax.Array:
        largest = abs(v).max(initial=0)
        return v.conj() / jnp.where(largest > 0, largest, 1)

    def differ(x: jax.Array, fx: jax.Array, y: jax.Array, back: jax.Array) -> jax.Array:
        left, right = y * fx, back * x
        return abs(left.sum() - right.sum()) > 0.05 * (abs(left).sum() + abs(right).sum())

    x = turn * probe(f.operand.size, dtype, 1)
    y = along(fx := products(constants, x))
    is_wrong = differ(x, fx, y, transposed(constants, y))
    y = turn * probe(f.result.size, dtype, 2)
    suspect = back = transposed(constants, y)
    derived = dataclasses.replace(products, adjoint=None)
    if derived.can_transpose:  # this finds a slip in a few elements, such as at an edge
        suspect = back - derived.transposed()(constants, y)
    x = along(suspect)
    return is_wrong | differ(x, products(constants, x), y, back)


class _Faults(NamedTuple):
    moves_zero: jax.Array | bool = False
    is_bent: jax.Array | bool = False
    is_underived: jax.Array | bool = False
    has_wrong_adjoint: jax.Array | bool = False


def _trial(products: Products, *constants: jax.Array) -> _Faults:
    found = _Faults(*_faults(products.forward, *constants))
    if products.adjoint is not None:
        return found._replace(has_wrong_adjoint=_has_wrong_adjoint(products, *constants))
    if products.can_transpose:
        return found._replace(is_underived=_has_wrong_derivative(products.forward, *constants))
    return found


def _stand_in(x: jax.Array, seed: int) -> jax.Array:
    if not isinstance(x, jax.core.Tracer):
        return x
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(seed, impl=jax.random.key_impl(x)), x.shape)
    is_float = jnp.issubdtype(x.dtype, jnp.inexact)
    values = 1 + probe(x.size, x.dtype, seed) / 2 if is_float else jnp.zeros(x.size, x.dtype)
    return values.reshape(x.shape)


def _raise_for(faults: _Faults, f: Closure, who: str) -> None:
    if faults.moves_zero:
        raise ValueError(f"{who}: the function is not linear, since f(0) is not 0. Subtract f(0).")
    if faults.is_bent:
        raise ValueError(
            f"{who}: the function is not linear in its {f.operand.dtype} operand, since "
            "f(a * x + y) is not a * f(x) + f(y). For its Jacobian at a point, pass the function "
            "that jax.linearize returns."
        )
    if faults.is_underived:
        raise ValueError(
            f"{who}: the adjoint cannot be derived, since JAX's derivative of the function is not "
            "the function. Remove any stop_gradient, or pass adjoint=."
        )
    if faults.has_wrong_adjoint:
        raise ValueError(
            f"{who}: adjoint is not the function's adjoint, since vdot(y, f(x)) is not "
            "vdot(adjoint(y), x). Correct it, or leave it out so that JAX derives it."
        )


def _tried_now(products: Products, constants: Sequence[jax.Array]) -> _Faults:
    """Traced arrays are replaced by arbitrary numbers."""
    with jax.core.eval_context():
        stand_ins = map(_stand_in, constants, range(len(constants)))
        return jax.device_get(extend.run_compiled(_trial, products, *stand_ins))  # type: ignore[no-any-return]


def checked(part: Function, who: str) -> Part:
    """The part, or an error. What only the running program can tell, it checks, and gives NaN."""
    products, f = part.products, part.products.forward
    traced = [x for x in part.constants if isinstance(x, jax.core.Tracer)]
    can_try_now = not _varying.is_in_shard_map()  # whose programs run only inside it
    if can_try_now and not traced:
        _raise_for(_tried_now(products, part.constants), f, who)
        return part

    are_floats = [jnp.issubdtype(x.dtype, jnp.inexact) for x in traced]
    primitives = f.primitives | (products.adjoint or f).primitives
    doubts_adjoint = products.adjoint is not None
    if can_try_now and not primitives & _NEED_REAL_VALUES:
        faults = _tried_now(products, part.constants)
        # What it adds may really be zero, and the adjoint may have arrays of its own to match.
        may_add_zeros = faults.moves_zero and any(are_floats)
        _raise_for(_Faults() if may_add_zeros else faults._replace(has_wrong_adjoint=False), f, who)
        doubts_adjoint &= bool(faults.has_wrong_adjoint) or not all(are_floats)

    fixed = [lax.stop_gradient(x) for x in part.constants]
    failures = [] if proof.is_linear(f) else list(_faults(f, *fixed))
    if doubts_adjoint:
        failures.append(_has_wrong_adjoint(products, *fixed))
    if not failures:
        return part
    mark = jnp.where(jnp.stack(failures).any(), jnp.nan, 1).astype(part.dtype)
    return Scaled(part.shape, part, mark)
