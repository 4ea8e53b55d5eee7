"""The set-up of smoothed aggregation, by PyAMG, and which of its keywords we can honour."""

from typing import Any, NamedTuple

import numpy

from ...linear.probing import probe
from .factorisers import optional

WHO = "np.sparse.preconditioner"
Steps = tuple[float, ...]  # the weight of each Jacobi step, times the spectral radius

# Two steps that make Chebyshev's polynomial for the top of the spectrum, from 1/8 to 1.1.
CHEBYSHEV: Steps = tuple(1 / (0.6125 + 0.4875 * numpy.cos(numpy.pi * numpy.array([0.25, 0.75]))))
_PLAIN: Steps = 1.0, 1.0  # Chebyshev's magnify errors where the spectrum is not real
_COARSEST = 200  # rows
_PASSED_ON = frozenset(
    """B BH symmetry strength aggregate smooth improve_candidates max_levels max_coarse
    diagonal_dominance""".split()  # noqa: SIM905
)


class Hierarchy(NamedTuple):
    """SciPy's matrices: one for each level, and a restriction and a prolongation between two."""

    matrices: list[Any]
    transfers: list[tuple[Any, Any]]
    steps: tuple[Steps, Steps]  # before and after the coarse correction


def _steps(name: str, given: Any) -> Steps:
    kind, settings = given if isinstance(given, tuple) else (given, {})
    if kind is None:
        return ()
    if kind != "jacobi" or not {"omega", "iterations"}.issuperset(settings):
        raise ValueError(
            f"{WHO}: {name}={given!r} is not available, since the cycle runs on our own kernels. "
            "Leave it out, or pass None or ('jacobi', {'omega': w, 'iterations': n})."
        )
    return (float(settings.get("omega", 1)),) * int(settings.get("iterations", 1))


def _check_keywords(options: dict[str, Any]) -> None:
    if options.pop("coarse_solver", "pinv") != "pinv":
        raise ValueError(f"{WHO}: the only coarse_solver is 'pinv'. Leave it out.")
    if unknown := options.keys() - _PASSED_ON:
        raise TypeError(
            f"{WHO}: 'amg' has no use for {sorted(unknown)}. It takes {sorted(_PASSED_ON)}, "
            "presmoother and postsmoother."
        )


def _completed(found: Any, restriction: Any, matrix: Any, prolongation: Any) -> Any:
    """Their product, with the entries that cancel stored too. For other values they may not."""
    import scipy.sparse

    def ones(x: Any) -> Any:
        return scipy.sparse.csr_array((numpy.ones(x.nnz, bool), x.indices, x.indptr), x.shape)

    places = ones(restriction) @ ones(matrix) @ ones(prolongation)
    if found.nnz == places.nnz:
        return found
    found, places = found.tocoo(), places.tocoo()
    coords = map(numpy.append, found.coords, places.coords)
    values = numpy.append(found.data, numpy.zeros(places.nnz))
    return scipy.sparse.csr_array((values, tuple(coords)), found.shape)


def _pruned(x: Any) -> Any:
    import scipy.sparse

    x = scipy.sparse.csr_array(x, copy=True)
    x.eliminate_zeros()
    x.indices, x.indptr = x.indices.astype("int32"), x.indptr.astype("int32")
    return x


def hierarchy(matrix: Any, block: int, options: dict[str, Any]) -> Hierarchy:
    """For a CSR matrix with ``block`` unknowns at each node."""
    pyamg, options = optional("pyamg", "amg", f"{WHO}(A, 'amg')"), dict(options)
    is_hermitian = abs(matrix - matrix.conj().T).max() <= 1e-6 * abs(matrix).max()
    before, after = (
        _steps(name, options.pop(name))
        if name in options
        else CHEBYSHEV
        if is_hermitian
        else _PLAIN
        for name in ("presmoother", "postsmoother")
    )
    _check_keywords(options)
    defaults = {
        "max_coarse": _COARSEST // block,
        "symmetry": "hermitian" if is_hermitian else "nonsymmetric",
        # PyAMG's own weights need a spectral radius, for which it draws from NumPy's generator.
        "smooth": ("jacobi", {"omega": 1.5 if is_hermitian else 4 / 3, "weighting": "local"}),
    }
    # These weights assume a positive diagonal, and the transfers do not depend on a factor.
    diagonal = matrix.diagonal()
    turn = numpy.sign((diagonal / abs(diagonal)).sum()).conj() or 1
    factor = turn / numpy.median(abs(diagonal))
    seen = _pruned(matrix * factor)
    seen = seen.tobsr((block, block)) if block > 1 else seen
    built = pyamg.smoothed_aggregation_solver(
        seen, presmoother=None, postsmoother=None, **defaults | options
    )
    matrices, transfers = [matrix], [(_pruned(x.R), _pruned(x.P)) for x in built.levels[:-1]]
    for level, (restriction, prolongation) in zip(built.levels[1:], transfers, strict=True):
        matrices.append(
            _completed(_pruned(level.A) / factor, restriction, matrices[-1], prolongation)
        )
    return Hierarchy(matrices, transfers, (before, after))


def scales(matrix: Any) -> Any:
    """The inverse diagonal, over the spectral radius that it leaves."""
    import pyamg

    diagonal = matrix.diagonal()
    inverse = numpy.divide(1, diagonal, out=0 * diagonal, where=diagonal != 0)
    radius = pyamg.util.linalg.approximate_spectral_radius(
        matrix.multiply(inverse[:, None]).tocsr(),
        initial_guess=probe(len(inverse), float, xp=numpy),
    )
    return inverse / radius
