"""The registration API: all that a container type needs to take part in dispatch.

A dozen names are enough for most types:

==================  ==================================================================
``container``       declares a type, and how to make it dense
``Operators``       a base class with the operators and methods of an array
``pytree``          lets the type through ``jit``, ``grad``, ``vmap`` and ``jax.export``
``rule``            registers a handler for functions, traits or families
``Call``            what that handler gets
``Family``          what kind of thing a function does, such as ``extend.ELEMENTWISE``
``Trait``           what is true of it, such as ``extend.ZERO_PRESERVING_UNARY``
``Dense``           any plain operand, in a signature given to ``np.f.register``
``derive``          gives the type the functions that follow from those that it has
``refuse``          makes functions raise, with advice
``serializable``    lets ``np.save`` and ``np.load`` handle the type
``dispatchable``    makes a function of your own dispatch
==================  ==================================================================

The rest are helpers, to look up when a rule needs one. Each member of :class:`Family`,
:class:`Trait` and :class:`Role` is also a constant here. ``namespace`` is the mirror of
``jax.numpy``, for code that runs while ``jnpdispatch`` is still being imported.
"""

from ._catalog import Family, Output, Role, Trait
from ._derived import defaults as _defaults  # noqa: F401  (registers on import)
from ._derived.arguments import (
    accumulator,
    checked_shape,
    checked_update,
    degrees_of_freedom,
    probing,
)
from ._derived.derivations import derive, derived
from ._derived.einsum import PRODUCTS, Einsum, as_einsum
from ._derived.grids import grid_sizes
from ._derived.indices import DynamicSlice, expand_index
from ._derived.leaves import batch_shape, is_placeholder, leaf_rank, with_markers
from ._derived.meeting import compatible
from ._derived.nodes import Migration
from ._derived.printing import show_values
from ._derived.protocols import forward_to_numpy
from ._derived.pytrees import pytree
from ._dispatch.call import Call
from ._dispatch.call_options import Options
from ._dispatch.compiled import compiled
from ._dispatch.policy import check_policy, convert, find_wrapper, to_coo, values_of
from ._dispatch.programs import run_compiled
from ._dispatch.register import ANY, claim, container, refuse, route, rule
from ._dispatch.table import Dense, is_container, scope
from ._errors import DensifyError, DispatchError, FileFormatError, RegistrationError
from ._files import functions as _file_functions  # noqa: F401  (registers on import)
from ._files.codecs import serializable
from ._files.saving import open_for_saving
from ._namespace.functions import dispatchable
from ._namespace.info import FunctionInfo, info
from ._namespace.mirrored import getitem, update_at
from ._namespace.mirrored import np as namespace
from ._namespace.modules import mirror
from ._namespace.support import has_rule, support_matrix
from ._narrowing import check_fits
from ._operators import Operators
from ._options import get_options

ELEMENTWISE = Family.ELEMENTWISE
REDUCTION = Family.REDUCTION
SCAN = Family.SCAN
CONTRACTION = Family.CONTRACTION
REARRANGEMENT = Family.REARRANGEMENT
INDEXING = Family.INDEXING
CREATION = Family.CREATION
CONVERSION = Family.CONVERSION
QUERY = Family.QUERY
ORDERING = Family.ORDERING
STATISTICS = Family.STATISTICS
SIGNAL = Family.SIGNAL
POLYNOMIAL = Family.POLYNOMIAL
LINALG = Family.LINALG
FFT = Family.FFT
RANDOM = Family.RANDOM
FILE = Family.FILE
UTILITY = Family.UTILITY

ZERO_PRESERVING_UNARY = Trait.ZERO_PRESERVING_UNARY
ZERO_PRESERVING_BINARY = Trait.ZERO_PRESERVING_BINARY
ZERO_ABSORBING = Trait.ZERO_ABSORBING
HOMOGENEOUS = Trait.HOMOGENEOUS
SCALE_INVARIANT = Trait.SCALE_INVARIANT
MULTILINEAR = Trait.MULTILINEAR
PREDICATE = Trait.PREDICATE
FLATTENING = Trait.FLATTENING
METADATA = Trait.METADATA

DATA = Role.DATA
MASK = Role.MASK
INDEX = Role.INDEX
EXPONENT = Role.EXPONENT
AXIS = Role.AXIS

__all__ = [
    "ANY",
    "AXIS",
    "CONTRACTION",
    "CONVERSION",
    "CREATION",
    "DATA",
    "ELEMENTWISE",
    "EXPONENT",
    "FFT",
    "FILE",
    "FLATTENING",
    "HOMOGENEOUS",
    "INDEX",
    "INDEXING",
    "LINALG",
    "MASK",
    "METADATA",
    "MULTILINEAR",
    "ORDERING",
    "POLYNOMIAL",
    "PREDICATE",
    "PRODUCTS",
    "QUERY",
    "RANDOM",
    "REARRANGEMENT",
    "REDUCTION",
    "SCALE_INVARIANT",
    "SCAN",
    "SIGNAL",
    "STATISTICS",
    "UTILITY",
    "ZERO_ABSORBING",
    "ZERO_PRESERVING_BINARY",
    "ZERO_PRESERVING_UNARY",
    "Call",
    "Dense",
    "DensifyError",
    "DispatchError",
    "DynamicSlice",
    "Einsum",
    "Family",
    "FileFormatError",
    "FunctionInfo",
    "Migration",
    "Operators",
    "Options",
    "Output",
    "RegistrationError",
    "Role",
    "Trait",
    "accumulator",
    "as_einsum",
    "batch_shape",
    "check_fits",
    "check_policy",
    "checked_shape",
    "checked_update",
    "claim",
    "compatible",
    "compiled",
    "container",
    "convert",
    "degrees_of_freedom",
    "derive",
    "derived",
    "dispatchable",
    "expand_index",
    "find_wrapper",
    "forward_to_numpy",
    "get_options",
    "getitem",
    "grid_sizes",
    "has_rule",
    "info",
    "is_container",
    "is_placeholder",
    "leaf_rank",
    "mirror",
    "namespace",
    "open_for_saving",
    "probing",
    "pytree",
    "refuse",
    "route",
    "rule",
    "run_compiled",
    "scope",
    "serializable",
    "show_values",
    "support_matrix",
    "to_coo",
    "update_at",
    "values_of",
    "with_markers",
]
