"""A sparse matrix times dense vectors, with derivatives that use the tuned kernels too."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from .layout import Layout, Part

_FEWEST_COLUMNS = 4


def multiply(layout: Layout, data: jax.Array, x: jax.Array, transposed: bool) -> Any:
    """``A @ x`` or ``A.T @ x``, for values in storage order and an ``x`` of the same dtype."""
    pieces = lax.split(data, [part.size for part in layout.parts])
    product = _product if jnp.issubdtype(x.dtype, jnp.inexact) else _product.fun
    results = [
        product(part, transposed, piece, x)
        for part, piece in zip(layout.parts, pieces, strict=True)
    ]
    return functools.reduce(jnp.add, results)


def _in_tiles(f: Callable[..., Any], part: Part, temporaries: int, *matrices: jax.Array) -> Any:
    """Apply ``f`` to a few columns at a time, so that temporaries stay near the operands' size."""
    columns = matrices[0].shape[1] if matrices[0].ndim == 2 else 1
    budget = 2 * (part.size + sum(part.shape) * columns)
    tile = max(budget // max(temporaries, 1), _FEWEST_COLUMNS)
    if columns <= tile:
        return f(*matrices)
    count = -(-columns // tile)
    tile = -(-columns // count)

    def cut(x: jax.Array) -> Any:
        padded = jnp.pad(x, [(0, 0), (0, count * tile - columns)])
        return padded.reshape(len(x), count, tile).swapaxes(0, 1)

    tiles = lax.map(jax.checkpoint(lambda xs: f(*xs)), [cut(x) for x in matrices])
    return tiles.swapaxes(0, 1).reshape(-1, count * tile)[:, :columns]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _product(part: Part, transposed: bool, data: jax.Array, x: jax.Array) -> Any:
    kernel = part.backward if transposed else part.forward
    temporaries = part.size if transposed and part.gathers else part.temporaries
    return _in_tiles(functools.partial(kernel, data), part, temporaries, x)


def _product_jvp(part: Part, transposed: bool, primals: Any, tangents: Any) -> Any:
    """Each tangent is written as the transpose of a kernel, so reverse mode runs that kernel.

    Left to itself, JAX would turn each of the forward kernel's many gathers into a scatter.
    """
    (data, x), (data_dot, x_dot) = primals, tangents
    y = _product(part, transposed, data, x)

    def transpose(kernel: Callable[[Any], Any], columns: jax.Array, tangent: jax.Array) -> Any:
        like = jnp.zeros_like(y, shape=(len(y), *columns.shape[1:]))
        return jax.linear_transpose(kernel, like)(tangent)[0]

    def along_x(x_dot: jax.Array) -> Any:
        if transposed and part.gathers:
            return part.backward(data, x_dot)
        kernel = part.forward if transposed else part.backward
        return transpose(functools.partial(kernel, data), x_dot, x_dot)

    def along_data(x: jax.Array) -> Any:
        return transpose(
            lambda y: part.outer(x, y) if transposed else part.outer(y, x), x, data_dot
        )

    terms = []
    if not isinstance(x_dot, SymbolicZero):
        terms.append(_in_tiles(along_x, part, part.size * part.gathers, x_dot))
    if not isinstance(data_dot, SymbolicZero):
        terms.append(_in_tiles(along_data, part, part.size, x))
    return y, functools.reduce(jnp.add, terms)


_product.defjvp(_product_jvp, symbolic_zeros=True)
