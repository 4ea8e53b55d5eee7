"""The operators of SciPy, PyLops and lineax as maps. None of them is imported for this."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jnpdispatch._callback import call_host

from .conversion import converts
from .map import LinearMap, inexact, of_function
from .spaces import Space, Vector

_WHO = "np.lazy.aslinear"
NumPyProduct = Callable[[NDArray[numpy.inexact]], NDArray[numpy.inexact]]


def of_numpy(
    matvec: NumPyProduct, rmatvec: NumPyProduct | None, shape: tuple[int, int], dtype: DTypeLike
) -> LinearMap:
    """A map whose products a program asks of the host."""

    def on_host(product: NumPyProduct, length: int, x: jax.Array) -> jax.Array:
        like = jax.ShapeDtypeStruct((length,), x.dtype)

        def on_numpy(v: NDArray[numpy.inexact]) -> NDArray[numpy.inexact]:
            return numpy.reshape(product(v.copy()), length)

        return call_host(on_numpy, like, x, meaning=product)  # type: ignore[no-any-return]

    adjoint = rmatvec and functools.partial(on_host, rmatvec, shape[1])
    like = jax.ShapeDtypeStruct(shape[1:], dtype)
    return of_function(
        functools.partial(on_host, matvec, shape[0]), like, adjoint, _WHO, is_opaque=True
    )


def is_implemented(product: NumPyProduct, length: int, dtype: DTypeLike) -> bool:
    """SciPy's operators tell that they lack an adjoint only when it is called."""
    try:
        product(numpy.zeros(length, dtype))
    except NotImplementedError:
        return False
    return True


@converts("scipy.sparse.linalg.LinearOperator")
def _of_scipy(operator: Any, dtype: DTypeLike) -> LinearMap:
    dtype = inexact(operator.dtype or float, dtype)
    has_adjoint = is_implemented(operator.rmatvec, operator.shape[0], dtype)
    return of_numpy(
        operator.matvec, operator.rmatvec if has_adjoint else None, operator.shape, dtype
    )


@converts("pylops.LinearOperator")
def _of_pylops(operator: Any, dtype: DTypeLike) -> LinearMap:
    """It has SciPy's methods, and the shapes of its vectors."""
    if not operator.clinear:
        raise TypeError(
            f"{_WHO}: this {type(operator).__name__} of PyLops is linear only over the real "
            "numbers, so it is no matrix. Convert a complex one, and take np.real of the map."
        )
    outputs, inputs = Space.of_shape(operator.dimsd), Space.of_shape(operator.dims)
    return _of_scipy(operator, dtype)._with(outputs=outputs, inputs=inputs)


@converts("lineax.AbstractLinearOperator")
def _of_lineax(operator: Any, _: DTypeLike) -> LinearMap:
    like = operator.in_structure()

    def product(x: Vector) -> Vector:
        return operator.mv(jax.tree.map(lambda x, like: x.astype(like.dtype), x, like))

    return of_function(product, like, None, _WHO)
