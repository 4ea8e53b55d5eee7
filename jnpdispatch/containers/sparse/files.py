"""SciPy's ``.npz`` and Matrix Market files, through SciPy."""

import bz2
import gzip
import io
import os
import re
import zipfile
import zlib
from typing import Any

import numpy

from jnpdispatch import extend

from .array import SparseArray
from .construct import asarray

_DECOMPRESSORS = {b"\x1f\x8b": gzip.decompress, b"BZ": bz2.decompress}
_CORRUPTION = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    NotImplementedError,
    OSError,
    OverflowError,
    RuntimeError,
    TypeError,
    ValueError,
)


def _parse(data: bytes) -> Any:
    import scipy.io
    import scipy.sparse

    data = _DECOMPRESSORS.get(data[:2], bytes)(data)
    if data.startswith(b"PK"):
        matrix = scipy.sparse.load_npz(io.BytesIO(data))
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)  # SciPy's C++ trusts the index pointers
        return matrix
    is_utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    data = data.decode("utf-16").encode() if is_utf16 else data.removeprefix(b"\xef\xbb\xbf")
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").strip() + b"\n"
    if b"\0" in data:
        raise ValueError("it is not text")
    _, _, declared, layout, field, _ = scipy.io.mminfo(io.BytesIO(data))
    if declared > 2 * len(data):
        raise ValueError(f"it declares {declared} entries, but has only {len(data)} bytes")
    return scipy.io.mmread(io.BytesIO(_checked_entries(data, layout, field)), spmatrix=False)


def _checked_entries(data: bytes, layout: str, field: str) -> bytes:
    """The text, with Fortran's exponents respelt, once every entry is seen to be well formed.

    SciPy stops reading a line at the first odd character, so that ``1,5`` would be 1.
    """
    header = re.match(rb"(?:[ \t]*(?:%[^\n]*)?\n)*[^\n]*\n", data)
    assert header is not None
    is_whole = field.endswith("integer")
    value = (
        rb"[-+]?\d++"
        if is_whole
        else rb"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:[ed][-+]?\d++)?|inf(?:inity)?|nan)"
    )
    fields = [rb"\d++"] * 2 * (layout == "coordinate") + [value] * {"pattern": 0, "complex": 2}.get(
        field, 1
    )
    lines = re.compile(rb"(?:[ \t]*+(?:%s[ \t]*+)?\n)*+" % rb"[ \t]++".join(fields), re.IGNORECASE)
    good = lines.match(data, header.end())
    if good and good.end() < len(data):
        number, line = (
            data.count(b"\n", 0, good.end()) + 1,
            data[good.end() : good.end() + 60].split(b"\n")[0],
        )
        raise ValueError(
            f"line {number} is not an entry of a {field} matrix: {line.decode('latin-1')!r}"
        )
    return data[: header.end()] + data[header.end() :].translate(bytes.maketrans(b"dD", b"ee"))


def load(file: Any) -> SparseArray:
    """Read SciPy's ``.npz`` or Matrix Market, gzipped or not, from a path or a binary file.

    The format is told by the content, not by the name.
    """
    if hasattr(file, "read"):
        name, data = getattr(file, "name", "the file"), file.read()
    else:
        with open(name := os.fspath(file), "rb") as stream:
            data = stream.read()
    try:
        matrix = _parse(data.encode() if isinstance(data, str) else data)
        values = matrix if isinstance(matrix, numpy.ndarray) else matrix.data
        result = asarray(matrix)
    except _CORRUPTION as error:
        raise extend.FileFormatError(
            f"np.sparse.load cannot read {name} as SciPy's .npz or as Matrix Market: {error}"
        ) from error
    if values.dtype.kind in "iu" and values.size and (values.astype(result.dtype) != values).any():
        raise OverflowError(f"np.sparse.load: the integers in {name} need jax_enable_x64.")
    return result


def save(file: Any, matrix: Any) -> None:
    """Write Matrix Market to a ``.mtx`` or ``.mtx.gz`` path, and else SciPy's ``.npz``.

    ``.npz`` is added to a path with none of those endings. Writing to a path is atomic.
    """
    import scipy.io
    import scipy.sparse

    name = "" if hasattr(file, "write") else os.fsdecode(file).lower()
    converted, content = asarray(matrix).to_scipy(), io.BytesIO()
    is_market = name.endswith((".mtx", ".mtx.gz"))
    if is_market:
        if converted.ndim != 2:
            raise ValueError(
                f"np.sparse.save: Matrix Market holds matrices, not the shape {converted.shape}."
            )
        if converted.dtype.kind in "biu" and converted.dtype != numpy.uint64:
            converted = converted.astype(numpy.int64)
        scipy.io.mmwrite(content, converted, symmetry="general")
    else:
        scipy.sparse.save_npz(content, converted)
    has_ending = is_market or name.endswith((".npz", ".npz.gz"))
    with extend.open_for_saving(file, "" if has_ending else ".npz") as stream:
        stream.write(
            gzip.compress(content.getbuffer())
            if has_ending and name.endswith(".gz")
            else content.getbuffer()
        )
