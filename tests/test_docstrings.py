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


def passes(doc, names):
    test = doctest.DocTestParser().get_doctest(
        doc or "", {"jax": jax, "lax": jax.lax, **names}, "", None, 0
    )
    with contextlib.redirect_stdout(io.StringIO()), numpy.printoptions():
        return (
            not doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
            .run(test, out=len)
            .failed
        )


def check_examples(part, parts):
    for name, ours, theirs in [entry for module in MODULES for entry in functions(module)][
        part::parts
    ]:
        # Some fail as JAX ships them.
        assert passes(ours.__doc__, {"np": np}) or not passes(
            theirs.__doc__, {"np": numpy, "jnp": jnp}
        ), name


def test_some_rewritten_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert passes(np.sum.__doc__, {"np": np}) and not passes(np.sum.__doc__, {"np": numpy})
    check_examples(0, 16)


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(4))
def test_all_rewritten_examples_run(part, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_examples(part, 4)
