"""The set-up of smoothed aggregation, by PyAMG, and which of its keywords we can honour."""

import copy
from typing import Any, NamedTuple, TypeAlias

import numpy
import scipy
from numpy.typing import NDArray

from jnpdispatch.containers.linear.probing import probe

from ..direct.interface import optional

CSR: TypeAlias = "scipy.sparse.csr_array"
Keywords = dict[str, Any]  # for PyAMG

WHO = "np.sparse.preconditioner"
Steps = tuple[float, ...]  # the weight of each Jacobi step, times the spectral radius

# Two steps that make Chebyshev's polynomial for the top of the spectrum, from 1/8 to 1.1.
CHEBYSHEV: Steps = tuple(1 / (0.6125 + 0.4875 * numpy.cos(numpy.pi * numpy.array([0.25, 0.75]))))
_PLAIN: Steps = 1.0, 1.0  # Chebyshev's magnify errors where the spectrum is not real
_COARSEST = 200  # rows
# PyAMG's defaults, for the transfers and for the near null space.
_DAMPING = 4 / 3
_IMPROVEMENT = [("block_gauss_seidel", {"sweep": "symmetric", "iterations": 4}), None]
_PASSED_ON = frozenset(
    """B BH symmetry strength aggregate smooth improve_candidates max_levels max_coarse
    diagonal_dominance""".split()  # noqa: SIM905
)


class Level(NamedTuple):
    """Of SciPy's matrices. The coarsest has nothing but its own."""

    matrix: CSR
    scales: NDArray | None = None
    restriction: "CSR | None" = None
    prolongation: "CSR | None" = None


def _steps(name: str, given: str | tuple[str, Keywords] | None) -> Steps:
    kind, settings = given if isinstance(given, tuple) else (given, {})
    if kind is None:
        return ()
    if kind != "jacobi" or not {"omega", "iterations"}.issuperset(settings):
        raise ValueError(
            f"{WHO}: {name}={given!r} is not available, since the cycle runs on our own kernels. "
            "Leave it out, or pass None or ('jacobi', {'omega': w, 'iterations': n})."
        )
    return (float(settings.get("omega", 1)),) * int(settings.get("iterations", 1))


def _check_keywords(options: Keywords) -> None:
    if options.pop("coarse_solver", "pinv") != "pinv":
        raise ValueError(f"{WHO}: the only coarse_solver is 'pinv'. Leave it out.")
    if unknown := options.keys() - _PASSED_ON:
        raise TypeError(
            f"{WHO}: 'amg' has no use for {sorted(unknown)}. It takes {sorted(_PASSED_ON)}, "
            "presmoother and postsmoother."
        )


def _galerkin(restriction: CSR, matrix: CSR, prolongation: CSR) -> CSR:
    """With the entries that cancel stored too, since for other values they may not."""

    def ones(x: CSR) -> CSR:
        return scipy.sparse.csr_array((numpy.ones(x.nnz, bool), x.indices, x.indptr), x.shape)

    places = ones(restriction) @ (ones(matrix) @ ones(prolongation))
    found = restriction @ (matrix @ prolongation)
    if found.nnz == places.nnz:
        return found
    found, places = found.tocoo(), places.tocoo()
    coords = map(numpy.append, found.coords, places.coords)
    values = numpy.append(found.data, numpy.zeros(places.nnz))
    return scipy.sparse.csr_array((values, tuple(coords)), found.shape)


def _pruned(x: CSR) -> CSR:
    x = scipy.sparse.csr_array(x, copy=True)
    x.eliminate_zeros()
    x.indices, x.indptr = x.indices.astype("int32"), x.indptr.astype("int32")
    return x


