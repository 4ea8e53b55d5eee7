"""Keeping ``vmap`` from running, for a whole batch, what few of its items need.

A ``cond`` whose condition is batched runs both branches, for every item.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.extend.core
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching, mlir

Operands = TypeVar("Operands")
Results = TypeVar("Results")


# A custom_vmap would do, but its rule is new in each trace, so maps could not share a program.
_batch_max = jax.extend.core.Primitive("batch_max")
_batch_max.def_impl(lambda x: x)
_batch_max.def_abstract_eval(lambda x: x)
batching.primitive_batchers[_batch_max] = lambda xs, axes: (
    batch_max(xs[0].max(axes[0], initial=0)),
    None,
)
mlir.register_lowering(_batch_max, lambda _, x: [x])  # type: ignore[arg-type, misc]


def batch_max(x: jax.Array) -> jax.Array:
    """The greatest of a flag or a count in a whole batch. It leaves a ``cond`` a branch."""
    return _batch_max.bind(x)  # type: ignore[no-any-return]


def item_by_item(f: Callable[..., Results], are_batched: object, *operands: object) -> Results:
    """Map ``f`` over a batch in a loop, for the rule of a ``custom_vmap``.

    Args:
      f: takes one item of each operand.
      are_batched: what the rule was given, with a flag for each leaf of the operands.
      operands: pytrees whose batched leaves have the batch on their first axis.
    """
    leaves, structure = jax.tree.flatten(operands)
    flags = jax.tree.leaves(are_batched)
    batched = {i: leaf for i, leaf in enumerate(leaves) if flags[i]}

    def of_item(item: dict[int, jax.Array]) -> Results:
        return f(
            *jax.tree.unflatten(structure, [item.get(i, leaf) for i, leaf in enumerate(leaves)])
        )

    results: Results = lax.map(of_item, batched)
    return results


def when_needed(
    f: Callable[[Operands], Results], is_needed: jax.Array, operands: Operands
) -> Results:
    """``f(operands)`` if it is needed, and else zeros.

    Under ``vmap`` it runs for one item at a time, so only one item's memory is reserved for it.
    ``f`` must close over no traced value.
    """
    like = jax.eval_shape(f, operands)

    def zeros(_: Operands) -> Results:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)  # type: ignore[no-any-return]

    @jax.custom_batching.custom_vmap
    def run(is_needed: jax.Array, operands: Operands) -> Results:
        return lax.cond(is_needed, f, zeros, operands)  # type: ignore[no-any-return]

    @run.def_vmap
    def _(_: int, are_batched: Sequence[object], *arguments: object) -> tuple[Results, object]:
        return item_by_item(run, are_batched, *arguments), jax.tree.map(lambda _: True, like)

    differentiable = jax.custom_jvp(run.__call__)

    @differentiable.defjvp
    def _(
        primals: tuple[jax.Array, Operands], tangents: tuple[jax.Array, Operands]
    ) -> tuple[Results, Results]:
        # JAX cannot transpose a custom_vmap. The checkpoint keeps f's temporaries in its branch.
        plain = functools.partial(lax.cond, batch_max(primals[0]), jax.checkpoint(f), zeros)
        return jax.jvp(plain, primals[1:], tangents[1:])  # type: ignore[no-any-return]

    return differentiable(is_needed, operands)  # type: ignore[no-any-return]
