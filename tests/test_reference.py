"""Every public name of our own explains itself, with an example that runs."""

import ast
import functools
import importlib
import inspect
import re
import textwrap

import jax
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from tests.helpers import run_doctest

MODULES = ["extend", "lazy", "lib.stride_tricks", "sparse", "testing", "linalg"]
INTEROP = {
    "checkpoints": "call_old deserialise_spec restore_old serialise_spec",
    "diffrax": "Sparse",
    "lineax": "Direct operator preconditioner",
    "scico": "SubproblemSolver from_scico operator to_scico wrap",
}
# These only send the reader to the function that they call, or are another library's interface.
ONLY_POINT = re.compile(r"\A(The same as|.*: see) :func:")
SUBCLASS_OTHERS = "Sparse", "Direct", "SubproblemSolver"


def is_own(thing):
    function = getattr(thing, "_dispatcher", None)
    is_mirrored = function is not None and function.source is not None
    return callable(thing) and thing.__module__.startswith("jnpdispatch") and not is_mirrored


def public_names():
    for module in np, *(importlib.import_module(f"jnpdispatch.{name}") for name in MODULES):
        for name in module.__all__:
            if is_own(getattr(module, name)):
                yield f"{module.__name__}.{name}"
    for module, names in INTEROP.items():  # importing those here would slow every worker's start
        yield from (f"jnpdispatch.interop.{module}.{name}" for name in names.split())


def missing_sections(function):
    """What a function's signature and body call for, and its docstring lacks."""
    doc, function = function.__doc__, inspect.unwrap(function)
    signature = inspect.signature(function)
    names = [name for name in signature.parameters if name not in ("self", "cls")]
    missing = [name for name in names if not re.search(rf"^ +\**{name}: ", doc, re.MULTILINE)]
    if names and signature.return_annotation not in (None, "None") and "Returns:" not in doc:
        missing.append("Returns:")
    body = ast.parse(textwrap.dedent(inspect.getsource(function)))
    if any(isinstance(node, ast.Raise) for node in ast.walk(body)) and names:
        missing += ["Raises:"] * ("Raises:" not in doc)
    return missing


def own_methods(cls):
    owners = [x for x in cls.__mro__ if is_own(x) and x is not extend.Operators]
    names = {name for owner in owners for name in vars(owner) if not name.startswith("_")}
    found = map(functools.partial(getattr, cls), sorted(names))
    return [x for x in found if inspect.isfunction(x) or inspect.ismethod(x)]


@pytest.mark.parametrize("path", list(public_names()))
def test_each_public_name_explains_itself(path, request, tmp_path, monkeypatch, scope):
    monkeypatch.chdir(tmp_path)
    module, _, name = path.rpartition(".")
    if module.endswith("scico"):
        request.getfixturevalue("scico")
    thing = getattr(importlib.import_module(module), name)
    functions = [thing]
    if isinstance(thing, type):
        functions = [] if name in SUBCLASS_OTHERS else own_methods(thing)
    for function in functions:
        if not ONLY_POINT.match(function.__doc__):
            assert missing_sections(function) == [], function.__qualname__
    assert "Examples:" in thing.__doc__
    for doc in dict.fromkeys(x.__doc__ for x in (thing, *functions) if ">>>" in x.__doc__):
        run_doctest(doc.partition("Registered types:")[0], path, np=np, jax=jax, extend=extend)


@pytest.mark.parametrize("module", INTEROP)
def test_no_name_of_the_glue_is_left_out(module, scico):
    assert dir(getattr(np.interop, module)) == INTEROP[module].split()


@pytest.mark.parametrize("module", [*MODULES, "fft", "lib", "nn", "random", "scipy"])
def test_a_module_lists_only_its_own_names(module):
    module = importlib.import_module(f"jnpdispatch.{module}")
    assert {name for name in dir(module) if not name.startswith("_")} <= set(module.__all__)
