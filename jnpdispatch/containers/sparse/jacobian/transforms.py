"""``jacobian``, ``hessian`` and ``jacobian_pattern``."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from ..array import SparseArray, from_coo
from ..coordinates import Indices
from ..kernels import checks, leaves, moves
from ..plan.entries import Arrangement
from .calls import Call
from .colouring import colour
from .programs import lacks_forward_mode

Linear = Callable[[Any], Any]

_ELEMENTS_AT_ONCE = 2**24  # in the directions that are differentiated together
_TOO_SMALL = (
    "pattern= lacks an entry of {}, so the values would be wrong. Leave it out, or use "
    "np.sparse.jacobian_pattern."
)
_ROUNDED = (
    "an index or a mask for {} depends on how floating-point numbers are rounded. Compute it "
    "with integers, or outside the function."
)


def _by_colour(linear: Linear, colours: Indices, dtype: Any, size: int) -> Any:
    """A linear function of the sum of each colour's unit vectors, end to end."""
    stored, count = moves.constant(colours), int(colours.max(initial=-1)) + 1

    def of_colour(number: Any) -> Any:
        return linear((stored == number).astype(dtype))

    numbers, at_once = jnp.arange(count, dtype=colours.dtype), _ELEMENTS_AT_ONCE // size + 1
    if count <= at_once:
        return jax.vmap(of_colour)(numbers).ravel()
    return lax.map(of_colour, numbers, batch_size=at_once).ravel()


def _transposed(push: Linear, x: Any) -> Linear:
    pull = jax.linear_transpose(push, x)
    return lambda cotangent: pull(cotangent)[0]


def _has_reverse_mode(push: Linear, x: Any, y: Any) -> bool:
    if not jnp.issubdtype(y.dtype, jnp.floating):
        return False
    pull = _transposed(push, x)
    try:
        jax.eval_shape(pull, y)
    except (ValueError, TypeError, NotImplementedError):  # a while loop, or a one-way solve
        return False
    return True


@jax.jit
def _wrong_line(product: Any, scale: Any, wanted: Any, eps: float) -> Any:
    scale = scale + abs(wanted)
    largest = jnp.max(scale, initial=0, where=jnp.isfinite(scale))
    # Rounding in the larger rows can reach a row whose own entries are small.
    is_wrong = abs(product - wanted) > eps**0.5 * scale + 2 * eps**0.75 * largest
    return checks.finding(is_wrong, jnp.arange(len(wanted), dtype=jnp.int32))


def _passes(matrix: Any, linear: Linear, dtype: Any, message: str) -> Any:
    """Compare with one more derivative, in which a missing entry shows."""
    direction = numpy.random.default_rng(0).uniform(1, 2, matrix.shape[1]).astype(dtype)
    direction = moves.constant(direction)
    matrix, wanted = lax.stop_gradient((matrix, linear(direction)))
    eps = max(float(jnp.finfo(x).eps) for x in (dtype, wanted.dtype))
    found = _wrong_line(matrix @ direction, abs(matrix) @ direction, wanted, eps)
    return checks.passes(found, checks.Problem(ValueError, message), can_mark=True)


def _jacobian(call: Call, given: Any) -> tuple[SparseArray, Any]:
    x, (y, push, aux) = call.x, call.linearized()
    is_reverse = lacks_forward_mode(jax.make_jaxpr(push)(x))
    if is_reverse and not jnp.issubdtype(y.dtype, jnp.floating):
        raise TypeError(
            f"{call.who}: a function with a custom_vjp has only reverse mode, which needs real "
            f"results, not {y.dtype}. Return the real and the imaginary part."
        )
    if given is None:
        pattern, is_in_doubt, _ = call.detect()
    else:
        pattern, is_in_doubt = call.narrowed(given, (len(y), len(x))), True
    if is_in_doubt:  # else XLA computes an index anew for each use, and may round each differently
        push = lax.optimization_barrier(push)
    plan = colour(pattern, "reverse" if is_reverse else "mixed")
    if not is_reverse and plan.rows.max(initial=-1) >= 0 and not _has_reverse_mode(push, x, y):
        plan = colour(pattern, "forward")
    pull, size = _transposed(push, x), len(x) + len(y) + 1
    results = [
        _by_colour(linear, colours, like.dtype, size).astype(y.dtype)
        for linear, colours, like in ((push, plan.columns, x), (pull, plan.rows, y))
        if colours.max(initial=-1) >= 0
    ]
    read = functools.partial(moves.take_or, jnp.concatenate(results or [y[:0]]))
    matrix = SparseArray._new(
        pattern, leaves.arrange(Arrangement(pattern, plan.source, None), read)
    )
    if is_in_doubt and pattern.nnz < len(x) * len(y):
        problem = _ROUNDED if given is None else _TOO_SMALL
        message = f"{call.who}: " + problem.format("column {}" if is_reverse else "row {}")
        is_right = (
            _passes(matrix.T, pull, y.dtype, message)
            if is_reverse
            else _passes(matrix, push, x.dtype, message)
        )
        matrix = jax.tree.map(lambda leaf: jnp.where(is_right, leaf, jnp.nan), matrix)
    return call.widened(matrix), aux


def _transform(
    who: str, f: Callable[..., Any], argnums: Any, pattern: Any, has_aux: bool
) -> Callable[..., Any]:
    is_one = not isinstance(argnums, Sequence)
    numbers = [argnums] if is_one else argnums
    if not (numbers and all(isinstance(i, int | numpy.integer) for i in numbers)):
        raise TypeError(f"{who}: argnums must give positions of arguments, not {argnums!r}.")
    if not (is_one or pattern is None):
        raise TypeError(f"{who}: pattern= is for one argument. Make a call for each of argnums.")

    @functools.wraps(f, assigned=("__name__",), updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        found = [_jacobian(Call(who, f, i, args, kwargs, has_aux), pattern) for i in numbers]
        matrices = found[0][0] if is_one else tuple(matrix for matrix, _ in found)
        return (matrices, found[0][1]) if has_aux else matrices

    return evaluate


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
    return _transform("np.sparse.jacobian", f, argnums, pattern, has_aux)


def hessian(
    f: Callable[..., Any], argnums: int = 0, *, pattern: Any = None, has_aux: bool = False
) -> Callable[..., Any]:
    """The :func:`jacobian` of the gradient of a scalar function, as a ``SparseArray``."""
    if isinstance(argnums, Sequence):
        raise TypeError("np.sparse.hessian: argnums is one number. Pass several arrays as a tuple.")
    return _transform("np.sparse.hessian", jax.grad(f, argnums, has_aux), argnums, pattern, has_aux)


def jacobian_pattern(f: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> SparseArray:
    """A boolean ``SparseArray`` with the entries of the :func:`jacobian` of ``f(x, *args)``."""
    call = Call("np.sparse.jacobian_pattern", f, 0, (x, *args), kwargs, has_aux=False)
    pattern = call.detect().pattern
    return call.widened(from_coo(numpy.ones(pattern.nnz, bool), pattern.coords, pattern.shape))
