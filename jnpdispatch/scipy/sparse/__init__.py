"""``scipy.sparse`` under ``jit`` and ``grad``: ``from jnpdispatch.scipy import sparse``.

The classes are immutable subclasses of ``SparseArray``, with JAX's dtypes. ``lil_*`` and ``dok_*``
are SciPy's own builders.
"""

import scipy.sparse as _source

from . import _construct, _formats, _mirror, csgraph, linalg  # noqa: F401

_mirror.finish(
    _source,
    globals(),
    {
        """bsr_array bsr_matrix coo_array coo_matrix csc_array csc_matrix csr_array csr_matrix
        dia_array dia_matrix sparray spmatrix""": lambda _, name: getattr(_formats, name),
        "find issparse kron kronsum load_npz save_npz": lambda _, name: getattr(_construct, name),
        """block_array block_diag bmat diags diags_array expand_dims hstack matrix_transpose
        permute_dims spdiags swapaxes tril triu vstack""": _construct.moving,
        """isspmatrix isspmatrix_bsr isspmatrix_coo isspmatrix_csc isspmatrix_csr isspmatrix_dia
        isspmatrix_dok isspmatrix_lil""": _construct.matrix_test,
        """eye eye_array get_index_dtype identity rand random random_array
        safely_cast_index_arrays""": _mirror.forwarded,
        "SparseEfficiencyWarning SparseWarning dok_array dok_matrix lil_array lil_matrix": getattr,
    },
)
