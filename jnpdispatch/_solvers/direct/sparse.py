"""Direct solves of either sparse type. The kernel has the first turn, and the host the second."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from numpy.typing import NDArray

from jnpdispatch import extend
from jnpdispatch.containers.sparse.array import SparseArray, is_traced
from jnpdispatch.containers.sparse.assembly import Values
from jnpdispatch.containers.sparse.dynamic.array import is_dynamic
from jnpdispatch.containers.sparse.kernels import binding, host, tiers
from jnpdispatch.extend import accumulator

from .. import derivatives
from ..batches import batch_max
from . import keeping, kernel, multifrontal, on_host
from .factors import Settings
from .keeping import Keeper
from .kernel import Step
from .multifrontal import OnHost
from .on_host import Sparse

Result = TypeVar("Result")


class Factored(NamedTuple):
    """A matrix, with the kernel's factors of it if they have been made."""

    matrix: Sparse
    factors: jax.Array | None = None

    def astype(self, dtype: jnp.dtype) -> "Factored":
        """In the precision of ``dtype``. A real matrix stays real, since its factors are."""
        is_complex = jnp.issubdtype(self.matrix.dtype, jnp.complexfloating)
        wanted = dtype if is_complex else jnp.finfo(dtype).dtype
        return Factored(self.matrix.astype(wanted), self.factors)

    def completed(self, settings: Settings) -> "Factored":
        """For one matrix: with factors if the kernel serves it, and else with none."""
        matrix, factors = self
        if not (multifrontal.serves(matrix, settings) and multifrontal.is_whole(self)):
            return Factored(matrix)
        if multifrontal.fit(matrix, factors):
            return self
        return Factored(matrix, multifrontal.factorise(matrix))


def is_matrix(x: object) -> TypeGuard[Sparse]:
    """Whether it is a sparse matrix, or a batch of them."""
    return is_dynamic(x) or (isinstance(x, SparseArray) and len(x._pattern.shape) == 2)


def is_staging() -> bool:
    return not host.is_untraced() and isinstance(jax.device_put(0), jax.core.Tracer)


def unless_passed(
    found: jax.Array, passed: jax.Array, otherwise: Callable[[], jax.Array]
) -> jax.Array:
    """The kernel's result if it has passed. Under ``vmap`` too, ``otherwise`` seldom runs."""

    def mended() -> jax.Array:
        return lax.select(passed, found, otherwise())

    return lax.cond(batch_max(~passed), mended, lambda: found)  # type: ignore[no-any-return]


def _of_one(
    given: Factored, b: jax.Array, settings: Settings, keeper: Keeper | None, transposed: bool
) -> jax.Array:
    """Solve for the columns of ``b``, with a matrix of the same precision and no batch axes."""
    if not b.size:
        return b
    b = binding.varying_alike([b, *jax.tree.leaves(given)])[0]  # as the solution is, in shard_map
    matrix, factors = given.completed(settings)
    if not multifrontal.is_whole(b):
        factors = None

    def product(x: jax.Array) -> jax.Array:
        y: jax.Array = (x.T @ matrix).T if transposed else matrix @ x
        return y

    def solve(transposed: bool, b: jax.Array) -> jax.Array:
        def by_host(is_needed: jax.Array | bool = True) -> jax.Array:
            return on_host.solve(matrix.astype(b.dtype), b, settings, keeper, transposed, is_needed)

        if factors is None:
            return by_host()
        assert isinstance(matrix, SparseArray)
        step = Step.SOLVE_TRANSPOSED if transposed else Step.SOLVE
        x, passed = multifrontal.step(step, matrix, factors, b)
        return unless_passed(x, passed, lambda: by_host(~passed))

    return derivatives.implicitly(  # type: ignore[no-any-return]
        product, b, functools.partial(solve, transposed), functools.partial(solve, not transposed)
    )


def over_batch(f: Callable[..., Result], given: Factored, *dense: Values) -> Result:
    """Map a function of one matrix, and of dense ones, over leading axes that broadcast."""
    batch = jnp.broadcast_shapes(given.matrix.shape[:-2], *(x.shape[:-2] for x in dense))
    if not batch:
        return f(given, *dense)
    arrays, structure = jax.tree.flatten((given, *dense))
    arrays = [lax.broadcast_to_rank(x, len(batch) + 2) for x in arrays]

    def mapped(*arrays: jax.Array) -> Result:
        if arrays[0].ndim == 2:
            return f(*jax.tree.unflatten(structure, arrays))
        axes = [None if len(x) == 1 else 0 for x in arrays]
        items = [x[0] if len(x) == 1 else x for x in arrays]
        return jax.vmap(mapped, axes, axis_size=batch[2 - arrays[0].ndim])(*items)

    return mapped(*arrays)


@functools.lru_cache(256)
def _solved_dtype(matrix: jax.ShapeDtypeStruct, b: jax.ShapeDtypeStruct, x64: bool) -> jnp.dtype:
    return jnp.dtype(jax.eval_shape(jnp.linalg.solve, matrix, b).dtype)


