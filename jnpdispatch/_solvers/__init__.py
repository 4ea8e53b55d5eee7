"""Solvers of linear maps, as loops in the program, with their checks and derivatives.

``square`` and ``least_squares`` scale a problem, run a loop through ``restarts`` until ``judge``
accepts the answer, and state its derivative. ``eigen``, ``general_eigen`` and ``singular`` do the
like for spectra. ``host`` runs SciPy's routines, for NumPy values, under the same judge.
"""

from . import routes

__all__ = ["routes"]
