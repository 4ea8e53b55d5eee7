"""Everything that solves. Importing it registers the rules of ``np.linalg``.

``np.linalg.solve(A, b)`` starts in ``solve.py``, for any type of ``A``. ``routes.py`` chooses the
method, and each of its rules names the code that does the work. A result that rounding may have
spoilt must pass ``judge.py``, and goes to ``rescue.py`` if it does not.
"""

from . import solve
from .spectra import norms

__all__ = ["norms", "solve"]
