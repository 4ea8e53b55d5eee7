"""``jacobian``, ``hessian`` and ``jacobian_pattern``."""

import functools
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
from ..kernels import checks, leaves, moves
from ..pattern import Pattern
from ..plan.entries import Arrangement
from .colouring import Colouring, colour
from .detection import pattern_of

_ELEMENTS_AT_ONCE = 2**24  # in the directions that are differentiated together
_TOO_SMALL = checks.Problem(
    ValueError,
    "np.sparse.jacobian: pattern= lacks an entry of row {}, so the values would be wrong. Leave "
    "it out, or use np.sparse.jacobian_pattern.",
)


class _Flat:
    """A pytree as one vector: its arrays end to end, and of a ``SparseArray`` only the entries."""

    def __init__(self, tree: Any) -> None:
        parts, self._structure = jax.tree.flatten(tree, is_leaf=_has_one_shape)
        self.parts = [x if extend.is_container(x) else jnp.asarray(x) for x in parts]
        self.pieces = [to_coo(x)[0] if is_sparse(x) else np.to_dense(x).ravel() for x in self.parts]
        self.vector = jnp.concatenate(self.pieces) if self.pieces else jnp.zeros(0)
        self.length = sum(math.prod(x.shape) for x in self.parts)

    def tree(self, vector: Any) -> Any:
        pieces = lax.split(vector, [len(x) for x in self.pieces])
        return self._structure.unflatten(
            x.with_values(piece.astype(x.dtype).reshape(x.values.shape))
            if is_sparse(x)
            else piece.astype(x.dtype).reshape(x.shape)
            for x, piece in zip(self.parts, pieces, strict=True)
        )

    def places(self) -> Indices | None:
        """Where the vector's elements are in ``np.ravel`` of the parts, unless that is all."""
        if not any(map(is_sparse, self.parts)):
            return None
        starts = itertools.accumulate((math.prod(x.shape) for x in self.parts), initial=0)
        return numpy.concatenate(
            [
                start
                + (
                    linearize(to_coo(x)[1], x.shape, len(piece))
                    if is_sparse(x)
                    else numpy.arange(len(piece))
                )
                for x, piece, start in zip(self.parts, self.pieces, starts, strict=False)
            ]
        )


def _has_one_shape(x: Any) -> bool:
    return extend.is_container(x) and not any(isinstance(n, tuple) for n in np.shape(x))


class _Problem:
    """A call, as a function of one flat vector."""

    def __init__(
        self, f: Callable[..., Any], argnum: int, args: Sequence[Any], kwargs: Any, has_aux: bool
    ) -> None:
        if not -len(args) <= argnum < len(args):
            raise TypeError(
                f"np.sparse.jacobian: argnums={argnum} needs more than the {len(args)} positional "
                "arguments that were given."
            )
        self._f, self._argnum, self._has_aux = f, argnum % len(args), has_aux
        self.inputs = _Flat(args[argnum])
        for x in self.inputs.parts:
            if not (
                jnp.issubdtype(x.dtype, jnp.floating)
                and (is_sparse(x) or not extend.is_container(x))
            ):
                raise TypeError(
                    f"np.sparse.jacobian: cannot differentiate in a {type(x).__name__} of {x.dtype}."
                    " Pass real floating-point arrays, a BlockArray or a SparseArray."
                )
        self._rest = [None if i == self._argnum else x for i, x in enumerate(args)], kwargs

    def _call(self, vector: Any, rest: Any) -> tuple[Any, Any]:
        args, kwargs = list(rest[0]), rest[1]
        args[self._argnum] = self.inputs.tree(vector)
        result = self._f(*args, **kwargs)
        result, aux = result if self._has_aux else (result, None)
        outputs = _Flat(result)
        self.height, self.output_places = outputs.length, outputs.places()
        return outputs.vector, aux

    def linearized(self) -> Any:
        return jax.linearize(lambda x: self._call(x, self._rest), self.inputs.vector, has_aux=True)

    def detect(self) -> Pattern:
        """Other arguments are unknown too, if they are floating-point JAX arrays."""
        given, structure = jax.tree.flatten(self._rest)
        floats = {
            i: x
            for i, x in enumerate(given)
            if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)
        }

        def derivative(floats: dict[int, Any], x: Any, tangent: Any) -> Any:
            rest = structure.unflatten(itertools.starmap(floats.get, enumerate(given)))
            return jax.jvp(lambda x: self._call(x, rest)[0], (x,), (tangent,))[1]

        return pattern_of(jax.make_jaxpr(derivative)(floats, *[self.inputs.vector] * 2))

    def narrowed(self, given: Any, shape: tuple[int, int]) -> Pattern:
        """A user's pattern, on the flat vectors."""
        with jax.core.eval_context():
            given = asarray(given)
        if given.shape != (self.height, self.inputs.length):
            raise ValueError(
                f"np.sparse.jacobian: pattern= has the shape {given.shape}, but the Jacobian has "
                f"{self.height, self.inputs.length}: its outputs by its inputs, both flattened."
            )
        places = self.output_places, self.inputs.places()
        if all(x is None for x in places):
            return given._pattern.interned  # type: ignore[no-any-return]
        coords = [
            c if x is None else locate(c, x) for c, x in zip(given.coords, places, strict=True)
        ]
        kept = (coords[0] >= 0) & (coords[1] >= 0)
        return Pattern.of([c[kept] for c in coords], shape, int(kept.sum())).interned

    def widened(self, matrix: SparseArray) -> SparseArray:
        places = self.output_places, self.inputs.places()
        if all(x is None for x in places):
            return matrix
        coords = [c if x is None else x[c] for c, x in zip(matrix.coords, places, strict=True)]
        return from_coo(matrix.values, coords, (self.height, self.inputs.length))


