"""A pytest plugin that changes the import of ``scipy.sparse`` in installed packages.

``CHANGED_MODULES`` is a regular expression for the names of the modules that get ours. Each test's
outcome goes into the JSON file ``OUTCOMES``.
"""

import builtins
import inspect
import itertools
import json
import os
import re
from pathlib import Path

import numpy
import scipy._lib._array_api
import scipy.sparse

from jnpdispatch.scipy import sparse

OURS = {
    id(getattr(theirs, name)): getattr(ours, name)
    for theirs, ours in [
        (scipy.sparse, sparse),
        (scipy.sparse.linalg, sparse.linalg),
        (scipy.sparse.csgraph, sparse.csgraph),
    ]
    for name in ours.__all__
    if not inspect.ismodule(getattr(ours, name))
}
IMPORT, GENERATOR = builtins.__import__, numpy.random.default_rng
outcomes, uses = {}, set()


class Changed:
    """A module of SciPy's. Its tests import public names from private modules too."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        found = getattr(self._module, name)
        if inspect.ismodule(found) and found.__name__.startswith("scipy.sparse"):
            return Changed(found)
        if id(found) in OURS:
            uses.add(name)
        return OURS.get(id(found), found)


def changed_import(name, globals=None, locals=None, fromlist=(), level=0):
    module = IMPORT(name, globals, locals, fromlist, level)
    is_changed = re.fullmatch(os.environ["CHANGED_MODULES"], (globals or {}).get("__name__") or "")
    is_scipys = re.fullmatch(r"scipy(\.sparse.*)?", module.__name__)
    return Changed(module) if is_changed and is_scipys else module


def pytest_configure():
    builtins.__import__ = changed_import
    pytest_runtest_setup()
    # From SciPy 1.18, its tests look up each function in a table of what it supports.
    table = getattr(scipy._lib._array_api, "xp_capabilities_table", {})
    table.update({OURS[id(f)]: row for f, row in table.items() if id(f) in OURS})


def pytest_runtest_setup():
    """Some tests draw unseeded numbers. Each gets the same ones in every run."""
    seeds = itertools.count()
    numpy.random.seed(0)  # noqa: NPY002
    numpy.random.default_rng = lambda seed=None: GENERATOR(next(seeds) if seed is None else seed)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        outcomes.setdefault(report.nodeid, report.outcome)


def pytest_sessionfinish():
    Path(os.environ["OUTCOMES"]).write_text(json.dumps({"tests": outcomes, "uses": sorted(uses)}))
