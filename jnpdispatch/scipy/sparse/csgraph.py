"""``scipy.sparse.csgraph`` for our matrices. It runs in SciPy, on concrete values."""

import scipy.sparse.csgraph as _source

from . import _mirror

_mirror.finish(_source, globals(), {})
