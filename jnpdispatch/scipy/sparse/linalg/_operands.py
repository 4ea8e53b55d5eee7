"""Reading a solver's arguments: as maps for our loops, or as SciPy's operands for its routines."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy
import scipy.sparse.linalg
from jax.typing import ArrayLike
from numpy.typing import NDArray

from jnpdispatch import extend
from jnpdispatch._errors import warn_at_caller
from jnpdispatch._solvers.spectra import arpack
from jnpdispatch._solvers.vectors import MOST_STEPS
from jnpdispatch.containers.linear import LinearMap, conversion, function
from jnpdispatch.containers.linear.map import inexact
from jnpdispatch.containers.linear.spaces import Space, Vector, has_blocks, result_space
from jnpdispatch.containers.sparse.array import is_traced
from jnpdispatch.containers.sparse.assembly import Values
from jnpdispatch.containers.sparse.dynamic.array import is_any_sparse
from jnpdispatch.containers.sparse.kernels.host import is_untraced
from jnpdispatch.extend import namespace as np

from .._base import involves_jax, to_scipy
from .._convert import is_matrix_of_blocks, plain
from .._dense import array_of
from .._mirror import arguments
from ._hooks import dense
from ._in_scipy import Arguments
from ._operator import LinearOperator, MatrixLinearOperator, aslinearoperator


def given(name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
    found = arguments(scipy.sparse.linalg, name, args, kwargs)
    return {key: x for key, x in found.items() if x is not None or key in ("A", "b", "atol")}


def most_steps(limit: ArrayLike | None) -> ArrayLike | None:
    """A user's limit on a loop, such as ``10**10``, within what its counter can hold."""
    return limit if limit is None or is_traced(limit) else int(min(limit, MOST_STEPS))  # type: ignore[arg-type, type-var]


def are_numpys(values: Iterable[object]) -> bool:
    """Whether no JAX value takes part. In a transform, an operator may close over traced ones."""
    values = [x.A if isinstance(x, MatrixLinearOperator) else x for x in values]
    return not involves_jax(values) and all(
        is_untraced() if isinstance(x, LinearOperator) else not conversion.is_operator(x)
        for x in values
    )


def working_dtype(*operands: Any) -> jnp.dtype:
    """The dtype of results: that of the operands, as a float of at least single precision."""
    dtypes = [getattr(x, "dtype", x) for x in operands if getattr(x, "dtype", x) is not None]
    return jnp.dtype(extend.accumulator(inexact(*dtypes)))


class Operand:
    """A matrix or an operator, as a user gave it."""

    def __init__(self, matrix: object, who: str, is_square: bool = True) -> None:
        x: Any = array_of(matrix.A if isinstance(matrix, MatrixLinearOperator) else matrix)
        if isinstance(x, LinearOperator) or not (
            hasattr(x, "ndim") or extend.is_container(x) or conversion.is_operator(x)
        ):
            x = aslinearoperator(x)
            x._init_dtype()
        elif conversion.is_operator(x):
            x = conversion.as_map(x, who)
        shape = np.shape(x) if extend.is_container(x) else x.shape
        if len(shape) != 2 or has_blocks(x) or (is_square and shape[0] != shape[1]):
            raise ValueError(
                f"{who} expected a {'square ' * is_square}matrix, not the shape {shape}."
                + " For a batch, use jax.vmap." * (len(shape) > 2)
            )
        self.given, self.who, self.shape = x, who, shape
        self.dtype = np.result_type(x) if extend.is_container(x) else x.dtype
        self._maps: dict[jnp.dtype, LinearMap] = {}

    def spaces(self) -> tuple[Space, Space]:
        """Those of results and of operands."""
        if isinstance(self.given, LinearMap) or is_matrix_of_blocks(self.given):
            return conversion.as_map(self.given, self.who)._outline[:2]
        return Space.of_shape(self.shape[0]), Space.of_shape(self.shape[1])

    def as_map(self, dtype: jnp.dtype) -> LinearMap:
        """For vectors of this dtype."""
        if dtype not in self._maps:
            found = conversion.as_map(self.given, self.who, jnp.finfo(dtype).dtype)
            self._maps[dtype] = found._with(dtype=inexact(found.dtype, dtype))
        return self._maps[dtype]

    def as_flat_map(self, dtype: jnp.dtype) -> LinearMap:
        """Without shapes of its own, so that it combines with any other operand."""
        found = self.as_map(dtype)
        return conversion.flat(found._part, found.dtype)

    @property
    def is_concrete(self) -> bool:
        """Inside a transform, any function may close over traced values."""
        return (
            is_untraced() if isinstance(self.given, LinearOperator) else not is_traced(self.given)
        )

    def needs_numpy(self, dtype: jnp.dtype) -> bool:
        return isinstance(self.given, LinearOperator) and function.calls_host(self.as_map(dtype))

    def on_host(self, dtype: jnp.dtype) -> Any:
        """A matrix or an operator that SciPy takes."""
        x = self.given
        if not involves_jax([x]):
            return x
        if is_any_sparse(x) or isinstance(x, jax.Array):
            build, arrays = arpack.parcel(plain(x))
            matrix = build(*map(numpy.asarray, arrays))
            return matrix.astype(dtype if self.dtype.kind == "c" else jnp.finfo(dtype).dtype)
        products = aslinearoperator(self.as_map(dtype))
        return LinearOperator(self.shape, products.matvec, products.rmatvec, dtype=products.dtype)


