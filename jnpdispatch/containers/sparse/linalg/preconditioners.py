"""Preconditioners: built once on the host, and applied by our kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy

from jnpdispatch import extend
from jnpdispatch.extend import namespace as np

from ..array import SparseArray, to_scipy_coo
from ..construct import asarray
from .factorisers import optional

_WHO = "np.sparse.preconditioner"
_MOST_DENSE = 2000  # rows of the coarsest level; past that, it is only smoothed
# Two Jacobi steps that make Chebyshev's polynomial for the top of the spectrum, from 1/8 to 1.1.
_STEPS = 1 / (0.6125 + 0.4875 * numpy.cos(numpy.pi * numpy.array([0.25, 0.75])))


class _Level(NamedTuple):
    matrix: SparseArray
    scales: Any  # the inverse diagonal, over the spectral radius that it leaves
    restriction: SparseArray | None
    prolongation: SparseArray | None


def _smooth(level: _Level, b: Any, x: Any = None) -> Any:
    for step in _STEPS.tolist():
        scales = step * level.scales[:, None]
        x = scales * b if x is None else x + scales * (b - level.matrix @ x)
    return x


def _cycle(levels: Sequence[_Level], inverse: Any, b: Any) -> Any:
    """One V-cycle for the columns of ``b``. It is symmetric if the matrix is."""
    if not levels:
        return (
            inverse[:, None] * b
            if inverse.ndim == 1
            else jnp.matmul(inverse, b, precision="highest")
        )
    level, x = levels[0], _smooth(levels[0], b)
    if level.restriction is not None:
        coarse = _cycle(levels[1:], inverse, level.restriction @ (b - level.matrix @ x))
        x += level.prolongation @ coarse
    return _smooth(level, b, x)


def _apply(structure: Any, b: Any, *arrays: Any) -> Any:
    levels, inverse = structure.unflatten(arrays)
    return _cycle(levels, inverse, b[:, None] if b.ndim == 1 else b).reshape(b.shape)


class Preconditioner:
    """An approximate inverse, and a pytree. Call it on a vector, or on a matrix's columns."""

    def __init__(self, levels: Sequence[_Level], inverse: Any) -> None:
        self._restore(None, (tuple(levels), inverse))

    def _restore(self, _: None, children: Sequence[Any]) -> None:
        self._levels, self._inverse = children

    @property
    def _finest(self) -> Any:
        return self._levels[0].scales if self._levels else self._inverse

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self._finest),) * 2

    @property
    def dtype(self) -> Any:
        return self._finest.dtype

    def __call__(self, b: Any) -> Any:
        flat = np.to_dense(b)
        if flat.shape[:1] != self.shape[:1] or flat.ndim > 2:
            raise ValueError(
                f"A preconditioner of the shape {self.shape} cannot take the shape {flat.shape}."
            )
        arrays, structure = jax.tree.flatten((self._levels, self._inverse))
        weight = sum(level.matrix._pattern.weight for level in self._levels)
        x = extend.run_compiled(_apply, structure, flat, *arrays, weight=2 * weight)
        x = np.reshape(x, np.shape(b))
        return x if isinstance(x, jax.Array) else np.broadcast_arrays(x, b)[0]  # with b's names

    __matmul__ = __call__

    def matvec(self, b: Any) -> Any:
        """The same for SciPy's own solvers, which write to what they get."""
        return numpy.array(self(b)) if isinstance(b, numpy.ndarray) else self(b)

    def __repr__(self) -> str:
        return f"Preconditioner(shape={self.shape}, levels={len(self._levels) + 1})"


def _inverse_diagonal(matrix: Any) -> Any:
    if not numpy.isfinite(matrix.data).all():
        raise ValueError(f"{_WHO}: the matrix has values that are not finite. Check its assembly.")
    diagonal = matrix.diagonal()
    if not diagonal.all():
        raise ValueError(
            f"{_WHO}: the diagonal is zero in row {numpy.argmin(diagonal != 0)}. For a saddle "
            "point, precondition each block, or use np.sparse.factorize."
        )
    return 1 / diagonal


