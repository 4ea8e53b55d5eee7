"""Small checks and conventions that every container needs."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.typing import ArrayLike, DTypeLike

from .._dispatch.call import Call
from .._namespace.mirrored import np


def accumulator(dtype: DTypeLike) -> DTypeLike:
    """The dtype in which to add up values of this one: ``float32`` for narrower floats."""
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32
    return jnp.float32 if is_narrow else dtype


def degrees_of_freedom(call: Call, count: ArrayLike) -> jax.Array:
    """The divisor of a variance: the floating ``count`` less ``ddof``, or NaN if none is left."""
    ddof = call.options.ddof if call.options.correction is None else call.options.correction
    left = jnp.asarray(count) - jnp.asarray(0 if ddof is None else ddof, jnp.result_type(count))
    # Not a choice between this and NaN, which would trip jax.debug_nans even when not chosen.
    return left + jnp.zeros_like(left) / (left > 0).astype(left.dtype)


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Evaluate at once, even under ``jit``, and unseen by JAX's debugging flags.

    It suits a question that a rule asks for itself, such as whether ``f(0)`` is zero.
    """
    with (
        jax.ensure_compile_time_eval(),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield


def checked_shape(shape: Any, who: str) -> tuple[int, ...]:
    """A shape as a tuple of Python integers. A bad one is an error that starts with ``who``."""
    lengths = tuple(map(operator.index, shape if numpy.iterable(shape) else (shape,)))
    if not all(0 <= length < 2**63 for length in lengths):
        raise ValueError(f"{who}: {lengths} is not a valid shape.")
    return lengths


def checked_update(call: Call, shape: tuple[int, ...]) -> Any:
    """The values of an ``update_at`` call, once they are seen to broadcast to ``shape``.

    As in NumPy, they may have extra leading axes of length one, which are dropped.
    """
    values = call.options.values
    values = np.asarray(values) if isinstance(values, list | tuple) else values
    given = np.shape(values)
    extra = max(len(given) - len(shape), 0)
    if any(n not in (1, m) for n, m in zip(given[::-1], shape[::-1] + (1,) * extra, strict=False)):
        raise call.error(
            f"values of shape {given} cannot be broadcast to the shape {shape}.", ValueError
        )
    return np.reshape(values, given[extra:]) if extra else values
