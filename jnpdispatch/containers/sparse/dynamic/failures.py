"""Spreading NaN from an array that failed its check in an exported program, which cannot raise.

Such an array has lost entries, so NaN in those that are left would not reach every result. Its
count is therefore set past its capacity, and each operation on it multiplies its operands and its
results by a factor that is then NaN. Scaling the operands too makes every derivative NaN. In any
other program the factor is the constant 1, which XLA drops.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from . import slots as kernels

T = TypeVar("T")


def spreading(cls: type[Any], f: Callable[..., T], *operands: Any) -> T:
    """``f(*operands)``, which is all NaN if an operand of the type ``cls`` has failed."""
    patterns = [x._parts[0] for x in operands if isinstance(x, cls)]
    if not (patterns := [x for x in patterns if isinstance(x.count, jax.core.Tracer)]):
        return f(*operands)
    has_failed = kernels.has_failed(patterns)

    def spoil(x: Any) -> Any:
        if isinstance(x, cls):
            slots, values = x._parts
            return x._new(slots, kernels.spoiled(values, has_failed))
        return kernels.spoiled(x, has_failed) if isinstance(x, jax.core.Tracer) else x

    def spoil_result(x: Any) -> Any:
        # A result on an operand's pattern keeps the very same count, so that it is known to be.
        is_new = isinstance(x, cls) and not any(
            x._parts[0].count is p.count and x.capacity == p.capacity for p in patterns
        )
        return x._new(*kernels.marked(x._parts[0], x._parts[1], has_failed)) if is_new else spoil(x)

    result: T = jax.tree.map(
        spoil_result, f(*map(spoil, operands)), is_leaf=lambda x: isinstance(x, cls)
    )
    return result
