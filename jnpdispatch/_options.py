"""The options, held in contexts that are part of ``jit``'s cache key."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any, Literal

import jax

Policy = Literal["warn", "allow", "raise"]
Kernels = Literal["auto", "cpu", "gpu"]

_CONTEXTS = {
    "densify": jax.make_user_context("warn"),
    "densify_limit": jax.make_user_context(2**28),
    "native": jax.make_user_context(True),
    "kernels": jax.make_user_context("auto"),
}


def _validated(
    densify: Policy | None,
    densify_limit: float | None,
    native: bool | None,
    kernels: Kernels | None,
) -> dict[str, Any]:
    if densify not in (None, "warn", "allow", "raise"):
        raise ValueError(f"densify must be 'warn', 'allow' or 'raise', not {densify!r}.")
    if densify_limit is not None and not (
        isinstance(densify_limit, numbers.Real) and densify_limit >= 0
    ):
        raise ValueError(f"densify_limit must be a number of bytes, not {densify_limit!r}.")
    if not isinstance(native, bool | None):
        raise ValueError(f"native must be True or False, not {native!r}.")
    if kernels not in (None, "auto", "cpu", "gpu"):
        raise ValueError(f"kernels must be 'auto', 'cpu' or 'gpu', not {kernels!r}.")
    given = {
        "densify": densify,
        "densify_limit": densify_limit,
        "native": native,
        "kernels": kernels,
    }
    return {name: value for name, value in given.items() if value is not None}


def get_options() -> dict[str, Any]:
    """Read the options that are in force in this thread.

    Returns:
      A new dict, with each argument of :func:`set_options` by name.

    Examples:
      >>> np.get_options()["densify"]
      'warn'
    """
    return {name: context.value for name, context in _CONTEXTS.items()}


def set_options(
    *,
    densify: Policy | None = None,
    densify_limit: float | None = None,
    native: bool | None = None,
    kernels: Kernels | None = None,
) -> None:
    """Set options for every thread.

    Args:
      densify: what happens when a storage-layer type, such as a sparse array, is made dense
        with no dense operand of its size in the call: ``"warn"``, ``"allow"`` or ``"raise"``.
      densify_limit: the most bytes that a call may densify, unless it already holds a buffer
        that large. It starts at ``2**28``.
      native: whether sparse products on the CPU use the C++ kernels, where those are installed.
      kernels: ``"cpu"`` or ``"gpu"`` gives compiled sparse products that platform's spelling on any
        device. With ``"auto"``, each platform gets its own.

    Raises:
      ValueError: if a value is not one of those above. No option is then changed.

    Examples:
      >>> np.set_options(densify_limit=2**30)
      >>> np.get_options()["densify_limit"]
      1073741824
      >>> np.set_options(densify_limit=2**28)
    """
    for name, value in _validated(densify, densify_limit, native, kernels).items():
        _CONTEXTS[name].set_global(value)


@contextlib.contextmanager
def options(
    *,
    densify: Policy | None = None,
    densify_limit: float | None = None,
    native: bool | None = None,
    kernels: Kernels | None = None,
) -> Iterator[None]:
    """Set options for this thread, inside a ``with`` block. Those left out stay as they are.

    Args:
      densify: ``"warn"``, ``"allow"`` or ``"raise"``, when a container is made dense implicitly.
      densify_limit: the most bytes that a call may densify.
      native: whether sparse products on the CPU use the C++ kernels.
      kernels: ``"auto"``, ``"cpu"`` or ``"gpu"``. :func:`set_options` says more of all four.

    Returns:
      A context manager.

    Raises:
      ValueError: if a value is not allowed.

    Examples:
      >>> with np.options(densify="allow"):
      ...     print(np.cos(np.sparse.zeros(2)))
      [1. 1.]
    """
    with contextlib.ExitStack() as stack:
        for name, value in _validated(densify, densify_limit, native, kernels).items():
            stack.enter_context(_CONTEXTS[name](value))
        yield
