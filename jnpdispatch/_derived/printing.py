"""What ``print`` shows of a container."""

from collections.abc import Callable
from typing import Any

import jax
import numpy

from .._dispatch.densify import to_dense
from .._operators import Operators
from .arguments import probing
from .leaves import UnreadableLeaf


def _is_printable(x: Operators) -> bool:
    leaves = jax.tree.leaves(x)
    if not all(isinstance(v, jax.Array) and not isinstance(v, jax.core.Tracer) for v in leaves):
        return False
    if not all(leaf.is_fully_addressable and not leaf.is_deleted() for leaf in leaves):
        return False
    try:
        return bool(x.size <= min(numpy.get_printoptions()["threshold"], 10**6))
    except UnreadableLeaf:
        return False


def _dense_text(x: Operators) -> str:
    with probing():
        return str(to_dense(x))


def show_values(x: Any, text: Callable[[Any], str] = _dense_text) -> str:
    """Write a container's values, for its ``__str__``.

    Args:
      x: the container.
      text: formats the values. By default, it prints the dense form as NumPy does.

    Returns:
      The values if they are concrete and few, and else ``repr(x)``. Few is up to NumPy's print
      option ``threshold``.

    Examples:
      >>> extend.show_values(np.sparse.zeros(2)), extend.show_values(np.sparse.zeros(10**6))
      ('[0. 0.]', 'SparseArray(float32[1000000], nnz=0)')
    """
    return text(x) if _is_printable(x) else repr(x)
