"""The primitive that works out indices from traced indices.

Its operands and results are ``int32`` with one batch axis. Most are listings, as in
``xla_listed.py``. Of a listing that does not fit its capacity, only the count is valid.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
from jax.interpreters import ad, batching, mlir

from jnpdispatch import extend

from ..coordinates import Shape
from . import binding, library, native, xla_listed


@dataclasses.dataclass(frozen=True)
class Ordering:
    """From a listing to its distinct positions in row-major order, and each entry's slot there."""

    handler = "ordering"
    shape: Shape
    capacity: int
    is_ordered: bool = False  # the entries are sorted and distinct, though perhaps with gaps

    def lengths(self, given: Sequence[int]) -> list[int]:
        return [self.capacity, self.capacity, 1, given[0]]

    def in_jax(self, *listing: Any) -> list[Any]:
        return xla_listed.order(listing, self.shape, self.capacity, self.is_ordered)


@dataclasses.dataclass(frozen=True)
class ProductPattern:
    """From two listings in row-major order to their product's."""

    handler = "product_pattern"
    shape: Shape  # as for forms.ListedPair
    capacity: int

    def lengths(self, _: Sequence[int]) -> list[int]:
        return [self.capacity, self.capacity, 1]

    def in_jax(self, *both: Any) -> list[Any]:
        return xla_listed.product_pattern(both[:3], both[3:], self.shape, self.capacity)


@dataclasses.dataclass(frozen=True)
class Owners:
    """``xla_listed.owners``, whose running sum is slow in XLA on the CPU."""

    handler = "owners"
    shape: tuple[int]

    def lengths(self, _: Sequence[int]) -> list[int]:
        return list(self.shape)

    def in_jax(self, ends: Any) -> list[Any]:
        return [xla_listed.owners(ends, *self.shape)]


Task = Ordering | ProductPattern | Owners

_pattern = jax.extend.core.Primitive("sparse_pattern")
_pattern.multiple_results = True


def find(task: Task, *indices: Any) -> tuple[Any, ...]:
    return tuple(_bind(*indices, task=task, is_native=native.is_wanted()))


def owners(ends: Any, size: int) -> Any:
    return find(Owners((size,)), ends[None])[0][0]


def _bind(*indices: Any, **params: Any) -> Any:
    if binding.is_explicitly_sharded(indices):
        return _in_jax(*binding.sharded_alike(indices), **params)
    return _pattern.bind(*binding.varying_alike(indices), **params)


def _in_jax(*indices: Any, task: Task, **_: Any) -> Any:
    return binding.by_item(task.in_jax, indices)


def _abstract(*indices: Any, task: Task, **_: Any) -> Any:
    return [binding.result_type(indices, n) for n in task.lengths([x.shape[1] for x in indices])]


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


def _lower_for_cpu(ctx: Any, *indices: Any, task: Task, is_native: bool) -> Any:
    lengths = [x.shape[1] for x in (*ctx.avals_in, *ctx.avals_out)]
    if (
        is_native
        and binding.can_call_native(ctx, binding.batch_length(ctx.avals_in) != 1)
        and (not isinstance(task, ProductPattern) or native.suits_pair(task.shape, lengths[::3]))
    ):
        return library.call(task.handler, ctx, *indices, shape=task.shape)
    return _lower_in_jax(ctx, *indices, task=task)


_pattern.def_impl(_evaluate)
_pattern.def_abstract_eval(_abstract)
ad.primitive_jvps[_pattern] = _jvp
batching.primitive_batchers[_pattern] = _batch
mlir.register_lowering(_pattern, _lower_in_jax)
mlir.register_lowering(_pattern, _lower_for_cpu, platform="cpu")
