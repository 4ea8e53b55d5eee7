"""Matrix Market text. SciPy converts the numbers, once the text is known to mean what it reads.

By itself SciPy stops reading a line at the first odd character, so that ``1,5`` would be 1, and
fills a short file with zeros. Every function here raises ``ValueError`` for a bad file.
"""

import io
import json
import re
from typing import Any, NamedTuple

import numpy

from ..coordinates import linearize

_FIELDS = {"float": "real", "double": "real"}
_WHOLE = rb"[-+]?\d++"
_REAL = rb"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:[ed][-+]?\d++)?|inf(?:inity)?|nan)"
_ONE = rb"(?:[ \t]++\+?1(?:\.0*+)?(?:[ed][-+]?0++)?)?"
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")
_VALUES = {
    "pattern": [],
    "integer": [_WHOLE],
    "unsigned-integer": [rb"\+?\d++"],
    "real": [_REAL],
    "complex": [_REAL, _REAL],
}


class _Header(NamedTuple):
    layout: str
    field: str
    symmetry: str
    sizes: tuple[int, ...]

    @property
    def entries(self) -> int:
        rows, columns, *declared = self.sizes
        if declared or self.symmetry == "general":
            return declared[0] if declared else rows * columns
        return rows * (rows + (-1 if self.symmetry == "skew-symmetric" else 1)) // 2

    def encode(self) -> bytes:
        kind, sizes = " ".join(self[:3]), " ".join(map(str, self.sizes))
        return f"%%MatrixMarket matrix {kind}\n{sizes}\n".encode()


def _banner(line: bytes) -> tuple[str, str, str]:
    words = line[:200].decode(errors="replace").split()
    if words[:1] not in (["%%matrixmarket"], ["%matrixmarket"]):
        raise ValueError("it does not start with %%MatrixMarket")
    if words[1:2] == ["vector"]:
        raise ValueError("it holds a vector, not a matrix. Save it as a matrix with one column")
    _, kind, layout, field, symmetry, *_ = *words, "", "", "", ""
    field = _FIELDS.get(field, field)
    for word, known in (
        (kind, ["matrix"]),
        (layout, ["coordinate", "array"]),
        (field, [name for name in _VALUES if (layout, name) != ("array", "pattern")]),
        (symmetry, _SYMMETRIES),
    ):
        if word not in known:
            raise ValueError(f"its first line has {word!r} in place of {' or '.join(known)}")
    return layout, field, symmetry


def _split(text: bytes) -> tuple[_Header, bytes]:
    """The header, and the text with that and all comments blanked, so that lines keep numbers."""
    start = len(text) - len(text.lstrip())
    layout, field, symmetry = _banner(text[start : text.find(b"\n", start)])
    text = re.sub(rb"%[^\n]*+", b"", text)
    wanted = ["rows", "columns", "entries"][: 2 + (layout == "coordinate")]
    line = re.match(rb"\s*+(%s)[ \t]*+\n" % rb"[ \t]++".join([rb"\d{1,18}"] * len(wanted)), text)
    if line is None:
        raise ValueError(f"it has no size line ({', '.join(wanted)}) before its entries")
    header = _Header(layout, field, symmetry, tuple(map(int, line[1].split())))
    if symmetry != "general" and header.sizes[0] != header.sizes[1]:
        raise ValueError(f"it is {symmetry}, but its size line is not square")
    return header, b"\n" * line[0].count(b"\n") + text[line.end() :]


def _first_bad_line(header: _Header, body: bytes) -> str | None:
    fields = [rb"\+?\d++"] * 2 * (header.layout == "coordinate") + _VALUES[header.field]
    entry = rb"[ \t]++".join(fields) + _ONE * (header.field == "pattern")
    good = re.match(rb"(?:\s*+%s[ \t]*+\n)*+\s*+" % entry, body)
    assert good is not None
    if good.end() == len(body):
        return None
    line = body[good.end() : good.end() + 60].split(b"\n")[0].decode(errors="replace")
    number = body.count(b"\n", 0, good.end()) + 1
    return f"line {number} is not an entry of a {header.field} matrix: {line!r}"


def _count_entries(body: bytes) -> int:
    ends = numpy.frombuffer(body.translate(None, b" \t\v\f"), numpy.uint8) == ord("\n")
    return int(numpy.count_nonzero(ends[1:] > ends[:-1]))


def _convert(header: _Header, body: bytes) -> Any:
    import scipy.io
    import scipy.sparse

    if (count := _count_entries(body)) != header.entries:
        raise ValueError(
            f"its size line, {' '.join(map(str, header.sizes))!r}, calls for {header.entries} "
            f"entries, but it has {count}. It is cut short, or that line is wrong or missing"
        )
    # Without plus signs and Fortran's exponents, which SciPy does not read.
    text = header.encode() + body.lstrip().translate(bytes.maketrans(b"d", b"e"), b"+\v\f")
    try:
        matrix = scipy.io.mmread(io.BytesIO(text), spmatrix=False)
    except OverflowError as error:
        raise ValueError(str(error)) from error
    matrix = scipy.sparse.coo_array(matrix)
    if numpy.isinf(matrix.data).any() and b"inf" not in body:
        raise ValueError("it has a value too large for float64")
    return matrix


def _check_one_triangle(header: _Header, matrix: Any) -> None:
    """SciPy lists the file's entries first. Any that is given on both sides would count twice."""
    rows, columns = (c[: header.entries] for c in matrix.coords)
    above, below = rows < columns, rows > columns
    if above.any() and below.any():
        given = linearize([rows[above], columns[above]], matrix.shape, above.sum())
        mirrored = linearize([columns[below], rows[below]], matrix.shape, below.sum())
        if numpy.intersect1d(given, mirrored).size:
            raise ValueError(f"it is {header.symmetry}, yet lists both triangles. Call it general")


def read(data: bytes) -> Any:
    """A ``coo_array``, which may have duplicates."""
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()
    header, body = _split(text.encode().lower() + b"\n")
    del text
    read_as, fault = header, _first_bad_line(header, body)
    if fault and header.field.endswith("integer"):  # whole numbers may be written as 3.0
        read_as = header._replace(field="real")
    if fault and (read_as is header or _first_bad_line(read_as, body)):
        raise ValueError(fault)
    matrix = _convert(read_as, body)
    if read_as is not header:
        exact = (abs(matrix.data) < 2**53) & (matrix.data == numpy.round(matrix.data))
        if not exact.all():
            raise ValueError(f"it is an integer matrix, but has the value {matrix.data[~exact][0]}")
        matrix.data = matrix.data.astype(numpy.int64)
    if header.symmetry != "general" and header.layout == "coordinate":
        _check_one_triangle(header, matrix)
    return matrix


def write(stream: io.BytesIO, matrix: Any) -> None:
    import scipy.io

    if matrix.ndim != 2:
        raise ValueError(
            f"np.sparse.save: Matrix Market holds matrices, not the shape {matrix.shape}."
        )
    if matrix.dtype.kind in "biu":
        # Not every program reads the unsigned field, so it is used only where values need it.
        is_large = matrix.dtype.kind == "u" and matrix.data.max(initial=0) >= 2**31
        matrix = matrix.astype(numpy.uint64 if is_large else numpy.int64)
    scipy.io.mmwrite(stream, matrix, symmetry="general")
