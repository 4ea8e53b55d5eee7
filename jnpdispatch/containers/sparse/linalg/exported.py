"""A step that calls the host, with a twin for exported programs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
from jax.interpreters import batching, mlir

from ..kernels import binding

_either = jax.extend.core.Primitive("unless_exported")


def unless_exported(usual: Callable[..., Any], exported: Callable[..., Any], *arrays: Any) -> Any:
    """``usual(*arrays)``, or its twin in an export, which cannot call the host.

    They return one list of arrays. There is no derivative.
    """
    return _either.bind(*arrays, usual=usual, exported=exported)


def _abstract(*arrays: Any, usual: Any, exported: Any) -> Any:
    return jax.make_jaxpr(usual)(*arrays).out_avals


def _batch(arrays: Any, axes: Any, **twins: Any) -> Any:
    mapped = functools.partial(jax.vmap, in_axes=tuple(axes))
    results = unless_exported(mapped(twins["usual"]), mapped(twins["exported"]), *arrays)
    return results, [0] * len(results)


def _lower(ctx: Any, *arrays: Any, usual: Any, exported: Any) -> Any:
    return mlir.lower_fun(exported if binding.is_exported(ctx) else usual)(ctx, *arrays)


_either.multiple_results = True
_either.def_impl(lambda *arrays, usual, exported: usual(*arrays))
_either.def_abstract_eval(_abstract)
batching.primitive_batchers[_either] = _batch
mlir.register_lowering(_either, _lower)
