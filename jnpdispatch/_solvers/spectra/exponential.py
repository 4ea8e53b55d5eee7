"""The product of a matrix's exponential with a vector: in closed form, or by a Taylor series."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch import _varying
from jnpdispatch.containers.linear.fourier import filtering
from jnpdispatch.containers.linear.map import LinearMap
from jnpdispatch.containers.linear.probing import probe
from jnpdispatch.containers.linear.spectra import symbol_of
from jnpdispatch.containers.linear.stored import stored_matrix
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.extend import namespace as np

from .. import meshes
from ..batches import batch_max
from ..derivatives import unless
from ..structured import separable, separable_exponential
from ..vectors import norm

State = tuple[jax.Array, jax.Array]  # the vector, and whether a step has failed

_WHO = "sparse.linalg.expm_multiply"
_SERIES = {32: (2.0, 16), 64: (3.0, 30)}  # by bits: the greatest norm of a step, and its terms
_FAN, _LEVELS = 32, 3  # of the nested loops, so a gradient keeps 96 vectors for 32,768 steps


def _norm_bound(a: LinearMap) -> jax.Array:
    """The 1-norm of a matrix, and for an operator an estimate by the power method."""
    matrix = stored_matrix(a)
    if matrix is not None and (is_any_sparse(matrix) or isinstance(matrix, jax.Array)):
        return np.to_dense(np.sum(np.abs(matrix), 0)).max(initial=0)  # type: ignore[no-any-return]

    def step(x: jax.Array, _: None) -> State:
        size = norm(y := a._times(x))
        return y / jnp.where(size > 0, size, 1), size

    sample = probe(a.shape[0], a.dtype)
    return 1.25 * lax.scan(step, sample / norm(sample), length=16)[1].max()  # type: ignore[no-any-return]


def _repeat(
    step: Callable[[State], State], count: jax.Array, x: State, level: int = _LEVELS
) -> State:
    """A loop with a traced count, which reverse mode can go through."""
    if not level:
        return step(x)
    span = _FAN ** (level - 1)

    @jax.checkpoint
    def part(x: State, left: jax.Array) -> tuple[State, None]:
        return meshes.cond(left > 0, lambda: _repeat(step, left, x, level - 1), lambda: x), None

    return lax.scan(part, x, count - span * jnp.arange(_FAN, dtype=count.dtype))[0]


def in_closed_form(a: LinearMap, b: jax.Array, times: jax.Array) -> jax.Array | None:
    """``expm(t * A) @ b`` for each of the times, if a transform or a Kronecker sum gives it."""
    part = a._simplified()
    if (diagonal := symbol_of(part, a.dtype)) and len(diagonal[0]) == 1:
        symbol, basis = diagonal
        return lax.map(lambda t: filtering(jnp.exp(t * symbol), basis).times(b), times)  # type: ignore[no-any-return]
    found = separable.separated(part, a.dtype)
    if found and found.is_small and max(map(len, found.layout.groups)) == 1:
        at = separable_exponential.exponential(found)
        return lax.map(lambda t: at(t).times(b), times)  # type: ignore[no-any-return]
    return None


def evolved(a: LinearMap, b: jax.Array, times: jax.Array) -> jax.Array:
    """``expm(t * A) @ b`` for each of the times, by steps of a Taylor series."""
    if not b.size:
        return jnp.zeros((len(times), *b.shape), b.dtype)
    precision, b = jnp.finfo(b.dtype), _varying.like(b, a, times)
    (reach, terms), bound = _SERIES[precision.bits], _norm_bound(lax.stop_gradient(a))

    def advance(x: jax.Array, time: jax.Array) -> State:
        needed = jnp.ceil(abs(lax.stop_gradient(time)) * bound / reach)
        is_finite, is_too_far = jnp.isfinite(needed), needed > _FAN**_LEVELS
        count = batch_max(jnp.where(is_finite & ~is_too_far, needed, 1).clip(1).astype("int32"))

        def step(state: State) -> State:
            def add_term(sums: State, order: jax.Array) -> tuple[State, None]:
                term = a._times(sums[1]) * (time / (count * order))
                return (sums[0] + term, term), None

            x, failed = state
            (y, last), _ = lax.scan(add_term, (x, x), jnp.arange(1, terms + 1, dtype=time.dtype))
            return y, failed | (abs(last).max() > precision.eps**0.75 * abs(x).max())

        x, failed = _repeat(step, count, (x, is_finite & is_too_far))
        message = (
            f"{_WHO}: the norm of A times the time step is too large for a traced call. Ask for "
            "more times with start, stop and num, or take implicit steps with splu."
        )
        return (x := unless(failed, x, message)), x

    return lax.scan(advance, b, jnp.diff(times, prepend=0))[1]
