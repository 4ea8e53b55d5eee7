"""A call of a user's function, seen as a function from one vector to another."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch import _jaxpr, extend
from jnpdispatch.containers.sparse.array import SparseArray, from_coo, is_sparse, to_coo
from jnpdispatch.containers.sparse.construct import asarray
from jnpdispatch.containers.sparse.coordinates import Indices, linearize, locate
from jnpdispatch.containers.sparse.dynamic.array import DynamicArray
from jnpdispatch.containers.sparse.kernels import binding
from jnpdispatch.containers.sparse.pattern import Pattern
from jnpdispatch.extend import namespace as np

from .detection import Found, pattern_of


def lacks_forward_mode(derivative: _jaxpr.Program) -> bool:
    """``jax.custom_vjp`` leaves an equation that can be transposed, but not run."""
    return any(x.primitive.name == "custom_lin" for x in _jaxpr.within(*derivative.eqns))


def _has_one_shape(x: Any) -> bool:
    return extend.is_container(x) and not any(isinstance(n, tuple) for n in np.shape(x))


class _Flat:
    """A pytree as one vector: its arrays end to end, and of a ``SparseArray`` only the entries."""

    def __init__(self, who: str, tree: Any) -> None:
        if binding.is_explicitly_sharded(jax.tree.leaves(tree)):
            raise extend.DispatchError(
                f"{who}: cannot take or return an array that is sharded over an explicit mesh "
                "axis. Use jax.reshard(x, jax.P()), or a mesh with automatic axes."
            )
        parts, self._structure = jax.tree.flatten(tree, is_leaf=_has_one_shape)
        if any(isinstance(x, DynamicArray) for x in parts):
            raise TypeError(
                f"{who}: the function returns a DynamicArray, whose entries have no fixed rows in "
                "a Jacobian. Return its .values, or np.to_dense of it."
            )
        self.parts: list[Any] = [x if extend.is_container(x) else jnp.asarray(x) for x in parts]
        pieces = [to_coo(x)[0] if is_sparse(x) else np.to_dense(x).ravel() for x in self.parts]
        self._sizes = [len(piece) for piece in pieces]
        self.vector = jnp.concatenate(pieces) if pieces else jnp.zeros(0)
        self.length = sum(math.prod(x.shape) for x in self.parts)

    def tree(self, vector: Any) -> Any:
        def part(like: Any, piece: Any) -> Any:
            if piece.dtype != like.dtype:  # else a Python number stays weakly typed
                piece = piece.astype(like.dtype)
            if is_sparse(like):
                return like.with_values(piece.reshape(*like._batch, like.nnz))
            return piece.reshape(like.shape)

        pieces = [vector] if len(self.parts) == 1 else lax.split(vector, self._sizes)
        return jax.tree.unflatten(self._structure, map(part, self.parts, pieces))

    def places(self) -> Indices | None:
        """Where the vector's elements are in ``np.ravel`` of the parts, unless that is all."""
        if not any(map(is_sparse, self.parts)):
            return None
        starts = itertools.accumulate((math.prod(x.shape) for x in self.parts), initial=0)
        places = [
            linearize(to_coo(x)[1], x.shape, size) if is_sparse(x) else numpy.arange(size)
            for x, size in zip(self.parts, self._sizes, strict=True)
        ]
        return numpy.concatenate(
            [x.astype(numpy.int64) + start for x, start in zip(places, starts, strict=False)]
        )


def _check_differentiable(who: str, argument: Any) -> None:
    for x in jax.tree.leaves(argument, is_leaf=_has_one_shape) or [argument]:
        dtype = numpy.dtype(float) if isinstance(x, float) else getattr(x, "dtype", None)
        is_real = dtype is not None and jnp.issubdtype(dtype, jnp.floating)
        if not is_real or (extend.is_container(x) and not is_sparse(x)):
            kind = "an array" if isinstance(x, jax.Array) else f"the {type(x).__name__}"
            kind += "" if dtype is None else f" of {dtype}"
            raise TypeError(
                f"{who}: cannot differentiate in {kind}. Pass real floating-point arrays, a "
                "BlockArray or a SparseArray, and make any other container inside the function."
            )


def _replacing(tree: Any, leaves: dict[int, Any]) -> Any:
    """A pytree with other leaves at some places."""
    given, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, itertools.starmap(leaves.get, enumerate(given)))


