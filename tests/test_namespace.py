"""Plain arrays never notice."""

import functools
import importlib
import inspect
import os
import pickle
import subprocess
import sys
import types
import warnings
from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy
import pytest

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch._errors import KEY_ADVICE
from jnpdispatch._samples import CASES, Sample
from tests.helpers import find

MODULES = {
    "jnpdispatch": "jax.numpy",
    "jnpdispatch.linalg": "jax.numpy.linalg",
    "jnpdispatch.fft": "jax.numpy.fft",
    "jnpdispatch.nn": "jax.nn",
    "jnpdispatch.random": "jax.random",
    "jnpdispatch.scipy.special": "jax.scipy.special",
}


def pairs(name):
    ours, theirs = importlib.import_module(name), importlib.import_module(MODULES[name])
    for attribute in dir(theirs):
        if not attribute.startswith("_"):
            assert attribute in ours.__all__
            yield attribute, getattr(ours, attribute), getattr(theirs, attribute)


def functions(name):
    return [
        (n, f, g) for n, f, g in pairs(name) if hasattr(f, "register") and not isinstance(f, type)
    ]


@pytest.mark.parametrize("module", MODULES)
def test_every_name_is_mirrored(module):
    for name, ours, theirs in pairs(module):
        if isinstance(theirs, type) or not callable(theirs) or name == "Key":
            assert ours is theirs or name in ("linalg", "fft")
            continue
        assert ours.__name__ == name
        assert (
            isinstance(ours, jnp.ufunc)
            if isinstance(theirs, jnp.ufunc)
            else inspect.isroutine(ours)
        )
        assert {x for x in dir(theirs) if not x.startswith("_")} <= set(dir(ours)), name
        # In older NumPy, a few built-in functions have no signature.
        assert outcome(inspect.signature, ours) == outcome(inspect.signature, theirs)
        assert pickle.loads(pickle.dumps(ours)) is ours


