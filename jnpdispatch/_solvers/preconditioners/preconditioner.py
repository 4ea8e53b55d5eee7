"""Preconditioners, which our kernels apply."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy
from jax import lax
from jax.typing import DTypeLike

from jnpdispatch import extend
from jnpdispatch.containers.linear import LinearMap, conversion, parts
from jnpdispatch.containers.linear.map import compiled, inexact
from jnpdispatch.containers.linear.parts import Matrix
from jnpdispatch.containers.linear.probing import probe
from jnpdispatch.containers.linear.spaces import Vector
from jnpdispatch.containers.sparse.array import (
    SparseArray,
    is_traced,
    staying_concrete,
    to_scipy_coo,
)
from jnpdispatch.containers.sparse.assembly import Values
from jnpdispatch.containers.sparse.construct import asarray
from jnpdispatch.containers.sparse.coordinates import locate
from jnpdispatch.containers.sparse.dynamic.array import has_traced_indices
from jnpdispatch.containers.sparse.sharded import ShardedMatrix, shard
from jnpdispatch.extend import namespace as np

from ..direct.solver import with_entries
from ..meshes import staying_split
from ..vectors import module_of
from . import multigrid
from .multigrid import CHEBYSHEV, WHO, Steps

_MOST_DENSE = 2000  # rows of the coarsest level; past that, it is only smoothed
_LEAST_SPLIT = 2000  # rows of a coarse level of a sharded matrix. Every device holds a smaller one.
_POWER_STEPS = 24  # which find a spectral radius to within a few percent, from below


class _Level(NamedTuple):
    matrix: SparseArray | ShardedMatrix
    scales: jax.Array  # the inverse diagonal, over the spectral radius that it leaves
    restriction: SparseArray | ShardedMatrix | None
    prolongation: SparseArray | ShardedMatrix | None


def _smooth(level: _Level, steps: Steps, b: jax.Array, x: jax.Array | None = None) -> jax.Array:
    for step in steps:
        scales = float(step) * level.scales[:, None]
        x = scales * b if x is None else x + scales * (b - level.matrix @ x)
    return jnp.zeros_like(b) if x is None else x


def _cycle(m: Preconditioner, b: jax.Array, depth: int = 0) -> jax.Array:
    """One V-cycle for the columns of ``b``. It is symmetric if the matrix is."""
    if depth == len(m._levels):
        if m._inverse.ndim == 1:
            return m._inverse[:, None] * b  # type: ignore[no-any-return]
        return jnp.matmul(m._inverse, b, precision="highest")
    level, (before, after) = m._levels[depth], m._steps
    x = _smooth(level, before, b)
    if level.restriction is not None:
        x += level.prolongation @ _cycle(m, level.restriction @ (b - level.matrix @ x), depth + 1)
    return _smooth(level, after, b, x)


def _apply(m: Preconditioner, b: jax.Array) -> jax.Array:
    return _cycle(m, b[:, None] if b.ndim == 1 else b).reshape(b.shape)


class Preconditioner(conversion.Convertible):
    """An approximate inverse, and a pytree. Call it on a vector, or on a matrix's columns."""

    _steps = CHEBYSHEV, CHEBYSHEV  # older pickles hold none

    def __init__(
        self,
        levels: Sequence[_Level],
        inverse: jax.Array | None,
        steps: tuple[Steps, Steps] = _steps,
    ) -> None:
        self._restore(steps, (tuple(levels), inverse))

    def _restore(self, steps: tuple[Steps, Steps], children: Sequence[Matrix]) -> None:
        (self._levels, self._inverse), self._steps = children, steps

    @property
    def _finest(self) -> Matrix:
        return self._levels[0].scales if self._levels else self._inverse

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self._finest),) * 2

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(self._finest.dtype)

    def __call__(self, b: Vector) -> Vector:
        flat = extend.values_of(b, "A preconditioner")
        if flat.shape[:1] != self.shape[:1] or flat.ndim > 2:
            raise ValueError(
                f"A preconditioner of the shape {self.shape} cannot take the shape {flat.shape}."
            )
        x = np.reshape(staying_split(self.shape, _apply, self, flat), np.shape(b))
        return x if isinstance(x, jax.Array) else np.broadcast_arrays(x, b)[0]  # with b's names

    def refresh(self, matrix: Matrix) -> Preconditioner:
        """The preconditioner for other values, which may be traced, with this pytree structure.

        Multigrid keeps its transfers between levels, and finds all else anew. So the matrix must
        have the same pattern, and after a large change a new preconditioner may be better.
        """
        who, is_jacobi = "Preconditioner.refresh", not self._levels and self._inverse.ndim == 1
        matrix = _square(matrix, who)
        if np.shape(matrix) != self.shape or not np.can_cast(
            np.result_type(matrix), self.dtype, "same_kind"
        ):
            raise ValueError(
                f"{who}: this one is for {self.dtype} and the shape {self.shape}, not for "
                f"{np.result_type(matrix)} and {np.shape(matrix)}. Use {WHO}."
            )
        if is_jacobi:
            return Preconditioner((), _inverse_diagonal(matrix, self.dtype, who))
        if has_traced_indices(matrix):
            raise extend.DispatchError(
                f"{who}: multigrid needs a fixed pattern, and a DynamicArray's is traced. Use a "
                "SparseArray, or 'jacobi'."
            )
        with staying_concrete(matrix):
            matrix = asarray(with_entries(matrix, who), self.dtype)
        if self._levels and not _lies_on(matrix, _whole(self._levels[0].matrix)):
            raise ValueError(f"{who}: {matrix!r} has entries outside the first pattern. Use {WHO}.")
        return compiled(_refreshed, self, matrix)

    def matvec(self, b: Vector) -> Vector:
        """``self(b)``, as a NumPy array for one: SciPy's own solvers write to what they get."""
        return numpy.array(self(b)) if isinstance(b, numpy.ndarray) else self(b)

    def __repr__(self) -> str:
        return f"Preconditioner(shape={self.shape}, levels={len(self._levels) + 1})"


