"""A call of a user's function, seen as a function from one vector to another."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from ..array import SparseArray, from_coo, is_sparse, to_coo
from ..construct import asarray
from ..coordinates import Indices, linearize, locate
from ..dynamic.array import DynamicArray
from ..kernels import binding
from ..pattern import Pattern
from .detection import Found, pattern_of
from .programs import lacks_forward_mode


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


class Call:
    """``who`` is the public function to name in an error."""

    def __init__(
        self,
        who: str,
        f: Callable[..., Any],
        argnum: int,
        args: Sequence[Any],
        kwargs: Any,
        has_aux: bool,
    ) -> None:
        if not -len(args) <= argnum < len(args):
            raise TypeError(
                f"{who}: argnums={argnum} needs more than the {len(args)} positional arguments "
                "that were given."
            )
        self.who, self._f, self._argnum, self._has_aux = who, f, argnum % len(args), has_aux
        for x in jax.tree.leaves(args[argnum], is_leaf=_has_one_shape) or [args[argnum]]:
            dtype = numpy.dtype(float) if isinstance(x, float) else getattr(x, "dtype", None)
            is_real = dtype is not None and jnp.issubdtype(dtype, jnp.floating)
            if not is_real or (extend.is_container(x) and not is_sparse(x)):
                kind = "an array" if isinstance(x, jax.Array) else f"the {type(x).__name__}"
                kind += "" if dtype is None else f" of {dtype}"
                raise TypeError(
                    f"{who}: cannot differentiate in {kind}. Pass real floating-point arrays, a "
                    "BlockArray or a SparseArray, and make any other container inside the function."
                )
        self._inputs = _Flat(who, args[argnum])
        self.x = self._inputs.vector
        self._outputs: Any = None  # their length and places
        self._rest = [None if i == self._argnum else x for i, x in enumerate(args)], kwargs

    def _run(self, vector: Any, rest: Any) -> tuple[Any, Any]:
        args, kwargs = list(rest[0]), rest[1]
        args[self._argnum] = self._inputs.tree(vector)
        result = self._f(*args, **kwargs)
        if self._has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(
                f"{self.who}: with has_aux=True the function must return a pair, not one "
                f"{type(result).__name__}."
            )
        result, aux = result if self._has_aux else (result, None)
        outputs = _Flat(self.who, result)
        if not jnp.issubdtype(outputs.vector.dtype, jnp.inexact):
            raise TypeError(
                f"{self.who}: the function returns {outputs.vector.dtype}, which has no "
                "derivative. Return floating-point arrays."
            )
        found: Any = outputs.length, outputs.places()
        if self._outputs and not all(map(numpy.array_equal, found, self._outputs)):
            raise ValueError(
                f"{self.who}: the function's result has another shape or sparse pattern when it "
                "is traced again. Make its pattern outside the function, and use with_values."
            )
        self._outputs = found
        self._shape, self._output_places = (outputs.length, self._inputs.length), found[1]
        return outputs.vector, aux

    def linearized(self) -> Any:
        return jax.linearize(lambda x: self._run(x, self._rest), self.x, has_aux=True)

    def detect(self) -> Found:
        """Other arguments are unknown too, if they are floating-point JAX arrays."""
        given, structure = jax.tree.flatten(self._rest)
        floats = {
            i: x
            for i, x in enumerate(given)
            if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)
        }

        def with_floats(floats: dict[int, Any]) -> Callable[[Any], Any]:
            rest = jax.tree.unflatten(structure, itertools.starmap(floats.get, enumerate(given)))
            return lambda x: self._run(x, rest)[0]

        def forward(floats: dict[int, Any], x: Any, tangent: Any) -> Any:
            return jax.jvp(with_floats(floats), (x,), (tangent,))[1]

        def reverse(floats: dict[int, Any], x: Any, cotangent: Any) -> Any:
            return jax.vjp(with_floats(floats), x)[1](cotangent)[0]

        program, y = jax.make_jaxpr(forward, return_shape=True)(floats, self.x, self.x)
        if not lacks_forward_mode(program):
            return pattern_of(self.who, program, is_reverse=False)
        return pattern_of(self.who, jax.make_jaxpr(reverse)(floats, self.x, y), is_reverse=True)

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
