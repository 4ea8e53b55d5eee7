"""What JAX, the dispatch table and ``np.save`` need to know of a ``SparseArray``."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy

from jnpdispatch import extend

from .array import SparseArray, State, from_coo, to_coo
from .kernels import leaves
from .layout import LAYOUT_VERSION
from .pattern import Pattern


def flatten(x: SparseArray) -> tuple[tuple[Any], Pattern]:
    pattern, leaf, is_transposed = x._state
    if is_transposed or type(leaf) is leaves.Deferred:
        pattern, leaf = x._stored()
    return (leaf,), pattern


def restore(blank: SparseArray, pattern: Pattern, children: Sequence[Any]) -> None:
    blank._state = State(pattern, children[0])


def rank(pattern: Pattern) -> int:
    return extend.leaf_rank(len(pattern.shape))


def migration(pattern_in: Callable[[Any], Pattern]) -> extend.Migration:
    """Up to version 0.5 every leaf had one marker axis, as a matrix's still has."""

    def markers(static: object) -> int:
        return leaves.markers(pattern_in(static))

    return extend.Migration(
        lambda static: markers(static) != 1,
        lambda static, held: (static, [extend.with_markers(held[0], 1, markers(static), 1)]),
        lambda static, held: [extend.with_markers(held[0], 1, 1, markers(static))],
    )


def _to_dense(x: SparseArray) -> Any:
    return x._run(leaves.to_dense)


def pattern_to_bytes(pattern: Pattern) -> bytes:
    stream = io.BytesIO()
    numpy.savez(stream, numpy.array([LAYOUT_VERSION, pattern.nnz, *pattern.shape]), *pattern.coords)
    return stream.getvalue()


def pattern_from_bytes(data: bytes) -> Pattern:
    header, *coords = numpy.load(io.BytesIO(data)).values()
    version, nnz, *shape = header.tolist()
    if version != LAYOUT_VERSION:
        raise extend.FileFormatError(
            "This program was exported by a newer jnpdispatch. Upgrade it."
        )
    return Pattern(coords, tuple(shape), nnz)


extend.pytree(
    SparseArray,
    flatten=flatten,
    restore=restore,
    key=lambda _: jax.tree_util.GetAttrKey("values"),
    meaning=lambda pattern: pattern.digest,
    to_bytes=pattern_to_bytes,
    from_bytes=pattern_from_bytes,
    rank=rank,
    migration=migration(lambda pattern: pattern),
)
extend.container(
    SparseArray, layer="storage", materialize=_to_dense, to_coo=to_coo, from_coo=from_coo
)
extend.serializable(
    SparseArray,
    "SparseArray",
    to_state=lambda x: {"values": x.values, "coords": x.coords, "shape": x._pattern.shape},
    from_state=lambda state: from_coo(state["values"], state["coords"], state["shape"]),
    errors=(LookupError, TypeError, ValueError, OverflowError),
)
