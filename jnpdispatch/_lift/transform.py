"""``np.lift``, and what ``np.explain`` says of its result."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from .. import extend
from .._dispatch import policy
from .._errors import origin
from .._jaxpr import Program, opened
from .._options import options
from ..containers.block import BlockMatrix
from ..containers.sparse.interop.convert import asarray, is_scipy
from ..extend import namespace as np
from . import nans, reuse, state, wrappers
from .interpreter import replay
from .pending import force
from .step import is_under_transform, setting
from .tracing import Parted, is_lifted, trace


def _plain(x: Any) -> Any:
    """SciPy's matrices, and their namesakes here, give some functions another meaning."""
    if isinstance(x, BlockMatrix):
        # In a tangent, integer leaves are taken for indices.
        return x.map(lambda b: _plain(b if np.result_type(b) == x.dtype else np.astype(b, x.dtype)))
    return asarray(x) if is_scipy(x) else x


def _result(x: Any) -> Any:
    return x if extend.is_container(x) else jax.numpy.asarray(force(x))


def replay_whole(program: Program, operands: Sequence[Any]) -> list[Any]:
    """The results of a function's program on containers, each an array or a container."""
    operands, exact = list(map(_plain, operands)), nans.looked_for(program)
    return list(map(_result, replay(program, operands, source_info_util.current(), exact)))


def _replay_or_reuse(program: Any, operands: list[Any]) -> list[Any]:
    """As ``replay_whole``, but an eager caller who repeats a program gets it compiled."""
    if is_under_transform() or program.effects:
        return replay_whole(program, operands)
    # What the function closes over becomes an argument, so that new values reuse the program.
    jaxpr = opened(program)
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    run, values = functools.partial(replay_whole, jaxpr), [*program.consts, *operands]
    results: list[Any] = reuse.repeated(reuse.fingerprint(jaxpr), run, values)
    return results


def _unbound(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A partial's arguments and a method's owner may hold containers too."""
    if type(f) is functools.partial:
        return _unbound(f.func, (*f.args, *args), f.keywords | kwargs)
    if inspect.ismethod(f):
        return _unbound(f.__func__, (f.__self__, *args), kwargs)
    return f, args, kwargs


def _run(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    f, args, kwargs = _unbound(f, args, kwargs)
    given = f, *args, *kwargs.values()
    if not any(map(is_lifted, jax.tree.leaves(given, is_lifted))):
        return f(*args, **kwargs)

    def call(f: Callable[..., Any], *values: Any) -> Any:
        return f(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    def call_on_copies(*copies: Any) -> tuple[Any, list[Any]]:
        result, changes[:] = state.watching(call, given, copies)
        return result, [change.value for change in changes]

    changes: list[state.Change] = []
    program, operands, rebuild = trace(call_on_copies, *given)
    wrappers.check_meaning(program, operands)
    result, values = rebuild(_replay_or_reuse(program, operands))
    for change, value in zip(changes, values, strict=True):
        change.write(value)
    return result


def _explain(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    found: list[str] = []

    def record(x: Any) -> None:
        found.append(f"{origin.get()}, densifies a {type(x).__name__} of shape {np.shape(x)}")

    def run(containers: list[Any]) -> None:
        _run(*rest.filled(containers))

    rest = Parted(_unbound(f, args, kwargs), is_lifted)
    containers = rest.take(is_lifted)
    leaves = Parted(containers)
    arrays = leaves.take(lambda x: isinstance(x, jax.Array))
    with options(densify="allow", densify_limit=math.inf), setting(policy.witness, record):
        jax.eval_shape(lambda arrays: run(leaves.filled(arrays)), arrays)
    name = getattr(f, "__name__", type(f).__name__)
    lines = dict.fromkeys(found or ["every container keeps its structure"])
    head = f"np.lift({name})({', '.join(type(x).__name__ for x in containers)})"
    return "\n".join([head, *(f"  {i}. {line}" for i, line in enumerate(lines, 1))])


def lift(f: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function that was written for ``jax.numpy`` and ``jax.lax`` take containers.

    ``f`` sees each container as an ordinary traced array, as it would under ``jit``. Its program is
    then replayed on the containers, so results may be containers, and the densify policy holds.

    Args:
      f: any callable. Containers may be anywhere in the pytrees of its arguments, and in ``f``
        itself if that is a pytree such as a model, a method of one, or a partial. Everything else
        is passed on untouched.

    Returns:
      A function with the arguments and the result of ``f``.

    Raises:
      TypeError: if ``f`` is not callable.
      DispatchError: from the lifted function, if a step would lose a wrapper type's meaning.

    Examples:
      >>> import jax
      >>> A = np.sparse.diags([-1.0, 2.0], [0, 1], (10**6, 10**6))
      >>> np.lift(lambda A: jax.nn.relu(A) + jax.numpy.eye(len(A)))(A)
      SparseArray(float32[1000000,1000000], nnz=1999999)
    """
    if not callable(f):
        raise TypeError(f"np.lift takes a function, not a {type(f).__name__}. Write np.lift(f)(x).")

    @functools.wraps(f, updated=())
    def lifted(*args: Any, **kwargs: Any) -> Any:
        return _run(f, args, kwargs)

    lifted._explain_lifted = functools.partial(_explain, f)  # type: ignore[attr-defined]
    return lifted
