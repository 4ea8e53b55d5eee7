"""What functions mean on a ``BlockArray``: block by block, or on the flat vector."""

import functools
from typing import Any

import jax.numpy as jnp

from jnpdispatch import extend
from jnpdispatch.extend import Call
from jnpdispatch.extend import namespace as np

from .. import labels
from ..array import BlockArray
from ..structure import on_one_device
from .creation import split_like
from .mapping import block_by_block, fused, leading, ravel, rows

rule = functools.partial(extend.rule, BlockArray)

# Operands that line up element for element, so that a plain one broadcasts per block. In other
# functions each operand is flattened by itself.
_ALIGNED = {
    "extract": ("condition", "arr"),
    "place": ("arr", "mask"),
    "bincount": ("x", "weights"),
    "polyfit": ("x", "y", "w"),
    "histogram2d": ("x", "y", "weights"),
}
_ALIGNED_WITH_FIRST = ("where", "weights", "mean", "variance")
_KEEPS_SHAPES = (
    "flip",
    "roll",
    "put",
    "place",
    "scipy.special.softmax",
    "scipy.special.log_softmax",
    "nn.softmax",
    "nn.log_softmax",
    "nn.standardize",
)
# The operand that these look up element by element. The others are tables, and are flattened.
_LOOKUPS = {"isin": "element", "searchsorted": "v", "digitize": "x", "interp": "x", "polyval": "x"}
_TAKES_A_SEQUENCE = (
    "concatenate",
    "stack",
    "hstack",
    "vstack",
    "dstack",
    "column_stack",
    "block",
    "lexsort",
    "select",
    "choose",
    "piecewise",
    "ravel_multi_index",
    "linalg.multi_dot",
)
_SEQUENCES = ("arrays", "tup", "keys", "condlist", "choicelist", "choices", "multi_index")

fused_block_by_block = fused(block_by_block)

rule(
    extend.ELEMENTWISE,
    extend.REDUCTION,
    extend.SCAN,
    extend.CONTRACTION,
    extend.REARRANGEMENT,
    extend.INDEXING,
    extend.CREATION,
    extend.CONVERSION,
    extend.ORDERING,
    extend.STATISTICS,
    extend.SIGNAL,
    extend.LINALG,
    extend.FFT,
    note="block by block.",
)(fused_block_by_block)

extend.refuse(
    BlockArray,
    extend.POLYNOMIAL,
    "meshgrid",
    "ix_",
    "histogramdd",
    "einsum_path",
    remedy="Use np.ravel(x) for the flat vector, or x.map(f) to work block by block.",
)


def is_flat_call(call: Call) -> bool:
    return call.options.axis is None


def aligned(call: Call, names: tuple[str, ...]) -> Call:
    """The call with the named operands broadcast against each other, block by block."""
    chosen = [x for x, name in zip(call.operands, call.operand_names, strict=True) if name in names]
    if len(chosen) < 2 or not any(isinstance(x, BlockArray) for x in chosen):
        return call
    together = iter(np.broadcast_arrays(*chosen))
    return call.with_operands(
        next(together) if name in names else x
        for x, name in zip(call.operands, call.operand_names, strict=True)
    )


@rule(
    extend.FLATTENING,
    "polyfit",
    "histogram2d",
    note="with no axis, as the flat vector; else block by block.",
)
def on_flat_vector(call: Call) -> Any:
    if not is_flat_call(call):
        return fused_block_by_block(call)
    first = call.operand_names[0]
    partners = (*_ALIGNED_WITH_FIRST, *("b",) * call.name.endswith("logsumexp"))
    call = aligned(call, _ALIGNED.get(call.name, (first, *partners)))
    x, order = call.operands[0], call.options.order or "C"
    result = call.apply(on_one_device([ravel(operand, order) for operand in call.operands]))
    if call.name in _KEEPS_SHAPES and isinstance(x, BlockArray):
        return split_like(result, x)
    return result


@rule(*_TAKES_A_SEQUENCE, note="block by block, across the BlockArrays in the sequence.")
def across_sequence(call: Call) -> Any:
    if any(isinstance(call.get(name), BlockArray) for name in _SEQUENCES):
        raise call.error(
            "a BlockArray is one vector, not a sequence of arrays. Pass x.blocks for its blocks."
        )
    return NotImplemented


@rule(*_LOOKUPS, note="each block is looked up in the flat table.")
def look_up(call: Call) -> Any:
    named = zip(call.operands, call.operand_names, strict=True)
    call = call.with_operands(x if name == _LOOKUPS[call.name] else ravel(x) for x, name in named)
    is_blocked = any(isinstance(x, BlockArray) for x in call.operands)
    return fused_block_by_block(call) if is_blocked else call.apply()


rule("array", "asarray", "copy", note="stays a BlockArray; a list of them is stacked.")(
    block_by_block
)


@rule("shape", "ndim", "size", note="as its attribute; with an axis, one answer per block.")
def measure(call: Call) -> Any:
    (x,) = call.operands
    if call.options.axis is None:
        return getattr(x, call.name)
    return tuple(call.apply([block]) for block in x.blocks)


@rule(
    "result_type",
    "can_cast",
    "iscomplexobj",
    "isrealobj",
    "isscalar",
    note="one answer for the whole.",
)
def query_dtype(call: Call) -> Any:
    if call.name == "result_type":
        blocks = [x.blocks if isinstance(x, BlockArray) else (x,) for x in call.args]
        return np.result_type(*(block for group in blocks for block in group))
    return call.map(lambda x: x.dtype if call.name == "can_cast" else jnp.zeros(0, x.dtype))


@rule("array_equal", "array_equiv", note="one answer, which is False if the structures differ.")
def compare(call: Call) -> Any:
    counts = {len(x) if isinstance(x, BlockArray) else None for x in call.operands}
    named = [x._labels for x in call.operands if isinstance(x, BlockArray)]
    is_mixed = None in counts and call.name == "array_equal"
    if len(counts - {None}) > 1 or is_mixed or labels.conflict(named):
        return jnp.asarray(False)
    return jnp.all(jnp.stack(on_one_device(block_by_block(call).blocks)))


def _holds_vectors(x: object) -> bool:
    return all(map(_holds_vectors, x.blocks)) if isinstance(x, BlockArray) else np.ndim(x) <= 1


@rule(
    "matmul",
    "dot",
    "inner",
    note="the inner product if no block has more than one axis; else block by block.",
)
def product(call: Call) -> Any:
    a, b = call.operands
    if call.name != "matmul" and any(
        not isinstance(x, BlockArray) and not np.ndim(x) for x in (a, b)
    ):
        return fused_block_by_block(call)  # these scale by a scalar
    pairs = [all(map(_holds_vectors, row)) for row in rows((a, b), len(leading(call)))]
    if all(pairs):
        return np.vdot(
            np.conj(a) if np.iscomplexobj(a) else a,
            b,
            **{k: v for k, v in call.kwargs.items() if k not in call.operand_names},
        )
    if any(pairs):
        raise call.error(
            f"block {pairs.index(True)} is a pair of vectors, beside blocks of higher rank. Use "
            "np.vdot for the inner product of the whole, or x.map(np.matmul, y)."
        )
    return fused_block_by_block(call)
