"""The examples of the installed SciPy's docstrings, run as they are and with the import changed."""

import ast
import contextlib
import doctest
import inspect
import itertools
import warnings

import jax
import numpy
import scipy.sparse
import scipy.sparse.linalg

from jnpdispatch.scipy import sparse
from jnpdispatch.scipy.sparse._mirror import change_imports
from tests.left_out import pinned

CUT_SHORT = "SciPy raises at "


def documented():
    for module in scipy.sparse, scipy.sparse.linalg:
        for name in module.__all__:
            if not inspect.ismodule(found := getattr(module, name)):
                yield name, found
    for name in dir(scipy.sparse.csr_array):
        if not name.startswith("_"):
            yield f"csr_array.{name}", getattr(scipy.sparse.csr_array, name)


def statements(found):
    """Up to the first figure. SciPy marks those whose results depend on rounding or on chance."""
    examples = doctest.DocTestParser().get_examples(inspect.getdoc(found) or "")
    drawn = itertools.takewhile(lambda x: "plt." not in x.source, examples)
    return [(x.source, "may vary" in x.want) for x in drawn]


def plain(x):
    """What a reader sees of a result, as numbers and words."""
    if sparse.issparse(x):
        return [type(x).__name__, x.nnz, numpy.asarray(x.toarray())]
    if isinstance(x, type):
        return x.__name__
    if isinstance(x, list | tuple):
        return list(map(plain, x))
    assert not isinstance(x, jax.Array)
    if isinstance(x, numpy.ndarray | numpy.generic | float | int | complex | str | None):
        return x
    return x.kind if isinstance(x, numpy.dtype) else getattr(x, "shape", type(x).__name__)


def run(sources, namespace, monkeypatch):
    """Yield what each statement shows."""
    shown, seeds, generator = [], itertools.count(), numpy.random.Generator
    namespace |= {"np": numpy, "print": lambda *args, **_: shown.append(plain(args))}

    def seeded(seed=None):
        if isinstance(seed, generator):
            return seed
        return generator(numpy.random.PCG64(next(seeds) if seed is None else seed))

    monkeypatch.setattr(numpy.random, "default_rng", seeded)
    numpy.random.seed(0)  # noqa: NPY002
    for source in sources:
        if (body := ast.parse(source).body) and isinstance(body[0], ast.Expr):
            shown.append(plain(eval(source.strip(), namespace)))
        else:
            exec(source, namespace)
        yield source, shown.copy()
        shown.clear()


def agree(ours, theirs):
    if isinstance(theirs, list):
        return isinstance(ours, list) and len(ours) == len(theirs) and all(map(agree, ours, theirs))
    if theirs is None or isinstance(theirs, str):
        return ours == theirs
    return numpy.shape(ours) == numpy.shape(theirs) and numpy.allclose(
        ours, theirs, rtol=1e-6, atol=1e-8, equal_nan=True
    )


def outcome(examples, monkeypatch):
    sources, may_vary = zip(*examples, strict=True)
    wanted, found = [], []
    with contextlib.suppress(TypeError):  # in SciPy itself, which left_out.toml must then list
        wanted.extend(run(sources, {}, monkeypatch))
    changed = [change_imports(source) for source, _ in wanted]
    found.extend(run(changed, {}, monkeypatch))
    for (source, ours), (_, theirs), varies in zip(found, wanted, may_vary, strict=False):
        if not (varies or agree(ours, theirs)):
            return f"{source}: {ours} for {theirs}"
    return "same" if len(wanted) == len(sources) else CUT_SHORT + sources[len(wanted)].strip()


def test_scipys_examples_give_scipys_values(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    outcomes = {}
    for name, found in documented():
        if examples := statements(found):
            with warnings.catch_warnings(action="ignore"):
                outcomes[name] = outcome(examples, monkeypatch)
    scipy.sparse.linalg.use_solver(useUmfpack=False)  # its example leaves this on
    cut = {f"{name}: {x.removeprefix(CUT_SHORT)}" for name, x in outcomes.items() if CUT_SHORT in x}
    assert cut == pinned("scipy_examples")
    assert {name: x for name, x in outcomes.items() if x != "same" and CUT_SHORT not in x} == {}
    assert {"csr_array", "spsolve", "eigsh"} <= {name.rpartition(".")[2] for name in outcomes}
