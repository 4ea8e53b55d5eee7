"""A step that calls the host, with a twin for exported programs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
from jax.interpreters import batching, mlir

from jnpdispatch.containers.sparse.kernels import binding

_either = jax.extend.core.Primitive("unless_exported")
Twin = Callable[..., list[jax.Array]]


def unless_exported(usual: Twin, exported: Twin, *arrays: jax.Array) -> list[jax.Array]:
    """``usual(*arrays)``, or its twin in an export, which cannot call the host.

    There is no derivative.
    """
    results: list[jax.Array] = _either.bind(*arrays, usual=usual, exported=exported)
    return results


def _abstract(*arrays: jax.core.ShapedArray, usual: Twin, exported: Twin) -> Sequence[object]:
    return jax.make_jaxpr(usual)(*arrays).out_avals  # type: ignore[no-any-return]


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], usual: Twin, exported: Twin
) -> tuple[list[jax.Array], list[int]]:
    mapped = functools.partial(jax.vmap, in_axes=tuple(axes))
    results = unless_exported(mapped(usual), mapped(exported), *arrays)
    return results, [0] * len(results)


def _lower(ctx: mlir.LoweringRuleContext, *arrays: object, usual: Twin, exported: Twin) -> Any:
    return mlir.lower_fun(exported if binding.is_exported(ctx) else usual)(ctx, *arrays)


_either.multiple_results = True
_either.def_impl(lambda *arrays, usual, exported: usual(*arrays))
_either.def_abstract_eval(_abstract)
batching.primitive_batchers[_either] = _batch
mlir.register_lowering(_either, _lower)