def on_host(given: Arguments, dtype: jnp.dtype) -> Arguments:
    """Concrete arguments as SciPy's routine takes them."""

    def moved(x: object) -> object:
        if isinstance(x, Operand):
            return x.on_host(dtype)
        return to_scipy(x, "")[()] if isinstance(x, jax.Array) else x

    return {key: moved(x) for key, x in given.items()}


def helpers(given: Arguments, names: tuple[str, ...], a: Operand) -> dict[str, Operand]:
    """Take further square operands, such as preconditioners, out of the arguments."""
    found = {n: Operand(given.pop(n), f"{a.who}'s {n}") for n in names if n in given}
    for name, x in found.items():
        if x.shape != a.shape:
            raise ValueError(f"{a.who}: {name} has the shape {x.shape}, and A has {a.shape}.")
    return found


def runs_in_scipy(
    a: Operand,
    others: dict[str, Operand],
    values: object,
    dtype: jnp.dtype,
    has_numpy_option: bool = False,
) -> bool:
    """Whether a problem with JAX values is concrete, and an option or a function needs NumPy."""
    operands = a, *others.values()
    if is_traced(values) or not all(x.is_concrete for x in operands):
        return False
    return has_numpy_option or any(x.needs_numpy(dtype) for x in operands)


def flat_vector(x: Vector, space: Space, who: str, name: str) -> Values:
    """NumPy's stays so."""
    x = x if has_blocks(x) or (not space.is_array and space.holds(x, who)) else dense(x)
    if isinstance(x, numpy.ndarray | jax.Array):
        if x.shape in ((space.size,), (space.size, 1)) or space.holds(x, who):
            return x if x.ndim == 1 else x.ravel()
    elif result_space(space, space, x, who):
        return space.flat(x, who)
    raise ValueError(
        f"{who}: {name} has the shape {Space.of(x)}, and A needs {space}. For several vectors, "
        "use jax.vmap."
    )


def shaped_solution(x: jax.Array, a: Operand, b: Vector, x0: Vector = None) -> Vector:
    """In the shape that ``A`` takes if ``b`` has that of its results, or else in their blocks."""
    outputs, inputs = a.spaces()
    if has_blocks(x0):
        return (result_space(inputs, inputs, x0, a.who) or inputs).shaped(x, x0)
    is_shaped = has_blocks(b) or not (outputs.is_flat and inputs.is_flat)
    space = is_shaped and result_space(
        outputs, inputs, numpy.asarray(b) if type(b) is list else b, a.who
    )
    return space.shaped(x, b) if space else x


def as_results(found: object, dtype: jnp.dtype) -> Any:
    """The arrays among SciPy's results as JAX's, in the precision of ``dtype``."""

    def moved(x: NDArray) -> object:
        wanted = jnp.result_type(dtype, 1j) if numpy.iscomplexobj(x) else jnp.finfo(dtype).dtype
        return jax.device_put(x.astype(wanted)) if numpy.ndim(x) else x

    with jax.core.eval_context():
        return jax.tree.map(moved, found)


def check_tolerance(who: str, tolerance: Any, dtype: jnp.dtype) -> None:
    precision = jnp.finfo(dtype)
    if precision.bits < 64 and not is_traced(tolerance) and 0 < tolerance < precision.eps:
        warn_at_caller(
            RuntimeWarning(
                f"{who}: a result in {dtype} cannot meet a tolerance of {tolerance:g}. "
                'Call jax.config.update("jax_enable_x64", True) first, and use float64.'
            )
        )