def _pseudoinverse(dense: Any, dtype: Any) -> Any:
    """Of the matrix scaled to a unit diagonal, or a row with a penalty would hide all others."""
    roots = numpy.sqrt(abs(dense.diagonal()))
    roots[roots == 0] = 1
    scales = numpy.outer(roots, roots)
    inverse = numpy.linalg.pinv(dense / scales, rcond=10 * float(jnp.finfo(dtype).eps))
    return (inverse / scales).astype(dtype)


@contextlib.contextmanager
def _seeded() -> Iterator[None]:
    """PyAMG draws from NumPy's global generator, which would make every run differ."""
    state = numpy.random.get_state()  # noqa: NPY002
    numpy.random.set_state(numpy.random.RandomState(0).get_state())  # noqa: NPY002
    try:
        yield
    finally:
        numpy.random.set_state(state)  # noqa: NPY002


@_seeded()
def _multigrid(matrix: Any, dtype: Any, options: dict[str, Any]) -> Preconditioner:
    pyamg = optional("pyamg", "amg", f"{_WHO}(A, 'amg')")
    matrix.indices, matrix.indptr = (x.astype("int32") for x in (matrix.indices, matrix.indptr))
    is_hermitian = abs(matrix - matrix.conj().T).max() <= 1e-6 * abs(matrix).max()
    defaults = {"max_coarse": 200, "symmetry": "hermitian" if is_hermitian else "nonsymmetric"}
    built = pyamg.smoothed_aggregation_solver(matrix, **defaults | options).levels

    def converted(x: Any) -> SparseArray:
        x = x.tocsr(copy=True)
        x.eliminate_zeros()
        return asarray(x, dtype)

    def smoothed(matrix: Any, *transfers: Any) -> _Level:
        diagonal = matrix.diagonal()
        scales = numpy.divide(1, diagonal, out=0 * diagonal, where=diagonal != 0)
        radius = pyamg.util.linalg.approximate_spectral_radius(
            matrix.tocsr().multiply(scales[:, None]).tocsr()
        )
        return _Level(
            converted(matrix), jax.device_put((scales / radius).astype(dtype)), *transfers
        )

    levels = [smoothed(x.A, converted(x.R), converted(x.P)) for x in built[:-1]]
    coarsest = built[-1].A
    if coarsest.shape[0] > _MOST_DENSE:
        return Preconditioner([*levels, smoothed(coarsest, None, None)], None)
    return Preconditioner(levels, jax.device_put(_pseudoinverse(coarsest.toarray(), dtype)))


def preconditioner(matrix: Any, kind: str, **options: Any) -> Preconditioner:
    """An approximate inverse of a square matrix with concrete values, for ``M=`` of a solver.

    The result is a pytree. It can be called on a vector under ``jit``, and serves for as long as
    the matrix stays near this one.

    Args:
      matrix: of either sparse type, or anything that converts to one.
      kind: ``"jacobi"`` for the inverse diagonal, or ``"amg"`` for a V-cycle of algebraic
        multigrid, which needs the ``amg`` extra.
      options: for PyAMG's ``smoothed_aggregation_solver``, such as the near null space ``B``.
    """
    if kind not in ("jacobi", "amg"):
        raise ValueError(f"{_WHO}: kind must be 'jacobi' or 'amg', not {kind!r}.")
    if options and kind == "jacobi":
        raise TypeError(f"{_WHO}: 'jacobi' has no options, but got {[*options]}.")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(matrix)):
        raise extend.DispatchError(
            f"{_WHO} is built on the host, so the {type(matrix).__name__} cannot be traced. Build "
            "it outside the transform, and pass it in."
        )
    with jax.core.eval_context():
        matrix = asarray(matrix)
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"{_WHO} takes a square matrix, not the shape {matrix.shape}.")
        dtype = extend.accumulator(jnp.result_type(matrix.dtype, 1.0))
        on_host = to_scipy_coo(matrix, _WHO).tocsr().astype(numpy.promote_types(dtype, float))
        scales = _inverse_diagonal(on_host)
        if kind == "jacobi" or not len(scales):
            return Preconditioner((), jax.device_put(scales.astype(dtype)))
        return _multigrid(on_host, dtype, options)


extend.pytree(
    Preconditioner,
    flatten=lambda x: ((x._levels, x._inverse), None),
    restore=Preconditioner._restore,
)
