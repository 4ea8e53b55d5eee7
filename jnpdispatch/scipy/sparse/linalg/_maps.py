"""What solvers work on: any operator as a pytree, so that JAX sees all that it depends on."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy
import scipy.sparse
import scipy.sparse.linalg

from jnpdispatch import extend
from jnpdispatch.containers.block.matrix.array import BlockMatrix, assemble
from jnpdispatch.containers.sparse.array import SparseArray
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse, is_dynamic
from jnpdispatch.containers.sparse.plan.matrices import as_scipy

from .._convert import plain, staying_concrete
from ._hooks import dense
from ._operator import LinearOperator, MatrixLinearOperator, aslinearoperator, is_matrix

Product = Callable[[Any], Any]
NO_ADJOINT = "The adjoint is needed. Pass rmatvec= to the LinearOperator."
_STATIC = {"static": True}
with jax.core.eval_context():
    _UNTRACED = jax.extend.core.get_opaque_trace_state()


def in_parts(product: Product, x: Any, dtype: Any) -> Any:
    """A real operator's product, for a vector that may be complex."""
    if jnp.iscomplexobj(x) and jnp.dtype(dtype).kind != "c":
        return product(x.real.astype(dtype)) + 1j * product(x.imag.astype(dtype))
    return product(x.astype(dtype))


