"""A check of traced values, which raises at once or when the program runs.

An exported program has no way to raise. There the check gives False, for the caller to mark.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy
from jax import lax
from jax.interpreters import ad, batching, mlir

from jnpdispatch import extend

from . import binding, library, native

NOTHING = numpy.int32(-(2**31))

_check = jax.extend.core.Primitive("sparse_check")
_if_exported = jax.extend.core.Primitive("if_exported")


class Problem(NamedTuple):
    kind: type[Exception]  # a program raises JAX's runtime error instead
    message: str  # with {} in place of the finding

    def error(self, finding: Any) -> Exception:
        return self.kind(self.message.replace("{}", str(finding)))


def finding(is_bad: Any, numbers: Any) -> jax.Array:
    """The greatest of the bad ``int32`` numbers, or ``NOTHING``."""
    return jnp.max(jnp.where(is_bad, jnp.maximum(numbers, NOTHING + 1), NOTHING), initial=NOTHING)


def passes(found: Any, problem: Problem, can_mark: bool) -> Any:
    """True, unless something was found. Only a program that uses the result makes the check."""
    return _check.bind(found, problem=problem, can_mark=can_mark, is_native=native.is_wanted())


def if_exported(flag: jax.Array) -> jax.Array:
    """The flag in an exported program. Anywhere else it is False, a constant that XLA folds."""
    result: jax.Array = _if_exported.bind(flag)
    return result


def _lower_if_exported(ctx: Any, flag: Any) -> Any:
    return [flag] if binding.is_exported(ctx) else mlir.lower_fun(jnp.zeros_like, False)(ctx, flag)


def _raise_if_found(problem: Problem, found: Any) -> Any:
    if (number := numpy.asarray(found)) != NOTHING:
        raise problem.error(number)
    return numpy.True_


def _abstract(found: Any, **_: Any) -> Any:
    return found.update(dtype=numpy.dtype(bool))


def _jvp(primals: Sequence[Any], _: Any, **params: Any) -> Any:
    result = _check.bind(*primals, **params)
    return result, ad.Zero(jax.typeof(result).to_tangent_aval())


def _batch(operands: Sequence[Any], _: Any, **params: Any) -> Any:
    return _check.bind(operands[0].max(initial=NOTHING), **params), None


def _by_callback(problem: Problem, found: Any) -> Any:
    def fail(found: Any) -> Any:
        report = functools.partial(_raise_if_found, problem)
        return jax.pure_callback(report, jax.ShapeDtypeStruct((), bool), found) & (found == NOTHING)

    return lax.cond(found == NOTHING, lambda found: found == NOTHING, fail, found)


def _lower_in_jax(ctx: Any, found: Any, *, problem: Problem, can_mark: bool, **_: Any) -> Any:
    if not binding.is_exported(ctx):
        return mlir.lower_fun(functools.partial(_by_callback, problem), False)(ctx, found)
    if not can_mark:
        raise extend.DispatchError(
            f"{problem.message.partition(':')[0]}: an exported program reports bad indices or too "
            "small a capacity as NaN, which this DynamicArray cannot hold. Give it floating-point "
            "values, or make it outside the exported function."
        )
    return mlir.lower_fun(lambda found: found == NOTHING, False)(ctx, found)


def _lower_for_cpu(
    ctx: Any, found: Any, *, problem: Problem, is_native: bool, **params: Any
) -> Any:
    # A callback would keep the program out of JAX's persistent cache.
    if is_native and binding.can_call_native(ctx):
        before, _, after = problem.message.partition("{}")
        return library.call("check", ctx, found, before=before, after=after)
    return _lower_in_jax(ctx, found, problem=problem, **params)


_check.def_impl(lambda found, problem, **_: _raise_if_found(problem, jax.device_get(found)))
_check.def_abstract_eval(_abstract)
ad.primitive_jvps[_check] = _jvp
batching.primitive_batchers[_check] = _batch
mlir.register_lowering(_check, _lower_in_jax)
mlir.register_lowering(_check, _lower_for_cpu, platform="cpu")

_if_exported.def_impl(jnp.zeros_like)
_if_exported.def_abstract_eval(lambda flag: flag)
batching.primitive_batchers[_if_exported] = lambda flags, axes: (if_exported(*flags), axes[0])
mlir.register_lowering(_if_exported, _lower_if_exported)
