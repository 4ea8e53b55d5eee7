"""Tracing a function with a dense stand-in for each container among its arguments."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from .. import extend
from ..extend import namespace as np
from .pending import Pending
from .step import is_under_transform, varied, varying_axes


def is_lifted(x: Any) -> bool:
    """Whether it is seen as one array. A ``BlockArray`` has a shape for each block."""
    if not extend.is_container(x):
        return isinstance(x, Pending)
    return not any(isinstance(length, tuple) for length in np.shape(x))


def _stand_in(x: Any) -> jax.ShapeDtypeStruct:
    if isinstance(x, Pending):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
    is_weak = getattr(x, "weak_type", False)
    return jax.ShapeDtypeStruct(np.shape(x), np.result_type(x), weak_type=is_weak)


def _as_varying(stand_in: Any, x: Any) -> Any:
    if isinstance(x, Pending):
        return varied(stand_in, varying_axes(x.step.avals[0]))
    found = (varying_axes(jax.typeof(leaf)) for leaf in jax.tree.leaves(x) if is_traced(leaf))
    return varied(stand_in, frozenset().union(*found))


class Parted:
    """A pytree, less the leaves that ``take`` moves out of it."""

    def __init__(self, tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> None:
        self.leaves, self.structure = jax.tree.flatten(tree, is_leaf)
        self._places: list[int] = []

    def take(self, test: Callable[[Any], bool]) -> list[Any]:
        self._places = [i for i, x in enumerate(self.leaves) if test(x)]
        taken = [self.leaves[i] for i in self._places]
        for i in self._places:
            self.leaves[i] = None
        return taken

    def filled(self, values: Any) -> Any:
        given = dict(zip(self._places, values, strict=True))
        return jax.tree.unflatten(
            self.structure, itertools.starmap(given.get, enumerate(self.leaves))
        )


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


class Traced(NamedTuple):
    program: Any
    operands: list[Any]
    rebuild: Callable[[Any], Any]  # from the program's results to the function's


def trace(f: Callable[..., Any], *args: Any) -> Traced:
    """An argument with no container is passed as the very object that it is."""
    parts, results = [Parted(arg, is_lifted) for arg in args], []
    operands = [part.take(is_lifted) for part in parts]
    may_vary = is_under_transform()  # asking an operand flattens it, which may be costly

    def on_stand_ins(stand_ins: list[list[Any]]) -> list[Any]:
        if may_vary:
            pairs = zip(stand_ins, operands, strict=True)
            stand_ins = [list(map(_as_varying, *pair)) for pair in pairs]
        triples = zip(args, parts, stand_ins, strict=True)
        result = f(*(part.filled(given) if given else arg for arg, part, given in triples))
        results.append(Parted(result))
        return results[0].take(is_traced)

    program = jax.make_jaxpr(on_stand_ins)([list(map(_stand_in, some)) for some in operands])
    return Traced(program, [x for some in operands for x in some], results[0].filled)
