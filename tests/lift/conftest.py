import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.fixture
def Diagonal(scope):
    return runpy.run_path(str(EXAMPLES / "diagonal.py"))["Diagonal"]


@pytest.fixture
def Quantity(scope):
    return runpy.run_path(str(EXAMPLES / "quantity.py"))["Quantity"]
