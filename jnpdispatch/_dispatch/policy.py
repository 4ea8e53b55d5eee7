"""The policy that says when a container may be made dense implicitly."""

import contextvars
import math
from collections.abc import Callable

from .._errors import DensifyError, DensifyWarning, warn_at_caller, with_origin
from .._options import get_options
from . import table
from .call import Call
from .densify import describe

# If set, it is told of each container that is made dense, in place of any warning.
witness = contextvars.ContextVar[Callable[[object], None] | None]("witness", default=None)


def check_policy(call: Call, operand: object, layer: str) -> None:
    """Raise or warn, before anything is allocated, if an operand should not be made dense."""
    dense = describe(operand)
    call.check_dense(dense.shape, dense.dtype)
    policy, tell = get_options()["densify"], witness.get()
    if policy != "allow" and layer == "storage" and not _has_dense_operand(call, dense.shape):
        reason = (
            f"this makes a {type(operand).__name__} of shape {dense.shape} dense. Call np.to_dense "
            "on it first, or use np.options(densify='allow')."
        )
        if policy == "raise":
            raise call.error(reason, DensifyError)
        if tell is None:
            warn_at_caller(DensifyWarning(with_origin(f"{call}: {reason}")))
    if tell is not None:
        tell(operand)


def _has_dense_operand(call: Call, shape: tuple[int, ...]) -> bool:
    sizes = [getattr(x, "size", 1) for x in call.operands if not table.is_container(x)]
    return any(size >= math.prod(shape) for size in sizes)
