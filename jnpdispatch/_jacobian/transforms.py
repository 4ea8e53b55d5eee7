"""``jacobian``, ``hessian`` and ``jacobian_pattern``."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy
from jax import lax

from jnpdispatch.containers.sparse.array import SparseArray, from_coo
from jnpdispatch.containers.sparse.coordinates import Indices
from jnpdispatch.containers.sparse.kernels import checks, leaves, moves
from jnpdispatch.containers.sparse.plan.entries import Arrangement

from . import reverse, verify
from .calls import Call, Traced, lacks_forward_mode
from .colouring import colour
from .verify import Linear

_ELEMENTS_AT_ONCE = 2**24  # in the directions that are differentiated together
_TOO_SMALL = (
    "pattern= lacks an entry of {}, so the values would be wrong. Leave it out, or use "
    "np.sparse.jacobian_pattern."
)
_ROUNDED = (
    "an index or a mask for {} depends on how floating-point numbers are rounded. Compute it "
    "with integers, or outside the function."
)


def _by_colour(
    linear: Linear, colours: Indices, like: jax.Array, size: int, probes: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """A linear function of the sum of each colour's unit vectors, and of each probe.

    They are one batch, so that XLA rounds an index in the same way for them all.
    """
    stored, count = moves.constant(colours), int(colours.max(initial=-1)) + 1

    def of_colour(number: jax.Array) -> jax.Array:
        direction = (stored == number).astype(like.dtype)
        for i, probe in enumerate(() if probes is None else probes):
            direction = jnp.where(number == count + i, probe, direction)
        return linear(direction)

    numbers = jnp.arange(count + (0 if probes is None else len(probes)), dtype=colours.dtype)
    if len(numbers) <= (at_once := _ELEMENTS_AT_ONCE // size + 1):
        results = jax.vmap(of_colour)(numbers)
    else:
        results = lax.map(of_colour, numbers, batch_size=at_once)
    return (results, results[:0]) if probes is None else (results[:count], results[count:])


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
    size = len(x) + len(y) + 1
    plan, pull = colour(pattern, "reverse" if is_reverse else "mixed"), None
    if len(plan.long_rows) and not (pull := reverse.guarded_pull(push, x, y)):
        plan = colour(pattern, "forward")
    again = functools.partial(call.derivative_in_loop, is_reverse)
    like, colours = (y, plan.rows) if is_reverse else (x, plan.columns)
    probes = verify.probes(like) if is_in_doubt and pattern.nnz < len(x) * len(y) else None
    results = []
    if probes is not None or colours.max(initial=-1) >= 0:
        linear = reverse.transposed(push, x) if is_reverse else push
        found, wanted = _by_colour(linear, colours, like, size, probes)
        results.append(found.ravel().astype(y.dtype))
    if pull:
        found = _by_colour(pull, plan.rows, y, size)[0].astype(y.dtype)
        results.append(reverse.repaired(found, plan.long_rows, again, x).ravel())
    read = functools.partial(moves.take_or, jnp.concatenate(results or [y[:0]]))
    matrix = SparseArray._new(
        pattern, leaves.arrange(Arrangement(pattern, plan.source, None), read)
    )
    if probes is not None:
        cause = _ROUNDED if given is None else _TOO_SMALL
        message = f"{call.who}: " + cause.format("column {}" if is_reverse else "row {}")
        fixed, wanted = lax.stop_gradient((matrix, wanted))
        count = int(max(plan.columns.max(initial=0), plan.rows.max(initial=0))) + 1
        line = verify.wrong_row(fixed.T if is_reverse else fixed, again, probes, wanted, count)
        is_right = checks.passes(line, checks.Problem(ValueError, message), can_mark=True)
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
        calls = Traced(who, f, numbers, args, kwargs, has_aux).calls()
        found = [_jacobian(call, pattern) for call in calls]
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

    Returns:
      A function that takes the arguments of ``f``, and gives the Jacobian.

    Examples:
      >>> print(np.sparse.jacobian(lambda x: x[1:] * x[:-1])(np.arange(1.0, 4.0)))
      [[2. 1. 0.]
       [0. 3. 2.]]
    """
    return _transform("np.sparse.jacobian", f, argnums, pattern, has_aux)


def hessian(
    f: Callable[..., Any], argnums: int = 0, *, pattern: Any = None, has_aux: bool = False
) -> Callable[..., Any]:
    """The :func:`jacobian` of the gradient of a scalar function, as a ``SparseArray``.

    Args:
      f: a function with a scalar result, which ``jax.jit`` can trace.
      argnums: the argument to differentiate in.
      pattern: a matrix with at least the Hessian's entries. By default it is found from the
        program.
      has_aux: whether ``f`` returns a pair, whose second item is passed on.

    Returns:
      A function that takes the arguments of ``f``, and gives the Hessian.

    Raises:
      TypeError: if ``argnums`` is not one number.

    Examples:
      >>> print(np.sparse.hessian(lambda x: np.sum(x**3))(np.array([1.0, 2.0])))
      [[ 6.  0.]
       [ 0. 12.]]
    """
    if isinstance(argnums, Sequence):
        raise TypeError("np.sparse.hessian: argnums is one number. Pass several arrays as a tuple.")
    return _transform("np.sparse.hessian", jax.grad(f, argnums, has_aux), argnums, pattern, has_aux)


def jacobian_pattern(f: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> SparseArray:
    """A boolean ``SparseArray`` with the entries of the :func:`jacobian` of ``f(x, *args)``.

    Args:
      f: a function that ``jax.jit`` can trace.
      x: the argument to differentiate in. The pattern holds for any values of its shape.
      args: the further arguments of ``f``.
      kwargs: its keyword arguments.

    Returns:
      A ``SparseArray`` of the shape ``(outputs, inputs)``, which suits ``pattern=``.

    Examples:
      >>> np.sparse.jacobian_pattern(np.diff, np.zeros(4))
      SparseArray(bool[3,4], nnz=6)
    """
    (call,) = Traced("np.sparse.jacobian_pattern", f, [0], (x, *args), kwargs, False).calls()
    pattern = call.detect().pattern
    return call.widened(from_coo(numpy.ones(pattern.nnz, bool), pattern.coords, pattern.shape))
