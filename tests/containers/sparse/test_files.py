"""SciPy's .npz and Matrix Market."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import jax
import numpy
import pytest
import scipy.io
import scipy.sparse

import jnpdispatch as np
from tests.helpers import assert_identical, assert_same, holey


@pytest.mark.parametrize("name", ["a.npz", "a.mtx", "a.mtx.gz", "a.npz.gz"])
@pytest.mark.parametrize("dtype", ["float32", "complex64", "int32"])
def test_scipy_formats(tmp_path, name, dtype):
    values = (numpy.array([[10, 0, -25], [0, 1, 0]]) / 3).astype(dtype)
    np.sparse.save(tmp_path / name, np.sparse.asarray(values))
    assert_same(np.sparse.load(tmp_path / name).astype(dtype), values, 0)
    if name == "a.npz":
        numpy.testing.assert_array_equal(scipy.sparse.load_npz(tmp_path / name).toarray(), values)


MARKET = (
    "%%MatrixMarket matrix coordinate real symmetric\n% a comment, é\n2 2 2\n1 1 1.5\n2 1 -2e0\n"
)


@pytest.mark.parametrize(
    "data",
    [
        MARKET.encode(),
        MARKET.replace("\n", "\r\n").encode("utf-8-sig"),
        MARKET.encode("utf-16"),
        MARKET.rstrip().encode("latin-1"),
        gzip.compress(MARKET.replace("\n", "\r\n").encode()),
        MARKET.replace("e0", "D0").encode(),
    ],
    ids=["plain", "windows", "utf-16", "unterminated", "gzip", "fortran"],
)
def test_matrix_market_as_people_save_it(data):
    assert np.to_dense(np.sparse.load(io.BytesIO(data))).tolist() == [[1.5, -2], [-2, 0]]


@pytest.mark.parametrize(
    "text",
    [
        MARKET.replace("1.5", "1,5"),
        MARKET.replace("1.5", "1 500.5"),
        MARKET.replace("1.5", "1.500.5"),
        MARKET.replace("2 2 2", "2 2 3"),
        MARKET.replace("2 2 2", f"2 2 {10**14}"),
        MARKET.replace("2 1 -", "3 1 -"),
        MARKET.replace("real", "integer"),
        "",
        "hello",
    ],
)
def test_bad_matrix_market(text):
    with pytest.raises(np.FileFormatError, match="load cannot read"):
        np.sparse.load(io.BytesIO(text.encode()))


def read(text, **options):
    return np.sparse.load(io.BytesIO(text.encode() if isinstance(text, str) else text), **options)


def market(field, *entries):
    lines = [f"%%MatrixMarket matrix coordinate {field} general", f"2 2 {len(entries)}", *entries]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("field", "entry", "value"),
    [
        ("integer", "1 2 3.0", 3),
        ("integer", "1 2 1.5e1", 15),
        ("integer", "+1 2 +3", 3),
        ("pattern", "1 2 1", 1.0),
        ("pattern", "1 2", 1.0),
        ("real", "1 2 3 % note", 3.0),
        ("real", "1 2 +1.5E+00", 1.5),
        ("real", "\t1\t2\t-Inf", -numpy.inf),
        ("float", "1 2 3", 3.0),
        ("Complex", "1 2 +1 -2d0%", 1 - 2j),
    ],
)
def test_matrix_market_as_other_programs_write_it(field, entry, value):
    assert_same(read(market(field, entry)), np.array([[0, value], [0, 0]]))


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("layout", [numpy.asarray, scipy.sparse.coo_array])
def test_every_symmetry_and_no_short_file(rng, symmetry, layout):
    a = holey(rng, (3, 3), 1, "complex64")
    a = {
        "general": a,
        "symmetric": a + a.T,
        "skew-symmetric": a - a.T,
        "hermitian": a + a.T.conj(),
    }[symmetry]
    scipy.io.mmwrite(stream := io.BytesIO(), layout(a), symmetry=symmetry)
    assert_same(read(stream.getvalue()).astype("complex64"), a)
    with pytest.raises(np.FileFormatError, match="cut short"):
        read(stream.getvalue().rstrip().rpartition(b"\n")[0])


def tarred(text):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("a/a.mtx")
        member.size = len(text)
        archive.addfile(member, io.BytesIO(text.encode()))
    return stream.getvalue()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (market("integer", "1 2 3.5"), "integer matrix, but has the value 3.5"),
        (market("pattern", "1 2 2"), "line 3 is not an entry of a pattern"),
        (market("real", "1 1 1", "% note", "1 2 x"), "line 5"),
        (market("real", "1 2 1e400"), "too large"),
        (market("integer", f"1 2 {2**64}"), "range"),
        (market("text", "1 2 3"), "'text' in place of .*real"),
        ("%%MatrixMarket vector coordinate real general\n2 1\n1 3\n", "a vector"),
        (tarred(market("real", "1 2 3")), "tar archive"),
        (market("real", "1 2 1.5").replace("2 2 1\n", ""), "no size line"),
        (market("real", "1 2 3").replace("2 2 1\n", ""), "wrong or missing"),
        (market("real", "1 2 3", "2 1 3").replace("general", "symmetric"), "both triangles"),
        (gzip.compress(MARKET.encode())[:-9], "truncated"),
    ],
    ids=lambda x: x if len(x) < 45 and isinstance(x, str) else "",
)
def test_the_message_names_the_cause(text, cause):
    with pytest.raises(np.FileFormatError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (market("integer", *["1 1 2000000000"] * 2), 4 * 10**9),
        (market("real", "1 1 1e60"), 1e60),
        (market("real", *["1 1 2e38"] * 2), 4e38),
        (market("complex", "1 1 inf 1e60"), complex(numpy.inf, 1e60)),
    ],
    ids=["integers", "real", "sum", "complex"],
)
def test_values_that_need_x64(text, value):
    with jax.enable_x64(False), pytest.raises(OverflowError, match="jax_enable_x64"):
        read(text)
    with jax.enable_x64(True):
        assert read(text).values.tolist() == [value]


def test_expansion_has_a_limit():
    text = (MARKET + "\n" * 10**5).encode()
    scipy.sparse.save_npz(stream := io.BytesIO(), scipy.sparse.eye_array(10**5))
    for data in gzip.compress(text), bz2.compress(text), stream.getvalue():
        assert read(data).nnz
        with pytest.raises(np.FileFormatError, match=r"more than 1,000 bytes.*max_bytes"):
            read(data, max_bytes=1000)
    with pytest.raises(np.FileFormatError, match="more than 268,435,456 bytes"):
        read(gzip.compress(b"\n" * 2**24) * 300)


def test_an_npz_that_declares_more_than_it_holds():
    with (
        zipfile.ZipFile(stream := io.BytesIO(), "w") as archive,
        archive.open("data.npy", "w") as f,
    ):
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**11,)}
        numpy.lib.format.write_array_header_1_0(f, header)
    with pytest.raises(np.FileFormatError, match="declares more values"):
        read(stream.getvalue())
    numpy.savez(stream := io.BytesIO(), x=numpy.ones(2))
    with pytest.raises(np.FileFormatError, match="not a sparse matrix"):
        read(stream.getvalue())


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "dia"])
def test_every_format_that_scipy_saves(rng, format):
    values = holey(rng, (4, 6))
    scipy.sparse.save_npz(stream := io.BytesIO(), scipy.sparse.csr_matrix(values).asformat(format))
    assert_same(read(stream.getvalue()), values)


@pytest.mark.parametrize(
    ("name", "shape", "value"),
    [
        ("a.npz", (5,), numpy.float32(1)),
        ("a.npz", (2, 3, 4), numpy.True_),
        ("a.npz", (2**33, 2), numpy.float32(1)),
        ("a.mtx", (2**33, 2), numpy.float32(1)),
        ("a.mtx", (2, 2), numpy.uint32(4 * 10**9)),
    ],
)
def test_what_is_saved_loads_back(tmp_path, name, shape, value):
    for count in 1, 0:
        x = np.sparse.from_coo(numpy.full(count, value), [[n - 1] * count for n in shape], shape)
        np.sparse.save(tmp_path / name, x)
        assert_identical(np.sparse.load(tmp_path / name).astype(x.dtype), x)


def test_an_array_without_axes_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"np.sparse.save: .*without axes"):
        np.sparse.save(tmp_path / "a", np.sparse.asarray(1.0))
    assert not list(tmp_path.iterdir())


def written(write, *args, **kwargs):
    write(stream := io.BytesIO(), *args, **kwargs)
    return io.BytesIO(stream.getvalue())


@pytest.mark.parametrize("named", [{}, {"format": "coo"}])
def test_a_file_of_pydatas_sparse(named):
    members = {"coords": [[0], [1]], "data": [2.0], "shape": [2, 2], **named}
    loaded = np.sparse.load(written(numpy.savez, fill_value=0.0, **members))
    assert np.to_dense(loaded).tolist() == [[0, 2], [0, 0]]
    for fill in 1, numpy.nan:
        with pytest.raises(np.FileFormatError, match=f"fill value is {fill}"):
            np.sparse.load(written(numpy.savez, fill_value=fill, **members))


def test_other_formats_are_named_with_their_reader():
    matrix = scipy.sparse.csc_array(numpy.array([[1.5, 0], [0, 2]]))
    scipy.io.hb_write(text := io.StringIO(), matrix)
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr("README", "")
        archive.writestr("a/b.mtx", MARKET)
    for data, message in [
        (written(scipy.io.savemat, {"A": matrix}).read(), "MATLAB.*loadmat"),
        (written(scipy.io.savemat, {"A": matrix}, format="4").read(), "MATLAB 4.*loadmat"),
        (text.getvalue().encode(), "Harwell-Boeing.*hb_read"),
        (gzip.compress(text.getvalue().replace("\n", "\r\n").encode()), "hb_read"),
        (zipped.getvalue(), r"zip archive.*open\('a/b.mtx'\)"),
        (written(numpy.save, matrix.toarray()).read(), r"np\.load"),
        (written(np.save, np.sparse.eye(2)).read(), r"np\.load"),
        (lzma.compress(MARKET.encode()), r"lzma\.open"),
        (("x" + "é" * 200).encode(), "does not start with %%MatrixMarket"),
    ]:
        with pytest.raises(np.FileFormatError, match=message):
            np.sparse.load(io.BytesIO(data))
    packed = io.BytesIO(lzma.compress(MARKET.encode()))
    with zipfile.ZipFile(zipped).open("a/b.mtx") as member, lzma.open(packed) as unpacked:
        for stream in member, unpacked:
            assert np.to_dense(np.sparse.load(stream)).tolist() == [[1.5, -2], [-2, 0]]
