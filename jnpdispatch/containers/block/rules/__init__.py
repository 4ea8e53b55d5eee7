"""What each function means on a ``BlockArray``."""

from . import creation, functions, indexing, reductions