def _by_level(options: Keywords, block: int) -> tuple[list[Keywords], int]:
    """PyAMG's options for each coarsening, and the number of nodes at which to stop."""
    from pyamg.util import utils

    most, coarsest = options.get("max_levels", 10), options.get("max_coarse", _COARSEST // block)
    lists = {}
    for name, default in ("strength", "symmetric"), ("aggregate", "standard"):
        given = copy.copy(options.get(name, default))
        most, coarsest, lists[name] = utils.levelize_strength_or_aggregation(given, most, coarsest)
    for name, usual in ("smooth", None), ("improve_candidates", _IMPROVEMENT):
        given = copy.copy(options.get(name, usual))
        lists[name] = utils.levelize_smooth_or_improve_candidates(given, most)
    return [{name: [x[depth]] for name, x in lists.items()} for depth in range(most - 1)], coarsest


def hierarchy(
    matrix: CSR, block: int, options: Keywords
) -> tuple[list[Level], tuple[Steps, Steps]]:
    """For a CSR matrix with ``block`` unknowns at each node. The steps come before and after.

    PyAMG makes one level at a time, and by default we smooth its transfers. It would draw from
    NumPy's global generator for the spectral radius, which the cycle needs anyway.
    """
    pyamg, options = optional("pyamg", "amg", f"{WHO}(A, 'amg')"), dict(options)
    is_hermitian = abs(matrix - matrix.conj().T).max() <= 1e-6 * abs(matrix).max()
    usual = CHEBYSHEV if is_hermitian else _PLAIN
    before, after = (
        _steps(n, options.pop(n)) if n in options else usual
        for n in ("presmoother", "postsmoother")
    )
    _check_keywords(options)
    shared = {"symmetry": "hermitian" if is_hermitian else "nonsymmetric"} | options
    shared |= {"max_levels": 2, "max_coarse": 0, "presmoother": None, "postsmoother": None}
    levels, (each, coarsest) = list[Level](), _by_level(options, block)
    for own in each:
        if matrix.shape[0] // block <= coarsest:
            break
        seen = _pruned(matrix).tobsr((block, block)) if block > 1 else _pruned(matrix)
        fine, coarse = pyamg.smoothed_aggregation_solver(seen, **shared | own).levels
        weights, down, up = scales(matrix), fine.R.tocsr(), fine.P.tocsr()
        if "smooth" not in options:
            down = down - (down @ matrix).multiply(_DAMPING * weights)
            up = up - (matrix @ up).multiply(_DAMPING * weights[:, None])
        levels.append(Level(matrix, weights, _pruned(down), _pruned(up)))
        matrix, block = (
            _galerkin(levels[-1].restriction, matrix, levels[-1].prolongation),
            coarse.B.shape[1],
        )
        shared |= {"B": coarse.B, "BH": getattr(coarse, "BH", None)}
    return [*levels, Level(matrix)], (before, after)


def _resized(x: CSR, rows: int, columns: int) -> CSR:
    x = x.copy()
    x.resize(rows, columns)
    return x


def in_equal_runs(levels: list[Level], parts: int, least: int) -> list[Level]:
    """With idle unknowns after those of each large coarse level, so that it splits evenly."""
    sizes = [level.matrix.shape[0] for level in levels]
    sizes[1:] = [n + -n % parts if n > least else n for n in sizes[1:]]
    padded = []
    for (matrix, weights, down, up), size, coarse in zip(
        levels, sizes, [*sizes[1:], 0], strict=True
    ):
        if weights is not None:
            weights = numpy.pad(weights, (0, size - len(weights)))
            down, up = _resized(down, coarse, size), _resized(up, size, coarse)
        padded.append(Level(_resized(matrix, size, size), weights, down, up))
    return padded


def scales(matrix: CSR) -> NDArray:
    """The inverse diagonal, over the spectral radius that it leaves."""
    import pyamg

    diagonal = matrix.diagonal()
    inverse = numpy.divide(1, diagonal, out=0 * diagonal, where=diagonal != 0)
    radius = pyamg.util.linalg.approximate_spectral_radius(
        matrix.multiply(inverse[:, None]).tocsr(),
        initial_guess=probe(len(inverse), float, xp=numpy),
    )
    return inverse / radius  # type: ignore[no-any-return]
