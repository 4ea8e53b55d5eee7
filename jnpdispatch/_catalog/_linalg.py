"""Decompositions and solvers."""

from ._model import Family, Output, entries

ENTRIES = {
    **entries(
        Family.LINALG,
        "data",
        "cholesky cond det eigvals eigvalsh inv matrix_rank pinv svdvals tensorinv",
        prefix="linalg.",
    ),
    **entries(Family.LINALG, "data", "eig eigh slogdet", Output.ARRAYS, prefix="linalg."),
    **entries(Family.LINALG, "data", "qr svd", Output.VARIES, prefix="linalg."),
    **entries(Family.LINALG, "data data", "solve tensorsolve solve_triangular", prefix="linalg."),
    **entries(Family.LINALG, "data data", "lstsq", Output.ARRAYS, prefix="linalg."),
}
