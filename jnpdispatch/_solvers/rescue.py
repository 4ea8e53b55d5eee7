"""What answers when a route's own method has failed. It is chosen by size, while tracing.

A small matrix is made dense and factorised. A large one gets one loop, and NaN if that fails too.
Neither runs unless it is needed, and under ``vmap`` it runs for one matrix at a time.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jnpdispatch.containers.linear.conversion import flat
from jnpdispatch.containers.linear.convolution import Convolving
from jnpdispatch.containers.linear.function import Function
from jnpdispatch.containers.linear.parts import STATIC, Part

from . import meshes
from .batches import item_by_item, when_needed
from .direct import dense, determinants
from .direct.determinants import Slogdet
from .inverses import stored
from .iterative import precision
from .iterative.precision import Attempt, Loops
from .iterative.square import default_steps
from .meshes import whole
from .vectors import is_finite, nan_unless

DENSE_UP_TO = 2048  # rows
_USUAL_DEPTH, _MOST_DEPTH = 16, 200  # directions that the loop keeps
_ELEMENTS_AT_WORK, _ELEMENTS_IN_RESERVE = 2**21, 2**19  # of those directions


def is_small(matrix: Part) -> bool:
    return matrix.shape[0] <= DENSE_UP_TO


def working_depth(size: int) -> int:
    """The depth for a loop that is likely to run, which is more where that takes little memory."""
    return int(numpy.clip(_ELEMENTS_AT_WORK // max(size, 1), _USUAL_DEPTH, _MOST_DEPTH))


def reserve_depth(size: int) -> int:
    """For a formula that seldom fails. XLA reserves a loop's memory even if it never runs."""
    return int(numpy.clip(_ELEMENTS_IN_RESERVE // max(size, 1), 1, _MOST_DEPTH))


def densified(matrix: Part, dtype: DTypeLike) -> jax.Array:
    """The dense form of a small matrix, in little more memory than its own."""
    size = matrix.shape[0]

    def is_by_fft(part: object) -> bool:
        return isinstance(part, Convolving) and part.is_by_fft

    def is_modest(part: Part) -> bool:
        return max(part.shape) <= 3 * size and not isinstance(part, Function)

    if any(map(is_by_fft, matrix.within())) and all(map(is_modest, matrix.within())):
        # The FFT would put its rounding errors in place of small elements, and of zeros.
        def exact(part: Part) -> Part:
            return stored(part.dense(dtype)) if is_by_fft(part) else part

        return jax.tree.map(exact, matrix, is_leaf=is_by_fft).dense(dtype).astype(dtype)  # type: ignore[no-any-return]

    def column(i: jax.Array) -> jax.Array:
        return whole(matrix.times((jnp.arange(size) == i).astype(dtype)).astype(dtype))

    return lax.map(column, jnp.arange(size)).T  # type: ignore[no-any-return]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class System:
    """What the rescue of a solve has to go by. Only a large matrix needs more than ``matrix``."""

    matrix: Part
    depth: int = dataclasses.field(default=0, metadata=STATIC)  # of the loop
    guess: Part | None = None  # a preconditioner
    row_sizes: jax.Array | None = None
    rtol: ArrayLike | None = None  # if less than full precision is enough


def _by_loop(system: System, b: jax.Array, first: Attempt) -> jax.Array:
    def run() -> jax.Array:
        a = flat(system.matrix, b.dtype)._times
        guess = None if system.guess is None else flat(system.guess, b.dtype)._times
        loops = Loops(default_steps(len(b)), system.depth)
        found = precision.solve(a, b, loops, guess, system.row_sizes, system.rtol)
        return nan_unless(found.is_solved, found.x)

    return meshes.cond(first.is_solved, lambda: first.x, run)  # type: ignore[no-any-return]


@jax.custom_batching.custom_vmap
def _rescued(system: System, sides: jax.Array, first: Attempt) -> jax.Array:
    """For one matrix, and a right-hand side in each row of ``sides``."""

    def by_factors() -> jax.Array:
        found = dense.refined_solve(densified(system.matrix, sides.dtype), whole(sides))
        return jnp.where(first.is_solved[:, None], first.x, found)

    if is_small(system.matrix):
        return meshes.cond(first.is_solved.all(), lambda: first.x, by_factors)  # type: ignore[no-any-return]
    if len(sides) == 1:
        return _by_loop(system, sides[0], Attempt(first.x[0], first.is_solved[0]))[None]
    return lax.map(lambda row: _by_loop(system, *row), (sides, first))  # type: ignore[no-any-return]


@_rescued.def_vmap
def _rescued_batch(
    size: int, are_batched: Sequence[object], system: System, *vectors: jax.Array | Attempt
) -> tuple[jax.Array, bool]:
    if any(jax.tree.leaves(are_batched[0])):
        return item_by_item(_rescued, are_batched, system, *vectors), True

    # One matrix serves the whole batch, so it is factorised once.
    def as_rows(x: jax.Array, is_batched: bool) -> jax.Array:
        return lax.collapse(x if is_batched else lax.broadcast(x, (size,)), 0, 2)

    x = _rescued(system, *jax.tree.map(as_rows, vectors, tuple(are_batched[1:])))
    return x.reshape(size, len(x) // max(size, 1), x.shape[1]), True


def of_solve(system: System, b: jax.Array, first: Attempt) -> jax.Array:
    """The solution of a first attempt if it succeeded, and else the rescue's. It may be NaN."""
    is_hopeless = ~is_finite(b)
    x = nan_unless(~is_hopeless, first.x)
    first = Attempt(x[None], (first.is_solved | is_hopeless)[None])
    return _rescued(system, b[None], first)[0]  # type: ignore[no-any-return]


def of_eigenvalues(
    matrix: Part, dtype: DTypeLike, values: jax.Array, is_sound: jax.Array
) -> jax.Array:
    """The eigenvalues that a formula gave if they are sound, and else the dense matrix's."""
    if not is_small(matrix):
        return nan_unless(is_sound, values)
    by_dense = when_needed(lambda a: jnp.linalg.eigvalsh(densified(a, dtype)), ~is_sound, matrix)
    return jnp.where(is_sound, values, by_dense)


def _dense_change(
    f: Callable[[Part], jax.Array], is_needed: jax.Array, matrix: Part, tangent: Part
) -> jax.Array:
    """The derivative of a number ``f(matrix)`` if it is needed, and else zero.

    It goes through the gradient, which is small. So no dense matrix outlives the branch.
    """
    leaves, structure = jax.tree.flatten(matrix)
    moving = [i for i, x in enumerate(leaves) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)]

    def gradients(leaves: list[jax.Array]) -> list[list[jax.Array]]:
        def of_moving(given: list[jax.Array]) -> jax.Array:
            changed = dict(zip(moving, given, strict=True))
            return f(
                jax.tree.unflatten(structure, [changed.get(i, x) for i, x in enumerate(leaves)])
            )

        value, pull = jax.vjp(of_moving, [leaves[i] for i in moving])
        seeds = (1, -1j) if jnp.iscomplexobj(value) else (1,)  # for the real and imaginary parts
        return [pull(jnp.asarray(seed, value.dtype))[0] for seed in seeds]

    changes = [jax.tree.leaves(tangent)[i] for i in moving]
    real, *imaginary = (
        sum(((s * c).real.sum() for s, c in zip(slopes, changes, strict=True)), jnp.zeros(()))
        for slopes in when_needed(gradients, is_needed, leaves)
    )
    return real + 1j * imaginary[0] if imaginary else real


def _linearised(
    formula: Callable[[Part], Slogdet], matrix: Part, tangent: Part
) -> tuple[Slogdet, Slogdet, jax.Array]:
    """A formula's value, its derivative or else zero, and whether the value is finite.

    The tangent is masked on both sides, so that a formula's NaN stays out of reverse mode too.
    """
    found, push = jax.linearize(formula, matrix)
    is_regular = jnp.isfinite(found.logabsdet)

    def masked(x: jax.Array) -> jax.Array:
        return x if x.dtype == jax.dtypes.float0 else jnp.where(is_regular, x, 0)

    return found, jax.tree.map(masked, push(jax.tree.map(masked, tangent))), is_regular


def slogdet(formula: Callable[[Part], Slogdet], matrix: Part, dtype: DTypeLike) -> Slogdet:
    """``formula(matrix)``, which is NaN where it cannot vouch for its value, or else the rescue's.

    ``formula`` must close over no traced value.
    """
    if not is_small(matrix):
        return formula(matrix)

    def by_factors(matrix: Part) -> Slogdet:
        return dense.slogdet(densified(matrix, dtype))

    def logarithm(matrix: Part) -> jax.Array:
        sign, logabsdet = by_factors(matrix)
        return logabsdet + jnp.log(sign) if jnp.iscomplexobj(sign) else logabsdet

    def or_dense(found: Slogdet, matrix: Part) -> Slogdet:
        is_needed = jnp.isnan(found.logabsdet)
        pairs = zip(when_needed(by_factors, is_needed, matrix), found, strict=True)
        return Slogdet(*(jnp.where(is_needed, rescued, own) for rescued, own in pairs))

    @jax.custom_jvp
    def run(matrix: Part) -> Slogdet:
        return or_dense(formula(matrix), matrix)

    @run.defjvp
    def _(primals: tuple[Part], tangents: tuple[Part]) -> tuple[Slogdet, Slogdet]:
        found, change, is_regular = _linearised(formula, *primals, *tangents)
        found = or_dense(found, *primals)
        of_logarithm = _dense_change(logarithm, ~is_regular, *primals, *tangents)
        by_dense = determinants.moved(found, of_logarithm)
        return found, jax.tree.map(lambda x, y: x + y.astype(x.dtype), change, by_dense)

    return run(matrix)


def det(formula: Callable[[Part], Slogdet], matrix: Part, dtype: DTypeLike) -> jax.Array:
    """The determinant by a formula for its logarithm, which has no derivative where it is zero."""
    if not is_small(matrix):
        return formula(matrix).determinant()

    def by_factors(matrix: Part) -> jax.Array:
        return dense.det(densified(matrix, dtype))

    @jax.custom_jvp
    def run(matrix: Part) -> jax.Array:
        return formula(matrix).determinant()

    @run.defjvp
    def _(primals: tuple[Part], tangents: tuple[Part]) -> tuple[jax.Array, jax.Array]:
        found, change, is_regular = _linearised(formula, *primals, *tangents)
        value = found.determinant()
        by_formula = value * (change.logabsdet + change.sign * found.sign.conj())
        by_dense = _dense_change(by_factors, ~is_regular, *primals, *tangents)
        return value, (by_formula + by_dense).astype(value.dtype)

    return run(matrix)
