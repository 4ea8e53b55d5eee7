"""Eager work on concrete values of any device, which compiles nothing for a new pattern or size.

Inside ``running``, kernels take and return NumPy arrays. NumPy moves values and adds them up. Any
other arithmetic is JAX's own, run on blocks of one fixed length, so that it compiles only once.

Invariant: an array that can be written to is fresh, and ours. Anything else is seen read-only, and
is copied before a result holds it.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy

from ..coordinates import Indices

_BLOCK = 2**14
_SCALARS = (bool, int, float, complex, numpy.generic)
_TYPES = {numpy.dtype(kind).type for kind in (*"?bBhHiIlLqQefdFD", jnp.bfloat16)}


class Placement(NamedTuple):
    device: Any = None  # that results are committed to


_placement = contextvars.ContextVar[Placement | None]("placement", default=None)

with jax.core.eval_context():
    _UNTRACED = jax.extend.core.get_opaque_trace_state()


def is_untraced() -> bool:
    """Whether no transform is under way."""
    return bool(jax.extend.core.get_opaque_trace_state() == _UNTRACED)


def is_running() -> bool:
    return _placement.get() is not None


def xp() -> Any:
    """The namespace for simple work on values, where NumPy and JAX agree."""
    return jnp if _placement.get() is None else numpy


def _is_on_a_mesh(sharding: jax.sharding.Sharding) -> bool:
    return isinstance(sharding, jax.NamedSharding) or len(sharding.device_set) > 1


def placement(arrays: Iterable[Any]) -> Placement | None:
    """Where ``jit`` would put a result of these, if the host can stand in for it."""
    config = jax.config
    if (
        not is_untraced()
        or config.jax_debug_nans  # type: ignore[attr-defined]
        or config.jax_debug_infs  # type: ignore[attr-defined]
        or not jax.sharding.get_abstract_mesh().empty
    ):
        return None
    committed = set()
    for x in arrays:
        if isinstance(x, jax.Array):
            if isinstance(x, jax.core.Tracer) or _is_on_a_mesh(x.sharding):
                return None
            if x.committed:
                committed |= x.devices()
        elif not (isinstance(x, _SCALARS) or type(x) is numpy.ndarray):
            return None
        if hasattr(x, "dtype") and x.dtype.type not in _TYPES:
            return None
    return Placement(*committed) if len(committed) <= 1 else None


@contextlib.contextmanager
def running(where: Placement | None) -> Iterator[None]:
    """Run kernels on the host, or with None in JAX."""
    token = _placement.set(where)
    try:
        with numpy.errstate(all="ignore"):
            yield
    finally:
        _placement.reset(token)


def committed_device() -> Any:
    return (_placement.get() or Placement()).device


def fetched(x: Any) -> Indices:
    """``numpy.asarray``. The copy from a device is meant, so JAX's transfer guard allows it."""
    if not isinstance(x, jax.Array):
        return numpy.asarray(x)
    with jax.transfer_guard_device_to_host("allow"):
        return numpy.asarray(x)


def read(x: Any) -> Any:
    """A dense operand as the kernels take it, in the dtype that JAX gives it."""
    if not is_running():
        return jnp.asarray(x)
    if isinstance(x, _SCALARS) and not hasattr(x, "dtype"):
        x = numpy.asarray(x, jnp.result_type(x))
    x = fetched(x)
    view = x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False).view()
    view.flags.writeable = False
    return view


def owned(x: Any) -> Indices:
    array = fetched(x)
    return array if array.flags.writeable else array.copy()


def as_result(x: Any) -> Any:
    """A kernel's dense result as a ``jax.Array``. Anything else stays as it is."""
    if isinstance(x, numpy.ndarray | numpy.generic):
        return jax.device_put(owned(x), committed_device())
    return x


def _block(x: Indices, start: int, is_weak: bool) -> Any:
    block = x[start : start + _BLOCK]
    if len(block) < _BLOCK:  # padded with one of its own values, which changes no "all" or "any"
        block = numpy.concatenate(
            [block, numpy.full(_BLOCK - len(block), x[-1] if len(x) else 1, x.dtype)]
        )
    return jnp.full(_BLOCK, x.dtype.type().item()).at[:].set(block) if is_weak else block


def by_blocks(
    f: Callable[..., Any], operands: list[Any], weak: Iterable[int] = ()
) -> Iterator[Any]:
    """``f`` of each block of vectors of one length. Scalars are passed as they are."""
    vectors = {i: x for i, x in enumerate(operands) if isinstance(x, numpy.ndarray) and x.ndim}
    length = len(next(iter(vectors.values())))
    device = committed_device() or jax.config.jax_default_device  # type: ignore[attr-defined]
    for start in range(0, max(length, 1), _BLOCK):
        with jax.transfer_guard("allow"), jax.default_device(device):
            blocks = {i: _block(x, start, i in weak) for i, x in vectors.items()}
            result = f(*(blocks.get(i, x) for i, x in enumerate(operands)))
        yield result


def each(f: Callable[..., Any], *operands: Any, weak: Iterable[int] = ()) -> Any:
    """An elementwise function of JAX's. ``weak`` numbers the arrays whose type is weak."""
    if not is_running():
        return f(*operands)
    shape = numpy.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
    if not shape:
        return jax.tree.map(fetched, f(*operands))
    flat = [
        (x if x.shape == shape else numpy.broadcast_to(x, shape)).reshape(-1)
        if numpy.ndim(x)
        else x
        for x in operands
    ]
    results: list[Indices] = []
    for number, block in enumerate(by_blocks(f, flat, weak)):
        pieces, structure = jax.tree.flatten(block)
        results = results or [numpy.empty(shape, piece.dtype) for piece in pieces]
        for result, piece in zip(results, pieces, strict=True):
            target = result.reshape(-1)[number * _BLOCK :][:_BLOCK]
            target[:] = fetched(piece)[: len(target)]
    return jax.tree.unflatten(structure, results)
