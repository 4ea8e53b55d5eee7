"""``scipy.sparse.csgraph`` for our matrices. It runs in SciPy, on concrete values."""

import inspect as _inspect

import scipy.sparse.csgraph as _source

from . import _mirror

_classes = [name for name in _source.__all__ if _inspect.isclass(getattr(_source, name))]
_mirror.finish(
    _source, globals(), {" ".join(_source.__all__): _mirror.forwarded, " ".join(_classes): getattr}
)
