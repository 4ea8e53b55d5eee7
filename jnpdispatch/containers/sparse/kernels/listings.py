"""The primitive that finds a pattern from traced indices: by sorting them, or as a product's.

It takes one listing or two, as ``xla_listed.py`` describes them, with a batch axis.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
from jax.interpreters import ad, batching, mlir

from jnpdispatch import extend

from ..coordinates import Shape
from . import binding, native, xla_listed
from .library import ORDERING_TARGET, PRODUCT_PATTERN_TARGET

_pattern = jax.extend.core.Primitive("sparse_pattern")
_pattern.multiple_results = True


def find(*indices: Any, shape: Shape, capacity: int, is_ordered: bool = False) -> Any:
    """A listing in row-major order with no repeats. If it does not fit, only its count is valid.

    From one listing, it is followed by each entry's slot in it, or ``capacity`` for none.

    Args:
      indices: one listing, or the two factors of a product.
      shape: the matrix's, or the three lengths of the product.
      capacity: of the result.
      is_ordered: the entries are sorted and distinct, though there may be gaps between them.
    """
    params = {"shape": shape, "capacity": capacity, "is_ordered": is_ordered}
    return _bind(*indices, **params, is_native=native.is_wanted())


def _bind(*indices: Any, **params: Any) -> Any:
    if binding.is_explicitly_sharded(indices):
        return _in_jax(*indices, **params)
    return _pattern.bind(*binding.varying_alike(indices), **params)


def _in_jax(*indices: Any, shape: Shape, capacity: int, is_ordered: bool, **_: Any) -> Any:
    def item(*given: Any) -> Any:
        if len(given) == 3:
            return xla_listed.order(given, shape, capacity, is_ordered)
        return xla_listed.product_pattern(given[:3], given[3:], shape, capacity)

    return binding.by_item(item, indices)


def _abstract(*indices: Any, capacity: int, **_: Any) -> Any:
    lengths = [capacity, capacity, 1] + [indices[0].shape[1]] * (len(indices) == 3)
    return [binding.result_type(indices, length) for length in lengths]


def _bind_in_program(params: tuple[tuple[str, Any], ...], *indices: Any) -> Any:
    return _pattern.bind(*indices, **dict(params))


def _evaluate(*indices: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return extend.run_compiled(_bind_in_program, tuple(params.items()), *indices)


def _jvp(primals: Sequence[Any], _: Any, **params: Any) -> Any:
    results = _bind(*primals, **params)
    return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def _batch(indices: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
    results = binding.folded(functools.partial(_bind, **params), indices, axes)
    return results, [0] * len(results)


_lower_in_jax = mlir.lower_fun(_in_jax)


def _lower_for_cpu(ctx: Any, *indices: Any, shape: Shape, is_native: bool, **params: Any) -> Any:
    is_product = len(indices) > 3
    if (
        is_native
        and binding.can_call_native(ctx, binding.batch_length(ctx.avals_in) != 1)
        and (not is_product or native.suits_pair(shape, [x.shape[1] for x in ctx.avals_in]))
    ):
        target = PRODUCT_PATTERN_TARGET if is_product else ORDERING_TARGET
        return native.lower_listed(target, ctx, *indices, shape=shape)
    return _lower_in_jax(ctx, *indices, shape=shape, **params)


_pattern.def_impl(_evaluate)
_pattern.def_abstract_eval(_abstract)
ad.primitive_jvps[_pattern] = _jvp
batching.primitive_batchers[_pattern] = _batch
mlir.register_lowering(_pattern, _lower_in_jax)
mlir.register_lowering(_pattern, _lower_for_cpu, platform="cpu")
