"""The constructors of np.lazy, with SciPy and NumPy as the oracles of their conventions."""

import functools
import io
import json
import pickle
import zipfile
from pathlib import Path

import jax
import numpy
import pytest
import scipy.linalg

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch.containers.linear.parts import KINDS
from jnpdispatch.testing import assert_allclose, check_container
from tests.solvers.expressions import DENSE, matrix_of, scipy_convolve

pytestmark = pytest.mark.usefixtures("never_densify")
L = np.lazy
close = functools.partial(assert_allclose, rtol=1e-4, atol=1e-4)


def draw(rng, shape, is_complex=False):
    real, imaginary = rng.uniform(-1, 1, (2, *shape))
    return (real + 1j * imaginary).astype("complex64") if is_complex else real.astype("float32")


def assert_is(a, dense):
    """By products from both sides, and by its entries."""

    @jax.jit
    def views(a):
        entries = np.to_dense(np.sparse.asarray(a))
        return a @ np.eye(a.shape[1]), (a.H @ np.eye(a.shape[0])).conj().T, entries, np.diagonal(a)

    *matrices, diagonal = views(L.aslinear(a, *a.shape[::-1]))
    for found in matrices:
        close(found, dense)
    close(diagonal, dense.diagonal())


@pytest.mark.parametrize("mode", ["full", "same", "valid", "wrap"])
@pytest.mark.parametrize(
    ("shape", "kernel_shape"),
    [
        ((7,), (4,)),
        ((5, 6), (3, 2)),
        ((2, 3), (4, 5)),
        ((4, 5), (10, 11)),
        ((11, 11, 2), (11, 10, 1)),
    ],
)
def test_convolve_is_scipys(mode, shape, kernel_shape, rng):
    kernel, x = draw(rng, kernel_shape, is_complex=shape[0] in (4, 7)), draw(rng, shape)
    a, convolve = L.convolve(kernel, shape, mode), lambda x: scipy_convolve(x, kernel, mode)
    close(a @ x, convolve(x))
    assert_is(a, matrix_of(convolve, shape))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (4, 3), (50, 60), (50, None)])
def test_toeplitz_is_scipys(rows, columns, rng):
    c, r = draw(rng, [rows], True), columns and draw(rng, [columns])
    assert_is(L.toeplitz(c, r), scipy.linalg.toeplitz(c, r))


@pytest.mark.parametrize("wrap", [False, True])
def test_diff(wrap, rng):
    x = draw(rng, (3, 1, 4))
    each = [numpy.roll(x, -1, i) - x if wrap else numpy.diff(x, axis=i) for i in range(3)]
    close(L.diff(x.shape, wrap=wrap) @ x, np.blockarray(each))
    close(L.diff(x.shape, (2, 0), wrap) @ x, np.blockarray([each[2], each[0]]))
    close(L.diff(x.shape, -1, wrap) @ x, each[2])
    assert (L.diff(5, wrap=wrap) @ np.ones(5)).shape == ((4 + wrap,),)
    assert_is(L.diff(x.shape, wrap=wrap), DENSE.diff(x.shape, wrap=wrap))


@pytest.mark.parametrize(("axes", "norm"), [(None, None), ((2, 0), "ortho"), ((-1,), "forward")])
def test_fft(axes, norm, rng):
    x = draw(rng, (2, 3, 2, 4))
    a = L.fft(x.shape, axes, norm)
    close(a @ x, numpy.fft.fftn(x, axes=axes, norm=norm))
    close(np.to_dense(a.H), DENSE.fft(x.shape, axes, norm).conj().T)


def test_factors_of_any_type(rng):
    a, b, c = draw(rng, (2, 3)), draw(rng, (4, 2), True), draw(rng, (2, 2))
    product = L.kron(np.sparse.asarray(a), b, np.BlockMatrix([[np.sparse.asarray(c[:1])], [c[1:]]]))
    assert (product.input_shape, product.output_shape) == ((3, 2, 2), (2, 4, 2))
    assert_is(product, numpy.kron(numpy.kron(a, b), c))
    x, square = draw(rng, (2, 3)), a.T @ a
    close(L.kronsum(scipy.sparse.csr_array(c), np.ArrayView(square)) @ x, c @ x + x @ square.T)
    assert_is(L.low_rank(b, np.sparse.asarray(a.T)), b @ a)
    assert_is(L.low_rank(b[:, 0], [1, 2, 3]), numpy.outer(b[:, 0], [1, 2, 3]))