def on_host(forward: Product, adjoint: Product, shape: Any, given: Any, dtype: Any) -> Any:
    """SciPy's operator of ``dtype``, for products that are ``given`` vectors of another."""

    def wrapped(product: Product) -> Product:
        def times(x: Any) -> Any:
            y = numpy.asarray(in_parts(product, numpy.asarray(x).ravel(), given))
            return y.astype(numpy.result_type(dtype, y.dtype))

        return times

    return scipy.sparse.linalg.LinearOperator(
        shape, wrapped(forward), wrapped(adjoint), dtype=dtype
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Explicit:
    """A matrix: dense, or of either sparse type."""

    matrix: Any
    has_adjoint = True

    shape = property(lambda self: self.matrix.shape)
    dtype = property(lambda self: self.matrix.dtype)
    T = property(lambda self: Explicit(self.matrix.T))

    @property
    def host_dtype(self) -> Any:
        """Double precision costs little there, and SciPy's tolerances are made for it."""
        return numpy.promote_types(self.dtype, float)

    def __call__(self, x: Any) -> Any:
        if isinstance(self.matrix, jax.Array | numpy.ndarray):
            return jnp.matmul(self.matrix, x, precision="highest")
        return self.matrix @ x

    def adjoint(self, y: Any) -> Any:
        return self.T(y.conj()).conj()

    def parts(self) -> tuple[Callable[..., Any], list[Any]]:
        """Arrays for the host, and the function that makes SciPy's or NumPy's matrix of them."""
        matrix, shape = self.matrix, self.shape
        if isinstance(matrix, SparseArray):
            pattern = matrix._pattern
            return lambda values: as_scipy(pattern, values).copy(), [matrix.values]
        if not is_dynamic(matrix):
            return numpy.asarray, [matrix]

        def listed(values: Any, rows: Any, columns: Any) -> Any:
            used = rows < shape[0]
            return scipy.sparse.csr_array((values[used], (rows[used], columns[used])), shape)

        return listed, [matrix.values, *matrix.coords]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The traced products of an operator, and the arrays that they closed over."""

    constants: tuple[Any, Any]
    jaxprs: tuple[Any, Any] = dataclasses.field(metadata=_STATIC)
    shape: tuple[int, int] = dataclasses.field(metadata=_STATIC)
    dtype: Any = dataclasses.field(metadata=_STATIC)
    is_conjugated: bool = dataclasses.field(default=False, metadata=_STATIC)

    host_dtype = property(lambda self: self.dtype)
    has_adjoint = property(lambda self: self.jaxprs[1] is not None)

    @property
    def T(self) -> Program:
        constants, jaxprs, shape = self.constants[::-1], self.jaxprs[::-1], self.shape[::-1]
        return Program(constants, jaxprs, shape, self.dtype, not self.is_conjugated)

    def _product(self, which: int, x: Any) -> Any:
        if self.jaxprs[which] is None:
            raise NotImplementedError(NO_ADJOINT)
        closed = jax.extend.core.ClosedJaxpr(self.jaxprs[which], self.constants[which])
        run = jax.extend.core.jaxpr_as_fun(closed)

        def times(x: Any) -> Any:
            return run(x.conj())[0].conj() if self.is_conjugated else run(x)[0]

        return in_parts(times if x.ndim == 1 else jax.vmap(times, 1, 1), x, self.dtype)

    def __call__(self, x: Any) -> Any:
        return self._product(0, x)

    def adjoint(self, y: Any) -> Any:
        return self._product(1, y)


@dataclasses.dataclass(frozen=True, eq=False)
class Direct:
    """An operator outside every transform, whose functions are simply called."""

    operator: LinearOperator
    dtype: Any

    shape = property(lambda self: self.operator.shape)

    @property
    def host_dtype(self) -> Any:
        """Functions that are written for NumPy have double precision without x64 too."""
        is_x64 = jax.config.read("jax_enable_x64")
        return self.dtype if is_x64 else numpy.promote_types(self.dtype, float)

    def __call__(self, x: Any) -> Any:
        return self.operator.matvec(x)

    def adjoint(self, y: Any) -> Any:
        return self.operator.rmatvec(y)


Map = Any  # one of the three


def matrix_of(x: Any) -> Any:
    """The entries of a matrix, or None for an operator that only has products."""
    if isinstance(x, MatrixLinearOperator):
        x = x.A
    if not is_matrix(x):
        return None
    with staying_concrete(x):
        x = plain(assemble(x) if isinstance(x, BlockMatrix) else x)
    return None if extend.is_container(x) and not is_any_sparse(x) else x


def working_dtype(*operands: Any) -> Any:
    """The dtype of results: that of the operands, as a float of at least single precision."""
    dtypes = [getattr(x, "dtype", x) for x in operands if getattr(x, "dtype", x) is not None]
    return extend.accumulator(jnp.result_type(*map(jax.dtypes.canonicalize_dtype, dtypes), 1.0))


def operand(x: Any, who: str, is_square: bool = True) -> Any:
    """A matrix, or else a ``LinearOperator`` with a dtype."""
    found = matrix_of(x)
    if found is None:
        found = aslinearoperator(x)
        found._init_dtype()
    shape = found.shape
    if len(shape) != 2 or (is_square and shape[0] != shape[1]):
        raise ValueError(
            f"{who} expected a {'square ' * is_square}matrix, not the shape {shape}."
            + " For a batch, use jax.vmap." * (len(shape) > 2)
        )
    return found


def _traced(product: Product, length: int, dtype: Any) -> tuple[Any, Any]:
    def cast(x: Any) -> Any:
        y = jnp.asarray(dense(product(x)))
        if jnp.iscomplexobj(y) and not jnp.iscomplexobj(x):
            raise TypeError(f"A LinearOperator of {dtype} gave {y.dtype}. Give it dtype=complex.")
        return y.astype(dtype)

    closed = jax.make_jaxpr(cast)(jax.ShapeDtypeStruct((length,), dtype))
    return list(closed.consts), closed.jaxpr


def program(forward: Product, adjoint: Product, shape: Any, dtype: Any) -> Program:
    first = _traced(forward, shape[1], dtype)
    try:
        second = _traced(adjoint, shape[0], dtype)
    except NotImplementedError:
        second = None, None
    return Program((first[0], second[0]), (first[1], second[1]), shape, dtype)


def as_map(x: Any, dtype: Any) -> Map:
    """Of what ``operand`` gave, for vectors of this dtype."""
    if not isinstance(x, LinearOperator):
        with staying_concrete(x):
            return Explicit(x if x.dtype == dtype else x.astype(dtype))
    if jax.extend.core.get_opaque_trace_state() == _UNTRACED:
        return Direct(x, dtype)
    return program(x.matvec, x.rmatvec, x.shape, dtype)


def helpers(given: dict[str, Any], shape: Any, who: str) -> dict[str, Any]:
    """The operands among further square operators, such as preconditioners."""
    found = {name: operand(x, f"{who}'s {name}") for name, x in given.items() if x is not None}
    for name, x in found.items():
        if x.shape != shape:
            raise ValueError(f"{who}: {name} has the shape {x.shape}, and A has {shape}.")
    return found
