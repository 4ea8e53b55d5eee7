"""Reductions over overlapping windows, one axis at a time, on arrays the size of the base.

A window of length ``n`` takes about ``log2(n)`` passes, each combining two shifted slices. No
running total is kept, so a NaN or a huge value affects only its own windows.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jnpdispatch import extend
from jnpdispatch.extend import Call, accumulator
from jnpdispatch.extend import namespace as np

from . import frame
from .view import ArrayView
from .view_rules import rule

State = tuple[Any, ...]
Combine = Callable[[State, int, State, int], State]  # two states, and how many elements each has

_FUSED_PASSES = 3  # XLA would fuse them all, and repeat the early ones exponentially often


def _simple(operation: Callable[[Any, Any], Any]) -> Combine:
    return lambda a, m, b, n: (operation(a[0], b[0]),)


@jax.custom_jvp
def _shared(winner: jax.Array, a: jax.Array, b: jax.Array, share: jax.Array) -> Any:
    return winner


_shared.defjvp(
    lambda primals, dots: (_shared(*primals), dots[1] * primals[3] + dots[2] * (1 - primals[3]))
)


def _extreme(operation: Callable[[Any, Any], Any]) -> Combine:
    """Count the ties too, so that they share the gradient equally, as they do in jnp."""

    def combine(a: State, m: int, b: State, n: int) -> State:
        winner = lax.stop_gradient(operation(a[0], b[0]))
        left, right = jnp.where(a[0] == winner, a[1], 0), jnp.where(b[0] == winner, b[1], 0)
        share = (left / jnp.maximum(left + right, 1)).astype(winner.dtype)
        return _shared(winner, a[0], b[0], share), left + right

    return combine


def _pool_moments(a: State, m: int, b: State, n: int) -> State:
    """Pool (first element, mean minus that, sum of squared deviations).

    Measuring the mean from an element keeps the digits that a large common offset would take.
    """
    gap = (b[0] - a[0]) + (b[1] - a[1])
    squares = a[2] + b[2] + jnp.real(gap * jnp.conj(gap)) * (m * n / (m + n))
    return a[0], a[1] + gap * (n / (m + n)), squares


def _fold(state: State, count: int, combine: Combine, axis: int, length: int, step: int) -> State:
    """Combine each element with the next ``length - 1`` that are ``step`` apart."""

    def join(a: State, m: int, b: State, n: int) -> State:
        if not step:
            return combine(a, m * count, b, n * count)
        size = b[0].shape[axis] - m * step
        firsts = tuple(lax.slice_in_dim(x, 0, size, 1, axis) for x in a)
        return combine(
            firsts,
            m * count,
            tuple(lax.slice_in_dim(x, m * step, None, 1, axis) for x in b),
            n * count,
        )

    total, covered = state, 1
    for passes, bit in enumerate(bin(length)[3:], 1):
        total, covered = join(total, covered, total, covered), 2 * covered
        if bit == "1":
            total, covered = join(total, covered, state, 1), covered + 1
        if passes % _FUSED_PASSES == 0 or covered == length:
            total = tuple(map(lax.optimization_barrier, total))
    return total


def _reduce(
    view: ArrayView, axes: tuple[int, ...], start: Callable[[Any], State], combine: Combine
) -> State:
    index_map = view._map
    shape, tracks = frame.find_tracks(index_map, view._source)
    lows = [track.start for track in tracks]
    highs = [track.start + frame.extent(track.runs) for track in tracks]
    state, count = start(lax.slice(view.base.reshape(shape), lows, highs)), 1
    for j in reversed(range(len(tracks))):
        for run in sorted(tracks[j].runs, key=lambda run: run.length):
            if run.axis in axes:
                state, count = (
                    _fold(state, count, combine, j, run.length, run.step),
                    count * run.length,
                )
        kept = [run for run in tracks[j].runs if run.axis not in axes]
        state = tuple(frame.cut(x, j, 0, kept) for x in state)
    for axis in set(axes) - set(index_map.moving_axes()):
        state, count = (
            _fold(state, count, combine, 0, index_map.shape[axis], 0),
            count * index_map.shape[axis],
        )
    left = [run.axis for track in tracks for run in track.runs if run.axis not in axes]
    wanted = [axis for axis in range(view.ndim) if axis not in axes]
    return tuple(frame.arrange(x, left, index_map, wanted) for x in state)


def is_overlapping(view: ArrayView) -> bool:
    """Whether reading a view would take more memory than the part of the base that it spans."""
    if not view.size:
        return False
    _, tracks = frame.find_tracks(view._map, view._source)
    return bool(view.size > math.prod(frame.extent(track.runs) for track in tracks))


_OPERATIONS = {
    "sum": jnp.add,
    "mean": jnp.add,
    "count_nonzero": jnp.add,
    "prod": jnp.multiply,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "any": jnp.logical_or,
    "all": jnp.logical_and,
}


@rule(*_OPERATIONS, "var", "std", note="over overlapping windows, without storing them.")
@extend.compiled
def reduce(call: Call) -> Any:
    x, name = call.operands[0], call.name
    view = x._unbatched() if isinstance(x, ArrayView) else None
    known = ("axis", "keepdims", "dtype", "initial", "ddof", "correction", "promote_integers")
    if view is None or not call.uses_only(*known) or not is_overlapping(view):
        return NotImplemented
    view, result = view._static(), call.abstract()
    call.check_dense(result.shape, result.dtype)
    axes = call.options.all_axes(view.ndim)
    count, wide = math.prod(view.shape[axis] for axis in axes), accumulator(result.dtype)
    if name in ("mean", "var", "std") and not jnp.issubdtype(wide, jnp.inexact):
        return NotImplemented
    if name in ("var", "std"):
        wide = view.dtype if np.iscomplexobj(view) else wide

        def start(x: jax.Array) -> State:
            x = x.astype(wide)
            return (
                x,
                jnp.zeros_like(x),
                jnp.real(lax.stop_gradient(x) * 0),
            )  # NaN for an inf, as in NumPy

        freedom = extend.degrees_of_freedom(call, jnp.asarray(float(count), jnp.finfo(wide).dtype))
        values = _reduce(view, axes, start, _pool_moments)[2] / freedom
        values = jnp.sqrt(values) if name == "std" else values
    elif name in ("max", "min") and jnp.issubdtype(wide, jnp.floating):
        values = _reduce(
            view, axes, lambda x: (x, jnp.ones(x.shape, "float32")), _extreme(_OPERATIONS[name])
        )[0]
    else:
        as_number = (lambda x: x != 0) if name in ("count_nonzero", "any", "all") else (lambda x: x)
        values = _reduce(
            view, axes, lambda x: (as_number(x).astype(wide),), _simple(_OPERATIONS[name])
        )[0]
    if name == "mean":
        values = values / float(count)
    if call.options.initial is not None:
        values = _OPERATIONS[name](values, jnp.asarray(call.options.initial, values.dtype))
    return values.astype(result.dtype).reshape(result.shape)


@rule(
    "ptp",
    "linalg.norm",
    "linalg.vector_norm",
    "linalg.matrix_norm",
    note="over overlapping windows, without storing them.",
)
def compose(call: Call) -> Any:
    view = call.operands[0]._unbatched()
    return extend.derived(call) if view is not None and is_overlapping(view) else NotImplemented