def _square(matrix: Matrix, who: str) -> Matrix:
    with staying_concrete(matrix):
        matrix = (
            conversion.as_map(matrix, who) if conversion.is_operator(matrix) else np.asarray(matrix)
        )
    if len(shape := np.shape(matrix)) != 2 or shape[0] != shape[1]:
        raise ValueError(f"{who} takes a square matrix, not the shape {shape}.")
    return matrix


def _check_diagonal(diagonal: Values, others: Values | int, who: str) -> None:
    xp = module_of(diagonal)
    if not (xp.isfinite(diagonal).all() and numpy.isfinite(others).all()):
        raise ValueError(f"{who}: the matrix has values that are not finite. Check its assembly.")
    if not diagonal.all():
        raise ValueError(
            f"{who}: the diagonal is zero in row {xp.argmin(diagonal != 0)}. For a saddle "
            "point, precondition each block, or use np.sparse.factorize."
        )


def _inverse_diagonal(matrix: Matrix, dtype: DTypeLike, who: str) -> jax.Array:
    with staying_concrete(matrix):
        diagonal = np.to_dense(np.diagonal(matrix)).astype(dtype)
        if not is_traced(diagonal):
            is_local = getattr(diagonal, "is_fully_addressable", True)
            _check_diagonal(numpy.asarray(diagonal) if is_local else diagonal, 0, who)
        return 1 / diagonal  # type: ignore[no-any-return]


def _pseudoinverse(dense: Values, dtype: DTypeLike, xp: ModuleType) -> jax.Array:
    """Of the matrix scaled to a unit diagonal, or a row with a penalty would hide all others."""
    roots = xp.sqrt(abs(dense.diagonal()))
    roots = xp.where(roots == 0, 1, roots)
    scaled, least = dense / roots / roots[:, None], 10 * float(jnp.finfo(dtype).eps)
    return (xp.linalg.pinv(scaled, rtol=least) / roots / roots[:, None]).astype(dtype)  # type: ignore[no-any-return]


def _lies_on(matrix: SparseArray, like: SparseArray) -> bool:
    own, other = matrix._pattern, like._pattern
    return own.equals(other) or bool((locate(own.keys, other.keys) >= 0).all())


def _on_pattern(matrix: SparseArray, like: SparseArray) -> SparseArray:
    if matrix._pattern.equals(like._pattern):
        return matrix
    return like.with_values(
        jnp.append(matrix.values, 0)[locate(like._pattern.keys, matrix._pattern.keys)]
    )


