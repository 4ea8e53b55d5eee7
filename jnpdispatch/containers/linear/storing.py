"""A map as plain data, for files and pickles. It names kinds of parts, and no class."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax.typing import DTypeLike

from jnpdispatch import extend

from .parts import KINDS, Part, check_unbatched
from .spaces import Space, Vector

State = dict[str, Any]


def _plain(field: object) -> object:
    if isinstance(field, tuple):
        return [_plain(x) for x in field]
    return of_part(field) if isinstance(field, Part) else field


def of_part(part: Part) -> State:
    kind = next((name for name, cls in KINDS.items() if cls is type(part)), None)
    if kind is None:
        raise TypeError(
            "A LinearMap of a function cannot be pickled or saved. Save the arrays that the "
            "function closes over, and make the map again."
        )
    return {"kind": kind} | {name: _plain(x) for name, x in part.fields().items()}


def _restored(field: object) -> object:
    if isinstance(field, list):
        return tuple(map(_restored, field))
    if isinstance(field, numpy.ndarray):
        return jnp.asarray(field)
    return to_part(field) if isinstance(field, dict) else field


def to_part(state: State) -> Part:
    if state["kind"] not in KINDS:
        raise ValueError(f"it has a part of the kind {state['kind']!r}. Upgrade jnpdispatch")
    fields = {name: _restored(x) for name, x in state.items() if name != "kind"}
    return KINDS[state["kind"]].of_fields(fields)


def check_sizes(part: Part, dtype: DTypeLike) -> None:
    """Each part of a file's map must take and give what its shape says."""
    check_unbatched(part)
    for inner in part.within():
        rows, columns = inner.shape
        found = jax.eval_shape(type(inner).times, inner, jax.ShapeDtypeStruct((columns,), dtype))
        if found.shape != (rows,):
            raise ValueError(f"a part of shape {inner.shape} gives the shape {found.shape}")


def of_space(space: Space) -> Vector:
    """A vector with the same blocks and names, each of whose arrays lists a shape."""
    return space.tree.unflatten([numpy.array(shape, int) for shape in space.shapes])


def to_space(shapes: Vector) -> Space:
    arrays, tree = jax.tree.flatten(shapes)
    return Space(tree, tuple(extend.checked_shape(x.tolist(), "np.load") for x in arrays))