def _by_colour(linear: Callable[[Any], Any], colours: Indices, dtype: Any, size: int) -> Any:
    """A linear function of the sum of each colour's unit vectors, end to end."""
    stored, count = moves.constant(colours), int(colours.max(initial=-1)) + 1

    def of_colour(number: Any) -> Any:
        return linear((stored == number).astype(dtype))

    numbers, at_once = jnp.arange(count, dtype=colours.dtype), _ELEMENTS_AT_ONCE // size + 1
    if count <= at_once:
        return jax.vmap(of_colour)(numbers).ravel()
    return lax.map(of_colour, numbers, batch_size=at_once).ravel()


def _transposed(push: Callable[[Any], Any], x: Any, y: Any) -> Callable[[Any], Any] | None:
    """Reverse mode, where there is one."""
    if not jnp.issubdtype(y.dtype, jnp.floating):
        return None
    pull = jax.linear_transpose(push, x)
    try:
        jax.eval_shape(pull, y)
    except (ValueError, NotImplementedError):  # a while loop, or a callback
        return None
    return lambda cotangent: pull(cotangent)[0]


def _checked(matrix: SparseArray, push: Callable[[Any], Any], dtype: Any) -> SparseArray:
    """Compare with one more derivative, in which a missing entry shows."""
    direction = jax.random.uniform(jax.random.key(0), matrix.shape[1:], dtype, 1, 2)
    frozen, wanted = lax.stop_gradient((matrix, push(direction)))
    error = abs(frozen @ direction - wanted)
    bound = 2 * jnp.finfo(wanted.dtype).eps ** 0.5 * jnp.nanmax(abs(wanted), initial=0)
    bound += 64 * jnp.finfo(wanted.dtype).eps * np.max(abs(frozen) @ direction, initial=0)
    found = checks.finding(error > bound, jnp.arange(len(error), dtype=jnp.int32))
    is_right = checks.passes(found, _TOO_SMALL, can_mark=True)
    return jax.tree.map(lambda leaf: jnp.where(is_right, leaf, jnp.nan), matrix)  # type: ignore[no-any-return]


def _jacobian(problem: _Problem, given: Any) -> tuple[SparseArray, Any]:
    x, (y, push, aux) = problem.inputs.vector, problem.linearized()
    if not jnp.issubdtype(y.dtype, jnp.inexact):
        raise TypeError(
            f"np.sparse.jacobian: the function returns {y.dtype}, which has no derivative."
        )
    pattern = problem.detect() if given is None else problem.narrowed(given, (len(y), len(x)))
    plan: Colouring = colour(pattern, may_reverse=True)
    pull = _transposed(push, x, y) if plan.rows.max(initial=-1) >= 0 else None
    if pull is None and plan.rows.max(initial=-1) >= 0:
        plan = colour(pattern, may_reverse=False)
    size = len(x) + len(y) + 1
    results = _by_colour(push, plan.columns, x.dtype, size)
    if pull is not None:
        reverse = _by_colour(pull, plan.rows, y.dtype, size)
        results = jnp.concatenate([results, reverse.astype(y.dtype)])
    leaf = leaves.arrange(
        Arrangement(pattern, plan.source, None), functools.partial(moves.take_or, results)
    )
    matrix = SparseArray._new(pattern, leaf)
    return problem.widened(matrix if given is None else _checked(matrix, push, x.dtype)), aux


def jacobian(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    pattern: Any = None,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """Like ``jax.jacfwd``, but the Jacobian is a ``SparseArray``, from a few derivatives.

    Its shape is ``(outputs, inputs)``. Each side is flattened: the arrays of a pytree lie end to
    end, each as ``np.ravel`` gives it.

    Args:
      f: a function that ``jax.jit`` can trace.
      argnums: the argument to differentiate in. For a sequence, the result is a tuple.
      pattern: a sparse or dense matrix with at least the Jacobian's entries. By default it is
        found from the program, holds for every input value, and is kept for later calls.
      has_aux: whether ``f`` returns a pair, whose second item is passed on.

    Examples:
      >>> print(np.sparse.jacobian(lambda x: x[1:] * x[:-1])(np.arange(1.0, 4.0)))
      [[2. 1. 0.]
       [0. 3. 2.]]
    """
    is_one = not isinstance(argnums, Sequence)
    if not (is_one or pattern is None):
        raise TypeError("np.sparse.jacobian: pattern= is for one argument, not for a sequence.")

    @functools.wraps(f, assigned=("__name__",), updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        numbers: Any = [argnums] if is_one else argnums
        found = [_jacobian(_Problem(f, i, args, kwargs, has_aux), pattern) for i in numbers]
        matrices = found[0][0] if is_one else tuple(matrix for matrix, _ in found)
        return (matrices, found[0][1]) if has_aux else matrices

    return evaluate


def hessian(
    f: Callable[..., Any], argnums: int = 0, *, pattern: Any = None, has_aux: bool = False
) -> Callable[..., Any]:
    """The :func:`jacobian` of the gradient of a scalar function, as a ``SparseArray``."""
    if isinstance(argnums, Sequence):
        raise TypeError("np.sparse.hessian: argnums is one number. Pass several arrays as a tuple.")
    return jacobian(jax.grad(f, argnums, has_aux), argnums, pattern=pattern, has_aux=has_aux)


def jacobian_pattern(f: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> SparseArray:
    """A boolean ``SparseArray`` with the entries of the :func:`jacobian` of ``f(x, *args)``."""
    problem = _Problem(f, 0, (x, *args), kwargs, has_aux=False)
    pattern = problem.detect()
    return problem.widened(from_coo(numpy.ones(pattern.nnz, bool), pattern.coords, pattern.shape))
