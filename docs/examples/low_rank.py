"""A low-rank matrix: a storage type with four rules. Lifting gives it many more functions."""

from dataclasses import dataclass

import jax

import jnpdispatch as np
from jnpdispatch import extend


@extend.container(layer="storage", materialize=lambda w: w.left @ w.right)
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LowRank(extend.Operators):
    left: jax.Array
    right: jax.Array


@np.matmul.register(LowRank, extend.Dense, note="multiplies by one factor after the other.")
def apply(w, x, **options):
    if w.ndim != 2:
        return NotImplemented
    return np.matmul(w.left, np.matmul(w.right, x, **options), **options)


@extend.rule(LowRank, np.transpose)
def transpose(call):
    w, axes = call.operands[0], call.options.axes
    if w.ndim != 2 or (axes is not None and tuple(axes) != (1, 0)):
        return NotImplemented
    return LowRank(w.right.T, w.left.T)


@extend.rule(LowRank, np.sum)
def total(call):
    w = call.operands[0]
    if w.ndim != 2 or not call.uses_only("axis"):
        return NotImplemented
    axes = call.options.all_axes(2)
    left = w.left.sum(0) if 0 in axes else w.left
    right = w.right.sum(1) if 1 in axes else w.right
    return left @ right


@extend.rule(LowRank, np.multiply, note="stays factored if it is scaled.")
def scale(call):
    a, b = call.operands
    w, factor = (a, b) if isinstance(a, LowRank) else (b, a)
    return NotImplemented if np.ndim(factor) else LowRank(w.left * factor, w.right)
