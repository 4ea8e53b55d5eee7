"""Sphinx settings. Build with ``sphinx-build -W docs docs/_build``."""

import importlib
from pathlib import Path

import jnpdispatch as np
from jnpdispatch import extend

project = "jnpdispatch"
release = np.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "_generated"]
html_theme = "furo"
napoleon_use_ivar = True
napoleon_custom_sections = ["Registered types"]
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_mock_imports = ["diffrax", "equinox", "lineax", "scico"]
myst_heading_anchors = 3

TYPES = [
    np.BlockArray,
    np.BlockMatrix,
    np.SparseArray,
    np.sparse.DynamicArray,
    np.ArrayView,
    np.LazyArray,
    np.LinearMap,
]


def write_support_matrix():
    for companion in "nn", "random", "scipy":
        importlib.import_module(f"jnpdispatch.{companion}")
    rows = [["Function", *(cls.__name__ for cls in TYPES)], ["---"] * (len(TYPES) + 1)]
    rows += [[f"`{name}`", *row.values()] for name, row in extend.support_matrix(TYPES).items()]
    folder = Path(__file__).parent / "_generated"
    folder.mkdir(exist_ok=True)
    (folder / "support.md").write_text("".join(f"| {' | '.join(row)} |\n" for row in rows))


write_support_matrix()
