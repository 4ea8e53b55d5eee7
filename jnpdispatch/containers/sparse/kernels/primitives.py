"""The one primitive behind every product. Its derivatives and its batches are itself again."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from jnpdispatch import extend

from . import binding, forms, native, xla, xla_gpu, xla_listed, xla_pair
from .forms import Form

_product = jax.extend.core.Primitive("sparse_product")


def contract(form: Form, output: int, first: Any, second: Any, *indices: Any) -> Any:
    """The role ``output`` of a form, from the other two in order. They have one dtype.

    Any indices have a batch axis too.
    """
    params: dict[str, Any] = {"form": form, "output": output, "is_native": native.is_wanted()}
    params["kernels"] = extend.get_options()["kernels"]
    return _bind(first, second, *indices, **params, tether=_tether())


def _tether() -> Any:
    """An empty program, as a parameter that has no effect on the result.

    JAX caches the parameters of thousands of equations, and with them whole patterns. But it drops
    an entry when a program in it dies, as this one does with its equation.
    """
    return jax.make_jaxpr(lambda: ())()


def _bind(*operands: Any, form: Form, output: int, **params: Any) -> Any:
    if binding.is_explicitly_sharded(operands):  # JAX then works out the result's sharding
        given = binding.sharded_alike(operands) if len(operands) > 2 else operands
        return _in_jax(*given, form=form, output=output)
    return _product.bind(*binding.varying_alike(operands), form=form, output=output, **params)


def _item_in_jax(
    form: Form, output: int, kernel: xla.Kernel, first: Any, second: Any, *indices: Any
) -> Any:
    first, second = (x[:, 0] if x.shape[1] == 1 else x for x in (first, second))
    match form:
        case forms.Matrix():
            return xla.matrix(form.pattern, output, first, second, kernel)
        case forms.Shard():
            return xla.shard(form.lengths, output, first, second, *indices)
        case forms.Listed():
            rows, columns = xla_listed.used_rows(indices, -1), indices[1][None]
            return xla.shard(form.lengths, output, first, second, rows, columns)
        case forms.Pair():
            return xla_pair.pair(form.patterns, output, first, second)
    listings = indices[:3], indices[3:6], indices[6:]
    return xla_listed.pair(listings, form.shape, output, first, second)


def _in_jax(*operands: Any, form: Form, output: int, kernel: xla.Kernel = xla.of_part) -> Any:
    first, second = operands[:2]
    shape = binding.batch_length(operands), *forms.result_core(form, output, second.shape)
    if 0 in (*first.shape, *second.shape, *shape):
        return jnp.zeros_like(first, shape=shape)
    result = binding.by_item(functools.partial(_item_in_jax, form, output, kernel), operands)
    return result[..., None] if shape[2] == 1 else result


def _abstract(*operands: Any, form: Form, output: int, **_: Any) -> Any:
    return binding.result_type(operands, *forms.result_core(form, output, operands[1].shape))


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


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[Any, int | None]:
    (first, second, *indices), form, output = operands, params["form"], params["output"]
    has_one_pattern = all(axis is None for axis in axes[2:])
    if isinstance(form, forms.Shard) and not has_one_pattern:
        # Its pattern is static, so these are copies, as a cond with a batched condition makes.
        indices = [
            x if i is None else x.max(i, initial=-1) for x, i in zip(indices, axes[2:], strict=True)
        ]
        if axes[0] is None and axes[1] is None:
            return _bind(first, second, *indices, **params), None
        return _batch([first, second, *indices], [*axes[:2], None, None], **params)
    if has_one_pattern and axes[0] is None and forms.has_columns(form, output):  # more columns
        second = jnp.moveaxis(second, axes[1], 2)  # type: ignore[arg-type]
        count, columns = second.shape[2:]
        result = _bind(
            first, second.reshape(*second.shape[:2], count * columns), *indices, **params
        )
        return result.reshape(*result.shape[:2], count, columns), 2
    return binding.folded(functools.partial(_bind, **params), operands, axes), 0


def _lower_in_jax(
    platform: str, ctx: Any, *operands: Any, form: Form, output: int, kernels: str, **_: Any
) -> Any:
    is_for_gpu = (platform if kernels == "auto" else kernels) == "gpu"
    kernel = xla_gpu.of_part if is_for_gpu else xla.of_part
    spelt = functools.partial(_in_jax, form=form, output=output, kernel=kernel)
    return mlir.lower_fun(spelt, multiple_results=False)(ctx, *operands)


def _lower_for_cpu(
    ctx: Any, *operands: Any, form: Form, output: int, is_native: bool, **params: Any
) -> Any:
    values, indices = ctx.avals_in[:2], ctx.avals_in[2:]
    is_wide = binding.batch_length(ctx.avals_in) != 1 or any(x.shape[2] != 1 for x in values)
    if (
        is_native
        and binding.can_call_native(ctx, is_wide)
        and all(x.dtype == jnp.int32 for x in indices)
        and native.covers(values[0].dtype, *form.lengths)
        and (not isinstance(form, forms.ListedPair) or native.suits_pair(form.shape, form.lengths))
    ):
        return native.lower(ctx, *operands, form=form, output=output)
    return _lower_in_jax("cpu", ctx, *operands, form=form, output=output, **params)


_product.def_impl(_evaluate)
_product.def_abstract_eval(_abstract)
ad.primitive_jvps[_product] = _jvp
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _batch
mlir.register_lowering(_product, functools.partial(_lower_in_jax, "other"))
for _platform in "cuda", "rocm":
    mlir.register_lowering(_product, functools.partial(_lower_in_jax, "gpu"), platform=_platform)
mlir.register_lowering(_product, _lower_for_cpu, platform="cpu")
