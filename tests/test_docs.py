"""The manual's code and the examples."""

import importlib
import re
import runpy
import sys
from pathlib import Path

import jax
import numpy
import pytest
import skimage.data
from PIL import Image

import jnpdispatch as np
from jnpdispatch import extend
from jnpdispatch.testing import check_container
from tests import needs
from tests.helpers import assert_same, run_doctest, worked_example

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "docs" / "examples"
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if ">>>" in page.read_text()
]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch, scope):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page, request):
    if page.name == "devices.md":
        request.node.add_marker(pytest.mark.devices(4))
        needs.skip_if_lacking(request.node)
    if page.name == "scico.md":
        request.getfixturevalue("scico")
    run_doctest(page.read_text().replace("```", ""), page.name)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(example, *arguments, figures=r"([\d.]+) dB"):
        monkeypatch.setattr(sys, "argv", [example, *arguments, "--output", "figure.png"])
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")
        assert Image.open("figure.png").width > 1000
        return [float(x) for x in re.findall(figures, capsys.readouterr().out)]

    return run


@pytest.mark.parametrize(
    ("command", "gain"),
    [
        ("tv_denoise.py", 7),
        ("patch_filter.py", 4),
        ("super_resolution.py", 3),
        ("sparse_coding.py", 5),
        ("ct_reconstruction.py --rounds 8", 2),
    ],
)
def test_examples_improve_the_image(run, command, gain):
    before, after = run(*command.split())
    assert after > before + gain


def test_the_graph_network_learns_from_one_program(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["graph_network.py", "--steps", "100"])
    runpy.run_path(str(EXAMPLES / "graph_network.py"), run_name="__main__")
    shown = capsys.readouterr().out
    guessed, learnt = map(float, re.findall(r"([\d.]+) Å²", shown))
    assert learnt < guessed / 3 and "compilations: 1\n" in shown
    assert Image.open("graph_network.png").width > 1000


@pytest.mark.exhaustive
def test_the_beam_stiffens_at_one_volume(run):
    assert len((EXAMPLES / "topology_optimisation.py").read_text().splitlines()) < 100
    first, last, volume = run("topology_optimisation.py", "--height", "20", figures=r"\d+\.\d+")
    assert first == pytest.approx(1007, abs=0.1)  # the 60 x 20 MBB beam at a uniform density
    assert last < 230 and volume == 0.5


def test_newtons_method_converges(run):
    first, last = run("newton_pde.py", "--size", "24", figures=r"\d\.\de[+-]\d+")
    assert last < 1e-10 * first


def test_the_conductivity_is_found_again(run):
    before, after = run("finite_elements.py", "--size", "16", figures=r"([\d.]+)%")
    assert after < before / 3


@pytest.mark.exhaustive
def test_the_growth_rate_is_found_again(run):
    true, fitted = run("reaction_diffusion.py", "--size", "24", figures=r"\d\.\d+")
    assert fitted == pytest.approx(true, rel=0.02)


@pytest.mark.exhaustive
def test_the_width_of_the_blur_is_found_again(run):
    Image.fromarray(skimage.data.camera()[64:256, 160:352]).save("face.png")
    true, blurred, _, guessed, fitted, best = run("tv_deblur.py", "face.png", figures=r"\d+\.\d+")
    assert fitted == pytest.approx(true, rel=0.05) and best > guessed + 1 > blurred + 1


def test_the_most_likely_process_predicts_better(run):
    guessed, best = run("gaussian_process.py", figures=r"([\d.]+) m\b")
    assert best < guessed / 2


def test_the_fitted_field_knows_its_own_uncertainty(run):
    (covered,) = run("matern_field.py", "--stride", "3", figures=r"([\d.]+)% of them")
    assert 90 < covered < 99


def test_kinds_of_image(run):
    ramp = numpy.linspace(0, 1, 24 * 32).reshape(24, 32)
    colour = numpy.stack([ramp, ramp[::-1], ramp * 0, ramp * 0 + 0.6], -1)
    Image.fromarray((ramp * 65535).astype("uint16")).save("deep.png")
    Image.fromarray((colour * 255).astype("uint8")).save("alpha.png")
    read_image = importlib.import_module("images").read_image
    numpy.testing.assert_allclose(read_image("deep.png"), ramp, atol=1e-4)
    numpy.testing.assert_allclose(read_image("alpha.png"), 0.6 * colour[..., :3] + 0.4, atol=0.01)
    for example in "tv_denoise.py", "patch_filter.py":
        before, after = run(example, "alpha.png")
        assert after > before + 4


@pytest.mark.parametrize("content", [None, b"", b"\x89PNG\r\n\x1a\nbroken"])
def test_unreadable_image(run, content):
    if content is not None:
        Path("bad.png").write_bytes(content)
    with pytest.raises(SystemExit, match=r"^Cannot read bad.png: [^\n]+$"):
        run("tv_denoise.py", "bad.png")


@pytest.mark.parametrize("name", ["diagonal", "quantity", "low_rank", "masked"])
def test_a_worked_type_is_short(name):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 80


def test_diagonal():
    Diagonal = worked_example("diagonal").Diagonal

    def make(values):
        return Diagonal(np.diag(values)) if values.shape == (4, 4) else None

    names = [
        "sin",
        "cos",
        "add",
        "multiply",
        "sum",
        "trace",
        "matmul",
        "linalg.inv",
        "operator.matmul",
    ]
    check_container(make, functions=names).assert_ok()
    x = np.blockarray([Diagonal(np.array([1.0, 2.0])), np.ones(3)])
    with np.options(densify="raise"):
        assert isinstance(np.tanh(2 * x + x)[0], Diagonal)
        assert np.sum(x) == jax.jit(np.sum)(x) == 6
    np.save("x", x)
    assert_same(np.load("x.npy"), x)


def test_quantity():
    Quantity = worked_example("quantity").Quantity
    names = [
        "add",
        "divide",
        "sum",
        "sqrt",
        "where",
        "argmax",
        "matmul",
        "linalg.norm",
        "concatenate",
    ]
    report = check_container(
        lambda v: Quantity(np.asarray(v), (0, 0, 0)) if v.dtype != bool else None,
        lambda q: q.value,
        functions=names,
    )
    report.assert_ok()
    assert not report.refused
    metres = np.blockarray(
        [Quantity(np.array([3.0]), (1, 0, 0)), Quantity(np.array([[0.0, 4.0]]), (1, 0, 0))]
    )
    for f, value, unit in (
        (np.sum, 7, 1),
        (np.mean, 7 / 3, 1),
        (np.max, 4, 1),
        (np.linalg.norm, 5, 1),
        (lambda x: np.vdot(x, x), 25, 2),
    ):
        for result in f(metres), jax.jit(f)(metres):
            assert (result.value, result.unit) == (pytest.approx(value), (unit, 0, 0))
    assert (metres / Quantity(2.0, (0, 0, 1)))[1].unit == (1, 0, -1)
    with pytest.raises(extend.DispatchError, match="units differ"):
        metres + 1
