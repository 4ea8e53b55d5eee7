import subprocess
import sys

import pytest

from scripts import stubs

USER_CODE = """
from typing import assert_type

import jax
import jnpdispatch as np

array = np.asarray([[1.0, 2.0]], dtype=np.float32)
blocks = np.zeros(((2, 3), (4,)))
assert_type(np.sin(array), jax.Array)
assert_type(np.sin(blocks), np.BlockArray)
assert_type(np.add(2.0, blocks), np.BlockArray)
assert_type(np.add.reduce(array, axis=0), jax.Array)
assert_type(np.linalg.norm(np.ones(())), jax.Array)
assert_type(np.nn.relu(blocks), np.BlockArray)
assert_type(np.sparse.eye(3), np.SparseArray)
from jnpdispatch.scipy import sparse
from jnpdispatch.scipy.sparse.linalg import LinearOperator, cg
matrix = sparse.csr_array(array)
assert_type(matrix.nnz, int)
cg(LinearOperator((1, 1), matvec=matrix.dot), matrix.data, M=sparse.eye_array(1))
sparse.linalg.spsolve(matrix.tocsc(), sparse.csgraph.laplacian(matrix))
np.sine(array)
np.linalg.nrom(array)
blocks.blokcs
sparse.linalg.spslove(matrix)
"""


@pytest.mark.parametrize("path", stubs.STUBS)
def test_stubs_have_not_drifted(path):
    drifted = stubs.installed_lines(path).items() - stubs.written_lines(path).items()
    assert not drifted, "Run python -m scripts.stubs"


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--follow-imports=silent"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda c: c[0],
)
def test_user_code(checker, tmp_path):
    (tmp_path / "user.py").write_text(USER_CODE)
    command = [sys.executable, "-m", *checker, tmp_path / "user.py"]
    output = subprocess.run(command, cwd=stubs.ROOT, capture_output=True, text=True).stdout
    errors = [line for line in output.splitlines() if "error:" in line]
    assert len(errors) == 4, output
    for error, name in zip(errors, ["sine", "nrom", "blokcs", "spslove"], strict=True):
        assert name in error
