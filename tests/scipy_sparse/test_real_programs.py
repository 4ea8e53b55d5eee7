"""The tests that PyGSP and SciPy install, run with the import changed."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.left_out import assert_left_out

ROOT = Path(__file__).parents[2]
SOLVERS = "_isolve", "_dsolve", "_eigen", "_eigen/arpack"


def run(package, paths, changed, folder):
    """The outcome of each test, and the names of ours that were imported."""
    home = Path(importlib.util.find_spec(package).origin).parent
    (folder / "pytest.ini").touch()
    variables = {"OUTCOMES": "outcomes.json", "CHANGED_MODULES": changed, "PYTHONPATH": str(ROOT)}
    command = "-c pytest.ini -p tests.scipy_sparse.changed_import -p no:cacheprovider -q --tb=line"
    subprocess.run(
        [
            *(sys.executable, "-m", "pytest", *command.split(), "--rootdir", home),
            *("-m", "not slow and not xslow", *(home / path for path in paths)),
        ],
        cwd=folder,
        env=os.environ | variables | {"MPLBACKEND": "agg", "OMP_NUM_THREADS": "1"},
        check=False,
    )
    found = json.loads((folder / "outcomes.json").read_text())
    return found["tests"], set(found["uses"])


def outcomes_of(package, paths, changed, folder):
    """All outcomes, the passes, what fails only with the import changed, and the names used."""
    outcomes, uses = run(package, paths, changed, folder)
    passed, failed = ([x for x in outcomes if outcomes[x] == kind] for kind in ("passed", "failed"))
    unchanged = run(package, failed, "no module", folder)[0] if failed else {}
    return outcomes, passed, [name for name in failed if unchanged[name] == "passed"], uses


@pytest.mark.exhaustive
def test_pygsp(tmp_path):
    paths = [f"tests/test_{name}.py" for name in ("graphs", "learning", "utils")]
    outcomes, passed, broken, uses = outcomes_of("pygsp", paths, r"pygsp.*|test_\w+", tmp_path)
    assert (broken, {"csr_matrix", "lil_matrix", "eigsh", "spsolve"} - uses) == ([], set())
    failed = {name.partition("::")[2] for name in outcomes if outcomes[name] == "failed"}
    assert len(passed) + len(failed) == 59
    # The first needs pyunlocbox. On the newest libraries the second fails with SciPy itself.
    assert failed <= {"test_classification_tikhonov", "test_eigendecompositions"}


@pytest.mark.exhaustive
def test_scipys_constructors_and_solvers(tmp_path):
    paths = [f"sparse/tests/test_{name}.py" for name in ("construct", "extract")]
    paths += [f"sparse/linalg/{name}/tests" for name in SOLVERS]
    _, passed, broken, uses = outcomes_of("scipy", paths, r".*\.test_\w+", tmp_path)
    assert {"block_array", "kron", "gmres", "lsmr", "splu", "eigs", "svds"} <= uses
    assert len(passed) > 1400 and len(broken) <= 0.03 * (len(passed) + len(broken))
    names = [{x.rpartition("/")[2].partition("[")[0] for x in xs} for xs in (broken, passed)]
    assert_left_out("scipy_tests", names[0], names[0] | names[1])
