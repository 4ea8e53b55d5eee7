"""Giving values one structure, as the branches of a ``cond`` and the carry of a loop must have.

A *form* stands for a value's structure: a container with abstract leaves, a
``jax.ShapeDtypeStruct`` for a dense array, or None for known zeros, which fit any structure.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from .. import extend
from ..containers.block import BlockMatrix
from ..containers.sparse import SparseArray
from ..containers.sparse.dynamic.array import DynamicArray, is_dynamic
from ..containers.view import ArrayView, LazyArray
from ..extend import namespace as np
from .densify import densified, unreported
from .pending import Pending, dense, force, is_zero
from .sampling import has_entries
from .step import Step

_PLAIN = jax.Array, jax.ShapeDtypeStruct, numpy.ndarray, numpy.generic, int, float, complex


def is_ours(x: Any) -> bool:
    """Whether it is linear in its values, and takes a leading axis of its leaves as its own.

    Neither can be assumed of another type: think of a matrix that is kept as two factors.
    """
    if isinstance(x, BlockMatrix):
        return all(is_ours(block) or isinstance(block, _PLAIN) for block in x._present())
    return isinstance(x, SparseArray | DynamicArray | ArrayView | LazyArray)


def is_portable(x: Any) -> bool:
    """Whether JAX can pass it in and out of a transform."""
    return not extend.is_container(x) or all(isinstance(y, _PLAIN) for y in jax.tree.leaves(x))


def portable(step: Step, x: Any) -> Any:
    return force(x) if is_portable(x) else densified(step, [x])[0]


def outline(x: Any) -> Any:
    leaves, structure = jax.tree.flatten(x)
    return structure, [(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]


def zeros_of(form: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), form)


def forms_of(step: Step, f: Callable[..., Sequence[Any]], *forms: Any) -> list[Any]:
    """The forms of the results of ``f``, found without running it."""

    def form(x: Any) -> Any:
        if isinstance(x, Pending):
            return None if is_zero(x) else jnp.zeros(x.shape, x.dtype)
        return portable(step, x)

    with unreported("allow"):
        found: list[Any] = jax.eval_shape(lambda *given: list(map(form, f(*given))), *forms)
    return found


def _widened(x: Any, form: Any) -> Any:
    """``x`` in a container's structure, or None if that has no room for it."""
    if is_ours(form) and is_zero(x):
        return zeros_of(form)
    if not extend.is_container(x) or not is_portable(x):
        return None
    if outline(x) != outline(form):
        if is_dynamic(form) and has_entries(x) and _room(x) <= form.capacity:
            x = DynamicArray(x, form.capacity)
        elif _can_add([x, form]):
            x = np.add(zeros_of(form), x)
    return x if outline(x) == outline(form) else None


def _room(x: Any) -> int:
    if is_dynamic(x):
        return x.capacity
    return int(x.nnz)


def _can_add(forms: Sequence[Any]) -> bool:
    """Whether their sum has the entries of each."""
    if all(isinstance(x, BlockMatrix) and is_ours(x) for x in forms):
        return len({(x.row_sizes, x.column_sizes) for x in forms}) == 1
    return all(isinstance(x, SparseArray) for x in forms)


def common_form(forms: Sequence[Any], aval: Any) -> Any:
    """A form that has room for each of these."""
    present = [x for x in forms if x is not None]
    plain = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
    if not present or not all(map(extend.is_container, present)):
        return plain
    if all(outline(x) == outline(present[0]) for x in present):
        return present[0] if is_ours(present[0]) or len(present) == len(forms) else plain

    def united(*given: Any) -> Any:
        if any(map(is_dynamic, given)) and all(map(has_entries, given)):
            wide = DynamicArray(next(filter(is_dynamic, given)), max(map(_room, given)))
        elif _can_add(given):
            wide = functools.reduce(np.add, given)
        else:
            return None
        return wide if all(_widened(x, wide) is not None for x in given) else None

    with unreported("allow"):
        found = jax.eval_shape(united, *present)
    return plain if found is None else found


def conformed(step: Step, x: Any, form: Any) -> Any:
    """``x`` in this form, or None if it has no room for it. Anything fits a dense one."""
    return _widened(x, form) if extend.is_container(form) else dense(step, [x])[0]
