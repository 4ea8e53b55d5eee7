import contextlib
import doctest
import io
import pydoc

import jax
import jax.numpy as jnp
import numpy
import pytest
from IPython.core.oinspect import getdoc

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch._namespace.docstrings import rewrite
from tests.left_out import assert_left_out
from tests.test_namespace import MODULES, functions

GOOGLE = """Add things.

    Like :func:`jax.numpy.sum`, and unlike :func:`numpy.sum`.

    Examples:
      >>> jnp.sum(np.ones(2)) + jax.numpy.pi
      np.float32(5.1)
    """


def test_rewriting():
    assert rewrite(GOOGLE, "jax.numpy", "jnpdispatch", "f") == (
        "Add things.\n\nMirrors :obj:`jax.numpy.f`.\n\n"
        "Like :func:`jnpdispatch.sum`, and unlike :func:`numpy.sum`.\n\n"
        "Examples:\n  >>> import numpy\n  >>> np.sum(numpy.ones(2)) + np.pi\n  np.float32(5.1)"
    )
    assert "Parameters\n----------" in np.can_cast.__doc__
    assert ">>> np.can_cast(numpy.int32" in np.can_cast.__doc__


@pytest.mark.parametrize("doc", [None, "", 3, ">>>", "\n\n\t"])
def test_odd_docstrings(doc):
    assert "Mirrors :obj:`jax.numpy.f`." in rewrite(doc, "jax.numpy", "jnpdispatch", "f")


def test_the_section_follows_the_table(scope):
    Tape = extend.container(type("Tape", (), {}))
    assert "``Tape``: is refused." in np.cos.__doc__
    for function in np.sin, np.matmul, np.sort, np.linalg.solve:
        appended = function.__doc__.partition("Registered types:")[2].splitlines()
        assert 1 < len(appended) <= 20 and max(map(len, appended)) <= 80
    extend.rule(Tape, extend.ELEMENTWISE, note="is recorded.", parameters={"label": "names it."})(
        lambda call: call.get("label")
    )
    np.nn.softmax.register(Tape, note="is special.")(lambda x: x)
    assert np.cos(Tape(), label="a") == "a"
    for function in np.cos, np.add, np.nn.relu:
        for shown in pydoc.render_doc(function), getdoc(function):
            assert "``Tape``: is recorded. Extra parameter ``label``: names it." in shown
    assert "``Tape``: is special." in np.nn.softmax.__doc__
    matrix = extend.support_matrix([Tape, np.SparseArray])
    assert matrix["cos"]["Tape"] == "keeps structure"
    assert matrix["fft.fft"] == {"Tape": "refuses", "SparseArray": "densifies"}


class Recording(doctest.DocTestRunner):
    """Notes what each example shows where that is not what its docstring says."""

    def __init__(self):
        super().__init__(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
        self.surprises = []

    def report_failure(self, out, test, example, got):
        self.surprises.append(got.splitlines()[-1:] if got.startswith("Traceback") else got)

    def report_unexpected_exception(self, out, test, example, exc_info):
        self.surprises.append(exc_info[0])


def surprises(doc, names):
    names = {"jax": jax, "lax": jax.lax, **names}
    test = doctest.DocTestParser().get_doctest(doc or "", names, "", None, 0)
    with contextlib.redirect_stdout(io.StringIO()), numpy.printoptions():
        (runner := Recording()).run(test)
    return runner.surprises


def check_examples(part, parts):
    """Where JAX's own example prints other digits than it says, ours must print the same."""
    entries = [
        (f"{module}.{name}", *pair) for module in MODULES for name, *pair in functions(module)
    ]
    tried, raising = [], []
    for name, ours, theirs in entries[part::parts]:
        tried.append(name := name.removeprefix("jnpdispatch."))
        if found := surprises(ours.__doc__, {"np": np}):
            assert found == surprises(theirs.__doc__, {"np": numpy, "jnp": jnp}), name
            raising += [name] * any(isinstance(x, type) for x in found)
    assert_left_out("jax_examples", raising, tried)


def test_some_rewritten_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert surprises(np.sum.__doc__, {"np": numpy}) and not surprises(np.sum.__doc__, {"np": np})
    check_examples(0, 16)


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(4))
def test_all_rewritten_examples_run(part, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_examples(part, 4)
