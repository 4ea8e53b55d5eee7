"""The policy that says when a container may be made dense implicitly."""

import math

from .._errors import DensifyError, DensifyWarning, warn_at_caller
from .._options import get_options
from . import table
from .call import Call
from .densify import describe


def check_policy(call: Call, operand: object, layer: str) -> None:
    """Raise or warn, before anything is allocated, if an operand should not be made dense."""
    dense = describe(operand)
    call.check_dense(dense.shape, dense.dtype)
    policy = get_options()["densify"]
    if layer != "storage" or policy == "allow":
        return
    sizes = [getattr(x, "size", 1) for x in call.operands if not table.is_container(x)]
    if any(size >= math.prod(dense.shape) for size in sizes):
        return
    reason = (
        f"this makes a {type(operand).__name__} of shape {dense.shape} dense. Call np.to_dense "
        "on it first, or use np.options(densify='allow')."
    )
    if policy == "raise":
        raise call.error(reason, DensifyError)
    warn_at_caller(DensifyWarning(f"{call}: {reason}"))
