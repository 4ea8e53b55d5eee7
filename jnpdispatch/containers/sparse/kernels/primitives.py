"""The one primitive behind every product. Its derivatives and its batches are itself again."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching, mlir

from jnpdispatch import extend

from . import forms, native, xla, xla_pair
from .forms import Form

_product = jax.extend.core.Primitive("sparse_product")


def contract(form: Form, output: int, first: Any, second: Any, *indices: Any) -> Any:
    """The role ``output`` of a form, from the other two in order. They have one dtype."""
    params: dict[str, Any] = {"form": form, "output": output, "is_native": native.is_wanted()}
    return _bind(first, second, *indices, **params, tether=_tether())


def _tether() -> Any:
    """An empty program, as a parameter that has no effect on the result.

    JAX caches the parameters of thousands of equations, and with them whole patterns. But it drops
    an entry when a program in it dies, as this one does with its equation.
    """
    return jax.make_jaxpr(lambda: ())()


def _bind(*operands: Any, form: Form, output: int, **params: Any) -> Any:
    types = list(map(jax.typeof, operands))
    if any(axis is not None for found in types for axis in found.sharding.spec):
        return _in_jax(*operands, form=form, output=output)  # JAX works out the explicit sharding
    # Inside shard_map, the cast's transpose is the sum that a replicated operand's gradient needs.
    varying = [found.manual_axis_type.varying for found in types]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    operands = tuple(
        lax.pcast(x, axes, to="varying") if axes else x
        for x, axes in zip(operands, missing, strict=True)
    )
    return _product.bind(*operands, form=form, output=output, **params)


def _in_jax(first: Any, second: Any, *indices: Any, form: Form, output: int) -> Any:
    shape = forms.result_shape(form, output, first.shape, second.shape)
    if 0 in (*first.shape, *second.shape, *shape):
        return jnp.zeros_like(first, shape=shape)

    def item(*operands: Any) -> Any:
        first, second = (x[:, 0] if x.shape[1] == 1 else x for x in operands)
        if isinstance(form, forms.Matrix):
            return xla.matrix(form.pattern, output, first, second)
        if isinstance(form, forms.Shard):
            return xla.shard(form, output, first, second, *indices)
        return xla_pair.pair(form.patterns, output, first, second)

    # In an export a length may be a symbol, which only == can compare.
    axes = [None if x.shape[0] == 1 else 0 for x in (first, second)]
    operands = [x[0] if x.shape[0] == 1 else x for x in (first, second)]
    result = (item if shape[0] == 1 else jax.vmap(item, axes))(*operands)
    return jnp.expand_dims(result, [0] * (shape[0] == 1) + [-1] * (shape[2] == 1))


def _abstract(first: Any, second: Any, *_: Any, form: Form, output: int, **__: Any) -> Any:
    like = second if first.sharding.mesh.empty else first
    shape = forms.result_shape(form, output, first.shape, second.shape)
    return like.update(shape=shape, weak_type=False)


def _bind_in_program(params: tuple[tuple[str, Any], ...], *operands: Any) -> Any:
    return _product.bind(*operands, **dict(params), tether=_tether())


def _evaluate(*operands: Any, tether: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        weight = 24 * params["form"].lengths[0]
        return extend.run_compiled(
            _bind_in_program, tuple(params.items()), *operands, weight=weight
        )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    result = _bind(*primals, **params)
    terms = [
        _bind(*primals[:i], tangent, *primals[i + 1 :], **params)
        for i, tangent in enumerate(tangents[:2])
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0
    ]
    if not terms:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, functools.reduce(operator.add, terms)


def _transpose(cotangent: Any, *operands: Any, output: int, **params: Any) -> list[Any]:
    results: list[Any] = [None] * len(operands)
    if type(cotangent) is not ad.Zero:
        linear, roles = int(ad.is_undefined_primal(operands[1])), forms.inputs(output)
        known = {roles[1 - linear]: operands[1 - linear], output: cotangent}
        found = _bind(*map(known.get, sorted(known)), *operands[2:], output=roles[linear], **params)
        is_shared = operands[linear].aval.shape[0] != found.shape[0]
        results[linear] = found.sum(0, found.dtype, keepdims=True) if is_shared else found
    return results


def _batch(operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> tuple[Any, int]:
    (first, second, *indices), form, output = operands, params["form"], params["output"]
    if any(axis is not None for axis in axes[2:]):
        raise ValueError(
            "A ShardedMatrix cannot be mapped over. Use a SparseArray, or np.to_dense."
        )
    if axes[0] is None and forms.has_columns(form, output):  # one matrix: more columns
        second = jnp.moveaxis(second, axes[1], 2)  # type: ignore[arg-type]
        count, columns = second.shape[2:]
        result = _bind(
            first, second.reshape(*second.shape[:2], count * columns), *indices, **params
        )
        return result.reshape(*result.shape[:2], count, columns), 2
    pairs = zip((first, second), axes, strict=False)
    both = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    outer, inner = jnp.broadcast_shapes(*(x.shape[:2] for x in both))

    def merged(x: Any) -> Any:
        if x.shape[:2] == (1, 1):
            return x[0]
        return jnp.broadcast_to(x, (outer, inner, *x.shape[2:])).reshape(
            outer * inner, *x.shape[2:]
        )

    result = _bind(*map(merged, both), *indices, **params)
    return result.reshape(outer, inner, *result.shape[1:]), 0


def _lower_in_jax(ctx: Any, *operands: Any, form: Form, output: int, **_: Any) -> Any:
    kernel = functools.partial(_in_jax, form=form, output=output)
    return mlir.lower_fun(kernel, multiple_results=False)(ctx, *operands)


def _lower_for_cpu(
    ctx: Any, *operands: Any, form: Form, output: int, is_native: bool, **_: Any
) -> Any:
    module, values, indices = ctx.module_context, ctx.avals_in[:2], ctx.avals_in[2:]
    # XLA can split its own kernels over devices by batch or by columns, but not a custom call.
    is_wide = any((x.shape[0], x.shape[2]) != (1, 1) for x in values)
    if (
        is_native
        and not module.lowering_parameters.for_export
        and not (is_wide and getattr(module.axis_context, "num_devices", 1) > 1)
        and all(x.dtype == jnp.int32 for x in indices)
        and native.covers(values[0].dtype, *form.lengths)
    ):
        return native.lower(ctx, *operands, form=form, output=output)
    return _lower_in_jax(ctx, *operands, form=form, output=output)


_product.def_impl(_evaluate)
_product.def_abstract_eval(_abstract)
ad.primitive_jvps[_product] = _jvp
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch
mlir.register_lowering(_product, _lower_in_jax)
mlir.register_lowering(_product, _lower_for_cpu, platform="cpu")
