"""All of ``jax.numpy``, for block arrays, sparse arrays, views and your own types."""

# The mirror shadows sum, bool, max and more here, so this module holds no logic.
from . import _formats, _solvers, extend, fft, lazy, lib, linalg, sparse  # noqa: F401  (registers rules)
from ._about import show_config
from ._dispatch.densify import to_dense
from ._dispatch.function import explain
from ._errors import DensifyError, DensifyWarning, DispatchError, FileFormatError
from ._lift import lift
from ._namespace.package import finish as _finish
from ._options import get_options, options, set_options
from .containers.block import BlockArray, BlockMatrix, blockarray
from .containers.linear import LinearMap
from .containers.sparse import SparseArray
from .containers.view import ArrayView, LazyArray

__version__ = "0.6.0"

__all__ = [
    "ArrayView",
    "BlockArray",
    "BlockMatrix",
    "DensifyError",
    "DensifyWarning",
    "DispatchError",
    "FileFormatError",
    "LazyArray",
    "LinearMap",
    "SparseArray",
    "blockarray",
    "explain",
    "extend",
    "fft",
    "get_options",
    "lazy",
    "lib",
    "lift",
    "linalg",
    "options",
    "set_options",
    "show_config",
    "sparse",
    "to_dense",
]

_finish(globals())
