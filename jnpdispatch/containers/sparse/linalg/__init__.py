"""Only the names that pickles of version 0.5 and earlier hold. The code is in ``_solvers``."""
