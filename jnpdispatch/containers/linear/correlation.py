"""The product with a small kernel, as a sum of shifted copies of the operand.

It is a primitive, for two reasons. XLA's CPU compiler would fuse one such sum into every term of
the next, and so multiply their costs. And JAX's own transposes of the sum take ten times as long
as the sum does.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy
import scipy
from jax import lax
from jax.interpreters import ad, batching, mlir

from jnpdispatch.extend import accumulator

NAME = "shifted_sum"
_primitive = jax.extend.core.Primitive(NAME)

_PARTIAL_SUMS = 3  # A processor can add to these at once. One long sum takes half as long again.
_MOST_WEIGHTS_BY_SUMS = 9  # for their gradient, beyond which the FFT is quicker


class Window(NamedTuple):
    """How the operand is extended before the weights slide over it.

    Args:
      margins: what is added before and after each of the last axes. A negative one cuts. Any
        earlier axes are a batch, which the weights and the operand both have.
      wraps: whether the margins repeat the operand, and are not zeros.
    """

    margins: tuple[tuple[int, int], ...]
    wraps: bool

    def batch_rank(self, x: jax.Array) -> int:
        return x.ndim - len(self.margins)

    def extended(self, x: jax.Array) -> jax.Array:
        margins = [(0, 0)] * self.batch_rank(x) + list(self.margins)
        if self.wraps:
            return jnp.pad(x, margins, "wrap")
        return lax.pad(x, jnp.zeros((), x.dtype), [(*margin, 0) for margin in margins])


def shifted_sum(weights: jax.Array, x: jax.Array, window: Window) -> jax.Array:
    """``y[i] = sum(weights[k] * window.extended(x)[i + k])``, for operands of one dtype."""
    types = jax.typeof(weights), jax.typeof(x)
    if any(any(kind.sharding.spec) or kind.manual_axis_type.varying for kind in types):
        # JAX then works out the result's sharding.
        return _spelt_out(weights, x, window=window)  # type: ignore[no-any-return]
    return _primitive.bind(weights, x, window=window)  # type: ignore[no-any-return]


def _shifts(extended: jax.Array, taps: Sequence[int]) -> list[jax.Array]:
    """The part of the extended operand that each weight meets, in row-major order."""
    taps = (1,) * (extended.ndim - len(taps)) + tuple(taps)
    lengths = [n - k + 1 for n, k in zip(extended.shape, taps, strict=True)]
    return [
        lax.slice(extended, at, tuple(map(operator.add, at, lengths))) for at in numpy.ndindex(taps)
    ]


def _slide(window: Window, weights: jax.Array, extended: jax.Array) -> jax.Array:
    taps = weights.shape[window.batch_rank(weights) :]
    terms = list(map(lax.mul, _shifts(weights, taps), _shifts(extended, taps)))
    count = _PARTIAL_SUMS if len(terms) > _PARTIAL_SUMS**2 else 1
    partial_sums = [functools.reduce(lax.add, terms[i::count]) for i in range(count)]
    return functools.reduce(lax.add, partial_sums)


@functools.partial(jax.jit, static_argnames="window")
def _spelt_out(weights: jax.Array, x: jax.Array, window: Window) -> jax.Array:
    return _slide(window, weights, window.extended(x))


def unfused(f: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    """``f(*operands)`` in a branch that is always taken. The compiler fuses nothing across one."""
    like, always = jax.eval_shape(f, *operands), lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, f, lambda *_: jnp.zeros_like(like), *operands)  # type: ignore[no-any-return]


def _on_cpu(weights: jax.Array, x: jax.Array, window: Window) -> jax.Array:
    return unfused(functools.partial(_slide, window), weights, window.extended(x))


def _abstract(
    weights: jax.core.ShapedArray, x: jax.core.ShapedArray, window: Window
) -> jax.core.ShapedArray:
    rank = len(window.margins)
    sizes = zip(x.shape[-rank:], weights.shape[-rank:], window.margins, strict=True)
    lengths = [n + sum(margin) - k + 1 for n, k, margin in sizes]
    return x.update(shape=(*x.shape[:-rank], *lengths), weak_type=False)  # type: ignore[no-any-return]


def _pulled_to_operand(
    cotangent: jax.Array, weights: jax.Array, _: object, window: Window
) -> jax.Array:
    axes = range(window.batch_rank(weights), weights.ndim)
    margins = tuple(
        (weights.shape[axis] - 1 - before, weights.shape[axis] - 1 - after)
        for axis, (before, after) in zip(axes, window.margins, strict=True)
    )
    return shifted_sum(jnp.flip(weights, axes), cotangent, window._replace(margins=margins))


def _pulled_to_weights(
    cotangent: jax.Array, weights: Any, x: jax.Array, window: Window
) -> jax.Array:
    """The correlation of the extended operand with the cotangent."""
    shape, first = weights.aval.shape, window.batch_rank(x)
    if math.prod(shape[first:]) <= _MOST_WEIGHTS_BY_SUMS:
        # One reduction of them all is one pass. Each alone would store its shift first.
        terms = [shift * cotangent for shift in _shifts(window.extended(x), shape[first:])]
        zeros = [numpy.zeros((), x.dtype)] * len(terms)
        by_line = lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), (x.ndim - 1,))
        return jnp.stack(by_line, -1).sum(range(first, x.ndim - 1)).reshape(shape)

    sliding = [axis for axis in range(first, x.ndim) if shape[axis] > 1]
    others = [axis for axis in range(first, x.ndim) if shape[axis] == 1]
    if window.wraps:  # the FFT wraps by itself
        operand, lengths = x, [x.shape[axis] for axis in sliding]
    else:
        operand = window.extended(x)
        lengths = [scipy.fft.next_fast_len(operand.shape[axis], real=True) for axis in sliding]
    forward, back = transforms_for(x)
    of_operand, of_cotangent = (
        forward(y.astype(accumulator(y.dtype)), lengths, sliding)
        for y in (operand, cotangent.conj())
    )
    lags = back((of_operand * of_cotangent.conj()).sum(others, keepdims=True), lengths, sliding)
    for axis, length in zip(sliding, lengths, strict=True):
        start = -window.margins[axis - first][0] if window.wraps else 0
        lags = lags.take((start + numpy.arange(shape[axis])) % length, axis)
    return lags.astype(x.dtype)  # type: ignore[no-any-return]


def transforms_for(x: jax.Array) -> tuple[Any, Any]:
    """The FFT and its inverse, which are the real ones for a real operand."""
    if jnp.iscomplexobj(x):
        return jnp.fft.fftn, jnp.fft.ifftn
    return jnp.fft.rfftn, jnp.fft.irfftn


def _transpose(
    cotangent: jax.Array, weights: jax.Array, x: jax.Array, window: Window
) -> tuple[jax.Array | None, jax.Array | None]:
    if isinstance(cotangent, ad.Zero):
        return None, None
    if ad.is_undefined_primal(x):
        return None, _pulled_to_operand(cotangent, weights, x, window)
    return _pulled_to_weights(cotangent, weights, x, window), None


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], window: Window
) -> tuple[jax.Array, int]:
    (weights, x), (of_weights, of_x) = operands, axes
    if of_weights is None:  # one more axis of the grid, along which the kernel has one element
        assert of_x is not None
        axis = window.batch_rank(weights)
        window = window._replace(margins=((0, 0), *window.margins))
        return shifted_sum(
            jnp.expand_dims(weights, axis), jnp.moveaxis(x, of_x, axis), window
        ), axis
    weights = jnp.moveaxis(weights, of_weights, 0)
    x = lax.broadcast(x, weights.shape[:1]) if of_x is None else jnp.moveaxis(x, of_x, 0)
    return shifted_sum(weights, x, window), 0


_primitive.def_impl(_spelt_out)
_primitive.def_abstract_eval(_abstract)
ad.defjvp(
    _primitive,
    lambda change, _, x, window: shifted_sum(change, x, window),
    lambda change, weights, _, window: shifted_sum(weights, change, window),
)
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_spelt_out, multiple_results=False))
mlir.register_lowering(_primitive, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