def result_dtype(matrix: Sparse, b: Values) -> jnp.dtype:
    """The dtype that ``jnp.linalg.solve`` gives, or its error. Tracing it each time is slow."""
    like_b = jax.ShapeDtypeStruct(b.shape, b.dtype, weak_type=getattr(b, "weak_type", False))
    x64 = jax.config.read("jax_enable_x64")
    return _solved_dtype(jax.ShapeDtypeStruct(matrix.shape, matrix.dtype), like_b, x64)


def in_program(
    given: Factored, b: Values, settings: Settings, keeper: Keeper | None, transposed: bool = False
) -> jax.Array:
    """Solve, in code that is being traced, with the shapes and dtypes of ``jnp.linalg.solve``."""
    dtype, is_vector = result_dtype(given.matrix, b), b.ndim == 1
    b = (b[:, None] if is_vector else b).astype(accumulator(dtype))
    solve = functools.partial(_of_one, settings=settings, keeper=keeper, transposed=transposed)
    x = over_batch(solve, given.astype(b.dtype), b).astype(dtype)
    return x[..., 0] if is_vector else x


def factorised(matrix: Sparse, settings: Settings, keeper: Keeper) -> Factored:
    """The matrix with the kernel's factors. Any of the host's go to ``keeper``."""
    factors, has_factors = None, False
    if multifrontal.serves(matrix, settings) and on_host.is_concrete(matrix):
        planned = kernel.of(matrix._pattern)
        assert planned is not None
        found, has_factors = OnHost.of(planned, matrix).factorise()
        with jax.core.eval_context():
            factors = jax.device_put(found, may_alias=True)
    elif multifrontal.serves(matrix, settings) and multifrontal.is_whole(matrix):
        factors = over_batch(lambda one: one.completed(settings).factors, Factored(matrix))
    if not has_factors:
        keep_on_host(matrix, settings, keeper)
    return Factored(matrix, factors)


def keep_on_host(matrix: Sparse, settings: Settings, keeper: Keeper) -> None:
    if isinstance(matrix, SparseArray) and on_host.is_concrete(matrix):
        values = on_host.values_of(matrix, multifrontal.working_dtype(matrix.dtype))
        keeping.find(matrix._pattern, values, settings, keeper)


def placement(matrix: Sparse, b: Values) -> host.Placement | None:
    """Where the result goes, if the solve can be done at once, with no program."""
    if not (isinstance(matrix, SparseArray) and b.size and b.ndim <= 2) or matrix._batch:
        return None
    return tiers.placement([matrix._state.leaf], [b])


def at_once(
    matrix: SparseArray,
    by_kernel: tuple[OnHost, NDArray] | None,
    b: Values,
    settings: Settings,
    keeper: Keeper,
    transposed: bool = False,
) -> jax.Array:
    """Solve where there is a ``placement``, with the kernel's factors if there are any."""
    dtype, x = result_dtype(matrix, b), None
    columns = numpy.asarray(b, accumulator(dtype)).reshape(len(b), -1)
    if by_kernel is not None:
        x = by_kernel[0].solve(by_kernel[1], columns, transposed)
    if x is None:
        found = keeper.factors
        if found is None or found.dtype != columns.dtype:
            found = keeping.find(
                matrix._pattern, on_host.values_of(matrix, dtype), settings, keeper
            )
        x = found.solve(columns, transposed)
    with host.running(placement(matrix, b)):
        return host.as_result(numpy.asarray(x, dtype).reshape(b.shape))  # type: ignore[no-any-return]


class _Variant(NamedTuple):
    """What tells the programs of eager solves apart."""

    structure: jax.tree_util.PyTreeDef
    settings: Settings
    keeps_factors: bool
    transposed: bool


def _eager_program(variant: _Variant, b: jax.Array, *arrays: jax.Array) -> jax.Array:
    given = jax.tree.unflatten(variant.structure, arrays)
    keeper = Keeper() if variant.keeps_factors else None
    return in_program(given, b, variant.settings, keeper, variant.transposed)


def solve(
    given: Factored, b: Values, settings: Settings, keeper: Keeper, transposed: bool = False
) -> jax.Array:
    """Solve, eagerly or under any transform. ``keeper`` has any factors of the host's."""
    matrix, factors = given
    if isinstance(matrix, SparseArray) and placement(matrix, b) and not is_traced(factors):
        by_kernel = None
        if multifrontal.may_serve(matrix, settings) and multifrontal.fit(matrix, factors):
            planned = kernel.of(matrix._pattern)
            assert planned is not None
            by_kernel = OnHost.of(planned, matrix), numpy.asarray(factors)
        return at_once(matrix, by_kernel, b, settings, keeper, transposed)
    has_concrete_factors = keeper.factors or not (factors is None or is_traced(factors))
    if has_concrete_factors and is_staging():
        own = Keeper()  # the program may outlive the keeper
        own.factors, own.last = keeper.factors, keeper.last
        return in_program(given, b, settings, own, transposed)
    arrays, structure = jax.tree.flatten(given)
    variant = _Variant(structure, settings, keeper.factors is None, transposed)
    return extend.run_compiled(_eager_program, variant, b, *arrays, weight=4 * arrays[0].nbytes)  # type: ignore[no-any-return]