def test_diag_of_any_shape(rng):
    d = np.blockarray({"u": draw(rng, (2, 3)), "p": draw(rng, (4,), True)})
    x = np.blockarray({"p": draw(rng, (4,)), "u": draw(rng, (2, 3))})
    close(L.diag(d) @ x, np.blockarray({name: x[name] * d[name] for name in "pu"}))
    close(np.linalg.solve(L.diag(d), x), np.blockarray({name: x[name] / d[name] for name in "pu"}))
    close(L.diag([[1, 2], [3, 4]]) @ np.ones((2, 2)), [[1, 2], [3, 4]])


def test_half_precision_stays(rng):
    kernel, x = draw(rng, (10, 10)) / 100, draw(rng, (6, 6))
    a = L.convolve(np.asarray(kernel, "bfloat16"), (6, 6), "wrap") + L.eye(36, dtype="bfloat16")
    y = a @ np.asarray(x, "bfloat16")
    found = np.linalg.solve(a, y)
    assert y.dtype == found.dtype == "bfloat16"
    assert_allclose(found.astype("float32"), x, atol=0.02)


def if_square(make):
    return lambda v: make(v, len(v)) if len(v) == len(v.T) else None


MAKERS = {
    "diag": if_square(lambda v, n: L.diag(v[0])),
    "kron": lambda v: L.aslinear(L.kron(v, v[:1, :1] + 2), *v.shape[::-1]),
    "kronsum": if_square(lambda v, n: L.aslinear(L.kronsum(v, v[:1, :1]), n, n)),
    "low_rank": lambda v: L.low_rank(v, numpy.eye(len(v.T), dtype=v.dtype)),
    "convolve": if_square(lambda v, n: L.convolve(v[0], n, "wrap")),
    "toeplitz": lambda v: L.toeplitz(v[:, 0], v[0]),
    "diff": lambda v: (
        L.diff(len(v.T), 0, dtype=v.dtype)
        if len(v) < len(v.T)
        else if_square(lambda v, n: L.diff(n, 0, True, dtype=v.dtype))(v)
    ),
    "fft": if_square(lambda v, n: L.fft(n, dtype=v.dtype)),
    "inv": if_square(lambda v, n: L.inv(v + 3 * numpy.eye(n, dtype=v.dtype))),
}
OWN = ["matmul", "dot", "add", "multiply", "transpose", "conjugate", "kron", "concatenate", "trace"]
OWN += [f"linalg.{name}" for name in ("solve", "inv", "slogdet", "det", "eigvalsh", "matrix_power")]


def conformance(name, **options):
    def make(values):
        is_matrix = values.ndim == 2 and values.dtype.kind in "fc" and values.size
        return MAKERS[name](values) if is_matrix else None

    report = check_container(make, tolerance=1e-3, **options)
    report.assert_ok()
    assert len(report.right) > 1 and not report.refused


@pytest.mark.parametrize(
    "name",
    [x if x == "convolve" else pytest.param(x, marks=pytest.mark.exhaustive) for x in MAKERS],
)
def test_the_functions_with_a_rule_pass_every_check(name):
    # A square diff is singular, and which elements are then inf and which NaN is not defined.
    conformance(name, functions=OWN, skip=["linalg.solve", "linalg.inv"] * (name == "diff"))


def examples():
    v = numpy.arange(1, 13, dtype="float32").reshape(3, 4) ** 0.5
    square, named = v[:, :3] + 3 * numpy.eye(3, dtype="float32"), {"u": v[:2], "p": v[2] * 1j}
    return {name: make(square if name != "diff" else v) for name, make in MAKERS.items()} | {
        "named": L.diag(np.blockarray(named)),
        "stack": np.vstack([L.diff((3, 4)), L.convolve(v, (3, 4), "same")]).H,
        "mixed": L.aslinear(np.sparse.asarray(v)).H @ np.BlockMatrix([[L.fft(3)]]),
    }


def saved(a):
    np.save(file := io.BytesIO(), a)
    return file.getvalue()


def test_files_and_pickles():
    for a in examples().values():
        for kept in np.load(io.BytesIO(saved(a))), pickle.loads(pickle.dumps(a)):
            assert jax.tree.structure(kept) == jax.tree.structure(a)
            jax.tree.map(numpy.testing.assert_array_equal, kept, a)
    with pytest.raises(TypeError, match="of a function cannot be pickled or saved"):
        saved(np.LinearMap(np.cumsum, 3))


