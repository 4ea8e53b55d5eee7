"""Every call in the docstrings of jax.numpy, lifted, with a sparse argument.

Run as a script, it counts the outcomes for JAX's own ``sparsify``, which the manual compares.
"""

import collections
import contextlib
import doctest
import functools
import io
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy
import pytest
from jax.experimental import sparse

import jnpdispatch as np
from tests.helpers import assert_same
from tests.left_out import assert_left_out

MODULES = jnp, jnp.linalg, jnp.fft


class Recorder:
    """A module that notes each call of its functions."""

    def __init__(self, module, calls):
        self._module, self._calls = module, calls

    def __getattr__(self, name):
        found = getattr(self._module, name)
        if found in MODULES[1:]:
            return Recorder(found, self._calls)
        if not callable(found) or isinstance(found, type):
            return found

        def record(*args, **kwargs):
            self._calls.append((found, args, kwargs))
            return found(*args, **kwargs)

        return record


def is_array(x):
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_concrete and x.ndim > 0 and not jnp.issubdtype(x.dtype, jax.dtypes.extended)


def documented_calls(function):
    """Its calls in its own docstring, each as a function of its first array, and that array."""
    calls = []
    names = {"jax": jax, "lax": jax.lax, "np": numpy, "jnp": Recorder(jnp, calls)}
    test = doctest.DocTestParser().get_doctest(function.__doc__ or "", names, "", None, 0)
    with contextlib.redirect_stdout(io.StringIO()), numpy.printoptions():
        doctest.DocTestRunner().run(test, out=len, clear_globs=False)
    calls = calls[:]  # a function that an example defines may make more
    for called, *arguments in calls:
        leaves, structure = jax.tree.flatten(arguments)
        place = next((i for i, x in enumerate(leaves) if is_array(x)), None)
        if called is function and place is not None:
            yield functools.partial(call_with, function, structure, leaves, place), leaves[place]


def call_with(function, structure, leaves, place, x):
    args, kwargs = structure.unflatten([*leaves[:place], x, *leaves[place + 1 :]])
    return function(*args, **kwargs)


def outcome(run, expected):
    try:
        found = run()
    except Exception:  # whatever sparsify raises, it is no wrong value
        return "refused"
    try:
        assert_same(found, expected, 1e-4)
    except AssertionError:
        return "wrong"
    return "right"


def densifies(f, A):
    with np.options(densify="raise"):
        try:
            jax.eval_shape(np.lift(f), A)
        except np.DensifyError:
            return True
    return False


def traceable_calls(functions, untraceable):
    for function in functions:
        for f, x in documented_calls(function):
            A = np.sparse.asarray(x)
            try:
                jax.eval_shape(f, x)
            except (TypeError, ValueError, IndexError, NotImplementedError):
                untraceable.append(function.__name__)
                continue
            if jax.tree.leaves(expected := f(np.to_dense(A))):
                yield function.__name__, f, A, expected


def sweep(functions):
    ours = collections.defaultdict(list)
    for name, f, A, expected in traceable_calls(functions, ours["untraceable"]):
        ours[outcome(functools.partial(jax.jit(np.lift(f)), A), expected)].append(name)
        ours["dense"] += [name] * densifies(f, A)
    return ours


def sparsified(f, A):
    return jax.jit(sparse.sparsify(f))(A.to_bcoo())


def documented_functions():
    found = (getattr(module, name) for module in MODULES for name in dir(module) if name[0] != "_")
    return [f for f in dict.fromkeys(filter(callable, found)) if not isinstance(f, type)]


@pytest.fixture(autouse=True)
def _quietly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(action="ignore"):
        yield


def check(functions):
    ours = sweep(functions)
    print({outcome: len(names) for outcome, names in ours.items()})
    assert ours["right"] and ours["wrong"] == ours["refused"] == []
    return ours


def test_some_documented_calls():
    check(documented_functions()[::32])


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(2))
def test_all_documented_calls(part):
    functions = documented_functions()[part::2]
    ours, names = check(functions), [f.__name__ for f in functions]
    assert_left_out("not_lifted", ours["untraceable"], names)
    assert len(ours["dense"]) == (125, 133)[part]  # the manual gives the sum


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        outcomes = [
            outcome(functools.partial(sparsified, f, A), expected)
            for _, f, A, expected in traceable_calls(documented_functions(), [])
        ]
    print(collections.Counter(outcomes))
