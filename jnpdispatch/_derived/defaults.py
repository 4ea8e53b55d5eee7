"""What every container does for a few functions, unless it has a rule of its own."""

from typing import Any

import jax
import jax.numpy as jnp

from .._catalog import Trait
from .._dispatch import table
from .._dispatch.call import Call
from .._dispatch.densify import describe, is_self_describing
from .._dispatch.register import default
from .._namespace.mirrored import np


@default(Trait.METADATA, note="is answered from its shape and dtype.")
def from_metadata(call: Call) -> Any:
    owned = [x for x in call.operands if isinstance(x, call._owner)]
    if not all(map(is_self_describing, owned)):
        return NotImplemented
    if call.name in ("shape", "ndim"):
        return getattr(describe(call.operands[0]), call.name)
    if call.name == "result_type":
        return call.map(describe)
    if call.name == "can_cast":
        return call.map(lambda x: describe(x).dtype)
    answers = []

    def ask(stand_ins: list[Any]) -> None:
        with jax.ensure_compile_time_eval():
            answers.append(call.map(lambda _: stand_ins.pop(0)))

    jax.eval_shape(ask, list(map(describe, owned)))
    return answers[0]


@default("array", "asarray", "copy", note="stays what it is; a list of them is stacked.")
def keep_container(call: Call) -> Any:
    if not call.uses_only("dtype", "copy", "order", "ndmin", "device"):
        return NotImplemented
    x = _stack_nested(call.get(call.operand_names[0]))
    if call.options.dtype is not None:
        x = np.astype(x, call.options.dtype)
    if call.options.ndmin:
        x = _with_ndmin(x, call.options.ndmin)
    if call.options.device is not None:
        x = jax.device_put(x, call.options.device)
    wants_copy = call.name == "copy" or call.options.copy
    if wants_copy and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        # A real copy, so that donating one does not delete the other.
        x = jax.tree.map(lambda leaf: jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf, x)
    return x


def _stack_nested(x: Any) -> Any:
    if table.is_container(x):
        return x
    if isinstance(x, list | tuple) and table.holds_container(x):
        return np.stack([_stack_nested(item) for item in x])
    return jnp.asarray(x)


def _with_ndmin(x: Any, ndmin: int) -> Any:
    missing = ndmin - np.ndim(x)
    return np.expand_dims(x, tuple(range(missing))) if missing > 0 else x


@default("array_repr", "array_str", note="gives its ``repr``.")
def as_text(call: Call) -> Any:
    return repr(call.operands[0])


@default("iterable", note="says whether it can be iterated.")
def iterable(call: Call) -> Any:
    try:
        iter(call.operands[0])
    except TypeError:
        return False
    return True
