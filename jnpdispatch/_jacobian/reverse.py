"""Taking a few long rows in reverse mode, with the values that forward mode would give.

In ``where(x > 0, sqrt(x), 0)``, forward mode makes a NaN and then drops it. Reverse mode drops the
cotangent first, and then multiplies that zero by the NaN, which spoils every row that it takes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch import _jaxpr
from jnpdispatch.containers.sparse.coordinates import Indices
from jnpdispatch.containers.sparse.kernels import moves

from .verify import Linear, LinearInLoop, while_loop


class _Term(NamedTuple):
    value: Any
    is_linear: bool = False  # whether it depends on the cotangent


def transposed(push: Linear, x: jax.Array) -> Linear:
    pull = jax.linear_transpose(push, x)
    return lambda cotangent: pull(cotangent)[0]


def _guarded_step(equation: _jaxpr.Equation, operands: list[_Term]) -> list[_Term]:
    name, inner = equation.primitive.name, _jaxpr.nested(equation, operands)
    if isinstance(inner, _jaxpr.Called) and name in _jaxpr.PLAIN_CALLS:
        return _guarded(inner.program, operands)
    results = _jaxpr.evaluate(equation, *(x.value for x in operands))
    linear = [x.value for x in operands if x.is_linear]
    if linear and name in ("mul", "div"):
        results = [jnp.where((linear[0] == 0) & jnp.isnan(results[0]), 0, results[0])]
    return [_Term(x, bool(linear)) for x in results]


def _guarded(program: _jaxpr.Program, operands: list[_Term]) -> list[_Term]:
    return _jaxpr.walk(program, operands, _guarded_step, lambda x, _: _Term(x))


def guarded_pull(push: Linear, x: jax.Array, y: jax.Array) -> Linear | None:
    """The transpose, in which a zero cotangent stays zero, or None if there is no transpose."""
    if not jnp.issubdtype(y.dtype, jnp.floating):
        return None
    pull = transposed(push, x)
    try:
        program = jax.make_jaxpr(pull)(y)
    except (ValueError, TypeError, NotImplementedError):
        return None  # a while loop or a one-way solve, which JAX gives no way to ask about
    return lambda cotangent: _guarded(program, [_Term(cotangent, is_linear=True)])[0].value


@jax.custom_jvp
def _replaced(values: jax.Array, better: jax.Array) -> jax.Array:
    return better


_replaced.defjvps(lambda tangent, *_: tangent, None)


def repaired(values: jax.Array, rows: Indices, push: LinearInLoop, x: jax.Array) -> jax.Array:
    """Reverse results, with a forward derivative for each column that is still not finite.

    The guard does not reach into loops and matrix products. ``values`` and ``rows`` are by colour
    and column, and -1 is no row. ``push`` must have no derivative.
    """
    at = jnp.asarray(moves.constant(rows))

    def repair(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        values, is_bad = state
        column = is_bad.any(0).argmax()
        is_here, here = jnp.arange(len(x)) == column, at[:, column, None]
        found = push(column, is_here.astype(x.dtype))[here]
        # A row that is not finite in forward mode has nothing to gain from another column.
        is_settled = is_here[None] | ((at == here) & ~jnp.isfinite(found))
        return jnp.where(is_bad & is_here[None], found, values), is_bad & ~is_settled

    start = lax.stop_gradient(values), ~jnp.isfinite(values) & (at >= 0)
    return _replaced(values, while_loop(lambda state: state[1].any(), repair, start)[0])
