"""Reducing consecutive runs of values. A reduction is named as in ``jax.numpy``."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy

from ..coordinates import Indices
from . import host
from .moves import cast, take, take_or

_UFUNCS = {
    "sum": numpy.add,
    "prod": numpy.multiply,
    "max": numpy.maximum,
    "min": numpy.minimum,
    "nanmax": numpy.fmax,
    "nanmin": numpy.fmin,
    "any": numpy.logical_or,
    "all": numpy.logical_and,
}


def reduce_rows(name: str, values: Any, initial: Any = None) -> Any:
    """Reduce the last axis of a matrix, in its own dtype."""
    options = {} if initial is None else {"initial": initial}
    if not host.is_running():
        options |= {"dtype": values.dtype} if name in ("sum", "prod") else {}
        return getattr(jnp, name)(values, axis=1, **options)
    options = {key: cast(host.read(x), values.dtype)[()] for key, x in options.items()}
    return _UFUNCS[name].reduce(values, 1, values.dtype.type, **options)


def reduce_runs(name: str, values: Any, sizes: Indices, identity: Any) -> Any:
    starts = numpy.cumsum(sizes) - sizes
    if host.is_running():
        result, filled = numpy.full(len(sizes), identity, values.dtype), numpy.flatnonzero(sizes)
        result[filled] = _UFUNCS[name].reduceat(values, starts[filled], dtype=values.dtype.type)
        return result
    # Runs of about one size are padded into a matrix. Unlike a scatter, that is as accurate and as
    # differentiable as the dense reduction.
    levels = numpy.searchsorted(4 ** numpy.arange(31), sizes)
    results: list[jax.Array] = [jnp.zeros(0, values.dtype)]
    for level in numpy.unique(levels):
        lengths, firsts = sizes[levels == level, None], starts[levels == level, None]
        steps = numpy.arange(max(lengths.max(), 1))
        padded = take_or(values, numpy.where(steps < lengths, firsts + steps, -1), identity)
        results.append(reduce_rows(name, padded))
    return take(jnp.concatenate(results), numpy.argsort(numpy.argsort(levels, kind="stable")))