def outcome(f, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = repr(f(*args, **kwargs))
        except Exception as error:
            result = type(error), str(error).partition(f". {KEY_ADVICE}")[0].rstrip(".")
    return result, [(w.category, str(w.message)) for w in caught]


@pytest.mark.parametrize("module", MODULES)
def test_bad_calls_fail_alike(module):
    for name, ours, theirs in functions(module):
        if name not in ("printoptions", "set_printoptions", "vectorize", "frompyfunc"):
            for args in (), (None,), ([None], {}):
                assert outcome(ours, *args) == outcome(theirs, *args), name
        assert (
            outcome(ours, nonsense=1)[0][:1] == outcome(theirs, nonsense=1)[0][:1]
            or name == "printoptions"
        )


@pytest.mark.parametrize("part", range(6))
def test_same_results_and_jaxpr(part, rng):
    for name, args, kwargs in CASES[part::6]:
        ours = find(np, name)
        theirs = find(jnp, name)
        if theirs is None:
            continue
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {
            i: jnp.asarray(x.draw(rng)) for i, x in enumerate(leaves) if isinstance(x, Sample)
        }

        def call(f, arrays, leaves=leaves, structure=structure):
            args, kwargs = structure.unflatten(arrays.get(i, x) for i, x in enumerate(leaves))
            return f(*args, **kwargs)

        assert outcome(call, ours, arrays) == outcome(call, theirs, arrays), name
        traced = [
            outcome(jax.make_jaxpr(functools.partial(call, f)), arrays)[0] for f in (ours, theirs)
        ]
        # The message of a tracing error names source lines, which differ.
        assert len({found if isinstance(found, str) else found[0] for found in traced}) == 1, name


def test_creation_is_unchanged():
    for name, args in {
        "zeros": [()],
        "ones": [(2, 3)],
        "full": [[2], 1],
        "eye": [2],
        "arange": [3],
        "tri": [2],
    }.items():
        assert outcome(getattr(np, name), *args) == outcome(getattr(jnp, name), *args)
    assert np.ones(()).shape == ()


def test_ufuncs_keep_their_methods():
    x = np.arange(1.0, 4.0)
    assert np.add.reduce(np.ones(3)) == 3
    assert np.multiply.accumulate(x).tolist() == [1, 2, 6]
    assert np.subtract.outer(x, x)[2, 0] == 2
    assert np.add.at(x, 0, 5, inplace=False)[0] == 6
    assert (np.add.nin, np.add.nout, np.add.identity) == (2, 1, 0)
    assert pickle.loads(pickle.dumps(np.add.reduce)) is np.add.reduce


def test_transforms_take_the_functions():
    x = np.arange(3.0)
    assert jax.jit(np.add)(x, x).tolist() == [0, 2, 4]
    assert jax.jit(np.sum, static_argnames="axis")(x, axis=0) == 3
    assert jax.grad(np.sin)(0.0) == 1
    assert jax.vmap(np.negative)(x).tolist() == [0, -1, -2]


def test_jitted_functions_keep_their_methods():
    x, A = np.ones(2), np.sparse.eye(2)
    assert np.tanh.lower(x).as_text() == jnp.tanh.lower(x).as_text()
    assert np.nn.relu.defjvp == jax.nn.relu.defjvp
    with pytest.raises(np.DispatchError, match=r"use jax\.jit\(np\.tanh\)\.lower"):
        np.tanh.lower(A)
    assert jax.jit(np.tanh).lower(A).compile()(A).nnz == 2
    assert jax.custom_jvp(np.nn.relu).defjvp != jax.nn.relu.defjvp


@pytest.mark.parametrize(
    "call",
    [
        lambda: np.random.randint(0, 5, 3),
        lambda: np.random.normal(size=3),
        # A type that has not been seen yet takes the slow path, as in a process's first call.
        lambda: np.random.randint(type("Unseen", (int,), {})(0), 5, 3),
        lambda: np.random.choice(np.arange(5), 3),
    ],
)
def test_numpys_way_to_draw_is_told_of_keys(call):
    with pytest.raises(TypeError, match="take a key first"):
        call()
    with pytest.raises(TypeError, match=r"'maxval'$"):
        np.random.randint(np.random.key(0), (3,), 0)


def test_generators_are_not_consumed():
    shapes = (n for n in (2, 3))
    assert np.iterable(shapes)
    assert list(shapes) == [2, 3]


@pytest.mark.parametrize(
    ("module", "name"),
    [(np, "loadtxt"), (np, "ma"), (np.linalg, "LinAlgError"), (np.random, "rand")],
)
def test_numpy_only_names(module, name):
    with pytest.raises(AttributeError, match="only NumPy has it"):
        getattr(module, name)


def test_misspelt_name():
    with pytest.raises(AttributeError, match=r"has no attribute 'sine'$"):
        _ = np.sine


def test_deprecated_names_warn_at_the_caller(scope):
    source = types.ModuleType("theirs")
    source.__getattr__ = lambda name: warnings.warn(name, DeprecationWarning, stacklevel=2) or abs
    source.__all__ = ["__name__"]
    mirror = extend.mirror(source)
    with pytest.warns(DeprecationWarning, match="old") as caught:
        assert mirror.old(np.lazy.full(1, -2)).tolist() == [2]
    assert caught[0].filename == __file__
    with pytest.warns(DeprecationWarning, match="lpmn_values"):
        assert np.scipy.special.lpmn_values.__name__ == "lpmn_values"


def test_import_starts_no_backend_and_stays_light():
    code = (
        "import sys, jnpdispatch, jax\n"
        "jax.config.update('jax_num_cpu_devices', 3)\n"  # an error once a backend has started
        "print({'scipy.sparse', 'jax.experimental.sparse', 'jnpdispatch.nn'} & set(sys.modules))\n"
        "print(jnpdispatch.sin.__doc__.splitlines()[0])"
    )
    # -OO removes docstrings, and asserts too: so the child only prints.
    output = subprocess.check_output([sys.executable, "-OO", "-c", code], text=True)
    assert output.splitlines() == ["set()", "Mirrors :obj:`jax.numpy.sin`."]


@pytest.mark.devices(2)
def test_array_api():
    for x in np.blockarray([[1.0]]), np.sparse.eye(2), np.lazy.eye(2), np.ArrayView(np.ones(2)):
        assert x.__array_namespace__() is np
        assert x.to_device(jax.devices()[1]).device == jax.devices()[1]
        with pytest.raises(ValueError, match="api_version"):
            x.__array_namespace__(api_version="1999.1")
    assert np.__array_api_version__ == jnp.__array_api_version__
    assert np.__array_namespace_info__ is jnp.__array_namespace_info__


def test_scipys_special_functions_find_ours():
    code = (
        "import jnpdispatch as np, scipy.special; print(repr(scipy.special.erf(np.sparse.eye(3))))"
    )
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    run = subprocess.run(
        [sys.executable, "-c", code], text=True, env=environment, capture_output=True
    )
    assert np.special is np.scipy.special
    if version("scipy").startswith("1.15."):  # it looks only in the libraries that it knows
        assert "Call np.to_dense" in run.stderr
    else:
        assert run.stdout == "SparseArray(float32[3,3], nnz=3)\n", run.stderr


def test_mirror_of_another_module(scope):
    source = types.ModuleType("theirs")
    source.double, source.LIMIT = lambda x: 2 * x, 3
    mirror = extend.mirror(source)
    assert (mirror.double(2), mirror.LIMIT) == (4, 3)
    numpy.testing.assert_array_equal(mirror.double(np.lazy.eye(2)), 2 * numpy.eye(2))
    with pytest.raises(np.DispatchError, match=r"double\(BlockArray\).*np.ravel"):
        mirror.double(np.blockarray([[1.0]]))
    mirror.double.register(np.BlockArray)(lambda x: "mine")
    assert mirror.double(x=np.blockarray([[1.0]])) == "mine"
