"""``scipy.sparse`` under ``jit`` and ``grad``: ``from jnpdispatch.scipy import sparse``.

The classes are subclasses of SciPy's. On NumPy's values everything here is SciPy's own, and where a
JAX value takes part, our engine answers.
"""

import scipy.sparse as _source

from . import _base, _construct, _formats, _mirror, csgraph, linalg  # noqa: F401

_mirror.finish(
    _source,
    globals(),
    {
        " ".join(cls.__name__ for cls in _base.CLASSES.values()): lambda _, x: _base.CLASSES[x],
        "find issparse kron kronsum load_npz save_npz": lambda _, name: getattr(_construct, name),
        """block_array block_diag bmat diags diags_array expand_dims hstack matrix_transpose
        permute_dims spdiags swapaxes tril triu vstack""": _construct.moving,
        """isspmatrix isspmatrix_bsr isspmatrix_coo isspmatrix_csc isspmatrix_csr isspmatrix_dia
        isspmatrix_dok isspmatrix_lil""": getattr,
    },
)
