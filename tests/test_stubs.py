import re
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
A = np.sparse.eye(3)
np.sum(A, axis=0, where=A > 0), np.concatenate([A, array]), np.take(A, [0, 1])
np.reshape(array, blocks.shape), np.random.normal(np.random.key(0), ((2, 3), (4,)))
np.block([[A, None], [None, A]]), np.special.erf(A), np.sum.register(np.SparseArray)
"""
MISTAKES = [
    "np.sine(array)",
    "np.linalg.nrom(array)",
    "blocks.blokcs",
    "sparse.linalg.spslove(matrix)",
    "np.sum(array, axes=0)",
    "np.sum(A, axes=0)",
    "np.sum(array, axis='rows')",
    "np.reshape()",
    "np.sin('a')",
    "np.sin([1.0])",
    "np.add(array)",
    "np.add.reduce(array, axes=0)",
    "np.linalg.norm(array, order=1)",
    "np.random.randint(0, 5, 3)",
    "np.sum(array).shap",
]


@pytest.mark.parametrize("path", stubs.STUBS)
def test_stubs_have_not_drifted(path):
    assert stubs.updated(path) == stubs.written(path), "Run python -m scripts.stubs"


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--follow-imports=silent"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda c: c[0],
)
def test_user_code(checker, tmp_path):
    lines = USER_CODE.splitlines() + MISTAKES
    (tmp_path / "user.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", *checker, tmp_path / "user.py"]
    output = subprocess.run(command, cwd=stubs.ROOT, capture_output=True, text=True).stdout
    numbers = {int(n) for n in re.findall(r"user\.py:(\d+).* error:", output)}
    assert [lines[n - 1] for n in sorted(numbers)] == MISTAKES, output
