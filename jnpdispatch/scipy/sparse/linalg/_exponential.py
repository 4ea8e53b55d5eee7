"""``expm_multiply`` and ``expm``: SciPy's on concrete values, and a Taylor series in a program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse.linalg
from jax import lax

from jnpdispatch.containers.sparse import construct
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse

from .._convert import Kind, as_sparse, is_traced, kind_of, spell
from .._mirror import forward, mirrors
from . import _host, _maps
from ._components import by_components
from ._derivatives import unless
from ._direct import sparse_operand
from ._hooks import dense
from ._maps import Explicit, Map
from ._operator import check_names, like_vector

_SOURCE, _WHO = scipy.sparse.linalg, "sparse.linalg.expm_multiply"
_SERIES = {32: (2.0, 16), 64: (3.0, 30)}  # by bits: the greatest norm of a step, and its terms
_FAN, _LEVELS = 32, 3  # of the nested loops, so a gradient keeps 96 vectors for 32,768 steps
_NOTE = """It runs under ``jit`` and ``vmap``, and has derivatives in ``A``, ``B``, ``start`` and
``stop``. There, the norm of ``A`` times the time between results may be up to about 50,000."""


def _norm_bound(a: Map) -> Any:
    """The 1-norm of a matrix, and for an operator an estimate by the power method."""
    if isinstance(a, Explicit):
        return dense(abs(a.matrix).sum(0)).max(initial=0)

    def step(x: Any, _: None) -> Any:
        size = jnp.linalg.norm(y := a(x))
        return y / jnp.where(size > 0, size, 1), size

    sample = _host.probe(a.shape[0], a.dtype)
    return 1.25 * lax.scan(step, jnp.asarray(sample / _host.norm(sample)), length=16)[1].max()


@jax.custom_batching.custom_vmap
def _shared(count: Any) -> Any:
    """One count for a whole batch, since a batched ``cond`` would run every step."""
    return count


_shared.def_vmap(lambda _, __, counts: (_shared(counts.max()), False))


def _repeat(step: Callable[[Any], Any], count: Any, x: Any, level: int = _LEVELS) -> Any:
    """A loop with a traced count, which reverse mode can go through."""
    if not level:
        return step(x)
    span = _FAN ** (level - 1)

    @jax.checkpoint
    def part(x: Any, left: Any) -> Any:
        return lax.cond(left > 0, lambda: _repeat(step, left, x, level - 1), lambda: x), None

    return lax.scan(part, x, count - span * jnp.arange(_FAN, dtype=count.dtype))[0]


def _in_program(a: Map, b: Any, times: Any) -> Any:
    precision = jnp.finfo(b.dtype)
    (reach, terms), bound = _SERIES[precision.bits], _norm_bound(lax.stop_gradient(a))

    def advance(x: Any, time: Any) -> Any:
        needed = jnp.ceil(abs(lax.stop_gradient(time)) * bound / reach)
        is_finite, is_too_far = jnp.isfinite(needed), needed > _FAN**_LEVELS
        count = _shared(jnp.where(is_finite & ~is_too_far, needed, 1).clip(1).astype("int32"))

        def step(state: Any) -> Any:
            def add_term(sums: Any, order: Any) -> Any:
                term = a(sums[1]) * (time / (count * order))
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


def _multiply(a: Map, b: Any, interval: dict[str, Any], trace: Any) -> Any:
    if not is_traced(a, b, interval):

        def routine(operators: dict[str, Any], b: Any) -> Any:
            # The trace only speeds it up, and SciPy's estimate of an operator's is random.
            known = trace if isinstance(a, Explicit) or trace is not None else 0
            return _SOURCE.expm_multiply(operators["A"], b, **interval, traceA=known)

        return _host.run(routine, _host.shaped(a.dtype), {"A": a}, b)
    real = jnp.finfo(a.dtype).dtype
    times = jnp.linspace(**interval, dtype=real) if interval else jnp.ones(1, real)
    found = _in_program(a, jnp.asarray(b, a.dtype), times)
    return found if interval else found[0]


@mirrors(_SOURCE, _NOTE)
def expm_multiply(
    A: Any,
    B: Any,
    start: Any = None,
    stop: Any = None,
    num: int | None = None,
    endpoint: bool | None = None,
    traceA: Any = None,
) -> Any:
    given = {"start": start, "stop": stop, "num": num, "endpoint": endpoint}
    interval = {name: x for name, x in given.items() if x is not None}
    check_names(_WHO, A, B)
    matrix, is_sparse = _maps.operand(A, _WHO), is_any_sparse(B) and B.ndim == 2 and not interval
    b = B if is_sparse else dense(B)
    if b.ndim not in (1, 2) or b.shape[0] != matrix.shape[0]:
        raise ValueError(
            f"{_WHO}: the shapes of A, {matrix.shape}, and B, {b.shape}, do not match."
        )
    a = _maps.as_map(matrix, _maps.working_dtype(matrix, b))
    trace = None if is_traced(traceA) else traceA
    apply = functools.partial(_multiply, a, interval=interval, trace=trace)
    if is_sparse and is_any_sparse(matrix):
        return spell(by_components(apply, matrix, b, _WHO), _kind(B))
    return like_vector(apply(dense(b)), B)


def _kind(x: Any) -> Kind:
    return kind_of(x) if kind_of(x).format == "csc" else kind_of(x).to("csr")


@mirrors(
    _SOURCE, "It has derivatives. Of traced values, it stores each connected component's block."
)
def expm(A: Any) -> Any:
    who = "sparse.linalg.expm"
    if not is_traced(A):
        found = forward(_SOURCE.expm, who, A if is_any_sparse(A) else dense(A))
        return jnp.asarray(found) if isinstance(found, numpy.ndarray) else found
    if not is_any_sparse(A):
        return jax.scipy.linalg.expm(dense(A))
    matrix = sparse_operand(A, who)
    with jax.core.eval_context():
        identity = construct.eye(len(matrix), dtype=bool)
    apply = functools.partial(_multiply, Explicit(matrix), interval={}, trace=None)
    return spell(as_sparse(by_components(apply, matrix, identity, who)), _kind(A))
