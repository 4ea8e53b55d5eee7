"""Contracting overlapping windows with a kernel, as a sum of shifted slices."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from . import frame
from .view import ArrayView
from .view_rules import rule
from .window_reductions import is_overlapping

_MOST_UNROLLED = 128


def _tap_letters(view: ArrayView, letters: str, output: str) -> list[str]:
    """The fewest short, summed axes that leave a view without overlap once they are fixed."""
    _, tracks = frame.find_tracks(view._map, view._source)
    crowded = [run for track in tracks if frame.overlaps(track.runs) for run in track.runs]
    taps: list[str] = []
    for run in sorted(crowded, key=lambda run: run.length):
        rest = view._with_map(
            view._map.transpose([k for k, letter in enumerate(letters) if letter not in taps])
        )
        if letters[run.axis] not in (*output, *taps) and is_overlapping(rest):
            taps.append(letters[run.axis])
    return taps


@rule(*extend.PRODUCTS, note="contracts overlapping windows without storing them.")
@extend.compiled
def contract(call: Call) -> Any:
    views: list[Any] = [x._unbatched() for x in call.operands if isinstance(x, ArrayView)]
    if any(extend.is_container(x) and not isinstance(x, ArrayView) for x in call.operands):
        return NotImplemented
    if any(view is None for view in views) or not any(map(is_overlapping, views)):
        return NotImplemented
    if (product := extend.as_einsum(call)) is None:
        return NotImplemented
    dtype = product.result.dtype
    wide = product.accumulator
    operands: list[Any] = [
        x._unbatched() if isinstance(x, ArrayView) else jnp.asarray(x) for x in product.operands
    ]
    taps = list(
        dict.fromkeys(
            letter
            for x, letters in zip(operands, product.inputs, strict=True)
            if isinstance(x, ArrayView) and is_overlapping(x)
            for letter in _tap_letters(x, letters, product.output)
        )
    )
    if not taps:
        return NotImplemented
    call.check_dense(product.result.shape, dtype)
    inputs = ["".join(k for k in letters if k not in taps) for letters in product.inputs]
    lengths = [product.sizes[letter] for letter in taps]
    # JAX keeps the functions below, so they must not close over the product's traced operands.
    subscripts, output, precision = product.inputs, product.output, product.precision

    def term(operands: list[Any], tap: Any) -> Any:
        at = dict(zip(taps, tap, strict=True))
        slices = [
            np.to_dense(x[tuple(at.get(k, slice(None)) for k in letters)]).astype(wide)
            for x, letters in zip(operands, subscripts, strict=True)
        ]
        if set(inputs) <= {"", output}:
            return functools.reduce(jnp.multiply, slices)
        return jnp.einsum(f"{','.join(inputs)}->{output}", *slices, precision=precision)

    def in_a_loop(operands: list[Any]) -> Any:
        step = jax.checkpoint(functools.partial(term, operands))
        first, *rest = numpy.indices(lengths).reshape(len(lengths), -1).T
        return jax.lax.scan(
            lambda total, tap: (total + step(tap), None), step(first), numpy.array(rest)
        )[0]

    @jax.custom_jvp
    def unrolled(operands: list[Any]) -> Any:
        return functools.reduce(jnp.add, (term(operands, tap) for tap in numpy.ndindex(*lengths)))

    # Unrolled, the kernel's gradient would have XLA store every shifted slice at once.
    unrolled.defjvp(
        lambda primals, dots: (unrolled(*primals), jax.jvp(in_a_loop, primals, dots)[1])
    )
    return (unrolled if math.prod(lengths) <= _MOST_UNROLLED else in_a_loop)(operands).astype(dtype)
