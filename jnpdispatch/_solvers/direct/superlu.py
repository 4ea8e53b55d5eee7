"""SciPy's SuperLU as two factorisers: one that pivots, and one that keeps to the diagonal."""

from __future__ import annotations

import numpy
import scipy
from numpy.typing import NDArray

from . import pivots, threads
from .determinants import parity
from .interface import CSC, Analysis, Factorisation, HostSlogdet
from .orderings import matching
from .selected_inverse import selected_inverse

Options = tuple[tuple[str, object], ...]  # keywords of splu, which can be hashed

_MOST_WORK_OF_A_ROW = 1000  # for each entry. Minimum degree is quadratic in a row's length.
# A sixth quicker for a five-point stencil, whose factors have few dense blocks, but slower in 3-D.
_NARROW_PANELS = {"panel_size": 2, "relax": 2}
_WIDE_PANELS = {"panel_size": 12}
_MOST_ASYMMETRY = 64  # roundings, in a matrix that counts as Hermitian


def keywords(options: Options) -> dict[str, object]:
    return {key: dict(x) if key == "options" else x for key, x in options}  # type: ignore[call-overload]


class Splu:
    """The result of SciPy's ``splu``, which any thread may drop."""

    def __init__(self, matrix: CSC, **options: object) -> None:
        self._made = threads.make_for(self, lambda: scipy.sparse.linalg.splu(matrix, **options))
        (lu,) = self._made
        self.shape, self.nnz = lu.shape, lu.nnz
        self.perm_r, self.perm_c = lu.perm_r.copy(), lu.perm_c.copy()  # views would hold it

    L = property(lambda self: self._made[0].L)
    U = property(lambda self: self._made[0].U)

    def solve(self, b: NDArray, trans: str = "N") -> NDArray:
        x: NDArray = self._made[0].solve(b, trans)
        return x


def splu(matrix: CSC, **options: object) -> Splu | None:
    """SciPy's ``splu``, or None for a singular matrix."""
    # SuperLU can crash on a matrix that is singular by its pattern.
    if not matrix.diagonal().all():
        matrix = matrix.copy()
        matrix.eliminate_zeros()
        if (matching(matrix.T) < 0).any():
            return None
    try:
        return Splu(matrix, **options)
    except RuntimeError as error:
        # SciPy raises a plain RuntimeError for SuperLU's other failures too. Only the text tells.
        if "singular" not in str(error):
            raise
        return None


class _Factors(Factorisation):
    """The factors of ``A[order][:, order]``, or with no order of ``A`` itself."""

    def __init__(self, lu: Splu, order: NDArray | None = None) -> None:
        self._lu, self._order = lu, order

    def solve(self, b: NDArray, is_transposed: bool) -> NDArray:
        trans = "T" if is_transposed else "N"
        if self._order is None:
            return self._lu.solve(b, trans)
        x = numpy.empty_like(b)
        x[self._order] = self._lu.solve(b[self._order], trans)
        return x

    def slogdet(self) -> HostSlogdet:
        diagonal = self._lu.U.diagonal()
        sign = numpy.prod(diagonal / abs(diagonal))
        sign *= parity(self._lu.perm_r) * parity(self._lu.perm_c)
        return sign / abs(sign), numpy.log(abs(diagonal)).sum()

    def inverse_at(self, rows: NDArray, columns: NDArray) -> NDArray:
        if self._order is not None:
            places = numpy.argsort(self._order)
            rows, columns = places[rows], places[columns]
        lu = self._lu
        return selected_inverse(lu.L, lu.U, lu.perm_c[rows], lu.perm_r[columns])


class Pivoting(Analysis):
    """Partial pivoting, which suits any matrix. Its ordering depends on the values."""

    def __init__(self, matrix: CSC, options: Options = ()) -> None:
        self._options = options

    def factorise(self, matrix: CSC, is_definite: bool) -> Factorisation | None:
        pruned = matrix.copy()
        pruned.eliminate_zeros()
        lu = splu(pruned, **keywords(self._options))
        return None if lu is None else _Factors(lu)


def _reordered(matrix: CSC, order: NDArray) -> CSC:
    """``matrix[order][:, order]``. Renaming its rows is quicker than picking them."""
    columns, places = matrix[:, order], numpy.empty(len(order), matrix.indices.dtype)
    places[order] = numpy.arange(len(order))
    return type(matrix)((columns.data, places[columns.indices], columns.indptr), matrix.shape)


class Symmetric(Analysis):
    """One ordering for rows and columns, which the first factorisation finds.

    Pivots stay on the diagonal however small they are. With any threshold, a badly scaled or
    indefinite matrix can fill in almost completely.
    """

    def __init__(self, matrix: CSC) -> None:
        longest = int(numpy.diff(matrix.indptr).max())
        self._is_too_slow = longest**2 > _MOST_WORK_OF_A_ROW * matrix.nnz
        self._panels = _NARROW_PANELS if matrix.nnz <= 6 * matrix.shape[0] else _WIDE_PANELS
        self._order: NDArray | None = None

    def factorise(self, matrix: CSC, is_definite: bool) -> Factorisation | None:
        if self._is_too_slow or not pivots.suits_symmetric_order(matrix, is_definite):
            return None
        if not is_definite:
            matrix = pivots.without_exact_zeros(matrix)
        order = self._order
        lu = splu(
            matrix if order is None else _reordered(matrix, order),
            permc_spec="MMD_AT_PLUS_A" if order is None else "NATURAL",
            diag_pivot_thresh=0,
            options={"SymmetricMode": True},
            **self._panels,
        )
        if lu is None:
            return None
        if order is None:
            self._order = numpy.argsort(lu.perm_c)
        return _Factors(lu, order)


def draw(matrix: scipy.sparse.csr_array, noise: NDArray) -> NDArray | None:
    """Columns whose covariance is the matrix's inverse, or None unless it is positive definite."""
    diagonal, eps = matrix.diagonal().real, numpy.finfo(matrix.dtype).eps
    if not ((diagonal > 0).all() and numpy.isfinite(matrix.data).all()):
        return None
    scales = scipy.sparse.diags_array(diagonal.astype(float) ** -0.5)
    matrix = scales @ matrix @ scales
    if abs(matrix - matrix.conj().T).max() > _MOST_ASYMMETRY * eps:
        return None
    lu = splu(
        ((matrix + matrix.conj().T) / 2).tocsc(),
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        options={"SymmetricMode": True},
    )
    if lu is None or (lu.perm_r != lu.perm_c).any():
        return None
    pivots = lu.U.diagonal().real
    if not pivots.min() > len(pivots) * numpy.finfo(float).eps:
        return None
    # The matrix is L @ diag(pivots) @ L.H, so these sides have it as their covariance.
    sides = (lu.L @ (numpy.sqrt(pivots)[:, None] * noise))[lu.perm_r]
    return scales @ lu.solve(sides)  # type: ignore[no-any-return]
