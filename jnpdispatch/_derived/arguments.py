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
    """Choose the dtype in which to add up values.

    Args:
      dtype: that of the values.

    Returns:
      ``float32`` for a narrower floating-point dtype, and else the same one.

    Examples:
      >>> np.dtype(extend.accumulator(np.bfloat16)).name
      'float32'
    """
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits < 32
    return jnp.float32 if is_narrow else dtype


def degrees_of_freedom(call: Call, count: ArrayLike) -> jax.Array:
    """Find the divisor of a variance.

    Args:
      call: of ``var`` or ``std``, whose ``ddof`` or ``correction`` is read.
      count: how many elements there are, as a floating-point number.

    Returns:
      The count less ``ddof``, or NaN if none is left.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> @extend.rule(Ones, np.var)
      ... def variance(call):
      ...     return 0 / extend.degrees_of_freedom(call, 3.0)
      >>> print(np.var(Ones(), ddof=1), np.var(Ones(), ddof=3))
      0.0 nan
    """
    ddof = call.options.ddof if call.options.correction is None else call.options.correction
    left = jnp.asarray(count) - jnp.asarray(0 if ddof is None else ddof, jnp.result_type(count))
    # Not a choice between this and NaN, which would trip jax.debug_nans even when not chosen.
    return left + jnp.zeros_like(left) / (left > 0).astype(left.dtype)


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Evaluate at once, even under ``jit``, and unseen by JAX's debugging flags.

    It suits a question that a rule asks for itself, such as whether ``f(0)`` is zero.

    Returns:
      A context manager.

    Examples:
      >>> @jax.jit
      ... def keeps_zero():
      ...     with extend.probing():
      ...         return bool(np.sin(0.0) == 0)
      >>> print(keeps_zero())
      True
    """
    with (
        jax.ensure_compile_time_eval(),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
    ):
        yield


def checked_shape(shape: Any, who: str) -> tuple[int, ...]:
    """Read a shape that a user has given.

    Args:
      shape: an integer, or a sequence of them.
      who: your function's name, which starts an error's message.

    Returns:
      A tuple of Python integers.

    Raises:
      ValueError: if a length is negative, or too large for 64 bits.

    Examples:
      >>> extend.checked_shape(3, "zeros")
      (3,)
    """
    lengths = tuple(map(operator.index, shape if numpy.iterable(shape) else (shape,)))
    if not all(0 <= length < 2**63 for length in lengths):
        raise ValueError(f"{who}: {lengths} is not a valid shape.")
    return lengths


def checked_update(call: Call, shape: tuple[int, ...]) -> Any:
    """Read the values of an update, and check that they broadcast to what they update.

    Args:
      call: of :func:`update_at`.
      shape: that of the indexed part of the array.

    Returns:
      The values, without any extra leading axes of length one. NumPy allows those too.

    Raises:
      ValueError: if they do not broadcast.

    Examples:
      >>> @extend.container(materialize=lambda x: np.ones(x.shape))
      ... class Ones(extend.Operators):
      ...     shape, dtype = (3,), np.dtype("float32")
      >>> @extend.rule(Ones, extend.update_at)
      ... def show_values(call):
      ...     return extend.checked_update(call, (2,))
      >>> print(Ones().at[1:].set([[5, 6]]))
      [5 6]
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