def _traced_scales(matrix: SparseArray) -> jax.Array:
    diagonal = np.to_dense(np.diagonal(matrix))
    inverse = jnp.where(diagonal == 0, 0, 1 / diagonal)
    roots = jnp.sqrt(abs(inverse))  # so that it is Hermitian if the matrix is

    def step(x: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        size = jnp.linalg.norm(y := jnp.sign(inverse) * roots * (matrix @ (roots * x)))
        return y / size, size

    radii = lax.scan(step, probe(len(inverse), inverse.dtype), length=_POWER_STEPS)[1]
    return inverse / (1.02 * radii[-1])  # type: ignore[no-any-return]


def _whole(matrix: SparseArray | ShardedMatrix) -> SparseArray:
    with staying_concrete(matrix):
        return asarray(matrix)


def _refreshed(old: Preconditioner, matrix: SparseArray) -> Preconditioner:
    """Each device finds the whole of a split level's values, and keeps its share."""
    levels = []
    for level in old._levels:
        matrix = _on_pattern(matrix, _whole(level.matrix))
        new = level._replace(matrix=matrix, scales=_traced_scales(matrix))
        if isinstance(level.matrix, ShardedMatrix):
            split = level.matrix.with_values(matrix.values)
            new = new._replace(matrix=split, scales=split._split.by_rows(new.scales))
        levels.append(new)
        if level.restriction is None or level.prolongation is None:
            return Preconditioner(levels, None, old._steps)
        matrix = _whole(level.restriction) @ (matrix @ _whole(level.prolongation))
    return Preconditioner(levels, _pseudoinverse(np.to_dense(matrix), old.dtype, jnp), old._steps)


def _on_one_device(level: multigrid.Level, dtype: DTypeLike) -> _Level:
    matrix, scales, *transfers = level
    assert scales is not None
    down, up = (x if x is None else asarray(x, dtype) for x in transfers)
    return _Level(asarray(matrix, dtype), jax.device_put(scales.astype(dtype)), down, up)


def _split_like(like: ShardedMatrix, level: _Level) -> _Level:
    plan = like._static.plan
    matrix = shard(level.matrix, plan.mesh, plan.axis)
    down, up = (x if x is None else shard(x, plan.mesh, plan.axis) for x in level[2:])
    scales = numpy.asarray(level.scales)
    is_even = len(scales) % len(plan.counts) == 0
    sharding = plan.sharding if is_even else jax.NamedSharding(plan.mesh, jax.P())
    split = jax.make_array_from_callback(scales.shape, sharding, scales.__getitem__)
    return _Level(matrix, split, down, up)


def _multigrid(matrix: Matrix, dtype: DTypeLike, options: multigrid.Keywords) -> Preconditioner:
    rows, columns = getattr(matrix, "blocksize", (1, 1))
    on_host = to_scipy_coo(asarray(with_entries(matrix, WHO)), WHO).tocsr()
    on_host = on_host.astype(numpy.promote_types(dtype, float))
    _check_diagonal(on_host.diagonal(), on_host.data, WHO)
    found, steps = multigrid.hierarchy(on_host, rows if rows == columns else 1, options)
    if isinstance(matrix, ShardedMatrix):
        found = multigrid.in_equal_runs(found, len(matrix._static.plan.counts), _LEAST_SPLIT)
    *finer, last = found
    inverse = None
    if last.matrix.shape[0] > _MOST_DENSE:
        finer.append(last._replace(scales=multigrid.scales(last.matrix)))
    else:
        inverse = jax.device_put(_pseudoinverse(last.matrix.toarray(), dtype, numpy))
    levels = [_on_one_device(level, dtype) for level in finer]
    if isinstance(matrix, ShardedMatrix):
        levels = [
            _split_like(matrix, x) if not depth or len(x.scales) > _LEAST_SPLIT else x
            for depth, x in enumerate(levels)
        ]
    return Preconditioner(levels, inverse, steps)


def preconditioner(matrix: Matrix, kind: str, **options: object) -> Preconditioner:
    """An approximate inverse of a square matrix, for ``M=`` of a solver.

    It works under ``jit``, and ``M.refresh(A)`` gives the one for other values.

    Args:
      matrix: of any type. For multigrid its values must be concrete. A BSR matrix's blocks are
        taken to be the unknowns of one node, as in elasticity.
      kind: ``"jacobi"`` for the inverse diagonal, or ``"amg"`` for a V-cycle of algebraic
        multigrid, which needs the ``amg`` extra.
      options: for PyAMG's ``smoothed_aggregation_solver``, such as the near null space ``B``. One
        that our cycle cannot honour is an error.

    Returns:
      A pytree that can be called on a vector.

    Raises:
      ValueError: if there is no such kind.
      TypeError: if ``"jacobi"`` gets options.
      DispatchError: if ``"amg"`` gets traced values. Build it outside, and ``refresh`` it inside.

    Examples:
      >>> print(np.sparse.preconditioner(4 * np.sparse.eye(2), "jacobi")(np.ones(2)))
      [0.25 0.25]
    """
    if kind not in ("jacobi", "amg"):
        raise ValueError(f"{WHO}: kind must be 'jacobi' or 'amg', not {kind!r}.")
    if options and kind == "jacobi":
        raise TypeError(f"{WHO}: 'jacobi' has no options, but got {[*options]}.")
    checked = _square(matrix, WHO)
    dtype = extend.accumulator(inexact(np.result_type(checked)))
    if kind == "jacobi" or not np.size(checked):
        return Preconditioner((), _inverse_diagonal(checked, dtype, WHO))
    if is_traced(checked):
        raise extend.DispatchError(
            f"{WHO}: multigrid is built on the host, so the {type(matrix).__name__} cannot be "
            "traced. Build it outside the transform, and call its refresh method inside."
        )
    with jax.core.eval_context(), jax.set_mesh(None):
        return _multigrid(matrix if hasattr(matrix, "blocksize") else checked, dtype, options)


@conversion.converts(Preconditioner)
def _as_map(m: Preconditioner, _: jax.typing.DTypeLike) -> LinearMap:
    return conversion.flat(parts.Applied(m.shape, m), m.dtype)


extend.pytree(
    Preconditioner,
    flatten=lambda x: ((x._levels, x._inverse), x._steps),
    restore=Preconditioner._restore,
)
