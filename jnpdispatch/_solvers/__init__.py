"""Solvers of linear maps, as loops in the program, with their checks and derivatives.

``linalg`` has the rules of ``np.linalg``, and ``routes`` picks a method by a map's structure.
``square`` and ``least_squares`` scale a problem, run a loop through ``restarts`` until ``judge``
accepts the answer, and state its derivative. ``eigen``, ``general_eigen`` and ``singular`` do the
like for spectra. ``host`` runs SciPy's routines, for NumPy values, under the same judge.
"""

from . import linalg

__all__ = ["linalg"]