class Traced:
    """The function, traced just once, since another trace might give another program.

    Its arguments are the flat vectors to differentiate in, and the other floating-point JAX
    arrays, whose values the pattern must not rest on. ``who`` is the name for an error.
    """

    def __init__(
        self,
        who: str,
        f: Callable[..., Any],
        argnums: Sequence[int],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        has_aux: bool,
    ) -> None:
        for argnum in argnums:
            if not -len(args) <= argnum < len(args):
                raise TypeError(
                    f"{who}: argnums={argnum} needs more than the {len(args)} positional arguments "
                    "that were given."
                )
            _check_differentiable(who, args[argnum])
        self.who, self._places = who, [argnum % len(args) for argnum in argnums]
        self.inputs = {i: _Flat(who, args[i]) for i in self._places}
        rest = [None if i in self.inputs else x for i, x in enumerate(args)], kwargs
        floats = {
            i: x
            for i, x in enumerate(jax.tree.leaves(rest))
            if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)
        }

        def run(vectors: dict[int, Any], floats: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
            given, keywords = _replacing(rest, floats)
            for i, vector in vectors.items():
                given[i] = self.inputs[i].tree(vector)
            return self._take_apart(f(*given, **keywords), has_aux)

        self.operands = {i: x.vector for i, x in self.inputs.items()}, floats
        self._program, shapes = jax.make_jaxpr(run, return_shape=True)(*self.operands)
        self._results = jax.tree.structure(shapes)

    def _take_apart(self, result: Any, has_aux: bool) -> tuple[Any, dict[int, Any]]:
        """The flat result, and the traced leaves of what is passed on."""
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"{self.who}: with has_aux=True the function must return a pair, not one "
                f"{type(result).__name__}."
            )
        result, aux = result if has_aux else (result, None)
        outputs = _Flat(self.who, result)
        if not jnp.issubdtype(outputs.vector.dtype, jnp.inexact):
            raise TypeError(
                f"{self.who}: the function returns {outputs.vector.dtype}, which has no "
                "derivative. Return floating-point arrays."
            )
        self.height, self.output_places = outputs.length, outputs.places()
        leaves, structure = jax.tree.flatten(aux)
        traced = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)}
        self._aux = structure, [None if i in traced else x for i, x in enumerate(leaves)]
        return outputs.vector, traced

    def run(self, operands: Any) -> Any:
        results = jax.extend.core.jaxpr_as_fun(self._program)(*jax.tree.leaves(operands))
        return jax.tree.unflatten(self._results, results)

    def aux(self, traced: dict[int, Any]) -> Any:
        structure, leaves = self._aux
        return jax.tree.unflatten(structure, itertools.starmap(traced.get, enumerate(leaves)))

    def calls(self) -> list["Call"]:
        return [Call(self, place) for place in self._places]


class Call:
    """The traced function of one of its vectors."""

    def __init__(self, traced: Traced, place: int) -> None:
        self.who, self._traced, self._place = traced.who, traced, place
        self._inputs, self._output_places = traced.inputs[place], traced.output_places
        self.x, self._shape = self._inputs.vector, (traced.height, self._inputs.length)

    def _run(self, operands: Any, x: jax.Array) -> Any:
        vectors, floats = operands
        return self._traced.run((vectors | {self._place: x}, floats))

    def linearized(self) -> tuple[jax.Array, Any, Any]:
        run = functools.partial(self._run, self._traced.operands)
        y, push, aux = jax.linearize(run, self.x, has_aux=True)
        return y, push, self._traced.aux(aux)

    def derivative_in_loop(self, is_reverse: bool, step: jax.Array, direction: jax.Array) -> Any:
        """One derivative, computed from the start, for a loop that seldom runs.

        It is made to depend on the step's number. Else XLA would compute and store the function's
        intermediate values ahead of the loop, in every call.
        """
        operands, x = lax.stop_gradient((self._traced.operands, self.x))
        x = jnp.where(step < 0, 0, x)

        def f(x: jax.Array) -> Any:
            return self._run(operands, x)[0]

        found = jax.vjp(f, x)[1](direction)[0] if is_reverse else jax.jvp(f, (x,), (direction,))[1]
        return lax.stop_gradient(found)

    def detect(self) -> Found:
        def forward(operands: Any, x: Any, tangent: Any) -> Any:
            return jax.jvp(lambda x: self._run(operands, x)[0], (x,), (tangent,))[1]

        def reverse(operands: Any, x: Any, cotangent: Any) -> Any:
            return jax.vjp(lambda x: self._run(operands, x)[0], x)[1](cotangent)[0]

        given = self._traced.operands, self.x
        program, y = jax.make_jaxpr(forward, return_shape=True)(*given, self.x)
        if not lacks_forward_mode(program):
            return pattern_of(self.who, program, is_reverse=False)
        return pattern_of(self.who, jax.make_jaxpr(reverse)(*given, y), is_reverse=True)

    def narrowed(self, given: Any, shape: tuple[int, int]) -> Pattern:
        """A user's pattern, on the flat vectors."""
        with jax.core.eval_context():
            given = asarray(given)
        if given.shape != self._shape:
            raise ValueError(
                f"{self.who}: pattern= has the shape {given.shape}, but the Jacobian has "
                f"{self._shape}: its outputs by its inputs, both flattened."
            )
        places = self._output_places, self._inputs.places()
        if all(x is None for x in places) and given.nnz and not given._batch:
            whole: Pattern = given._pattern.interned
            return whole
        coords = [
            c if x is None else locate(c, x) for c, x in zip(to_coo(given)[1], places, strict=True)
        ]
        kept = (coords[0] >= 0) & (coords[1] >= 0)
        if not kept.any() and all(shape):  # a program would drop the check of an empty result
            return Pattern.of_keys(numpy.zeros(1, int), shape).interned
        return Pattern.of([c[kept] for c in coords], shape, int(kept.sum())).interned

    def widened(self, matrix: SparseArray) -> SparseArray:
        """With a row and a column for each element of a ``SparseArray``, stored or not."""
        places = self._output_places, self._inputs.places()
        if all(x is None for x in places):
            return matrix
        coords = [c if x is None else x[c] for c, x in zip(matrix.coords, places, strict=True)]
        return from_coo(matrix.values, coords, self._shape)
