"""Writes ``data/spellings-0.4.0.zip``. Run it with that release installed, and only once."""

import pickle
import sys
import zipfile

import jax
import numpy

import jnpdispatch as np
from jnpdispatch.scipy import sparse

DENSE = numpy.arange(16, dtype="float32").reshape(4, 4) % 3


def matrices():
    """That release sorted the first, and had a class for the block size of the second."""
    return {
        "unsorted": sparse.coo_array((DENSE[0, 1:], ([1, 0, 1], [2, 0, 1]))),
        "blocks": sparse.bsr_matrix(np.sparse.asarray(DENSE), blocksize=(2, 2)),
    }


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # else exports hold file paths
    with zipfile.ZipFile(sys.argv[1], "x", zipfile.ZIP_DEFLATED) as archive:
        for name, x in matrices().items():
            program = jax.export.export(jax.jit(lambda x: 2 * x))(x)
            archive.writestr(f"{name}.export", program.serialize())
            archive.writestr(f"{name}.pickle", pickle.dumps((x, x.todense())))
