"""A primitive for a linear function whose transpose we state, since JAX cannot derive it.

``jax.custom_vjp`` would do that at the cost of forward mode, and a linear solve needs both.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

NAME = "linear_function"
_primitive = jax.extend.core.Primitive(NAME)


class Products(Protocol):
    """A hashable function that is linear in the last axis of ``x``, and keeps its dtype."""

    @property
    def length(self) -> int:
        """That of the result's last axis."""

    @property
    def can_transpose(self) -> bool: ...
    def transposed(self) -> Products: ...
    def __call__(self, constants: Sequence[jax.Array], x: jax.Array) -> jax.Array: ...


def apply(products: Products, constants: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    """``products(constants, x)``. A direction is traced only when a program needs it."""
    result: jax.Array = _primitive.bind(x, *constants, products=products)
    return result


@dataclasses.dataclass(frozen=True)
class _Mapped:
    """Over the first axis of ``x``, and over these of the constants."""

    products: Products
    axes: tuple[int | None, ...]

    @property
    def length(self) -> int:
        return self.products.length

    @property
    def can_transpose(self) -> bool:
        return self.products.can_transpose

    def transposed(self) -> _Mapped:
        return _Mapped(self.products.transposed(), self.axes)

    def __call__(self, constants: Sequence[jax.Array], x: jax.Array) -> jax.Array:
        return jax.vmap(self.products.__call__, (self.axes, 0))(tuple(constants), x)


def _evaluate(x: jax.Array, *constants: jax.Array, products: Products) -> jax.Array:
    return products(constants, x)


def _abstract(x: jax.core.ShapedArray, *_: object, products: Products) -> jax.core.ShapedArray:
    return x.update(shape=(*x.shape[:-1], products.length), weak_type=False)  # type: ignore[no-any-return]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], products: Products
) -> tuple[jax.Array, jax.Array]:
    (x, *constants), (dx, *changes) = primals, tangents
    moving = {i: t for i, t in enumerate(changes) if not isinstance(t, ad.Zero)}
    terms = [] if isinstance(dx, ad.Zero) else [apply(products, constants, dx)]

    def of_constants(given: dict[int, jax.Array]) -> jax.Array:
        return products([given.get(i, c) for i, c in enumerate(constants)], x)

    if moving:
        terms.append(jax.jvp(of_constants, [{i: constants[i] for i in moving}], [moving])[1])
    return apply(products, constants, x), functools.reduce(jnp.add, terms)


def _transpose(
    cotangent: jax.Array, _: object, *constants: jax.Array, products: Products
) -> list[jax.Array | None]:
    is_zero = isinstance(cotangent, ad.Zero)
    found = None if is_zero else apply(products.transposed(), constants, cotangent)
    return [found, *[None] * len(constants)]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], products: Products
) -> tuple[jax.Array, int]:
    x, *constants = operands
    size = next(y.shape[axis] for y, axis in zip(operands, axes, strict=True) if axis is not None)
    x = jnp.broadcast_to(x, (size, *x.shape)) if axes[0] is None else jnp.moveaxis(x, axes[0], 0)
    return apply(_Mapped(products, tuple(axes[1:])), constants, x), 0


_lowering: Any = mlir.lower_fun(_evaluate, multiple_results=False)
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_abstract)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lowering)