def test_what_was_stored_still_opens():
    folder = Path(__file__).parents[2] / "data"
    files = "maps.npz", "maps-0.6.0.npz", "imaging-0.6.0.npz"
    kept = {name: x for file in files for name, x in dict(np.load(folder / file)).items()}
    maps = {name: a for name, a in kept.items() if isinstance(a, np.LinearMap)}
    pickled = pickle.loads(numpy.asarray(kept["pickle"]).tobytes())
    for name, a in [*maps.items(), *pickled.items()]:
        close(np.to_dense(a), kept[f"dense {name}"])
    held = {type(part) for a in maps.values() for part in a._part.within()}
    assert [kind for kind, cls in KINDS.items() if cls not in held] == ["applied"]  # not in files


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"convolution"', '"wavelet"', "kind 'wavelet'. Upgrade"),
        ('"inputs": [5]', '"inputs": [6]', "corrupt"),
        ('"kernel_shape": [2]', '"kernel_shape": [3]', "corrupt"),
        ('"shape": [6, 5]', '"shape": [7, 5]', "corrupt"),
        ('"starts"', '"stops"', "corrupt"),
    ],
)
def test_a_damaged_file_is_refused(old, new, message):
    source, damaged = zipfile.ZipFile(io.BytesIO(saved(L.convolve([1, 2], 5)))), io.BytesIO()
    with zipfile.ZipFile(damaged, "w") as archive:
        manifest, *others = source.namelist()
        text = json.dumps(json.loads(source.read(manifest)))
        assert old in text
        archive.writestr(manifest, text.replace(old, new))
        for name in others:
            archive.writestr(name, source.read(name))
    with pytest.raises(extend.FileFormatError, match=message):
        np.load(io.BytesIO(damaged.getvalue()))


def test_new_values_compile_nothing(rng, compiles):
    def smooth(kernel, weight, y):
        h, d = L.convolve(kernel, y.shape, "wrap"), L.diff(y.shape, wrap=True)
        return np.linalg.solve(h.T @ h + weight * d.T @ d, h.T @ y)

    smooth(draw(rng, (3, 3)), 0.5, draw(rng, (6, 5)))
    before = len(compiles)
    smooth(draw(rng, (3, 3)), 0.7, draw(rng, (6, 5)))
    assert len(compiles) == before


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: L.convolve(np.ones(3), (4, 5)), ValueError, r"convolve.*\(3,\).*\(4, 5\)"),
        (lambda: L.convolve(np.ones((5, 2)), (4, 5), "valid"), ValueError, r"\(5, 2\).*\(4, 5\)"),
        (lambda: L.convolve(np.ones(3), 4, "mirror"), ValueError, "mode must be"),
        (lambda: L.convolve(np.ones(0), 4), ValueError, "empty"),
        (
            lambda: L.convolve(np.ones((2, 2)), (4, 5)) @ np.ones((5, 4)),
            TypeError,
            r"\(4, 5\).*\(5, 4\)",
        ),
        (
            lambda: L.diag(np.ones((4, 5))) + L.diag(np.ones((5, 4))),
            TypeError,
            r"\(4, 5\).*\(5, 4\)",
        ),
        (lambda: L.low_rank(np.ones((4, 2)), np.ones((4, 3))), ValueError, r"\(4, 2\).*\(4, 3\)"),
        (lambda: L.kronsum(np.eye(2), np.eye(2, 3)), ValueError, r"square.*\(2, 3\)"),
        (lambda: L.kron(np.ones(3), np.eye(2)), TypeError, r"np.lazy.kron takes a matrix.*\(3,\)"),
        (lambda: L.kron(), TypeError, "at least one"),
        (lambda: L.toeplitz(np.ones((2, 2))), ValueError, r"toeplitz.*\(2, 2\)"),
        (lambda: L.diff((3, 4), 2), ValueError, "np.lazy.diff.*axis 2"),
        (lambda: L.fft((3, 4), norm="unit"), ValueError, "norm must be"),
        (lambda: L.inv(L.diff(4, 0)), ValueError, r"np.lazy.inv.*\[3,4\].*not square"),
        (lambda: jax.vmap(L.diag)(np.ones((2, 3))).T, ValueError, "batch of maps"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
