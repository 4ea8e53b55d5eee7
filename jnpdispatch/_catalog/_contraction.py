"""Sums of products."""

from ._model import Family, entries

ENTRIES = {
    **entries(
        Family.CONTRACTION,
        "data data",
        """
        matmul=linalg.matmul dot vdot inner outer linalg.outer tensordot=linalg.tensordot
        vecdot=linalg.vecdot matvec vecmat kron cross linalg.cross
        """,
    ),
    **entries(Family.CONTRACTION, "data data[]", "einsum"),
    **entries(Family.CONTRACTION, "data[]", "linalg.multi_dot"),
    **entries(Family.CONTRACTION, "data", "linalg.matrix_power"),
}
