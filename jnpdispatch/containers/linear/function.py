"""The part that is a traced function, with its adjoint given or derived."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jnpdispatch import _varying
from jnpdispatch._jaxpr import Closure, close

from . import opaque
from .parts import STATIC, Held, Part, by_columns, pulled_back

Linear = Callable[[jax.Array], jax.Array]
NO_ADJOINT = (
    "This needs the adjoint of a linear map, and JAX cannot derive it, since the function has a "
    "while loop, a callback or NumPy code. Pass adjoint= to np.LinearMap, or rmatvec= to the "
    "LinearOperator."
)


def _extended(f: Closure, constants: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    """A function of real vectors takes a complex one in two halves."""
    dtype = f.operand.dtype
    if jnp.iscomplexobj(x) and not jnp.issubdtype(dtype, jnp.complexfloating):
        y = f(constants, x.real.astype(dtype)) + 1j * f(constants, x.imag.astype(dtype))
    else:
        y = f(constants, x.astype(dtype))
    return y.astype(jnp.result_type(x, y))


@dataclasses.dataclass(frozen=True)
class Products:
    """The product with one vector, from either side. Its dtype can hold the result."""

    forward: Closure
    adjoint: Closure | None
    is_differentiable: bool
    is_transposed: bool = False

    @property
    def length(self) -> int:
        return int((self.forward.operand if self.is_transposed else self.forward.result).size)

    @property
    def can_transpose(self) -> bool:
        if self.is_transposed or self.adjoint is not None:
            return True
        inner = (
            x.params["products"] for x in self.forward.equations if x.primitive.name == opaque.NAME
        )
        return self.is_differentiable and all(x.can_transpose for x in inner)

    def transposed(self) -> Products:
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def __call__(self, constants: Sequence[jax.Array], x: jax.Array) -> jax.Array:
        forward = functools.partial(_extended, self.forward, constants)
        if not self.is_transposed:
            return forward(x)
        if self.adjoint is None:
            if not self.is_differentiable:
                raise NotImplementedError(NO_ADJOINT)
            return pulled_back(forward, x, self.length)
        adjoint = functools.partial(_extended, self.adjoint, constants)
        if jnp.iscomplexobj(self.forward.result) and not jnp.iscomplexobj(self.adjoint.result):
            # It gives only the real part, as suits a function of real vectors.
            return adjoint(x.conj()) + 1j * adjoint(1j * x.conj())
        return adjoint(x.conj()).conj()


class Function(Part):
    constants: list[jax.Array]
    products: Products = dataclasses.field(metadata=STATIC)

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.result_type(self.products.forward.operand, self.products.forward.result)

    def times(self, x: jax.Array) -> jax.Array:
        products, x = self.products, _varying.like(x, self.products.forward.program.in_avals)
        is_given = products.is_transposed and products.adjoint is not None
        has_rules = products.is_differentiable and not is_given
        if has_rules and "custom_vjp_call" not in products.forward.primitives:
            return by_columns(functools.partial(products, self.constants), x)
        return by_columns(functools.partial(opaque.apply, products, self.constants), x)

    def transposed(self) -> Part:
        return self.flipped(products=self.products.transposed())

    def can_transpose(self) -> bool:
        return self.products.can_transpose

    def held(self) -> Sequence[Held]:
        shapes = (x.shape for x in self.products.forward.constants)
        return list(zip(self.constants, shapes, strict=True))


def _is_differentiable(f: Closure, constants: Sequence[jax.Array]) -> bool:
    def backwards(constants: Sequence[jax.Array], x: jax.Array) -> object:
        y, pull = jax.vjp(functools.partial(f, constants), x)
        return pull(y)

    try:
        jax.make_jaxpr(backwards)(constants, f.operand)
    except (ValueError, NotImplementedError):  # JAX's two ways to say that it has no rule
        return False
    return True


def trace(
    f: Linear, adjoint: Linear | None, length: int, dtype: DTypeLike, is_opaque: bool
) -> Function:
    """Of functions of flat vectors. ``adjoint`` is traced for the results of ``f``.

    JAX is not asked to differentiate an opaque one.
    """

    def inexact(g: Linear) -> Linear:
        return lambda x: (y := g(x)).astype(jnp.result_type(y, jnp.finfo(x.dtype).dtype))

    like = jax.ShapeDtypeStruct((length,), dtype)
    forward = jax.jit(inexact(f))  # so that it is traced once
    result = jax.eval_shape(forward, like)
    result = jax.ShapeDtypeStruct(result.shape, jnp.result_type(result, like))
    others = [] if adjoint is None else [(inexact(adjoint), result)]
    (closure, *given), constants = close((forward, like), *others)
    is_differentiable = not is_opaque and _is_differentiable(closure, constants)
    products = Products(closure, next(iter(given), None), is_differentiable)
    return Function((result.size, length), constants, products)


def _functions(tree: object) -> list[Function]:
    leaves = jax.tree.leaves(tree, lambda x: isinstance(x, Function))
    return [x for x in leaves if isinstance(x, Function)]


def calls_host(tree: object) -> bool:
    """Whether a part is a function that JAX cannot see into, as one that is written in NumPy."""
    unseen = {"pure_callback", opaque.NAME}
    return any(x.products.forward.primitives & unseen for x in _functions(tree))
